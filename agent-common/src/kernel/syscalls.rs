//! The table that describes system calls and io_uring requests. The collector fills it for the
//! machine's architecture and the probes read every operand through it, so one probe object runs on
//! all architectures.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The table's sections, one for each way to enter the kernel: their sizes and first indexes.
pub mod section {
    pub const SYSCALL_NUMBERS: usize = 576;
    pub const SOCKETCALL_NUMBERS: usize = 32;
    pub const URING_OPCODES: usize = 96;

    pub const NATIVE: usize = 0;
    pub const COMPAT: usize = NATIVE + SYSCALL_NUMBERS;
    pub const SOCKETCALL: usize = COMPAT + SYSCALL_NUMBERS;
    pub const URING: usize = SOCKETCALL + SOCKETCALL_NUMBERS;
    pub const END: usize = URING + URING_OPCODES;
}

pub type SyscallTable = [SyscallSpec; section::END];

/// What a call does. The operations on files come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, Immutable, KnownLayout)]
#[repr(u16)]
pub enum Op {
    Open = 1,
    Exec,
    Delete,
    Rename,
    Link,
    Symlink,
    Mkdir,
    Mknod,
    Chmod,
    Chown,
    Truncate,
    Xattr,
    Socket,
    Connect,
    Bind,
    Listen,
    Accept,
    SendTo,
    SendMsg,
    SendMmsg,
    /// The 32-bit x86 multiplexer: `Value` is the call and `Name` points to its arguments.
    Socketcall,
    /// Listed only where io_uring cannot be followed, so that its use leaves a gap.
    UringSetup,
}

impl Op {
    pub const LAST_FILE_OP: Op = Op::Xattr;
}

/// The roles that a call's arguments can play.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// The folder that `Name` starts from, or the file or socket itself.
    Fd,
    /// A path, a `sockaddr` or a `msghdr`.
    Name,
    ToFd,
    /// A second path, an attribute's name or an argv.
    ToName,
    Flags,
    /// A mode, a uid, a length or a count.
    Value,
    SecondValue,
}

pub const OPERANDS: usize = 7;

/// Flags for the ways in which a system call differs from the usual form of its operation.
pub mod quirks {
    /// Pointers are 32 bits wide.
    pub const POINTERS_32: u16 = 1;
    /// The operands are in the program's memory, not in the kernel's.
    pub const USER_FRAME: u16 = 1 << 1;
    /// An io_uring request: names are kernel copies, and the file is already looked up.
    pub const URING: u16 = 1 << 2;
    /// `Flags` points to an `open_how`.
    pub const OPEN_HOW: u16 = 1 << 3;
    /// `creat`: the flags are implied.
    pub const CREAT: u16 = 1 << 4;
    /// A symbolic link at the end of the name is not followed.
    pub const NO_FOLLOW: u16 = 1 << 5;
    /// User and group ids are 16 bits wide.
    pub const SHORT_IDS: u16 = 1 << 6;
    /// `rmdir`: `AT_REMOVEDIR` is implied.
    pub const RMDIR: u16 = 1 << 7;
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SyscallSpec {
    /// An [`Op`], or 0 for a call that is not recorded.
    pub op: u16,
    pub quirks: u16,
    /// Where each [`Operand`] is in the call's frame: the saved registers, an array of arguments or
    /// a request.
    pub offsets: [u16; OPERANDS],
}

impl SyscallSpec {
    pub const ABSENT: u16 = u16::MAX;
    pub const IGNORED: SyscallSpec = SyscallSpec {
        op: 0,
        quirks: 0,
        offsets: [SyscallSpec::ABSENT; OPERANDS],
    };
}
