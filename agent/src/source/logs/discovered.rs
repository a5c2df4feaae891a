//! Logs that are discovered when a sandbox opens them, and how to open those safely.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::LogFormat;
use super::locations::format_of;
use crate::agents::Profiles;
use crate::event::{Access, Event, Kind, Process, ProcessId};
use crate::sandbox::process;

/// A log that a process in a sandbox writes.
pub struct DiscoveredLog {
    /// As the process sees it.
    pub path: PathBuf,
    pub format: LogFormat,
    /// The path is from an old checkpoint, and this process may have no such file.
    pub is_speculative: bool,
    /// The sandbox has no root of its own, as far as is known.
    pub is_on_host: bool,
    /// The writer, then its parent.
    processes: Vec<ProcessId>,
    owner: Option<u32>,
}

impl DiscoveredLog {
    pub fn from_checkpoint(path: &Path, format: LogFormat, process: &Process) -> DiscoveredLog {
        DiscoveredLog {
            is_speculative: true,
            ..DiscoveredLog::new(path, format, process)
        }
    }

    fn new(path: &Path, format: LogFormat, process: &Process) -> DiscoveredLog {
        let processes = [process.id].into_iter().chain(process.parent).collect();
        DiscoveredLog {
            path: path.to_owned(),
            format,
            is_speculative: false,
            is_on_host: false,
            processes,
            owner: process.uid,
        }
    }

    /// The logs that a kernel event shows to be written: by an open, or by a process that has them
    /// open already.
    pub fn in_event(event: &Event, profiles: &Profiles) -> Vec<DiscoveredLog> {
        let Some(process) = event.process.as_deref() else {
            return Vec::new();
        };
        if event.error.is_some() {
            return Vec::new();
        }
        let found = |path: &Path| {
            Some(DiscoveredLog::new(
                path,
                format_of(path.to_str()?, profiles)?,
                process,
            ))
        };
        match (event.kind, &event.file) {
            (Kind::FileOpen, Some(file)) if file.access != Some(Access::Read) => {
                Vec::from_iter(found(Path::new(&*file.path)))
            }
            (Kind::ProcessJoin, _) => process::files_being_written(process.pid)
                .iter()
                .filter_map(|path| found(path))
                .collect(),
            _ => Vec::new(),
        }
    }

    /// The process that opened the log.
    pub(super) fn writer(&self) -> Option<ProcessId> {
        self.processes.first().copied()
    }

    /// Opens the log inside its writer's root. The kernel reported the path with every link
    /// resolved, so a link in it was planted since, and is not followed.
    #[cfg(target_os = "linux")]
    pub fn open(&self) -> io::Result<File> {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::MetadataExt;

        use rustix::fs::{Mode, OFlags, ResolveFlags};

        let handle = OFlags::PATH | OFlags::CLOEXEC;
        let root_of = |id: &ProcessId| {
            let root =
                rustix::fs::open(format!("/proc/{}/root", id.pid), handle, Mode::empty()).ok()?;
            // Checked after the open, in case the pid has been reused.
            if process::id(id.pid) != Some(*id) {
                return None;
            }
            Some(root)
        };
        let mut root = self.processes.iter().find_map(root_of);
        if root.is_none() && self.is_on_host {
            root = rustix::fs::open("/", handle, Mode::empty()).ok();
        }
        let root =
            root.ok_or_else(|| io::Error::other("its writer ended before it could be opened"))?;
        let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let located = File::from(rustix::fs::openat2(
            root,
            &self.path,
            handle,
            Mode::empty(),
            inside,
        )?);
        let status = located.metadata()?;
        super::file::ensure_regular(&status)?;
        // Otherwise a hard link could make us read, for one user, a file that only another may
        // read.
        if ![Some(0), Some(status.uid())].contains(&self.owner) {
            return Err(io::Error::other(
                "it belongs to another user than its writer",
            ));
        }
        super::file::open(Path::new(&format!("/proc/self/fd/{}", located.as_raw_fd())))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn open(&self) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
