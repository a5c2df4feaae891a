//! Qwen Code's transcripts, of conversations and of their subagents.
//!
//! Between the messages of a conversation are telemetry records. They have the server's id for
//! each reply, also for those of subagents, and the time at which each call of a batch ended.

use serde::{Deserialize, Serialize};

use super::conversation::{
    INCOMPLETE_CALL, LoggedReply, NO_MESSAGE, RecentKeys, call_in, end_claim, items, key_of,
    name_in, set_session, start_claim, task_of, visible_text,
};
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine, mcp_server_of};
use crate::event::{Inference, Source, Status, Time};
use crate::source::Claim;
use crate::source::json::LazyObject;

const SUBAGENT_TOOLS: [&str; 2] = ["agent", "task"];

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QwenParser {
    session: Option<String>,
    /// In a subagent's transcript: a fingerprint of its task.
    task: Option<u64>,
    /// A reply that telemetry has reported, and whose message has yet to come.
    reply: Option<LoggedReply>,
    open_calls: RecentKeys,
    /// The calls that telemetry has ended, and whose results have yet to come.
    ended_calls: RecentKeys,
}

impl LogParser for QwenParser {
    fn recognises(line: &str) -> bool {
        LazyObject::parse(line).is_some_and(|record| {
            let has_own_member = record.object("message").raw("parts").is_some()
                || record.raw("systemPayload").is_some();
            has_own_member && record.raw("uuid").is_some() && record.raw("sessionId").is_some()
        })
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let Some(record) = LazyObject::parse(line) else {
            return NOT_JSON;
        };
        let first = out.claims.len();
        let time = out.advance_time(record.get("timestamp"));
        let kind = record.text("type").unwrap_or_default();
        let parsed = match (&*kind, record.get::<LazyObject>("message")) {
            ("user", Some(message)) => self.read_prompt(&record, &message, time, out),
            ("assistant", Some(message)) => self.read_reply(&record, &message, time, out),
            ("tool_result", Some(message)) => self.read_results(&record, &message, time, out),
            ("assistant", None) => self.read_reply(&record, &LazyObject::default(), time, out),
            ("user" | "tool_result", None) => NO_MESSAGE,
            ("system", _) => {
                self.read_telemetry(&record.object("systemPayload").object("uiEvent"), time, out);
                ParsedLine::Record
            }
            _ => return ParsedLine::Unknown(kind),
        };
        if self.session.is_none() {
            self.session = name_in(&record, "sessionId");
        }
        set_session(&mut out.claims[first..], self.session.as_deref());
        parsed
    }

    fn flush(&mut self, has_ended: bool, out: &mut ParseOutput) {
        let first = out.claims.len();
        if has_ended {
            self.end_reply(out);
        }
        set_session(&mut out.claims[first..], self.session.as_deref());
    }
}

