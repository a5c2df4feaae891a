//! Events as lines: aligned for people, or as JSON.

use std::io::{self, Write};

use jiff::tz::TimeZone;
use serde::Serialize;
use terminal_size::{Width, terminal_size_of};

use super::describe::{EventDescription, describe};
use super::style::{CALL, CHANGE, ERROR, QUIET, paint};
use super::text::{cell, clip, clip_middle, inert, is_unsafe_char};
use crate::event::{Certainty, Entry, Event, Kind, Source, Tool, name_of};

const VERB_WIDTH: usize = 8;

/// How a line is laid out: the widths of its columns, and the least that is shown of what happened.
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
    /// The terminal's width just now, if the output is one.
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
            line += &(cell(&inert(&entry.sandbox.name), layout.sandbox) + " ");
        }
        let EventDescription {
            verb,
            style,
            object,
        } = describe(event);
        let is_about_sandbox = matches!(event.kind, Kind::SandboxStart | Kind::SandboxStop);
        let who = match (&event.process, &event.detail().tool) {
            (Some(process), _) if event.cause.is_some() => {
                format!("{} {}", process.pid, process.name().unwrap_or("?"))
            }
            (
                _,
                Some(Tool {
                    server: Some(server),
                    ..
                }),
            ) if event.source == Source::Mcp => server.clone(),
            _ if is_about_sandbox => entry.sandbox.name.clone(),
            _ if matches!(event.source, Source::Kernel | Source::Sandtrail)
                || event.kind == Kind::Gap =>
            {
                String::new()
            }
            _ => format!("{} says", name_of(&event.source)),
        };
        line += &format!(
            "{} {} {}",
            call(event, layout.call),
            cell(&inert(&who), layout.process),
            paint(style, cell(verb, VERB_WIDTH))
        );

        let error = event
            .error
            .as_deref()
            .map(|error| format!(" {}", inert(error)))
            .unwrap_or_default();
        let late = if event.cause.as_ref().is_some_and(|cause| cause.after_return) {
            " (after return)"
        } else {
            ""
        };
        let columns = time.len() + layout.call + layout.process + VERB_WIDTH + 3;
        let taken = columns
            + if self.with_sandbox {
                layout.sandbox + 1
            } else {
                0
            }
            + error.len()
            + late.len();
        let room = width.saturating_sub(taken).max(layout.object_min);
        let object = match (event.kind, &event.file) {
            (Kind::Finding, _) => inert(&object),
            (_, Some(_)) => clip_middle(&inert(&object), room),
            _ => clip(&inert(&object), room),
        };
        format!(
            "{line} {object}{}{}",
            paint(ERROR, error),
            paint(CHANGE, late)
        )
    }
}

/// The call's column: `=` exact, `~` inferred, `?` ambiguous.
fn call(event: &Event, width: usize) -> String {
    // Clients' ids are long, and differ at their ends.
    let named = |id: &str, tool: &str| {
        format!(
            "{} {tool}",
            &id[id.ceil_char_boundary(id.len().saturating_sub(8))..]
        )
    };
    let (style, text) = match (&event.detail().tool, &event.cause) {
        (Some(tool), _) => (
            CALL.bold(),
            format!("  {}", named(&tool.call, &tool.name).trim_start()),
        ),
        (_, Some(cause)) => {
            let call = named(
                cause.call.as_deref().unwrap_or_default(),
                cause.tool.as_deref().unwrap_or_default(),
            );
            match cause.certainty {
                Certainty::Exact => (CALL, format!("= {call}")),
                Certainty::Inferred => (CALL, format!("~ {call}")),
                Certainty::Ambiguous => (CHANGE, format!("? {}", cause.candidates.join(" "))),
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
    paint(style, cell(&inert(&text), width))
}

/// JSON escapes only ASCII's controls, and people read it on terminals too.
fn json(value: &impl Serialize) -> io::Result<String> {
    Ok(without_treachery(serde_json::to_string(value)?))
}

/// The same lines of JSON, with nothing in them that a terminal would act on.
pub fn without_treachery(json: String) -> String {
    let is_unsafe_char = |c: char| c != '\n' && is_unsafe_char(c);
    if !json.contains(is_unsafe_char) {
        return json;
    }
    let escaped = |c: char| {
        c.encode_utf16(&mut [0; 2])
            .iter()
            .map(|unit| format!("\\u{unit:04x}"))
            .collect()
    };
    json.chars()
        .map(|c| {
            if is_unsafe_char(c) {
                escaped(c)
            } else {
                c.to_string()
            }
        })
        .collect()
}
