//! DarkShell's logs: its MCP bridge's records and tracing lines, and the events of its `watch`.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::{
    Access, Action, Event, Exit, File, GapReason, Inference, Kind, Net, Policy, Process, Source,
    Status, Time, Tool,
};
use crate::source::json::{Object, value_or_text};
use crate::source::{Address, Claim, Seat};

const COMPLETED: &str = "MCP tool call completed";
const FAILED: &str = "MCP tool call failed";
const DENIED: &str = "denied MCP tool call by policy";
const LEVELS: [&str; 5] = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR"];
/// The bridge cuts arguments at this length, and ends them with `...`.
const ARGUMENTS_MAX: usize = 1024;
const FIELDS_MAX: usize = 64;
const TEXT_MAX: usize = 128 * 1024;

/// The bridge and `watch` tell of the same calls, and share no id.
const BRIDGE_IDS: u8 = 0;
const WATCH_IDS: u8 = 1;

static COLOUR: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new("\x1b\\[[0-9;]*m").ok());
/// A value is quoted, perhaps inside `Some(…)`, or runs up to the next name.
static FIELD: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#" ([a-z_]+)=(?:(?:Some\()?"((?:[^"\\]|\\.)*)"\)?)?"#).ok());

#[derive(Default, Serialize, Deserialize)]
pub struct DarkShellParser {}

impl LogParser for DarkShellParser {
    fn recognises(line: &str) -> bool {
        let has = |record: &Object, keys: &[&str]| keys.iter().all(|key| record.raw(key).is_some());
        let shapes: [&[&str]; 3] = [
            &["server_name", "tool_name"],
            &["event_type", "kind"],
            &["model_provider", "latency_ms"],
        ];
        match Object::parse(line) {
            Some(record) if record.raw("fields").is_none() => {
                shapes.iter().any(|keys| has(&record, keys))
            }
            _ => [COMPLETED, FAILED, DENIED, " darkshell_"]
                .iter()
                .any(|sign| line.contains(sign)),
        }
    }

    fn looks_complete(line: &str) -> bool {
        line.starts_with('{')
            || !line.contains("MCP tool call")
            || line.contains(" request_id=")
            || line.contains(" reason=")
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        if !line.starts_with('{') {
            let Some(fields) = tracing_fields(line) else {
                return ParsedLine::Broken("it is no record and no tracing line");
            };
            let json = Value::Object(fields).to_string();
            return DarkShellRecord::new(&Object::parse(&json).unwrap_or_default(), None, out)
                .parse_tracing();
        }
        let Some(fields) = Object::parse(line) else {
            return NOT_JSON;
        };
        if let Some(traced) = fields.get::<Object>("fields") {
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
    fields: &'a Object<'a>,
    logged_time: Option<Time>,
    time: Time,
    out: &'a mut ParseOutput,
}

impl<'a> DarkShellRecord<'a> {
    fn new(
        fields: &'a Object,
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
            address: Address::of(self.fields.text("sandbox")),
            ..claim
        });
    }

