//! The records that the probes put in the ring: a [`RecordHeader`], then parts, each a
//! [`PartHeader`] and its bytes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// How much of a program's arguments is recorded.
pub const ARGV_MAX: usize = 128 * 1024;
/// Arguments travel in records of this size, ahead of their exec.
pub const ARGV_CHUNK: usize = 16 * 1024;
/// The longest path that is recorded whole.
pub const PATH_MAX: usize = 4096;
/// The most folders and mount points that one path may pass through.
pub const PATH_STEPS_MAX: usize = 320;
/// How much of a DNS message is recorded.
pub const DNS_MAX: usize = 1500;
/// How much is read of what a TCP connection sends before its peer answers. The largest record of
/// TLS fits.
pub const REQUEST_MAX: usize = 18 * 1024;
/// How much is read of the peer's answer.
pub const REPLY_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum RecordKind {
    /// A cgroup that may be a sandbox was created, and the probes have enrolled it.
    CgroupCreated = 1,
    /// An enrolled cgroup was removed. This is its last record.
    CgroupRemoved,
    Fork,
    Join,
    Leave,
    ArgvChunk,
    Exec,
    Exit,
    /// A successful open, resolved from its descriptor.
    Opened,
    /// Any other system call that has returned. Its [`SyscallInfo`] says which.
    Syscall,
    /// An io_uring request that names files. A `UringCompleted` record gives its outcome.
    UringSubmitted,
    UringCompleted,
    /// A TCP socket sent its SYN.
    TcpOpening,
    TcpEstablished,
    TcpClosed,
    /// The first datagram from an unconnected socket to some address.
    Datagram,
    DnsSent,
    DnsReceived,
    /// Some of the first bytes that a TCP connection sent.
    StreamSent,
    /// Some of the first bytes that it got back.
    StreamReceived,
}

/// The start of every record. `pid` is 0 if the kernel acted outside process context.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RecordHeader {
    /// Nanoseconds on `CLOCK_BOOTTIME`.
    pub time: u64,
    /// When the process started, on the same clock.
    pub start_time: u64,
    /// The pid in the collector's PID namespace.
    pub pid: u32,
    pub uid: u32,
    /// The [`token`](super::token) of the sandbox's topmost cgroup.
    pub sandbox: u32,
    pub errno: u16,
    pub kind: u8,
    /// The `open_flags` bits, where the record carries an open file.
    pub open_flags: u8,
}

/// How a file was opened. The first two are the kernel's own `FMODE_` bits.
pub mod open_flags {
    pub const READ: u8 = 1;
    pub const WRITE: u8 = 2;
    pub const CREATED: u8 = 4;
    /// `O_TRUNC`, which Linux honours even on a descriptor that cannot write.
    pub const TRUNCATED: u8 = 8;
    /// `O_PATH`: the descriptor gives no access to the file's content.
    pub const PATH_ONLY: u8 = 16;
}

/// What a part holds. A *walk* is a path that the kernel resolved: its components leaf first, each
/// ending in NUL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum Tag {
    /// A walk: the file that was opened, the program being run, or the Unix socket that was
    /// reached.
    Path = 1,
    /// A path as the program passed it.
    Name,
    /// A walk: the folder that `Name` starts from. Absent when that is the root.
    Base,
    ToName,
    ToBase,
    /// A walk: the working folder.
    Cwd,
    Root,
    Syscall,
    Lineage,
    Exec,
    Exit,
    /// Arguments, each ending in NUL.
    Argv,
    /// A `u64`: where an `Argv` chunk starts, which io_uring request this is, or how deep a cgroup
    /// is.
    Number,
    Socket,
    /// A `sockaddr` as the program passed it.
    Address,
    /// The `sockaddr_un` that a Unix socket is bound to.
    BoundAddress,
    Traffic,
    /// Those of the [`CallVariables`](super::CallVariables) and [`PROXY_VARIABLES`] that are set,
    /// each as `NAME=value` and a NUL.
    Variables,
    StreamPosition,
    /// A DNS message, or a piece of a TCP stream. Always the last part.
    Payload,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PartHeader {
    pub len: u16,
    pub tag: u8,
    pub flags: u8,
}

pub mod part {
    /// The content did not fit, and was cut short.
    pub const TRUNCATED: u8 = 1;
    /// The program's memory or descriptor could not be read.
    pub const UNREADABLE: u8 = 2;
    /// The walk ended at an object that is in no folder: a pipe, a memfd.
    pub const DETACHED: u8 = 4;
    /// The walk did not reach the process's root folder.
    pub const OUTSIDE_ROOT: u8 = 8;
    /// The name starts with one of the process's own links in `/proc` or `/dev/fd`, and the base is
    /// that link's target.
    pub const SELF_LINK: u8 = 16;
    /// The call had a descriptor and no name, and that descriptor is a folder's.
    pub const FOLDER: u8 = 32;
}

/// A system call's operation and its numeric operands.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SyscallInfo {
    pub flags: u32,
    pub value: u32,
    pub second_value: u32,
    pub quirks: u16,
    pub op: u16,
}

/// Identifies a process's root folder, so that the collector knows whether it shares it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct RootId {
    pub mount: u64,
    pub inode: u64,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Lineage {
    pub parent_start_time: u64,
    pub parent_pid: u32,
    /// The pid in the process's own namespace.
    pub inner_pid: u32,
}

/// A program that has just started, and what confines it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ExecInfo {
    /// The size of all its arguments, recorded or not.
    pub argv_len: u64,
    pub capabilities: u64,
    pub euid: u32,
    pub seccomp: u16,
    pub no_new_privs: u16,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ExitStatus {
    /// As `wait` would report it.
    pub status: i32,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SocketInfo {
    /// Identifies the socket across records.
    pub inode: u64,
    /// An IPv4 address fills the first four bytes.
    pub local: [u8; 16],
    pub peer: [u8; 16],
    pub local_port: u16,
    pub peer_port: u16,
    pub family: u16,
    /// `SOCK_STREAM` and its like.
    pub socket_type: u16,
    pub protocol: u16,
    /// The kernel's `TCP_` state, which other sockets use too.
    pub state: u16,
    pub padding: u32,
}

/// Where a piece of a TCP stream belongs.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct StreamPosition {
    /// The socket's inode.
    pub inode: u64,
    /// The sequence number at which this direction began to speak, after the other had.
    pub turn_start: u32,
    /// The sequence number of the piece's first byte.
    pub sequence: u32,
}

/// Payload bytes of a TCP connection, without retransmissions.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
}

/// Only these and the [`CallVariables`](super::CallVariables) leave the kernel. These are compiled
/// into the probes: after a change, update `filter_variable` there and run `cargo xtask probes`.
pub const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY=", "HTTP_PROXY=", "ALL_PROXY=", "NO_PROXY="];
