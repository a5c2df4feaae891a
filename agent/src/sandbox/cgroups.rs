//! Looking at the version 2 hierarchy of cgroups.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
#[cfg(target_os = "linux")]
use procfs::process::Process;

const NOT_MOUNTED: &str = "cgroup v2 is not mounted";

/// Each mount's folder, and the cgroup that it shows. A mount can be hidden under another.
#[cfg(target_os = "linux")]
fn mounts() -> Result<Vec<(PathBuf, String)>> {
    let mounts = Process::myself()?.mountinfo()?.into_iter().rev();
    let usable =
        mounts.filter(|mount| mount.fs_type == "cgroup2" && mount.mount_point.join("cgroup.controllers").exists());
    Ok(usable.map(|mount| (mount.mount_point, mount.root)).collect())
}

/// The path of a process's cgroup.
#[cfg(target_os = "linux")]
fn membership(pid: u32) -> Result<PathBuf> {
    let unified = Process::new(pid as i32)?.cgroups()?.0.into_iter().find(|membership| membership.hierarchy == 0);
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
    mounts()?.into_iter().min_by_key(|(_, cgroup)| cgroup.len()).map(|(folder, _)| folder).context(NOT_MOUNTED)
}

/// The folder of a process's cgroup.
pub fn folder_of(pid: u32) -> Result<PathBuf> {
    let path = membership(pid)?;
    let folders =
        mounts()?.into_iter().filter_map(|(folder, cgroup)| Some(folder.join(path.strip_prefix(cgroup).ok()?)));
    folders.into_iter().find(|folder| folder.exists()).context(NOT_MOUNTED)
}

/// The id by which the kernel knows a cgroup.
pub fn id(folder: &Path) -> Option<u64> {
    fs::metadata(folder).ok().map(|status| status.ino())
}

/// Who could have made a cgroup: its parent's owner, or that of the nearest ancestor that is still there.
pub fn maker(folder: &Path) -> u32 {
    folder.ancestors().skip(1).find_map(|above| fs::metadata(above).ok()).map_or(0, |above| above.uid())
}

/// Visits a cgroup with its id and, if `visit` says so, then its children in the same way.
pub fn walk(top: &Path, mut visit: impl FnMut(&Path, u64) -> bool) {
    let mut ahead = vec![top.to_owned()];
    while let Some(folder) = ahead.pop() {
        if id(&folder).is_some_and(|id| visit(&folder, id)) {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            ahead.extend(
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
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
    let lists = subtree(top).into_iter().filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok());
    // One from another PID namespace is listed as 0, which to the kernel would mean the writer itself.
    lists.collect::<String>().lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid != 0).collect()
}
