//! Records a path that a program passed in, with the folder that it is relative to.

use sandtrail_common::kernel::{PATH_MAX, Tag, part};

use crate::builder::RecordBuilder;
use crate::memory::{AddressSpace, difference, opaque};
use crate::task;
use crate::walk::{AT_FDCWD, path_of_fd, push_path};

const NOT_A_LINK: i32 = -1;

/// Options of [`push_name`].
pub mod name_flags {
    pub const IN_KERNEL: u32 = 1;
    /// The name is plain text, not a path, so it has no base folder.
    pub const TEXT_ONLY: u32 = 2;
    /// Even an absolute name starts from the descriptor.
    pub const IN_ROOT: u32 = 4;
}

/// Adds the C string at `text` under `tag`, and its base under the next tag.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_name(slot: u32, tag: u32, fd: i32, text: u64, options: u32) -> u32 {
    let Some(record) = RecordBuilder::get(slot) else {
        return 0;
    };
    let space = if options & name_flags::IN_KERNEL == 0 {
        AddressSpace::User
    } else {
        AddressSpace::Kernel
    };
    record.open_part();
    let Some(buffer) = record.spare::<{ PATH_MAX + 1 }>() else {
        return 0;
    };
    let copied = space.copy_string(buffer, text);
    if copied <= 0 {
        record.close_part(tag as u8, part::UNREADABLE);
        return 0;
    }
    let absolute = buffer[0] == b'/' && options & name_flags::IN_ROOT == 0;
    let linked = if absolute {
        self_link_fd(slot)
    } else {
        NOT_A_LINK
    };
    record.advance(copied as u64 - 1);
    record.close_part(
        tag as u8,
        if copied as usize > PATH_MAX {
            part::TRUNCATED
        } else {
            0
        },
    );
    if options & name_flags::TEXT_ONLY != 0 {
        return 0;
    }
    const {
        assert!(
            Tag::Name as u8 + 1 == Tag::Base as u8 && Tag::ToName as u8 + 1 == Tag::ToBase as u8
        )
    };
    if linked != NOT_A_LINK {
        push_path(
            slot,
            tag + 1,
            part::SELF_LINK.into(),
            task::current(),
            path_of_fd(linked),
        );
    } else if !absolute {
        push_path(slot, tag + 1, 0, task::current(), path_of_fd(fd));
    }
    0
}

/// The descriptor that the text just copied into the record goes through, if it starts with
/// `/dev/stdin`, `/dev/fd/N`, `/proc/self/fd/N` or `/proc/self/cwd`. By the time the collector
/// looked, that descriptor would be closed.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn self_link_fd(slot: u32) -> i32 {
    let Some(text) = RecordBuilder::get(slot).and_then(|record| record.spare::<128>()) else {
        return NOT_A_LINK;
    };
    if has_at(text, 0, b"/dev/fd/") {
        return descriptor_at(slot, 8);
    }
    for (fd, is_match) in [
        has_at(text, 0, b"/dev/stdin\0"),
        has_at(text, 0, b"/dev/stdout\0"),
        has_at(text, 0, b"/dev/stderr\0"),
    ]
    .into_iter()
    .enumerate()
    {
        if is_match {
            return fd as i32;
        }
    }
    if !has_at(text, 0, b"/proc/") {
        return NOT_A_LINK;
    }
    let rest = if has_at(text, 6, b"self") {
        10
    } else if has_at(text, 6, b"thread-self") {
        17
    } else {
        let (pid, end) = number(text, 6);
        if pid != task::inner_pid(task::current()) {
            return NOT_A_LINK;
        }
        end
    };
    if has_at(text, rest, b"/fd/") {
        descriptor_at(slot, rest + 4)
    } else if has_at(text, rest, b"/cwd") && ends_component(text, rest + 4) {
        AT_FDCWD
    } else {
        NOT_A_LINK
    }
}

#[inline(always)]
fn byte(text: &[u8; 128], at: usize) -> u8 {
    text[opaque(&at) & 127]
}

#[inline(always)]
fn has_at<const N: usize>(text: &[u8; 128], at: usize, word: &[u8; N]) -> bool {
    opaque(&difference(text, opaque(&at) & 63, word)) == 0
}

#[inline(always)]
fn ends_component(text: &[u8; 128], at: usize) -> bool {
    matches!(byte(text, at), 0 | b'/')
}

/// The decimal number at `at`, and where it ends.
#[inline(always)]
fn number(text: &[u8; 128], at: usize) -> (u32, usize) {
    let mut value = 0_u32;
    for len in 0..8 {
        let digit = byte(text, at + len).wrapping_sub(b'0');
        if digit > 9 {
            return (value, at + len);
        }
        value = value.wrapping_mul(10).wrapping_add(digit.into());
    }
    (value, at + 8)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn descriptor_at(slot: u32, at: usize) -> i32 {
    let Some(text) = RecordBuilder::get(slot).and_then(|record| record.spare::<128>()) else {
        return NOT_A_LINK;
    };
    let (fd, end) = number(text, at);
    if end > at && ends_component(text, end) {
        fd as i32
    } else {
        NOT_A_LINK
    }
}
