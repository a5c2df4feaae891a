//! Prints events, as aligned text or as JSON lines.

use std::io::{self, Write};

use jiff::tz::TimeZone;
use serde::Serialize;
use terminal_size::{Width, terminal_size_of};

use super::describe::{EventDescription, describe};
use super::style::{CALL, CHANGE, ERROR, QUIET, paint};
use super::text::{cell, clip, clip_middle, escape, is_unsafe_char};
use crate::event::{Certainty, Entry, Event, Kind, Source, name_of};

const VERB_WIDTH: usize = 8;

/// The time format, the widths of the columns, and the least width of the description.
struct LineLayout {
    time: &'static str,
    sandbox: usize,
    call: usize,
    process: usize,
    object_min: usize,
}

const WIDE: LineLayout = LineLayout {
    time: "%H:%M:%S%.3f ",
    sandbox: 14,
    call: 22,
    process: 18,
    object_min: 40,
};
const NARROW: LineLayout = LineLayout {
    time: "%H:%M:%S ",
    sandbox: 8,
    call: 12,
    process: 12,
    object_min: 20,
};
const WIDE_FROM: usize = 120;

pub struct Printer {
    out: Box<dyn Write>,
    pub json: bool,
    /// Whether lines say which sandbox they are from.
    pub with_sandbox: bool,
    /// Returns the current width of the terminal, if the output is one.
    measure: fn() -> Option<usize>,
    zone: TimeZone,
}

fn columns(size: Option<(Width, terminal_size::Height)>) -> Option<usize> {
    size.map(|(Width(width), _)| width.into())
}

impl Printer {
    pub fn to_stdout(json: bool) -> Printer {
        Printer::new(Box::new(anstream::stdout()), json, || {
            columns(terminal_size_of(io::stdout()))
        })
    }

    pub fn to_stderr(json: bool) -> Printer {
        Printer::new(Box::new(anstream::stderr()), json, || {
            columns(terminal_size_of(io::stderr()))
        })
    }

    pub fn json_to(out: Box<dyn Write>) -> Printer {
        Printer::new(out, true, || None)
    }

    fn new(out: Box<dyn Write>, json: bool, measure: fn() -> Option<usize>) -> Printer {
        Printer {
            out,
            json,
            with_sandbox: false,
            measure,
            zone: TimeZone::system(),
        }
    }

    /// How many columns a line may fill.
    pub fn width(&self) -> usize {
        (self.measure)().unwrap_or(usize::MAX / 4)
    }

    pub fn print(&mut self, entries: &[Entry]) -> io::Result<()> {
        let width = self.width();
        let lines = entries.iter().map(|entry| {
            if self.json {
                json(entry)
            } else {
                Ok(self.line(entry, width))
            }
        });
        self.lines(lines.collect::<io::Result<Vec<_>>>()?)
    }

    pub fn object(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.lines([json(value)?])
    }

    pub fn lines(&mut self, lines: impl IntoIterator<Item = String>) -> io::Result<()> {
        let text: String = lines.into_iter().map(|line| line + "\n").collect();
        self.out.write_all(text.as_bytes())?;
        self.out.flush()
    }

    fn line(&self, entry: &Entry, width: usize) -> String {
        let event = &entry.event;
        let time = self.zone.to_datetime(event.time.timestamp());
        let layout = if width < WIDE_FROM { NARROW } else { WIDE };
        let time = time.strftime(layout.time).to_string();
        let mut line = paint(QUIET, &time);
        if self.with_sandbox {
            line += &(cell(&escape(&entry.sandbox.name), layout.sandbox) + " ");
        }
        let EventDescription {
            verb,
            style,
            object,
        } = describe(event);
        line += &format!(
            "{} {} {}",
            call_column(event, layout.call),
            cell(&escape(&actor_column(entry)), layout.process),
            paint(style, cell(verb, VERB_WIDTH))
        );

        let error = event
            .error
            .as_deref()
            .map(|error| format!(" {}", escape(error)))
            .unwrap_or_default();
        let late = if event.cause.as_ref().is_some_and(|cause| cause.after_return) {
            " (after return)"
        } else {
            ""
        };
        let mut taken = time.len() + layout.call + layout.process + VERB_WIDTH + 3;
        taken += error.len() + late.len();
        if self.with_sandbox {
            taken += layout.sandbox + 1;
        }
        let room = width.saturating_sub(taken).max(layout.object_min);
        let object = match (event.kind, &event.file) {
            (Kind::Finding, _) => escape(&object),
            (_, Some(_)) => clip_middle(&escape(&object), room),
            _ => clip(&escape(&object), room),
        };
        format!(
            "{line} {object}{}{}",
            paint(ERROR, error),
            paint(CHANGE, late)
        )
    }
}

/// Who acted: a process, an MCP server, the sandbox, or the log that reported it.
fn actor_column(Entry { event, sandbox, .. }: &Entry) -> String {
    let server = event
        .detail()
        .tool
        .as_ref()
        .and_then(|it| it.server.as_ref());
    if event.cause.is_some()
        && let Some(process) = &event.process
    {
        format!("{} {}", process.pid, process.name().unwrap_or("?"))
    } else if event.source == Source::Mcp
        && let Some(server) = server
    {
        server.clone()
    } else if matches!(event.kind, Kind::SandboxStart | Kind::SandboxStop) {
        sandbox.name.clone()
    } else if matches!(event.source, Source::Kernel | Source::Sandtrail) || event.kind == Kind::Gap
    {
        String::new()
    } else {
        format!("{} says", name_of(&event.source))
    }
}

/// The call's column: `=` exact, `~` inferred, `?` ambiguous.
fn call_column(event: &Event, width: usize) -> String {
    // Clients' ids are long, and differ at their ends.
    let short_call = |id: &str, tool: &str| {
        format!(
            "{} {tool}",
            &id[id.ceil_char_boundary(id.len().saturating_sub(8))..]
        )
    };
    let (style, text) = match (&event.detail().tool, &event.cause) {
        (Some(tool), _) => (
            CALL.bold(),
            format!("  {}", short_call(&tool.call, &tool.name).trim_start()),
        ),
        (_, Some(cause)) => {
            let call = short_call(
                cause.call.as_deref().unwrap_or_default(),
                cause.tool.as_deref().unwrap_or_default(),
            );
            match cause.certainty {
                Certainty::Exact => (CALL, format!("= {call}")),
                Certainty::Inferred => (CALL, format!("~ {call}")),
                Certainty::Ambiguous => (CHANGE, format!("? {}", cause.candidates.join(" "))),
                Certainty::None if cause.outside => (CHANGE, "  from outside".into()),
                Certainty::None => (
                    QUIET,
                    format!(
                        "  {}",
                        cause.reason.as_ref().map(name_of).unwrap_or_default()
                    ),
                ),
            }
        }
        _ => (QUIET, String::new()),
    };
    paint(style, cell(&escape(&text), width))
}

/// JSON escapes only ASCII controls, but people read it on terminals too.
fn json(value: &impl Serialize) -> io::Result<String> {
    Ok(escape_json(serde_json::to_string(value)?))
}

/// Escapes the characters in JSON lines that a terminal would act on.
pub fn escape_json(json: String) -> String {
    let is_unsafe_char = |c: char| c != '\n' && is_unsafe_char(c);
    if !json.contains(is_unsafe_char) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if is_unsafe_char(c) {
            for unit in c.encode_utf16(&mut [0; 2]) {
                escaped += &format!("\\u{unit:04x}");
            }
        } else {
            escaped.push(c);
        }
    }
    escaped
}
