//! The rollouts of the Codex CLI.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine, server_of};
use crate::event::text::head;
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::json::{Object, value_or_text};
use crate::source::{Claim, result};

const ENVELOPES: &[&str] = &[
    "compacted",
    "event_msg",
    "response_item",
    "session_meta",
    "token_usage_record",
    "turn_context",
    "world_state",
];
/// Items that tell of no call that runs here.
const IGNORED_TYPES: &[&str] = &[
    "compaction",
    "ghost_snapshot",
    "message",
    "reasoning",
    "web_search_call",
];
const EXIT_LINES: [&str; 2] = ["Exit code: ", "Process exited with code "];
const FAILURES: [&str; 4] = [
    "Script failed",
    "apply_patch verification failed",
    "execution error",
    "unsupported call",
];
const REFUSALS: [&str; 2] = ["rejected by user", "rejected by configuration"];
/// How much of an output is looked at for its status.
const HEADER_MAX: usize = 512;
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
    /// A fingerprint of the running total. It is often written twice, and a request is what changes it.
    total: Option<u64>,
    /// Newer versions name each reply, ahead of the total.
    reply: Option<String>,
    calls: Vec<Arc<str>>,
    /// In code mode: the open calls that run a script, each with fingerprints of the commands that it spells out.
    scripts: Vec<(Arc<str>, Vec<u64>)>,
}

