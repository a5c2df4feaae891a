//! Adds the later states of a run's files to its snapshot.

use std::fs::{self, File};
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};

use super::journal::{JournalReader, JournalRecord, JournalWriter, RecordRole};
use super::objects::{KeepError, ObjectStore};
use super::store::{SnapshotFiles, SnapshotStore};
use super::{SnapshotLimits, retention};
use crate::changes::conclusion::TouchedPaths;
use crate::changes::listing::{Listing, ListingRules};
use crate::changes::path::{self, FilePath};
use crate::changes::root_folder::RootFolder;
use crate::changes::state::FileState;
use crate::event::{FileKind, Time};
use crate::model::paths::folders;

/// The latest look at a path.
#[derive(Clone, Copy)]
struct LatestState {
    state: Option<FileState>,
    began: Time,
    is_settled: bool,
}

pub struct SnapshotRecorder {
    store: SnapshotStore,
    files: SnapshotFiles,
    _lock: Option<File>,
    pub start: Arc<Listing>,
    rules: ListingRules,
    limits: SnapshotLimits,
    objects: ObjectStore,
    journal: JournalWriter,
    /// By relative path.
    latest: HashMap<FilePath, LatestState>,
    /// New folders that a marker shows to be caches.
    caches: HashSet<FilePath>,
    added_bytes: u64,
    /// The first reason why something could not be stored.
    pub problem: Option<String>,
}

impl SnapshotRecorder {
    pub(super) fn new(
        store: SnapshotStore,
        (files, lock): (SnapshotFiles, Option<File>),
        start: Arc<Listing>,
        rules: ListingRules,
        limits: SnapshotLimits,
    ) -> Result<SnapshotRecorder> {
        let mut recorder = SnapshotRecorder {
            journal: JournalWriter::append_to(&files.changes())?,
            objects: store.objects(),
            store,
            files,
            _lock: lock,
            start,
            rules,
            limits,
            latest: HashMap::default(),
            caches: HashSet::default(),
            added_bytes: 0,
            problem: None,
        };
        for record in JournalReader::read_all(&recorder.files.changes())? {
            recorder.remember(&record);
        }
        Ok(recorder)
    }

    /// Files the snapshot under its sandbox's id.
    pub fn set_id(&mut self, id: &str) -> Result<()> {
        let named = self
            .store
            .run(id)
            .context("the sandbox's id is not valid")?;
        fs::rename(&self.files.0, &named.0).context("cannot name the snapshot")?;
        self.files = named;
        // Without this, the next snapshot only reads more.
        let _ = self.store.set_latest_run(&self.start.root, id);
        Ok(())
    }

    /// Notes a new folder as a cache, if this path is its marker.
    pub(super) fn learn_marker(&mut self, relative: &[u8]) {
        if path::name(relative) == folders::CACHE_TAG.as_bytes()
            && let Some(folder) = path::ancestors(relative).next()
            && self.start.get(folder).is_none()
        {
            self.caches.insert(folder.into());
        }
    }

    /// Whether a path is beneath a folder whose files are not kept.
    pub(super) fn is_skipped(&self, relative: &[u8]) -> bool {
        path::ancestors(relative).any(|folder| match self.start.get(folder) {
            Some(state) => state.kind == FileKind::UnlistedFolder,
            None => {
                let absolute = path::join(&self.start.root, folder);
                self.caches.contains(folder)
                    || self.rules.reason_to_skip(&absolute, folder).is_some()
            }
        })
    }

    /// Looks at each path, with whether its writers have ended, and keeps what has changed.
    pub(super) fn look_at(&mut self, paths: &[(FilePath, bool)]) {
        let outcome = self.with_folder(|recorder, folder| {
            for (relative, is_settled) in paths {
                recorder.look(folder, relative, *is_settled, None)?;
            }
            Ok(())
        });
        self.note_problem(outcome);
    }

    /// Takes a last look at each touched path. A path that was last seen settled keeps that state,
    /// since any later change to it is somebody else's. So is one after `deadline`.
    pub fn finish(&mut self, touched: &TouchedPaths, deadline: Time) {
        let earlier: HashMap<_, _> = touched
            .paths
            .keys()
            .filter_map(|path| self.start.get(path))
            .chain(self.latest.values().filter_map(|it| it.state.as_ref()))
            .map(|state| (state.inode, *state))
            .collect();
        for relative in touched.paths.keys() {
            self.learn_marker(relative);
        }
        let outcome = self.with_folder(|recorder, folder| {
            for (relative, last_event) in &touched.paths {
                let is_known = recorder
                    .latest
                    .get(relative)
                    .is_some_and(|it| it.is_settled && it.began > *last_event);
                if (!is_known || touched.is_guessed)
                    && !is_changed_after(folder, relative, deadline)
                {
                    recorder.look(folder, relative, true, Some(&earlier))?;
                }
            }
            let role = if touched.is_guessed {
                RecordRole::GuessedEnd
            } else {
                RecordRole::End
            };
            // A temporary file is not among the touched paths, but it may have been seen.
            for relative in Vec::from_iter(recorder.latest.keys().cloned()) {
                if !touched.paths.contains_key(&relative)
                    && recorder.latest[&relative].state.is_some()
                {
                    recorder.look(folder, &relative, true, Some(&earlier))?;
                }
            }
            recorder.journal.add(&JournalRecord::mark(role, b""))
        });
        self.note_problem(outcome);
    }

