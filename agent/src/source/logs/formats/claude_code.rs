//! Claude Code's transcripts, of conversations and of their subagents.

use serde::{Deserialize, Serialize};

use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine, server_of};
use crate::event::text::head;
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::Claim;
use crate::source::json::Object;

/// Types that tell of no call and no request.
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
/// In the oldest transcripts, the replies of subagents are mixed. This many can be under way.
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
}

#[derive(Serialize, Deserialize)]
struct PendingReply {
    time: Time,
    inference: Inference,
    /// Others may be written between its lines.
    is_mixed: bool,
    has_stopped: bool,
}

impl LogParser for ClaudeCodeParser {
    fn recognises(line: &str) -> bool {
        Object::parse(line).is_some_and(|record| {
            let is_a_turn = record.raw("message").is_some()
                && (record.is("type", "user") || record.is("type", "assistant"));
            let has_an_id = ["sessionId", "leafUuid", "messageId"]
                .iter()
                .any(|key| record.raw(key).is_some());
            is_a_turn || (has_an_id && record.raw("type").is_some())
        })
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let Some(record) = Object::parse(line) else {
            return NOT_JSON;
        };
        let kind = record.text("type").unwrap_or_default();
        if IGNORED_TYPES.contains(&&*kind) {
            return ParsedLine::Record;
        }
        let (first, time) = (out.claims.len(), out.advance_time(record.get("timestamp")));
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

    fn reply(&mut self, record: &Object, time: Time, out: &mut ParseOutput) {
        let message = record.object("message");
        let short = |text: String| head(&text, NAME_MAX).to_owned();
        let (id, model) = (
            message.text("id").map(short),
            message.text("model").map(short),
        );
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

        let mut calls = Vec::new();
        for block in message
            .objects("content")
            .iter()
            .filter(|block| block.is("type", "tool_use"))
        {
            let Some(mut start) = self.start(record, block, "id", time) else {
                continue;
            };
            if let Some(tool) = start
                .event
                .detail
                .as_mut()
                .and_then(|detail| detail.tool.as_mut())
            {
                tool.inference = id.clone();
                calls.push(head(&tool.call, NAME_MAX).into());
            }
            out.claims.push(start);
        }

        let usage: Option<Object> = message.get("usage");
        let (Some(id), Some(usage)) = (
            id,
            usage.filter(|_| model.as_deref() != Some("<synthetic>")),
        ) else {
            return;
        };
        if let Some(earlier) = self
            .replies
            .extract_if(.., |reply| reply.inference.id == id)
            .next()
        {
            calls.splice(..0, earlier.inference.calls);
            calls.truncate(CALLS_MAX);
        }
        let (read, written) = (
            usage.get("cache_read_input_tokens"),
            usage.get("cache_creation_input_tokens"),
        );
        let with_cache = |fresh: u64| {
            [read, written]
                .into_iter()
                .flatten()
                .fold(fresh, u64::saturating_add)
        };
        let inference = Inference {
            id,
            provider: Some("anthropic".into()),
            model,
            status: Some(Status::Ok),
            input_tokens: usage.get("input_tokens").map(with_cache),
            output_tokens: usage.get("output_tokens"),
            cache_read_tokens: read,
            cache_write_tokens: written,
            calls,
            ..Inference::default()
        };
        self.replies.push(PendingReply {
            time,
            inference,
            is_mixed,
            has_stopped: message.text("stop_reason").is_some(),
        });
    }

    fn start(&self, record: &Object, call: &Object, id_key: &str, time: Time) -> Option<Claim> {
        let (id, name, arguments) = (call.text(id_key)?, call.text("name")?, call.value("input"));
        let task = arguments
            .as_ref()
            .and_then(|arguments| arguments["prompt"].as_str());
        let starts = task
            .filter(|_| SUBAGENT_TOOLS.contains(&&*name))
            .map(|task| fingerprint(&[task.as_bytes()]));
        let tool = Tool {
            call: id.into(),
            server: server_of(&name),
            name: name.into(),
            arguments,
            ..Tool::default()
        };
        let made_by = subagent_fingerprint(record).map_or([None; 2], |id| [Some(id), self.task]);
        Some(Claim {
            starts,
            made_by,
            ..Claim::tool(time, Kind::ToolStart, Source::ClaudeCode, tool)
        })
    }

    fn results(&mut self, record: &Object, time: Time, out: &mut ParseOutput) {
        let message = record.object("message");
        let blocks = message.objects("content");
        if self.task.is_none() && subagent_fingerprint(record).is_some() {
            let task = message
                .text("content")
                .or_else(|| blocks.first()?.text("text"));
            self.task = task.map(|task| fingerprint(&[task.as_bytes()]));
        }
        for block in blocks
            .iter()
            .filter(|block| block.is("type", "tool_result"))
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
            // Looking for the name first spares parsing most results.
            let result = record
                .raw("toolUseResult")
                .filter(|result| result.contains("\"agentId\""));
            let starts = result
                .and_then(Object::parse)
                .and_then(|result| subagent_fingerprint(&result));
            out.claims.push(Claim {
                starts,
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

fn subagent_fingerprint(record: &Object) -> Option<u64> {
    record
        .text("agentId")
        .map(|id| fingerprint(&[id.as_bytes()]))
}

#[cfg(test)]
mod tests {
    use super::super::testing::read;

    const FIELDS: &[&str] = &[
        "tool.call",
        "tool.server",
        "tool.arguments",
        "tool.status",
        "inference.id",
        "inference.input_tokens",
        "inference.output_tokens",
        "inference.calls",
    ];

    #[test]
    fn a_reply_counts_once_with_its_last_usage() {
        let log = r#"
            {"type":"assistant","message":{"id":"m1","model":"x","content":[{"type":"tool_use","id":"a","name":"mcp__notes__find","input":{"q":"\ud83d"}}],"usage":{"input_tokens":4,"cache_read_input_tokens":6,"output_tokens":1}}}
            {"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"a","is_error":true}]},"toolUseResult":"Error"}
            {"type":"assistant","message":{"id":"m1","model":"x","content":["odd",{"type":"tool_use","id":"b","name":"Bash"}],"usage":{"input_tokens":4,"cache_read_input_tokens":6,"output_tokens":15}}}
            {"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"b","is_error":true}]},"toolDenialKind":"user-rejected"}
            {"type":"assistant","message":{"id":"m2","model":"<synthetic>","content":"text","usage":{"input_tokens":0}}}
            {"type":"hologram","message":7}"#;
        let expected = [
            "tool.start a notes {\"q\":\"\u{fffd}\"}",
            "tool.end a error",
            "tool.start b",
            "tool.end b denied",
            r#"inference.end m1 10 15 ["a","b"]"#,
            r#"Unknown("hologram")"#,
        ];
        assert_eq!(read("claude-code", log, FIELDS), expected);
    }

    #[test]
    fn the_mixed_replies_of_old_subagents_are_kept_apart() {
        let line = |(id, tokens): (&str, u8)| {
            format!(
                r#"{{"type":"assistant","isSidechain":true,"message":{{"id":"{id}","usage":{{"output_tokens":{tokens}}}}}}}"#
            )
        };
        let log = [("a", 1), ("b", 1), ("a", 5), ("b", 7)]
            .map(line)
            .join("\n");
        assert_eq!(
            read("claude-code", &log, FIELDS),
            ["inference.end a 5", "inference.end b 7"]
        );
    }
}
