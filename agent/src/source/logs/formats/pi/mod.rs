//! Pi's transcripts. A reply is written before its calls run, and their results after the last.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::conversation::{
    INCOMPLETE_CALL, LoggedReply, NO_MESSAGE, call_in, end_claim, items, name_in, set_session,
    start_claim, sum_of, visible_text,
};
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine, mcp_server_of};
use crate::event::{Inference, Source, Status, Time, Tool};
use crate::source::Claim;
use crate::source::json::LazyObject;

/// Record types, and roles of messages, that describe neither a call nor a request.
const IGNORED_TYPES: &[&str] = &[
    "bashExecution",
    "branchSummary",
    "branch_summary",
    "compaction",
    "compactionSummary",
    "context_edit",
    "custom",
    "custom_message",
    "hookMessage",
    "label",
    "model_change",
    "session_info",
    "system",
    "thinking_level_change",
];

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PiParser {
    session: Option<String>,
    last_reply_time: Option<Time>,
}

impl LogParser for PiParser {
    fn recognises(line: &str) -> bool {
        LazyObject::parse(line).is_some_and(|record| {
            let has = |keys: &[&str]| keys.iter().all(|key| record.raw(key).is_some());
            let is_header =
                record.has_string("type", "session") && has(&["id", "timestamp", "cwd"]);
            let is_message = record.has_string("type", "message")
                && has(&["id", "parentId"])
                && record.object("message").raw("role").is_some();
            is_header || is_message
        })
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let Some(record) = LazyObject::parse(line) else {
            return NOT_JSON;
        };
        let first = out.claims.len();
        let parsed = self.read_record(&record, out);
        set_session(&mut out.claims[first..], self.session.as_deref());
        parsed
    }
}

impl PiParser {
    fn read_record(&mut self, record: &LazyObject, out: &mut ParseOutput) -> ParsedLine {
        let time = out.advance_time(record.get("timestamp"));
        let message = record.object("message");
        let mut kind = record.text("type").unwrap_or_default();
        if kind == "message" {
            let Some(role) = message.text("role") else {
                return NO_MESSAGE;
            };
            kind = role;
        }
        match &*kind {
            "session" => self.session = name_in(record, "id"),
            "user" => {
                let prompt = visible_text(&message, "content").unwrap_or_default();
                out.claims.push(Claim::turn(time, Source::Pi, prompt));
            }
            "assistant" => return self.read_reply(record, &message, time, out),
            "toolResult" => return self.read_result(&message, time, out),
            // A request of Pi's own, such as one that keeps a cache warm.
            "usage" => {
                let reply = self.reply_in(record, record, time);
                out.claims.push(reply.into_claim(Source::Pi));
            }
            _ if IGNORED_TYPES.contains(&&*kind) => {}
            _ => return ParsedLine::Unknown(kind),
        }
        ParsedLine::Record
    }

    fn read_reply(
        &mut self,
        record: &LazyObject,
        message: &LazyObject,
        time: Time,
        out: &mut ParseOutput,
    ) -> ParsedLine {
        self.last_reply_time = Some(time);
        let mut reply = self.reply_in(record, message, time);
        let preamble = visible_text(message, "content");
        let mut parsed = ParsedLine::Record;
        for block in items(message, "content", out) {
            if !block.has_string("type", "toolCall") {
                continue;
            }
            let Some(mut call) = call_of(&block) else {
                parsed = INCOMPLETE_CALL;
                continue;
            };
            call.preamble.clone_from(&preamble);
            reply.add_call(&mut call);
            let id = call.call.clone();
            out.claims.push(start_claim(time, Source::Pi, call));
            // The calls of a reply that broke off are never run, and get no result.
            if reply.inference.status != Some(Status::Ok) {
                out.claims
                    .push(end_claim(time, Source::Pi, id, Status::Cancelled));
            }
        }
        out.claims.push(reply.into_claim(Source::Pi));
        parsed
    }

    fn read_result(&self, message: &LazyObject, time: Time, out: &mut ParseOutput) -> ParsedLine {
        let Some(id) = message.text("toolCallId") else {
            return INCOMPLETE_CALL;
        };
        let id = model_id(&id);
        let mut parsed = ParsedLine::Record;
        // The calls that a tool made itself are written only now, and without times.
        let earliest = self.last_reply_time.unwrap_or(time);
        for entry in items(&message.object("nestedCalls"), "calls", out) {
            let Some(mut call) = call_of(&entry) else {
                parsed = INCOMPLETE_CALL;
                continue;
            };
            call.parent = Some(id.clone());
            call.truncated = entry.raw("argumentsBytes").is_some();
            let status = match entry.text("status").as_deref() {
                Some("ok") => Status::Ok,
                Some("error") => Status::Error,
                _ => Status::Lost,
            };
            let end = end_claim(time, Source::Pi, call.call.clone(), status);
            out.claims
                .extend([start_claim(earliest, Source::Pi, call), end]);
        }
        let status = match message.get("isError") {
            Some(true) => Status::Error,
            _ => Status::Ok,
        };
        out.claims.push(end_claim(time, Source::Pi, id, status));
        parsed
    }

    fn reply_in(&self, record: &LazyObject, message: &LazyObject, time: Time) -> LoggedReply {
        // A record's id is short, and differs only from the others in its file.
        let own_id = || {
            let entry = name_in(record, "id").unwrap_or_else(|| time.to_string());
            format!("{}-{entry}", self.session.as_deref().unwrap_or("pi"))
        };
        let status = match message.text("stopReason").as_deref() {
            Some("error") => Status::Error,
            Some("aborted") => Status::Cancelled,
            _ => Status::Ok,
        };
        let usage = message.object("usage");
        let inference = Inference {
            id: name_in(message, "responseId").unwrap_or_else(own_id),
            provider: name_in(message, "provider"),
            model: name_in(message, "responseModel").or(name_in(message, "model")),
            status: Some(status),
            input_tokens: sum_of(&usage, &["input", "cacheRead", "cacheWrite"]),
            output_tokens: usage.count("output"),
            cache_read_tokens: usage.count("cacheRead"),
            cache_write_tokens: usage.count("cacheWrite"),
            duration_ms: message.get("durationMs"),
            ..Inference::default()
        };
        LoggedReply { time, inference }
    }
}

fn call_of(block: &LazyObject) -> Option<Tool> {
    let call = call_in(block, "id", "arguments")?;
    Some(Tool {
        call: model_id(&call.call),
        server: mcp_server_of(&call.name),
        ..call
    })
}

/// With OpenAI's Responses API, Pi writes `CALL|ITEM`. A nested call adds `/NUMBER` to its parent's.
fn model_id(id: &str) -> Arc<str> {
    let Some((call, item)) = id.split_once('|') else {
        return id.into();
    };
    match item.split_once('/') {
        Some((_, path)) if path.split('/').all(|it| it.parse::<u32>().is_ok()) => {
            format!("{call}/{path}").into()
        }
        _ => call.into(),
    }
}

#[cfg(test)]
pub mod tests;
