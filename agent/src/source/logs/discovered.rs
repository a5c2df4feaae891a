//! Logs that are discovered when a sandbox opens them, and how to open those safely.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::locations::format_of;
use super::stores::StoreFolder;
use super::{LogFormat, file};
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
    /// The sandbox was seen to open it, and did not have it open already.
    pub(super) is_newly_opened: bool,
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
            is_newly_opened: false,
            processes,
            owner: process.uid,
        }
    }

    /// The logs that a kernel event shows to be written: by an open, by a rename into place, or by
    /// a process that has them open already.
    pub fn in_event(event: &Event, profiles: &Profiles) -> Vec<DiscoveredLog> {
        let Some(process) = event.process.as_deref() else {
            return Vec::new();
        };
        if event.error.is_some() {
            return Vec::new();
        }
        let found = |path: &Path| {
            let format = format_of(path.to_str()?, profiles)?;
            let path = format.store.map_or(path, |kind| kind.store_path(path));
            Some(DiscoveredLog {
                is_newly_opened: event.kind != Kind::ProcessJoin,
                ..DiscoveredLog::new(path, format, process)
            })
        };
        match (event.kind, &event.file) {
            (Kind::FileOpen, Some(file)) if file.access != Some(Access::Read) => {
                Vec::from_iter(found(Path::new(&*file.path)))
            }
            (Kind::FileRename, Some(file)) => {
                Vec::from_iter(file.to.as_deref().and_then(|to| found(Path::new(to))))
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
    pub fn open(&self) -> io::Result<File> {
        file::open_inside(&self.root()?, &self.path, self.owner)
    }

    /// Opens the folder that holds a store, with the same care.
    pub(super) fn open_folder(&self) -> io::Result<StoreFolder> {
        let folder = self.path.parent().unwrap_or(&self.path);
        Ok(StoreFolder::Discovered {
            handle: file::locate_inside(&self.root()?, folder)?,
            writer: self.owner,
        })
    }

    #[cfg(target_os = "linux")]
    fn root(&self) -> io::Result<File> {
        use rustix::fs::{Mode, OFlags};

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
        root.map(File::from)
            .ok_or_else(|| io::Error::other("its writer ended before it could be opened"))
    }

    #[cfg(not(target_os = "linux"))]
    fn root(&self) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// The working folder of a process that is still running, as it sees it.
pub(super) fn working_folder(id: ProcessId) -> Option<PathBuf> {
    let folder = std::fs::read_link(format!("/proc/{}/cwd", id.pid)).ok()?;
    (process::id(id.pid) == Some(id)).then_some(folder)
}
