//! One log that is being followed. A log is known by its content, since rotation moves that from file to file.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::Instant;

use super::Format;
use super::content::{self, TextReader};
use super::feed::{Batch, Checkpoint, Gone, Outlet};
use super::reader::{HEAD_LEN, LogReader, TAIL_LEN};
use crate::event::{Time, Trust};
use crate::hash::fingerprint;
use crate::source::Claim;

/// After this many bytes or claims a batch is sent, and other logs get their turn.
const BATCH_BYTES: u64 = 1 << 20;
const BATCH_CLAIMS: usize = 512;
/// How far back the start of a half-written line is looked for.
const LAST_LINE_MAX: u64 = 64 * 1024;

pub type Inode = (u64, u64);
/// Changes whenever the file does.
pub type FileVersion = (u64, i64, i64);

pub fn inode(status: &Metadata) -> Inode {
    (status.dev(), status.ino())
}

pub fn version(status: &Metadata) -> FileVersion {
    (status.len(), status.ctime(), status.ctime_nsec())
}

/// How a file compares with what has been read of a log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ContentMatch {
    Other,
    /// It starts alike, but ends before the place that has been reached.
    EarlierCopy,
    Same,
}

pub enum ReadOutcome {
    CaughtUp,
    HasMore,
    /// The file no longer holds this log.
    Replaced,
}

pub struct FollowedLog {
    pub checkpoint: Checkpoint,
    pub format: Format,
    pub file: Option<File>,
    /// The file's, when all of it was last read.
    pub version: Option<FileVersion>,
    pub changed: Instant,
    /// The parser may be holding something back.
    pub needs_flush: bool,
    reader: LogReader,
    was_empty: bool,
    has_skipped: bool,
    has_warned: bool,
}

impl FollowedLog {
    pub fn new(checkpoint: Checkpoint, format: Format, trust: Trust) -> FollowedLog {
        let mut reader = LogReader::new(
            checkpoint.path.clone(),
            Some(format),
            trust,
            true,
            Time::now(),
        );
        reader.resume(checkpoint.progress.clone(), checkpoint.memory.clone());
        FollowedLog {
            checkpoint,
            format,
            file: None,
            version: None,
            changed: Instant::now(),
            needs_flush: true,
            reader,
            was_empty: false,
            has_skipped: false,
            has_warned: false,
        }
    }

    pub fn path(&self) -> PathBuf {
        self.checkpoint.path.clone().into()
    }

    pub fn unknown_in_words(&self) -> Option<String> {
        self.reader.progress.tally.unknown_in_words()
    }

    /// `start` is the first bytes of the file's text.
    pub fn compare(&self, start: &[u8], file: &File) -> ContentMatch {
        let offset = self.checkpoint.progress.offset;
        if offset == 0
            || start
                .get(..offset.min(HEAD_LEN as u64) as usize)
                .map(hash_of)
                != Some(self.checkpoint.ends.0)
        {
            return ContentMatch::Other;
        }
        match read_tail(file, offset) {
            Ok((tail, _)) if hash_of(&tail) == self.checkpoint.ends.1 => ContentMatch::Same,
            Ok((tail, _)) if tail.len() as u64 == offset.min(TAIL_LEN as u64) => {
                ContentMatch::Other
            }
            _ => ContentMatch::EarlierCopy,
        }
    }

    /// Passes over the whole lines among the first `size` bytes of a plain file.
    pub fn skip_to(&mut self, size: u64) -> io::Result<()> {
        let (file, from) = (
            self.file.as_ref().ok_or(io::ErrorKind::NotFound)?,
            size.saturating_sub(LAST_LINE_MAX),
        );
        let mut last = vec![0; (size - from) as usize];
        file.read_exact_at(&mut last, from)?;
        let (offset, mut start) = (
            from + memchr::memrchr(b'\n', &last).map_or(0, |at| at as u64 + 1),
            read_head(file),
        );
        start.truncate(offset.min(HEAD_LEN as u64) as usize);
        (self.checkpoint.progress.offset, self.checkpoint.ends) = (
            offset,
            (hash_of(&start), hash_of(&read_tail(file, offset)?.0)),
        );
        (self.reader.progress.offset, self.has_skipped) = (offset, offset > 0);
        Ok(())
    }

    /// Lets the parser learn from the last of what was passed over, such as which model is in use.
    fn prime_parser(&mut self, file: &File) -> io::Result<()> {
        let (offset, from) = (
            self.checkpoint.progress.offset,
            self.checkpoint.progress.offset.saturating_sub(BATCH_BYTES),
        );
        let mut text = content::text_from(file, from)?.take(offset - from);
        while self.reader.read_line(&mut text, false)? {}
        self.reader.flush(true);
        self.reader.take();
        let mut progress = self.checkpoint.progress.clone();
        progress.tally.records = self.reader.progress.tally.records;
        self.reader.progress = progress;
        Ok(())
    }

    /// Once, if it has had no record of its format, but one of another.
    pub fn take_warning(&mut self) -> Option<String> {
        let other = self
            .reader
            .likelier_format
            .filter(|_| self.reader.progress.tally.records == 0 && !self.has_warned)?;
        self.has_warned = true;
        Some(format!(
            "{} is read as {}, but looks like a log of {}",
            self.checkpoint.path, self.format.name, other.name
        ))
    }

