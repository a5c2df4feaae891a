//! What procfs says of a process.

use std::path::PathBuf;

use procfs::process::{Process, Stat, all_processes};
use serde::{Deserialize, Serialize};

use crate::event::ProcessId;

/// No real chain of parents is longer; a changing one must not be followed for ever.
const ANCESTORS_MAX: usize = 256;
const DESCRIPTORS_MAX: usize = 256;

/// A process that is still there when its run ends.
#[derive(Debug, Serialize, Deserialize)]
pub struct Survivor {
    pub pid: u32,
    pub name: String,
}

fn stat(pid: u32) -> Option<Stat> {
    Process::new(pid.try_into().ok()?).ok()?.stat().ok()
}

pub fn id(pid: u32) -> Option<ProcessId> {
    Some(ProcessId { pid, start_ticks: stat(pid)?.starttime })
}

pub fn parent(pid: u32) -> Option<u32> {
    u32::try_from(stat(pid)?.ppid).ok().filter(|parent| *parent != 0)
}

/// Nearest first.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(parent(pid), |pid| parent(*pid)).take(ANCESTORS_MAX)
}

pub fn descendants(ancestor: u32) -> Vec<u32> {
    let pids = all_processes().into_iter().flatten().flatten().map(|process| process.pid as u32);
    pids.filter(|pid| ancestors(*pid).any(|above| above == ancestor)).collect()
}

/// `None` if it has ended, whether or not it has been waited for.
pub fn survivor(pid: u32) -> Option<Survivor> {
    stat(pid).filter(|stat| stat.state != 'Z' || stat.num_threads > 1).map(|stat| Survivor { pid, name: stat.comm })
}

/// As the process sees them.
pub fn files_being_written(pid: u32) -> Vec<PathBuf> {
    let descriptors =
        std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().take(DESCRIPTORS_MAX);
    let written = descriptors.filter(|link| link.metadata().is_ok_and(|link| !link.permissions().readonly()));
    written.filter_map(|link| std::fs::read_link(link.path()).ok()).collect()
}
