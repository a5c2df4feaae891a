//! Gemini CLI's transcripts, of conversations and of their subagents.
//!
//! A message is appended again, whole, each time that it changes: first as the bare reply, then
//! with its calls `scheduled`, and then with their results.

use serde::{Deserialize, Serialize};

use super::conversation::{
    INCOMPLETE_CALL, LoggedReply, RecentKeys, call_in, items, key_of, name_in, set_session,
    start_claim, sum_of, task_of, texts, visible_text,
};
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::source::json::LazyObject;
use crate::source::{Claim, tool_result};

/// These records change what the model will be sent, and not what has happened.
const EDIT_KEYS: [&str; 3] = ["$set", "$patch", "$rewindTo"];
const SUMMARY_TAG: &str = "<state_snapshot>";
/// How the texts begin that Gemini CLI writes in the user's name.
const INJECTED_STARTS: [&str; 3] = ["<session_context>", "<hook_context>", "System: "];
const CONTINUE_PROMPT: &str = "Please continue.";
/// How the lines begin that follow a command's exit code in its result.
const LINES_AFTER_EXIT_CODE: [&str; 4] = ["</", "Process Group", "Background PIDs:", "Signal:"];

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GeminiParser {
    session: Option<String>,
    is_subagent: bool,
    /// In a subagent's transcript: a fingerprint of its task.
    task: Option<u64>,
    /// The last reply, until it is known whether it has calls.
    reply: Option<LoggedReply>,
    /// The messages, and the states of calls, that have been read.
    seen: RecentKeys,
    open_calls: RecentKeys,
    prompts: RecentKeys,
    /// The conversation was summarised, after which its latest messages are written again.
    is_after_summary: bool,
}

