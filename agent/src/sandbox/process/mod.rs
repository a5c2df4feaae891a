//! What the system says of a process.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "macos.rs")]
mod system;

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use self::system::{adopt_orphans, end_with_parent, pending_signals, variable};
use crate::event::ProcessId;

/// No real chain of parents is longer; a changing one must not be followed for ever.
const ANCESTORS_MAX: usize = 256;

/// A process that is still there when its run ends.
#[derive(Debug, Serialize, Deserialize)]
pub struct SurvivingProcess {
    pub pid: u32,
    pub name: String,
}

struct ProcessInfo {
    parent: u32,
    /// In clock ticks.
    start: u64,
    is_alive: bool,
    /// Its main thread has begun to exit.
    is_exiting: bool,
    name: String,
}

pub fn id(pid: u32) -> Option<ProcessId> {
    Some(ProcessId {
        pid,
        start_ticks: system::process_info(pid).ok()?.start,
    })
}

pub fn parent(pid: u32) -> Option<u32> {
    Some(system::process_info(pid).ok()?.parent).filter(|parent| *parent != 0)
}

pub fn is_child(pid: u32, of: u32) -> Result<bool> {
    Ok(system::process_info(pid)
        .with_context(|| format!("cannot look at process {pid}"))?
        .parent
        == of)
}

/// Nearest first.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(parent(pid), |pid| parent(*pid)).take(ANCESTORS_MAX)
}

pub fn descendants(ancestor: u32) -> Vec<u32> {
    system::all()
        .into_iter()
        .filter(|pid| ancestors(*pid).any(|above| above == ancestor))
        .collect()
}

/// `None` if it has ended, whether or not it has been waited for.
pub fn if_alive(pid: u32) -> Option<SurvivingProcess> {
    system::process_info(pid)
        .ok()
        .filter(|process_info| process_info.is_alive)
        .map(|process_info| SurvivingProcess {
            pid,
            name: process_info.name,
        })
}

/// A process that was killed closes its sockets well before it has ended, if it has probes to free.
pub fn is_ending(pid: u32) -> bool {
    !system::process_info(pid).is_ok_and(|it| it.is_alive && !it.is_exiting)
}

/// The files that a process has open for writing, by their paths as it sees them. Every
/// descriptor is looked at, because any of them may be a transcript.
pub fn files_being_written(pid: u32) -> Vec<PathBuf> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    let written = descriptors.filter(|link| {
        link.metadata()
            .is_ok_and(|link| !link.permissions().readonly())
    });
    written
        .filter_map(|link| std::fs::read_link(link.path()).ok())
        .collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    fn a_file_is_found_behind_many_other_descriptors() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().canonicalize().unwrap().join("transcript");
        let first = File::create(&path).unwrap();
        let _copies: Vec<File> = (0..260).map(|_| first.try_clone().unwrap()).collect();
        let written = files_being_written(std::process::id());
        assert_eq!(written.iter().filter(|it| **it == path).count(), 261);
    }
}
