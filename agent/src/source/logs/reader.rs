//! Splits one log into lines and feeds them to its parser, in bounded memory. Each line that cannot
//! be read leaves a gap.

use std::io::{self, BufRead};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::LineCounts;
use super::formats::{FORMATS, LogFormat, LogParser, NOT_JSON, ParseOutput, ParsedLine};

use crate::event::{Event, GapReason, Log, Source, Time, Trust};
use crate::source::json::LazyObject;
use crate::source::{Claim, ClaimAddress};

pub const LINE_MAX: usize = 16 << 20;
/// How many lines of other text may precede the first record.
pub const BANNER_LINES_MAX: u64 = 1000;
/// How many of the first and last bytes read are kept, to recognise the log after a rotation.
pub const HEAD_LEN: usize = 1024;
pub const TAIL_LEN: usize = 256;

/// How far a log has been read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReadPosition {
    pub offset: u64,
    #[serde(rename = "tally")]
    pub counts: LineCounts,
    /// The offset is inside a line that is too long.
    is_skipping: bool,
}

pub struct LogReader {
    pub name: String,
    pub progress: ReadPosition,
    pub format: Option<LogFormat>,
    /// Lines that are not records are expected, as in a container's output.
    pub is_lenient: bool,
    /// Some line was in another encoding.
    pub has_non_utf8_line: bool,
    /// Another format, which recognised a line that came before any record.
    pub likelier_format: Option<LogFormat>,
    /// The format was detected from one of the lines.
    pub has_recognised_line: bool,
    pub head: Vec<u8>,
    pub tail: Vec<u8>,
    parser: Option<Box<dyn LogParser>>,
    out: ParseOutput,
    /// The address of the last record that had one. Records without one inherit it.
    address: ClaimAddress,
}

impl LogReader {
    /// Without a `format`, the first recognised line decides it. `time` is the time of records that
    /// have none.
    pub fn new(
        name: String,
        format: Option<LogFormat>,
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
            address: ClaimAddress::default(),
        }
    }

    pub fn resume(&mut self, progress: ReadPosition, saved_state: Value) {
        self.progress = progress;
        self.parser = self.format.map(|format| (format.parser)(saved_state));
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
    pub fn take_claims(&mut self) -> Vec<Claim> {
        let mut claims = std::mem::take(&mut self.out.claims);
        for claim in &mut claims {
            claim.truncate();
            if claim.address == ClaimAddress::default() {
                claim.address = self.address.clone();
            } else {
                self.address = claim.address.clone();
            }
        }
        claims
    }

    pub fn flush(&mut self, has_ended: bool) {
        if let Some(parser) = &mut self.parser {
            parser.flush(has_ended, &mut self.out);
        }
    }

    /// Reads one line, and returns whether there was one. A last line without a newline is left
    /// unread unless the log `is_complete`.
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
            // A log that was truncated while its writer kept its offset starts with zero bytes.
            if line.is_empty() && buffer[0] == 0 {
                let hole = buffer.iter().take_while(|byte| **byte == 0).count();
                self.advance(&buffer[..hole]);
                text.consume(hole);
                continue;
            }
            let end = memchr::memchr(b'\n', buffer).map(|at| at + 1);
            let len = end.unwrap_or(buffer.len());
            let piece = &buffer[..len];
            if !self.progress.is_skipping && line.len() + len > LINE_MAX + "\r\n".len() {
                self.start_skipping(&std::mem::take(&mut line));
            }
            if self.progress.is_skipping {
                self.advance(piece);
                self.progress.is_skipping = end.is_none();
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

    /// Records a gap for the rest of the log.
    pub fn report_unreadable(&mut self, problem: String) {
        let gap = self.gap(GapReason::LogUnread, None, problem, &[]);
        self.out.claims.push(gap);
    }

    /// Reports a line that is too long, of which `start` has been read.
    fn start_skipping(&mut self, start: &[u8]) {
        self.report_bad_line(
            "it is longer than 16 MiB",
            &start[..start.len().min(HEAD_LEN)],
        );
        self.advance(start);
        self.progress.is_skipping = true;
        self.progress.counts.lines += 1;
    }

    /// Moves the position past these bytes.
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
            Ok(line) if !is_ended && !self.looks_complete(line) => {
                ParsedLine::Broken("it is cut short")
            }
            Ok(line) => self.parse(line),
            Err(_) => ParsedLine::Broken("it is not UTF-8; convert the log to that, as with iconv"),
        };
        self.has_non_utf8_line |= self.progress.counts.records == 0
            && (trimmed.contains(&0) || str::from_utf8(trimmed).is_err());
        let counts = &mut self.progress.counts;
        counts.lines += u64::from(!trimmed.is_empty());
        let is_banner = counts.records == 0 && counts.lines <= BANNER_LINES_MAX;
        match outcome {
            ParsedLine::Record => counts.records += 1,
            ParsedLine::Unknown(kind) => counts.count_unknown(&kind, 1),
            ParsedLine::Ignored => {}
            ParsedLine::Broken(_)
                if (is_banner || self.is_lenient) && is_ended && !trimmed.starts_with(b"{") => {}
            // The line may still be being written. A later import will get it, but a followed log
            // is never read again, so there it is a gap.
            ParsedLine::Broken(_) if !is_ended && !self.out.is_live => counts.cut_short += 1,
            ParsedLine::Broken(problem) => self.report_bad_line(problem, trimmed),
        }
        self.advance(bytes);
    }

    fn looks_complete(&self, line: &str) -> bool {
        self.format_of(line)
            .is_none_or(|format| (format.looks_complete)(line))
    }

    fn format_of(&self, line: &str) -> Option<LogFormat> {
        self.format.or_else(|| {
            FORMATS
                .iter()
                .copied()
                .find(|format| (format.recognises)(line))
        })
    }

    fn parse(&mut self, line: &str) -> ParsedLine {
        if self.progress.counts.records == 0
            && self.progress.counts.lines < BANNER_LINES_MAX
            && self.out.is_live
        {
            let is_another = |other: &&LogFormat| {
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
            None => LazyObject::parse(line).map_or(NOT_JSON, |record| {
                ParsedLine::Unknown(record.text("type").unwrap_or_default())
            }),
        }
    }

    fn report_bad_line(&mut self, problem: &str, line: &[u8]) {
        self.progress.counts.broken += 1;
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

        Claim::new(
            Event::gap(self.out.time, Source::Sandtrail, reason, count).with(|detail| {
                detail.log = Some(Log {
                    id,
                    ..Log::default()
                });
                if let Some(gap) = &mut detail.gap {
                    gap.log = Some(self.name.clone());
                    gap.offset = Some(self.progress.offset);
                    gap.problem = Some(problem);
                }
            }),
        )
    }
}
