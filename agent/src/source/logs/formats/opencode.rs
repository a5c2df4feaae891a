//! The parts of opencode's messages, as `stores::OpencodeDatabase` gives them.

use serde::{Deserialize, Serialize};

use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::text::head;
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::Claim;
use crate::source::json::{LazyObject, to_standard_json};

/// Part types that describe neither a call, a prompt nor a request.
const IGNORED_TYPES: &[&str] = &[
    "agent",
    "compaction",
    "file",
    "patch",
    "reasoning",
    "retry",
    "snapshot",
    "step-start",
    "subtask",
];
/// opencode stores only the words of an error. These say that a person or a rule refused the call.
const REFUSALS: [&str; 2] = [
    "The user rejected permission",
    "The user has specified a rule",
];
const NAME_MAX: usize = 256;

#[derive(Default, Serialize, Deserialize)]
pub struct OpencodeParser {}

impl LogParser for OpencodeParser {
    fn recognises(line: &str) -> bool {
        LazyObject::parse(line)
            .is_some_and(|record| record.raw("opencode").is_some() && record.raw("part").is_some())
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let line = to_standard_json(line.into());
        let Some(record) = LazyObject::parse(&line) else {
            return NOT_JSON;
        };
        if let Some(problem) = record.text("unread") {
            return out.report_unread(problem);
        }
        let part = record.object("part");
        let kind = part.text("type").unwrap_or_default();
        let time = out.advance_time(time_at(&record, "created"));
        let claims = match &*kind {
            "text" => prompt(&record, &part, time),
            "tool" => call(&record, &part, time),
            "step-finish" => Some(Vec::from_iter(reply(&record, &part, time))),
            _ if IGNORED_TYPES.contains(&&*kind) => return ParsedLine::Record,
            _ => return ParsedLine::Unknown(kind),
        };
        let Some(claims) = claims else {
            return ParsedLine::Broken("it lacks a field that such a part of opencode's has");
        };
        let session = record.text("opencode");
        for mut claim in claims {
            claim.address.session = session.as_deref().map(|id| head(id, NAME_MAX).into());
            out.claims.push(claim);
        }
        ParsedLine::Record
    }
}

fn prompt(record: &LazyObject, part: &LazyObject, time: Time) -> Option<Vec<Claim>> {
    // A subagent's prompt is the model's own.
    if record.get("is_subagent") == Some(true) {
        return Some(Vec::new());
    }
    let time = time_at(&record.object("message_time"), "created").unwrap_or(time);
    Some(vec![Claim::turn(
        time,
        Source::Opencode,
        part.text("text")?,
    )])
}

fn call(record: &LazyObject, part: &LazyObject, created: Time) -> Option<Vec<Claim>> {
    let (id, name, state) = (
        part.text("callID")?,
        part.text("tool")?,
        part.object("state"),
    );
    let (times, metadata) = (state.object("time"), state.object("metadata"));
    let error = state.text("error").unwrap_or_default();
    let status = match &*state.text("status")? {
        "running" => None,
        "completed" if metadata.get::<i64>("exit").is_some_and(|code| code != 0) => {
            Some(Status::Error)
        }
        // It stands in for a tool that does not exist, or for bad arguments.
        "completed" if name == "invalid" => Some(Status::Error),
        "completed" => Some(Status::Ok),
        "error" if metadata.get("interrupted") == Some(true) => Some(Status::Cancelled),
        "error" if REFUSALS.iter().any(|words| error.starts_with(words)) => Some(Status::Denied),
        "error" => Some(Status::Error),
        _ => return None,
    };
    let session_fingerprint = |id: String| fingerprint(&[id.as_bytes()]);
    let starts_subagent = metadata
        .text("sessionId")
        .filter(|_| name == "task")
        .map(session_fingerprint);
    let mut claims = Vec::new();
    if record.get("has_started") != Some(true) {
        // opencode notes the start while the tool already runs, so the row's own time is safer.
        let time = time_at(&times, "start").map_or(created, |start| start.min(created));
        let tool = Tool {
            call: id.as_str().into(),
            name: name.into(),
            arguments: state.value("input"),
            inference: record.text("message"),
            preamble: record
                .text("words")
                .filter(|words| !words.trim().is_empty()),
            ..Tool::default()
        };
        let subagent = record
            .text("opencode")
            .filter(|_| record.get("is_subagent") == Some(true));
        claims.push(Claim {
            starts_subagent,
            made_by_subagent: [subagent.map(session_fingerprint), None],
            ..Claim::tool(time, Kind::ToolStart, Source::Opencode, tool)
        });
    }
    if status.is_some() {
        let tool = Tool {
            call: id.into(),
            status,
            ..Tool::default()
        };
        claims.push(Claim {
            starts_subagent,
            ..Claim::tool(
                time_at(&times, "end")?,
                Kind::ToolEnd,
                Source::Opencode,
                tool,
            )
        });
    }
    Some(claims)
}

fn reply(record: &LazyObject, part: &LazyObject, time: Time) -> Option<Claim> {
    // A fork of a session copies its finished replies, under new ids.
    if time_at(&record.object("message_time"), "completed")
        .is_some_and(|completed| completed < time)
    {
        return None;
    }
    let tokens = part.object("tokens");
    let cache = tokens.object("cache");
    let (read, written) = (cache.get("read"), cache.get("write"));
    let sum = |counts: &[Option<u64>]| counts.iter().flatten().copied().reduce(u64::saturating_add);
    let calls: Vec<String> = record.get("calls").unwrap_or_default();
    let inference = Inference {
        id: record.text("message")?,
        provider: record.text("provider"),
        model: record.text("model"),
        status: Some(Status::Ok),
        input_tokens: sum(&[tokens.get("input"), read, written]),
        output_tokens: sum(&[tokens.get("output"), tokens.get("reasoning")]),
        cache_read_tokens: read,
        cache_write_tokens: written,
        calls: calls.into_iter().map(Into::into).collect(),
        ..Inference::default()
    };
    Some(Claim::inference(
        time,
        Kind::InferenceEnd,
        Source::Opencode,
        inference,
    ))
}

fn time_at(object: &LazyObject, key: &str) -> Option<Time> {
    object.get::<i64>(key)?.checked_mul(1_000_000).map(Time)
}
