//! Follows a running trail, and keeps each file soon after a call has changed it.
//!
//! The trail says when a file is opened for writing, and not when it is written. So a path is
//! looked at again and again, ever less often, until the processes that opened it have ended. The
//! agent never waits for any of this.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::recorder::SnapshotRecorder;
use crate::changes::path::{self, FilePath};
use crate::event::{Event, Kind, ProcessId, Source};
use crate::model::Operation;
use crate::trail::{POLL_INTERVAL, TrailReader};

/// After a pause this long, a path is left for the last look at the end of the run.
const PAUSE_MAX: Duration = Duration::from_secs(120);
const WATCHED_MAX: usize = 50_000;
/// How many paths are looked at before the trail is read again.
const LOOKS_PER_TURN: usize = 256;
/// A child may have inherited the last few files that its parent opened.
const INHERITED_MAX: usize = 8;
/// When a call returns, the paths that were opened this recently are looked at at once.
const RECENT_PAUSE: Duration = Duration::from_secs(2);

pub struct SnapshotFollower {
    is_stopped: Arc<AtomicBool>,
    thread: JoinHandle<SnapshotRecorder>,
}

struct PathWatch {
    /// The running processes that may have it open for writing.
    writers: Vec<ProcessId>,
    due: Instant,
    pause: Duration,
}

struct WatchedPaths {
    recorder: SnapshotRecorder,
    /// By relative path.
    watches: BTreeMap<FilePath, PathWatch>,
    by_writer: HashMap<ProcessId, Vec<FilePath>>,
}

impl SnapshotFollower {
    pub fn start(recorder: SnapshotRecorder, mut reader: TrailReader) -> SnapshotFollower {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let must_stop = is_stopped.clone();
        reader.with_routine = false;
        let thread = thread::spawn(move || {
            let mut watched = WatchedPaths {
                recorder,
                watches: BTreeMap::new(),
                by_writer: HashMap::default(),
            };
            while !must_stop.load(Ordering::Acquire) {
                // If the trail cannot be read, only the states between calls are lost.
                match reader.read_up_to(u64::MAX) {
                    Ok(Some(entries)) => entries.iter().for_each(|entry| watched.add(&entry.event)),
                    _ if watched.look_at_due() => {}
                    _ => thread::park_timeout(POLL_INTERVAL),
                }
            }
            watched.recorder
        });
        SnapshotFollower { is_stopped, thread }
    }

    pub fn stop(self) -> Option<SnapshotRecorder> {
        self.is_stopped.store(true, Ordering::Release);
        self.thread.thread().unpark();
        self.thread.join().ok()
    }
}

impl WatchedPaths {
    fn add(&mut self, event: &Event) {
        if event.kind == Kind::ToolEnd {
            let recent = self
                .watches
                .values_mut()
                .filter(|it| it.pause <= RECENT_PAUSE);
            recent.for_each(|watch| watch.due = Instant::now());
        }
        let Some(process) = event
            .process
            .as_ref()
            .filter(|_| event.source == Source::Kernel && event.error.is_none())
        else {
            return;
        };
        match (Operation::of(event), &event.file) {
            (Operation::Exec(_), _) => self.inherit(process.id, process.parent),
            (Operation::Exit, _) => self.end_writer(process.id),
            (Operation::Read(_), _) | (_, None) => {}
            (_, Some(file)) => {
                let root = self.recorder.start.root.clone();
                let relative = |text| {
                    path::relative(&path::from_text(text, file.escaped), &root).map(FilePath::from)
                };
                let (path, to) = (relative(&file.path), file.to.as_ref().and_then(relative));
                if let (Kind::FileRename, Some(from), Some(to)) = (event.kind, &path, &to) {
                    self.follow_rename(from, to);
                }
                let writer = (event.kind == Kind::FileOpen).then_some(process.id);
                for path in path
                    .filter(|_| file.symbolic != Some(true))
                    .into_iter()
                    .chain(to)
                {
                    self.watch(path, writer.as_slice());
                }
            }
        }
    }

    fn watch(&mut self, path: FilePath, writers: &[ProcessId]) {
        self.recorder.learn_marker(&path);
        if self.watches.len() >= WATCHED_MAX
            || self.recorder.is_skipped(&path)
            || path::before_mask(&path).is_some()
        {
            return;
        }
        let (due, pause) = (Instant::now(), POLL_INTERVAL);
        let watch = self.watches.entry(path.clone()).or_insert(PathWatch {
            writers: Vec::new(),
            due,
            pause,
        });
        (watch.due, watch.pause) = (due, pause);
        for writer in writers {
            if !watch.writers.contains(writer) {
                watch.writers.push(*writer);
                let paths = self.by_writer.entry(*writer).or_default();
                if paths.len() >= WATCHED_MAX {
                    paths.drain(..WATCHED_MAX / 2);
                }
                paths.push(path.clone());
            }
        }
    }

    /// A file that is still being written takes its writers along when its folder moves. One that is
    /// itself renamed has nearly always been written to its end.
    fn follow_rename(&mut self, from: &FilePath, to: &FilePath) {
        self.watches.remove(from);
        self.watches.remove(to);
        let inside: Vec<_> = self
            .watches
            .extract_if(path::beneath(from), |_, _| true)
            .collect();
        for (path, watch) in inside {
            self.watch(path::moved(&path, from, to), &watch.writers);
        }
    }

    fn inherit(&mut self, child: ProcessId, parent: Option<ProcessId>) {
        let paths = parent.and_then(|parent| self.by_writer.get(&parent));
        let inherited: Vec<_> = paths
            .into_iter()
            .flatten()
            .rev()
            .take(INHERITED_MAX)
            .cloned()
            .collect();
        for path in inherited {
            if let Some(watch) = self.watches.get_mut(&path)
                && !watch.writers.contains(&child)
            {
                watch.writers.push(child);
                self.by_writer.entry(child).or_default().push(path);
            }
        }
    }

    fn end_writer(&mut self, writer: ProcessId) {
        for path in self.by_writer.remove(&writer).unwrap_or_default() {
            if let Some(watch) = self.watches.get_mut(&path) {
                watch.writers.retain(|it| *it != writer);
                watch.due = Instant::now();
            }
        }
    }

    /// Returns whether any path was due.
    fn look_at_due(&mut self) -> bool {
        let now = Instant::now();
        let mut due = Vec::new();
        self.watches.retain(|path, watch| {
            if watch.due > now || due.len() >= LOOKS_PER_TURN {
                return true;
            }
            due.push((path.clone(), watch.writers.is_empty()));
            watch.due = now + watch.pause;
            watch.pause *= 2;
            !watch.writers.is_empty() && watch.pause < PAUSE_MAX
        });
        if !due.is_empty() {
            self.recorder.look_at(&due);
        }
        !due.is_empty()
    }
}