    /// Sends what is new. With `is_complete`, nothing more will be written.
    pub fn read(&mut self, outlet: &Outlet, is_complete: bool) -> Result<ReadOutcome, Gone> {
        let Some(file) = self.file.take() else {
            return Ok(ReadOutcome::CaughtUp);
        };
        let now = file.metadata().ok().map(|status| version(&status));
        let outcome = if now == self.version && !is_complete {
            Ok(ReadOutcome::CaughtUp)
        } else {
            self.read_file(&file, outlet, is_complete)
        };
        if matches!(outcome, Ok(ReadOutcome::CaughtUp)) {
            self.version = now;
        }
        self.file = Some(file);
        outcome
    }

    fn read_file(
        &mut self,
        file: &File,
        outlet: &Outlet,
        is_complete: bool,
    ) -> Result<ReadOutcome, Gone> {
        let (first, is_plain) = (self.checkpoint.progress.offset, content::is_plain(file));
        let mut start = read_head(file);
        // Only its first text shows whether a file is a new log or the copy of one.
        if first == 0
            && std::mem::replace(&mut self.was_empty, start.is_empty())
            && !start.is_empty()
        {
            return Ok(ReadOutcome::Replaced);
        }
        start.truncate(first.min(HEAD_LEN as u64) as usize);
        // A compressed file that is still being written ends in an error, and is read again when it has grown.
        let Ok((tail, mut text)) = read_tail(file, first) else {
            return Ok(ReadOutcome::CaughtUp);
        };
        if first > 0 && (hash_of(&start), hash_of(&tail)) != self.checkpoint.ends {
            return Ok(ReadOutcome::Replaced);
        }
        if text.fill_buf().is_ok_and(|new| !new.is_empty()) && std::mem::take(&mut self.has_skipped)
        {
            let _ = self.prime_parser(file);
        }
        (self.reader.head, self.reader.tail) = (start, tail);
        self.reader.name.clone_from(&self.checkpoint.path);
        self.reader.set_time(Time::now());

        let (mut claims, mut sent) = (Vec::<Claim>::new(), first);
        loop {
            let before = (self.reader.progress.clone(), self.ends());
            let has_line = self
                .reader
                .read_line(&mut text, is_complete)
                .unwrap_or_else(|error| {
                    if is_complete {
                        self.reader.report_unreadable(error.to_string());
                    }
                    false
                });
            let new = self.take_wanted_claims();
            // A batch goes to one trail, so that its checkpoint can be stored with it.
            if claims
                .last()
                .zip(new.first())
                .is_some_and(|(last, next)| last.address != next.address)
            {
                (self.checkpoint.progress, self.checkpoint.ends) = before;
                self.send(std::mem::take(&mut claims), outlet)?;
            }
            claims.extend(new);
            let offset = self.reader.progress.offset;
            if has_line && claims.len() < BATCH_CLAIMS && offset - sent < BATCH_BYTES {
                continue;
            }
            if offset > sent || !claims.is_empty() {
                (self.checkpoint.progress, self.checkpoint.ends) =
                    (self.reader.progress.clone(), self.ends());
                (self.changed, self.needs_flush, sent) = (Instant::now(), true, offset);
                self.send(std::mem::take(&mut claims), outlet)?;
            }
            // Finding the place again in a compressed file would mean reading all of it again.
            if !has_line || is_plain {
                return Ok(if has_line {
                    ReadOutcome::HasMore
                } else {
                    ReadOutcome::CaughtUp
                });
            }
        }
    }

    pub fn flush(&mut self, outlet: &Outlet, has_ended: bool) -> Result<(), Gone> {
        self.needs_flush = false;
        self.reader.flush(has_ended);
        let claims = self.take_wanted_claims();
        if claims.is_empty() {
            Ok(())
        } else {
            self.send(claims, outlet)
        }
    }

    fn ends(&self) -> (u64, u64) {
        (hash_of(&self.reader.head), hash_of(&self.reader.tail))
    }

    fn take_wanted_claims(&mut self) -> Vec<Claim> {
        let mut claims = self.reader.take();
        claims.retain(|claim| {
            claim.event.time >= self.checkpoint.floor || claim.event.detail().gap.is_some()
        });
        claims
    }

    fn send(&mut self, claims: Vec<Claim>, outlet: &Outlet) -> Result<(), Gone> {
        self.checkpoint.latest = claims
            .iter()
            .map(|claim| claim.event.time)
            .fold(self.checkpoint.latest, Time::max);
        (self.checkpoint.made, self.checkpoint.memory) = (
            Time::now().max(Time(self.checkpoint.made.0 + 1)),
            self.reader.saved_state(),
        );
        outlet.send(Batch {
            claims,
            checkpoint: Some(self.checkpoint.clone()),
        })
    }
}

/// The first bytes of a file's text.
pub fn read_head(file: &File) -> Vec<u8> {
    let mut start = Vec::new();
    let _ = content::text_from(file, 0)
        .and_then(|text| text.take(HEAD_LEN as u64).read_to_end(&mut start));
    start
}

/// The bytes before an offset, and the text from there on.
fn read_tail(file: &File, offset: u64) -> io::Result<(Vec<u8>, TextReader<'_>)> {
    let (len, mut tail) = (offset.min(TAIL_LEN as u64), Vec::new());
    let mut text = content::text_from(file, offset - len)?;
    text.by_ref().take(len).read_to_end(&mut tail)?;
    Ok((tail, text))
}

fn hash_of(bytes: &[u8]) -> u64 {
    fingerprint(&[bytes])
}
