//! The format of a snapshot's files: a line that names the format, and then records.
//!
//! Each record is a protobuf message with its length in front. A field's number never changes once
//! it is released. Records are only appended, so a crash can cost no more than the last.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use prost::Message;

use crate::changes::state::FileState;
use crate::event::{FileKind, Time};

const FORMAT: &[u8] = b"sandtrail snapshot 1\n";
const RECORD_MAX: usize = 64 * 1024;
const KINDS: [FileKind; 5] = [
    FileKind::File,
    FileKind::Link,
    FileKind::Folder,
    FileKind::UnlistedFolder,
    FileKind::Special,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum RecordRole {
    /// The state of a path, or its absence.
    State = 0,
    /// The first record of `start`. Its path is the folder's own.
    Root = 1,
    /// In `start` and `changes`, nothing is missing before this. In `undo`, an undo has finished.
    End = 2,
    /// As `End`, where the trail may have missed changes, and the folder was compared instead.
    GuessedEnd = 3,
    /// An undo or a redo begins. Its steps follow.
    Undo = 4,
    Redo = 5,
}

#[derive(Clone, PartialEq, Message)]
pub struct JournalRecord {
    #[prost(enumeration = "RecordRole", tag = "1")]
    pub role: i32,
    /// Relative to the folder.
    #[prost(bytes, tag = "2")]
    pub path: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    state: Option<StoredState>,
    /// In `undo`: the state that replaces `state`.
    #[prost(message, optional, tag = "4")]
    target: Option<StoredState>,
    /// In `changes`: when the look at the path began and ended.
    #[prost(sfixed64, tag = "5")]
    pub began: i64,
    #[prost(sfixed64, tag = "6")]
    pub ended: i64,
    /// No process that had opened it for writing was still running.
    #[prost(bool, tag = "7")]
    pub is_settled: bool,
}

#[derive(Clone, PartialEq, Message)]
struct StoredState {
    /// An index into [`KINDS`].
    #[prost(uint32, tag = "1")]
    kind: u32,
    #[prost(bool, tag = "2")]
    is_linked: bool,
    #[prost(uint32, tag = "3")]
    mode: u32,
    #[prost(uint32, tag = "4")]
    uid: u32,
    #[prost(uint32, tag = "5")]
    gid: u32,
    #[prost(uint64, tag = "6")]
    size: u64,
    #[prost(uint64, tag = "7")]
    inode: u64,
    #[prost(sfixed64, tag = "8")]
    modified: i64,
    #[prost(sfixed64, optional, tag = "9")]
    changed: Option<i64>,
    #[prost(bytes, tag = "10")]
    content: Vec<u8>,
}

impl JournalRecord {
    pub fn mark(role: RecordRole, path: &[u8]) -> JournalRecord {
        JournalRecord {
            role: role as i32,
            path: path.to_vec(),
            ..JournalRecord::default()
        }
    }

    pub fn of_state(path: &[u8], state: Option<&FileState>) -> JournalRecord {
        JournalRecord {
            path: path.to_vec(),
            state: state.map(StoredState::from),
            ..JournalRecord::default()
        }
    }

    pub fn with_target(self, target: Option<&FileState>) -> JournalRecord {
        JournalRecord {
            target: target.map(StoredState::from),
            ..self
        }
    }

    pub fn state(&self) -> Option<FileState> {
        self.state.as_ref().map(FileState::from)
    }

    pub fn target(&self) -> Option<FileState> {
        self.target.as_ref().map(FileState::from)
    }
}

impl From<&FileState> for StoredState {
    fn from(state: &FileState) -> StoredState {
        StoredState {
            kind: KINDS
                .iter()
                .position(|kind| *kind == state.kind)
                .unwrap_or(0) as u32,
            is_linked: state.is_linked,
            mode: state.mode,
            uid: state.uid,
            gid: state.gid,
            size: state.size,
            inode: state.inode,
            modified: state.modified.0,
            changed: state.changed.map(|time| time.0),
            content: state.content.map(Vec::from).unwrap_or_default(),
        }
    }
}

impl From<&StoredState> for FileState {
    fn from(stored: &StoredState) -> FileState {
        FileState {
            kind: KINDS
                .get(stored.kind as usize)
                .copied()
                .unwrap_or(FileKind::Special),
            is_linked: stored.is_linked,
            mode: stored.mode,
            uid: stored.uid,
            gid: stored.gid,
            size: stored.size,
            inode: stored.inode,
            modified: Time(stored.modified),
            changed: stored.changed.map(Time),
            content: stored.content[..].try_into().ok(),
        }
    }
}

/// Gives a journal's records, up to the first that is not whole.
pub struct JournalReader {
    file: BufReader<File>,
    buffer: Vec<u8>,
    /// Where the last whole record ends.
    whole_len: u64,
}

impl JournalReader {
    pub fn open(path: &Path) -> io::Result<JournalReader> {
        let mut file = BufReader::with_capacity(64 * 1024, File::open(path)?);
        let mut format = Vec::new();
        (&mut file)
            .take(FORMAT.len() as u64)
            .read_to_end(&mut format)?;
        if !FORMAT.starts_with(&format) {
            let problem = "it is damaged, or was made by a later release of sandtrail";
            return Err(io::Error::new(ErrorKind::InvalidData, problem));
        }
        let whole_len = if format == FORMAT {
            FORMAT.len() as u64
        } else {
            0
        };
        Ok(JournalReader {
            file,
            buffer: Vec::new(),
            whole_len,
        })
    }

    /// A journal that was never begun has no records.
    pub fn read_all(path: &Path) -> io::Result<Vec<JournalRecord>> {
        match JournalReader::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            reader => Ok(reader?.collect()),
        }
    }
}

impl Iterator for JournalReader {
    type Item = JournalRecord;

    fn next(&mut self) -> Option<JournalRecord> {
        let mut len = [0; 4];
        self.file.read_exact(&mut len).ok()?;
        let len = u32::from_le_bytes(len) as usize;
        // A crash of the machine can leave zeros at the end of a file.
        if !(1..=RECORD_MAX).contains(&len) {
            return None;
        }
        self.buffer.resize(len, 0);
        self.file.read_exact(&mut self.buffer).ok()?;
        let record = JournalRecord::decode(&self.buffer[..]).ok()?;
        self.whole_len += 4 + len as u64;
        Some(record)
    }
}

pub struct JournalWriter {
    file: BufWriter<File>,
    buffer: Vec<u8>,
}

impl JournalWriter {
    /// Goes on after the journal's last whole record.
    pub fn append_to(path: &Path) -> io::Result<JournalWriter> {
        let mut file = File::options()
            .create(true)
            .truncate(false)
            .write(true)
            .mode(0o600)
            .open(path)?;
        let mut reader = JournalReader::open(path)?;
        reader.by_ref().for_each(drop);
        file.set_len(reader.whole_len)?;
        if file.seek(SeekFrom::End(0))? == 0 {
            file.write_all(FORMAT)?;
        }
        Ok(JournalWriter {
            file: BufWriter::with_capacity(64 * 1024, file),
            buffer: Vec::new(),
        })
    }

    pub fn add(&mut self, record: &JournalRecord) -> io::Result<()> {
        self.buffer.clear();
        self.buffer
            .extend((record.encoded_len() as u32).to_le_bytes());
        record.encode(&mut self.buffer)?;
        self.file.write_all(&self.buffer)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.file.flush()?;
        self.file.get_ref().sync_data()
    }
}
