//! OpenHands' events, one to a line: alone, or as `stores::EventFiles` gives them.

mod zone;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::zone::LocalZone;
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::text::head;
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::Claim;
use crate::source::json::{LazyObject, to_standard_json, value_or_text};

const RESULT_KINDS: [&str; 3] = [
    "ObservationEvent",
    "AgentErrorEvent",
    "UserRejectObservation",
];
/// Kinds that describe neither a call nor a prompt.
const IGNORED_KINDS: &[&str] = &[
    "Condensation",
    "CondensationRequest",
    "CondensationSummaryEvent",
    "ConversationErrorEvent",
    "ConversationStateUpdateEvent",
    "HookExecutionEvent",
    "InterruptEvent",
    "LLMCompletionLogEvent",
    "PauseEvent",
    "SecurityAnalysisEvent",
    "StreamingDeltaEvent",
    "SystemPromptEvent",
    "TokenEvent",
];
/// OpenHands says these in the user's name. Nothing but their words marks them.
const OWN_MESSAGES: [&str; 2] = [
    "Your last response did not include a ",
    "Your previous response was blocked by ",
];
const ZONE_LOST: &str = "the events' times have no zone, and their files' times do not reveal it, \
    so they are taken as UTC; copy the files with their times, as `cp -p` does";
const REPLIES_MAX: usize = 32;
/// One more than a reply may list, so that a longer list is flagged as truncated.
const CALLS_MAX: usize = 257;
const NAME_MAX: usize = 256;

#[derive(Default, Serialize, Deserialize)]
pub struct OpenhandsParser {
    zone: LocalZone,
    /// In a subagent's conversation: a fingerprint of its task.
    task: Option<u64>,
    /// The latest replies, whose counts come in records of their own.
    replies: Vec<UncountedReply>,
}

#[derive(Serialize, Deserialize)]
struct UncountedReply {
    id: String,
    time: Time,
    calls: Vec<Arc<str>>,
}

impl LogParser for OpenhandsParser {
    fn recognises(line: &str) -> bool {
        let record = LazyObject::parse(line).unwrap_or_default();
        let event = record
            .get::<LazyObject>("event")
            .filter(|_| record.raw("openhands").is_some());
        let event = event.as_ref().unwrap_or(&record);
        let kind = event.text("kind").unwrap_or_default();
        let is_known = ["ActionEvent", "MessageEvent"]
            .iter()
            .chain(&RESULT_KINDS)
            .chain(IGNORED_KINDS)
            .any(|known| *known == kind);
        is_known && event.raw("source").is_some() && event.raw("timestamp").is_some()
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let line = to_standard_json(line.into());
        let Some(record) = LazyObject::parse(&line) else {
            return NOT_JSON;
        };
        if let Some(problem) = record.text("unread") {
            return out.report_unread(problem);
        }
        let first = out.claims.len();
        let conversation = record.text("openhands");
        let parsed = if conversation.is_none() {
            // A file that holds only an event has the event's time.
            let written = Some(out.time).filter(|_| self.zone == LocalZone::Unknown);
            self.event(&record, written, false, out)
        } else if let Some(usage) = record.get("usage") {
            out.claims.extend(self.count_reply(&usage));
            ParsedLine::Record
        } else {
            let is_subagent = record.get("is_subagent") == Some(true);
            self.event(
                &record.object("event"),
                record.get("written"),
                is_subagent,
                out,
            )
        };
        for claim in &mut out.claims[first..] {
            claim.address.session = conversation.as_deref().map(|id| head(id, NAME_MAX).into());
        }
        parsed
    }
}

