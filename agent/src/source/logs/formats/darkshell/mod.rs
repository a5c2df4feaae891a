//! DarkShell's logs: its MCP bridge's records and tracing lines, and the events of its `watch`.

mod tracing;
mod watch;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::openshell::{self, OpenShellParser};
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::{Event, Inference, Kind, Policy, Source, Status, Time, Tool};
use crate::source::json::{LazyObject, value_or_text};
use crate::source::{BridgePort, Claim, ClaimAddress, Executor};

const COMPLETED: &str = "MCP tool call completed";
const FAILED: &str = "MCP tool call failed";
const DENIED: &str = "denied MCP tool call by policy";

/// The bridge cuts arguments at this length, and ends them with `...`.
const ARGUMENTS_MAX: usize = 1024;

/// The bridge and `watch` report the same calls, each with its own ids.
const BRIDGE_IDS: u8 = 0;
const WATCH_IDS: u8 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct DarkShellParser {}

impl LogParser for DarkShellParser {
    fn recognises(line: &str) -> bool {
        let has =
            |record: &LazyObject, keys: &[&str]| keys.iter().all(|key| record.raw(key).is_some());
        let shapes: [&[&str]; 3] = [
            &["server_name", "tool_name"],
            &["event_type", "kind"],
            &["model_provider", "latency_ms"],
        ];
        match LazyObject::parse(line) {
            Some(record) if record.raw("fields").is_none() => {
                shapes.iter().any(|keys| has(&record, keys))
            }
            _ => [COMPLETED, FAILED, DENIED, " darkshell_"]
                .iter()
                .any(|sign| line.contains(sign)),
        }
    }

    fn looks_complete(line: &str) -> bool {
        if openshell::is_supervisors_line(line) {
            return OpenShellParser::looks_complete(line);
        }
        line.starts_with('{')
            || !line.contains("MCP tool call")
            || line.contains(" request_id=")
            || line.contains(" reason=")
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        if openshell::is_supervisors_line(line) {
            return OpenShellParser::default().parse(line, out);
        }
        if !line.starts_with('{') {
            let Some(fields) = tracing::parse_line(line) else {
                return ParsedLine::Broken("it is neither a record nor a tracing line");
            };
            let json = Value::Object(fields).to_string();
            return DarkShellRecord::new(&LazyObject::parse(&json).unwrap_or_default(), None, out)
                .parse_tracing();
        }
        let Some(fields) = LazyObject::parse(line) else {
            return NOT_JSON;
        };
        if let Some(traced) = fields.get::<LazyObject>("fields") {
            return DarkShellRecord::new(&traced, fields.get("timestamp"), out).parse_tracing();
        }
        let mut record = DarkShellRecord::new(&fields, None, out);
        match fields.text("kind").or(fields.text("event_type")) {
            Some(kind) => record.parse_watch_event(kind),
            None if fields.raw("tool_name").is_some() => record.call(BRIDGE_IDS, None),
            None if fields.raw("latency_ms").is_some() => record.inference(),
            None => ParsedLine::Unknown(String::new()),
        }
    }
}

struct DarkShellRecord<'a> {
    fields: &'a LazyObject<'a>,
    logged_time: Option<Time>,
    time: Time,
    out: &'a mut ParseOutput,
}

