//! Acts: functions of a test that run in the sandbox, as this binary started again.

use std::ffi::{CString, OsString};

/// Makes a system call, and returns its result or its negated errno.
macro_rules! try_sys {
    ($number:ident $(, $argument:expr)*) => {
        // SAFETY: each test passes what the call's manual asks for, or else means to be refused.
        match unsafe { libc::syscall(libc::$number $(, $crate::harness::action::SyscallArgument::word($argument))*) } {
            -1 => -i64::from(std::io::Error::last_os_error().raw_os_error().unwrap()),
            result => result,
        }
    };
}

/// The same, for a call that must succeed.
macro_rules! sys {
    ($number:ident $(, $argument:expr)*) => {{
        let result = try_sys!($number $(, $argument)*);
        assert!(result >= 0, "{} failed: {}", stringify!($number), std::io::Error::from_raw_os_error(-result as i32));
        result
    }};
}

pub trait SyscallArgument {
    fn word(self) -> usize;
}

macro_rules! integer_arguments {
    ($($type:ty),+) => { $(impl SyscallArgument for $type { fn word(self) -> usize { self as usize } })+ };
}
integer_arguments!(i32, u32, i64, u64, usize);

impl SyscallArgument for &str {
    fn word(self) -> usize {
        CString::new(self).unwrap().into_raw() as usize
    }
}

impl<T> SyscallArgument for *const T {
    fn word(self) -> usize {
        self as usize
    }
}

impl<T> SyscallArgument for *mut T {
    fn word(self) -> usize {
        self as usize
    }
}

/// The argv that performs `action`. Functions keep their distances from each other wherever the binary is loaded.
pub fn argv(action: fn()) -> Vec<OsString> {
    let offset = (action as usize).wrapping_sub(run_if_requested as fn() as usize);
    vec![
        std::env::current_exe().unwrap().into(),
        "act".into(),
        offset.to_string().into(),
    ]
}

/// The same, for a shell.
pub fn script(action: fn()) -> String {
    argv(action)
        .iter()
        .map(|word| format!("'{}'", word.display()))
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn run_if_requested() {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if arguments.get(1).is_some_and(|first| first == "act") {
        let offset: usize = arguments[2].to_str().unwrap().parse().unwrap();
        // SAFETY: `argv` made the distance from a function of this type in this very binary.
        let action = unsafe {
            std::mem::transmute::<usize, fn()>(
                (run_if_requested as fn() as usize).wrapping_add(offset),
            )
        };
        action();
        std::process::exit(0);
    }
}

/// Runs `child` in a forked process, and returns that one's pid.
pub fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: actions that fork have one thread.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        child();
        sys!(SYS_exit_group, 0);
    }
    assert!(pid > 0);
    pid
}

/// The child must exit with 0.
pub fn wait(pid: i32) {
    let mut status = 0;
    sys!(SYS_wait4, pid, &raw mut status, 0, 0);
    assert_eq!(status, 0);
}

/// A network of its own, with loopback up and nothing else.
pub fn unshare_network() {
    sys!(SYS_unshare, libc::CLONE_NEWNET);
    let mut request = [0_u8; 40];
    request[..2].copy_from_slice(b"lo");
    request[16] = libc::IFF_UP as u8;
    let socket = sys!(SYS_socket, libc::AF_INET, libc::SOCK_DGRAM, 0);
    sys!(SYS_ioctl, socket, libc::SIOCSIFFLAGS, request.as_ptr());
    sys!(SYS_close, socket);
}

pub fn unshare_mounts() {
    sys!(SYS_unshare, libc::CLONE_NEWNS);
    sys!(SYS_mount, 0, "/", 0, libc::MS_REC | libc::MS_PRIVATE, 0);
}

pub fn mount(kind: &str, at: &str, options: &str) {
    sys!(SYS_mount, kind, at, kind, 0, options);
}

pub fn bind_mount(from: &str, at: &str) {
    sys!(SYS_mount, from, at, 0, libc::MS_BIND, 0);
}

/// Answers one system call with a seccomp action from now on. With `flags`, may return a listener.
pub fn seccomp(number: i64, action: u32, flags: u64) -> i64 {
    let instruction = |code: u32, skip: u8, k: u32| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip,
        k,
    };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, number as u32),
        instruction(libc::BPF_RET, 0, action),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: 4,
        filter: filter.as_mut_ptr(),
    };
    sys!(SYS_prctl, libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    sys!(
        SYS_seccomp,
        libc::SECCOMP_SET_MODE_FILTER,
        flags,
        &raw const program
    )
}

/// In an action: replaces it with the command that follows it in the argv.
pub fn exec_remaining_args() {
    use std::os::unix::process::CommandExt;
    let rest: Vec<OsString> = std::env::args_os().skip(3).collect();
    panic!(
        "{}",
        std::process::Command::new(&rest[0]).args(&rest[1..]).exec()
    );
}
