//! What each path held before and after a run, or before and after some of its calls.
//!
//! The trail gives the versions that each path went through, and the snapshot gives looks at paths
//! at certain times. A look shows a version if no event touched the path while it was taken, and if
//! the version had been written to its end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};

use super::journal::{JournalReader, JournalRecord, RecordRole};
use super::recorder::SnapshotRecorder;
use super::store::{SnapshotFiles, SnapshotStore};
use super::{SnapshotLimits, start};
use crate::changes::conclusion::TouchedPaths;
use crate::changes::file_table::FileTable;
use crate::changes::listing::{Listing, ListingRules};
use crate::changes::path::{self, FilePath};
use crate::changes::state::{FileState, are_alike};
use crate::changes::tracked_file::{TrackedVersion, Transition};
use crate::event::{Entry, FileKind, Kind, Time};
use crate::trail::TrailReader;

/// An event is stamped when its system call returns, which is a little after it took effect.
const STAMP_DELAY: Duration = Duration::from_millis(2);
/// A file is written a little after the last event that tells of it.
const LAST_WRITE_DELAY: Duration = Duration::from_millis(500);

/// One path, before and after.
#[derive(Clone, Debug)]
pub struct PathDifference {
    /// Relative to the snapshot's folder.
    pub path: FilePath,
    pub before: Option<FileState>,
    pub after: Option<FileState>,
    /// Other calls whose changes are included, because no copy was made between theirs and these.
    pub with_earlier: Vec<Arc<str>>,
    pub with_later: Vec<Arc<str>>,
    /// Nothing later in the run touched the path.
    pub is_last: bool,
    /// What is there after was moved from where the snapshot cannot restore it.
    pub is_only_copy: bool,
}

pub struct SnapshotHistory {
    pub(super) store: SnapshotStore,
    pub(super) files: SnapshotFiles,
    pub start: Arc<Listing>,
    /// The trail may have missed changes, so all that differed in the folder counts as the run's.
    pub is_guessed: bool,
    /// By relative path, as the run left them.
    ends: BTreeMap<FilePath, Option<FileState>>,
    timelines: BTreeMap<FilePath, Vec<Transition>>,
    /// By [`TrackedVersion::key`].
    versions: HashMap<(u64, u32), FileState>,
}

impl SnapshotHistory {
    /// `None` if the store has no snapshot of this trail. If its run was killed, the snapshot is
    /// completed from the files that have not changed since.
    pub fn open(
        store: &SnapshotStore,
        reader: &mut TrailReader,
        limits: SnapshotLimits,
    ) -> Result<Option<SnapshotHistory>> {
        let Some(files) = store
            .run(&reader.header.sandbox.id)
            .filter(|it| it.start().exists())
        else {
            return Ok(None);
        };
        let context = format!("cannot read the snapshot in {}", files.0.display());
        let start = Arc::new(start::read(&files).context(context.clone())?);
        let mut records = JournalReader::read_all(&files.changes()).context(context.clone())?;
        let has_ended = records
            .last()
            .is_some_and(|it| it.role() != RecordRole::State);
        if !has_ended
            && !reader.is_live()
            && let Some(lock) = files.try_lock()?
        {
            complete(
                store,
                (SnapshotFiles(files.0.clone()), lock),
                &start,
                reader,
                limits,
            )?;
            records = JournalReader::read_all(&files.changes()).context(context)?;
        }
        let mut history = SnapshotHistory {
            store: store.clone(),
            files,
            start,
            is_guessed: records.iter().any(|it| it.role() == RecordRole::GuessedEnd),
            ends: BTreeMap::new(),
            timelines: BTreeMap::new(),
            versions: HashMap::default(),
        };
        records.retain(|record| record.role() == RecordRole::State);
        for record in &records {
            history.ends.insert(record.path[..].into(), record.state());
        }
        history.replay(reader, records)?;
        Ok(Some(history))
    }

    pub fn of_run(&self) -> Vec<PathDifference> {
        let paths: std::collections::BTreeSet<_> =
            self.ends.keys().chain(self.timelines.keys()).collect();
        let differences = paths.into_iter().map(|path| self.whole_difference(path));
        differences.filter(PathDifference::is_change).collect()
    }

    pub(super) fn whole_difference(&self, path: &FilePath) -> PathDifference {
        let last = self.timelines.get(path).and_then(|it| it.last());
        PathDifference {
            path: path.clone(),
            before: self.start.get(path).copied(),
            after: self.end_of(path),
            with_earlier: Vec::new(),
            with_later: Vec::new(),
            is_last: true,
            is_only_copy: self.is_only_copy(path, last),
        }
    }

