//! Transcripts of the Codex CLI, which calls them rollouts.

mod script;
mod status;
mod turn;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use self::script::command_fingerprints;
use self::status::output_status;
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine, mcp_server_of};
use crate::event::text::head;
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::json::{LazyObject, value_or_text};
use crate::source::preamble::Preamble;
use crate::source::{Claim, tool_result};

const ENVELOPES: &[&str] = &[
    "compacted",
    "event_msg",
    "response_item",
    "session_meta",
    "token_usage_record",
    "turn_context",
    "world_state",
];
/// Items that describe no locally executed call.
const IGNORED_TYPES: &[&str] = &[
    "compaction",
    "ghost_snapshot",
    "reasoning",
    "web_search_call",
];
const CALLS_MAX: usize = 256;
const SCRIPTS_MAX: usize = 32;
const NAME_MAX: usize = 256;

#[derive(Default, Serialize, Deserialize)]
pub struct CodexParser {
    session: Option<String>,
    /// The session in which the totals began.
    origin: Option<String>,
    provider: Option<String>,
    model: Option<String>,
    /// A fingerprint of the running token total. The same total is often written twice, so only a
    /// change counts as a request.
    total: Option<u64>,
    /// The id of the next reply, which newer versions write before the total.
    reply: Option<String>,
    /// The calls made since the last request was counted.
    calls: Vec<Arc<str>>,
    /// In code mode: the open calls that run a script, each with fingerprints of the commands that
    /// it spells out.
    scripts: Vec<(Arc<str>, Vec<u64>)>,
    /// Its messages come from another agent, and not from the user.
    #[serde(default)]
    is_subagent: bool,
    /// Text must not reach a checkpoint.
    #[serde(skip)]
    preamble: Preamble,
}

impl LogParser for CodexParser {
    fn recognises(line: &str) -> bool {
        LazyObject::parse(line).is_some_and(|record| match record.raw("payload") {
            Some(_) => ENVELOPES.iter().any(|kind| record.has_string("type", kind)),
            None => {
                record.raw("record_type").is_some()
                    || (record.has_string("type", "function_call")
                        && record.raw("call_id").is_some())
            }
        })
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let Some(record) = LazyObject::parse(line) else {
            return NOT_JSON;
        };
        let first = out.claims.len();
        let time = out.advance_time(record.get("timestamp"));
        let kind = record.text("type").unwrap_or_default();
        let payload = record.object("payload");
        let name = |key: &str| {
            payload
                .text(key)
                .map(|name| head(&name, NAME_MAX).to_owned())
        };
        let mut outcome = ParsedLine::Record;
        match &*kind {
            // A fork's transcript repeats its parent's header and history after its own header.
            "session_meta" => {
                self.is_subagent |= turn::is_subagent(&payload);
                self.origin = name("id");
                self.provider = name("model_provider");
                self.session = self.session.take().or(self.origin.clone());
            }
            "turn_context" => self.model = name("model"),
            "token_usage_record" => self.reply = name("response_id"),
            "event_msg" if payload.has_string("type", "token_count") => {
                self.usage(&payload.object("info"), time, out)
            }
            "event_msg" if payload.has_string("type", "item_completed") => {
                self.script_command(&payload, time, out);
                self.turn(&payload.object("item"), time, out)
            }
            "event_msg" => self.turn(&payload, time, out),
            "response_item" => outcome = self.item(&payload, time, out),
            known if ENVELOPES.contains(&known) => {}
            // The first versions wrote items bare, after a header with no type.
            "" if record
                .raw("record_type")
                .or(record.raw("instructions"))
                .is_some() => {}
            _ if record.raw("payload").is_none() => outcome = self.item(&record, time, out),
            _ => outcome = ParsedLine::Unknown(kind),
        }
        for claim in &mut out.claims[first..] {
            claim.address.session = self.session.as_deref().map(Into::into);
        }
        outcome
    }
}

