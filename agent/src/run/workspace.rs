//! `run`'s own look at its folder: a listing or a snapshot before the command, and a comparison after.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use globset::GlobSet;

use super::links::settings_links;
use crate::changes::conclusion::TouchedPaths;
use crate::changes::listing::{Listing, ListingRules};
use crate::changes::losses::UnsavedWork;
use crate::changes::path::{self, FilePath};
use crate::changes::root_folder::RootFolder;
use crate::changes::snapshot::{
    self, SnapshotFollower, SnapshotLimits, SnapshotRecorder, SnapshotStore,
};
use crate::collector::control::LINE_MAX;
use crate::data_dir::{DataDir, trail_id};
use crate::event::{FileFact, Mode, Time, Workspace};
use crate::trail::TrailReader;
use crate::view::changes::coverage_lines;
use crate::view::summary::next_command;

/// Without a snapshot, the listing is only a help, and must not hold the command up.
const LISTED_MAX: usize = 100_000;
const LISTING_TIMEOUT: Duration = Duration::from_secs(1);
const SNAPSHOT_ENTRIES_MAX: usize = 1_000_000;
/// How much of the plan that the collector gets is kept free for the folders.
pub const START_SIZE_MAX: usize = 16 << 10;
/// How many bytes of facts go into one event.
const PART_MAX: usize = LINE_MAX / 2;

type StartState = (Arc<Listing>, UnsavedWork);

pub struct WorkspaceOptions {
    /// The folder whose contents are to be kept.
    pub snapshot: Option<PathBuf>,
    pub limits: SnapshotLimits,
    pub skipped: GlobSet,
    pub data_folders: Vec<DataDir>,
    /// How to name the data folder in advice, if it is not a default one.
    pub data_folder: Option<PathBuf>,
    pub home: Option<PathBuf>,
}

#[derive(Default)]
pub struct WorkspaceWatch {
    /// `None` if the working folder has been removed.
    root: Option<FilePath>,
    home: Option<PathBuf>,
    rules: ListingRules,
    data_folder: Option<PathBuf>,
    lister: Option<JoinHandle<Option<StartState>>>,
    unsaved: UnsavedWork,
    start: Option<Arc<Listing>>,
    /// While the command runs, `follower` has the recorder.
    recorder: Option<SnapshotRecorder>,
    follower: Option<SnapshotFollower>,
    trail: PathBuf,
    has_started: bool,
}

impl WorkspaceWatch {
    /// Takes the snapshot, if one is wanted, and says what it does not cover.
    pub fn new(options: WorkspaceOptions) -> Result<WorkspaceWatch> {
        let resolved =
            |folder: &DataDir| path::from_os(&folder.0.canonicalize().unwrap_or(folder.0.clone()));
        let mut watch = WorkspaceWatch::default();
        watch.root = std::env::current_dir()
            .ok()
            .map(|folder| path::from_os(&folder));
        watch.home = options.home.and_then(|home| home.canonicalize().ok());
        watch.data_folder = options.data_folder;
        watch.rules = ListingRules {
            skipped: GlobSet::empty(),
            data_folders: options.data_folders.iter().map(resolved).collect(),
            entries_max: LISTED_MAX,
            time_max: Some(LISTING_TIMEOUT),
        };
        let Some(folder) = options.snapshot else {
            return Ok(watch);
        };
        let context = || format!("cannot take a snapshot of {}", folder.display());
        let root = folder.canonicalize().with_context(context)?;
        ensure!(root.is_dir(), "{}: it is not a folder", context());
        let store = SnapshotStore::locate(&options.data_folders)?;
        ensure!(
            !options
                .data_folders
                .iter()
                .any(|it| path::is_within(&path::from_os(&root), &resolved(it))),
            "{}: it holds sandtrail's own data; choose another folder with --data-dir",
            context()
        );
        let root = watch.root.insert(path::from_os(&root));
        watch.rules.skipped = options.skipped;
        (watch.rules.entries_max, watch.rules.time_max) = (SNAPSHOT_ENTRIES_MAX, None);
        let (recorder, coverage) = snapshot::take(&store, root, &watch.rules, options.limits)?;
        for line in coverage_lines(&coverage, root, options.limits) {
            log::info!("{line}");
        }
        watch.start = Some(recorder.start.clone());
        watch.recorder = Some(recorder);
        Ok(watch)
    }

    /// The folders, as the collector's rules need them from the start.
    pub fn describe(&self) -> Option<Workspace> {
        let mut workspace = self.folders()?;
        let folders = self
            .home
            .as_deref()
            .into_iter()
            .chain([path::to_os(self.root.as_ref()?)]);
        let mut room = START_SIZE_MAX / 2;
        for link in folders.flat_map(settings_links) {
            let Some(left) = room.checked_sub(serde_json::to_vec(&link).ok()?.len()) else {
                break;
            };
            if !workspace.links.contains(&link) {
                room = left;
                workspace.links.push(link);
            }
        }
        Some(workspace)
    }

