//! Following the transcripts that are stores, and not growing files.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::Tailer;
use super::attach::{LOGS_MAX, OPEN_MAX};
use crate::event::{ProcessId, Time};
use crate::source::feed::{Checkpoint, ClaimBatch, FeedClosed};
use crate::source::logs::discovered::{DiscoveredLog, working_folder};
use crate::source::logs::file::{inode, version};
use crate::source::logs::stores::{Store, StoreFolder, StoreKind, StoreScope};
use crate::source::logs::{LogFormat, LogReader};

/// A store that is being set up cannot be read yet. It has this long before that is a gap.
const FAILURE_GRACE: Duration = Duration::from_secs(10);
/// The next read waits this many times as long as the last one took.
const BACKOFF_FACTOR: u32 = 4;

pub(super) struct FollowedStore {
    pub checkpoint: Checkpoint,
    pub reader: LogReader,
    pub changed: Instant,
    store: Option<Box<dyn Store>>,
    writer: Option<ProcessId>,
    /// The sandbox was seen to write to it since it was last read.
    is_due: bool,
    next_read: Instant,
    failing_since: Option<Instant>,
}

impl Tailer {
    pub(super) fn add_store(&mut self, checkpoint: Checkpoint, format: LogFormat) {
        let name = checkpoint.path.clone();
        let mut reader = LogReader::new(name, Some(format), self.trust(), true, Time::now());
        reader.resume(Default::default(), checkpoint.parser_state.clone());
        self.stores.push(FollowedStore {
            checkpoint,
            reader,
            changed: Instant::now(),
            store: None,
            writer: None,
            is_due: false,
            next_read: Instant::now(),
            failing_since: None,
        });
    }

    pub(super) fn open_found_store(
        &mut self,
        found: &DiscoveredLog,
        kind: StoreKind,
    ) -> Result<(), FeedClosed> {
        // A database's writer holds it open, and so is found again without a guess.
        if found.is_speculative && kind == StoreKind::Database {
            return Ok(());
        }
        let folder = match found.open_folder() {
            Ok(folder) => folder,
            Err(error) => {
                let is_open = |it: &FollowedStore| it.store.is_some() && it.path() == found.path;
                if found.is_speculative || self.stores.iter().any(is_open) {
                    return Ok(());
                }
                return self.report_unreadable(found.path.clone(), None, &error);
            }
        };
        let scope = StoreScope {
            since: self.task.ignore_before,
            folders: Some(Vec::new()),
            is_new_writer: found.is_newly_opened,
            ..StoreScope::default()
        };
        if let Some(index) = self.attach_store(&found.path, found.format, folder, scope)? {
            self.stores[index].writer = found.writer();
            self.stores[index].is_due = !found.is_speculative;

            self.stores[index].note_working_folder();
        }
        Ok(())
    }

    /// Follows the stores that the files which match the task's globs belong to.
    pub(super) fn open_named_stores(&mut self) -> Result<(), FeedClosed> {
        for (index, spec) in self.task.specs.clone().iter().enumerate() {
            let Some(kind) = spec.format.store else {
                continue;
            };
            let files = spec.paths().filter_map(|file| file.canonicalize().ok());
            let mut paths: Vec<_> = files
                .map(|file| kind.store_path(&file).to_owned())
                .collect();
            paths.dedup();
            for path in paths {
                self.matched.insert(index);
                // One that was closed to make room is opened again when it changes.
                let version = path.metadata().ok().map(|it| version(&it));
                if self.named_stores.get(&path) == Some(&version) {
                    continue;
                }
                self.named_stores.insert(path.clone(), version);
                let mut scope = StoreScope::default();
                if self.task.from_now {
                    scope.since = self.task.ignore_before;
                }
                self.attach_store(&path, spec.format, StoreFolder::holding(&path), scope)?;
            }
        }
        Ok(())
    }

    fn attach_store(
        &mut self,
        path: &Path,
        format: LogFormat,
        folder: StoreFolder,
        mut scope: StoreScope,
    ) -> Result<Option<usize>, FeedClosed> {
        let Some(kind) = format.store else {
            return Ok(None);
        };
        // Two containers in one sandbox can have different stores at one path.
        let inode = match &folder {
            StoreFolder::Discovered { handle, .. } => handle.metadata().ok().map(|it| inode(&it)),
            StoreFolder::Named(_) => None,
        };
        let is_same = |it: &FollowedStore| it.path() == path && it.checkpoint.inode == inode;
        let index = self
            .stores
            .iter()
            .position(is_same)
            .unwrap_or(self.stores.len());
        if index >= LOGS_MAX {
            let error = io::Error::other(format!("{LOGS_MAX} logs are followed already"));
            self.report_unreadable(path.to_owned(), None, &error)?;
            return Ok(None);
        }
        if index == self.stores.len() {
            let checkpoint = Checkpoint {
                key: format!("{}{}", self.task.key_prefix, ulid::Ulid::generate()),
                format: format.name.into(),
                path: path.to_string_lossy().into(),
                inode,
                ignore_before: scope.since,
                ..Checkpoint::default()
            };
            self.add_store(checkpoint, format);
        }
        if self.stores[index].store.is_none() {
            self.close_excess_store()?;
            let followed = &mut self.stores[index];
            scope.position = followed.checkpoint.progress.offset;
            scope.since = followed.checkpoint.ignore_before;
            followed.store = Some(kind.open(folder, path, scope));
        }
        self.stores[index].changed = Instant::now();
        Ok(Some(index))
    }

