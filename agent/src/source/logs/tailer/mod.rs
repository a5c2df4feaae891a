//! Following files: those that match a glob, now or later, and those that a sandbox was seen to
//! write. It polls, which works on every system and file system, and costs one `stat` per file.

mod attach;
mod rotation;
mod scan;
mod stores;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use self::stores::FollowedStore;
use super::discovered::DiscoveredLog;
use super::feed::{Checkpoint, FeedClosed, FeedCommand, FeedSender, SourceFeed};
use super::file::{FileVersion, Inode};
use super::followed::{FollowedLog, ReadOutcome};
use super::{LogFormat, LogSpec, TranscriptSearch};
use crate::bounded_cache::BoundedCache;
use crate::event::{Event, GapReason, Kind, Log, Source, Time, Trust};
use crate::sandbox::User;
use crate::waker::WakerHandle;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(400);
/// A log that has not changed for this long is idle, and its parser is flushed.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// A writer may keep using a file after it is renamed or removed, so that stays open this long.
const CLOSE_AFTER: Duration = Duration::from_secs(60);
/// How long the start of a run, and with it the collector, waits for its logs' initial sizes.
const FIRST_SCAN_TIMEOUT: Duration = Duration::from_millis(500);

/// Which logs to follow, and how.
#[derive(Default)]
pub struct TailTask {
    /// The prefix of its checkpoints' keys.
    pub key_prefix: &'static str,
    pub specs: Vec<LogSpec>,
    pub transcript_search: Option<TranscriptSearch>,
    /// Whose rights to read with.
    pub user: Option<User>,
    /// Skip what the named logs already hold.
    pub from_now: bool,
    /// In logs that the user did not name, records from before this time are skipped.
    pub ignore_before: Time,
    pub checkpoints: Vec<Checkpoint>,
}

/// A file that may hold a log.
struct LogCandidate {
    path: PathBuf,
    format: LogFormat,
    /// The user named it.
    is_named: bool,
}

struct Tailer {
    task: TailTask,
    feed_sender: FeedSender,
    logs: Vec<FollowedLog>,
    stores: Vec<FollowedStore>,
    /// The stores that match a glob, with their versions at the last scan.
    named_stores: BoundedCache<PathBuf, Option<FileVersion>>,
    /// The files that matched at the last scan.
    listed: HashSet<Inode>,
    /// Files that could not be read, with their versions at that time.
    unreadable: BoundedCache<PathBuf, Option<FileVersion>>,
    /// Which of the globs have matched a file.
    matched: HashSet<usize>,
    next_scan: Instant,
}

/// Starts a thread that follows the task's logs.
pub fn start(task: TailTask, waker: WakerHandle) -> SourceFeed {
    let (first_scan_done, first_scan) = mpsc::channel::<()>();
    let must_wait = task.from_now;
    let feed = SourceFeed::start(waker, move |feed_sender| {
        Tailer::new(task, feed_sender).follow(first_scan_done)
    });
    if must_wait {
        let _ = first_scan.recv_timeout(FIRST_SCAN_TIMEOUT);
    }
    feed
}

impl Tailer {
    fn new(task: TailTask, feed_sender: FeedSender) -> Tailer {
        Tailer {
            task,
            feed_sender,
            logs: Vec::new(),
            stores: Vec::new(),
            named_stores: BoundedCache::new(attach::LOGS_MAX),
            listed: HashSet::default(),
            unreadable: BoundedCache::new(1024),
            matched: HashSet::default(),
            next_scan: Instant::now(),
        }
    }

    fn follow(mut self, first_scan_done: mpsc::Sender<()>) -> Result<(), FeedClosed> {
        if let Some(user) = self.task.user
            && let Err(error) = user.restrict_thread()
        {
            drop(first_scan_done);
            return self.warn(format!("cannot read them as the run's user: {error}"));
        }
        self.resume_from_checkpoints();
        if self.task.from_now {
            let listed = self.list();
            let is_in_time = first_scan_done.send(()).is_ok();
            self.skip_existing_content(listed, is_in_time)?;
        }
        loop {
            let has_more = self.poll()?;
            let pause = if has_more {
                Duration::ZERO
            } else {
                self.poll_interval()
            };
            match self.feed_sender.wait(pause) {
                FeedCommand::Follow(found) => self.open_found(&found)?,
                FeedCommand::Continue => {}
                FeedCommand::Finish => return self.finish(),
            }
        }
    }

    fn resume_from_checkpoints(&mut self) {
        for checkpoint in std::mem::take(&mut self.task.checkpoints) {
            if checkpoint.key.starts_with(self.task.key_prefix)
                && let Ok(format) = LogFormat::named(&checkpoint.format)
            {
                if format.store.is_some() {
                    self.add_store(checkpoint, format);
                } else {
                    self.logs
                        .push(FollowedLog::new(checkpoint, format, self.trust()));
                }
            }
        }
    }

    fn poll_interval(&self) -> Duration {
        let logs = self.logs.iter().map(|log| log.changed);
        let stores = self.stores.iter().map(|store| store.changed);
        let is_idle = logs
            .chain(stores)
            .all(|changed| changed.elapsed() > IDLE_AFTER);
        if is_idle && !self.task.from_now {
            IDLE_POLL_INTERVAL
        } else {
            POLL_INTERVAL
        }
    }

    /// Whether the user named these logs. If not, they are the sandbox's own files.
    fn has_named_logs(&self) -> bool {
        !self.task.specs.is_empty()
    }

    fn trust(&self) -> Trust {
        if self.has_named_logs() {
            Trust::Host
        } else {
            Trust::Sandbox
        }
    }