impl OpenhandsParser {
    fn event(
        &mut self,
        event: &LazyObject,
        written: Option<Time>,
        is_subagent: bool,
        out: &mut ParseOutput,
    ) -> ParsedLine {
        let kind = event.text("kind").unwrap_or_default();
        // A result is written only when all the calls of its reply have ended.
        let is_result = RESULT_KINDS.contains(&&*kind);
        if !is_result
            && !IGNORED_KINDS.contains(&&*kind)
            && kind != "ActionEvent"
            && kind != "MessageEvent"
        {
            return ParsedLine::Unknown(kind);
        }
        let was_lost = self.zone == LocalZone::Lost;
        let stamp = event.text("timestamp").unwrap_or_default();
        let Some(time) = self.zone.resolve(&stamp, written, !is_result, out.is_live) else {
            return ParsedLine::Broken("its timestamp is not a date and a time");
        };
        out.advance_time(Some(time));
        if self.zone == LocalZone::Lost && !was_lost {
            out.report_unread(ZONE_LOST.to_owned());
        }
        self.note_reply(event, time);
        let claim = match &*kind {
            "ActionEvent" => self.start(event, time),
            "MessageEvent" if event.has_string("source", "user") => {
                let text = text_of(&event.object("llm_message"), "content");
                if is_subagent {
                    self.task.get_or_insert(fingerprint(&[text.as_bytes()]));
                }
                let is_own = OWN_MESSAGES.iter().any(|words| text.starts_with(words));
                if is_subagent || is_own || event.text("sender").is_some() {
                    return ParsedLine::Record;
                }
                Some(Claim::turn(time, Source::Openhands, text))
            }
            _ if is_result => end(event, &kind, time),
            _ => return ParsedLine::Record,
        };
        let Some(claim) = claim else {
            return ParsedLine::Broken("it does not name its call");
        };
        out.claims.push(claim);
        ParsedLine::Record
    }

    fn start(&self, event: &LazyObject, time: Time) -> Option<Claim> {
        let call = event.object("tool_call");
        // Older versions keep the call as OpenAI's API has it.
        let call = call.get::<LazyObject>("function").unwrap_or(call);
        let name = event.text("tool_name")?;
        let arguments = match call.text("arguments") {
            Some(json) => Some(value_or_text(&json)),
            None => call.value("arguments").or_else(|| event.value("action")),
        };
        let task = arguments.as_ref().and_then(|it| it.get("prompt")?.as_str());
        let starts_subagent = task
            .filter(|_| name == "task")
            .map(|task| fingerprint(&[task.as_bytes()]));
        let tool = Tool {
            call: event.text("tool_call_id")?.into(),
            name: name.into(),
            arguments,
            inference: event.text("llm_response_id"),
            preamble: Some(text_of(event, "thought")).filter(|words| !words.trim().is_empty()),
            ..Tool::default()
        };
        Some(Claim {
            starts_subagent,
            made_by_subagent: [None, self.task],
            ..Claim::tool(time, Kind::ToolStart, Source::Openhands, tool)
        })
    }

    fn note_reply(&mut self, event: &LazyObject, time: Time) {
        let Some(id) = event
            .text("llm_response_id")
            .filter(|id| id.len() <= NAME_MAX)
        else {
            return;
        };
        if self.replies.last().is_none_or(|reply| reply.id != id) {
            if self.replies.len() >= REPLIES_MAX {
                self.replies.remove(0);
            }
            let calls = Vec::new();
            self.replies.push(UncountedReply { id, time, calls });
        }
        if let (Some(reply), Some(call)) = (self.replies.last_mut(), event.text("tool_call_id"))
            && reply.calls.len() < CALLS_MAX
        {
            reply.calls.push(head(&call, NAME_MAX).into());
        }
    }

    fn count_reply(&mut self, usage: &LazyObject) -> Option<Claim> {
        let id = usage.text("id")?;
        let reply = self.replies.extract_if(.., |reply| reply.id == id).next()?;
        let inference = Inference {
            id,
            model: usage.text("model"),
            status: Some(Status::Ok),
            input_tokens: usage.get("input"),
            output_tokens: usage.get("output"),
            cache_read_tokens: usage.get("cache_read"),
            cache_write_tokens: usage.get("cache_write"),
            calls: reply.calls,
            ..Inference::default()
        };
        Some(Claim::inference(
            reply.time,
            Kind::InferenceEnd,
            Source::Openhands,
            inference,
        ))
    }
}

fn end(event: &LazyObject, kind: &str, time: Time) -> Option<Claim> {
    let observation = event.object("observation");
    // The code -1 means that the command is still running.
    let has_failed = observation.get("is_error") == Some(true)
        || observation
            .get::<i64>("exit_code")
            .is_some_and(|code| code > 0);
    let status = match kind {
        "UserRejectObservation" => Status::Denied,
        "ObservationEvent" if !has_failed => Status::Ok,
        _ => Status::Error,
    };
    let tool = Tool {
        call: event.text("tool_call_id")?.into(),
        status: Some(status),
        ..Tool::default()
    };
    Some(Claim::tool(time, Kind::ToolEnd, Source::Openhands, tool))
}

fn text_of(object: &LazyObject, key: &str) -> String {
    let blocks = object.objects(key);
    let texts: Vec<String> = blocks
        .iter()
        .filter_map(|block| block.text("text"))
        .collect();
    texts.join("\n")
}
