//! Processes, namespaces, mounts and seccomp, through raw system calls.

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

/// Waits for a child, which must exit with 0.
pub fn wait(pid: i32) {
    let mut status = 0;
    sys!(SYS_wait4, pid, &raw mut status, 0, 0);
    assert_eq!(status, 0);
}

/// Moves to a new network namespace that has only loopback.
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
