//! Finds the tool calls in an MCP conversation, and pairs each with its response.

use std::sync::LazyLock;

use regex::bytes::Regex;
use sandtrail_common::ingest::{IngestMessage, ToolCallOutcome};
use serde_json::Value;
use serde_json::value::RawValue;

use super::deferred::{self, DeferredCalls};
use super::definitions::ToolDefinitions;
use super::header_params::HeaderParams;
use super::lines::McpLine;
use super::policy::Denial;
use crate::agents;
use crate::event::text::head;
use crate::source::arguments;
use crate::source::json::{LazyObject, to_standard_json};

/// With this many unanswered calls, a new one ends the oldest as lost, and leaves a gap.
const OPEN_MAX: usize = 256;
const NAME_MAX: usize = 1024;

/// The id of an answer, at the start or at the end of a message too long to parse.
static OVERSIZED_ID_PATTERNS: LazyLock<[Option<Regex>; 2]> = LazyLock::new(|| {
    let version = r#""jsonrpc"\s*:\s*"2\.0""#;
    let id = r#""id"\s*:\s*(-?[0-9]+|"[^"\\]*")"#;
    let first = format!(
        r#"(?-u)^\s*\{{\s*(?:{version}\s*,\s*)?{id}\s*,\s*(?:{version}\s*,\s*)?"(?:result|error)""#
    );
    [first, format!(r"(?-u){id}\s*(?:,\s*{version}\s*)?\}}\s*$")]
        .map(|pattern| Regex::new(&pattern).ok())
});

#[derive(Clone, Copy)]
enum AwaitedResponse {
    /// To a call: its key in reports, and [`deferred::identity_of`] it.
    Call { key: u64, identity: u64 },
    /// To `tasks/result` or `tasks/cancel`, either of which ends the task.
    Task { task: u64, is_cancel: bool },
}

pub struct McpSession {
    server: String,
    /// The user gave the name, so the server's own does not replace it.
    has_user_name: bool,
    /// Unanswered requests by their JSON-RPC ids, where 1 is not "1". The oldest is first.
    open: Vec<(Value, AwaitedResponse)>,
    deferred: DeferredCalls,
    pub header_params: HeaderParams,
    last_key: u64,
    definitions: ToolDefinitions,
}

impl McpSession {
    pub fn new(name: Option<String>, program: String) -> McpSession {
        McpSession {
            has_user_name: name.is_some(),
            server: name.unwrap_or(program),
            open: Vec::new(),
            deferred: DeferredCalls::default(),
            header_params: HeaderParams::new(),
            last_key: 0,
            definitions: ToolDefinitions::new(),
        }
    }

    pub fn handle_client_line(&mut self, line: McpLine, time: u64) -> Vec<IngestMessage> {
        let McpLine::Whole(bytes) = line else {
            return vec![IngestMessage::Dropped { time, count: 1 }];
        };
        let mut reports = Vec::new();
        let text = to_standard_json(String::from_utf8_lossy(bytes));
        let messages = parse_messages(&text);
        // A more lenient server might find a call in a line that we cannot parse.
        if messages.is_empty() && text.contains("tools") {
            reports.push(IngestMessage::Dropped { time, count: 1 });
        }
        for message in messages {
            match message.get::<String>("method").as_deref() {
                Some("tools/call") => self.start(&message, time, &mut reports),
                Some(method @ ("tasks/result" | "tasks/cancel")) if self.open.len() < OPEN_MAX => {
                    let is_cancel = method == "tasks/cancel";
                    let task = deferred::task_of(&message.object("params"));
                    let awaited = task.map(|task| AwaitedResponse::Task { task, is_cancel });
                    self.open.extend(message.get("id").zip(awaited));
                }
                Some("notifications/cancelled") => {
                    reports.extend(self.end(
                        message.object("params").get("requestId"),
                        time,
                        ToolCallOutcome::Cancelled,
                    ));
                }
                _ => {}
            }
        }
        reports
    }

    pub fn handle_server_line(&mut self, line: McpLine, time: u64) -> Vec<IngestMessage> {
        let bytes = match line {
            McpLine::Whole(bytes) => bytes,
            McpLine::TooLong { head, tail } => {
                let id = id_of_oversized(head, tail);
                return vec![
                    self.end(id, time, ToolCallOutcome::Ok)
                        .unwrap_or(IngestMessage::Dropped { time, count: 1 }),
                ];
            }
        };
        let mut reports = Vec::new();
        let text = to_standard_json(String::from_utf8_lossy(bytes));
        for message in parse_messages(&text) {
            // The server numbers its own requests, and may use an id that the client has open.
            if message.raw("method").is_none() {
                self.handle_response(&message, time, &mut reports);
            } else {
                reports.extend(self.end_finished_task(&message.object("params"), time));
            }
        }
        reports
    }

    fn handle_response(
        &mut self,
        response: &LazyObject,
        time: u64,
        reports: &mut Vec<IngestMessage>,
    ) {
        let result = response.object("result");
        if !self.has_user_name
            && let Some(name) = server_name(&result)
        {
            self.server = head(&name, NAME_MAX).to_owned();
        }
        let has_error = response.raw("error").is_some_and(|error| error != "null");
        let outcome = if has_error || result.get("isError") == Some(true) {
            ToolCallOutcome::Error
        } else {
            ToolCallOutcome::Ok
        };
        match self.take_awaited(response.get("id")) {
            Some(AwaitedResponse::Call { key, identity }) => {
                if !self.deferred.defer(key, identity, &result) {
                    reports.push(IngestMessage::CallEnd { time, key, outcome });
                }
            }
            Some(AwaitedResponse::Task {
                is_cancel: true, ..
            }) if has_error => {}
            Some(AwaitedResponse::Task { task, is_cancel }) => {
                let outcome = if is_cancel {
                    ToolCallOutcome::Cancelled
                } else {
                    outcome
                };
                let key = self.deferred.end_task(task);
                reports.extend(key.map(|key| IngestMessage::CallEnd { time, key, outcome }));
            }
            None => self.learn_tools(&result, time, reports),
        }
        reports.extend(self.end_finished_task(&result, time));
    }

