//! Copilot CLI's transcripts. One file holds a conversation and its subagents.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::conversation::{
    INCOMPLETE_CALL, LoggedReply, NO_MESSAGE, RecentKeys, call_in, end_claim, items, name_in,
    set_session, start_claim, visible_text,
};
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::{Inference, Source, Status, Time, Tool};
use crate::source::Claim;
use crate::source::json::LazyObject;

/// The families of record types whose other members describe neither a call nor a request.
const IGNORED_FAMILIES: &[&str] = &[
    "abort",
    "assistant",
    "external_tool",
    "hook",
    "human_response",
    "mcp",
    "permission",
    "session",
    "skill",
    "subagent",
    "system",
    "tool_search",
];
/// The replies of subagents are interleaved. With more than this pending, the oldest is emitted.
const REPLIES_MAX: usize = 16;
/// The calls of any further subagents that run at once are dated by their replies.
const SUBAGENTS_MAX: usize = 256;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CopilotParser {
    session: Option<String>,
    /// The replies whose usage has come, and whose messages have yet to.
    replies: Vec<LoggedReply>,
    /// The calls that a message has asked for, and that have yet to run.
    requested_calls: RecentKeys,
    /// When each running subagent began its latest request, by the call that started it.
    request_times: BTreeMap<String, Time>,
}

