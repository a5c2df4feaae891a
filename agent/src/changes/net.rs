//! The net change: which paths differ between the start and the end of a run, or of a call.

use std::collections::hash_map::Entry as MapEntry;
use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::facts::WorkspaceFacts;
use super::file_table::FileTable;
use super::path::{self, FilePath};
use super::tracked_file::{ChangeStamp, TrackedVersion, Transition};
use crate::event::{Cause, Certainty, Entry, FileEnd};
use crate::trail::TrailReader;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Created,
    Modified,
    Deleted,
    Renamed,
}

#[derive(Clone, Debug)]
pub struct FileChange {
    /// For a deleted file, the path that it had before the run.
    pub path: FilePath,
    pub kind: ChangeKind,
    pub is_folder: bool,
    /// The old name of a renamed file.
    pub from: Option<FilePath>,
    /// A renamed file was modified too.
    pub is_edited: bool,
    /// The name that a deleted file had last, if that differs.
    pub last_path: Option<FilePath>,
    /// It was renamed into place, and may have replaced a file.
    pub is_uncertain: bool,
    /// The events behind it in their order, one for each cause.
    pub stamps: Vec<ChangeStamp>,
}

impl FileChange {
    pub fn new(path: FilePath, kind: ChangeKind, is_folder: bool) -> FileChange {
        FileChange {
            path,
            kind,
            is_folder,
            from: None,
            is_edited: false,
            last_path: None,
            is_uncertain: false,
            stamps: Vec::new(),
        }
    }

    pub fn causes(&self) -> impl Iterator<Item = &Arc<Cause>> {
        self.stamps.iter().filter_map(|stamp| stamp.cause.as_ref())
    }

    /// The calls that made it, in order.
    pub fn calls(&self) -> Vec<&Arc<str>> {
        distinct(self.causes().filter_map(|cause| cause.call.as_ref()))
    }

    /// Calls of which any one may have made it.
    pub fn possible_calls(&self) -> Vec<&Arc<str>> {
        distinct(self.causes().flat_map(|cause| &cause.candidates))
    }

    /// The agent, if nothing but its housekeeping made the change.
    pub fn owner(&self) -> Option<&Arc<str>> {
        let owner = self.causes().next()?.owner.as_ref()?;
        self.causes()
            .all(|cause| cause.owner.is_some())
            .then_some(owner)
    }

    /// Whether only wrappers made it, on their way to a call's command.
    pub fn is_by_wrapper(&self) -> bool {
        !self.stamps.is_empty() && self.causes().next().is_none()
    }
}

fn distinct<'a>(calls: impl Iterator<Item = &'a Arc<str>>) -> Vec<&'a Arc<str>> {
    let mut seen = HashSet::default();
    calls.filter(|call| seen.insert(*call)).collect()
}

/// What a path held before its first transition, and after its last.
#[derive(Debug)]
pub struct PathSpan {
    first_seq: u64,
    last_seq: u64,
    pub before: Option<TrackedVersion>,
    pub after: Option<TrackedVersion>,
    is_uncertain: bool,
    pub stamps: Vec<ChangeStamp>,
}

impl PathSpan {
    pub fn is_change(&self) -> bool {
        self.before.as_ref().map(TrackedVersion::key)
            != self.after.as_ref().map(TrackedVersion::key)
    }
}

/// The spans of one run or one call.
#[derive(Debug, Default)]
pub struct SpanTable(pub HashMap<FilePath, PathSpan>);

impl SpanTable {
    /// A transition can be older than those that came before it.
    pub fn add(&mut self, transition: &Transition) {
        let Transition {
            stamp,
            path,
            before,
            after,
            is_uncertain,
        } = transition;
        let mut entry = match self.0.entry(path.clone()) {
            MapEntry::Occupied(entry) => entry,
            MapEntry::Vacant(entry) => entry.insert_entry(PathSpan {
                first_seq: u64::MAX,
                last_seq: 0,
                before: None,
                after: None,
                is_uncertain: false,
                stamps: Vec::with_capacity(1),
            }),
        };
        let span = entry.get_mut();
        if stamp.seq < span.first_seq {
            span.first_seq = stamp.seq;
            span.before.clone_from(before);
            span.is_uncertain = *is_uncertain;
        }
        if stamp.seq >= span.last_seq {
            span.last_seq = stamp.seq;
            span.after.clone_from(after);
        }
        stamp.add_to(&mut span.stamps);
        // What was made and removed again is no change.
        if span.before.is_none() && span.after.is_none() {
            entry.remove();
        }
    }
}

/// Which of a trail's changes are wanted.
enum ChangeScope {
    Run,
    Calls,
    /// What these calls did, or may have done, taken together.
    Selection(HashSet<Arc<str>>),
}

