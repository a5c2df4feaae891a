//! Finding the calls in a JSON-RPC conversation.

use std::sync::LazyLock;

use regex::bytes::Regex;
use sandtrail_common::ingest::{Message, Outcome};
use serde_json::Value;
use serde_json::value::RawValue;

use super::definitions::ToolDefinitions;
use super::lines::McpLine;
use super::policy::Denial;
use crate::event::text::head;
use crate::source::arguments;
use crate::source::json::{Object, strict};

/// Where clients put their own id for a call, in `_meta`.
const CALL_ID_META_KEYS: [&str; 2] = ["claudecode/toolUseId", "callId"];
/// When there are this many unanswered calls, the oldest is given up as lost.
const OPEN_MAX: usize = 256;
const NAME_MAX: usize = 1024;

/// The id of an answer, at the start or at the end of a message too long to parse.
static OVERSIZED_ID_PATTERNS: LazyLock<[Option<Regex>; 2]> = LazyLock::new(|| {
    let (version, id) = (
        r#""jsonrpc"\s*:\s*"2\.0""#,
        r#""id"\s*:\s*(-?[0-9]+|"[^"\\]*")"#,
    );
    let first = format!(
        r#"(?-u)^\s*\{{\s*(?:{version}\s*,\s*)?{id}\s*,\s*(?:{version}\s*,\s*)?"(?:result|error)""#
    );
    [first, format!(r"(?-u){id}\s*(?:,\s*{version}\s*)?\}}\s*$")]
        .map(|pattern| Regex::new(&pattern).ok())
});

pub struct McpSession {
    server: String,
    /// The user gave the name, so the server's own does not replace it.
    has_user_name: bool,
    /// JSON-RPC ids, where 1 is not "1", with the keys that the collector knows them by.
    open: Vec<(Value, u64)>,
    last_key: u64,
    definitions: ToolDefinitions,
}

impl McpSession {
    pub fn new(name: Option<String>, program: String) -> McpSession {
        let (has_user_name, definitions) = (name.is_some(), ToolDefinitions::new());
        McpSession {
            has_user_name,
            server: name.unwrap_or(program),
            open: Vec::new(),
            last_key: 0,
            definitions,
        }
    }

    pub fn handle_client_line(&mut self, line: McpLine, time: u64) -> Vec<Message> {
        let McpLine::Whole(bytes) = line else {
            return vec![Message::Dropped { time, count: 1 }];
        };
        let mut reports = Vec::new();
        let text = strict(String::from_utf8_lossy(bytes));
        let messages = parse_messages(&text);
        // A laxer server may find a call in it.
        if messages.is_empty() && text.contains("tools") {
            reports.push(Message::Dropped { time, count: 1 });
        }
        for message in messages {
            match message.get::<String>("method").as_deref() {
                Some("tools/call") => self.start(&message, time, &mut reports),
                Some("notifications/cancelled") => {
                    reports.extend(self.end(
                        message.object("params").get("requestId"),
                        time,
                        Outcome::Cancelled,
                    ));
                }
                _ => {}
            }
        }
        reports
    }

    pub fn handle_server_line(&mut self, line: McpLine, time: u64) -> Vec<Message> {
        let bytes = match line {
            McpLine::Whole(bytes) => bytes,
            McpLine::TooLong { head, tail } => {
                let id = id_of_oversized(head, tail);
                return vec![
                    self.end(id, time, Outcome::Ok)
                        .unwrap_or(Message::Dropped { time, count: 1 }),
                ];
            }
        };
        let mut reports = Vec::new();
        // The server numbers its own requests, and may use an id that the client has open.
        for answer in parse_messages(&strict(String::from_utf8_lossy(bytes)))
            .iter()
            .filter(|message| message.raw("method").is_none())
        {
            let result = answer.object("result");
            let about = [
                result.object("serverInfo"),
                result
                    .object("_meta")
                    .object("io.modelcontextprotocol/serverInfo"),
            ];
            if let Some(name) = about
                .iter()
                .find_map(|about| about.get::<String>("name"))
                .filter(|_| !self.has_user_name)
            {
                self.server = head(&name, NAME_MAX).to_owned();
            }
            let has_error = answer.raw("error").is_some_and(|error| error != "null");
            let outcome = if has_error || result.get("isError") == Some(true) {
                Outcome::Error
            } else {
                Outcome::Ok
            };
            let end = self.end(answer.get("id"), time, outcome);
            if end.is_none() {
                let news = self
                    .definitions
                    .changed(&result, &self.server)
                    .into_iter()
                    .flat_map(serde_json::to_value);
                reports.extend(news.map(|event| Message::Event { time, event }));
            }
            reports.extend(end);
        }
        reports
    }

