//! Following files: those that match a glob, now or later, and those that a sandbox was seen to write.
//!
//! It polls. That works on every system and file system, and one look at a file's size costs little.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::feed::{Checkpoint, Feed, Gone, Order, Outlet};
use super::followed::{
    ContentMatch, FileVersion, FollowedLog, Inode, ReadOutcome, inode, read_head, version,
};
use super::found::Found;
use super::{Format, Guess, LogSpec, content};
use crate::bell::Rope;
use crate::event::{Event, GapReason, Kind, Log, Source, Time, Trust};
use crate::recent::Recent;
use crate::sandbox::User;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(400);
const IDLE_AFTER: Duration = Duration::from_secs(2);
const CLOSE_AFTER: Duration = Duration::from_secs(60);
/// Looking for new files takes no more than one part in this many of the time.
const SCAN_SHARE: u32 = 50;
const OPEN_MAX: usize = 32;
const LOGS_MAX: usize = 4096;
const NEIGHBOURS_MAX: usize = 64;
/// How long the start of a run, and with it the collector, waits to learn what its logs held before.
const FIRST_SCAN_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Task {
    /// The start of its checkpoints' keys.
    pub owner: &'static str,
    pub specs: Vec<LogSpec>,
    pub guess: Option<Guess>,
    /// Whose rights to read with.
    pub user: Option<User>,
    /// What the named logs hold already is not wanted.
    pub from_now: bool,
    /// Of a log that was found or guessed, records from before this time are not wanted.
    pub floor: Time,
    pub checkpoints: Vec<Checkpoint>,
}

/// A file that may hold a log.
struct LogCandidate {
    path: PathBuf,
    format: Format,
    /// The user named it.
    is_named: bool,
}

struct Tailer {
    task: Task,
    outlet: Outlet,
    logs: Vec<FollowedLog>,
    /// The files that matched at the last scan.
    listed: HashSet<Inode>,
    /// Files that could not be read, as they were then.
    unreadable: Recent<PathBuf, Option<FileVersion>>,
    /// Which of the globs have matched a file.
    matched: HashSet<usize>,
    next_scan: Instant,
}

pub fn start(task: Task, rope: Rope) -> Feed {
    let (first_scan_done, first_scan) = mpsc::channel::<()>();
    let must_wait = task.from_now;
    let feed = Feed::start(rope, move |outlet| {
        let (listed, matched) = Default::default();
        let unreadable = Recent::new(1024);
        Tailer {
            task,
            outlet,
            logs: Vec::new(),
            listed,
            unreadable,
            matched,
            next_scan: Instant::now(),
        }
        .follow(first_scan_done)
    });
    if must_wait {
        let _ = first_scan.recv_timeout(FIRST_SCAN_TIMEOUT);
    }
    feed
}

impl Tailer {
    fn follow(mut self, first_scan_done: mpsc::Sender<()>) -> Result<(), Gone> {
        if let Some(Err(error)) = self.task.user.map(User::restrict_thread) {
            drop(first_scan_done);
            return self.warn(format!("cannot read them as the run's user: {error}"));
        }
        let checkpoints = std::mem::take(&mut self.task.checkpoints);
        let resume = |at: Checkpoint| {
            Some(FollowedLog::new(
                at.clone(),
                Format::named(&at.format).ok()?,
                self.trust(),
            ))
        };
        self.logs = checkpoints
            .into_iter()
            .filter(|at| at.key.starts_with(self.task.owner))
            .filter_map(resume)
            .collect();
        if self.task.from_now {
            let listed = self.list();
            self.skip_existing_content(listed, first_scan_done.send(()).is_ok());
        }

        loop {
            let has_more = self.poll()?;
            let is_quiet = self
                .logs
                .iter()
                .all(|log| log.changed.elapsed() > IDLE_AFTER)
                && !self.task.from_now;
            match self.outlet.wait(if has_more {
                Duration::ZERO
            } else if is_quiet {
                IDLE_POLL_INTERVAL
            } else {
                POLL_INTERVAL
            }) {
                Order::Follow(found) => self.open_found(&found)?,
                Order::GoOn => {}
                Order::Finish => return self.finish(),
            }
        }
    }

