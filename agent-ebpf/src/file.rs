//! Records system calls that open, change or fail to execute files.

use sandtrail_common::kernel::{
    Member as M, Op, Operand, RecordKind, Tag, open_flags, part, quirks,
};

use crate::builder::{RecordBuilder, slot};
use crate::memory::{AddressSpace, load_member, read_pointer, user_pointer};
use crate::name::{name_flags, push_name};
use crate::operands::SyscallFrame;
use crate::syscall::errno;
use crate::task;
use crate::walk::{path_of_file, push_path, push_root};

const FMODE_PATH: u32 = 0x4000;
const FMODE_CREATED: u32 = 0x10_0000;
const O_TRUNC: u32 = 0o1000;
const S_IFMT: u16 = 0o170_000;
const S_IFDIR: u16 = 0o040_000;
const ENOENT: i32 = 2;
const RESOLVE_IN_ROOT: u64 = 0x10;

/// A failed exec leaves its arguments scattered in the program's memory. These bound the copy.
const REFUSED_ARGUMENTS: u64 = 128;
const REFUSED_ARGUMENT_MAX: usize = 4096;
const REFUSED_ARGV_MAX: u64 = 12 * 1024;

#[inline(always)]
pub fn on_return(sandbox: u32, frame: SyscallFrame, index: u64, registers: u64, result: i32) {
    // A successful exec has its own tracepoint, and its registers are gone.
    if frame.is(Op::Exec) && result >= 0 {
        return;
    }
    let Some(record) = RecordBuilder::for_current(slot::SYSCALL, sandbox, RecordKind::Syscall)
    else {
        return;
    };
    record.header.errno = errno(result);
    // If another thread has closed the descriptor already, the record falls back to the name.
    let file = if frame.is(Op::Open) && result >= 0 {
        task::file_at(result)
    } else {
        0
    };
    if file != 0 {
        record.header.kind = RecordKind::Opened as u8;
        record.header.open_flags = open_flags_of(file);
        if record.header.open_flags & open_flags::PATH_ONLY != 0 {
            return;
        }
        if frame.flags() & O_TRUNC != 0 || frame.has_quirk(quirks::CREAT) {
            record.header.open_flags |= open_flags::TRUNCATED;
        }
        push_path(
            slot::SYSCALL,
            Tag::Path as u32,
            0,
            task::current(),
            path_of_file(file),
        );
    } else {
        push_operands(slot::SYSCALL, index, registers);
        // A search of PATH fails many times before it succeeds, and those tries need no arguments.
        if frame.is(Op::Exec) && result != -ENOENT {
            push_refused_argv(
                frame.pointer(Operand::ToName),
                frame.has_quirk(quirks::POINTERS_32).into(),
            );
        }
    }
    record.send();
}

#[inline(always)]
pub fn open_flags_of(file: u64) -> u8 {
    let mode: u32 = load_member(file, M::FileMode);
    let mut bits = mode as u8 & (open_flags::READ | open_flags::WRITE);
    if mode & FMODE_CREATED != 0 {
        bits |= open_flags::CREATED;
    }
    if mode & FMODE_PATH != 0 {
        bits |= open_flags::PATH_ONLY;
    }
    bits
}

/// The `S_IF` constant of a `struct file`.
#[inline(always)]
pub fn file_type(file: u64) -> u16 {
    load_member::<u16>(load_member(file, M::FileInode), M::InodeMode) & S_IFMT
}

/// Adds a system call's numeric operands and its paths.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_operands(slot: u32, index: u64, base: u64) -> u32 {
    let (Some(record), Some(frame)) = (RecordBuilder::get(slot), SyscallFrame::new(index, base))
    else {
        return 0;
    };
    record.push(Tag::Syscall, frame.syscall_info());
    push_root(slot);

    let in_request = frame.has_quirk(quirks::URING);
    let space = if in_request { name_flags::IN_KERNEL } else { 0 };
    let text = |operand: Operand| {
        let pointer = frame.pointer(operand);
        if in_request {
            read_pointer(pointer, M::FilenameText)
        } else {
            pointer
        }
    };

    let name = text(Operand::Name);
    if name == 0 {
        let file = frame.file();
        let flags = if file_type(file) == S_IFDIR {
            part::FOLDER
        } else {
            0
        };
        push_path(
            slot,
            Tag::Base as u32,
            flags.into(),
            task::current(),
            path_of_file(file),
        );
    } else {
        let options = if frame.is(Op::Symlink) {
            name_flags::TEXT_ONLY
        } else if frame.has_quirk(quirks::OPEN_HOW) && resolve_flags(frame) & RESOLVE_IN_ROOT != 0 {
            name_flags::IN_ROOT
        } else {
            0
        };
        push_name(
            slot,
            Tag::Name as u32,
            frame.dir_fd(Operand::Fd),
            name,
            space | options,
        );
    }
    if frame.has(Operand::ToName) && !frame.is(Op::Exec) {
        let (name, options) = if frame.is(Op::Xattr) {
            (frame.pointer(Operand::ToName), name_flags::TEXT_ONLY)
        } else {
            (text(Operand::ToName), 0)
        };
        push_name(
            slot,
            Tag::ToName as u32,
            frame.dir_fd(Operand::ToFd),
            name,
            space | options,
        );
    }
    0
}

/// The third member of an `open_how`.
#[inline(always)]
fn resolve_flags(frame: SyscallFrame) -> u64 {
    AddressSpace::User.read(frame.pointer(Operand::Flags) + 16)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_refused_argv(argv: u64, is_32_bit: u32) -> u32 {
    let Some(record) = RecordBuilder::get(slot::SYSCALL) else {
        return 0;
    };
    record.open_part();
    let mut flags = part::TRUNCATED;
    for index in 0..REFUSED_ARGUMENTS {
        let argument = user_pointer(
            argv + index * if is_32_bit != 0 { 4 } else { 8 },
            is_32_bit != 0,
        );
        if argument == 0 {
            flags = 0;
            break;
        }
        let Some(buffer) = record.spare::<REFUSED_ARGUMENT_MAX>() else {
            break;
        };
        let copied = AddressSpace::User.copy_string(buffer, argument);
        if copied <= 0 {
            break;
        }
        record.advance(copied as u64);
        if copied as usize == REFUSED_ARGUMENT_MAX || record.part_len() > REFUSED_ARGV_MAX {
            break;
        }
    }
    record.close_part(Tag::Argv as u8, flags);
    0
}