    fn folders(&self) -> Option<Workspace> {
        let text = |folder: PathBuf| folder.into_os_string().into_string().ok();
        let (root, escaped) = path::to_text(
            path::to_os(self.root.as_ref()?)
                .as_os_str()
                .as_encoded_bytes(),
        );
        let temp = std::env::var_os("TMPDIR").and_then(|it| Path::new(&it).canonicalize().ok());
        Some(Workspace {
            root,
            escaped,
            home: self.home.clone().and_then(text),
            temp: temp.and_then(text),
            snapshot: self.recorder.is_some(),
            ..Workspace::default()
        })
    }

    /// Lists the folder, and notes what git lacks of it, while the collector loads the probes.
    pub fn start_listing(&mut self) {
        let Some(root) = self.root.clone() else {
            return;
        };
        let (start, rules) = (self.start.clone(), self.rules.clone());
        let list = move || {
            let start = start.or_else(|| Some(Arc::new(Listing::read(&root, &rules).ok()?.0)))?;
            Some((start.clone(), UnsavedWork::read(&start)))
        };
        self.lister = thread::Builder::new().spawn(list).ok();
    }

    pub fn finish_listing(&mut self) {
        if let Some((start, unsaved)) = self.lister.take().and_then(|it| it.join().ok()?) {
            (self.start, self.unsaved) = (Some(start), unsaved);
        }
    }

    pub fn attach(&mut self, trail: &Path, mode: Mode) -> Result<()> {
        self.trail = trail.to_owned();
        match &mut self.recorder {
            Some(recorder) => recorder.set_id(&trail_id(trail))?,
            None if mode == Mode::Logs => self.start = None,
            None => {}
        }
        Ok(())
    }

    /// The command has started.
    pub fn follow(&mut self) {
        self.has_started = true;
        if self.recorder.is_some()
            && let Ok(reader) = TrailReader::open(&self.trail)
        {
            self.follower = self
                .recorder
                .take()
                .map(|it| SnapshotFollower::start(it, reader));
        }
    }

    /// Completes the snapshot, and returns what the trail needs to know of the folder.
    pub fn conclude(&mut self) -> Vec<Workspace> {
        if let Some(follower) = self.follower.take() {
            self.recorder = follower.stop();
        }
        let Some(start) = self.start.take().filter(|_| self.has_started) else {
            return Vec::new();
        };
        self.compare(&start).unwrap_or_else(|error| {
            log::warn!("cannot compare the working folder with the trail: {error:#}");
            Vec::new()
        })
    }

    fn compare(&mut self, start: &Arc<Listing>) -> Result<Vec<Workspace>> {
        let mut reader = TrailReader::open(&self.trail)?;
        let touched = TouchedPaths::read(&mut reader, start, &self.rules)?;
        let (facts, truncated) = match &mut self.recorder {
            Some(recorder) => {
                recorder.finish(&touched, Time::MAX);
                touched.facts(|relative| recorder.end_state(relative))
            }
            None if touched.is_empty() => return Ok(Vec::new()),
            None => {
                let folder = RootFolder::open(&start.root).ok();
                touched.facts(|relative| {
                    folder
                        .as_ref()
                        .map_or(Some(None), |it| it.state(relative).ok())
                })
            }
        };
        let common = Workspace {
            truncated,
            ..self.folders().unwrap_or_default()
        };
        let mut parts = Vec::new();
        let lost = self.unsaved.losses(&touched, &mut reader)?;
        if !lost.is_empty() {
            let undo = common
                .snapshot
                .then(|| next_command("undo", &trail_id(&self.trail), self.data_folder.as_deref()));
            parts.push(Workspace {
                lost,
                undo,
                ..common.clone()
            });
        }
        parts.extend(split(common, facts));
        Ok(parts)
    }
}

/// This also runs if the collector has died, in which case the snapshot is still completed.
impl Drop for WorkspaceWatch {
    fn drop(&mut self) {
        if self.follower.is_some() {
            self.conclude();
        }
        let Some(recorder) = self.recorder.take() else {
            return;
        };
        if !self.has_started {
            return recorder.discard();
        }
        if let Some(problem) = &recorder.problem {
            log::warn!("the snapshot lacks some of what the run wrote: {problem}");
        }
        if let Err(error) = recorder.apply_retention() {
            log::warn!("cannot remove old snapshots: {error:#}");
        }
    }
}

/// Spreads the facts over as many events as they need.
fn split(common: Workspace, facts: Vec<FileFact>) -> Vec<Workspace> {
    let mut parts = Vec::new();
    let mut part = common.clone();
    let mut size = 0;
    for fact in facts {
        if size > PART_MAX && parts.len() + 2 == Workspace::PARTS_MAX {
            part.truncated = true;
            break;
        }
        if size > PART_MAX {
            parts.push(std::mem::replace(&mut part, common.clone()));
            size = 0;
        }
        size += serde_json::to_vec(&fact).map_or(0, |json| json.len());
        part.files.push(fact);
    }
    parts.push(part);
    parts
}
