//! The path of a kernel object, found by walking from its dentry up to the process's root.

use sandtrail_common::kernel::{Member as M, PATH_MAX, PATH_STEPS, Root, Tag, part};

use crate::draft::Draft;
use crate::memory::{Space, follow, get, offset, opaque};
use crate::task;

const NAME_MAX: usize = 255;
/// A dentry holds a name of up to this many words in itself.
const SHORT_NAME_WORDS: usize = 5;
pub const AT_FDCWD: i32 = -100;

/// Adds the path of the `struct path` at `path`, as `task` sees it. A null `path` adds an unreadable part.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_walk(slot: u32, tag: u32, flags: u32, task: u64, path: u64) -> u32 {
    let Some(draft) = Draft::of(slot) else { return 0 };
    draft.open_part();
    let outcome = if path == 0 { part::UNREADABLE } else { walk(draft, task, path) };
    draft.close_part(tag as u8, flags as u8 | outcome);
    0
}

#[inline(always)]
fn walk(draft: &mut Draft, task: u64, path: u64) -> u8 {
    let [root_vfs, root_dentry]: [u64; 2] = get(follow(task, M::TaskFs), M::FsRoot);
    let [mut vfs, mut dentry]: [u64; 2] = Space::Kernel.read(path);
    let mut top = follow(vfs, M::VfsRoot);
    for _ in 0..PATH_STEPS {
        // One test, not two: each branch here multiplies the verifier's work.
        if opaque(&((dentry ^ root_dentry) | (vfs ^ root_vfs))) == 0 {
            return 0;
        }
        if dentry == top {
            let mount = vfs.wrapping_sub(offset(M::MountVfs));
            let parent = follow(mount, M::MountParent);
            if parent == mount {
                return part::OUTSIDE_ROOT;
            }
            dentry = follow(mount, M::MountPoint);
            vfs = parent.wrapping_add(offset(M::MountVfs));
            top = follow(vfs, M::VfsRoot);
            continue;
        }
        if draft.part_len() >= PATH_MAX as u64 {
            return part::CUT;
        }
        let Some(room) = draft.room::<{ NAME_MAX + 1 }>() else { return part::CUT };
        // A name is a hash, a length and a pointer. It nearly always follows the parent, and a short one's text comes
        // two words later, so one read does for all.
        let [parent, hash_and_len, text, _, short @ ..]: [u64; 4 + SHORT_NAME_WORDS] =
            if offset(M::DentryName) == offset(M::DentryParent) + 8 {
                get(dentry, M::DentryParent)
            } else {
                let [hash_and_len, text] = get(dentry, M::DentryName);
                [follow(dentry, M::DentryParent), hash_and_len, text, 0, 0, 0, 0, 0, 0]
            };
        let len = (hash_and_len >> 32) as usize & NAME_MAX;
        if text == dentry + offset(M::DentryParent) + 32 && offset(M::DentryName) == offset(M::DentryParent) + 8 {
            // SAFETY: the room is larger, and both architectures that we support allow unaligned stores.
            unsafe { room.as_mut_ptr().cast::<[u64; SHORT_NAME_WORDS]>().write(short) };
        } else {
            Space::Kernel.copy(&mut room[..len], text);
        }
        room[len] = 0;
        draft.advance(len as u64 + 1);
        if parent == dentry {
            return part::DETACHED;
        }
        dentry = parent;
    }
    part::CUT
}

/// Where a `struct file` keeps its path, or 0 for no file.
#[inline(always)]
pub fn path_of_file(file: u64) -> u64 {
    if file == 0 { 0 } else { file + offset(M::FilePath) }
}

/// The path behind one of the current task's descriptors, or its working folder.
#[inline(always)]
pub fn path_of_fd(fd: i32) -> u64 {
    if fd == AT_FDCWD { follow(task::current(), M::TaskFs) + offset(M::FsCwd) } else { path_of_file(task::file_at(fd)) }
}

#[inline(always)]
pub fn push_root(draft: &mut Draft) {
    let [vfs, dentry]: [u64; 2] = get(follow(task::current(), M::TaskFs), M::FsRoot);
    let mount: u32 = get(vfs.wrapping_sub(offset(M::MountVfs)), M::MountId);
    draft.push(Tag::Root, Root { mount: mount.into(), inode: get(follow(dentry, M::DentryInode), M::InodeNumber) });
}
