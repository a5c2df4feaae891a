//! Finding the rest of a log that was rotated to a name that no glob matches.

use std::cmp::Reverse;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, io};

use foldhash::HashSet;

use super::{LogCandidate, Tailer};
use crate::source::feed::FeedClosed;
use crate::source::logs::file::{Inode, inode, open};

impl Tailer {
    /// Catches up with each log whose file was not listed by the last scan.
    pub(super) fn follow_rotations(&mut self) -> Result<(), FeedClosed> {
        for index in 0..self.logs.len() {
            let log = &self.logs[index];
            if log
                .checkpoint
                .inode
                .is_none_or(|inode| self.listed.contains(&inode))
            {
                continue;
            }
            if log.file.is_some() {
                self.read_later_rotations(index)?;
            } else {
                self.find_rotated_file(index)?;
            }
        }
        Ok(())
    }

    /// A log is no longer in its file. Reads its last lines from a neighbouring file, if any has
    /// them.
    pub(super) fn find_rotated_file(&mut self, index: usize) -> Result<(), FeedClosed> {
        let neighbours = self.neighbours(index);
        let log = &mut self.logs[index];
        log.checkpoint.inode = None;
        log.file = None;
        for (inode, path) in neighbours {
            if let Ok(file) = open(&path)
                && log.is_in(&file)
            {
                log.checkpoint.inode = Some(inode);
                log.file = Some(file);
                log.version = None;
                log.changed = Instant::now();
                log.read_all(&self.feed_sender, false)?;
                return self.read_later_rotations(index);
            }
        }

        self.report_if_lost(index)
    }

    /// Records a gap for a log that was truncated or rotated, and whose copy cannot be found.
    fn report_if_lost(&mut self, index: usize) -> Result<(), FeedClosed> {
        let log = &self.logs[index];
        // A glob may have matched its copy first.
        let mut open_files = self.logs.iter().filter_map(|other| other.file.as_ref());
        if open_files.any(|file| log.is_in(file)) {
            return Ok(());
        }
        let path = log.path();
        if log.checkpoint.progress.offset == 0 || !self.has_named_logs() || !path.exists() {
            return Ok(());
        }
        let error = io::Error::other(
            "it was truncated or rotated away, so any lines after the last that were read are lost",
        );
        self.report_unreadable(path, None, &error)
    }

    /// A log can be rotated more than once between two polls. Reads those files, oldest first.
    fn read_later_rotations(&mut self, index: usize) -> Result<(), FeedClosed> {
        let neighbours = self.neighbours(index);
        let log = &self.logs[index];
        let Some(own) = neighbours
            .iter()
            .position(|(inode, _)| Some(*inode) == log.checkpoint.inode)
        else {
            return Ok(());
        };
        let series = series_of(&neighbours[own].1);
        let candidate = LogCandidate {
            path: log.path(),
            format: log.format,
            is_named: true,
        };
        for (_, path) in neighbours[..own].iter().rev() {
            if series_of(path) != series || *path == candidate.path {
                continue;
            }
            let Ok(file) = open(path) else {
                continue;
            };
            if let Some(index) = self.attach(&candidate, file)? {
                self.logs[index].read_all(&self.feed_sender, false)?;
            }
        }
        Ok(())
    }

    /// A log's own file, and the files in its folder that have a similar name and hold no other
    /// log. Newest first.
    fn neighbours(&self, index: usize) -> Vec<(Inode, PathBuf)> {
        // The path of a discovered log is the sandbox's, and means nothing on the host.
        if !self.has_named_logs() {
            return Vec::new();
        }
        let path = self.logs[index].path();
        let Some(Ok(entries)) = path.parent().map(fs::read_dir) else {
            return Vec::new();
        };
        let own = self.logs[index].checkpoint.inode;
        let stem = path.file_prefix().unwrap_or_default().as_encoded_bytes();
        let followed: HashSet<_> = self
            .logs
            .iter()
            .filter_map(|log| log.checkpoint.inode)
            .collect();
        let mut files = Vec::new();
        for entry in entries.flatten() {
            let is_related = entry.file_name().as_encoded_bytes().starts_with(stem)
                || own.is_some_and(|(_, number)| number == entry.ino());
            if is_related
                && let Ok(status) = entry.metadata()
                && (Some(inode(&status)) == own || !followed.contains(&inode(&status)))
            {
                files.push((status, entry.path()));
            }
        }
        files.sort_by_key(|(status, _)| Reverse((status.mtime(), status.mtime_nsec())));
        files
            .into_iter()
            .map(|(status, path)| (inode(&status), path))
            .collect()
    }
}

/// What the names of a log's rotations have in common.
fn series_of(path: &Path) -> String {
    path.to_string_lossy()
        .trim_end_matches(".gz")
        .trim_end_matches(".zst")
        .replace(|c: char| c.is_ascii_digit(), "")
}
