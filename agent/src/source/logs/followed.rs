//! One followed log. It is identified by its content, because rotation moves that between files.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Instant;

use super::LogFormat;
use super::content::{self, TextReader};
use super::feed::{Checkpoint, ClaimBatch, FeedClosed, FeedSender};
use super::file::{FileVersion, read_head, version};
use super::reader::{HEAD_LEN, LogReader, TAIL_LEN};
use crate::event::{ProcessId, Time, Trust};
use crate::hash::fingerprint;
use crate::source::Claim;

/// After this many bytes or claims a batch is sent, and other logs get their turn.
const BATCH_BYTES: u64 = 1 << 20;
const BATCH_CLAIMS: usize = 512;
/// How far back the start of a half-written line is looked for.
const LAST_LINE_MAX: u64 = 64 * 1024;

/// How a file compares with what has been read of a log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ContentMatch {
    Other,
    /// It starts the same, but ends before the position that has been reached.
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
    pub format: LogFormat,
    pub file: Option<File>,
    /// The file's version when it was last read to its end.
    pub version: Option<FileVersion>,
    pub changed: Instant,
    /// The parser may be holding something back.
    pub needs_flush: bool,
    /// For a discovered log, the process that last opened it.
    pub writer: Option<ProcessId>,
    reader: LogReader,
    was_empty: bool,
    has_skipped: bool,
    has_warned: bool,
}

impl FollowedLog {
    pub fn new(checkpoint: Checkpoint, format: LogFormat, trust: Trust) -> FollowedLog {
        let mut reader = LogReader::new(
            checkpoint.path.clone(),
            Some(format),
            trust,
            true,
            Time::now(),
        );
        reader.resume(checkpoint.progress.clone(), checkpoint.parser_state.clone());
        FollowedLog {
            checkpoint,
            format,
            file: None,
            version: None,
            changed: Instant::now(),
            needs_flush: true,
            writer: None,
            reader,
            was_empty: false,
            has_skipped: false,
            has_warned: false,
        }
    }

    pub fn path(&self) -> PathBuf {
        self.checkpoint.path.clone().into()
    }

    pub fn describe_unknown(&self) -> Option<String> {
        self.reader.progress.counts.describe_unknown()
    }

    /// Compares a file, whose text begins with `start`, with what has been read of this log.
    pub fn compare(&self, start: &[u8], file: &File) -> ContentMatch {
        let offset = self.checkpoint.progress.offset;
        if offset == 0
            || start
                .get(..offset.min(HEAD_LEN as u64) as usize)
                .map(hash_of)
                != Some(self.checkpoint.head_and_tail_hashes.0)
        {
            return ContentMatch::Other;
        }
        match read_tail(file, offset) {
            Ok((tail, _)) if hash_of(&tail) == self.checkpoint.head_and_tail_hashes.1 => {
                ContentMatch::Same
            }
            Ok((tail, _)) if tail.len() as u64 == offset.min(TAIL_LEN as u64) => {
                ContentMatch::Other
            }
            _ => ContentMatch::EarlierCopy,
        }
    }

