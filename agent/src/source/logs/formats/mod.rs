//! The formats of logs. Each has a file here, and a line in [`FORMATS`].

mod claude_code;
mod codex;
mod conversation;
mod copilot;
mod darkshell;
mod gemini;
mod opencode;
mod openhands;
mod openshell;
mod pi;
mod qwen;
mod sandtrail;
#[cfg(test)]
mod testing;

use std::fmt;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::stores::StoreKind;
use crate::bounded_cache::BoundedCache;
use crate::event::{Event, GapReason, Log, Source, Time, Trust};
use crate::hash::fingerprint;
use crate::source::{Claim, RecordId};

pub const FORMATS: &[LogFormat] = &[
    // Before Claude Code, whose test its records also pass.
    LogFormat::of::<qwen::QwenParser>("qwen"),
    LogFormat::of::<claude_code::ClaudeCodeParser>("claude-code"),
    LogFormat::of::<codex::CodexParser>("codex"),
    LogFormat::of::<gemini::GeminiParser>("gemini"),
    LogFormat::of::<pi::PiParser>("pi"),
    LogFormat::of::<copilot::CopilotParser>("copilot"),
    LogFormat::of::<opencode::OpencodeParser>("opencode").kept_in(StoreKind::Database),
    LogFormat::of::<openhands::OpenhandsParser>("openhands").kept_in(StoreKind::EventFiles),
    LogFormat::of::<openshell::OpenShellParser>("openshell"),
    LogFormat::of::<darkshell::DarkShellParser>("darkshell"),
    LogFormat::of::<sandtrail::SandtrailParser>("sandtrail"),
];

/// Parses the lines of one log. A parser's fields are its whole state between lines. They are
/// stored in checkpoints, so they must hold no secrets, and their serialised names must not change.
pub trait LogParser: SavedState + Send {
    /// Whether a line could only be from a log of this format.
    fn recognises(line: &str) -> bool
    where
        Self: Sized;

    /// Whether a last line without a newline is complete. Incomplete JSON simply fails to parse.
    fn looks_complete(_line: &str) -> bool
    where
        Self: Sized,
    {
        true
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine;

    /// Emits what was held back for later lines, because the log is idle or `has_ended`.
    fn flush(&mut self, _is_over: bool, _out: &mut ParseOutput) {}
}

pub trait SavedState {
    fn saved_state(&self) -> Value;
}

impl<T: Serialize> SavedState for T {
    fn saved_state(&self) -> Value {
        serde_json::to_value(self).unwrap_or_default()
    }
}

/// What a line turned out to be.
#[derive(Debug, PartialEq)]
pub enum ParsedLine {
    /// A record of a known type, whether or not it gave an event.
    Record,
    /// A record of this unknown type.
    Unknown(String),
    /// Other text that this format normally has between its records.
    Ignored,
    Broken(&'static str),
}

pub const NOT_JSON: ParsedLine = ParsedLine::Broken("it is not a JSON object");

#[derive(Clone, Copy)]
pub struct LogFormat {
    pub name: &'static str,
    pub recognises: fn(&str) -> bool,
    pub looks_complete: fn(&str) -> bool,
    /// Makes a parser from the saved state of an earlier one, or from null.
    pub parser: fn(Value) -> Box<dyn LogParser>,
    /// What holds the records, if that is not a growing file.
    pub store: Option<StoreKind>,
}

impl LogFormat {
    const fn of<P: LogParser + Default + DeserializeOwned + 'static>(
        name: &'static str,
    ) -> LogFormat {
        let parser = |saved_state: Value| {
            Box::new(serde_json::from_value::<P>(saved_state).unwrap_or_default()) as _
        };
        LogFormat {
            name,
            recognises: P::recognises,
            looks_complete: P::looks_complete,
            parser,
            store: None,
        }
    }

    const fn kept_in(mut self, store: StoreKind) -> LogFormat {
        self.store = Some(store);
        self
    }

    pub fn named(name: &str) -> Result<LogFormat> {
        let found = FORMATS.iter().find(|format| format.name == name);
        found.copied().with_context(|| {
            format!(
                "there is no format {name:?}; the formats are {}",
                LogFormat::names()
            )
        })
    }