    fn trust(&self) -> Trust {
        if self.task.specs.is_empty() {
            Trust::Sandbox
        } else {
            Trust::Host
        }
    }

    /// Returns whether there is more to read.
    fn poll(&mut self) -> Result<bool, Gone> {
        let mut has_more = false;
        for index in 0..self.logs.len() {
            has_more |= self.read(index)?;
        }
        // What was rotated away is read to its end before what took its place.
        if !has_more && Instant::now() >= self.next_scan {
            has_more = self.scan()?;
        }
        for log in self
            .logs
            .iter_mut()
            .filter(|log| log.changed.elapsed() > IDLE_AFTER)
        {
            let is_unlinked = |file: &File| file.metadata().is_ok_and(|status| status.nlink() == 0);
            let is_unlisted = !self.task.specs.is_empty()
                && log
                    .checkpoint
                    .inode
                    .is_some_and(|inode| !self.listed.contains(&inode));
            // Its writer may go on with a file for some time after it has lost its name.
            if log.changed.elapsed() > CLOSE_AFTER
                && log
                    .file
                    .as_ref()
                    .is_some_and(|file| is_unlisted || is_unlinked(file))
            {
                log.read(&self.outlet, true)?;
                log.flush(&self.outlet, true)?;
                (log.file, log.checkpoint.inode) = (None, None);
            } else if log.needs_flush {
                log.flush(&self.outlet, false)?;
            }
        }
        Ok(has_more)
    }

    fn read(&mut self, index: usize) -> Result<bool, Gone> {
        let log = &mut self.logs[index];
        let was_open = log.version.is_some();
        match log.read(&self.outlet, false)? {
            ReadOutcome::CaughtUp => log
                .take_warning()
                .map_or(Ok(()), |warning| self.warn(warning))
                .map(|()| false),
            ReadOutcome::HasMore => Ok(true),
            ReadOutcome::Replaced => {
                let (file, path, format) = (log.file.take(), log.path(), log.format);
                self.find_elsewhere(index, was_open)?;
                let candidate = LogCandidate {
                    path,
                    format,
                    is_named: !self.task.specs.is_empty(),
                };
                Ok(file
                    .and_then(|file| self.attach(&candidate, file))
                    .is_some())
            }
        }
    }

    fn finish(mut self) -> Result<(), Gone> {
        self.next_scan = Instant::now();
        while self.poll()? {
            self.next_scan = Instant::now();
        }
        for log in &mut self.logs {
            while matches!(log.read(&self.outlet, true)?, ReadOutcome::HasMore) {}
            log.flush(&self.outlet, true)?;
            if let Some(message) = log.unknown_in_words() {
                let (id, message) = (
                    format!("{}-unknown", log.checkpoint.key),
                    Some(format!("{}: {message}", log.checkpoint.path)),
                );
                let note = Log {
                    id,
                    class: Some("unknown".into()),
                    message,
                    truncated: false,
                };
                self.outlet.tell(
                    Event::new(Time::now(), Kind::LogEntry, Source::Sandtrail)
                        .with(|it| it.log = Some(note)),
                )?;
            }
        }
        let unmatched = self
            .task
            .specs
            .iter()
            .enumerate()
            .filter(|(index, _)| !self.matched.contains(index));
        let complaints =
            unmatched.map(|(_, spec)| format!("no file that could be read matched {}", spec.glob));
        complaints
            .chain(self.task.guess.as_ref().and_then(Guess::not_found_warning))
            .try_for_each(|warning| self.warn(warning))
    }

    /// Oldest first.
    fn list(&mut self) -> Vec<(LogCandidate, Metadata)> {
        let mut listed = Vec::new();
        for (index, spec) in self.task.specs.iter().enumerate() {
            let before = listed.len();
            let files = spec.paths().filter_map(|path| {
                Some((fs::metadata(&path).ok().filter(|it| !it.is_dir())?, path))
            });
            listed.extend(files.map(|(status, path)| {
                (
                    LogCandidate {
                        path,
                        format: spec.format,
                        is_named: true,
                    },
                    status,
                )
            }));
            self.matched
                .extend((listed.len() > before).then_some(index));
        }
        for (path, format) in self.task.guess.iter_mut().flat_map(Guess::paths) {
            listed.extend(fs::metadata(&path).map(|status| {
                (
                    LogCandidate {
                        path,
                        format,
                        is_named: false,
                    },
                    status,
                )
            }));
        }
        listed.sort_by_key(|(_, status)| (status.mtime(), status.mtime_nsec()));
        listed
    }

