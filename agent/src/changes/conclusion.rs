//! At the end of a run, compares its folder with the listing from its start. What that adds to the
//! events goes into the trail.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::facts::WorkspaceFacts;
use super::listing::{Listed, Listing, ListingRules};
use super::net::{ChangeCollector, PathSpan};
use super::path::{self, FilePath};
use super::state::{FileState, are_alike};
use crate::event::{Event, FileEnd, FileFact, FileKind, GapReason, Mode, Source, Time};
use crate::trail::TrailReader;

/// How many paths a trail is told of.
const FACTS_MAX: usize = 200_000;

/// The paths in a run's folder that it may have changed.
pub struct TouchedPaths {
    pub(super) start: Arc<Listing>,
    pub(super) changes: ChangeCollector,
    /// By relative path, with the time of the last event that touched it.
    pub(super) paths: BTreeMap<FilePath, Time>,
    /// Folders that came from where the listing did not reach, with files that no event names.
    arrivals: Vec<Vec<u8>>,
    /// The trail may have missed changes, so all that differs in the folder counts as the run's.
    pub is_guessed: bool,
}

impl TouchedPaths {
    pub fn read(
        reader: &mut TrailReader,
        start: &Arc<Listing>,
        rules: &ListingRules,
    ) -> Result<TouchedPaths> {
        let facts = WorkspaceFacts {
            root: Some(start.root.clone()),
            start: start.clone(),
            ..WorkspaceFacts::default()
        };
        let changes = ChangeCollector::for_run(facts).read(reader)?;
        let mut has_blind_spot = false;
        reader.for_each_landmark(|it| has_blind_spot |= may_hide_changes(&it.event))?;
        let mut touched = TouchedPaths {
            start: start.clone(),
            is_guessed: changes.is_truncated() || has_blind_spot,
            changes,
            paths: BTreeMap::new(),
            arrivals: Vec::new(),
        };
        let mut masked = Vec::new();
        for (absolute, span) in &touched.changes.run_spans().0 {
            let Some(relative) = path::relative(absolute, &start.root) else {
                continue;
            };
            if let Some(known_part) = path::before_mask(relative) {
                masked.push(known_part.to_vec());
            } else if !matches!(start.at(absolute), Listed::Unknown) {
                let times = span.stamps.iter().map(|stamp| stamp.time);
                touched
                    .paths
                    .insert(relative.into(), times.max().unwrap_or(Time::MAX));
                if may_hold_unknown_files(span, start) {
                    touched.arrivals.push([relative, b"/"].concat());
                }
            }
        }
        let prefixes = [masked, touched.arrivals.clone()].concat();
        if touched.is_guessed || !prefixes.is_empty() {
            touched.add_differences(rules, &prefixes);
        }
        Ok(touched)
    }

    /// Whether the run changed anything at all, in its folder or elsewhere.
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && !self.changes.has_seen_changes
    }

    /// Lists the folder again, for the paths of which only the start is known: those in a folder
    /// that arrived, and those in whose names a secret was masked.
    fn add_differences(&mut self, rules: &ListingRules, prefixes: &[Vec<u8>]) {
        let start = &self.start;
        let Ok((end, _)) = Listing::read(&start.root, rules) else {
            return;
        };
        for entry in start.entries.iter().chain(&end.entries) {
            let absolute = path::join(&start.root, &entry.path);
            let is_different = match (start.at(&absolute), end.at(&absolute)) {
                (Listed::Unknown, _) | (_, Listed::Unknown) => false,
                (Listed::Present(before), Listed::Present(after)) if before.kind.is_folder() => {
                    !before.is_alike(after)
                }
                (Listed::Present(before), Listed::Present(after)) => !before.is_untouched_in(after),
                _ => true,
            };
            if is_different
                && (self.is_guessed || prefixes.iter().any(|it| entry.path.starts_with(it)))
            {
                self.paths.insert((*entry.path).into(), Time::MAX);
            }
        }
    }

    /// What the trail needs to know. `end_state` gives `None` for a path that cannot be looked at.
    /// The flag is set if there were too many paths to tell of.
    pub fn facts(
        &self,
        end_state: impl Fn(&[u8]) -> Option<Option<FileState>>,
    ) -> (Vec<FileFact>, bool) {
        let mut facts = BTreeMap::new();
        let spans = &self.changes.run_spans().0;
        for relative in self.paths.keys() {
            let span = spans.get(&path::join(&self.start.root, relative));
            // Its event has a masked name, which must not be given away here.
            let has_arrived = || {
                self.arrivals
                    .iter()
                    .any(|folder| relative.starts_with(folder))
            };
            if span.is_none() && !self.is_guessed && !has_arrived() {
                continue;
            }
            let before = self.start.get(relative);
            let end =
                end_state(relative).and_then(|after| correction(span, before, after.as_ref()));
            if before.is_some() || end.is_some() {
                facts.insert(&**relative, fact(relative, before, end));
            }
        }
        // A file that only got a second name has not changed, but a reader must know that it was there.
        for relative in self
            .changes
            .origins()
            .filter_map(|it| path::relative(it, &self.start.root))
        {
            if let Some(before) = self.start.get(relative) {
                facts
                    .entry(relative)
                    .or_insert_with(|| fact(relative, Some(before), None));
            }
        }
        // A reader must know that the listing says nothing of what was in these.
        for absolute in spans.keys() {
            if let Some(relative) = path::relative(absolute, &self.start.root)
                && let Some(folder) = self.start.unlisted_folder_above(relative)
            {
                facts
                    .entry(folder)
                    .or_insert_with(|| fact(folder, self.start.get(folder), None));
            }
        }
        let is_truncated = facts.len() > FACTS_MAX || !self.start.is_complete;
        (facts.into_values().take(FACTS_MAX).collect(), is_truncated)
    }
}

