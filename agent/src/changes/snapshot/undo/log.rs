//! The record of a snapshot's undos, from which one can be redone.

use std::collections::BTreeMap;
use std::io;

use foldhash::HashMap;

use crate::changes::path::FilePath;
use crate::changes::snapshot::journal::{JournalReader, RecordRole};
use crate::changes::snapshot::store::SnapshotFiles;
use crate::changes::state::FileState;

/// For each path of one undo, what it replaced and what it put there.
pub type LoggedUndo = BTreeMap<FilePath, (Option<FileState>, Option<FileState>)>;

#[derive(Default)]
pub struct UndoLog {
    /// The undos that have not been redone, oldest first.
    pub undos: Vec<LoggedUndo>,
    /// What an undo or a redo last put at each path, or was about to.
    pub placed: HashMap<FilePath, Option<FileState>>,
    /// The last undo or redo did not finish.
    pub is_interrupted: bool,
}

impl UndoLog {
    pub fn read(files: &SnapshotFiles) -> io::Result<UndoLog> {
        let mut log = UndoLog::default();
        let mut is_redo = false;
        for record in JournalReader::read_all(&files.undo())? {
            match record.role() {
                RecordRole::Undo | RecordRole::Redo => {
                    // An undo that finishes an interrupted one is a part of it.
                    let goes_on = log.is_interrupted && !is_redo;
                    is_redo = record.role() == RecordRole::Redo;
                    if !is_redo && !goes_on {
                        log.undos.push(LoggedUndo::new());
                    }
                    log.is_interrupted = true;
                }
                RecordRole::State => {
                    let path = FilePath::from(&record.path[..]);
                    log.placed.insert(path.clone(), record.target());
                    if let Some(undo) = log.undos.last_mut().filter(|_| !is_redo) {
                        undo.entry(path).or_insert((record.state(), None)).1 = record.target();
                    }
                }
                _ => {
                    if is_redo {
                        log.undos.pop();
                    }
                    log.is_interrupted = false;
                }
            }
        }
        Ok(log)
    }
}