    /// A file that no event names may have come with its folder.
    fn is_only_copy(&self, relative: &[u8], transition: Option<&Transition>) -> bool {
        let of_folder = || path::ancestors(relative).find_map(|it| self.timelines.get(it)?.last());
        let version = transition
            .or_else(of_folder)
            .and_then(|it| it.after.as_ref());
        let is_kept = |origin: &FilePath| {
            let state = path::relative(origin, &self.start.root).and_then(|it| self.start.get(it));
            state.is_some_and(|it| it.content.is_some() || it.kind == FileKind::Folder)
        };
        version
            .is_some_and(|it| !it.file.origins.is_empty() && !it.file.origins.iter().any(is_kept))
    }

    /// A change that one of several calls may have made counts if all of those are selected.
    pub fn of_calls(&self, selected: &HashSet<Arc<str>>) -> Vec<PathDifference> {
        let mut differences = self.touched_by(selected);
        differences.retain(PathDifference::may_be_change);
        differences
    }

    /// The absolute paths that some calls touched, and left as they found them.
    pub fn unchanged_by(&self, selected: &HashSet<Arc<str>>) -> HashSet<FilePath> {
        let unchanged = self
            .touched_by(selected)
            .into_iter()
            .filter(|it| !it.may_be_change());
        unchanged
            .map(|it| path::join(&self.start.root, &it.path))
            .collect()
    }

    fn touched_by(&self, selected: &HashSet<Arc<str>>) -> Vec<PathDifference> {
        let is_selected = |transition: &Transition| {
            let mut calls = calls_of(transition).peekable();
            calls.peek().is_some() && calls.all(|call| selected.contains(call))
        };
        let mut differences = Vec::new();
        for (path, timeline) in &self.timelines {
            let (Some(first), Some(last)) = (
                timeline.iter().position(is_selected),
                timeline.iter().rposition(is_selected),
            ) else {
                continue;
            };
            // Where no copy was made, the difference reaches on to the nearest one.
            let (from, before) = (1..=first)
                .rev()
                .find_map(|index| Some((index, self.state_of(timeline[index].before.as_ref())?)))
                .unwrap_or((0, self.start.get(path).copied()));
            let (to, after) = (last..timeline.len() - 1)
                .find_map(|index| Some((index, self.state_of(timeline[index].after.as_ref())?)))
                .unwrap_or((timeline.len() - 1, self.end_of(path)));
            let others = |transitions: &[Transition]| {
                let mut calls = Vec::new();
                for transition in transitions.iter().filter(|it| !is_selected(it)) {
                    let name = calls_of(transition)
                        .find(|it| !selected.contains(*it))
                        .cloned();
                    let name = name.unwrap_or_else(|| "no call".into());
                    if !calls.contains(&name) {
                        calls.push(name);
                    }
                }
                calls
            };
            differences.push(PathDifference {
                path: path.clone(),
                before,
                after,
                with_earlier: others(&timeline[from..last]),
                with_later: others(&timeline[last..=to]),
                is_last: to == timeline.len() - 1,
                is_only_copy: self.is_only_copy(path, timeline.get(to)),
            });
            // A folder that came from elsewhere has files that no event names.
            if before.is_none() && to == timeline.len() - 1 {
                let inside = self.ends.range(path::beneath(path)).map(|(inner, _)| inner);
                let unnamed = inside.filter(|inner| !self.timelines.contains_key(*inner));
                differences.extend(unnamed.map(|inner| self.whole_difference(inner)));
            }
        }
        differences.sort_by(|a, b| a.path.cmp(&b.path));
        differences.dedup_by(|a, b| a.path == b.path);
        differences
    }

    /// The other name of a file that the run renamed.
    pub fn other_names(&self, relative: &[u8]) -> Vec<FilePath> {
        let Some(timeline) = self.timelines.get(relative) else {
            return Vec::new();
        };
        let ends = timeline
            .first()
            .and_then(|it| it.before.as_ref())
            .into_iter()
            .chain(timeline.last().and_then(|it| it.after.as_ref()));
        let names = ends.flat_map(|version| version.file.first_and_last_names());
        names
            .filter_map(|name| path::relative(&name, &self.start.root).map(FilePath::from))
            .collect()
    }

    /// The content of a file or a link. `None` if that was not kept.
    pub fn content(&self, state: &FileState) -> Result<Option<Vec<u8>>> {
        Ok(state
            .content
            .map(|hash| self.store.objects().read(&hash))
            .transpose()?)
    }

