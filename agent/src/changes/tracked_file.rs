//! What the file table knows of one file: its names, its versions, and the events that changed it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::path::FilePath;
use crate::event::{Cause, FileKind, Time};

/// How many moves of a folder are kept for the files in it that are found later.
const MOVES_MAX: usize = 64;

/// The event that made a change.
#[derive(Clone, Debug)]
pub struct ChangeStamp {
    pub seq: u64,
    /// That of the first of the events in a row that had this cause.
    pub first_seq: u64,
    pub time: Time,
    /// `None` for what a wrapper does on its way to a call's command.
    pub cause: Option<Arc<Cause>>,
}

#[derive(Debug, Default)]
pub struct TrackedFile {
    pub id: u64,
    /// A new file that is renamed over another is that one's next version, and takes over its id.
    pub lineage: Cell<u64>,
    /// The names that it had before the run. A file that the run made has none.
    pub origins: Vec<FilePath>,
    /// `None` until something shows what it is.
    pub kind: Cell<Option<FileKind>>,
    pub was_written: Cell<bool>,
    /// The events that changed or moved it, one for each run of events with the same cause.
    pub stamps: RefCell<Vec<ChangeStamp>>,
    pub(super) edits: Cell<u32>,
    pub(super) names: RefCell<Vec<FilePath>>,
    /// Where it has been, if it may be a folder with files in it that are not known yet.
    pub(super) moves: RefCell<Vec<FolderMove>>,
}

#[derive(Clone, Debug)]
pub(super) struct FolderMove {
    pub stamp: ChangeStamp,
    pub from: FilePath,
    pub to: FilePath,
}

/// A file between one edit and the next.
#[derive(Clone, Debug)]
pub struct TrackedVersion {
    pub file: Rc<TrackedFile>,
    pub edits: u32,
}

/// What one event made of one path.
#[derive(Clone, Debug)]
pub struct Transition {
    pub stamp: ChangeStamp,
    pub path: FilePath,
    pub before: Option<TrackedVersion>,
    pub after: Option<TrackedVersion>,
    /// A rename put a file here, and nothing shows whether there was one before.
    pub is_uncertain: bool,
}

impl TrackedFile {
    pub fn is_folder(&self) -> bool {
        self.kind.get().is_some_and(FileKind::is_folder)
    }

    /// Whether it is a file or a link, or may be one.
    pub fn has_content(&self) -> bool {
        self.kind.get().is_none_or(FileKind::has_content)
    }

    /// The names that it had before the run, and those that it has now.
    pub fn first_and_last_names(&self) -> Vec<FilePath> {
        [&self.origins[..], &self.names.borrow()].concat()
    }

    pub(super) fn add_stamp(&self, stamp: &ChangeStamp) {
        stamp.add_to(&mut self.stamps.borrow_mut());
    }

    pub(super) fn add_move(&self, new: FolderMove) {
        let mut moves = self.moves.borrow_mut();
        let is_full = moves.len() >= MOVES_MAX;
        match moves.last_mut() {
            Some(last) if is_full => last.to = new.to,
            _ => moves.push(new),
        }
    }
}

impl ChangeStamp {
    /// How many causes are kept for one file. Past that, the latest replaces the one before it.
    const KEPT: usize = 1000;

    pub fn add_to(&self, stamps: &mut Vec<ChangeStamp>) {
        let mut first_seq = self.first_seq;
        if stamps.len() >= ChangeStamp::KEPT
            || stamps.last().is_some_and(|last| last.cause == self.cause)
        {
            first_seq = stamps
                .pop()
                .map_or(first_seq, |last| last.first_seq.min(first_seq));
        }
        // Nearly every file has one cause, and there can be very many files.
        if stamps.capacity() == 0 {
            stamps.reserve_exact(1);
        }
        stamps.push(ChangeStamp {
            first_seq,
            ..self.clone()
        });
    }
}

impl TrackedVersion {
    pub(super) fn of(file: &Rc<TrackedFile>) -> TrackedVersion {
        TrackedVersion {
            file: file.clone(),
            edits: file.edits.get(),
        }
    }

    pub fn key(&self) -> (u64, u32) {
        (self.file.id, self.edits)
    }
}
