//! One log that is being followed. A log is known by its content, since rotation moves that from file to file.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::Instant;

use super::Format;
use super::content::{self, Text};
use super::feed::{Batch, Checkpoint, Gone, Outlet};
use super::reading::{HEAD_LEN, Reading, TAIL_LEN};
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
pub type Stamp = (u64, i64, i64);

pub fn inode(status: &Metadata) -> Inode {
    (status.dev(), status.ino())
}

pub fn stamp(status: &Metadata) -> Stamp {
    (status.len(), status.ctime(), status.ctime_nsec())
}

/// How a file compares with what has been read of a log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Other,
    /// It starts alike, but ends before the place that has been reached.
    EarlierCopy,
    Same,
}

pub enum Outcome {
    CaughtUp,
    HasMore,
    /// The file no longer holds this log.
    Replaced,
}

pub struct Followed {
    pub at: Checkpoint,
    pub format: Format,
    pub file: Option<File>,
    /// The file's, when all of it was last read.
    pub stamp: Option<Stamp>,
    pub changed: Instant,
    /// The parser may be holding something back.
    pub is_unflushed: bool,
    reading: Reading,
    was_empty: bool,
    has_skipped: bool,
    has_doubted: bool,
}

impl Followed {
    pub fn new(at: Checkpoint, format: Format, trust: Trust) -> Followed {
        let mut reading = Reading::new(at.path.clone(), Some(format), trust, true, Time::now());
        reading.resume(at.progress.clone(), at.memory.clone());
        Followed {
            at,
            format,
            file: None,
            stamp: None,
            changed: Instant::now(),
            is_unflushed: true,
            reading,
            was_empty: false,
            has_skipped: false,
            has_doubted: false,
        }
    }

    pub fn path(&self) -> PathBuf {
        self.at.path.clone().into()
    }

    pub fn unknown_in_words(&self) -> Option<String> {
        self.reading.progress.tally.unknown_in_words()
    }

    /// `start` is the first bytes of the file's text.
    pub fn likeness(&self, start: &[u8], file: &File) -> Likeness {
        let offset = self.at.progress.offset;
        if offset == 0
            || start.get(..offset.min(HEAD_LEN as u64) as usize).map(print) != Some(self.at.ends.0)
        {
            return Likeness::Other;
        }
        match tail_before(file, offset) {
            Ok((tail, _)) if print(&tail) == self.at.ends.1 => Likeness::Same,
            Ok((tail, _)) if tail.len() as u64 == offset.min(TAIL_LEN as u64) => Likeness::Other,
            _ => Likeness::EarlierCopy,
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
            start_of(file),
        );
        start.truncate(offset.min(HEAD_LEN as u64) as usize);
        (self.at.progress.offset, self.at.ends) = (
            offset,
            (print(&start), print(&tail_before(file, offset)?.0)),
        );
        (self.reading.progress.offset, self.has_skipped) = (offset, offset > 0);
        Ok(())
    }

    /// Lets the parser learn from the last of what was passed over, such as which model is in use.
    fn catch_up(&mut self, file: &File) -> io::Result<()> {
        let (offset, from) = (
            self.at.progress.offset,
            self.at.progress.offset.saturating_sub(BATCH_BYTES),
        );
        let mut text = content::text_from(file, from)?.take(offset - from);
        while self.reading.read_line(&mut text, false)? {}
        self.reading.flush(true);
        self.reading.take();
        let mut progress = self.at.progress.clone();
        progress.tally.records = self.reading.progress.tally.records;
        self.reading.progress = progress;
        Ok(())
    }

    /// Once, if it has had no record of its format, but one of another.
    pub fn take_doubt(&mut self) -> Option<String> {
        let other = self
            .reading
            .likelier
            .filter(|_| self.reading.progress.tally.records == 0 && !self.has_doubted)?;
        self.has_doubted = true;
        Some(format!(
            "{} is read as {}, but looks like a log of {}",
            self.at.path, self.format.name, other.name
        ))
    }

    /// Sends what is new. With `is_complete`, nothing more will be written.
    pub fn read(&mut self, outlet: &Outlet, is_complete: bool) -> Result<Outcome, Gone> {
        let Some(file) = self.file.take() else {
            return Ok(Outcome::CaughtUp);
        };
        let now = file.metadata().ok().map(|status| stamp(&status));
        let outcome = if now == self.stamp && !is_complete {
            Ok(Outcome::CaughtUp)
        } else {
            self.read_file(&file, outlet, is_complete)
        };
        if matches!(outcome, Ok(Outcome::CaughtUp)) {
            self.stamp = now;
        }
        self.file = Some(file);
        outcome
    }