    pub fn all_names() -> Vec<&'static str> {
        FORMATS.iter().map(|format| format.name).collect()
    }

    /// For messages.
    pub fn names() -> String {
        LogFormat::all_names().join(", ")
    }
}

impl fmt::Debug for LogFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

/// Where a parser puts its claims, and what it may need to know of the log.
pub struct ParseOutput {
    pub claims: Vec<Claim>,
    /// The trust of the records, in formats that can be written either inside or outside the
    /// sandbox.
    pub trust: Trust,
    /// The log is being followed, and not imported.
    pub is_live: bool,
    /// The time for a record that has none: that of the last record, or of the file.
    pub time: Time,
    /// The record is in the second of two forms in which its writer logs each event.
    pub is_second_form: bool,
    /// How often each id has occurred recently.
    repeats: BoundedCache<RecordId, u64>,
}

impl ParseOutput {
    pub fn new(trust: Trust, is_live: bool, time: Time) -> ParseOutput {
        ParseOutput {
            claims: Vec::new(),
            trust,
            is_live,
            time,
            is_second_form: false,
            repeats: BoundedCache::new(4096),
        }
    }

    /// A record's time: its own if it has one, or else that of the record before.
    pub fn advance_time(&mut self, logged_time: Option<Time>) -> Time {
        self.time = logged_time.unwrap_or(self.time);
        self.time
    }

    /// Derives an id for a record that has none, from its time and content. Identical records in
    /// one log get different ids.
    pub fn id(&mut self, logged_time: Option<Time>, about: &[&str]) -> String {
        let milliseconds = match logged_time {
            Some(time) => time.0 / 1_000_000,
            None if self.is_live => self.time.0 / 1_000_000,
            // An import must derive the same id every time.
            None => 0,
        };
        let add = |hash: u64, part: &&str| fingerprint(&[&hash.to_le_bytes(), part.as_bytes()]);
        let id = RecordId {
            milliseconds,
            content_hash: about.iter().fold(0, add),
            is_second_form: self.is_second_form,
        };
        let earlier = self.repeats.get(&id).copied().unwrap_or(0);
        self.repeats.insert(id, earlier + 1);
        RecordId {
            content_hash: id.content_hash.wrapping_add(earlier),
            ..id
        }
        .to_string()
    }

    /// Records a gap for what a parser's limit left out of the record that `about` identifies.
    pub fn report_overflow(&mut self, count: usize, problem: &str, about: &str) {
        self.report_gap(GapReason::TableFull, count, problem, about);
    }

    pub fn report_unreadable_call(&mut self, problem: &str, about: &str) {
        self.report_gap(GapReason::BadLine, 1, problem, about);
    }

    fn report_gap(&mut self, reason: GapReason, count: usize, problem: &str, about: &str) {
        // With an id, importing the log again does not repeat the gap.
        let log = Log {
            id: self.id(None, &[problem, about]),
            ..Log::default()
        };
        let gap = Event::gap(self.time, Source::Sandtrail, reason, Some(count as u64));
        let gap = gap
            .with_problem(problem.to_owned())
            .with(|detail| detail.log = Some(log));
        self.claims.push(Claim::new(gap));
    }

    /// Records a gap for something that a store could not give.
    pub fn report_unread(&mut self, problem: String) -> ParsedLine {
        let log = Log {
            id: self.id(None, &[&problem]),
            ..Log::default()
        };
        let gap = Event::gap(self.time, Source::Sandtrail, GapReason::BadLine, Some(1));
        let gap = gap
            .with_problem(problem)
            .with(|detail| detail.log = Some(log));
        self.claims.push(Claim::new(gap));
        ParsedLine::Ignored
    }

    pub fn record(&mut self, logged_time: Option<Time>, class: String, about: &[&str]) -> Log {
        Log {
            id: self.id(logged_time, &[&[class.as_str()], about].concat()),
            class: Some(class),
            ..Log::default()
        }
    }
}

/// `mcp__notes__find` is a tool of the server `notes`.
pub fn mcp_server_of(tool: &str) -> Option<String> {
    let rest = tool.strip_prefix("mcp__")?;
    Some(
        rest.split_once("__")
            .map_or(rest, |(server, _)| server)
            .to_owned(),
    )
}