impl QwenParser {
    fn read_prompt(
        &mut self,
        record: &LazyObject,
        message: &LazyObject,
        time: Time,
        out: &mut ParseOutput,
    ) -> ParsedLine {
        self.end_reply(out);
        let text = visible_text(message, "parts");
        if subagent_of(record).is_some() {
            self.task = self.task.or(text.map(|task| key_of(&[&task])));
        } else if is_typed(record) {
            let typed = visible_text(&record.object("systemPayload"), "displayText");
            let prompt = typed.or(text).unwrap_or_default();
            out.claims.push(Claim::turn(time, Source::Qwen, prompt));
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
        let subagent = subagent_of(record);
        // A subagent's replies are counted from its parent's telemetry.
        if self.reply.is_none() && subagent.is_none() {
            self.reply = message_usage(record).map(|inference| LoggedReply { time, inference });
        }
        let preamble = visible_text(message, "parts");
        let mut parsed = ParsedLine::Record;
        for part in items(message, "parts", out) {
            let Some(function) = part.get::<LazyObject>("functionCall") else {
                continue;
            };
            let Some(mut call) = call_in(&function, "id", "args") else {
                parsed = INCOMPLETE_CALL;
                continue;
            };
            call.server = mcp_server_of(&call.name);
            call.preamble.clone_from(&preamble);
            if let Some(reply) = &mut self.reply {
                reply.add_call(&mut call);
            }
            self.open_calls.insert(&[&call.call]);
            out.claims.push(Claim {
                starts_subagent: task_of(&call).filter(|_| SUBAGENT_TOOLS.contains(&&*call.name)),
                made_by_subagent: [subagent, self.task],
                ..start_claim(time, Source::Qwen, call)
            });
        }
        self.end_reply(out);
        parsed
    }

    fn read_results(
        &mut self,
        record: &LazyObject,
        message: &LazyObject,
        time: Time,
        out: &mut ParseOutput,
    ) -> ParsedLine {
        let summary = record.object("toolCallResult");
        let mut parsed = ParsedLine::Record;
        for part in items(message, "parts", out) {
            let Some(result) = part.get::<LazyObject>("functionResponse") else {
                continue;
            };
            let Some(id) = result.text("id").or(summary.text("callId")) else {
                parsed = INCOMPLETE_CALL;
                continue;
            };
            self.open_calls.remove(&[&id]);
            if self.ended_calls.remove(&[&id]) {
                continue;
            }
            let has_failed = result.object("response").raw("error").is_some();
            let by_response = if has_failed {
                Status::Error
            } else {
                Status::Ok
            };
            let status = status_of(&summary, "errorType").unwrap_or(by_response);
            out.claims
                .push(end_claim(time, Source::Qwen, id.into(), status));
        }
        parsed
    }

    fn read_telemetry(&mut self, event: &LazyObject, time: Time, out: &mut ParseOutput) {
        if event.has_string("event.name", "qwen-code.api_response")
            && let Some(inference) = telemetry_usage(event)
        {
            let reply = LoggedReply { time, inference };
            if event.text("subagent_name").is_some() {
                out.claims.push(reply.into_claim(Source::Qwen));
            } else {
                self.end_reply(out);
                self.reply = Some(reply);
            }
        }
        // A subagent's call is not open here. Its own transcript has its start and its end.
        if event.has_string("event.name", "qwen-code.tool_call")
            && let Some(id) = event.text("call_id")
            && let Some(status) = status_of(event, "error_type")
            && self.open_calls.remove(&[&id])
        {
            self.ended_calls.insert(&[&id]);
            out.claims
                .push(end_claim(time, Source::Qwen, id.into(), status));
        }
    }

    fn end_reply(&mut self, out: &mut ParseOutput) {
        if let Some(reply) = self.reply.take() {
            out.claims.push(reply.into_claim(Source::Qwen));
        }
    }
}

fn subagent_of(record: &LazyObject) -> Option<u64> {
    record.text("agentId").map(|id| key_of(&[&id]))
}

/// Notifications, scheduled prompts and the like are written in the user's name too.
fn is_typed(record: &LazyObject) -> bool {
    match record.text("provenance") {
        Some(provenance) => provenance == "real_user",
        None => record
            .text("subtype")
            .is_none_or(|it| it == "mid_turn_user_message"),
    }
}

fn status_of(result: &LazyObject, error_key: &str) -> Option<Status> {
    let is_refused =
        result.has_string(error_key, "execution_denied") || result.has_string("decision", "reject");
    match &*result.text("status")? {
        "success" => Some(Status::Ok),
        "error" | "cancelled" if is_refused => Some(Status::Denied),
        "error" => Some(Status::Error),
        "cancelled" => Some(Status::Cancelled),
        _ => None,
    }
}

fn telemetry_usage(event: &LazyObject) -> Option<Inference> {
    let keys = ["input_token_count", "total_token_count"];
    Some(Inference {
        id: name_in(event, "response_id")?,
        model: name_in(event, "model"),
        status: Some(Status::Ok),
        input_tokens: event.count("input_token_count"),
        output_tokens: output_tokens(event, keys).or(event.count("output_token_count")),
        cache_read_tokens: event.count("cached_content_token_count"),
        first_token_ms: event.get("ttft_ms"),
        duration_ms: event.get("duration_ms"),
        ..Inference::default()
    })
}

fn message_usage(record: &LazyObject) -> Option<Inference> {
    let usage = record.get::<LazyObject>("usageMetadata")?;
    let keys = ["promptTokenCount", "totalTokenCount"];
    Some(Inference {
        id: name_in(record, "uuid")?,
        model: name_in(record, "model"),
        status: Some(Status::Ok),
        input_tokens: usage.count("promptTokenCount"),
        output_tokens: output_tokens(&usage, keys).or(usage.count("candidatesTokenCount")),
        cache_read_tokens: usage.count("cachedContentTokenCount"),
        ..Inference::default()
    })
}

/// Only some providers count thoughts as output, but all count them in the total.
fn output_tokens(usage: &LazyObject, [input, total]: [&str; 2]) -> Option<u64> {
    usage.count(total)?.checked_sub(usage.count(input)?)
}

#[cfg(test)]
pub mod tests;