impl CodexParser {
    fn item(&mut self, item: &LazyObject, time: Time, out: &mut ParseOutput) -> ParsedLine {
        let kind = item.text("type").unwrap_or_default();
        let arguments = match &*kind {
            "function_call" => item.text("arguments").map(|json| value_or_text(&json)),
            "custom_tool_call" => Some(json!({"input": item.value("input")})),
            "local_shell_call" => item.value("action"),
            "function_call_output" | "custom_tool_call_output" => None,
            "message" => {
                self.message(item);
                return ParsedLine::Record;
            }
            known if IGNORED_TYPES.contains(&known) => return ParsedLine::Record,
            _ => return ParsedLine::Unknown(kind),
        };
        let Some(call) = item.text("call_id").map(Arc::<str>::from) else {
            return ParsedLine::Broken("it has no call_id");
        };
        let claim = if kind.ends_with("_output") {
            Claim::tool(
                time,
                Kind::ToolEnd,
                Source::Codex,
                self.end_call(call, item),
            )
        } else {
            let tool = Tool {
                arguments,
                ..self.start_call(call, item, out)
            };
            Claim::tool(time, Kind::ToolStart, Source::Codex, tool)
        };
        out.claims.push(claim);
        ParsedLine::Record
    }

    fn start_call(&mut self, call: Arc<str>, item: &LazyObject, out: &mut ParseOutput) -> Tool {
        if self.calls.len() < CALLS_MAX {
            self.calls.push(head(&call, NAME_MAX).into());
        } else if self.origin.is_some() {
            // The oldest transcripts record no requests, so there is no link to lose.
            let problem = "a reply made too many calls, so one is not linked to its request";
            out.report_overflow(1, problem, &call);
        }
        let name = item.text("name").unwrap_or("shell".into());
        if name == "exec"
            && let Some(script) = item.text("input")
        {
            if self.scripts.len() < SCRIPTS_MAX {
                self.scripts
                    .push((head(&call, NAME_MAX).into(), command_fingerprints(&script)));
            } else {
                let problem = "too many scripts are running, so one is not linked to its commands";
                out.report_overflow(1, problem, &call);
            }
        }
        let namespace = item.text("namespace").unwrap_or_default();
        let server = mcp_server_of(&namespace).or_else(|| mcp_server_of(&name));
        Tool {
            call,
            name: name.into(),
            server,
            preamble: self.preamble.for_call(),
            ..Tool::default()
        }
    }

    fn end_call(&mut self, call: Arc<str>, item: &LazyObject) -> Tool {
        self.preamble = Preamble::default();
        self.scripts
            .retain(|(script, _)| **script != *head(&call, NAME_MAX));
        Tool {
            call,
            status: Some(output_status(item)),
            terminal: item.raw("output").and_then(tool_result::terminal_id),
            ..Tool::default()
        }
    }

    fn usage(&mut self, info: &LazyObject, time: Time, out: &mut ParseOutput) {
        let counts = |usage: &LazyObject| {
            [
                "input_tokens",
                "output_tokens",
                "cached_input_tokens",
                "cache_write_input_tokens",
            ]
            .map(|key| usage.get::<u64>(key))
        };
        let Some(total) = info.get::<LazyObject>("total_token_usage") else {
            return;
        };
        let total = counts(&total).map(|count| count.unwrap_or(0).to_le_bytes());
        let total = fingerprint(&[total.as_flattened()]);
        if self.total.replace(total) == Some(total) {
            return;
        }
        let session = self.origin.as_deref().unwrap_or_default();
        let [
            input_tokens,
            output_tokens,
            cache_read_tokens,
            cache_write_tokens,
        ] = counts(&info.object("last_token_usage"));
        let derived_id = || {
            format!(
                "codex-{:016x}",
                fingerprint(&[session.as_bytes(), &total.to_le_bytes()])
            )
        };
        let inference = Inference {
            id: self.reply.take().unwrap_or_else(derived_id),
            provider: self.provider.clone(),
            model: self.model.clone(),
            status: Some(Status::Ok),
            input_tokens,
            output_tokens,
            cache_read_tokens,
            cache_write_tokens,
            calls: std::mem::take(&mut self.calls),
            ..Inference::default()
        };
        out.claims.push(Claim::inference(
            time,
            Kind::InferenceEnd,
            Source::Codex,
            inference,
        ));
    }
}

#[cfg(test)]
mod tests;
