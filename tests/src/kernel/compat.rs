//! The 32-bit system calls of x86.

use std::arch::asm;

use libc::*;

use super::network::sockaddr;
use crate::harness::{Scene, SpawnExt, act, program};

tests! {
    a_32_bit_program_gives_the_same_events ["cc"],
    a_64_bit_program_can_make_32_bit_calls,
}

fn a_32_bit_program_gives_the_same_events(scene: &Scene) {
    scene
        .command([
            "cc",
            "-m32",
            "-nostdlib",
            "-static",
            "-fno-pic",
            "-O1",
            "-o",
            "../i386",
        ])
        .arg(program("i386.c"))
        .succeed();
    scene
        .sandtrail(&["run", "--", "../i386", "one"])
        .exit_with(7);
    let trail = scene.trail();
    assert_eq!(
        (trail.files(), trail.network()),
        (
            vec!["open made write created".into()],
            vec!["connect udp 127.0.0.1 9".into()]
        )
    );
    assert_eq!(
        trail.list("process.exec", &["process.argv"]),
        [r#"["../i386","one"]"#]
    );
}

/// A copy that a 32-bit pointer can reach.
fn low(bytes: impl AsRef<[u8]>) -> i32 {
    let bytes = bytes.as_ref();
    let page = sys!(
        SYS_mmap,
        0,
        4096,
        PROT_READ | PROT_WRITE,
        MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT,
        -1,
        0
    );
    // SAFETY: the page was just mapped, and is larger than anything copied.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), page as *mut u8, bytes.len()) };
    page as i32
}

fn words(values: &[i32]) -> i32 {
    low(values
        .iter()
        .flat_map(|value| value.to_ne_bytes())
        .collect::<Vec<_>>())
}

/// The upper halves of the registers hold rubbish, which the kernel ignores and so must the probes.
fn call(number: i32, arguments: &[i32]) -> i32 {
    let register = |index: usize| {
        0xdead_0000_0000_u64 | u64::from(arguments.get(index).copied().unwrap_or(0) as u32)
    };
    let mut result = number;
    // SAFETY: the calls touch only what `low` mapped. `rbx` cannot be an operand, so it is swapped in and out.
    unsafe {
        asm!(
            "xchg {first}, rbx", "int 0x80", "xchg {first}, rbx",
            first = inout(reg) register(0) => _, inout("eax") result,
            in("rcx") register(1), in("rdx") register(2), in("rsi") register(3), in("rdi") register(4),
            out("r8") _, out("r9") _, out("r10") _, out("r11") _,
        );
    }
    result
}

fn a_64_bit_program_can_make_32_bit_calls(scene: &Scene) {
    let trail = scene.record(|| {
        act::own_network();
        let a = low("a");
        let b = low("b");
        let c = low("c");
        let file = call(5, &[a, O_WRONLY | O_CREAT, 0o644]);
        call(295, &[AT_FDCWD, b, O_RDONLY]);
        call(193, &[a]);
        call(194, &[file]);
        call(15, &[a, 0o600]);
        call(182, &[a, 0xffff, 5]);
        call(212, &[a, 70_000, -1]);
        call(9, &[a, b]);
        call(353, &[AT_FDCWD, b, AT_FDCWD, c, 0]);
        call(10, &[c]);
        call(39, &[c, 0o700]);
        call(40, &[c]);
        call(83, &[a, c]);
        call(11, &[a, words(&[a, b, 0]), 0]);
        // This is `readlink`; as a 64-bit call, it would be `creat`.
        call(85, &[a]);

        let socketcall = |number: i32, arguments: &[i32]| call(102, &[number, words(arguments)]);
        let server = socketcall(1, &[AF_INET, SOCK_STREAM, 0]);
        let address = low(sockaddr("127.0.0.1:80"));
        socketcall(2, &[server, address, 16]);
        socketcall(4, &[server, 1]);
        socketcall(3, &[call(359, &[AF_INET, SOCK_STREAM, 0]), address, 16]);
        socketcall(5, &[server, 0, 0]);
        call(362, &[call(359, &[AF_INET, SOCK_DGRAM, 0]), address, 16]);
        let datagrams = call(359, &[AF_UNIX, SOCK_DGRAM, 0]);
        socketcall(11, &[datagrams, a, 1, 0, low(b"\x01\0x"), 3]);
        call(
            370,
            &[datagrams, words(&[low(b"\x01\0y"), 3, 0, 0, 0, 0, 0]), 0],
        );
    });
    let expected = [
        "open a write created",
        "open b read ENOENT",
        "truncate a",
        "truncate a",
        "chmod a 0600",
        "chown a 5",
        "chown a 70000",
        "link a b",
        "rename b c",
        "delete c",
        "mkdir c 0700",
        "delete c",
        "link a c symbolic",
    ];
    assert_eq!(trail.files(), expected);
    assert_eq!(
        trail.list("process.exec", &["process.argv", "error"])[1..],
        [r#"["a","b"] EACCES"#]
    );
    let expected = [
        "listen tcp 127.0.0.1 80",
        "connect tcp 127.0.0.1 80",
        "accept tcp 127.0.0.1 80",
        "connect udp 127.0.0.1 80",
        "connect unix x ENOENT",
        "connect unix y ENOENT",
    ];
    assert_eq!(trail.network(), expected);
}
