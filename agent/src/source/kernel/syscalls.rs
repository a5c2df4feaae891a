//! Every system call that the probes record: what it does, what its arguments mean, and its number
//! in each ABI.

use sandtrail_common::kernel::Op;
use sandtrail_common::kernel::Operand::{self, *};
use sandtrail_common::kernel::quirks::{CREAT, NO_FOLLOW, OPEN_HOW, RMDIR, SHORT_IDS};

/// A column of [`Syscall::numbers`].
#[derive(Clone, Copy)]
pub enum Numbering {
    X86_64,
    I386,
    Arm64,
    Arm32,
    /// The first argument of i386's `socketcall`.
    Socketcall,
}

pub struct Abi {
    pub numbering: Numbering,
    /// The member of `pt_regs` that holds each argument when the call returns, and how many bytes
    /// into it.
    pub arguments: [(&'static str, u32); 6],
}

pub struct Architecture {
    pub native: Abi,
    pub compat: Abi,
    /// The bit in the thread's state that marks a call of the 32-bit ABI.
    pub compat_bit: u32,
    /// Calls that have a separate x32 number because they take pointers to pointers: that number,
    /// and the native one.
    pub x32_aliases: &'static [(u16, u16)],
}

const X86: Architecture = Architecture {
    native: Abi {
        numbering: Numbering::X86_64,
        arguments: [
            ("di", 0),
            ("si", 0),
            ("dx", 0),
            ("r10", 0),
            ("r8", 0),
            ("r9", 0),
        ],
    },
    compat: Abi {
        numbering: Numbering::I386,
        arguments: [
            ("bx", 0),
            ("cx", 0),
            ("dx", 0),
            ("si", 0),
            ("di", 0),
            ("bp", 0),
        ],
    },
    compat_bit: 1 << 1,
    x32_aliases: &[(518, 46), (520, 59), (538, 307), (545, 322)],
};

/// The result has overwritten `x0`, but the kernel keeps a copy.
const ARM_ARGUMENTS: [(&str, u32); 6] = [
    ("orig_x0", 0),
    ("regs", 8),
    ("regs", 16),
    ("regs", 24),
    ("regs", 32),
    ("regs", 40),
];

const ARM: Architecture = Architecture {
    native: Abi {
        numbering: Numbering::Arm64,
        arguments: ARM_ARGUMENTS,
    },
    compat: Abi {
        numbering: Numbering::Arm32,
        arguments: ARM_ARGUMENTS,
    },
    compat_bit: 1 << 22,
    x32_aliases: &[],
};

impl Architecture {
    pub fn of_this_machine() -> Option<&'static Architecture> {
        match std::env::consts::ARCH {
            "x86_64" => Some(&X86),
            "aarch64" => Some(&ARM),
            _ => None,
        }
    }
}

pub struct Syscall {
    /// By [`Numbering`]; [`NO`] where the ABI lacks the call.
    pub numbers: [u16; 5],
    pub op: Op,
    pub quirks: u16,
    /// The role of each argument, in order.
    pub arguments: &'static [Option<Operand>],
}

pub const NO: u16 = u16::MAX;

macro_rules! syscalls {
    (@role _) => { None };
    (@role $role:ident) => { Some($role) };
    ($($_name:ident $numbers:tt $op:ident($($role:tt),*) $($quirks:ident)|*;)+) => {
        pub const SYSCALLS: &[Syscall] = &[$(Syscall {
            numbers: $numbers,
            op: Op::$op,
            quirks: 0 $(| $quirks)*,
            arguments: &[$(syscalls!(@role $role)),*],
        }),+];
    };
}

syscalls! {
    //                 x86-64 i386 arm64 arm32 socketcall
    open              [  2,   5,  NO,   5, NO] Open(Name, Flags);
    creat             [ 85,   8,  NO,   8, NO] Open(Name) CREAT;
    openat            [257, 295,  56, 322, NO] Open(Fd, Name, Flags);
    openat2           [437, 437, 437, 437, NO] Open(Fd, Name, Flags) OPEN_HOW;
    open_by_handle_at [304, 342, 265, 371, NO] Open(Fd, _, Flags);
    execve            [ 59,  11, 221,  11, NO] Exec(Name, ToName);
    execveat          [322, 358, 281, 387, NO] Exec(Fd, Name, ToName, _, Flags);
    unlink            [ 87,  10,  NO,  10, NO] Delete(Name);
    rmdir             [ 84,  40,  NO,  40, NO] Delete(Name) RMDIR;
    unlinkat          [263, 301,  35, 328, NO] Delete(Fd, Name, Flags);
    rename            [ 82,  38,  NO,  38, NO] Rename(Name, ToName);
    renameat          [264, 302,  38, 329, NO] Rename(Fd, Name, ToFd, ToName);
    renameat2         [316, 353, 276, 382, NO] Rename(Fd, Name, ToFd, ToName, Flags);
    link              [ 86,   9,  NO,   9, NO] Link(Name, ToName);
    linkat            [265, 303,  37, 330, NO] Link(Fd, Name, ToFd, ToName, Flags);
    symlink           [ 88,  83,  NO,  83, NO] Symlink(Name, ToName);
    symlinkat         [266, 304,  36, 331, NO] Symlink(Name, ToFd, ToName);
    mkdir             [ 83,  39,  NO,  39, NO] Mkdir(Name, Value);
    mkdirat           [258, 296,  34, 323, NO] Mkdir(Fd, Name, Value);
    mknod             [133,  14,  NO,  14, NO] Mknod(Name, Value);
    mknodat           [259, 297,  33, 324, NO] Mknod(Fd, Name, Value);
    chmod             [ 90,  15,  NO,  15, NO] Chmod(Name, Value);
    fchmod            [ 91,  94,  52,  94, NO] Chmod(Fd, Value);
    fchmodat          [268, 306,  53, 333, NO] Chmod(Fd, Name, Value);
    fchmodat2         [452, 452, 452, 452, NO] Chmod(Fd, Name, Value, Flags);
    chown             [ 92, 212,  NO, 212, NO] Chown(Name, Value, SecondValue);
    lchown            [ 94, 198,  NO, 198, NO] Chown(Name, Value, SecondValue) NO_FOLLOW;
    fchown            [ 93, 207,  55, 207, NO] Chown(Fd, Value, SecondValue);
    fchownat          [260, 298,  54, 325, NO] Chown(Fd, Name, Value, SecondValue, Flags);
    chown16           [ NO, 182,  NO, 182, NO] Chown(Name, Value, SecondValue) SHORT_IDS;
    lchown16          [ NO,  16,  NO,  16, NO] Chown(Name, Value, SecondValue) SHORT_IDS | NO_FOLLOW;
    fchown16          [ NO,  95,  NO,  95, NO] Chown(Fd, Value, SecondValue) SHORT_IDS;
    truncate          [ 76,  92,  45,  92, NO] Truncate(Name);
    ftruncate         [ 77,  93,  46,  93, NO] Truncate(Fd);
    truncate64        [ NO, 193,  NO, 193, NO] Truncate(Name);
    ftruncate64       [ NO, 194,  NO, 194, NO] Truncate(Fd);
    setxattr          [188, 226,   5, 226, NO] Xattr(Name, ToName);
    lsetxattr         [189, 227,   6, 227, NO] Xattr(Name, ToName) NO_FOLLOW;
    fsetxattr         [190, 228,   7, 228, NO] Xattr(Fd, ToName);
    setxattrat        [463, 463, 463, 463, NO] Xattr(Fd, Name, Flags, ToName);
    removexattr       [197, 235,  14, 235, NO] Xattr(Name, ToName);
    lremovexattr      [198, 236,  15, 236, NO] Xattr(Name, ToName) NO_FOLLOW;
    fremovexattr      [199, 237,  16, 237, NO] Xattr(Fd, ToName);
    removexattrat     [466, 466, 466, 466, NO] Xattr(Fd, Name, Flags, ToName);
    socket            [ 41, 359, 198, 281,  1] Socket(Flags, Value, SecondValue);
    bind              [ 49, 361, 200, 282,  2] Bind(Fd, Name, Value);
    connect           [ 42, 362, 203, 283,  3] Connect(Fd, Name, Value);
    listen            [ 50, 363, 201, 284,  4] Listen(Fd);
    accept            [ 43,  NO, 202, 285,  5] Accept(Fd);
    accept4           [288, 364, 242, 366, 18] Accept(Fd);
    sendto            [ 44, 369, 206, 290, 11] SendTo(Fd, _, _, Flags, Name, Value);
    sendmsg           [ 46, 370, 211, 296, 16] SendMsg(Fd, Name, Flags);
    sendmmsg          [307, 345, 269, 374, 20] SendMmsg(Fd, Name, _, Flags);
    socketcall        [ NO, 102,  NO,  NO, NO] Socketcall(Value, Name);
    io_uring_setup    [425, 425, 425, 425, NO] UringSetup();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_is_used_twice() {
        for column in 0..5 {
            let mut numbers: Vec<_> = SYSCALLS
                .iter()
                .map(|call| call.numbers[column])
                .filter(|n| *n != NO)
                .collect();
            numbers.sort();
            assert!(
                numbers.windows(2).all(|pair| pair[0] != pair[1]),
                "column {column}"
            );
        }
    }
}
