//! The 32-bit system calls of x86.

use std::arch::asm;

use libc::*;

use super::network::sockaddr;
use crate::harness::{Fixture, RunExt, linux, test_program};

tests! {
    a_32_bit_program_gives_the_same_events ["cc"],
    a_64_bit_program_can_make_32_bit_calls,
}

fn a_32_bit_program_gives_the_same_events(fixture: &Fixture) {
    fixture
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
        .arg(test_program("i386.c"))
        .assert_success();
    fixture
        .sandtrail(&["run", "--", "../i386", "one"])
        .assert_exit_code(7);
    let trail = fixture.latest_trail();
    assert_eq!(
        (trail.file_summaries(), trail.network_summaries()),
        (
            vec!["open made write created".into()],
            vec!["connect udp 127.0.0.1 9".into()]
        )
    );
    assert_eq!(
        trail.summaries("process.exec", &["process.argv"]),
        [r#"["../i386","one"]"#]
    );
}

/// A copy that a 32-bit pointer can reach.
fn copy_to_low_memory(bytes: impl AsRef<[u8]>) -> i32 {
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

fn copy_words_to_low_memory(values: &[i32]) -> i32 {
    copy_to_low_memory(
        values
            .iter()
            .flat_map(|value| value.to_ne_bytes())
            .collect::<Vec<_>>(),
    )
}

/// The upper halves of the registers hold rubbish, which the kernel ignores and so must the probes.
fn syscall32(number: i32, arguments: &[i32]) -> i32 {
    let register = |index: usize| {
        0xdead_0000_0000_u64 | u64::from(arguments.get(index).copied().unwrap_or(0) as u32)
    };
    let mut result = number;
    // SAFETY: the calls touch only what `low` mapped. `rbx` cannot be an operand, so it is swapped
    // in and out.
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

fn a_64_bit_program_can_make_32_bit_calls(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let a = copy_to_low_memory("a");
        let b = copy_to_low_memory("b");
        let c = copy_to_low_memory("c");
        let file = syscall32(5, &[a, O_WRONLY | O_CREAT, 0o644]);
        syscall32(295, &[AT_FDCWD, b, O_RDONLY]);
        syscall32(193, &[a]);
        syscall32(194, &[file]);
        syscall32(15, &[a, 0o600]);
        syscall32(182, &[a, 0xffff, 5]);
        syscall32(212, &[a, 70_000, -1]);
        syscall32(9, &[a, b]);
        syscall32(353, &[AT_FDCWD, b, AT_FDCWD, c, 0]);
        syscall32(10, &[c]);
        syscall32(39, &[c, 0o700]);
        syscall32(40, &[c]);
        syscall32(83, &[a, c]);
        syscall32(11, &[a, copy_words_to_low_memory(&[a, b, 0]), 0]);
        // This is `readlink`; as a 64-bit call, it would be `creat`.
        syscall32(85, &[a]);

        let socketcall = |number: i32, arguments: &[i32]| {
            syscall32(102, &[number, copy_words_to_low_memory(arguments)])
        };
        let server = socketcall(1, &[AF_INET, SOCK_STREAM, 0]);
        let address = copy_to_low_memory(sockaddr("127.0.0.1:80"));
        socketcall(2, &[server, address, 16]);
        socketcall(4, &[server, 1]);
        socketcall(
            3,
            &[syscall32(359, &[AF_INET, SOCK_STREAM, 0]), address, 16],
        );
        socketcall(5, &[server, 0, 0]);
        syscall32(
            362,
            &[syscall32(359, &[AF_INET, SOCK_DGRAM, 0]), address, 16],
        );
        let datagrams = syscall32(359, &[AF_UNIX, SOCK_DGRAM, 0]);
        socketcall(11, &[datagrams, a, 1, 0, copy_to_low_memory(b"\x01\0x"), 3]);
        syscall32(
            370,
            &[
                datagrams,
                copy_words_to_low_memory(&[copy_to_low_memory(b"\x01\0y"), 3, 0, 0, 0, 0, 0]),
                0,
            ],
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
    assert_eq!(trail.file_summaries(), expected);
    assert_eq!(
        trail.summaries("process.exec", &["process.argv", "error"])[1..],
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
    assert_eq!(trail.network_summaries(), expected);
}