fn may_hold_unknown_files(span: &PathSpan, start: &Listing) -> bool {
    let Some(file) = span.after.as_ref().map(|version| &version.file) else {
        return false;
    };
    let is_unlisted = |origin: &FilePath| matches!(start.at(origin), Listed::Unknown);
    file.kind.get().is_none_or(FileKind::is_folder) && file.origins.iter().any(is_unlisted)
}

/// Whether an event says that the probes may have missed changes to files.
fn may_hide_changes(event: &Event) -> bool {
    let detail = event.detail();
    if let Some(coverage) = &detail.coverage {
        return coverage.mode == Mode::Logs
            || coverage
                .missing
                .iter()
                .any(|it| it.what.starts_with("files"));
    }
    detail.gap.as_ref().is_some_and(|gap| match gap.reason {
        GapReason::RingFull | GapReason::IoUring | GapReason::WriteFailed | GapReason::Restart => {
            true
        }
        // Those that name a problem are about connections.
        GapReason::Unreadable | GapReason::TableFull => {
            event.source == Source::Kernel && gap.problem.is_none()
        }
        _ => false,
    })
}

/// How a path really ended, if the events suggest otherwise.
fn correction(
    span: Option<&PathSpan>,
    before: Option<&FileState>,
    after: Option<&FileState>,
) -> Option<FileEnd> {
    let is_ordinary = |state: &&FileState| state.kind != FileKind::Special;
    let (before, after) = (before.filter(is_ordinary), after.filter(is_ordinary));
    let real = match (before, after) {
        (Some(before), Some(after))
            if before.kind.has_content() && before.is_untouched_in(after) =>
        {
            FileEnd::Untouched
        }
        _ if are_alike(before, after) && !may_be_rewritten(span, after) => FileEnd::Same,
        (_, Some(after)) if after.kind.is_folder() => FileEnd::Folder,
        (_, Some(_)) => FileEnd::File,
        (_, None) => FileEnd::Absent,
    };
    let expected = match span.filter(|span| span.is_change()).map(|span| &span.after) {
        None => FileEnd::Same,
        Some(Some(version)) if version.file.is_folder() => FileEnd::Folder,
        Some(Some(version)) if version.file.has_content() => FileEnd::File,
        Some(_) => FileEnd::Absent,
    };
    (real != expected).then_some(real)
}

/// Without contents to compare, a file of the same size and time may still have been written, since
/// programs such as `cp -p` set the time.
fn may_be_rewritten(span: Option<&PathSpan>, after: Option<&FileState>) -> bool {
    if after.is_none_or(|after| after.content.is_some() || !after.kind.has_content()) {
        return false;
    }
    match span {
        Some(PathSpan {
            before: Some(before),
            after: Some(after),
            ..
        }) => before.file.id != after.file.id || after.file.was_written.get(),
        _ => true,
    }
}

fn fact(relative: &[u8], before: Option<&FileState>, end: Option<FileEnd>) -> FileFact {
    let (path, escaped) = path::to_text(relative);
    FileFact {
        path,
        before: before.map(|state| state.kind),
        inode: before
            .filter(|state| state.is_linked)
            .map(|state| state.inode),
        end,
        escaped,
    }
}
