//! Calls that open, change or try to run files.

use sandtrail_common::kernel::{Kind, Member as M, Op, Operand, Tag, opened, part, traits};

use crate::draft::{Draft, slot};
use crate::frame::Frame;
use crate::memory::{Space, follow, get, user_pointer};
use crate::name::{how, push_name};
use crate::syscall::errno;
use crate::task;
use crate::walk::{path_of_file, push_root, push_walk};

const FMODE_PATH: u32 = 0x4000;
const FMODE_CREATED: u32 = 0x10_0000;
const O_TRUNC: u32 = 0o1000;
const ENOENT: i32 = 2;
const RESOLVE_IN_ROOT: u64 = 0x10;

/// A refused exec leaves its arguments scattered in the program's memory. This much of them is gathered.
const REFUSED_ARGUMENTS: u64 = 128;
const REFUSED_ARGUMENT_MAX: usize = 4096;
const REFUSED_ARGV_MAX: u64 = 12 * 1024;

#[inline(always)]
pub fn on_return(
    sandbox: u32,
    frame: Frame,
    index: u64,
    registers: u64,
    result: i32,
) -> Option<()> {
    // A successful exec has its own tracepoint, and its registers are gone.
    if frame.is(Op::Exec) && result >= 0 {
        return None;
    }
    let draft = Draft::begin(slot::SYSCALL, task::header(sandbox, Kind::Call))?;
    draft.header.errno = errno(result);
    // Another thread may have closed the descriptor already; then the name will have to do.
    let file = if frame.is(Op::Open) && result >= 0 {
        task::file_at(result)
    } else {
        0
    };
    if file != 0 {
        draft.header.kind = Kind::Opened as u8;
        draft.header.opened = how_opened(file);
        if draft.header.opened & opened::PATH_ONLY != 0 {
            return None;
        }
        if frame.flags() & O_TRUNC != 0 || frame.has_trait(traits::CREAT) {
            draft.header.opened |= opened::EMPTIED;
        }
        push_walk(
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
                frame.has_trait(traits::NARROW).into(),
            );
        }
    }
    draft.send();
    None
}

#[inline(always)]
pub fn how_opened(file: u64) -> u8 {
    let mode: u32 = get(file, M::FileMode);
    let mut bits = mode as u8 & (opened::READ | opened::WRITE);
    if mode & FMODE_CREATED != 0 {
        bits |= opened::CREATED;
    }
    if mode & FMODE_PATH != 0 {
        bits |= opened::PATH_ONLY;
    }
    bits
}

/// Adds what a call was asked to do, and to which files.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_operands(slot: u32, index: u64, base: u64) -> u32 {
    let (Some(draft), Some(frame)) = (Draft::of(slot), Frame::new(index, base)) else {
        return 0;
    };
    draft.push(Tag::Act, frame.act());
    push_root(draft);

    let in_request = frame.has_trait(traits::URING);
    let space = if in_request { how::IN_KERNEL } else { 0 };
    let text = |operand: Operand| {
        let pointer = frame.pointer(operand);
        if in_request {
            follow(pointer, M::FilenameText)
        } else {
            pointer
        }
    };

    let name = text(Operand::Name);
    if name == 0 {
        push_walk(
            slot,
            Tag::Base as u32,
            0,
            task::current(),
            path_of_file(frame.file()),
        );
    } else {
        let options = if frame.is(Op::Symlink) {
            how::TEXT_ONLY
        } else if frame.has_trait(traits::OPEN_HOW) && resolve_flags(frame) & RESOLVE_IN_ROOT != 0 {
            how::IN_ROOT
        } else {
            0
        };
        push_name(
            slot,
            Tag::Name as u32,
            frame.folder(Operand::Fd),
            name,
            space | options,
        );
    }
    if frame.has(Operand::ToName) && !frame.is(Op::Exec) {
        let (name, options) = if frame.is(Op::Xattr) {
            (frame.pointer(Operand::ToName), how::TEXT_ONLY)
        } else {
            (text(Operand::ToName), 0)
        };
        push_name(
            slot,
            Tag::ToName as u32,
            frame.folder(Operand::ToFd),
            name,
            space | options,
        );
    }
    0
}

/// The third member of an `open_how`.
#[inline(always)]
fn resolve_flags(frame: Frame) -> u64 {
    Space::User.read(frame.pointer(Operand::Flags) + 16)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_refused_argv(argv: u64, narrow: u32) -> u32 {
    let Some(draft) = Draft::of(slot::SYSCALL) else {
        return 0;
    };
    draft.open_part();
    let mut flags = part::CUT;
    for index in 0..REFUSED_ARGUMENTS {
        let argument = user_pointer(argv + index * if narrow != 0 { 4 } else { 8 }, narrow != 0);
        if argument == 0 {
            flags = 0;
            break;
        }
        let Some(room) = draft.room::<REFUSED_ARGUMENT_MAX>() else {
            break;
        };
        let copied = Space::User.copy_text(room, argument);
        if copied <= 0 {
            break;
        }
        draft.advance(copied as u64);
        if copied as usize == REFUSED_ARGUMENT_MAX || draft.part_len() > REFUSED_ARGV_MAX {
            break;
        }
    }
    draft.close_part(Tag::Argv as u8, flags);
    0
}