    /// Skips the whole lines among the first `size` bytes of a plain file.
    pub fn skip_to(&mut self, size: u64) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let from = size.saturating_sub(LAST_LINE_MAX);
        let mut last = vec![0; (size - from) as usize];
        file.read_exact_at(&mut last, from)?;
        let offset = from + memchr::memrchr(b'\n', &last).map_or(0, |at| at as u64 + 1);
        let mut head = read_head(file);
        head.truncate(offset.min(HEAD_LEN as u64) as usize);
        let (tail, _) = read_tail(file, offset)?;
        self.checkpoint.progress.offset = offset;
        self.checkpoint.head_and_tail_hashes = (hash_of(&head), hash_of(&tail));
        self.reader.progress.offset = offset;
        self.has_skipped = offset > 0;
        Ok(())
    }

    /// Feeds the parser the end of the skipped part and discards the claims, so that it learns
    /// state such as the model in use.
    fn prime_parser(&mut self, file: &File) -> io::Result<()> {
        let offset = self.checkpoint.progress.offset;
        let from = offset.saturating_sub(BATCH_BYTES);
        let mut text = content::text_from(file, from)?.take(offset - from);
        while self.reader.read_line(&mut text, false)? {}
        self.reader.flush(true);
        self.reader.take_claims();
        let mut progress = self.checkpoint.progress.clone();
        progress.counts.records = self.reader.progress.counts.records;
        self.reader.progress = progress;
        Ok(())
    }

    /// Warns, once, if the log has had no record of its own format but one of another.
    pub fn take_warning(&mut self) -> Option<String> {
        if self.has_warned || self.reader.progress.counts.records > 0 {
            return None;
        }
        let other = self.reader.likelier_format?;
        self.has_warned = true;
        Some(format!(
            "{} is read as {}, but looks like a log of {}",
            self.checkpoint.path, self.format.name, other.name
        ))
    }

    /// Sends what is new. With `is_complete`, nothing more will be written.
    pub fn read(
        &mut self,
        feed_sender: &FeedSender,
        is_complete: bool,
    ) -> Result<ReadOutcome, FeedClosed> {
        let Some(file) = self.file.take() else {
            return Ok(ReadOutcome::CaughtUp);
        };
        let now = file.metadata().ok().map(|status| version(&status));
        let outcome = if now == self.version && !is_complete {
            Ok(ReadOutcome::CaughtUp)
        } else {
            self.read_file(&file, feed_sender, is_complete)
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
        feed_sender: &FeedSender,
        is_complete: bool,
    ) -> Result<ReadOutcome, FeedClosed> {
        let first = self.checkpoint.progress.offset;
        let is_plain = content::is_plain(file);
        let mut start = read_head(file);
        // Only its first text shows whether a file is a new log or the copy of one.
        if first == 0 {
            let has_first_text = self.was_empty && !start.is_empty();
            self.was_empty = start.is_empty();
            if has_first_text {
                return Ok(ReadOutcome::Replaced);
            }
        }
        start.truncate(first.min(HEAD_LEN as u64) as usize);
        // A compressed file that is still being written ends in an error, and is read again when it
        // has grown.
        let Ok((tail, mut text)) = read_tail(file, first) else {
            return Ok(ReadOutcome::CaughtUp);
        };
        if first > 0 && (hash_of(&start), hash_of(&tail)) != self.checkpoint.head_and_tail_hashes {
            return Ok(ReadOutcome::Replaced);
        }
        if text.fill_buf().is_ok_and(|new| !new.is_empty()) && std::mem::take(&mut self.has_skipped)
        {
            let _ = self.prime_parser(file);
        }
        self.reader.head = start;
        self.reader.tail = tail;
        self.reader.name.clone_from(&self.checkpoint.path);
        self.reader.set_time(Time::now());
        self.read_lines(&mut text, feed_sender, is_complete, is_plain)
    }

    /// Sends one batch from a plain file. A compressed file is read to its end, because finding
    /// the position in it again would mean decompressing it again.
    fn read_lines(
        &mut self,
        text: &mut TextReader,
        feed_sender: &FeedSender,
        is_complete: bool,
        is_plain: bool,
    ) -> Result<ReadOutcome, FeedClosed> {
        let mut claims = Vec::<Claim>::new();
        let mut sent_offset = self.checkpoint.progress.offset;
        loop {
            let progress_before = self.reader.progress.clone();
            let ends_before = self.ends();
            let has_line = match self.reader.read_line(text, is_complete) {
                Ok(has_line) => has_line,
                Err(error) => {
                    if is_complete {
                        self.reader.report_unreadable(error.to_string());
                    }
                    false
                }
            };
            let new = self.take_wanted_claims();
            // A batch goes to one trail, so that its checkpoint can be stored with it.
            if let (Some(last), Some(next)) = (claims.last(), new.first())
                && last.address != next.address
            {
                self.checkpoint.progress = progress_before;
                self.checkpoint.head_and_tail_hashes = ends_before;
                self.send(std::mem::take(&mut claims), feed_sender)?;
            }
            claims.extend(new);
            let offset = self.reader.progress.offset;
            if has_line && claims.len() < BATCH_CLAIMS && offset - sent_offset < BATCH_BYTES {
                continue;
            }
            if offset > sent_offset || !claims.is_empty() {
                self.checkpoint.progress = self.reader.progress.clone();
                self.checkpoint.head_and_tail_hashes = self.ends();
                self.changed = Instant::now();
                self.needs_flush = true;
                sent_offset = offset;
                self.send(std::mem::take(&mut claims), feed_sender)?;
            }
            if !has_line {
                return Ok(ReadOutcome::CaughtUp);
            }
            if is_plain {
                return Ok(ReadOutcome::HasMore);
            }
        }
    }

    /// Reads until the file has nothing new.
    pub fn read_all(
        &mut self,
        feed_sender: &FeedSender,
        is_complete: bool,
    ) -> Result<(), FeedClosed> {
        while matches!(self.read(feed_sender, is_complete)?, ReadOutcome::HasMore) {}
        Ok(())
    }

    /// Whether `file` holds everything that has been read of this log.
    pub fn is_in(&self, file: &File) -> bool {
        self.compare(&read_head(file), file) == ContentMatch::Same
    }

    pub fn flush(&mut self, feed_sender: &FeedSender, has_ended: bool) -> Result<(), FeedClosed> {
        self.needs_flush = false;
        self.reader.flush(has_ended);
        let claims = self.take_wanted_claims();
        if claims.is_empty() {
            Ok(())
        } else {
            self.send(claims, feed_sender)
        }
    }

    fn ends(&self) -> (u64, u64) {
        (hash_of(&self.reader.head), hash_of(&self.reader.tail))
    }

    fn take_wanted_claims(&mut self) -> Vec<Claim> {
        let mut claims = self.reader.take_claims();
        claims.retain(|claim| {
            claim.event.time >= self.checkpoint.ignore_before || claim.event.detail().gap.is_some()
        });
        claims
    }

    fn send(&mut self, claims: Vec<Claim>, feed_sender: &FeedSender) -> Result<(), FeedClosed> {
        self.checkpoint.latest_record = claims
            .iter()
            .map(|claim| claim.event.time)
            .fold(self.checkpoint.latest_record, Time::max);
        self.checkpoint.saved_at = Time::now().max(Time(self.checkpoint.saved_at.0 + 1));
        self.checkpoint.parser_state = self.reader.saved_state();
        feed_sender.send(ClaimBatch {
            claims,
            checkpoint: Some(self.checkpoint.clone()),
        })
    }
}

/// The bytes before an offset, and the text from there on.
fn read_tail(file: &File, offset: u64) -> io::Result<(Vec<u8>, TextReader<'_>)> {
    let len = offset.min(TAIL_LEN as u64);
    let mut tail = Vec::new();
    let mut text = content::text_from(file, offset - len)?;
    text.by_ref().take(len).read_to_end(&mut tail)?;
    Ok((tail, text))
}

fn hash_of(bytes: &[u8]) -> u64 {
    fingerprint(&[bytes])
}