impl LogParser for CopilotParser {
    fn recognises(line: &str) -> bool {
        LazyObject::parse(line).is_some_and(|record| {
            let kind = record.text("type").unwrap_or_default();
            let is_own_type = matches!(
                &*kind,
                "session.start" | "user.message" | "assistant.message" | "tool.execution_start"
            );
            is_own_type && record.raw("data").is_some() && record.raw("parentId").is_some()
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

    fn flush(&mut self, has_ended: bool, out: &mut ParseOutput) {
        let first = out.claims.len();
        if has_ended {
            self.end_replies(out);
        }
        set_session(&mut out.claims[first..], self.session.as_deref());
    }
}

impl CopilotParser {
    fn read_record(&mut self, record: &LazyObject, out: &mut ParseOutput) -> ParsedLine {
        let time = out.advance_time(record.get("timestamp"));
        let kind = record.text("type").unwrap_or_default();
        let family = kind.split('.').next().unwrap_or_default();
        let data = record.object("data");
        match &*kind {
            "user.message" | "assistant.message" if data.keys().next().is_none() => {
                return NO_MESSAGE;
            }
            "session.start" => self.session = name_in(&data, "sessionId"),
            "session.shutdown" => self.end_replies(out),
            "session.usage_record" => self.read_usage(record, &data.object("usage"), time, out),
            "user.message" if is_typed(record, &data) => {
                let prompt = visible_text(&data, "content").unwrap_or_default();
                out.claims.push(Claim::turn(time, Source::Copilot, prompt));
            }
            "assistant.turn_start" | "assistant.turn_end" => {
                if let Some(parent) = name_in(&data, "parentToolCallId") {
                    self.request_times.remove(&parent);
                    if kind.ends_with("start") && self.request_times.len() < SUBAGENTS_MAX {
                        self.request_times.insert(parent, time);
                    }
                }
            }
            "assistant.message" => return self.read_reply(&data, time, out),
            "tool.execution_start" | "tool.user_requested" => {
                let Some(call) = call_of(&data, parent_in(&data)) else {
                    return INCOMPLETE_CALL;
                };
                if self.requested_calls.insert(&[&call.call]) {
                    out.claims.push(start_claim(time, Source::Copilot, call));
                }
            }
            "tool.execution_complete" => {
                let Some(id) = data.text("toolCallId") else {
                    return INCOMPLETE_CALL;
                };
                self.requested_calls.remove(&[&id]);
                let end = end_claim(time, Source::Copilot, id.into(), status_of(&data));
                out.claims.push(end);
            }
            "user.message" => {}
            _ if IGNORED_FAMILIES.contains(&family) => {}
            _ => return ParsedLine::Unknown(kind),
        }
        ParsedLine::Record
    }

    fn read_usage(
        &mut self,
        record: &LazyObject,
        usage: &LazyObject,
        time: Time,
        out: &mut ParseOutput,
    ) {
        let Some(id) = name_in(usage, "apiCallId").or(name_in(record, "id")) else {
            return;
        };
        if self.replies.len() >= REPLIES_MAX {
            let oldest = self.replies.remove(0);
            out.claims.push(oldest.into_claim(Source::Copilot));
        }
        self.replies.push(reply_in(usage, id, time));
    }

    fn read_reply(&mut self, data: &LazyObject, time: Time, out: &mut ParseOutput) -> ParsedLine {
        let mut reply = self.take_reply(data, time);
        // A subagent's records are dated when they reach its parent, which can be after its
        // commands have run.
        let requested_at = name_in(data, "parentToolCallId")
            .and_then(|parent| self.request_times.get(&parent).copied());
        let answered_at = reply.as_ref().map_or(time, |reply| reply.time);
        let time = requested_at.unwrap_or(answered_at).min(answered_at);
        let preamble = visible_text(data, "content");
        let mut parsed = ParsedLine::Record;
        for request in items(data, "toolRequests", out) {
            let Some(mut call) = call_of(&request, parent_in(data)) else {
                parsed = INCOMPLETE_CALL;
                continue;
            };
            call.preamble.clone_from(&preamble);
            if let Some(reply) = &mut reply {
                reply.add_call(&mut call);
            }
            self.requested_calls.insert(&[&call.call]);
            out.claims.push(start_claim(time, Source::Copilot, call));
        }
        out.claims
            .extend(reply.map(|reply| reply.into_claim(Source::Copilot)));
        parsed
    }

    /// The request that a message answers. Copilot CLI writes some messages itself, without one.
    fn take_reply(&mut self, message: &LazyObject, time: Time) -> Option<LoggedReply> {
        let api_id = name_in(message, "apiCallId");
        let is_its = |reply: &LoggedReply| Some(&reply.inference.id) == api_id.as_ref();
        if let Some(position) = self.replies.iter().position(is_its) {
            return Some(self.replies.remove(position));
        }
        // Older releases have no usage records.
        let is_from_model = message
            .raw("model")
            .or(message.raw("outputTokens"))
            .is_some();
        let id = api_id.or(name_in(message, "messageId"))?;
        is_from_model.then(|| reply_in(message, id, time))
    }

    fn end_replies(&mut self, out: &mut ParseOutput) {
        let replies = self.replies.drain(..);
        out.claims
            .extend(replies.map(|reply| reply.into_claim(Source::Copilot)));
    }
}

/// Skills, subagents' tasks and autopilot's prompts are written in the user's name too.
fn is_typed(record: &LazyObject, data: &LazyObject) -> bool {
    record.text("agentId").is_none()
        && data.text("source").is_none_or(|source| source == "user")
        && data.get("isAutopilotContinuation") != Some(true)
}

fn reply_in(usage: &LazyObject, id: String, time: Time) -> LoggedReply {
    let inference = Inference {
        id,
        provider: name_in(usage, "providerType"),
        model: name_in(usage, "model"),
        status: Some(Status::Ok),
        input_tokens: usage.count("inputTokens"),
        output_tokens: usage.count("outputTokens"),
        cache_read_tokens: usage.count("cacheReadTokens"),
        cache_write_tokens: usage.count("cacheWriteTokens"),
        first_token_ms: usage.get("timeToFirstTokenMs"),
        duration_ms: usage.get("duration"),
        ..Inference::default()
    };
    LoggedReply { time, inference }
}

fn parent_in(data: &LazyObject) -> Option<Arc<str>> {
    data.text("parentToolCallId").map(Into::into)
}

fn call_of(request: &LazyObject, parent: Option<Arc<str>>) -> Option<Tool> {
    Some(Tool {
        parent,
        server: request.text("mcpServerName"),
        ..call_in(request, "toolCallId", "arguments")?
    })
}

fn status_of(result: &LazyObject) -> Status {
    let exit_code = result.object("shellExecution").get::<i64>("exitCode");
    if result.get("success") != Some(false) && exit_code.is_none_or(|code| code == 0) {
        return Status::Ok;
    }
    match result.object("error").text("code").as_deref() {
        Some("denied" | "rejected") => Status::Denied,
        _ => Status::Error,
    }
}

#[cfg(test)]
pub mod tests;