    /// Reads from each log once. Returns whether there is more to read.
    fn poll(&mut self) -> Result<bool, FeedClosed> {
        let mut has_more = false;
        for index in 0..self.logs.len() {
            has_more |= self.read(index)?;
        }
        for index in 0..self.stores.len() {
            has_more |= self.read_store(index, false)?;
        }
        // A rotated file is read to its end before the file that replaced it.
        if !has_more && Instant::now() >= self.next_scan {
            has_more = self.scan()?;
        }
        self.flush_idle_logs()?;
        Ok(has_more)
    }

    /// Also closes the files that were renamed or removed long ago.
    fn flush_idle_logs(&mut self) -> Result<(), FeedClosed> {
        let has_named_logs = self.has_named_logs();
        for log in &mut self.logs {
            let idle_for = log.changed.elapsed();
            if idle_for <= IDLE_AFTER {
                continue;
            }
            let is_unlisted = has_named_logs
                && log
                    .checkpoint
                    .inode
                    .is_some_and(|inode| !self.listed.contains(&inode));
            let is_gone = |file: &File| is_unlisted || is_unlinked(file);
            if idle_for > CLOSE_AFTER && log.file.as_ref().is_some_and(is_gone) {
                log.read(&self.feed_sender, true)?;
                log.flush(&self.feed_sender, true)?;
                log.file = None;
                log.checkpoint.inode = None;
            } else if log.needs_flush {
                log.flush(&self.feed_sender, false)?;
            }
        }
        Ok(())
    }

    /// Reads a batch from one log. Returns whether there is more to read.
    fn read(&mut self, index: usize) -> Result<bool, FeedClosed> {
        let log = &mut self.logs[index];

        match log.read(&self.feed_sender, false)? {
            ReadOutcome::CaughtUp => {
                if let Some(warning) = log.take_warning() {
                    self.warn(warning)?;
                }
                Ok(false)
            }
            ReadOutcome::HasMore => Ok(true),
            ReadOutcome::Replaced => {
                let file = log.file.take();
                let candidate = LogCandidate {
                    path: log.path(),
                    format: log.format,
                    is_named: self.has_named_logs(),
                };
                self.find_rotated_file(index)?;
                let Some(file) = file else {
                    return Ok(false);
                };
                Ok(self.attach(&candidate, file)?.is_some())
            }
        }
    }

    fn open_found(&mut self, found: &DiscoveredLog) -> Result<(), FeedClosed> {
        if let Some(kind) = found.format.store {
            return self.open_found_store(found, kind);
        }
        let candidate = LogCandidate {
            path: found.path.clone(),
            format: found.format,
            is_named: false,
        };
        match found.open() {
            Ok(file) => {
                if let Some(index) = self.attach(&candidate, file)? {
                    self.logs[index].writer = found.writer();
                    self.read(index)?;
                }
                Ok(())
            }
            Err(error) => {
                // Its writer may have ended since an earlier open that succeeded.
                let is_open = self
                    .logs
                    .iter()
                    .any(|log| log.file.is_some() && log.path() == found.path);
                if found.is_speculative || is_open {
                    return Ok(());
                }
                self.report_unreadable(candidate.path, None, &error)
            }
        }
    }

    /// Reads every log to its end, and reports what was skipped or never found.
    fn finish(mut self) -> Result<(), FeedClosed> {
        self.next_scan = Instant::now();
        while self.poll()? {
            self.next_scan = Instant::now();
        }
        for log in &mut self.logs {
            log.read_all(&self.feed_sender, true)?;
            log.flush(&self.feed_sender, true)?;
            if let Some(event) = unknown_records_event(&log.checkpoint, log.describe_unknown()) {
                self.feed_sender.send_event(event)?;
            }
        }
        for index in 0..self.stores.len() {
            while self.read_store(index, true)? {}
            let store = &self.stores[index];
            let unknown = store.reader.progress.counts.describe_unknown();
            if let Some(event) = unknown_records_event(&store.checkpoint, unknown) {
                self.feed_sender.send_event(event)?;
            }
        }
        for (index, spec) in self.task.specs.iter().enumerate() {
            if !self.matched.contains(&index) {
                self.warn(format!("no file that could be read matched {}", spec.glob))?;
            }
        }
        if let Some(warning) = self
            .task
            .transcript_search
            .as_ref()
            .and_then(TranscriptSearch::not_found_warning)
        {
            self.warn(warning)?;
        }
        Ok(())
    }

    /// Records a gap, once for each path.
    fn report_unreadable(
        &mut self,
        path: PathBuf,
        version: Option<FileVersion>,
        error: &io::Error,
    ) -> Result<(), FeedClosed> {
        let is_reported = self.unreadable.get(&path).is_some();
        self.unreadable.insert(path.clone(), version);
        if is_reported {
            return Ok(());
        }
        let event = Event::gap(Time::now(), Source::Sandtrail, GapReason::LogUnread, None)
            .with_problem(error.to_string());
        self.feed_sender.send_event(event.with(|detail| {
            if let Some(gap) = &mut detail.gap {
                gap.log = Some(path.to_string_lossy().into());
            }
        }))
    }

    fn warn(&self, warning: String) -> Result<(), FeedClosed> {
        self.feed_sender
            .send_event(Event::health(Time::now(), "logs", Some(warning)))
    }
}

fn is_unlinked(file: &File) -> bool {
    file.metadata().is_ok_and(|status| status.nlink() == 0)
}

fn unknown_records_event(checkpoint: &Checkpoint, message: Option<String>) -> Option<Event> {
    let message = message?;
    let entry = Log {
        id: format!("{}-unknown", checkpoint.key),
        class: Some("unknown".into()),
        message: Some(format!("{}: {message}", checkpoint.path)),
        ..Log::default()
    };
    let event = Event::new(Time::now(), Kind::LogEntry, Source::Sandtrail);
    Some(event.with(|detail| detail.log = Some(entry)))
}