impl<'a> DarkShellRecord<'a> {
    fn new(
        fields: &'a LazyObject,
        logged_time: Option<Time>,
        out: &'a mut ParseOutput,
    ) -> DarkShellRecord<'a> {
        let logged_time = logged_time.or_else(|| fields.get("timestamp"));
        DarkShellRecord {
            fields,
            logged_time,
            time: out.advance_time(logged_time),
            out,
        }
    }

    fn text(&self, keys: &[&str]) -> Option<String> {
        keys.iter().find_map(|key| self.fields.text(key))
    }

    fn duration(&self, key: &str) -> Option<Duration> {
        Duration::try_from_secs_f64(self.fields.get::<f64>(key)? / 1000.0).ok()
    }

    fn push(&mut self, claim: Claim) {
        self.out.claims.push(Claim {
            address: ClaimAddress::for_sandbox(self.fields.text("sandbox")),
            ..claim
        });
    }

    /// Emits an event that has no id of its own, with one derived from `about`.
    fn push_with_id(&mut self, event: Event, class: &str, about: &str) -> ParsedLine {
        let mut log = self.out.record(
            self.logged_time,
            class.to_owned(),
            &[about, &self.text(&["sandbox"]).unwrap_or_default()],
        );
        if event.kind == Kind::LogEntry {
            log.message = Some(about.to_owned());
        }
        self.push(Claim::new(event.with(|detail| detail.log = Some(log))));
        ParsedLine::Record
    }

    fn event(&self, kind: Kind) -> Event {
        Event::new(self.time, kind, Source::Darkshell)
    }

    fn parse_tracing(&mut self) -> ParsedLine {
        match self.text(&["message"]).as_deref() {
            Some(COMPLETED | FAILED) => self.call(BRIDGE_IDS, None),
            Some(DENIED) => self.call(
                BRIDGE_IDS,
                Some(Policy {
                    reason: self.text(&["reason"]),
                    ..Policy::default()
                }),
            ),
            _ => ParsedLine::Ignored,
        }
    }

    /// Emits a call's start and end. Its record is written when the call has ended.
    fn call(&mut self, id_scheme: u8, denial: Option<Policy>) -> ParsedLine {
        let Some(name) = self.text(&["tool_name", "tool"]) else {
            return ParsedLine::Broken("it names no tool");
        };
        let server = self.text(&["server_name", "server"]);
        let id = self.call_id(&name, id_scheme);
        let duration = self.duration("duration_ms");
        let status = if denial.is_some() {
            Status::Denied
        } else {
            self.call_status()
        };
        let tool = Tool {
            call: id.into(),
            name: name.into(),
            server,
            trust: self.out.trust,
            ..Tool::default()
        };
        let text = self.text(&["arguments"]).filter(|text| !text.is_empty());
        let truncated = text
            .as_ref()
            .is_some_and(|text| text.len() >= ARGUMENTS_MAX - 3 && text.ends_with("..."));
        let arguments = text.map(|text| value_or_text(&text));

        let start = Tool {
            arguments,
            truncated,
            ..tool.clone()
        };
        let end = Tool {
            status: Some(status),
            duration_ms: self.fields.get("duration_ms"),
            ..tool.clone()
        };
        for (time, kind, tool) in [
            (
                self.time - duration.unwrap_or_default(),
                Kind::ToolStart,
                start,
            ),
            (self.time, Kind::ToolEnd, end),
        ] {
            let claim = Claim::tool(time, kind, Source::Darkshell, tool);
            self.push(Claim {
                executor: Executor::Bridge,
                bridge_port: Some(BridgePort::Unknown),
                id_scheme: Some(id_scheme),
                ..claim
            });
        }
        if denial.is_some() {
            let id = tool.call.clone();
            let decision = self.event(Kind::PolicyDecision).with(|detail| {
                detail.policy = denial;
                detail.tool = Some(tool);
            });
            self.push_with_id(decision, "mcp_denial", &id);
        }
        ParsedLine::Record
    }

    fn call_id(&mut self, tool: &str, id_scheme: u8) -> String {
        if let Some(id) = self.text(&["request_id"]) {
            return id;
        }
        let prefix = if id_scheme == WATCH_IDS {
            "watch"
        } else {
            "bridge"
        };
        let sandbox = self.text(&["sandbox"]).unwrap_or_default();
        let id = self.out.id(self.logged_time, &[tool, &sandbox]);
        format!("{prefix}-{id}")
    }

    fn call_status(&self) -> Status {
        // The bridge logs a result with `isError` as a success.
        let says_error = self
            .text(&["response_summary"])
            .and_then(|summary| LazyObject::parse(&summary)?.get("isError"));
        if self.fields.get("success") == Some(false) || says_error == Some(true) {
            Status::Error
        } else {
            Status::Ok
        }
    }

    /// Emits a request's start and end. The record has the start time. The prompt and the reply are
    /// not kept.
    fn inference(&mut self) -> ParsedLine {
        let Some(id) = self.text(&["request_id"]) else {
            return ParsedLine::Broken("it has no request_id");
        };
        let start = Inference {
            id,
            provider: self.text(&["model_provider"]),
            model: self.text(&["model"]),
            ..Inference::default()
        };
        let has_failed = self.fields.get("error") == Some(true)
            || self.fields.get::<u16>("status_code") >= Some(400);
        let end = Inference {
            status: Some(if has_failed {
                Status::Error
            } else {
                Status::Ok
            }),
            input_tokens: self.fields.get("prompt_tokens"),
            output_tokens: self.fields.get("completion_tokens"),
            duration_ms: self.fields.get("latency_ms"),
            ..start.clone()
        };
        let ended = self.time + self.duration("latency_ms").unwrap_or_default();
        self.push(Claim::inference(
            self.time,
            Kind::InferenceStart,
            Source::Darkshell,
            start,
        ));
        self.push(Claim::inference(
            ended,
            Kind::InferenceEnd,
            Source::Darkshell,
            end,
        ));
        ParsedLine::Record
    }
}

#[cfg(test)]
mod tests;
