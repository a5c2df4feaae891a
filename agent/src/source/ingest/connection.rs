//! Turns the messages of one tap into reports for the collector.

use std::io::Read;
use std::os::unix::net::UnixStream;

use foldhash::HashMap;
use sandtrail_common::ingest::{IngestMessage, ToolCallOutcome};

use super::call_ids::CallIdAllocator;
use super::{IngestReport, NAME_MAX};
use crate::event::text::head;
use crate::event::{
    Event, GapReason, Kind, Policy, ProcessId, Source, Status, Time, Tool, TraceParent, Trust,
    milliseconds,
};
use crate::source::{BridgePort, Claim, Executor, ServerId, arguments};

const OPEN_CALLS_MAX: usize = 256;
/// The longest reason for a denial, or for a server being unhealthy.
const REASON_MAX: usize = 8 * NAME_MAX;

pub struct TapConnection {
    number: u64,
    pub stream: UnixStream,
    process: Option<ProcessId>,
    pub trust: Trust,
    /// The part of the current line that has arrived.
    pub line: Vec<u8>,
    /// Calls that have not ended, with their start times, by the tap's key.
    open: HashMap<u64, (Time, Tool)>,
    /// The sender is an inference hook, and another thread reads the rest.
    pub is_handed_over: bool,
    /// Where the sender listens, if it is a bridge on the host.
    pub bridge_port: Option<u16>,
}

impl TapConnection {
    pub fn new(
        number: u64,
        stream: UnixStream,
        process: Option<ProcessId>,
        trust: Trust,
    ) -> TapConnection {
        TapConnection {
            number,
            stream,
            process,
            trust,
            line: Vec::new(),
            open: HashMap::default(),
            is_handed_over: false,
            bridge_port: None,
        }
    }

    /// `to_time` converts a timestamp that the sender gave into one that can be trusted.
    pub fn handle(
        &mut self,
        message: IngestMessage,
        call_ids: &mut CallIdAllocator,
        to_time: impl Fn(u64) -> Time,
        out: &mut Vec<IngestReport>,
    ) {
        match message {
            IngestMessage::Hello { .. } if self.trust == Trust::Sandbox => {
                if let Some(tap) = self.process.take() {
                    out.push(IngestReport::Tap(ServerId(self.number), tap));
                }
            }
            IngestMessage::Server { pid } if self.trust == Trust::Host => {
                if let Some(bridge) = self.process {
                    out.push(IngestReport::Server(ServerId(self.number), bridge.pid, pid));
                }
            }
            IngestMessage::Hello { bridge_port, .. } => self.bridge_port = bridge_port,
            IngestMessage::Server { .. } | IngestMessage::Inference { .. } => {}
            IngestMessage::CallDenied {
                time,
                key,
                rule,
                reason,
            } => self.deny_call(key, to_time(time), &rule, &reason, out),
            IngestMessage::Health {
                time,
                server,
                complaint,
            } => {
                let part = format!("server {}", head(&server, NAME_MAX));
                let complaint = complaint.map(|text| head(&text, REASON_MAX).into());
                let mut event = Event::health(to_time(time), &part, complaint);
                event.source = Source::Mcp;
                out.push(event.into());
            }
            IngestMessage::CallStart { time, .. } if self.open.len() >= OPEN_CALLS_MAX => {
                out.push(self.gap(to_time(time), GapReason::TableFull, 1));
            }
            IngestMessage::CallStart {
                time,
                key,
                id,
                traceparent,
                server,
                name,
                mut arguments,
                truncated,
            } => {
                let time = to_time(time);
                self.end_call(key, time, Status::Lost, out);
                let tool = Tool {
                    call: call_ids.allocate(id),
                    name: head(&name, NAME_MAX).into(),
                    server: Some(head(&server, NAME_MAX).into()),
                    trust: self.trust,
                    ..Tool::default()
                };
                self.open.insert(key, (time, tool.clone()));
                let truncated = arguments::truncate(&mut arguments)
                    || truncated
                    || name.len().max(server.len()) > NAME_MAX;
                let traceparent = traceparent.filter(|it| TraceParent::parse(it).is_some());
                out.push(self.call_report(
                    time,
                    Kind::ToolStart,
                    Tool {
                        arguments,
                        truncated,
                        traceparent,
                        ..tool
                    },
                ));
            }
            IngestMessage::CallEnd { time, key, outcome } => {
                let status = match outcome {
                    ToolCallOutcome::Ok => Status::Ok,
                    ToolCallOutcome::Error => Status::Error,
                    ToolCallOutcome::Cancelled => Status::Cancelled,
                    ToolCallOutcome::Lost => Status::Lost,
                };
                self.end_call(key, to_time(time), status, out);
            }
            IngestMessage::Event { time, event } => {
                let claim = serde_json::from_value(event)
                    .ok()
                    .and_then(|event| self.validate_event(event, to_time(time)));
                out.push(match claim {
                    Some(claim) => IngestReport::Claim(Box::new(claim)),
                    None => self.gap(to_time(time), GapReason::BadLine, 1),
                });
            }
            IngestMessage::Dropped { time, count } => {
                out.push(self.gap(to_time(time), GapReason::TapDropped, count))
            }
        }
    }

