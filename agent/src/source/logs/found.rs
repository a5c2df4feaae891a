//! Logs that a sandbox gives away by opening them, and reading those without being led anywhere else.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::RegexSet;

use super::Format;
use crate::event::{Access, Event, Kind, Process, ProcessId};
use crate::sandbox::process;

/// By how their paths end, since a home can be anywhere. OpenShell's JSON repeats its shorthand, and may be off.
const KNOWN_LOG_PATHS: [(&str, &str); 3] = [
    (
        "claude-code",
        r"/projects/[^/]+/(?:[0-9a-f-]{36}|(?:[0-9a-f-]{36}/subagents/(?:.+/)?)?agent-[^/]+)\.jsonl$",
    ),
    ("codex", r"/sessions/(?:.+/)?rollout-[^/]+\.jsonl$"),
    ("openshell", r"/var/log/openshell\.[0-9-]+\.log$"),
];

pub struct Found {
    /// As the process sees it.
    pub path: PathBuf,
    pub format: Format,
    /// Nothing shows that this process has such a file.
    pub is_a_hunch: bool,
    /// The sandbox has no root of its own, as far as is known.
    pub is_on_host: bool,
    /// The writer, then its parent.
    processes: Vec<ProcessId>,
    owner: Option<u32>,
}

impl Found {
    pub fn hunch(path: &Path, format: Format, process: &Process) -> Found {
        Found {
            is_a_hunch: true,
            ..Found::new(path, format, process)
        }
    }

    fn new(path: &Path, format: Format, process: &Process) -> Found {
        let processes = [process.id].into_iter().chain(process.parent).collect();
        Found {
            path: path.to_owned(),
            format,
            is_a_hunch: false,
            is_on_host: false,
            processes,
            owner: process.uid,
        }
    }

    /// The logs that a kernel event shows to be written: by an open, or by a process that has them open already.
    pub fn shown_by(event: &Event) -> Vec<Found> {
        let Some(process) = event.process.as_deref().filter(|_| event.error.is_none()) else {
            return Vec::new();
        };
        let found = |path: &Path| Some(Found::new(path, format_of(path.to_str()?)?, process));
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

    /// The kernel gave the path with every link resolved, so a link in it has been put there since.
    #[cfg(target_os = "linux")]
    pub fn open(&self) -> io::Result<File> {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::MetadataExt;

        use rustix::fs::{Mode, OFlags, ResolveFlags};

        let handle = OFlags::PATH | OFlags::CLOEXEC;
        let root_of = |id: &ProcessId| {
            let root =
                rustix::fs::open(format!("/proc/{}/root", id.pid), handle, Mode::empty()).ok();
            root.filter(|_| process::id(id.pid) == Some(*id))
        };
        let host = || {
            self.is_on_host
                .then(|| rustix::fs::open("/", handle, Mode::empty()).ok())?
        };
        let root = self.processes.iter().find_map(root_of).or_else(host);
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
        super::tailer::ensure_regular(&status)?;
        // Or a hard link would have us read, for a user, what only another may.
        if ![Some(0), Some(status.uid())].contains(&self.owner) {
            return Err(io::Error::other(
                "it belongs to another user than its writer",
            ));
        }
        super::tailer::open(Path::new(&format!("/proc/self/fd/{}", located.as_raw_fd())))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn open(&self) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

fn format_of(path: &str) -> Option<Format> {
    static PATTERNS: LazyLock<Option<RegexSet>> =
        LazyLock::new(|| RegexSet::new(KNOWN_LOG_PATHS.map(|(_, pattern)| pattern)).ok());
    let index = (path.ends_with(".jsonl") || path.ends_with(".log"))
        .then(|| PATTERNS.as_ref()?.matches(path).iter().next())??;
    Format::named(KNOWN_LOG_PATHS[index].0).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logs_are_known_wherever_their_home_is() {
        let cases = [
            ("/h/.claude/projects/-w/ID.jsonl", "claude-code"),
            (
                "/cfg/projects/-w/ID/subagents/workflows/w1/agent-a1.jsonl",
                "claude-code",
            ),
            ("/h/.claude/projects/-w/agent-a1.jsonl", "claude-code"),
            (
                "/x/sessions/2026/01/02/rollout-2026-01-02T03-04-05-ID.jsonl",
                "codex",
            ),
            ("/var/log/openshell.2026-01-02.log", "openshell"),
            ("/h/.claude/history.jsonl", ""),
            ("/h/projects/app/data.jsonl", ""),
            ("/var/log/openshell-ocsf.2026-01-02.log", ""),
        ];
        for (path, format) in cases {
            let path = path.replace("ID", "01234567-89ab-cdef-0123-456789abcdef");
            assert_eq!(
                format_of(&path).map_or("", |format| format.name),
                format,
                "{path}"
            );
        }
    }
}