    fn skip_existing_content(&mut self, listed: Vec<(LogCandidate, Metadata)>, is_in_time: bool) {
        for (candidate, status) in listed
            .into_iter()
            .filter(|(candidate, _)| candidate.is_named)
        {
            let Ok(file) = open(&candidate.path) else {
                continue;
            };
            if !content::is_plain(&file) {
                self.unreadable
                    .insert(candidate.path, Some(version(&status)));
            } else if let Some(log) = self
                .attach(&candidate, file)
                .map(|index| &mut self.logs[index])
            {
                // If the command has not waited for the sizes, only its records' times tell what is new.
                if !is_in_time || log.skip_to(status.len()).is_err() {
                    log.checkpoint.floor = self.task.floor;
                }
            }
        }
    }

    /// Returns whether it has opened anything.
    fn scan(&mut self) -> Result<bool, Gone> {
        let began = Instant::now();
        let listed = self.list();
        self.next_scan = began + began.elapsed() * SCAN_SHARE;
        if let Some(warning) = self.task.guess.as_mut().and_then(Guess::take_warning) {
            self.warn(warning)?;
        }
        if self.task.specs.is_empty() && self.task.guess.is_none() {
            return Ok(false);
        }
        self.listed = listed.iter().map(|(_, status)| inode(status)).collect();
        for index in 0..self.logs.len() {
            match &self.logs[index] {
                log if log
                    .checkpoint
                    .inode
                    .is_none_or(|inode| self.listed.contains(&inode)) => {}
                FollowedLog { file: None, .. } => self.find_elsewhere(index, false)?,
                _ => self.read_later_rotations(index)?,
            }
        }

        let settled =
            |log: &FollowedLog| Some((log.checkpoint.inode?, (log.file.is_some(), log.version)));
        let (known, mut has_opened): (HashMap<_, _>, _) =
            (self.logs.iter().filter_map(settled).collect(), false);
        for (candidate, status) in listed {
            let is_current = |(is_open, read): &(bool, Option<FileVersion>)| {
                *is_open || *read == Some(version(&status))
            };
            if known.get(&inode(&status)).is_some_and(is_current)
                || self.unreadable.get(&candidate.path) == Some(&Some(version(&status)))
            {
                continue;
            }
            // This may be a copy, which is read from as far as its original has been.
            for index in (0..self.logs.len()).filter(|_| !has_opened) {
                while self.read(index)? {}
            }
            let opened = open(&candidate.path).map(|file| self.attach(&candidate, file));
            match opened.and_then(|index| {
                index.ok_or_else(|| io::Error::other(format!("{LOGS_MAX} are followed already")))
            }) {
                Ok(index) => {
                    has_opened = true;
                    while self.read(index)? {}
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    self.report_unreadable(candidate.path, Some(version(&status)), &error)?
                }
            }
        }
        Ok(has_opened)
    }

    fn open_found(&mut self, found: &Found) -> Result<(), Gone> {
        let candidate = LogCandidate {
            path: found.path.clone(),
            format: found.format,
            is_named: false,
        };
        match found.open() {
            Ok(file) => self
                .attach(&candidate, file)
                .map_or(Ok(false), |index| self.read(index))
                .map(drop),
            Err(_) if found.is_a_hunch => Ok(()),
            // Its writer has gone, and the file is open already.
            Err(_)
                if self
                    .logs
                    .iter()
                    .any(|log| log.file.is_some() && log.path() == found.path) =>
            {
                Ok(())
            }
            Err(error) => self.report_unreadable(candidate.path, None, &error),
        }
    }