    fn read_file(
        &mut self,
        file: &File,
        outlet: &Outlet,
        is_complete: bool,
    ) -> Result<Outcome, Gone> {
        let (first, is_plain) = (self.at.progress.offset, content::is_plain(file));
        let mut start = start_of(file);
        // Only its first text shows whether a file is a new log or the copy of one.
        if first == 0
            && std::mem::replace(&mut self.was_empty, start.is_empty())
            && !start.is_empty()
        {
            return Ok(Outcome::Replaced);
        }
        start.truncate(first.min(HEAD_LEN as u64) as usize);
        // A compressed file that is still being written ends in an error, and is read again when it has grown.
        let Ok((tail, mut text)) = tail_before(file, first) else {
            return Ok(Outcome::CaughtUp);
        };
        if first > 0 && (print(&start), print(&tail)) != self.at.ends {
            return Ok(Outcome::Replaced);
        }
        if text.fill_buf().is_ok_and(|new| !new.is_empty()) && std::mem::take(&mut self.has_skipped)
        {
            let _ = self.catch_up(file);
        }
        (self.reading.head, self.reading.tail) = (start, tail);
        self.reading.name.clone_from(&self.at.path);
        self.reading.set_time(Time::now());

        let (mut claims, mut sent) = (Vec::<Claim>::new(), first);
        loop {
            let before = (self.reading.progress.clone(), self.ends());
            let has_line = self
                .reading
                .read_line(&mut text, is_complete)
                .unwrap_or_else(|error| {
                    if is_complete {
                        self.reading.give_up(error.to_string());
                    }
                    false
                });
            let new = self.wanted();
            // A batch goes to one trail, so that its checkpoint can be stored with it.
            if claims
                .last()
                .zip(new.first())
                .is_some_and(|(last, next)| last.address != next.address)
            {
                (self.at.progress, self.at.ends) = before;
                self.send(std::mem::take(&mut claims), outlet)?;
            }
            claims.extend(new);
            let offset = self.reading.progress.offset;
            if has_line && claims.len() < BATCH_CLAIMS && offset - sent < BATCH_BYTES {
                continue;
            }
            if offset > sent || !claims.is_empty() {
                (self.at.progress, self.at.ends) = (self.reading.progress.clone(), self.ends());
                (self.changed, self.is_unflushed, sent) = (Instant::now(), true, offset);
                self.send(std::mem::take(&mut claims), outlet)?;
            }
            // Finding the place again in a compressed file would mean reading all of it again.
            if !has_line || is_plain {
                return Ok(if has_line {
                    Outcome::HasMore
                } else {
                    Outcome::CaughtUp
                });
            }
        }
    }

    pub fn flush(&mut self, outlet: &Outlet, is_over: bool) -> Result<(), Gone> {
        self.is_unflushed = false;
        self.reading.flush(is_over);
        let claims = self.wanted();
        if claims.is_empty() {
            Ok(())
        } else {
            self.send(claims, outlet)
        }
    }

    fn ends(&self) -> (u64, u64) {
        (print(&self.reading.head), print(&self.reading.tail))
    }

    fn wanted(&mut self) -> Vec<Claim> {
        let mut claims = self.reading.take();
        claims.retain(|claim| {
            claim.event.time >= self.at.floor || claim.event.detail().gap.is_some()
        });
        claims
    }

    fn send(&mut self, claims: Vec<Claim>, outlet: &Outlet) -> Result<(), Gone> {
        self.at.latest = claims
            .iter()
            .map(|claim| claim.event.time)
            .fold(self.at.latest, Time::max);
        (self.at.made, self.at.memory) = (
            Time::now().max(Time(self.at.made.0 + 1)),
            self.reading.memory(),
        );
        outlet.send(Batch {
            claims,
            checkpoint: Some(self.at.clone()),
        })
    }
}

/// The first bytes of a file's text.
pub fn start_of(file: &File) -> Vec<u8> {
    let mut start = Vec::new();
    let _ = content::text_from(file, 0)
        .and_then(|text| text.take(HEAD_LEN as u64).read_to_end(&mut start));
    start
}

/// The bytes before an offset, and the text from there on.
fn tail_before(file: &File, offset: u64) -> io::Result<(Vec<u8>, Text<'_>)> {
    let (len, mut tail) = (offset.min(TAIL_LEN as u64), Vec::new());
    let mut text = content::text_from(file, offset - len)?;
    text.by_ref().take(len).read_to_end(&mut tail)?;
    Ok((tail, text))
}

fn print(bytes: &[u8]) -> u64 {
    fingerprint(&[bytes])
}
