//! Claude Code's transcripts, of conversations and of their subagents.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine, mcp_server_of};
use crate::event::text::head;
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::Claim;
use crate::source::anthropic::{self, AnthropicUsage};
use crate::source::json::LazyObject;
use crate::source::preamble::Preamble;
use crate::source::typed_text::typed_text;

/// Record types that describe neither a call nor a request.
const IGNORED_TYPES: &[&str] = &[
    "agent-name",
    "ai-title",
    "api-request",
    "api-request-blob",
    "api-request-route",
    "api-request-shape",
    "atis-latch",
    "attachment",
    "cost-state",
    "custom-title",
    "file-history-snapshot",
    "last-prompt",
    "permission-mode",
    "progress",
    "queue-operation",
    "summary",
    "system",
    "tools-used",
];
const SUBAGENT_TOOLS: [&str; 2] = ["Agent", "Task"];
/// In the oldest transcripts, the replies of subagents are interleaved. This many can be pending.
const REPLIES_MAX: usize = 16;
const CALLS_MAX: usize = 256;
const NAME_MAX: usize = 256;

#[derive(Default, Serialize, Deserialize)]
pub struct ClaudeCodeParser {
    /// A reply is written as several lines, and only the last has the whole of its usage.
    replies: Vec<PendingReply>,
    /// In a subagent's transcript: a fingerprint of its task.
    task: Option<u64>,
    session: Option<String>,
    /// The id of the latest reply, and its words. Text must not reach a checkpoint.
    #[serde(skip)]
    preamble: (Option<String>, Preamble),
}

#[derive(Serialize, Deserialize)]
struct PendingReply {
    time: Time,
    inference: Inference,
    /// Other replies may be written between its lines.
    is_mixed: bool,
    has_stopped: bool,
}

impl LogParser for ClaudeCodeParser {
    fn recognises(line: &str) -> bool {
        LazyObject::parse(line).is_some_and(|record| {
            let is_a_turn = record.raw("message").is_some()
                && (record.has_string("type", "user") || record.has_string("type", "assistant"));
            let has_an_id = ["sessionId", "leafUuid", "messageId"]
                .iter()
                .any(|key| record.raw(key).is_some());
            is_a_turn || (has_an_id && record.raw("type").is_some())
        })
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let Some(record) = LazyObject::parse(line) else {
            return NOT_JSON;
        };
        let kind = record.text("type").unwrap_or_default();
        if IGNORED_TYPES.contains(&&*kind) {
            return ParsedLine::Record;
        }
        let first = out.claims.len();
        let time = out.advance_time(record.get("timestamp"));
        match &*kind {
            "assistant" => self.reply(&record, time, out),
            "user" => self.results(&record, time, out),
            // Written before the tool runs, which the reply's own lines are not.
            "call-started" => out
                .claims
                .extend(self.start(&record, &record, "toolUseId", time)),
            _ => return ParsedLine::Unknown(kind),
        }
        if self.session.is_none() {
            self.session = record
                .text("sessionId")
                .map(|id| head(&id, NAME_MAX).to_owned());
        }
        self.set_session(&mut out.claims[first..]);
        ParsedLine::Record
    }

    fn flush(&mut self, has_ended: bool, out: &mut ParseOutput) {
        let first = out.claims.len();
        for reply in &mut self.replies {
            reply.inference.provisional = has_ended && !reply.has_stopped;
        }
        out.claims.extend(
            self.replies
                .extract_if(.., |reply| has_ended || reply.has_stopped)
                .map(PendingReply::into_claim),
        );
        self.set_session(&mut out.claims[first..]);
    }
}

impl ClaudeCodeParser {
    fn set_session(&self, claims: &mut [Claim]) {
        for claim in claims {
            claim.address.session = self.session.as_deref().map(Into::into);
        }
    }

    fn reply(&mut self, record: &LazyObject, time: Time, out: &mut ParseOutput) {
        let message = record.object("message");
        let short = |text: String| head(&text, NAME_MAX).to_owned();
        let id = message.text("id").map(short);
        let model = message.text("model").map(short);
        let is_mixed = record.get("isSidechain") == Some(true) && record.raw("agentId").is_none();
        let is_full = self.replies.len() >= REPLIES_MAX;
        let is_done = |reply: &mut PendingReply| {
            Some(&reply.inference.id) != id.as_ref() && (is_full || !is_mixed)
        };
        out.claims.extend(
            self.replies
                .extract_if(.., is_done)
                .map(PendingReply::into_claim),
        );

        let mut calls = self.start_calls(record, &message, id.as_deref(), time, out);
        let (Some(id), Some(usage)) = (id, message.get::<LazyObject>("usage")) else {
            return;
        };
        // Claude Code wrote this reply itself, without a request.
        if model.as_deref() == Some("<synthetic>") {
            return;
        }
        let mut truncated = false;
        if let Some(earlier) = self
            .replies
            .extract_if(.., |reply| reply.inference.id == id)
            .next()
        {
            calls.splice(..0, earlier.inference.calls);
            truncated = earlier.inference.truncated;
        }
        truncated |= calls.len() > CALLS_MAX;
        calls.truncate(CALLS_MAX);
        let mut inference = Inference {
            id,
            provider: Some("anthropic".into()),
            model,
            status: Some(Status::Ok),
            calls,
            truncated,
            ..Inference::default()
        };
        let mut counts = AnthropicUsage::default();
        counts.update(&usage);
        counts.write_to(&mut inference);
        self.replies.push(PendingReply {
            time,
            inference,
            is_mixed,
            has_stopped: message.text("stop_reason").is_some(),
        });
    }

