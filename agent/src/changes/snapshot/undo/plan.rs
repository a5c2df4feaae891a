//! The plan of an undo: a step for each path, which may be a conflict.

use anyhow::Result;

use super::log::UndoLog;
use super::planner;
use crate::changes::path::FilePath;
use crate::changes::snapshot::history::{PathDifference, SnapshotHistory};
use crate::changes::state::FileState;

/// A file is written under this name in its folder, and then renamed into place.
pub const DRAFT_NAME: &[u8] = b".sandtrail-undo.5f1c09d3.tmp";

#[derive(Clone, Debug, PartialEq)]
pub enum UndoAction {
    Restore,
    Remove,
    /// Its content was not kept, but it is still there under this other name.
    MoveBack(FilePath),
    /// It is the other name of a `MoveBack`.
    MoveAway,
    /// It stays as it is, for this reason.
    Leave(&'static str),
    /// Nothing may be changed, for this reason.
    Conflict(String),
}

#[derive(Clone, Debug)]
pub struct UndoStep {
    /// Relative to the snapshot's folder.
    pub path: FilePath,
    pub action: UndoAction,
    pub current: Option<FileState>,
    pub target: Option<FileState>,
    /// What is there now existed before the run, and the snapshot has no copy of it.
    pub(super) is_only_copy: bool,
    /// Other calls whose changes to it are undone too.
    pub with_earlier: Vec<std::sync::Arc<str>>,
}

pub struct UndoPlan<'a> {
    pub(super) history: &'a SnapshotHistory,
    pub(super) is_redo: bool,
    pub(super) is_resumed: bool,
    /// In the order of their paths.
    pub steps: Vec<UndoStep>,
}

impl<'a> UndoPlan<'a> {
    pub fn undo(
        history: &'a SnapshotHistory,
        differences: &[PathDifference],
    ) -> Result<UndoPlan<'a>> {
        UndoPlan::new(history, differences, &UndoLog::read(&history.files)?, false)
    }

    /// The differences that an undo of the whole run deals with. An earlier undo of some calls may
    /// have changed a path that the run left as it was.
    pub fn differences_of_run(history: &SnapshotHistory) -> Result<Vec<PathDifference>> {
        let mut differences = history.of_run();
        let placed = UndoLog::read(&history.files)?.placed;
        let others = placed.keys().map(|path| history.whole_difference(path));
        differences.extend(others.filter(|it| !it.is_change()));
        Ok(differences)
    }

    /// Takes back the latest undo. `None` if there has been none.
    pub fn redo(history: &'a SnapshotHistory) -> Result<Option<UndoPlan<'a>>> {
        let log = UndoLog::read(&history.files)?;
        let Some(undo) = log.undos.last() else {
            return Ok(None);
        };
        let difference =
            |(path, (replaced, placed)): (&FilePath, &(Option<FileState>, Option<FileState>))| {
                PathDifference {
                    path: path.clone(),
                    before: *replaced,
                    after: *placed,
                    with_earlier: Vec::new(),
                    with_later: Vec::new(),
                    is_last: false,
                    is_only_copy: false,
                }
            };
        UndoPlan::new(
            history,
            &Vec::from_iter(undo.iter().map(difference)),
            &log,
            true,
        )
        .map(Some)
    }

    pub fn conflicts(&self) -> impl Iterator<Item = &UndoStep> {
        self.steps
            .iter()
            .filter(|step| matches!(step.action, UndoAction::Conflict(_)))
    }

    pub fn has_work(&self) -> bool {
        self.steps.iter().any(UndoStep::changes_its_path)
    }

    fn new(
        history: &'a SnapshotHistory,
        differences: &[PathDifference],
        log: &UndoLog,
        is_redo: bool,
    ) -> Result<UndoPlan<'a>> {
        Ok(UndoPlan {
            history,
            is_redo,
            is_resumed: log.is_interrupted,
            steps: planner::steps(history, differences, log)?,
        })
    }
}

impl UndoStep {
    pub fn changes_its_path(&self) -> bool {
        !matches!(self.action, UndoAction::Leave(_) | UndoAction::Conflict(_))
    }

    pub fn is_folder(&self) -> bool {
        self.target
            .or(self.current)
            .is_some_and(|it| it.kind.is_folder())
    }
}
