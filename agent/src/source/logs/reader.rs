//! One log's lines on their way to its parser: in bounded memory, and with a gap for each that cannot be read.

use std::collections::BTreeMap;
use std::io::{self, BufRead};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::formats::{FORMATS, Format, LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::text::head;
use crate::event::{Event, GapReason, Log, Source, Time, Trust};
use crate::source::json::Object;
use crate::source::{Address, Claim};

pub const LINE_MAX: usize = 16 << 20;
/// How many lines can stand above the first record.
pub const BANNER_LINES_MAX: u64 = 1000;
/// How many bytes of each end of what has been read are kept, to know the log by.
pub const HEAD_LEN: usize = 1024;
pub const TAIL_LEN: usize = 256;
const TYPES_MAX: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LineCounts {
    pub lines: u64,
    pub records: u64,
    /// Records of unknown types, by type.
    pub unknown: BTreeMap<String, u64>,
    pub broken: u64,
    /// Logs that end in the middle of a record.
    pub cut_short: u64,
}

impl LineCounts {
    pub fn add(&mut self, other: &LineCounts) {
        self.lines += other.lines;
        self.records += other.records;
        self.broken += other.broken;
        self.cut_short += other.cut_short;
        for (kind, count) in &other.unknown {
            self.count_unknown(kind, *count);
        }
    }

    fn count_unknown(&mut self, kind: &str, count: u64) {
        let kind = if kind.is_empty() {
            "no type"
        } else {
            head(kind, 40)
        };
        let is_listed = self.unknown.len() < TYPES_MAX || self.unknown.contains_key(kind);
        *self
            .unknown
            .entry(if is_listed { kind } else { "others" }.to_owned())
            .or_default() += count;
    }

    /// As in "3 of unknown types (a, b)".
    pub fn unknown_in_words(&self) -> Option<String> {
        let kinds: Vec<&str> = self.unknown.keys().map(String::as_str).collect();
        let count: u64 = self.unknown.values().sum();
        (count > 0).then(|| {
            format!(
                "records of unknown types were passed over: {count} ({})",
                kinds.join(", ")
            )
        })
    }
}

/// How far a log has been read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReadPosition {
    pub offset: u64,
    pub tally: LineCounts,
    /// The offset is inside a line that is too long.
    is_skipping: bool,
}

pub struct LogReader {
    pub name: String,
    pub progress: ReadPosition,
    pub format: Option<Format>,
    /// Lines that are no records are nothing unusual, as in a container's output.
    pub is_lenient: bool,
    /// Some line was in another encoding.
    pub has_non_utf8_line: bool,
    /// Another format, which recognised a line that came before any record.
    pub likelier_format: Option<Format>,
    /// Some line gave its format away.
    pub has_recognised_line: bool,
    pub head: Vec<u8>,
    pub tail: Vec<u8>,
    parser: Option<Box<dyn LogParser>>,
    out: ParseOutput,
    /// That of the last record that had one.
    address: Address,
}

impl LogReader {
    /// With no format, it is that of the first line that one recognises. `time` is for records that have none.
    pub fn new(
        name: String,
        format: Option<Format>,
        trust: Trust,
        is_live: bool,
        time: Time,
    ) -> LogReader {
        LogReader {
            name,
            progress: ReadPosition::default(),
            format,
            is_lenient: false,
            has_non_utf8_line: false,
            likelier_format: None,
            has_recognised_line: false,
            head: Vec::new(),
            tail: Vec::new(),
            parser: format.map(|format| (format.parser)(Value::Null)),
            out: ParseOutput::new(trust, is_live, time),
            address: Address::default(),
        }
    }

    pub fn resume(&mut self, progress: ReadPosition, saved_state: Value) {
        (self.progress, self.parser) = (
            progress,
            self.format.map(|format| (format.parser)(saved_state)),
        );
    }

    pub fn saved_state(&self) -> Value {
        self.parser
            .as_deref()
            .map(|parser| parser.saved_state())
            .unwrap_or_default()
    }

    pub fn set_time(&mut self, time: Time) {
        self.out.time = time;
    }

    /// The claims of the lines read so far.
    pub fn take(&mut self) -> Vec<Claim> {
        let mut claims = std::mem::take(&mut self.out.claims);
        for claim in &mut claims {
            claim.fit();
            match claim.address == Address::default() {
                true => claim.address = self.address.clone(),
                false => self.address = claim.address.clone(),
            }
        }
        claims
    }

    pub fn flush(&mut self, has_ended: bool) {
        if let Some(parser) = &mut self.parser {
            parser.flush(has_ended, &mut self.out);
        }
    }