    /// Reports a client's message that was not passed on.
    pub fn report_denial(&mut self, message: &str, denial: &Denial, time: u64) -> Vec<Message> {
        let mut reports = Vec::new();
        let request = Object::parse(message).filter(|_| denial.tool.is_some());
        // Under a key of its own, since its id may be that of a call that is open.
        reports.extend(request.map(|request| self.call_start(&request, time)));
        let key = if reports.is_empty() { 0 } else { self.last_key };
        reports.push(Message::CallDenied {
            time,
            key,
            rule: denial.rule.clone(),
            reason: denial.reason.clone(),
        });
        reports
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    /// The server has gone, and will answer nothing more.
    pub fn close(&mut self, time: u64) -> Vec<Message> {
        self.open
            .drain(..)
            .map(|(_, key)| Message::CallEnd {
                time,
                key,
                outcome: Outcome::Lost,
            })
            .collect()
    }

    fn start(&mut self, request: &Object, time: u64, reports: &mut Vec<Message>) {
        let id: Option<Value> = request.get("id");
        let oldest = (self.open.len() >= OPEN_MAX).then(|| self.open[0].0.clone());
        reports.extend(
            [id.clone(), oldest]
                .into_iter()
                .filter_map(|id| self.end(id, time, Outcome::Lost)),
        );

        reports.push(self.call_start(request, time));
        match id {
            Some(id) => self.open.push((id, self.last_key)),
            // A notification gets no answer.
            None => reports.push(Message::CallEnd {
                time,
                key: self.last_key,
                outcome: Outcome::Lost,
            }),
        }
    }

    fn call_start(&mut self, request: &Object, time: u64) -> Message {
        let params = request.object("params");
        let mut arguments = params.value("arguments");
        let truncated = arguments::fit(&mut arguments);
        let short = |text: String| head(&text, NAME_MAX).to_owned();
        let meta = params.object("_meta");
        self.last_key += 1;
        Message::CallStart {
            time,
            key: self.last_key,
            id: CALL_ID_META_KEYS
                .iter()
                .find_map(|key| meta.get(key))
                .map(short),
            traceparent: meta.text("traceparent").map(short),
            server: self.server.clone(),
            name: params.get("name").map(short).unwrap_or_default(),
            arguments,
            truncated,
        }
    }

    fn end(&mut self, id: Option<Value>, time: u64, outcome: Outcome) -> Option<Message> {
        let index = self
            .open
            .iter()
            .position(|(open, _)| Some(open) == id.as_ref())?;
        Some(Message::CallEnd {
            time,
            key: self.open.remove(index).1,
            outcome,
        })
    }
}

pub fn id_of_oversized(head: &[u8], tail: &[u8]) -> Option<Value> {
    let find = |(pattern, end): (&Option<Regex>, &[u8])| {
        serde_json::from_slice(&pattern.as_ref()?.captures(end)?[1]).ok()
    };
    OVERSIZED_ID_PATTERNS
        .iter()
        .zip([head, tail])
        .find_map(find)
}

/// The messages on a line: one, a batch, or none if it is not JSON.
fn parse_messages(line: &str) -> Vec<Object<'_>> {
    let line = line.trim_start_matches('\u{feff}').trim_start();
    if line.starts_with('[') {
        let batch: Vec<&RawValue> = serde_json::from_str(line).unwrap_or_default();
        batch
            .into_iter()
            .filter_map(|message| Object::parse(message.get()))
            .collect()
    } else {
        Vec::from_iter(Object::parse(line))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// LineSplitter that start with `>` are the client's, and with `<` the server's.
    fn reports(lines: &[&str]) -> Vec<String> {
        let mut session = McpSession::new(None, "program".into());
        let mut reports = Vec::new();
        for line in lines {
            let parsed = McpLine::Whole(&line.as_bytes()[1..]);
            reports.extend(if line.starts_with('>') {
                session.handle_client_line(parsed, 0)
            } else {
                session.handle_server_line(parsed, 0)
            });
        }
        reports.extend(session.close(0));
        let describe = |report: Message| match report {
            Message::CallStart {
                key,
                id,
                server,
                name,
                ..
            } => {
                format!("{key} {server} {name} {}", id.unwrap_or_default())
            }
            Message::CallEnd { key, outcome, .. } => format!("{key} {outcome:?}"),
            other => format!("{other:?}"),
        };
        reports
            .into_iter()
            .map(|report| describe(report).trim().to_owned())
            .collect()
    }

    #[test]
    fn answers_are_paired_by_typed_id_and_direction() {
        let found = reports(&[
            r#"<{"id":0,"result":{"serverInfo":{"name":"notes"}}}"#,
            r#">{"id":1,"method":"tools/call","params":{"name":"a","_meta":{"claudecode/toolUseId":"toolu_1"}}}"#,
            "> \u{feff}not json",
            ">\u{feff}[{\"id\":\"1\",\"method\":\"tools\\/call\",\"params\":{\"name\":\"b\"}}]\r\n",
            r#"<{"id":1,"method":"roots/list"}"#,
            r#">{"id":1,"result":{}}"#,
            r#"<{"id":"1","result":{"isError":true}}"#,
            r#"<{"id":1,"result":{},"error":null}"#,
        ]);
        assert_eq!(found, ["1 notes a toolu_1", "2 notes b", "2 Error", "1 Ok"]);
    }

    #[test]
    fn lax_json_is_read_and_the_unreadable_is_counted() {
        let lax = r#"{"a":[NaN,-Infinity],"b":"NaN \" \ud800 \ud83d\ude00 \\ud800"}"#;
        assert_eq!(
            strict(lax.into()),
            r#"{"a":[null,null],"b":"NaN \" \ufffd \ud83d\ude00 \\ud800"}"#
        );
        let found = reports(&[
            r#">{"id":1,"method":"tools/call","params":{"name":"a","arguments":{"x":NaN}}}"#,
            r#">{"method":"tools/call","#,
        ]);
        assert_eq!(
            found,
            ["1 program a", "Dropped { time: 0, count: 1 }", "1 Lost"]
        );
    }

    #[test]
    fn every_way_of_ending_is_reported() {
        let call = |id: u8| {
            format!(
                r#">{{"id":0,"id":{id},"method":"tools/call","params":{{"name":"a","arguments":"\ud800"}}}}"#
            )
        };
        let cancel = r#">{"method":"notifications/cancelled","params":{"requestId":1}}"#;
        let found = reports(&[
            &call(1),
            &call(2),
            &call(3),
            cancel,
            r#"<{"id":2,"error":{"code":1}}"#,
            r#"<{"id":1,"result":{}}"#,
        ]);
        assert_eq!(found[3..], ["1 Cancelled", "2 Error", "3 Lost"]);
    }

    #[test]
    fn an_answer_too_long_to_parse_still_ends_its_call() {
        let ends: [(&[u8], &[u8]); 2] = [
            (br#"{"jsonrpc":"2.0","id":7,"result":{"#, b"}}\n"),
            (br#"{"result":{"#, b"},\"jsonrpc\":\"2.0\",\"id\":7}\n"),
        ];
        for (head, tail) in ends {
            let mut session = McpSession::new(None, "program".into());
            session.handle_client_line(McpLine::Whole(br#"{"id":7,"method":"tools/call"}"#), 0);
            assert_eq!(
                session.handle_server_line(McpLine::TooLong { head, tail }, 0),
                [Message::CallEnd {
                    time: 0,
                    key: 1,
                    outcome: Outcome::Ok
                }]
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn every_call_ends_once(lines in prop::collection::vec(
            r#"[<>]\[?\{("id":(1|2|"1"|null),)?("method":"(tools/call|notifications/cancelled)",)?"(params|result)":\{("requestId":1)?\}\}\]?"#,
            0..30,
        )) {
            let found = reports(&lines.iter().map(String::as_str).collect::<Vec<_>>());
            let keys = |is_start: bool| {
                let reports = found.iter().filter(|report| report.contains("program") == is_start && !report.starts_with("Dropped"));
                let mut keys: Vec<_> = reports.map(|report| report.split(' ').next()).collect();
                keys.sort();
                keys
            };
            prop_assert_eq!(keys(true), keys(false));
        }
    }
}
