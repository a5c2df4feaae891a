//! The cgroup of a run.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use procfs::process::Process;

use super::process;
use crate::event::ProcessId;

/// How long processes that fork, or are slow to die, can hold up a cgroup's removal.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(2);

/// A cgroup that this process made. Dropping it sends whatever is left inside back to its parent, and removes it.
pub struct Cgroup {
    path: PathBuf,
    folder: File,
    id: u64,
}

impl Cgroup {
    /// The folder of a process's cgroup in the version 2 hierarchy.
    pub fn folder_of(pid: u32) -> Result<PathBuf> {
        let memberships = Process::new(pid as i32)?.cgroups()?.0;
        let unified = memberships.into_iter().find(|membership| membership.hierarchy == 0);
        let path = PathBuf::from(unified.context("cgroup v2 is not mounted")?.pathname);
        let mounts = Process::myself()?.mountinfo()?.into_iter().rev().filter(|mount| mount.fs_type == "cgroup2");
        let mut folders = mounts.filter_map(|mount| Some(mount.mount_point.join(path.strip_prefix(mount.root).ok()?)));
        // A mount can be hidden under another.
        folders.find(|folder| folder.join("cgroup.controllers").exists()).context("cgroup v2 is not mounted")
    }

    /// Makes a cgroup beneath `parent`, so that the parent's limits still apply.
    pub fn create_in(parent: &Path) -> Result<Cgroup> {
        let owner = process::id(std::process::id()).context("/proc is not mounted")?;
        let path = parent.join(format!("{}{owner}", name_prefix()));
        fs::create_dir(&path).with_context(|| format!("cannot make a cgroup in {}", parent.display()))?;
        let folder = File::open(&path)?;
        let cgroup = Cgroup { id: folder.metadata()?.ino(), path, folder };
        fs::set_permissions(&cgroup.path, fs::Permissions::from_mode(0o755))?;
        // Whoever could make cgroups in the parent can still make them here.
        let delegate = fs::metadata(parent)?;
        for file in ["", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"] {
            let _ = chown(cgroup.path.join(file), Some(delegate.uid()), Some(delegate.gid()));
        }
        Ok(cgroup)
    }

    /// Removes the cgroups in `parent` whose collectors were killed.
    pub fn clear_abandoned(parent: &Path) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let owner = name.strip_prefix(&name_prefix()).and_then(|owner| ProcessId::try_from(owner.to_owned()).ok());
            if owner
                .is_some_and(|owner| process::id(owner.pid) != Some(owner) || process::survivor(owner.pid).is_none())
            {
                dissolve(&entry.path());
            }
        }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn admit(&self, pid: u32) -> Result<()> {
        let moved = fs::write(self.path.join("cgroup.procs"), pid.to_string());
        moved.with_context(|| format!("cannot move the command into {}", self.path.display()))
    }

    /// The processes in it and beneath it.
    pub fn members(&self) -> Vec<u32> {
        subtree(&self.path).iter().flat_map(|folder| pids(folder)).collect()
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        dissolve(&self.path);
    }
}

/// The name goes on with its collector's process id, which means something only in this PID namespace.
fn name_prefix() -> String {
    format!("sandtrail-{}-", fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()))
}

fn dissolve(path: &Path) {
    let deadline = Instant::now() + REMOVAL_PATIENCE;
    loop {
        for folder in subtree(path).iter().rev() {
            for pid in pids(folder) {
                let _ = fs::write(path.with_file_name("cgroup.procs"), pid.to_string());
            }
            let _ = fs::remove_dir(folder);
        }
        match fs::remove_dir(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return,
            Err(error) if error.kind() != std::io::ErrorKind::ResourceBusy || Instant::now() > deadline => {
                return log::warn!("cannot remove the cgroup {}: {error}", path.display());
            }
            _ => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

/// Parents before their children.
fn subtree(path: &Path) -> Vec<PathBuf> {
    let mut folders = vec![path.to_owned()];
    let mut next = 0;
    while let Some(folder) = folders.get(next) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
        );
        next += 1;
    }
    folders
}

/// One from another PID namespace is listed as 0, which to the kernel would mean the writer itself.
fn pids(folder: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid != 0).collect()
}