    /// Reads a line, and says whether there was one. Unless the log `is_complete`, a last line with no end is left.
    pub fn read_line(&mut self, text: &mut dyn BufRead, is_complete: bool) -> io::Result<bool> {
        let mut line = Vec::new();
        loop {
            let buffer = text.fill_buf()?;
            if buffer.is_empty() {
                let is_last = is_complete && !line.is_empty();
                if is_last {
                    self.handle_line(&line, false);
                }
                return Ok(is_last);
            }
            // A file that was emptied under a writer who keeps its place starts with a hole.
            let hole = if line.is_empty() {
                buffer.iter().take_while(|byte| **byte == 0).count()
            } else {
                0
            };
            let end = memchr::memchr(b'\n', buffer)
                .map(|at| at + 1)
                .filter(|_| hole == 0);
            let piece = &buffer[..end.unwrap_or(if hole > 0 { hole } else { buffer.len() })];
            let len = piece.len();
            if !self.progress.is_skipping && line.len() + len > LINE_MAX + "\r\n".len() {
                self.report_bad_line(
                    "it is longer than 16 MiB",
                    &line[..line.len().min(HEAD_LEN)],
                );
                self.advance(&std::mem::take(&mut line));
                (self.progress.is_skipping, self.progress.tally.lines) =
                    (true, self.progress.tally.lines + 1);
            }
            if self.progress.is_skipping || hole > 0 {
                self.advance(piece);
                self.progress.is_skipping &= end.is_none();
            } else if end.is_some() && line.is_empty() {
                self.handle_line(piece, true);
            } else {
                line.extend(piece);
                if end.is_some() {
                    self.handle_line(&line, true);
                }
            }
            text.consume(len);
            if end.is_some() {
                return Ok(true);
            }
        }
    }

    /// The log cannot be read from here on.
    pub fn report_unreadable(&mut self, problem: String) {
        let gap = self.gap(GapReason::LogUnread, None, problem, &[]);
        self.out.claims.push(gap);
    }

    fn advance(&mut self, bytes: &[u8]) {
        self.progress.offset += bytes.len() as u64;
        self.head
            .extend(&bytes[..bytes.len().min(HEAD_LEN.saturating_sub(self.head.len()))]);
        self.tail
            .extend(&bytes[bytes.len().saturating_sub(TAIL_LEN)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_LEN));
    }

    fn handle_line(&mut self, bytes: &[u8], is_ended: bool) {
        let trimmed = bytes
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(bytes)
            .trim_ascii();
        let outcome = match str::from_utf8(trimmed) {
            Ok("") => ParsedLine::Ignored,
            Ok(line)
                if !is_ended
                    && !self
                        .format_of(line)
                        .is_none_or(|format| (format.looks_complete)(line)) =>
            {
                ParsedLine::Broken("it is cut short")
            }
            Ok(line) => self.parse(line),
            Err(_) => ParsedLine::Broken("it is not UTF-8; convert the log to that, as with iconv"),
        };
        self.has_non_utf8_line |= self.progress.tally.records == 0
            && (trimmed.contains(&0) || str::from_utf8(trimmed).is_err());
        let tally = &mut self.progress.tally;
        tally.lines += u64::from(!trimmed.is_empty());
        let is_banner = tally.records == 0 && tally.lines <= BANNER_LINES_MAX;
        match outcome {
            ParsedLine::Record => tally.records += 1,
            ParsedLine::Unknown(kind) => tally.count_unknown(&kind, 1),
            ParsedLine::Ignored => {}
            ParsedLine::Broken(_)
                if (is_banner || self.is_lenient) && is_ended && !trimmed.starts_with(b"{") => {}
            // It may be being written. An import can be made again, but nobody will come back to a followed log.
            ParsedLine::Broken(_) if !is_ended && !self.out.is_live => tally.cut_short += 1,
            ParsedLine::Broken(problem) => self.report_bad_line(problem, trimmed),
        }
        self.advance(bytes);
    }

    fn format_of(&self, line: &str) -> Option<Format> {
        self.format.or_else(|| {
            FORMATS
                .iter()
                .copied()
                .find(|format| (format.recognises)(line))
        })
    }

    fn parse(&mut self, line: &str) -> ParsedLine {
        if self.progress.tally.records == 0
            && self.progress.tally.lines < BANNER_LINES_MAX
            && self.out.is_live
        {
            let is_another = |other: &&Format| {
                self.format.is_some_and(|own| own.name != other.name) && (other.recognises)(line)
            };
            self.likelier_format = self
                .likelier_format
                .or_else(|| FORMATS.iter().find(is_another).copied());
        }
        if self.parser.is_none() {
            self.format = self.format_of(line);
            self.parser = self.format.map(|format| (format.parser)(Value::Null));
            self.has_recognised_line = self.format.is_some();
        }
        match &mut self.parser {
            Some(parser) => parser.parse(line, &mut self.out),
            None => Object::parse(line).map_or(NOT_JSON, |record| {
                ParsedLine::Unknown(record.text("type").unwrap_or_default())
            }),
        }
    }

    fn report_bad_line(&mut self, problem: &str, line: &[u8]) {
        self.progress.tally.broken += 1;
        let gap = self.gap(GapReason::BadLine, Some(1), problem.to_owned(), line);
        self.out.claims.push(gap);
    }

    fn gap(
        &mut self,
        reason: GapReason,
        count: Option<u64>,
        problem: String,
        line: &[u8],
    ) -> Claim {
        let id = self
            .out
            .id(None, &[&problem, &String::from_utf8_lossy(line)]);
        let (log, offset) = (Some(self.name.clone()), Some(self.progress.offset));
        Claim::new(
            Event::gap(self.out.time, Source::Sandtrail, reason, count).with(|detail| {
                detail.log = Some(Log {
                    id,
                    ..Log::default()
                });
                if let Some(gap) = &mut detail.gap {
                    (gap.log, gap.offset, gap.problem) = (log, offset, Some(problem));
                }
            }),
        )
    }
}
