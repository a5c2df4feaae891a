//! Deciding which log an opened file holds: one that is already followed, or a new one.

use std::fs::File;
use std::io;
use std::time::Instant;

use super::{LogCandidate, Tailer};
use crate::event::{Event, GapReason, Source, Time};
use crate::sandbox::process;
use crate::source::feed::{Checkpoint, FeedClosed};
use crate::source::logs::file::{inode, read_head, version};
use crate::source::logs::followed::{ContentMatch, FollowedLog};

pub(super) const OPEN_MAX: usize = 32;
pub(super) const LOGS_MAX: usize = 4096;

impl Tailer {
    /// Gives a file to the log that it holds, and returns that log's index. If there is no room for
    /// another log, it records a gap and returns `None`.
    pub(super) fn attach(
        &mut self,
        candidate: &LogCandidate,
        file: File,
    ) -> Result<Option<usize>, FeedClosed> {
        let status = match file.metadata() {
            Ok(status) => status,
            Err(error) => {
                self.report_unreadable(candidate.path.clone(), None, &error)?;
                return Ok(None);
            }
        };
        let inode = Some(inode(&status));
        let known = self
            .logs
            .iter()
            .position(|log| log.checkpoint.inode == inode);
        let index = match known.map_or_else(|| self.find_or_add_log(candidate, &file), Ok) {
            Ok(index) => index,
            Err(error) => {
                self.report_unreadable(candidate.path.clone(), Some(version(&status)), &error)?;
                return Ok(None);
            }
        };
        let log = &mut self.logs[index];
        log.checkpoint.inode = inode;
        log.checkpoint.path = candidate.path.to_string_lossy().into_owned();
        log.file = Some(file);
        log.version = None;
        log.changed = Instant::now();
        self.close_excess_file()?;
        Ok(Some(index))
    }

    /// If too many files are open, closes the one that has been idle longest.
    fn close_excess_file(&mut self) -> Result<(), FeedClosed> {
        let open: Vec<_> = self
            .logs
            .iter_mut()
            .filter(|log| log.file.is_some())
            .collect();
        if open.len() <= OPEN_MAX {
            return Ok(());
        }
        let Some(log) = open.into_iter().min_by_key(|log| log.changed) else {
            return Ok(());
        };
        // A scan reopens a log that matches a glob. A discovered log is reopened only when its
        // writer opens it again, which a writer that holds it open never does.
        if let Some(writer) = log.writer {
            let is_held_open = process::files_being_written(writer.pid).contains(&log.path());
            log.read_all(&self.feed_sender, false)?;
            if is_held_open {
                let gap = Event::gap(
                    Time::now(),
                    Source::Sandtrail,
                    GapReason::TableFull,
                    Some(1),
                );
                self.feed_sender.send_event(gap.with_problem(format!(
                    "over {OPEN_MAX} logs are open, so {} is no longer followed",
                    log.checkpoint.path
                )))?;
            }
        }
        log.file = None;
        Ok(())
    }

    fn find_or_add_log(&mut self, candidate: &LogCandidate, file: &File) -> io::Result<usize> {
        let mut checkpoint = Checkpoint {
            format: candidate.format.name.into(),
            ignore_before: if candidate.is_named {
                Time(i64::MIN)
            } else {
                self.task.ignore_before
            },
            ..Checkpoint::default()
        };
        if let Some((content, index)) = self.best_match(candidate, file) {
            let original = &self.logs[index].checkpoint;
            match content {
                // The log has moved to this file.
                ContentMatch::Same if original.inode.is_none() => return Ok(index),
                ContentMatch::Same => checkpoint = original.clone(),
                ContentMatch::EarlierCopy => {
                    checkpoint.ignore_before = Time(original.latest_record.0.saturating_add(1))
                }
                ContentMatch::Other => {}
            }
        }
        self.add_log(candidate, checkpoint)
    }

    /// The log that a file is most like. Among equals, the one that has been read furthest.
    fn best_match(&self, candidate: &LogCandidate, file: &File) -> Option<(ContentMatch, usize)> {
        let head = read_head(file);
        let (content, _, index) = self
            .logs
            .iter()
            .enumerate()
            .filter(|(_, log)| log.format.name == candidate.format.name)
            .map(|(index, log)| {
                (
                    log.compare(&head, file),
                    log.checkpoint.progress.offset,
                    index,
                )
            })
            .max()?;
        Some((content, index))
    }

    fn add_log(
        &mut self,
        candidate: &LogCandidate,
        mut checkpoint: Checkpoint,
    ) -> io::Result<usize> {
        let trust = self.trust();
        if self.logs.len() < LOGS_MAX {
            checkpoint.key = format!("{}{}", self.task.key_prefix, ulid::Ulid::generate());
            self.logs
                .push(FollowedLog::new(checkpoint, candidate.format, trust));
            return Ok(self.logs.len() - 1);
        }
        // Reuse the key of a log whose file is gone, so that a trail's checkpoints are bounded too.
        let (index, gone) = self
            .logs
            .iter_mut()
            .enumerate()
            .filter(|(_, log)| log.checkpoint.inode.is_none())
            .min_by_key(|(_, log)| log.changed)
            .ok_or_else(|| io::Error::other(format!("{LOGS_MAX} logs are followed already")))?;
        checkpoint.key = gone.checkpoint.key.clone();
        *gone = FollowedLog::new(checkpoint, candidate.format, trust);
        Ok(index)
    }
}