    /// While a run goes on, a path may not have been looked at yet.
    fn end_of(&self, relative: &[u8]) -> Option<FileState> {
        let last = self.timelines.get(relative).and_then(|it| it.last());
        match (self.ends.get(relative), last) {
            (Some(end), _) => *end,
            (None, Some(last)) => self
                .state_of(last.after.as_ref())
                .unwrap_or(Some(FileState::default())),
            (None, None) => None,
        }
    }

    /// The outer `None` is a version that no look has shown.
    fn state_of(&self, version: Option<&TrackedVersion>) -> Option<Option<FileState>> {
        let Some(version) = version else {
            return Some(None);
        };
        let origin = version.file.origins.first().filter(|_| version.edits == 0);
        let listed =
            origin.and_then(|origin| self.start.get(path::relative(origin, &self.start.root)?));
        if let Some(state) = listed.or_else(|| self.versions.get(&version.key())) {
            return Some(Some(*state));
        }
        let folder = FileState {
            kind: FileKind::Folder,
            mode: 0o755,
            uid: nix::unistd::geteuid().as_raw(),
            ..FileState::default()
        };
        version.file.is_folder().then_some(Some(folder))
    }

    fn replay(&mut self, reader: &mut TrailReader, looks: Vec<JournalRecord>) -> Result<()> {
        let mut returns = HashMap::default();
        reader.for_each_landmark(|Entry { event, .. }| {
            if let Some(tool) = event.tool_of(Kind::ToolEnd) {
                returns.insert(tool.call.clone(), event.time);
            }
        })?;
        let mut table = FileTable::new(self.start.clone());
        let mut looks = looks.into_iter().peekable();
        reader.for_each_distinct(|entry| {
            if entry.event.file.is_none() {
                table.add(&entry);
                return;
            }
            while let Some(look) =
                looks.next_if(|it| Time(it.ended) + STAMP_DELAY < entry.event.time)
            {
                self.add_look(&look, &table, &returns);
            }
            for transition in table.add(&entry) {
                if let Some(relative) = path::relative(&transition.path, &self.start.root)
                    && self.start.unlisted_folder_above(relative).is_none()
                    && path::before_mask(relative).is_none()
                {
                    self.timelines
                        .entry(relative.into())
                        .or_default()
                        .push(transition);
                }
            }
        })?;
        for look in looks {
            self.add_look(&look, &table, &returns);
        }
        Ok(())
    }

    fn add_look(
        &mut self,
        look: &JournalRecord,
        table: &FileTable,
        returns: &HashMap<Arc<str>, Time>,
    ) {
        let began = Time(look.began);
        let last = self.timelines.get(&look.path[..]).and_then(|it| it.last());
        let version = table.version_at(&path::join(&self.start.root, &look.path));
        let (Some(last), Some(version), Some(state)) = (last, version, look.state()) else {
            return;
        };
        let has_returned =
            calls_of(last).any(|call| returns.get(call).is_some_and(|end| *end <= began));
        if last.stamp.time < began && (look.is_settled || has_returned) {
            self.versions.insert(version.key(), state);
        }
    }
}

impl PathDifference {
    fn may_be_change(&self) -> bool {
        self.is_change() || !self.with_later.is_empty() || !self.with_earlier.is_empty()
    }

    pub fn is_change(&self) -> bool {
        let is_ordinary = |state: &&FileState| state.kind != FileKind::Special;
        !are_alike(
            self.before.as_ref().filter(is_ordinary),
            self.after.as_ref().filter(is_ordinary),
        )
    }
}

fn calls_of(transition: &Transition) -> impl Iterator<Item = &Arc<str>> {
    transition
        .stamp
        .cause
        .iter()
        .flat_map(|cause| cause.calls())
}

fn complete(
    store: &SnapshotStore,
    (files, lock): (SnapshotFiles, std::fs::File),
    start: &Arc<Listing>,
    reader: &mut TrailReader,
    limits: SnapshotLimits,
) -> Result<()> {
    let data_folder = store.path().ancestors().nth(2).map(path::from_os);
    let rules = ListingRules {
        entries_max: usize::MAX,
        data_folders: Vec::from_iter(data_folder),
        ..ListingRules::default()
    };
    let touched = TouchedPaths::read(reader, start, &rules)?;
    let last = reader
        .last()?
        .map_or(Time(reader.header.started), |entry| entry.event.time);
    let deadline = if reader.is_unfinished() {
        last + LAST_WRITE_DELAY
    } else {
        last
    };
    SnapshotRecorder::new(
        store.clone(),
        (files, Some(lock)),
        start.clone(),
        rules,
        limits,
    )?
    .finish(&touched, deadline);
    Ok(())
}
