//! Following the symbolic links in a name that the kernel did not resolve for us.
//!
//! This happens a moment after the act, in the process's own root. A link made since then is not
//! followed, and only what the kernel has cached is looked at, so a sandbox cannot hang the
//! collector on a file system of its own.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use procfs::process::Process;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, open, openat2, readlinkat, statx,
};
use rustix::io::Errno;
use sandtrail_common::kernel::RootId;

use super::path::{RawPath, UnresolvedPath, components};
use crate::bounded_cache::BoundedCache;
use crate::event::Time;

/// The kernel's own limit for one look-up.
const LINKS_MAX: usize = 40;
const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

static OWN_ROOT: LazyLock<Option<(RootId, OwnedFd)>> = LazyLock::new(|| {
    let root = open("/", FOLDER, Mode::empty()).ok()?;
    Some((identify(root.as_fd())?, root))
});

/// The links that the sandbox had created at the time of the current record, from path to target.
/// They may be gone from the disk by now.
pub type SymlinkCache = BoundedCache<Box<[u8]>, Box<[u8]>>;

/// The process whose root a name is resolved in, and the time of its system call.
#[derive(Clone, Copy)]
pub struct ResolveContext<'a> {
    pub links: &'a SymlinkCache,
    pub pid: u32,
    pub root: Option<RootId>,
    pub time: Time,
}

pub fn resolve(name: &UnresolvedPath, follow_last: bool, context: ResolveContext) -> RawPath {
    let followed = if follow_last {
        name.rest.len()
    } else {
        name.rest.len().saturating_sub(1)
    };
    if followed == 0 || name.base.truncated {
        return name.lexical();
    }
    let whole = [&[&name.base.bytes[..]], &name.rest[..followed]]
        .concat()
        .join(&b'/');
    let resolved = in_root(context, |root| {
        // There is usually no link, which one look-up can confirm.
        look_up(root, &whole, OFlags::empty()).err()?;
        Some(follow(root, name, follow_last, context))
    });
    resolved.unwrap_or_else(|| name.lexical())
}

/// Whether a resolved path is a folder now.
pub fn is_folder(path: &RawPath, context: ResolveContext) -> bool {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW;
    in_root(context, |root| look_up(root, &path.bytes, flags).ok()).is_some()
}

/// `None` if the process's root can no longer be reached.
fn in_root<T>(context: ResolveContext, look: impl FnOnce(BorrowedFd) -> Option<T>) -> Option<T> {
    if let Some((own, root)) = &*OWN_ROOT
        && Some(*own) == context.root
    {
        return look(root.as_fd());
    }
    let root = open(format!("/proc/{}/root", context.pid), FOLDER, Mode::empty()).ok()?;
    if identify(root.as_fd()) != context.root {
        return None;
    }
    look(root.as_fd())
}

fn follow(
    root: BorrowedFd,
    name: &UnresolvedPath,
    follow_last: bool,
    context: ResolveContext,
) -> RawPath {
    let mut path = name.base.clone();
    let mut remaining: Vec<Vec<u8>> = name
        .rest
        .iter()
        .rev()
        .map(|component| component.to_vec())
        .collect();
    let mut links = 0;
    while let Some(component) = remaining.pop() {
        path = path.join(&component);
        // Links in /proc would be read as the collector's own.
        let may_follow = (follow_last || !remaining.is_empty())
            && links < LINKS_MAX
            && !path.bytes.starts_with(b"/proc/");
        let remembered = || {
            context
                .links
                .get(&path.bytes[..])
                .map(|target| target.to_vec())
        };
        if may_follow
            && let Some(target) = remembered().or_else(|| link_target(root, &path.bytes, context))
        {
            links += 1;
            path.pop();
            if target.starts_with(b"/") {
                path = path.join(b"/");
            }
            remaining.extend(components(&target).rev().map(<[u8]>::to_vec));
        }
    }
    path
}

fn link_target(root: BorrowedFd, path: &[u8], context: ResolveContext) -> Option<Vec<u8>> {
    let link = look_up(root, path, OFlags::NOFOLLOW).ok()?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(
        &link,
        "",
        flags,
        StatxFlags::TYPE | StatxFlags::BTIME | StatxFlags::CTIME | StatxFlags::MNT_ID,
    )
    .ok()?;
    // Unlike the time of modification, neither of these can be set.
    let created = if status.stx_mask & StatxFlags::BTIME.bits() != 0 {
        status.stx_btime
    } else {
        status.stx_ctime
    };
    let created = Time(
        created
            .tv_sec
            .saturating_mul(1_000_000_000)
            .saturating_add(created.tv_nsec.into()),
    );
    let is_link = FileType::from_raw_mode(status.stx_mode.into()) == FileType::Symlink;
    if !is_link || created > context.time || is_on_fuse(status.stx_mnt_id, context.pid) {
        return None;
    }
    Some(readlinkat(&link, "", Vec::new()).ok()?.into_bytes())
}

/// Reading a link on FUSE waits for the program behind it, which may be the sandbox's own.
fn is_on_fuse(mount: u64, pid: u32) -> bool {
    let mounts = Process::new(pid as i32).and_then(|process| process.mountinfo());
    let mounts = mounts.or_else(|_| Process::myself()?.mountinfo());
    mounts.is_ok_and(|mounts| {
        mounts
            .iter()
            .any(|entry| entry.mnt_id as u64 == mount && entry.fs_type.starts_with("fuse"))
    })
}

fn look_up(root: BorrowedFd, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED;
    openat2(
        root,
        path,
        flags | OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        resolve,
    )
}

fn identify(file: BorrowedFd) -> Option<RootId> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(file, "", flags, StatxFlags::MNT_ID | StatxFlags::INO).ok()?;
    Some(RootId {
        mount: status.stx_mnt_id,
        inode: status.stx_ino,
    })
}
