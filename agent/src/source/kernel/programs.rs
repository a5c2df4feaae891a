//! The programs in the probe object, and where each attaches.

use aya::programs::CgroupSkbAttachType;

#[derive(Clone, Copy)]
pub enum AttachPoint {
    /// Raw tracepoints: the first of these names that the kernel has.
    Tracepoint(&'static [&'static str]),
    Packets(CgroupSkbAttachType),
}

/// Each program, where it attaches, and what is not seen without it.
pub const PROGRAMS: &[(&str, AttachPoint, &str)] = &[
    (
        "sched_process_fork",
        AttachPoint::Tracepoint(&["sched_process_fork"]),
        "new processes",
    ),
    (
        "sched_process_exec",
        AttachPoint::Tracepoint(&["sched_process_exec"]),
        "programs being run",
    ),
    (
        "sched_process_exit",
        AttachPoint::Tracepoint(&["sched_process_exit"]),
        "processes ending",
    ),
    (
        "cgroup_attach_task",
        AttachPoint::Tracepoint(&["cgroup_attach_task"]),
        "processes moving in and out",
    ),
    (
        "cgroup_mkdir",
        AttachPoint::Tracepoint(&["cgroup_mkdir"]),
        "cgroups made inside the sandbox",
    ),
    (
        "cgroup_rmdir",
        AttachPoint::Tracepoint(&["cgroup_rmdir"]),
        "cgroups beyond the first 16,384",
    ),
    (
        "sys_exit",
        AttachPoint::Tracepoint(&["sys_exit"]),
        "files, listening and Unix sockets, and refused attempts",
    ),
    (
        "inet_sock_set_state",
        AttachPoint::Tracepoint(&["inet_sock_set_state"]),
        "outcomes and sizes of TCP connections",
    ),
    (
        "io_uring_submit_req",
        AttachPoint::Tracepoint(&["io_uring_submit_req", "io_uring_submit_sqe"]),
        "io_uring requests",
    ),
    (
        "io_uring_complete",
        AttachPoint::Tracepoint(&["io_uring_complete"]),
        "io_uring results",
    ),
    (
        "packet_out",
        AttachPoint::Packets(CgroupSkbAttachType::Egress),
        "DNS questions, hosts behind proxies, and datagrams sent through io_uring",
    ),
    (
        "packet_in",
        AttachPoint::Packets(CgroupSkbAttachType::Ingress),
        "DNS answers, proxies' verdicts, and host names on connections",
    ),
];