    /// For what has no id of its own.
    fn push_with_id(&mut self, event: Event, class: &str, about: &str) -> ParsedLine {
        let mut log = self.out.record(
            self.logged_time,
            class.to_owned(),
            &[about, &self.text(&["sandbox"]).unwrap_or_default()],
        );
        log.message = (event.kind == Kind::LogEntry).then(|| about.to_owned());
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

    /// It is written when the call has ended.
    fn call(&mut self, numbering: u8, denial: Option<Policy>) -> ParsedLine {
        let Some(name) = self.text(&["tool_name", "tool"]) else {
            return ParsedLine::Broken("it names no tool");
        };
        let (server, sandbox) = (
            self.text(&["server_name", "server"]),
            self.text(&["sandbox"]).unwrap_or_default(),
        );
        let id = self.text(&["request_id"]).unwrap_or_else(|| {
            format!(
                "{}-{}",
                if numbering == WATCH_IDS {
                    "watch"
                } else {
                    "bridge"
                },
                self.out.id(self.logged_time, &[&name, &sandbox])
            )
        });
        let duration = self.duration("duration_ms");
        // A result that says it failed is logged as a success.
        let says_error = self
            .text(&["response_summary"])
            .and_then(|summary| Object::parse(&summary)?.get("isError"));
        let status = match self.fields.get("success") {
            _ if denial.is_some() => Status::Denied,
            Some(false) => Status::Error,
            _ if says_error == Some(true) => Status::Error,
            _ => Status::Ok,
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
                seat: Seat::Bridge,
                numbering: Some(numbering),
                ..claim
            });
        }
        if denial.is_some() {
            let id = tool.call.clone();
            let decision = self
                .event(Kind::PolicyDecision)
                .with(|detail| (detail.policy, detail.tool) = (denial, Some(tool)));
            self.push_with_id(decision, "mcp_denial", &id);
        }
        ParsedLine::Record
    }

    /// Its time is that of the request's start. The prompt and the reply are not taken.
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

    fn parse_watch_event(&mut self, kind: String) -> ParsedLine {
        let text = |key: &str| {
            self.fields
                .text(key)
                .map(|text| crate::event::text::head(&text, TEXT_MAX).to_owned())
        };
        match &*kind {
            "mcp_tool_call" | "mcp" => self.call(WATCH_IDS, None),
            "inference" => self.inference(),
            "command_executed" => self.command(&text("command").unwrap_or_default()),
            "file_changed" => self.file_change(&text("path").unwrap_or_default(), text("process")),
            "network_request" | "policy_decision" => self.policy_decision(&kind),
            "sandbox_state_change" => self.push_with_id(
                self.event(Kind::LogEntry),
                &kind,
                &text("phase").unwrap_or_default(),
            ),
            "watch_meta" => {
                let lost = self
                    .fields
                    .get("overflow_count")
                    .map(|count| (GapReason::TapDropped, count));
                let lost = lost.or(self
                    .fields
                    .get::<u64>("parse_error_offset")
                    .map(|_| (GapReason::BadLine, 1)));
                let gap = lost.map(|(reason, count)| {
                    Event::gap(self.time, Source::Darkshell, reason, Some(count))
                });
                self.push_with_id(
                    gap.unwrap_or(self.event(Kind::LogEntry)),
                    &kind,
                    &text("message").unwrap_or_default(),
                )
            }
            _ => ParsedLine::Unknown(kind),
        }
    }

    fn command(&mut self, command: &str) -> ParsedLine {
        let argv = shlex::split(command).unwrap_or_else(|| vec![command.to_owned()]);
        let process = Some(Arc::new(Process {
            argv: Some(argv),
            ..Process::default()
        }));
        let exit = self
            .fields
            .get("exit_code")
            .zip(self.fields.get("duration_ms"));
        let exit = exit.map(|(code, duration_ms)| Exit {
            code: Some(code),
            signal: None,
            duration_ms,
        });
        let event = Event {
            process,
            ..self.event(Kind::ProcessExec)
        }
        .with(|detail| detail.exit = exit);
        self.push_with_id(event, "command_executed", command)
    }

    fn file_change(&mut self, path: &str, program: Option<String>) -> ParsedLine {
        let operation = self.text(&["operation"]).unwrap_or_default();
        let (kind, access) = match &*operation {
            "create" | "modify" => (Kind::FileOpen, Some(Access::Write)),
            "delete" => (Kind::FileDelete, None),
            "rename" => (Kind::FileRename, None),
            _ => return ParsedLine::Unknown(format!("file_changed {operation}")),
        };
        let file = Some(File {
            path: path.into(),
            access,
            created: operation == "create",
            ..File::default()
        });
        let process = program.map(|program| {
            Arc::new(Process {
                exe: Some(program.into()),
                ..Process::default()
            })
        });
        self.push_with_id(
            Event {
                file,
                process,
                ..self.event(kind)
            },
            "file_changed",
            &format!("{operation} {path}"),
        )
    }

    fn policy_decision(&mut self, class: &str) -> ParsedLine {
        let Some(result) = self.text(&["policy_result", "result"]) else {
            return ParsedLine::Broken("it has no result");
        };
        let policy = Policy {
            action: if result.starts_with("allow") {
                Action::Allow
            } else {
                Action::Deny
            },
            rule: self.text(&["rule_matched"]),
            reason: self.text(&["action"]),
            program: self.text(&["binary"]),
            method: self.text(&["method"]),
            ..Policy::default()
        };
        let net = match self.text(&["host"]) {
            Some(host) => Some(Net::to(&host, self.fields.get("port"))),
            None => self
                .text(&["endpoint"])
                .map(|endpoint| Net::to_endpoint(&endpoint)),
        };
        let about = format!(
            "{result} {}",
            self.text(&["host", "endpoint"]).unwrap_or_default()
        );
        self.push_with_id(
            self.event(Kind::PolicyDecision)
                .with(|detail| (detail.policy, detail.net) = (Some(policy), net)),
            class,
            &about,
        )
    }
}

