//! What procfs says of a process.

use std::ffi::{OsStr, OsString};
use std::io;

use procfs::process::{Process, StatFlags, all_processes};

use super::ProcessInfo;

fn process(pid: u32) -> Option<Process> {
    Process::new(pid.try_into().ok()?).ok()
}

pub fn process_info(pid: u32) -> io::Result<ProcessInfo> {
    let stat = Process::new(pid.cast_signed())
        .and_then(|process| process.stat())
        .map_err(io::Error::other)?;
    let is_alive = stat.state != 'Z' || stat.num_threads > 1;
    Ok(ProcessInfo {
        parent: stat.ppid.cast_unsigned(),
        start: stat.starttime,
        is_alive,
        is_exiting: stat.flags & StatFlags::PF_EXITING.bits() != 0,
        name: stat.comm,
    })
}

pub fn all() -> Vec<u32> {
    all_processes()
        .into_iter()
        .flatten()
        .flatten()
        .map(|process| process.pid as u32)
        .collect()
}

pub fn variable(pid: u32, name: &str) -> Option<OsString> {
    process(pid)?.environ().ok()?.remove(OsStr::new(name))
}

/// A bit for each signal that waits for the whole process.
pub fn pending_signals(pid: u32) -> Option<u64> {
    Some(process(pid)?.status().ok()?.shdpnd)
}

/// Makes this process the parent of its descendants' orphans.
pub fn adopt_orphans() -> nix::Result<()> {
    nix::sys::prctl::set_child_subreaper(true)
}

/// Has this process killed when its parent ends. Async-signal-safe.
pub fn end_with_parent() -> nix::Result<()> {
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)
}
