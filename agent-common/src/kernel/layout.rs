//! The members of kernel structures that the probes read. Their offsets differ from kernel to
//! kernel, so the collector looks them up in the running kernel's BTF and hands them over as
//! constants.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

macro_rules! members {
    ($($name:ident = $($path:literal)|+,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Member { $($name),+ }

        impl Member {
            pub const ALL: &[Member] = &[$(Member::$name),+];

            /// `struct.member.member`, once for each spelling that kernels use. A lone `struct`
            /// means its size.
            pub const fn paths(self) -> &'static [&'static str] {
                match self { $(Member::$name => &[$($path),+]),+ }
            }
        }
    };
}

members! {
    SyscallNumber = "pt_regs.orig_ax" | "pt_regs.syscallno",
    TaskMode = "task_struct.thread_info.status" | "task_struct.thread_info.flags",
    TaskTid = "task_struct.pid",
    TaskTgid = "task_struct.tgid",
    TaskLeader = "task_struct.group_leader",
    TaskParent = "task_struct.real_parent",
    TaskStartTime = "task_struct.start_boottime",
    TaskPid = "task_struct.thread_pid",
    TaskCred = "task_struct.cred",
    TaskMm = "task_struct.mm",
    TaskFs = "task_struct.fs",
    TaskFiles = "task_struct.files",
    TaskSignal = "task_struct.signal",
    TaskCgroups = "task_struct.cgroups",
    TaskExitCode = "task_struct.exit_code",
    TaskAtomicFlags = "task_struct.atomic_flags",
    TaskSeccomp = "task_struct.seccomp.mode",
    PidLevel = "pid.level",
    PidNumbers = "pid.numbers",
    UpidSize = "upid",
    UpidNumber = "upid.nr",
    UpidNamespace = "upid.ns",
    PidNamespaceInode = "pid_namespace.ns.inum",
    CredUid = "cred.uid",
    CredEuid = "cred.euid",
    CredCapabilities = "cred.cap_effective",
    SignalLive = "signal_struct.live",
    SignalFlags = "signal_struct.flags",
    SignalExitCode = "signal_struct.group_exit_code",
    MmArgStart = "mm_struct.arg_start",
    MmArgEnd = "mm_struct.arg_end",
    MmEnvEnd = "mm_struct.env_end",
    MmExe = "mm_struct.exe_file",
    BinprmFilename = "linux_binprm.filename",
    BinprmInterpreter = "linux_binprm.interp",
    CssSetCgroup = "css_set.dfl_cgrp",
    CgroupNode = "cgroup.kn",
    CgroupParent = "cgroup.self.parent",
    CgroupRoot = "cgroup.root",
    CgroupRootHierarchy = "cgroup_root.hierarchy_id",
    KernfsName = "kernfs_node.name",
    KernfsId = "kernfs_node.id",
    FsRoot = "fs_struct.root",
    FsCwd = "fs_struct.pwd",
    FilesTable = "files_struct.fdt",
    TableSize = "fdtable.max_fds",
    TableFiles = "fdtable.fd",
    FilePath = "file.f_path",
    FileMode = "file.f_mode",
    FileInode = "file.f_inode",
    FilePrivate = "file.private_data",
    FilenameText = "filename.name",
    InodeNumber = "inode.i_ino",
    InodeMode = "inode.i_mode",
    DentryParent = "dentry.d_parent",
    DentryName = "dentry.d_name",
    DentryInode = "dentry.d_inode",
    MountVfs = "mount.mnt",
    MountParent = "mount.mnt_parent",
    MountPoint = "mount.mnt_mountpoint",
    MountId = "mount.mnt_id",
    VfsRoot = "vfsmount.mnt_root",
    SocketSock = "socket.sk",
    SocketFile = "socket.file",
    SockSocket = "sock.sk_socket",
    SockType = "sock.sk_type",
    SockProtocol = "sock.sk_protocol",
    SockError = "sock.sk_err",
    SockFamily = "sock_common.skc_family",
    SockState = "sock_common.skc_state",
    SockFlags = "sock_common.skc_flags",
    SockLocal = "sock_common.skc_rcv_saddr",
    SockLocalPort = "sock_common.skc_num",
    SockPeer = "sock_common.skc_daddr",
    SockPeerPort = "sock_common.skc_dport",
    SockLocal6 = "sock_common.skc_v6_rcv_saddr",
    SockPeer6 = "sock_common.skc_v6_daddr",
    TcpSent = "tcp_sock.bytes_sent",
    TcpResent = "tcp_sock.bytes_retrans",
    TcpReceived = "tcp_sock.bytes_received",
    UnixAddress = "unix_sock.addr",
    UnixPath = "unix_sock.path",
    UnixPeer = "unix_sock.peer",
    UnixAddressLen = "unix_address.len",
    UnixAddressName = "unix_address.name",
    RequestOpcode = "io_kiocb.opcode",
    RequestRing = "io_kiocb.ctx",
    RequestUserData = "io_kiocb.cqe.user_data",
    RequestFlags = "io_kiocb.flags",
}

/// The probes call a helper of this number where they mean the kernel function `bpf_rdonly_cast`.
/// aya cannot link kernel functions, so the collector does that before it loads them.
pub const CAST_PLACEHOLDER: u32 = 0x7ca5_7ca5;

pub const CALL_VARIABLES_MAX: usize = 8;

/// The environment variables that name the tool call that a program runs for, each as `NAME=`. The
/// first empty prefix ends the list. The collector writes it into the probes before it loads them.
pub type CallVariables = [super::NamePrefix; CALL_VARIABLES_MAX];

/// Constants that the collector writes into the probes before it loads them.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ProbeSettings {
    /// Indexed by [`Member`]. [`ProbeSettings::ABSENT`] if this kernel has no such member.
    pub offsets: [u32; Member::ALL.len()],
    /// The bit of [`Member::TaskMode`] that is set during a 32-bit system call.
    pub compat_bit: u32,
    /// The inode of the collector's PID namespace, or 0 if that is the initial one.
    pub pid_namespace: u32,
    /// Indexed by [`Priority`](super::Priority). Once the ring holds this many bytes, only a
    /// sandbox that has used little of it may add a record.
    pub high_water: [u32; 3],
    /// The ring's size is 2 to this power.
    pub ring_order: u32,
    /// Whether `io_uring_complete` passes a pointer to the completion, not its fields.
    pub completion_by_pointer: u32,
    /// The id of a kernel type that is two 64-bit integers, through which the probes load memory
    /// directly. 0 if they must use the kernel's helper.
    pub direct_load_type: u32,
}

impl ProbeSettings {
    pub const ABSENT: u32 = u32::MAX;
    pub const UNSET: ProbeSettings = ProbeSettings {
        offsets: [ProbeSettings::ABSENT; Member::ALL.len()],
        compat_bit: 0,
        pid_namespace: 0,
        high_water: [0; 3],
        ring_order: 0,
        completion_by_pointer: 0,
        direct_load_type: 0,
    };
}