/// The time, the message and the fields of a line as `tracing` writes it, or `None` if it is not one.
fn tracing_fields(line: &str) -> Option<Map<String, Value>> {
    let line = COLOUR.as_ref()?.replace_all(line, "");
    let mut words = line.split_whitespace();
    let time = words.clone().next()?;
    words.by_ref().take(3).find(|word| LEVELS.contains(word))?;
    let mut fields = Map::from_iter([("timestamp".to_owned(), time.into())]);
    // The earliest is the line's own: the others could be in a value.
    let found = [COMPLETED, FAILED, DENIED]
        .into_iter()
        .filter_map(|message| Some((line.find(message)?, message)));
    let Some((at, message)) = found.min() else {
        return Some(fields);
    };
    let rest = &line[at + message.len()..];
    let mut found = FIELD
        .as_ref()?
        .captures_iter(rest)
        .take(FIELDS_MAX)
        .peekable();
    while let Some(field) = found.next() {
        let end = found
            .peek()
            .map_or(rest.len(), |next| next.get_match().start());
        let value = match (field.get(2), rest[field.get_match().end()..end].trim()) {
            (Some(quoted), _) => quoted.as_str().replace("\\\"", "\"").into(),
            (None, bare) if matches!(&field[1], "duration_ms" | "success") => value_or_text(bare),
            (None, bare) => bare.into(),
        };
        fields.entry(&field[1]).or_insert(value);
    }
    fields.insert("message".into(), message.into());
    Some(fields)
}

#[cfg(test)]
mod tests {
    use super::super::testing::read;

    #[test]
    fn a_call_began_its_duration_before_its_record() {
        let log = r#"
            {"request_id":"r1","server_name":"s","tool_name":"t","arguments":"{\"q\":1}","response_summary":"{\"isError\":true}","duration_ms":250,"timestamp":"2026-05-02T09:00:01Z","success":true}
            2026-05-02T09:00:02Z  WARN darkshell_mcp::logging: MCP tool call failed server=s tool=t duration_ms=0 success=false error_message=Some("no tool=x") request_id=r2
            2026-05-02T09:00:02Z  INFO darkshell_mcp::bridge: listening
            what is this"#;
        let expected = [
            r#"tool.start 2026-05-02T09:00:00.750000000Z r1 t {"q":1}"#,
            "tool.end 2026-05-02T09:00:01.000000000Z r1 t error",
            "tool.start 2026-05-02T09:00:02.000000000Z r2 t",
            "tool.end 2026-05-02T09:00:02.000000000Z r2 t error",
            r#"Broken("it is no record and no tracing line")"#,
        ];
        assert_eq!(
            read(
                "darkshell",
                log,
                &[
                    "time",
                    "tool.call",
                    "tool.name",
                    "tool.arguments",
                    "tool.status"
                ]
            ),
            expected
        );
    }

    #[test]
    fn a_denial_is_a_call_and_a_decision() {
        let log = "\x1b[2m2026-05-02T09:00:02Z\x1b[0m WARN x: denied MCP tool call by policy tool=rm reason=not in the list sandbox=a";
        let found = read(
            "darkshell",
            log,
            &["tool.name", "tool.status", "policy.action", "policy.reason"],
        );
        assert_eq!(
            found,
            [
                "tool.start rm",
                "tool.end rm denied",
                "policy.decision rm deny not in the list"
            ]
        );
    }

    #[test]
    fn watch_events_take_the_nearest_type() {
        let log = r#"
            {"event_type":"command","kind":"command_executed","command":"ls 'a b'","exit_code":0,"duration_ms":null}
            {"event_type":"file","kind":"file_changed","path":"/a","operation":"delete","process":null}
            {"event_type":"network","kind":"network_request","host":"a.example","port":443,"policy_result":"denied"}
            {"event_type":"policy","kind":"policy_decision","action":"connect","endpoint":"10.0.0.1:80","result":"allow"}
            {"event_type":"watch","kind":"watch_meta","message":"full","overflow_count":3}
            {"timestamp":"2026-01-01T00:00:09Z","event_type":"inference","kind":"inference","request_id":"i","timestamp":"2026-01-01T00:00:00Z","prompt":"private","prompt_tokens":null,"completion_tokens":2,"latency_ms":5}
            {"event_type":"x","kind":"teleport"}"#;
        let fields = [
            "process",
            "file.path",
            "policy.action",
            "net.host",
            "net.address",
            "net.port",
            "gap.count",
            "inference",
        ];
        let expected = [
            r#"process.exec {"argv":["ls","a b"]}"#,
            "file.delete /a",
            "policy.decision deny a.example 443",
            "policy.decision allow 10.0.0.1 80",
            "gap 3",
            r#"inference.start {"id":"i"}"#,
            r#"inference.end {"id":"i","status":"ok","output_tokens":2,"duration_ms":5.0}"#,
            r#"Unknown("teleport")"#,
        ];
        assert_eq!(read("darkshell", log, &fields), expected);
    }
}