/// Takes a trail's events, and gives the net change of the run or of each call.
pub struct ChangeCollector {
    pub facts: WorkspaceFacts,
    table: FileTable,
    scope: ChangeScope,
    /// Whether any event changed a file, even if a later one undid that.
    pub(super) has_seen_changes: bool,
    run: SpanTable,
    /// By the call, and by whether that is only one of several that may have made the change.
    calls: HashMap<(Arc<str>, bool), SpanTable>,
}

impl ChangeCollector {
    pub fn for_run(facts: WorkspaceFacts) -> ChangeCollector {
        ChangeCollector {
            table: FileTable::new(facts.start.clone()),
            facts,
            scope: ChangeScope::Run,
            has_seen_changes: false,
            run: SpanTable::default(),
            calls: HashMap::default(),
        }
    }

    pub fn for_calls(facts: WorkspaceFacts) -> ChangeCollector {
        ChangeCollector {
            scope: ChangeScope::Calls,
            ..ChangeCollector::for_run(facts)
        }
    }

    pub fn for_some_calls(facts: WorkspaceFacts, calls: HashSet<Arc<str>>) -> ChangeCollector {
        ChangeCollector {
            scope: ChangeScope::Selection(calls),
            ..ChangeCollector::for_run(facts)
        }
    }

    pub fn read(mut self, reader: &mut TrailReader) -> Result<ChangeCollector> {
        reader.for_each_distinct(|entry| self.add(&entry))?;
        Ok(self)
    }

    pub fn add(&mut self, entry: &Entry) {
        self.facts.learn_root(&entry.event);
        for transition in self.table.add(entry) {
            self.has_seen_changes = true;
            match (&self.scope, &transition.stamp.cause) {
                (ChangeScope::Run, _) => self.run.add(&transition),
                (ChangeScope::Calls, Some(cause)) => {
                    for call in cause.calls() {
                        let key = (call.clone(), cause.certainty == Certainty::Ambiguous);
                        self.calls.entry(key).or_default().add(&transition);
                    }
                }
                (ChangeScope::Selection(calls), Some(cause))
                    if cause.calls().any(|it| calls.contains(it)) =>
                {
                    self.run.add(&transition)
                }
                _ => {}
            }
        }
    }

    /// Whether there were too many files to follow them all.
    pub fn is_truncated(&self) -> bool {
        self.table.is_truncated
    }

    /// Where each earlier file that an event has used was before the run.
    pub(super) fn origins(&self) -> impl Iterator<Item = &FilePath> {
        self.table.claimed.iter()
    }

    pub(super) fn run_spans(&self) -> &SpanTable {
        &self.run
    }

    /// In the order of their paths. Where `run` saw a path end otherwise than the events suggest, it
    /// is believed.
    pub fn of_run(&self) -> Vec<FileChange> {
        let mut sides = Vec::new();
        for (path, span) in &self.run.0 {
            if !self.facts.ends.contains_key(path) && span.is_change() {
                sides.push(PathSides::of(path, span, true));
            }
        }
        for (path, end) in &self.facts.ends {
            if !matches!(end, FileEnd::Untouched | FileEnd::Same) {
                // A file that no event names may have come with its folder.
                let mut places = std::iter::once(&**path).chain(path::ancestors(path));
                let span = places.find_map(|place| self.run.0.get(place));
                sides.push(PathSides::as_seen(path, *end, span, &self.facts));
            }
        }
        into_changes(sides)
    }

    /// The call is then forgotten, to make room for its changes.
    pub fn take_call(&mut self, call: &Arc<str>, is_possible: bool) -> Vec<FileChange> {
        let spans = self.calls.remove(&(call.clone(), is_possible));
        spans.map(|spans| self.of_part(&spans)).unwrap_or_default()
    }

    /// Those of the run, or of the calls that this was made for.
    pub fn of_selection(&self) -> Vec<FileChange> {
        match self.scope {
            ChangeScope::Selection(_) => self.of_part(&self.run),
            _ => self.of_run(),
        }
    }

    fn of_part(&self, spans: &SpanTable) -> Vec<FileChange> {
        let changed = spans.0.iter().filter(|(path, span)| {
            span.is_change() && self.facts.ends.get(*path) != Some(&FileEnd::Untouched)
        });
        into_changes(
            changed
                .map(|(path, span)| PathSides::of(path, span, false))
                .collect(),
        )
    }
}

/// The two sides of a changed path.
struct PathSides {
    path: FilePath,
    before: Option<ChangeSide>,
    after: Option<ChangeSide>,
    is_uncertain: bool,
    stamps: Vec<ChangeStamp>,
}

struct ChangeSide {
    is_folder: bool,
    /// `None` if no event tells of the file.
    version: Option<TrackedVersion>,
}