    /// Gives a file to the log that it holds, which may be a new one.
    fn attach(&mut self, candidate: &LogCandidate, file: File) -> Option<usize> {
        let (inode, path) = (
            inode(&file.metadata().ok()?),
            candidate.path.to_string_lossy().into_owned(),
        );
        let index = match self
            .logs
            .iter()
            .position(|log| log.checkpoint.inode == Some(inode))
        {
            Some(index) => index,
            None => self.place(candidate, &file)?,
        };
        let log = &mut self.logs[index];
        (
            log.checkpoint.inode,
            log.checkpoint.path,
            log.file,
            log.version,
            log.changed,
        ) = (Some(inode), path, Some(file), None, Instant::now());
        let open = self.logs.iter_mut().filter(|log| log.file.is_some());
        let mut open: Vec<_> = open.collect();
        if open.len() > OPEN_MAX {
            open.iter_mut().min_by_key(|log| log.changed)?.file = None;
        }
        Some(index)
    }

    fn place(&mut self, candidate: &LogCandidate, file: &File) -> Option<usize> {
        let start = read_head(file);
        let alike = self
            .logs
            .iter()
            .enumerate()
            .filter(|(_, log)| log.format.name == candidate.format.name);
        let best = alike
            .map(|(index, log)| {
                (
                    log.compare(&start, file),
                    log.checkpoint.progress.offset,
                    index,
                )
            })
            .max();
        let floor = if candidate.is_named {
            Time(i64::MIN)
        } else {
            self.task.floor
        };
        let fresh = Checkpoint {
            format: candidate.format.name.into(),
            floor,
            ..Checkpoint::default()
        };
        let at = match best {
            Some((ContentMatch::Same, _, index)) if self.logs[index].checkpoint.inode.is_none() => {
                return Some(index);
            }
            Some((ContentMatch::Same, _, index)) => self.logs[index].checkpoint.clone(),
            Some((ContentMatch::EarlierCopy, _, index)) => Checkpoint {
                floor: Time(self.logs[index].checkpoint.latest.0.saturating_add(1)),
                ..fresh
            },
            _ => fresh,
        };
        // The key of a log that is gone is used again, so that a trail's checkpoints are bounded too.
        let gone = || {
            self.logs
                .iter()
                .enumerate()
                .filter(|(_, log)| log.checkpoint.inode.is_none())
                .min_by_key(|(_, log)| log.changed)
        };
        let index = if self.logs.len() < LOGS_MAX {
            self.logs.len()
        } else {
            gone()?.0
        };
        let key = self.logs.get(index).map_or_else(
            || format!("{}{}", self.task.owner, ulid::Ulid::generate()),
            |log| log.checkpoint.key.clone(),
        );
        let log = FollowedLog::new(
            Checkpoint { key, ..checkpoint },
            candidate.format,
            self.trust(),
        );
        self.logs
            .splice(index..self.logs.len().min(index + 1), [log]);
        Some(index)
    }

    /// A log has left its file. Its last lines may be in one beside it, under a name that no glob matches.
    fn find_elsewhere(&mut self, index: usize, was_open: bool) -> Result<(), Gone> {
        let neighbours = self.neighbours(index);
        let log = &mut self.logs[index];
        let holds_it = |(inode, path): &(Inode, PathBuf)| {
            Some((
                *inode,
                open(path)
                    .ok()
                    .filter(|file| log.compare(&read_head(file), file) == ContentMatch::Same)?,
            ))
        };
        (log.checkpoint.inode, log.file) = neighbours.iter().find_map(holds_it).unzip();
        if log.file.is_none() {
            let log = &self.logs[index];
            let mut open_files = self.logs.iter().filter_map(|other| other.file.as_ref());
            // A glob may have matched its copy first.
            if open_files.any(|file| log.compare(&read_head(file), file) == ContentMatch::Same) {
                return Ok(());
            }
            let (path, has_begun) = (log.path(), log.checkpoint.progress.offset > 0);
            let error = io::Error::other(
                "it was rotated away, so any lines after the last that were read are lost",
            );
            let is_lost = !was_open && has_begun && !self.task.specs.is_empty() && path.exists();
            return if is_lost {
                self.report_unreadable(path, None, &error)
            } else {
                Ok(())
            };
        }
        (log.version, log.changed) = (None, Instant::now());
        while matches!(log.read(&self.outlet, false)?, ReadOutcome::HasMore) {}
        self.read_later_rotations(index)
    }

