//! Looking at the version 2 hierarchy of cgroups.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
#[cfg(target_os = "linux")]
use procfs::process::Process;

const NOT_MOUNTED: &str = "cgroup v2 is not mounted";

/// Each mount's folder, and the cgroup that it shows, which is `/..` or the like if that is above
/// our namespace's top. One that is hidden under another is left out.
#[cfg(target_os = "linux")]
fn mounts() -> Result<Vec<(PathBuf, String)>> {
    let mounts = Process::myself()?.mountinfo()?.into_iter().rev();
    let usable = mounts.filter(|mount| {
        mount.fs_type == "cgroup2" && mount.mount_point.join("cgroup.controllers").exists()
    });
    let mut seen = std::collections::BTreeSet::new();
    Ok(usable
        .filter(|mount| seen.insert(mount.mount_point.clone()))
        .map(|it| (it.mount_point, it.root))
        .collect())
}

/// The path of a process's cgroup.
#[cfg(target_os = "linux")]
fn membership(pid: u32) -> Result<PathBuf> {
    let unified = Process::new(pid as i32)?
        .cgroups()?
        .0
        .into_iter()
        .find(|membership| membership.hierarchy == 0);
    Ok(unified.context(NOT_MOUNTED)?.pathname.into())
}

#[cfg(not(target_os = "linux"))]
fn mounts() -> Result<Vec<(PathBuf, String)>> {
    Ok(Vec::new())
}

#[cfg(not(target_os = "linux"))]
fn membership(_pid: u32) -> Result<PathBuf> {
    anyhow::bail!(NOT_MOUNTED)
}

/// The folder of the topmost cgroup that this process can see.
pub fn root() -> Result<PathBuf> {
    let depth = |cgroup: &str| {
        Path::new(cgroup)
            .iter()
            .map(|name| if name == ".." { -1 } else { 1 })
            .sum::<i32>()
    };
    mounts()?
        .into_iter()
        .min_by_key(|(_, cgroup)| depth(cgroup))
        .map(|(folder, _)| folder)
        .context(NOT_MOUNTED)
}

/// The folder of a process's cgroup.
pub fn folder_of(pid: u32) -> Result<PathBuf> {
    let path = membership(pid)?;
    for (mount_point, mount_root) in mounts()? {
        if let Some(folder) = folder_in_mount(&path, &mount_point, &mount_root)
            && folder.exists()
        {
            return Ok(folder);
        }
    }
    anyhow::bail!(NOT_MOUNTED)
}

/// The folder of the cgroup at `path`, if this mount includes it.
fn folder_in_mount(path: &Path, mount_point: &Path, mount_root: &str) -> Option<PathBuf> {
    match path.strip_prefix(mount_root) {
        Ok(below) if below.starts_with("..") => None,
        Ok(below) => Some(mount_point.join(below)),
        Err(_) if mount_root.starts_with("/..") => {
            Some(resolve(namespace_top()?, path)).filter(|folder| folder.starts_with(mount_point))
        }
        Err(_) => None,
    }
}

/// The folder of our cgroup namespace's top, in a container that is given the host's mount. The
/// kernel does not name the cgroups on the way there, so this looks for the one that lists this
/// process.
fn namespace_top() -> Option<&'static Path> {
    static TOP: OnceLock<Option<PathBuf>> = OnceLock::new();
    let search = || {
        let pid = std::process::id();
        let own = subtree(&root().ok()?)
            .into_iter()
            .find(|folder| own_members(folder).contains(&pid))?;
        own.ancestors()
            .nth(membership(pid).ok()?.iter().skip(1).count())
            .map(Path::to_owned)
    };
    TOP.get_or_init(search).as_deref()
}

/// Where a cgroup's path, which may begin by going up, leads from `top`.
fn resolve(top: &Path, path: &Path) -> PathBuf {
    let mut folder = top.to_owned();
    for name in path.iter().skip(1) {
        if name == ".." {
            folder.pop();
        } else {
            folder.push(name);
        }
    }
    folder
}

/// The id by which the kernel knows a cgroup.
pub fn id(folder: &Path) -> Option<u64> {
    fs::metadata(folder).ok().map(|status| status.ino())
}

/// Who could have made a cgroup: its parent's owner, or that of the nearest ancestor that is still
/// there.
pub fn creator_uid(folder: &Path) -> u32 {
    folder
        .ancestors()
        .skip(1)
        .find_map(|above| fs::metadata(above).ok())
        .map_or(0, |above| above.uid())
}

/// Visits a cgroup with its id and, if `visit` says so, then its children in the same way.
pub fn walk(top: &Path, mut visit: impl FnMut(&Path, u64) -> bool) {
    let mut pending = vec![top.to_owned()];
    while let Some(folder) = pending.pop() {
        if id(&folder).is_some_and(|id| visit(&folder, id)) {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            pending.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
    }
}

/// Parents before their children.
pub fn subtree(top: &Path) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    walk(top, |folder, _| {
        folders.push(folder.to_owned());
        true
    });
    folders
}

/// The processes in a cgroup and beneath it.
pub fn members(top: &Path) -> Vec<u32> {
    subtree(top)
        .iter()
        .flat_map(|folder| own_members(folder))
        .collect()
}

fn own_members(folder: &Path) -> Vec<u32> {
    let list = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    // A process of another PID namespace is listed as 0, and writing 0 back would move the writer.
    list.lines()
        .filter_map(|pid| pid.parse().ok())
        .filter(|pid| *pid != 0)
        .collect()
}