impl PathSides {
    /// With `whole_history`, the events that moved its files elsewhere count too.
    fn of(path: &FilePath, span: &PathSpan, whole_history: bool) -> PathSides {
        let side = |version: &Option<TrackedVersion>| {
            let version = version
                .as_ref()
                .filter(|it| it.file.has_content() || it.file.is_folder())?;
            Some(ChangeSide {
                is_folder: version.file.is_folder(),
                version: Some(version.clone()),
            })
        };
        let mut stamps = span.stamps.clone();
        if whole_history && let Some(version) = span.after.as_ref().or(span.before.as_ref()) {
            stamps.extend(version.file.stamps.borrow().iter().cloned());
        }
        PathSides {
            path: path.clone(),
            before: side(&span.before),
            after: side(&span.after),
            is_uncertain: span.is_uncertain,
            stamps,
        }
    }

    fn as_seen(
        path: &FilePath,
        end: FileEnd,
        span: Option<&PathSpan>,
        facts: &WorkspaceFacts,
    ) -> PathSides {
        let listed = facts
            .relative(path)
            .and_then(|relative| facts.start.get(relative));
        let kind = listed
            .map(|state| state.kind)
            .filter(|it| it.has_content() || it.is_folder());
        let side = |is_folder: bool| ChangeSide {
            is_folder,
            version: None,
        };
        PathSides {
            path: path.clone(),
            before: kind.map(|kind| side(kind.is_folder())),
            after: (end != FileEnd::Absent).then(|| side(end == FileEnd::Folder)),
            is_uncertain: false,
            stamps: span.map(|span| span.stamps.clone()).unwrap_or_default(),
        }
    }

    fn change(&self, kind: ChangeKind, side: &ChangeSide) -> FileChange {
        FileChange {
            is_uncertain: self.is_uncertain,
            stamps: self.stamps.clone(),
            ..FileChange::new(self.path.clone(), kind, side.is_folder)
        }
    }
}

/// A file that left one path and came to another that was free is a rename.
fn into_changes(mut paths: Vec<PathSides>) -> Vec<FileChange> {
    paths.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    let mut changes = Vec::new();
    let mut gone = Vec::new();
    let mut arrived = HashMap::<u64, Vec<(usize, &TrackedVersion)>>::default();
    for sides in &paths {
        if let (Some(before), Some(after)) = (&sides.before, &sides.after)
            && before.is_folder == after.is_folder
        {
            // A folder that was made again, or that got a new mode, is not worth a line.
            if !after.is_folder {
                changes.push(sides.change(ChangeKind::Modified, after));
            }
            continue;
        }
        gone.extend(sides.before.as_ref().map(|before| (sides, before)));
        if let Some(after) = &sides.after {
            if let Some(version) = &after.version {
                let lineage = version.file.lineage.get();
                arrived
                    .entry(lineage)
                    .or_default()
                    .push((changes.len(), version));
            }
            changes.push(sides.change(ChangeKind::Created, after));
        }
    }
    for (sides, before) in gone {
        let version = before.version.as_ref();
        let arrival = version.and_then(|it| arrived.get_mut(&it.file.lineage.get())?.pop());
        let Some((index, new_version)) = arrival else {
            changes.push(deletion(sides, before));
            continue;
        };
        let change = &mut changes[index];
        change.kind = ChangeKind::Renamed;
        change.from = Some(sides.path.clone());
        change.is_edited =
            !before.is_folder && version.map(TrackedVersion::key) != Some(new_version.key());
        change.stamps.extend(sides.stamps.iter().cloned());
    }
    for change in &mut changes {
        change.stamps.sort_by_key(|stamp| stamp.seq);
        change.stamps.dedup_by_key(|stamp| stamp.seq);
    }
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    changes
}

/// A lost file is listed under the name that its owner knew.
fn deletion(sides: &PathSides, before: &ChangeSide) -> FileChange {
    let mut change = sides.change(ChangeKind::Deleted, before);
    let origins = before
        .version
        .as_ref()
        .map_or(&[][..], |it| &it.file.origins);
    if let [origin] = origins
        && *origin != change.path
    {
        change.last_path = Some(std::mem::replace(&mut change.path, origin.clone()));
    }
    change
}

/// The `seq` of each event that changed or moved a file from the time that it had a wanted path.
pub fn events_of_files(
    reader: &mut TrailReader,
    is_wanted: impl Fn(&std::path::Path) -> bool,
) -> Result<HashSet<u64>> {
    let mut table = FileTable::new(WorkspaceFacts::read(reader)?.start);
    let mut files = HashSet::default();
    let mut events = HashSet::default();
    reader.for_each_distinct(|entry| {
        for transition in table.add(&entry) {
            let Transition { before, after, .. } = &transition;
            let ids = before.iter().chain(after).map(|it| it.file.id);
            if is_wanted(path::to_os(&transition.path)) {
                files.extend(ids.clone());
            }
            if ids.into_iter().any(|id| files.contains(&id)) {
                events.insert(transition.stamp.seq);
            }
        }
    })?;
    Ok(events)
}