    /// Emits the calls in one line of a reply, and returns their ids.
    fn start_calls(
        &mut self,
        record: &LazyObject,
        message: &LazyObject,
        reply_id: Option<&str>,
        time: Time,
        out: &mut ParseOutput,
    ) -> Vec<Arc<str>> {
        let mut calls = Vec::new();
        if self.preamble.0.as_deref() != reply_id {
            self.preamble = (reply_id.map(str::to_owned), Preamble::default());
        }
        for block in &content_blocks(record, message, out) {
            if let Some(text) = block.text("text") {
                self.preamble.1.push_block(&text);
            }
            if let Some((id, has_failed)) = anthropic::hosted_result(block) {
                let status = if has_failed {
                    Status::Error
                } else {
                    Status::Ok
                };
                out.claims.push(Claim::hosted_end(
                    time,
                    Source::ClaudeCode,
                    id.into(),
                    status,
                ));
            }
            let Some(hosted) = anthropic::is_hosted_call(block) else {
                continue;
            };
            let Some(mut start) = self.start(record, block, "id", time) else {
                let problem = "a tool call has no id or no name";
                out.report_unreadable_call(problem, record.raw("uuid").unwrap_or_default());
                continue;
            };
            if let Some(tool) = start
                .event
                .detail
                .as_mut()
                .and_then(|detail| detail.tool.as_mut())
            {
                tool.preamble = self.preamble.1.for_call();
                tool.hosted = hosted;
                tool.inference = reply_id.map(str::to_owned);
                calls.push(head(&tool.call, NAME_MAX).into());
            }
            out.claims.push(start);
        }
        calls
    }

    fn start(
        &self,
        record: &LazyObject,
        call: &LazyObject,
        id_key: &str,
        time: Time,
    ) -> Option<Claim> {
        let (id, name, arguments) = (call.text(id_key)?, call.text("name")?, call.value("input"));
        let mut starts = None;
        if SUBAGENT_TOOLS.contains(&&*name)
            && let Some(arguments) = &arguments
            && let Some(task) = arguments["prompt"].as_str()
        {
            starts = Some(fingerprint(&[task.as_bytes()]));
        }
        let tool = Tool {
            call: id.into(),
            server: mcp_server_of(&name),
            name: name.into(),
            arguments,
            ..Tool::default()
        };
        let made_by = subagent_fingerprint(record).map_or([None; 2], |id| [Some(id), self.task]);
        Some(Claim {
            starts_subagent: starts,
            made_by_subagent: made_by,
            ..Claim::tool(time, Kind::ToolStart, Source::ClaudeCode, tool)
        })
    }

    fn results(&mut self, record: &LazyObject, time: Time, out: &mut ParseOutput) {
        let message = record.object("message");
        let blocks = content_blocks(record, &message, out);
        if let Some(prompt) = typed_prompt(record, &message, &blocks) {
            out.claims
                .push(Claim::turn(time, Source::ClaudeCode, prompt));
        }
        if self.task.is_none() && subagent_fingerprint(record).is_some() {
            let task = message
                .text("content")
                .or_else(|| blocks.first()?.text("text"));
            self.task = task.map(|task| fingerprint(&[task.as_bytes()]));
        }
        for block in blocks
            .iter()
            .filter(|block| block.has_string("type", "tool_result"))
        {
            let Some(id) = block.text("tool_use_id") else {
                continue;
            };
            let is_refused = record.raw("toolDenialKind").is_some();
            let status = match block.get("is_error") {
                Some(true) if is_refused => Status::Denied,
                Some(true) => Status::Error,
                _ => Status::Ok,
            };
            let tool = Tool {
                call: id.into(),
                status: Some(status),
                ..Tool::default()
            };
            // Searching for the key first avoids parsing most results.
            let result = record
                .raw("toolUseResult")
                .filter(|result| result.contains("\"agentId\""));
            let starts = result
                .and_then(LazyObject::parse)
                .and_then(|result| subagent_fingerprint(&result));
            out.claims.push(Claim {
                starts_subagent: starts,
                ..Claim::tool(time, Kind::ToolEnd, Source::ClaudeCode, tool)
            });
        }
    }
}

impl PendingReply {
    fn into_claim(self) -> Claim {
        Claim::inference(
            self.time,
            Kind::InferenceEnd,
            Source::ClaudeCode,
            self.inference,
        )
    }
}

fn content_blocks<'a>(
    record: &LazyObject,
    message: &LazyObject<'a>,
    out: &mut ParseOutput,
) -> Vec<LazyObject<'a>> {
    let (blocks, skipped) = message.objects_and_skipped("content");
    if skipped > 0 {
        let problem = "a message has too many blocks, so its first ones were not read";
        out.report_overflow(skipped, problem, record.raw("uuid").unwrap_or_default());
    }
    blocks
}

/// What the user typed, unless the record is a result, a subagent's task or the agent's own note.
fn typed_prompt(
    record: &LazyObject,
    message: &LazyObject,
    blocks: &[LazyObject],
) -> Option<String> {
    let is_agents = ["isMeta", "isSidechain", "isCompactSummary"]
        .iter()
        .any(|flag| record.get(flag) == Some(true));
    let has_result = blocks
        .iter()
        .any(|block| block.has_string("type", "tool_result"));
    if is_agents || has_result || record.raw("agentId").is_some() {
        return None;
    }
    let texts = blocks.iter().filter_map(|block| block.text("text"));
    typed_text(&Vec::from_iter(
        message.text("content").into_iter().chain(texts),
    ))
}

fn subagent_fingerprint(record: &LazyObject) -> Option<u64> {
    record
        .text("agentId")
        .map(|id| fingerprint(&[id.as_bytes()]))
}

#[cfg(test)]
mod tests;
