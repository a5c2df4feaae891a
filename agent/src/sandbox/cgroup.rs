//! The cgroup of a run.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{cgroups, process};
use crate::event::ProcessId;

/// How long processes that fork, or are slow to die, can hold up a cgroup's removal.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(2);

/// A cgroup that this process made. Dropping it sends whatever is left inside back to its parent,
/// and removes it.
pub struct Cgroup {
    path: PathBuf,
}

impl Cgroup {
    /// Makes a cgroup beneath `parent`, so that the parent's limits still apply.
    /// It counts as abandoned once `owner` has ended.
    pub fn create_in(parent: &Path, owner: u32) -> Result<Cgroup> {
        let owner = process::id(owner).context("/proc is not mounted")?;
        let path = parent.join(format!("{}{owner}", name_prefix()));
        fs::create_dir(&path)
            .with_context(|| format!("cannot make a cgroup in {}", parent.display()))?;
        let cgroup = Cgroup { path };
        fs::set_permissions(&cgroup.path, fs::Permissions::from_mode(0o755))?;
        // Whoever could make cgroups in the parent can still make them here.
        let parent_status = fs::metadata(parent)?;
        for file in [
            "",
            "cgroup.procs",
            "cgroup.subtree_control",
            "cgroup.threads",
        ] {
            let _ = chown(
                cgroup.path.join(file),
                Some(parent_status.uid()),
                Some(parent_status.gid()),
            );
        }
        Ok(cgroup)
    }

    /// Removes the cgroups in `parent` whose owners were killed.
    pub fn remove_abandoned(parent: &Path) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let owner = name
                .strip_prefix(&name_prefix())
                .and_then(|owner| ProcessId::try_from(owner.to_owned()).ok());
            if owner.is_some_and(|owner| {
                process::id(owner.pid) != Some(owner) || process::is_ending(owner.pid)
            }) {
                empty_and_remove(&entry.path());
            }
        }
    }

    /// Whether a path is that of a cgroup that was made for a run, and still there.
    pub fn is_run_cgroup(path: &Path) -> bool {
        path.file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with(&name_prefix()))
            && path.join("cgroup.procs").exists()
    }

    /// Takes ownership of a cgroup that was made before a restart.
    pub fn reclaim(path: PathBuf) -> Cgroup {
        Cgroup { path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn add_process(&self, pid: u32) -> Result<()> {
        let moved = fs::write(self.path.join("cgroup.procs"), pid.to_string());
        moved.with_context(|| format!("cannot move the command into {}", self.path.display()))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        empty_and_remove(&self.path);
    }
}

/// A cgroup's name ends with its owner's process id, which is valid only in one PID namespace.
fn name_prefix() -> String {
    format!(
        "sandtrail-{}-",
        fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
    )
}

fn empty_and_remove(path: &Path) {
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    loop {
        for pid in cgroups::members(path) {
            let _ = fs::write(path.with_file_name("cgroup.procs"), pid.to_string());
        }
        for folder in cgroups::subtree(path).iter().rev() {
            let _ = fs::remove_dir(folder);
        }
        match fs::remove_dir(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return,
            Err(error)
                if error.kind() != std::io::ErrorKind::ResourceBusy
                    || Instant::now() > deadline =>
            {
                log::warn!("cannot remove the cgroup {}: {error}", path.display());
                return;
            }
            _ => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}
