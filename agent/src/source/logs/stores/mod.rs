//! Transcripts that are not one growing text. A store turns each into lines of JSON, which an
//! ordinary parser reads.

mod event_files;
mod folder;
mod opencode;
mod sqlite;
#[cfg(test)]
mod tests;

use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

pub use self::event_files::{EventFiles, event_number};
pub use self::folder::StoreFolder;
pub use self::opencode::OpencodeDatabase;
pub use self::sqlite::is_database;
use crate::event::Time;

/// A read ends once it has produced this many bytes.
const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoreKind {
    /// opencode's SQLite file.
    Database,
    /// OpenHands' folder with a file for each event.
    EventFiles,
}

pub trait Store: Send {
    /// Reads some of what is new. With `is_complete`, nothing is held back for a later change.
    fn read(&mut self, is_complete: bool) -> io::Result<StoreBatch>;

    /// Where another reader would continue, as [`StoreScope::position`].
    fn position(&self) -> u64;

    /// A process in this working folder writes to the store.
    fn add_working_folder(&mut self, _folder: PathBuf) {}

    /// A doubt about whose records were read. Each is returned once.
    fn take_warning(&mut self, _is_complete: bool) -> Option<String> {
        None
    }
}

/// Which of a store's records are wanted.
#[derive(Clone, Default)]
pub struct StoreScope {
    pub position: u64,
    pub since: Time,
    /// Only those of sessions in these working folders.
    pub folders: Option<Vec<PathBuf>>,
    /// The writer started after `since`, so an answer to an earlier prompt is not its work.
    pub is_new_writer: bool,
}

#[derive(Default)]
pub struct StoreBatch {
    pub lines: Vec<u8>,
    pub has_more: bool,
}

impl StoreKind {
    /// The path of the store that a file is, or is a part of.
    pub fn store_path(self, file: &Path) -> &Path {
        match self {
            StoreKind::Database => file,
            StoreKind::EventFiles => file.parent().unwrap_or(file),
        }
    }

    /// `folder` is the one that holds `path`.
    pub fn open(self, folder: StoreFolder, path: &Path, scope: StoreScope) -> Box<dyn Store> {
        match self {
            StoreKind::Database => Box::new(OpencodeDatabase::new(folder, path, scope)),
            StoreKind::EventFiles => Box::new(EventFiles::new(folder, path, scope.position)),
        }
    }
}

impl StoreBatch {
    fn push(&mut self, json: &str) {
        // In JSON, a line break can only be white space.
        self.lines.extend(json.replace('\n', " ").as_bytes());
        self.lines.push(b'\n');
    }

    /// Stands for a record that could not be read. The parser makes a gap of it.
    fn push_problem(&mut self, what: &str, problem: &str) {
        let problem = format!("{what} was not read: {problem}");
        self.push(&serde_json::json!({"unread": problem}).to_string());
    }

    fn is_full(&self) -> bool {
        self.lines.len() >= BATCH_BYTES
    }
}

/// All that a store holds now, as one text.
pub struct StoreText {
    store: Box<dyn Store>,
    lines: Cursor<Vec<u8>>,
    has_more: bool,
}

impl StoreText {
    pub fn new(store: Box<dyn Store>) -> StoreText {
        StoreText {
            store,
            lines: Cursor::default(),
            has_more: true,
        }
    }
}

impl Read for StoreText {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.lines.read(buffer)?;
            if len > 0 || !self.has_more || buffer.is_empty() {
                return Ok(len);
            }
            let batch = self.store.read(true)?;
            self.has_more = batch.has_more;
            self.lines = Cursor::new(batch.lines);
        }
    }
}
