//! Transcripts of the Codex CLI, which calls them rollouts.

mod script;
mod status;
mod turn;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::script::command_fingerprints;
use self::status::output_status;
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine, mcp_server_of};
use crate::event::text::head;
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::json::LazyObject;
use crate::source::preamble::Preamble;
use crate::source::response_items::{self, CallItem};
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
/// Items that describe no call.
const IGNORED_TYPES: &[&str] = &["compaction", "ghost_snapshot", "reasoning"];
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
            // A fork's transcript repeats its parent's history, with or without the parent's header.
            "session_meta" => {
                self.is_subagent |= turn::is_subagent(&payload);
                self.origin = name("forked_from_id").or(name("id"));
                self.provider = name("model_provider");
                self.session = self.session.take().or(name("id"));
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
        if let Some(call) = response_items::call_in(item) {
            return self.call(call, item, time, out);
        }
        let kind = item.text("type").unwrap_or_default();
        if response_items::is_result(item) {
            match response_items::call_id_of_result(item) {
                _ if item.has_string("execution", "server") => {}
                Some(call) => {
                    let tool = self.end_call(call.into(), item);
                    out.claims
                        .push(Claim::tool(time, Kind::ToolEnd, Source::Codex, tool));
                }
                None => return ParsedLine::Broken("it has no call_id"),
            }
        } else if kind == "message" {
            self.message(item);
        } else if !IGNORED_TYPES.contains(&&*kind) {
            return ParsedLine::Unknown(kind);
        }
        ParsedLine::Record
    }

    fn call(
        &mut self,
        call: CallItem,
        item: &LazyObject,
        time: Time,
        out: &mut ParseOutput,
    ) -> ParsedLine {
        let id: Arc<str> = match call.id {
            Some(id) => id.into(),
            // Codex does not write down the id of a search.
            None if call.is_hosted => {
                let action = item.raw("action").unwrap_or_default().as_bytes();
                format!(
                    "codex-{:016x}",
                    fingerprint(&[&time.0.to_le_bytes(), action])
                )
                .into()
            }
            None => return ParsedLine::Broken("it has no call_id"),
        };
        let name = if call.name == "local_shell" {
            "shell".into()
        } else {
            call.name
        };
        let tool = Tool {
            arguments: call.arguments,
            hosted: call.is_hosted,
            ..self.start_call(id.clone(), name, item, out)
        };
        out.claims
            .push(Claim::tool(time, Kind::ToolStart, Source::Codex, tool));
        if call.is_hosted {
            let status = if item.has_string("status", "failed") {
                Status::Error
            } else {
                Status::Ok
            };
            out.claims
                .push(Claim::hosted_end(time, Source::Codex, id, status));
        }
        ParsedLine::Record
    }

    fn start_call(
        &mut self,
        call: Arc<str>,
        name: String,
        item: &LazyObject,
        out: &mut ParseOutput,
    ) -> Tool {
        if self.calls.len() < CALLS_MAX {
            self.calls.push(head(&call, NAME_MAX).into());
        } else if self.origin.is_some() {
            // The oldest transcripts record no requests, so there is no link to lose.
            let problem = "a reply made too many calls, so one is not linked to its request";
            out.report_overflow(1, problem, &call);
        }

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