    /// The state in which the run left a path. `None` if that is not known.
    pub fn end_state(&self, relative: &[u8]) -> Option<Option<FileState>> {
        self.latest.get(relative).map(|latest| latest.state)
    }

    /// Removes what the store has no more room for.
    pub fn apply_retention(&self) -> Result<()> {
        retention::apply(&self.store, self.limits)
    }

    /// Removes a snapshot whose command never started.
    pub fn discard(self) {
        let _ = fs::remove_dir_all(&self.files.0);
    }

    /// The folder is opened anew each time, since the run may have replaced or removed it.
    fn with_folder(
        &mut self,
        work: impl FnOnce(&mut Self, Option<&RootFolder>) -> io::Result<()>,
    ) -> io::Result<()> {
        let _lock = self.store.lock_shared()?;
        let before = self.added_bytes;
        let outcome = work(self, RootFolder::open(&self.start.root).ok().as_ref());
        if self.added_bytes > before {
            self.store.add_usage(self.added_bytes - before);
        }
        outcome.and(self.journal.flush())
    }

    /// `earlier` has states by inode, so that a file whose folder has moved is not read again.
    fn look(
        &mut self,
        folder: Option<&RootFolder>,
        relative: &[u8],
        is_settled: bool,
        earlier: Option<&HashMap<u64, FileState>>,
    ) -> io::Result<()> {
        let began = Time::now();
        let Ok(mut state) = folder.map_or(Ok(None), |folder| folder.state(relative)) else {
            return Ok(());
        };
        if let (Some(folder), Some(seen)) = (folder, state.filter(|it| it.kind.has_content())) {
            let at_path = self.latest.get(relative).and_then(|it| it.state.as_ref());
            let mut known = at_path
                .into_iter()
                .chain(self.start.get(relative))
                .chain(earlier.and_then(|it| it.get(&seen.inode)));
            state = match known.find(|it| it.content.is_some() && it.is_untouched_in(&seen)) {
                Some(known) => Some(FileState {
                    content: known.content,
                    ..seen
                }),
                None => Some(self.keep(folder, relative, seen)),
            };
        }
        let mut record = JournalRecord::of_state(relative, state.as_ref());
        (record.began, record.ended, record.is_settled) = (began.0, Time::now().0, is_settled);
        self.remember(&record);
        self.journal.add(&record)
    }

    /// Returns the state without a content if that cannot be kept.
    fn keep(&mut self, folder: &RootFolder, relative: &[u8], seen: FileState) -> FileState {
        if seen.size > self.limits.file_size || self.is_skipped(relative) {
            return seen;
        }
        if self.added_bytes + seen.size > self.limits.run_size {
            self.problem.get_or_insert(
                "the run's changes are over the limit `snapshot.max_run_size`".into(),
            );
            return seen;
        }
        match self.objects.keep(folder, relative, seen) {
            Ok(state) => {
                self.added_bytes += self.objects.take_added_bytes();
                state
            }
            Err(KeepError::Source(_)) => seen,
            Err(KeepError::Store(error)) => {
                self.note_problem(Err(error));
                seen
            }
        }
    }

    fn remember(&mut self, record: &JournalRecord) {
        if record.role() == RecordRole::State {
            let latest = LatestState {
                state: record.state(),
                began: Time(record.began),
                is_settled: record.is_settled,
            };
            self.latest.insert(record.path[..].into(), latest);
        }
    }

    fn note_problem(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.problem.get_or_insert(format!(
                "{} cannot be written: {error}",
                self.store.path().display()
            ));
        }
    }
}

fn is_changed_after(folder: Option<&RootFolder>, relative: &[u8], deadline: Time) -> bool {
    let state = folder
        .filter(|_| deadline != Time::MAX)
        .and_then(|it| it.state(relative).ok()?);
    state.is_some_and(|it| it.kind.has_content() && it.changed.is_none_or(|time| time > deadline))
}