impl LogParser for CodexParser {
    fn recognises(line: &str) -> bool {
        Object::parse(line).is_some_and(|record| match record.raw("payload") {
            Some(_) => ENVELOPES.iter().any(|kind| record.is("type", kind)),
            None => {
                record.raw("record_type").is_some()
                    || (record.is("type", "function_call") && record.raw("call_id").is_some())
            }
        })
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let Some(record) = Object::parse(line) else {
            return NOT_JSON;
        };
        let (first, time) = (out.claims.len(), out.advance_time(record.get("timestamp")));
        let (kind, payload) = (
            record.text("type").unwrap_or_default(),
            record.object("payload"),
        );
        let name = |key: &str| {
            payload
                .text(key)
                .map(|name| head(&name, NAME_MAX).to_owned())
        };
        let mut outcome = ParsedLine::Record;
        match &*kind {
            // A fork repeats its parent's, and its parent's history, after its own.
            "session_meta" => {
                (self.origin, self.provider) = (name("id"), name("model_provider"));
                self.session = self.session.take().or(self.origin.clone());
            }
            "turn_context" => self.model = name("model"),
            "token_usage_record" => self.reply = name("response_id"),
            "event_msg" if payload.is("type", "token_count") => {
                self.usage(&payload.object("info"), time, out)
            }
            "event_msg" if payload.is("type", "item_completed") => {
                _ = self.inner_command(&payload, time, out)
            }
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
    fn item(&mut self, item: &Object, time: Time, out: &mut ParseOutput) -> ParsedLine {
        let kind = item.text("type").unwrap_or_default();
        let arguments = match &*kind {
            "function_call" => item.text("arguments").map(|json| value_or_text(&json)),
            "custom_tool_call" => Some(json!({"input": item.value("input")})),
            "local_shell_call" => item.value("action"),
            "function_call_output" | "custom_tool_call_output" => None,
            known if IGNORED_TYPES.contains(&known) => return ParsedLine::Record,
            _ => return ParsedLine::Unknown(kind),
        };
        let Some(call) = item.text("call_id").map(Arc::<str>::from) else {
            return ParsedLine::Broken("it has no call_id");
        };
        let (kind, tool) = if kind.ends_with("_output") {
            self.scripts
                .retain(|(script, _)| **script != *head(&call, NAME_MAX));
            let terminal = item.raw("output").and_then(result::terminal);
            (
                Kind::ToolEnd,
                Tool {
                    call,
                    status: Some(status(item)),
                    terminal,
                    ..Tool::default()
                },
            )
        } else {
            if self.calls.len() < CALLS_MAX {
                self.calls.push(head(&call, NAME_MAX).into());
            }
            let name = item.text("name").unwrap_or("shell".into());
            if let Some(script) = item
                .text("input")
                .filter(|_| name == "exec" && self.scripts.len() < SCRIPTS_MAX)
            {
                self.scripts
                    .push((head(&call, NAME_MAX).into(), command_fingerprints(&script)));
            }
            let server = item
                .text("namespace")
                .as_deref()
                .and_then(server_of)
                .or_else(|| server_of(&name));
            (
                Kind::ToolStart,
                Tool {
                    call,
                    name: name.into(),
                    server,
                    arguments,
                    ..Tool::default()
                },
            )
        };
        out.claims
            .push(Claim::tool(time, kind, Source::Codex, tool));
        ParsedLine::Record
    }

    /// A command of a script has an id that the model never sees, and is told of only once it is over.
    fn inner_command(&self, completion: &Object, time: Time, out: &mut ParseOutput) -> Option<()> {
        let item = completion
            .get::<Object>("item")
            .filter(|item| item.is("type", "CommandExecution"))?;
        let call = item.text("id").filter(|id| id.starts_with("exec-"))?;
        let tool = Tool {
            call: call.into(),
            name: "exec_command".into(),
            ..Tool::default()
        };
        let command = item
            .get::<Vec<String>>("command")
            .and_then(|mut argv| argv.pop())
            .unwrap_or_default();
        let print = fingerprint(&[command.as_bytes()]);
        let mut scripts: Vec<_> = self.scripts.iter().collect();
        scripts.retain(|(_, commands)| self.scripts.len() == 1 || commands.contains(&print));
        let parent = if let [(only, _)] = &scripts[..] {
            Some(only.clone())
        } else {
            None
        };
        let started = completion
            .get::<i64>("started_at_ms")
            .and_then(|it| it.checked_mul(1_000_000))
            .map(Time);
        let start = Tool {
            parent,
            arguments: Some(json!({"cmd": command})),
            ..tool.clone()
        };
        out.claims.push(Claim::tool(
            started.unwrap_or(time).min(time),
            Kind::ToolStart,
            Source::Codex,
            start,
        ));
        let status = if item.is("status", "declined") {
            Status::Denied
        } else if item.get("exit_code") == Some(0) {
            Status::Ok
        } else {
            Status::Error
        };
        out.claims.push(Claim::tool(
            time,
            Kind::ToolEnd,
            Source::Codex,
            Tool {
                status: Some(status),
                ..tool
            },
        ));
        Some(())
    }

    fn usage(&mut self, info: &Object, time: Time, out: &mut ParseOutput) {
        let counts = |usage: &Object| {
            [
                "input_tokens",
                "output_tokens",
                "cached_input_tokens",
                "cache_write_input_tokens",
            ]
            .map(|key| usage.get::<u64>(key))
        };
        let Some(total) = info.get::<Object>("total_token_usage") else {
            return;
        };
        let print = |counts: [Option<u64>; 4]| {
            counts
                .map(|count| count.unwrap_or(0).to_le_bytes())
                .concat()
        };
        let (total, last) = (
            fingerprint(&[&print(counts(&total))]),
            counts(&info.object("last_token_usage")),
        );
        if self.total.replace(total) == Some(total) {
            return;
        }
        let session = self.origin.as_deref().unwrap_or_default();
        let [
            input_tokens,
            output_tokens,
            cache_read_tokens,
            cache_write_tokens,
        ] = last;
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

/// The string after each `cmd:`. One that is computed is not found.
fn command_fingerprints(script: &str) -> Vec<u64> {
    let literal = |(at, key): (usize, &str)| {
        let rest = head(
            script[at + key.len()..]
                .trim_start_matches('"')
                .strip_prefix(':')?
                .trim_start(),
            64 * 1024,
        );
        let text = match rest.chars().next()? {
            quote @ ('\'' | '`') => rest[1..].split(quote).next()?.to_owned(),
            _ => serde_json::Deserializer::from_str(rest)
                .into_iter::<String>()
                .next()?
                .ok()?,
        };
        Some(fingerprint(&[text.as_bytes()]))
    };
    script
        .match_indices("cmd")
        .take(SCRIPTS_MAX)
        .filter_map(literal)
        .collect()
}

/// An output has no flag for failure: each tool says it in its own way, ahead of what the command printed.
fn status(item: &Object) -> Status {
    let output = item
        .text("output")
        .or_else(|| item.objects("output").first()?.text("text"))
        .unwrap_or_default();
    let header = head(&output, HEADER_MAX)
        .split("Output:")
        .next()
        .unwrap_or_default();
    let logged_time = |line: &str| {
        EXIT_LINES
            .iter()
            .find_map(|lead| line.strip_prefix(lead)?.trim().parse::<i64>().ok())
    };
    let code = header
        .lines()
        .find_map(logged_time)
        .or_else(|| Object::parse(&output)?.object("metadata").get("exit_code"));
    match code {
        Some(0) => Status::Ok,
        Some(_) => Status::Error,
        None if REFUSALS.iter().any(|sign| header.contains(sign)) => Status::Denied,
        None if header.starts_with("aborted") || header.contains("aborted by user") => {
            Status::Cancelled
        }
        None if FAILURES.iter().any(|sign| header.starts_with(sign)) => Status::Error,
        None => Status::Ok,
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::read;

    #[test]
    fn a_request_is_a_change_of_the_total() {
        let count = |total: u8, last: u8| {
            format!(
                r#"{{"type":"event_msg","payload":{{"type":"token_count","info":{{"total_token_usage":{{"input_tokens":{total}}},"last_token_usage":{{"input_tokens":{last}}}}}}}}}"#
            )
        };
        let context = r#"{"type":"turn_context","payload":{"model":"m"}}"#.to_owned();
        let empty =
            r#"{"type":"event_msg","payload":{"type":"token_count","info":null}}"#.to_owned();
        let log = [context, empty, count(5, 5), count(5, 5), count(12, 7)].join("\n");
        let fields = [
            "inference.model",
            "inference.input_tokens",
            "inference.output_tokens",
        ];
        assert_eq!(
            read("codex", &log, &fields),
            ["inference.end m 5", "inference.end m 7"]
        );
    }

    #[test]
    fn a_scripts_command_has_a_parent_only_if_that_is_clear() {
        let script = |id: &str, input: &str| {
            serde_json::json!({"type": "custom_tool_call", "call_id": id, "name": "exec", "input": input}).to_string()
        };
        let command = |id: &str, text: &str| {
            let item = serde_json::json!({"type": "CommandExecution", "id": id, "command": ["sh", "-c", text]});
            serde_json::json!({"type": "event_msg", "payload": {"type": "item_completed", "item": item}}).to_string()
        };
        let log = [
            script("a", "run({cmd: 'ls'})"),
            command("exec-1", "x"),
            script("b", r#"run({"cmd":"a\nb"})"#),
            command("exec-2", "ls"),
            command("exec-3", "a\nb"),
            command("exec-4", "x"),
        ];
        let mut starts = read("codex", &log.join("\n"), &["tool.call", "tool.parent"]);
        starts.retain(|line| line.starts_with("tool.start exec"));
        assert_eq!(
            starts,
            ["exec-1 a", "exec-2 a", "exec-3 b", "exec-4"].map(|it| format!("tool.start {it}"))
        );
    }

    #[test]
    fn the_status_is_read_from_each_kind_of_output() {
        let cases = [
            (r#""Exit code: 2\nOutput:\n""#, "error"),
            (
                r#""Chunk ID: 1\nProcess exited with code 0\nOutput:\nExit code: 1""#,
                "ok",
            ),
            (
                r#""Process running with session ID 3\nOutput:\nExit code: 1""#,
                "ok",
            ),
            (
                r#""{\"output\":\"\",\"metadata\":{\"exit_code\":1}}""#,
                "error",
            ),
            (r#"[{"type":"input_text","text":"Script failed"}]"#, "error"),
            (r#""exec command rejected by user""#, "denied"),
        ];
        for (output, status) in cases {
            let log =
                format!(r#"{{"type":"function_call_output","call_id":"a","output":{output}}}"#);
            assert_eq!(
                read("codex", &log, &["tool.status"]),
                [format!("tool.end {status}")],
                "{output}"
            );
        }
    }
}