impl LogParser for GeminiParser {
    fn recognises(line: &str) -> bool {
        LazyObject::parse(line).is_some_and(|record| {
            is_header(&record)
                || (record.has_string("type", "gemini") && record.raw("id").is_some())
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

    fn flush(&mut self, _: bool, out: &mut ParseOutput) {
        let first = out.claims.len();
        self.end_reply(out);
        set_session(&mut out.claims[first..], self.session.as_deref());
    }
}

impl GeminiParser {
    fn read_record(&mut self, record: &LazyObject, out: &mut ParseOutput) -> ParsedLine {
        if is_header(record) {
            // Older releases keep one JSON document, which they rewrite.
            if !record.objects("messages").is_empty() {
                return ParsedLine::Broken("it holds a whole conversation, and not one record");
            }
            out.advance_time(record.get("startTime"));
            self.session = name_in(record, "sessionId");
            self.is_subagent = record.has_string("kind", "subagent");
            return ParsedLine::Record;
        }
        if EDIT_KEYS.iter().any(|key| record.raw(key).is_some()) {
            return ParsedLine::Record;
        }
        let kind = record.text("type").unwrap_or_default();
        match (&*kind, name_in(record, "id")) {
            ("user", Some(id)) => self.read_prompt(record, &id, out),
            ("gemini", Some(id)) => return self.read_reply(record, &id, out),
            ("user" | "gemini", None) => return ParsedLine::Broken("its message has no id"),
            ("info" | "warning" | "error", _) => {}
            _ => return ParsedLine::Unknown(kind),
        }
        ParsedLine::Record
    }

    fn read_prompt(&mut self, message: &LazyObject, id: &str, out: &mut ParseOutput) {
        let time = out.advance_time(message.get("timestamp"));
        self.end_reply(out);
        let Some(prompt) = typed_text(message) else {
            return;
        };
        if self.is_subagent {
            self.task.get_or_insert(key_of(&[&prompt]));
            return;
        }
        if prompt.contains(SUMMARY_TAG) {
            self.is_after_summary = true;
            return;
        }
        let is_copy = !self.prompts.insert(&[&prompt]) && self.is_after_summary;
        if self.seen.insert(&[id]) && !is_copy {
            out.claims.push(Claim::turn(time, Source::Gemini, prompt));
        }
    }

    fn read_reply(&mut self, message: &LazyObject, id: &str, out: &mut ParseOutput) -> ParsedLine {
        let previous_time = out.time;
        let time = out.advance_time(message.get("timestamp"));
        // Gemini CLI itself wrote a message that has no model.
        if message.text("model").is_some() {
            self.is_after_summary = false;
            let is_new = self.seen.insert(&[id]);
            if is_new {
                self.end_reply(out);
            }
            if is_new || self.is_pending(id) {
                let inference = usage_of(message, id);
                self.reply = Some(LoggedReply { time, inference });
            }
        }
        // A call whose id was used before is written into that earlier message.
        let is_own_message = self.reply.is_none() || self.is_pending(id);
        let preamble = visible_text(message, "content").filter(|_| is_own_message);

        let mut parsed = ParsedLine::Record;
        let entries = items(message, "toolCalls", out);
        for entry in &entries {
            let Some(mut call) = call_of(entry) else {
                parsed = INCOMPLETE_CALL;
                continue;
            };
            let status = status_of(entry);
            let changed_at = entry.get("timestamp").unwrap_or(time);
            let stage = if status.is_some() { "end" } else { "start" };
            let call_id = call.call.clone();
            if !self
                .seen
                .insert(&[&call_id, stage, &changed_at.to_string()])
            {
                continue;
            }
            if self.open_calls.insert(&[&call_id]) {
                // Older releases write a call only once it has ended, at times in a new message.
                let started_at = match status {
                    None => changed_at,
                    Some(_) if time < changed_at => time,
                    Some(_) => previous_time.min(changed_at),
                };
                call.preamble.clone_from(&preamble);
                call.inference = Some(id.to_owned());
                out.claims.push(self.start(call, started_at));
            }
            if let Some(status) = status {
                self.open_calls.remove(&[&call_id]);
                let end = Tool {
                    call: call_id,
                    status: Some(status),
                    pid: tool_result::process_group(&output_of(entry)),
                    ..Tool::default()
                };
                out.claims.push(Claim {
                    starts_subagent: name_in(entry, "agentId").map(|id| key_of(&[&id])),
                    ..Claim::tool(changed_at, Kind::ToolEnd, Source::Gemini, end)
                });
            }
        }
        if !entries.is_empty() {
            self.end_reply(out);
        }
        parsed
    }

    fn start(&mut self, mut call: Tool, time: Time) -> Claim {
        if let Some(reply) = &mut self.reply {
            reply.add_call(&mut call);
        }
        let subagent = self.session.as_deref().filter(|_| self.is_subagent);
        Claim {
            starts_subagent: task_of(&call).filter(|_| &*call.name == "invoke_agent"),
            made_by_subagent: [subagent.map(|id| key_of(&[id])), self.task],
            ..start_claim(time, Source::Gemini, call)
        }
    }

    fn is_pending(&self, id: &str) -> bool {
        self.reply.as_ref().is_some_and(|it| it.inference.id == id)
    }

    fn end_reply(&mut self, out: &mut ParseOutput) {
        if let Some(reply) = self.reply.take() {
            out.claims.push(reply.into_claim(Source::Gemini));
        }
    }
}

fn is_header(record: &LazyObject) -> bool {
    record.raw("sessionId").is_some() && record.raw("projectHash").is_some()
}

/// What the user typed, if the message is not only results or context.
fn typed_text(message: &LazyObject) -> Option<String> {
    let parts = message.objects("content");
    if parts.iter().any(|it| it.raw("functionResponse").is_some()) {
        return None;
    }
    // This is the prompt before the files that it names were put into it.
    if let Some(typed) = visible_text(message, "displayContent") {
        return Some(typed);
    }
    let mut texts = texts(message, "content");
    texts.retain(|text| {
        let text = text.trim();
        text != CONTINUE_PROMPT && !INJECTED_STARTS.iter().any(|start| text.starts_with(start))
    });
    Some(texts.join("\n")).filter(|text| !text.trim().is_empty())
}

fn usage_of(message: &LazyObject, id: &str) -> Inference {
    let tokens = message.object("tokens");
    Inference {
        id: id.to_owned(),
        provider: Some("gemini".into()),
        model: name_in(message, "model"),
        status: Some(Status::Ok),
        input_tokens: sum_of(&tokens, &["input", "tool"]),
        output_tokens: sum_of(&tokens, &["output", "thoughts"]),
        cache_read_tokens: tokens.count("cached"),
        ..Inference::default()
    }
}

fn call_of(entry: &LazyObject) -> Option<Tool> {
    let mut call = call_in(entry, "id", "args")?;
    // The model's own id follows the tool's name.
    if let Some(id) = call.call.strip_prefix(&format!("{}__", call.name))
        && !id.is_empty()
    {
        call.call = id.into();
    }
    // As in `find (notes MCP Server)`.
    let title = entry.text("displayName").unwrap_or_default();
    call.server = title
        .strip_suffix(" MCP Server)")
        .and_then(|rest| rest.split_once(" ("))
        .map(|(_, server)| server.to_owned());
    Some(call)
}

/// `None` until the call has ended.
fn status_of(entry: &LazyObject) -> Option<Status> {
    match &*entry.text("status")? {
        "success" if has_failing_exit_code(&output_of(entry)) => Some(Status::Error),
        "success" => Some(Status::Ok),
        "error" => Some(Status::Error),
        "cancelled" => Some(Status::Cancelled),
        _ => None,
    }
}

fn output_of(entry: &LazyObject) -> String {
    let text_of = |part: &LazyObject| {
        let response = part.object("functionResponse").object("response");
        response.text("output")
    };
    let parts = entry.objects("result");
    parts.iter().find_map(text_of).unwrap_or_default()
}

/// Gemini CLI calls any command that ran a success, and states its exit code after its output.
fn has_failing_exit_code(output: &str) -> bool {
    let is_later = |line: &&str| LINES_AFTER_EXIT_CODE.iter().any(|it| line.starts_with(it));
    let last = output.lines().rfind(|line| !is_later(line));
    let code = last.and_then(|line| line.strip_prefix("Exit Code: ")?.parse::<i32>().ok());
    code.is_some_and(|code| code != 0) && tool_result::process_group(output).is_some()
}

#[cfg(test)]
pub mod tests;