    /// A log can be rotated more than once between two looks.
    fn read_later_rotations(&mut self, index: usize) -> Result<(), Gone> {
        let (neighbours, log) = (self.neighbours(index), &self.logs[index]);
        let Some(at) = neighbours
            .iter()
            .position(|(inode, _)| Some(*inode) == log.checkpoint.inode)
        else {
            return Ok(());
        };
        let (candidate, series) = (
            LogCandidate {
                path: log.path(),
                format: log.format,
                is_named: true,
            },
            series_of(&neighbours[at].1),
        );
        for (_, path) in neighbours[..checkpoint]
            .iter()
            .rev()
            .filter(|(_, path)| series_of(path) == series && *path != candidate.path)
        {
            if let Some(index) = open(path)
                .ok()
                .and_then(|file| self.attach(&candidate, file))
            {
                while matches!(
                    self.logs[index].read(&self.outlet, false)?,
                    ReadOutcome::HasMore
                ) {}
            }
        }
        Ok(())
    }

    /// A log's own file, and those beside it that are named alike and hold no other log. Newest first.
    fn neighbours(&self, index: usize) -> Vec<(Inode, PathBuf)> {
        let (path, own) = (self.logs[index].path(), self.logs[index].checkpoint.inode);
        let (stem, taken): (_, HashSet<_>) = (
            path.file_prefix().unwrap_or_default(),
            self.logs
                .iter()
                .filter_map(|log| log.checkpoint.inode)
                .collect(),
        );
        // The path of a found log is the sandbox's, and means nothing here.
        let entries = path
            .parent()
            .filter(|_| !self.task.specs.is_empty())
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        let alike = entries.filter(|it| {
            it.file_name()
                .as_encoded_bytes()
                .starts_with(stem.as_encoded_bytes())
                || own.is_some_and(|own| own.1 == it.ino())
        });
        let mut files: Vec<_> = alike
            .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())))
            .collect();
        files.retain(|(status, _)| Some(inode(status)) == own || !taken.contains(&inode(status)));
        files.sort_by_key(|(status, _)| std::cmp::Reverse((status.mtime(), status.mtime_nsec())));
        files
            .into_iter()
            .take(NEIGHBOURS_MAX)
            .map(|(status, path)| (inode(&status), path))
            .collect()
    }

    /// Says so once for each path.
    fn report_unreadable(
        &mut self,
        path: PathBuf,
        version: Option<FileVersion>,
        error: &io::Error,
    ) -> Result<(), Gone> {
        let is_first_report = self.unreadable.get(&path).is_none();
        self.unreadable.insert(path.clone(), version);
        if !is_first_report {
            return Ok(());
        }
        self.outlet.tell(
            Event::gap(Time::now(), Source::Sandtrail, GapReason::LogUnread, None).with(|detail| {
                if let Some(gap) = &mut detail.gap {
                    (gap.log, gap.problem) =
                        (Some(path.to_string_lossy().into()), Some(error.to_string()));
                }
            }),
        )
    }

    fn warn(&self, warning: String) -> Result<(), Gone> {
        self.outlet
            .tell(Event::health(Time::now(), "logs", Some(warning)))
    }
}

/// What the names of a log's rotations have in common.
fn series_of(path: &Path) -> String {
    path.to_string_lossy()
        .trim_end_matches(".gz")
        .trim_end_matches(".zst")
        .replace(|c: char| c.is_ascii_digit(), "")
}

/// Opening a FIFO would wait for ever, and opening a device could do anything.
pub fn open(path: &Path) -> io::Result<File> {
    ensure_regular(&fs::metadata(path)?)?;
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    ensure_regular(&file.metadata()?).map(|()| file)
}

pub fn ensure_regular(status: &Metadata) -> io::Result<()> {
    status
        .is_file()
        .then_some(())
        .ok_or_else(|| io::Error::other("it is not a regular file"))
}
