//! Looking for new and changed files that match the task's globs.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use foldhash::HashMap;

use super::{LogCandidate, Tailer};
use crate::source::feed::FeedClosed;
use crate::source::logs::file::{inode, open, version};
use crate::source::logs::{TranscriptSearch, content};

/// The next scan waits this many times as long as the last one took.
const SCAN_BACKOFF_FACTOR: u32 = 50;

type ListedFiles = Vec<(LogCandidate, Metadata)>;

impl Tailer {
    /// The files that match now, oldest first.
    pub(super) fn list(&mut self) -> ListedFiles {
        let mut listed = Vec::new();
        for (index, spec) in self.task.specs.iter().enumerate() {
            if spec.format.store.is_some() {
                continue;
            }
            for path in spec.paths() {
                if let Ok(status) = fs::metadata(&path)
                    && !status.is_dir()
                {
                    self.matched.insert(index);
                    let candidate = LogCandidate {
                        path,
                        format: spec.format,
                        is_named: true,
                    };
                    listed.push((candidate, status));
                }
            }
        }
        for (path, format) in self
            .task
            .transcript_search
            .iter_mut()
            .flat_map(TranscriptSearch::paths)
        {
            if let Ok(status) = fs::metadata(&path) {
                let candidate = LogCandidate {
                    path,
                    format,
                    is_named: false,
                };
                listed.push((candidate, status));
            }
        }
        listed.sort_by_key(|(_, status)| (status.mtime(), status.mtime_nsec()));
        listed
    }

    /// Starts each named log at its present end. `is_in_time` says that the sizes in `listed`
    /// were taken before the command started.
    pub(super) fn skip_existing_content(
        &mut self,
        listed: ListedFiles,
        is_in_time: bool,
    ) -> Result<(), FeedClosed> {
        for (candidate, status) in listed {
            if !candidate.is_named {
                continue;
            }
            let Ok(file) = open(&candidate.path) else {
                continue;
            };
            if !content::is_plain(&file) {
                self.unreadable
                    .insert(candidate.path, Some(version(&status)));
            } else if let Some(index) = self.attach(&candidate, file)? {
                let log = &mut self.logs[index];
                // Without a reliable size, only the records' times tell what is new.
                if !is_in_time || log.skip_to(status.len()).is_err() {
                    log.checkpoint.ignore_before = self.task.ignore_before;
                }
            }
        }
        Ok(())
    }

    /// Returns whether it opened any file.
    pub(super) fn scan(&mut self) -> Result<bool, FeedClosed> {
        let began = Instant::now();
        let listed = self.list();
        self.open_named_stores()?;
        self.next_scan = began + began.elapsed() * SCAN_BACKOFF_FACTOR;
        if let Some(warning) = self
            .task
            .transcript_search
            .as_mut()
            .and_then(TranscriptSearch::take_warning)
        {
            self.warn(warning)?;
        }
        if !self.has_named_logs() && self.task.transcript_search.is_none() {
            return Ok(false);
        }
        self.listed = listed.iter().map(|(_, status)| inode(status)).collect();
        self.follow_rotations()?;
        self.open_changed_files(listed)
    }

    fn open_changed_files(&mut self, listed: ListedFiles) -> Result<bool, FeedClosed> {
        let mut followed = HashMap::default();
        for log in &self.logs {
            if let Some(inode) = log.checkpoint.inode {
                followed.insert(inode, (log.file.is_some(), log.version));
            }
        }
        let mut has_opened = false;
        for (candidate, status) in listed {
            let current = Some(version(&status));
            let is_up_to_date = followed
                .get(&inode(&status))
                .is_some_and(|(is_open, last_read)| *is_open || *last_read == current);
            if is_up_to_date || self.unreadable.get(&candidate.path) == Some(&current) {
                continue;
            }
            // The file may be a copy, which continues from its original's position. So bring
            // the originals up to date first.
            if !has_opened {
                for index in 0..self.logs.len() {
                    while self.read(index)? {}
                }
            }
            match open(&candidate.path) {
                Ok(file) => {
                    if let Some(index) = self.attach(&candidate, file)? {
                        has_opened = true;
                        while self.read(index)? {}
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => self.report_unreadable(candidate.path, current, &error)?,
            }
        }
        Ok(has_opened)
    }
}