    fn deny_call(
        &mut self,
        key: u64,
        time: Time,
        rule: &str,
        reason: &str,
        out: &mut Vec<IngestReport>,
    ) {
        let policy = Policy {
            rule: Some(head(rule, NAME_MAX).into()),
            reason: Some(head(reason, REASON_MAX).into()),
            ..Policy::default()
        };
        let tool = self.open.get(&key).map(|(_, tool)| tool.clone());
        let decision = Event::new(time, Kind::PolicyDecision, Source::Mcp).with(|detail| {
            detail.policy = Some(policy);
            detail.tool = tool;
        });
        out.push(decision.into());
        self.end_call(key, time, Status::Denied, out);
    }

    fn end_call(&mut self, key: u64, time: Time, status: Status, out: &mut Vec<IngestReport>) {
        if let Some((start, tool)) = self.open.remove(&key) {
            let tool = Tool {
                status: Some(status),
                duration_ms: Some(milliseconds(time.since(start))),
                ..tool
            };
            out.push(self.call_report(time.max(start), Kind::ToolEnd, tool));
        }
    }

    /// Accepts only the kinds of event, and the fields, that a hook or a tap can know.
    fn validate_event(&self, event: Event, time: Time) -> Option<Claim> {
        let detail = event.detail?;
        if (event.source, event.kind) == (Source::Hook, Kind::TurnStart) {
            let mut claim = Claim::turn(time, Source::Hook, detail.turn?.prompt?);
            claim.truncate();
            return Some(claim);
        }
        let sent = detail.tool?;
        let tool = match (event.source, event.kind) {
            (Source::Hook, Kind::ToolStart | Kind::ToolEnd) => Tool {
                trust: self.trust,
                alias: None,
                ..sent
            },
            (Source::Mcp, Kind::ToolDefine) => Tool {
                name: sent.name,
                server: sent.server,
                description: sent.description,
                annotations: sent.annotations,
                definition: sent.definition,
                digest: sent.digest,
                truncated: sent.truncated,
                trust: self.trust,
                ..Tool::default()
            },
            _ => return None,
        };
        let mut claim = Claim::tool(time, event.kind, event.source, tool);
        claim.truncate();
        Some(claim)
    }

    /// Ends the open calls as lost, and leaves a gap for any input that was not read.
    pub fn close(&mut self, now: Time, out: &mut Vec<IngestReport>) {
        if !self.line.is_empty() {
            out.push(self.gap(now, GapReason::BadLine, 1));
        } else if (&self.stream).read(&mut [0]).is_ok_and(|unread| unread > 0) {
            out.push(Event::gap(now, Source::Mcp, GapReason::TapDropped, None).into());
        }
        for key in self.open.keys().copied().collect::<Vec<_>>() {
            self.end_call(key, now, Status::Lost, out);
        }
    }

    fn call_report(&self, time: Time, kind: Kind, tool: Tool) -> IngestReport {
        let id_scheme = tool.call.starts_with(CallIdAllocator::PREFIX).then_some(0);
        IngestReport::Claim(Box::new(Claim {
            executor: Executor::McpServer(ServerId(self.number)),
            bridge_port: self.bridge_port.map(BridgePort::Known),
            id_scheme,
            ..Claim::tool(time, kind, Source::Mcp, tool)
        }))
    }

    pub fn gap(&self, time: Time, reason: GapReason, count: u64) -> IngestReport {
        Event::gap(time, Source::Mcp, reason, Some(count)).into()
    }
}