    fn end_finished_task(&mut self, state: &LazyObject, time: u64) -> Option<IngestMessage> {
        let (key, outcome) = self.deferred.update(state)?;
        Some(IngestMessage::CallEnd { time, key, outcome })
    }

    fn learn_tools(&mut self, result: &LazyObject, time: u64, reports: &mut Vec<IngestMessage>) {
        self.header_params.learn(result);
        for definition in self.definitions.changed(result, &self.server) {
            if let Ok(event) = serde_json::to_value(definition) {
                reports.push(IngestMessage::Event { time, event });
            }
        }
    }

    /// Reports a client's message that was not passed on.
    pub fn report_denial(
        &mut self,
        message: &str,
        denial: &Denial,
        time: u64,
    ) -> Vec<IngestMessage> {
        let mut reports = Vec::new();
        let mut key = 0;
        if denial.tool.is_some()
            && let Some(request) = LazyObject::parse(message)
        {
            // The call is not added to `open`, since its id may be that of another open call.
            reports.push(self.call_start(&request, time));
            key = self.last_key;
        }
        reports.push(IngestMessage::CallDenied {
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
    pub fn close(&mut self, time: u64) -> Vec<IngestMessage> {
        let mut reports = self.abandon_awaiting(time);
        let mut keys = self.deferred.take_tasks();
        for (_, awaited) in self.open.drain(..) {
            if let AwaitedResponse::Call { key, .. } = awaited {
                keys.push(key);
            }
        }
        let outcome = ToolCallOutcome::Lost;
        reports.extend(
            keys.into_iter()
                .map(|key| IngestMessage::CallEnd { time, key, outcome }),
        );
        reports
    }

    fn abandon_awaiting(&mut self, time: u64) -> Vec<IngestMessage> {
        let outcome = ToolCallOutcome::Cancelled;
        let keys = self.deferred.abandon_awaiting().into_iter();
        keys.map(|key| IngestMessage::CallEnd { time, key, outcome })
            .collect()
    }

    fn start(&mut self, request: &LazyObject, time: u64, reports: &mut Vec<IngestMessage>) {
        let id: Option<Value> = request.get("id");
        // If the client reuses an id, the earlier call's response cannot be recognised.
        reports.extend(self.end(id.clone(), time, ToolCallOutcome::Lost));
        if self.open.len() >= OPEN_MAX {
            let oldest = self.open[0].0.clone();
            reports.extend(self.end(Some(oldest), time, ToolCallOutcome::Lost));
            reports.push(IngestMessage::Dropped { time, count: 1 });
        }

        let params = request.object("params");
        let key = self.deferred.resume(&params).unwrap_or_else(|| {
            reports.extend(self.abandon_awaiting(time));
            reports.push(self.call_start(request, time));
            self.last_key
        });
        let identity = deferred::identity_of(&params);
        match id {
            Some(id) => self
                .open
                .push((id, AwaitedResponse::Call { key, identity })),
            // A notification gets no answer.
            None => reports.push(IngestMessage::CallEnd {
                time,
                key,
                outcome: ToolCallOutcome::Lost,
            }),
        }
    }

    fn call_start(&mut self, request: &LazyObject, time: u64) -> IngestMessage {
        let params = request.object("params");
        let mut arguments = params.value("arguments");
        let truncated = arguments::truncate(&mut arguments);
        let short = |text: String| head(&text, NAME_MAX).to_owned();
        let meta = params.object("_meta");
        self.last_key += 1;
        IngestMessage::CallStart {
            time,
            key: self.last_key,
            id: agents::protocols()
                .find_map(|agent| meta.get(agent.mcp_call_id.as_ref()?))
                .map(short),
            traceparent: meta.text("traceparent").map(short),
            server: self.server.clone(),
            name: params.get("name").map(short).unwrap_or_default(),
            arguments,
            truncated,
        }
    }

    fn end(
        &mut self,
        id: Option<Value>,
        time: u64,
        outcome: ToolCallOutcome,
    ) -> Option<IngestMessage> {
        match self.take_awaited(id)? {
            AwaitedResponse::Call { key, .. } => {
                Some(IngestMessage::CallEnd { time, key, outcome })
            }
            AwaitedResponse::Task { .. } => None,
        }
    }

    fn take_awaited(&mut self, id: Option<Value>) -> Option<AwaitedResponse> {
        let index = self
            .open
            .iter()
            .position(|(open, _)| Some(open) == id.as_ref())?;
        Some(self.open.remove(index).1)
    }
}

/// The name that a server gives itself in a result.
fn server_name(result: &LazyObject) -> Option<String> {
    result.object("serverInfo").get("name").or_else(|| {
        result
            .object("_meta")
            .object("io.modelcontextprotocol/serverInfo")
            .get("name")
    })
}

/// Finds a response's id in the two ends of a message that is too long to parse.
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
fn parse_messages(line: &str) -> Vec<LazyObject<'_>> {
    let line = line.trim_start_matches('\u{feff}').trim_start();
    if line.starts_with('[') {
        let batch: Vec<&RawValue> = serde_json::from_str(line).unwrap_or_default();
        batch
            .into_iter()
            .filter_map(|message| LazyObject::parse(message.get()))
            .collect()
    } else {
        Vec::from_iter(LazyObject::parse(line))
    }
}

#[cfg(test)]
mod tests;