    /// Closes the store that has been idle longest. A conversation's next event opens it again,
    /// but a database's writer keeps it open, so those are closed last.
    fn close_excess_store(&mut self) -> Result<(), FeedClosed> {
        let is_database = |it: &FollowedStore| {
            it.reader
                .format
                .is_some_and(|format| format.store == Some(StoreKind::Database))
        };
        let open = self
            .stores
            .iter()
            .enumerate()
            .filter(|(_, it)| it.store.is_some());
        if open.clone().count() < OPEN_MAX {
            return Ok(());
        }
        let Some((index, _)) = open.min_by_key(|(_, it)| (is_database(it), it.changed)) else {
            return Ok(());
        };
        while self.read_store(index, true)? {}
        self.stores[index].store = None;
        if is_database(&self.stores[index]) {
            let error = format!("over {OPEN_MAX} databases are open, so it is no longer followed");
            self.report_unreadable(self.stores[index].path(), None, &io::Error::other(error))?;
        }
        Ok(())
    }

    /// Reads a batch from one store. Returns whether there is more to read.
    pub(super) fn read_store(
        &mut self,
        index: usize,
        is_complete: bool,
    ) -> Result<bool, FeedClosed> {
        let followed = &mut self.stores[index];
        let began = Instant::now();
        if began < followed.next_read && !is_complete {
            return Ok(false);
        }
        followed.note_working_folder();
        let Some(store) = &mut followed.store else {
            return Ok(false);
        };
        let read = store.read(is_complete);
        let position = store.position();
        let has_more = read.as_ref().is_ok_and(|batch| batch.has_more);
        let warning = store.take_warning(is_complete && !has_more);
        if !has_more {
            followed.next_read = Instant::now() + began.elapsed() * BACKOFF_FACTOR;
        }
        match read {
            Ok(batch) => {
                followed.failing_since = None;
                followed.is_due = has_more;
                for claims in followed.parse(&batch.lines, position) {
                    self.feed_sender.send(claims)?;
                }
            }
            // It was removed after all of it had been read.
            Err(error) if error.kind() == io::ErrorKind::NotFound && !followed.is_due => {
                followed.store = None;
            }
            Err(error) => {
                let failing_for = followed.failing_since.get_or_insert(began).elapsed();
                if is_complete || failing_for > FAILURE_GRACE {
                    let path = followed.path();
                    self.report_unreadable(path, None, &error)?;
                }
            }
        }
        if let Some(warning) = warning {
            self.warn(warning)?;
        }
        Ok(has_more)
    }
}

impl FollowedStore {
    fn path(&self) -> PathBuf {
        self.checkpoint.path.clone().into()
    }

    /// An agent may change its folder after it has opened its store.
    fn note_working_folder(&mut self) {
        if let Some(store) = &mut self.store
            && let Some(folder) = self.writer.and_then(working_folder)
        {
            store.add_working_folder(folder);
        }
    }

    /// A batch goes to one trail, so there is one for each run of claims with the same address.
    /// The last has the checkpoint.
    fn parse(&mut self, mut lines: &[u8], position: u64) -> Vec<ClaimBatch> {
        self.reader.set_time(Time::now());
        while let Ok(true) = self.reader.read_line(&mut lines, true) {}
        let mut batches = Vec::<ClaimBatch>::new();
        for claim in self.reader.take_claims() {
            if claim.event.time < self.checkpoint.ignore_before
                && claim.event.detail().gap.is_none()
            {
                continue;
            }
            match batches.last_mut() {
                Some(batch) if batch.claims[0].address == claim.address => batch.claims.push(claim),
                _ => batches.push(ClaimBatch {
                    claims: vec![claim],
                    checkpoint: None,
                }),
            }
        }
        self.checkpoint.progress.offset = position;
        if let Some(last) = batches.last_mut() {
            self.changed = Instant::now();
            self.checkpoint.saved_at = Time::now().max(Time(self.checkpoint.saved_at.0 + 1));
            self.checkpoint.parser_state = self.reader.saved_state();
            last.checkpoint = Some(self.checkpoint.clone());
        }
        batches
    }
}
