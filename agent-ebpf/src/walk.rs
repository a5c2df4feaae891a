//! The path of a kernel object, found by walking from its dentry up to the process's root.

use sandtrail_common::kernel::{Member as M, PATH_MAX, PATH_STEPS_MAX, RootId, Tag, part};

use crate::builder::RecordBuilder;
use crate::memory::{AddressSpace, load, load_member, offset, opaque, read_pointer, setting};
use crate::task;

const NAME_MAX: usize = 255;
/// A dentry holds a name of up to this many words in itself.
const SHORT_NAME_WORDS: usize = 5;
const SHORT_NAME_AT: usize = 4;
/// A name of up to this many bytes is loaded directly, where that is possible.
const LOADED_NAME_MAX: usize = 32;
pub const AT_FDCWD: i32 = -100;

/// Adds the path of the `struct path` at `path`, as `task` sees it. A null `path` adds an
/// unreadable part.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_path(slot: u32, tag: u32, flags: u32, task: u64, path: u64) -> u32 {
    let Some(record) = RecordBuilder::get(slot) else {
        return 0;
    };
    record.open_part();
    let outcome = if path == 0 {
        part::UNREADABLE
    } else {
        walk(slot, task, path)
    };
    record.close_part(tag as u8, flags as u8 | outcome);
    0
}

#[inline(always)]
fn walk(slot: u32, task: u64, path: u64) -> u8 {
    let [root_vfs, root_dentry]: [u64; 2] = load_member(load_member(task, M::TaskFs), M::FsRoot);
    let [mut vfs, mut dentry]: [u64; 2] = load(path);
    let mut top: u64 = load_member(vfs, M::VfsRoot);
    for _ in 0..PATH_STEPS_MAX {
        // One test, not two: each branch here multiplies the verifier's work.
        if opaque(&((dentry ^ root_dentry) | (vfs ^ root_vfs))) == 0 {
            return 0;
        }
        if dentry == top {
            let mount = vfs.wrapping_sub(offset(M::MountVfs));
            let parent: u64 = load_member(mount, M::MountParent);
            if parent == mount {
                return part::OUTSIDE_ROOT;
            }
            dentry = load_member(mount, M::MountPoint);
            vfs = parent.wrapping_add(offset(M::MountVfs));
            top = load_member(vfs, M::VfsRoot);
            continue;
        }
        let parent = push_component(slot, dentry);
        if parent == 0 {
            return part::TRUNCATED;
        }
        if parent == dentry {
            return part::DETACHED;
        }
        dentry = parent;
    }
    part::TRUNCATED
}

/// Adds a dentry's name and returns its parent, or 0 if the path is too long. As a function of its
/// own it is verified once, and not at each step of a walk, which is more than older verifiers will
/// do.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_component(slot: u32, dentry: u64) -> u64 {
    let Some(record) = RecordBuilder::get(slot) else {
        return 0;
    };
    if record.part_len() >= PATH_MAX as u64 {
        return 0;
    }
    let Some(buffer) = record.spare::<{ NAME_MAX + 1 }>() else {
        return 0;
    };
    let (parent, len) = if setting(|settings| &settings.direct_load_type) == 0 {
        copy_name(dentry, buffer)
    } else {
        load_name(dentry, buffer)
    };
    buffer[len] = 0;
    record.advance(len as u64 + 1);
    parent
}

/// Puts a dentry's name in `buffer`. Returns its parent, and the name's length.
#[inline(always)]
fn load_name(dentry: u64, buffer: &mut [u8; NAME_MAX + 1]) -> (u64, usize) {
    let [hash_and_len, text]: [u64; 2] = load_member(dentry, M::DentryName);
    let len = (hash_and_len >> 32) as usize & NAME_MAX;
    if len <= LOADED_NAME_MAX {
        let pairs = buffer.as_mut_ptr().cast::<[u64; 2]>();
        for index in 0..LOADED_NAME_MAX / 16 {
            // SAFETY: the room holds these words, and both architectures that we support allow
            // unaligned access.
            unsafe { pairs.add(index).write(load(text + index as u64 * 16)) };
        }
    } else {
        AddressSpace::Kernel.copy(&mut buffer[..len], text);
    }
    (load_member(dentry, M::DentryParent), len)
}

/// The same as [`load_name`], with as few calls of the kernel's helper as possible.
#[inline(always)]
fn copy_name(dentry: u64, buffer: &mut [u8; NAME_MAX + 1]) -> (u64, usize) {
    // `d_name` is a hash, a length and a pointer. It nearly always follows `d_parent`, and a short
    // name's text comes two words later, so one read gets all three. It is read into the buffer
    // because older kernels leave no stack for it.
    let is_adjacent = offset(M::DentryName) == offset(M::DentryParent) + 8;
    let start = dentry.wrapping_add(offset(M::DentryName) - 8);
    AddressSpace::Kernel.copy(&mut buffer[..(SHORT_NAME_AT + SHORT_NAME_WORDS) * 8], start);
    let words = buffer.as_mut_ptr().cast::<u64>();
    // SAFETY: as in `load_name`.
    let word = |index: usize| unsafe { words.add(index).read_volatile() };
    let parent = if is_adjacent {
        word(0)
    } else {
        read_pointer(dentry, M::DentryParent)
    };
    let (len, text) = ((word(1) >> 32) as usize & NAME_MAX, word(2));
    if text == start + SHORT_NAME_AT as u64 * 8 && len <= SHORT_NAME_WORDS * 8 {
        for index in 0..SHORT_NAME_WORDS {
            // SAFETY: as above.
            unsafe { words.add(index).write_volatile(word(SHORT_NAME_AT + index)) };
        }
    } else {
        AddressSpace::Kernel.copy(&mut buffer[..len], text);
    }
    (parent, len)
}

/// Where a `struct file` keeps its path, or 0 for no file.
#[inline(always)]
pub fn path_of_file(file: u64) -> u64 {
    if file == 0 {
        0
    } else {
        file + offset(M::FilePath)
    }
}

/// The path behind one of the current task's descriptors, or its working folder.
#[inline(always)]
pub fn path_of_fd(fd: i32) -> u64 {
    if fd == AT_FDCWD {
        read_pointer(task::current(), M::TaskFs) + offset(M::FsCwd)
    } else {
        path_of_file(task::file_at(fd))
    }
}

/// Adds the identity of the current task's root folder.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_root(slot: u32) -> u32 {
    let Some(record) = RecordBuilder::get(slot) else {
        return 0;
    };
    let [vfs, dentry]: [u64; 2] = load_member(load_member(task::current(), M::TaskFs), M::FsRoot);
    let mount: u32 = load_member(vfs.wrapping_sub(offset(M::MountVfs)), M::MountId);
    record.push(
        Tag::Root,
        RootId {
            mount: mount.into(),
            inode: load_member(load_member(dentry, M::DentryInode), M::InodeNumber),
        },
    );
    0
}
