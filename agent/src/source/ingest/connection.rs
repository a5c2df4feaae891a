//! What the messages of one tap come to.

use std::io::Read;
use std::os::unix::net::UnixStream;

use foldhash::HashMap;
use sandtrail_common::ingest::{Message, Outcome};

use super::call_ids::CallIdAllocator;
use super::{NAME_MAX, Report};
use crate::event::text::head;
use crate::event::{
    Event, GapReason, Kind, Policy, ProcessId, Source, Status, Time, Tool, TraceParent, Trust,
    milliseconds,
};
use crate::source::{Claim, Seat, ServerId, arguments};

const OPEN_CALLS_MAX: usize = 256;

pub struct TapConnection {
    number: u64,
    pub stream: UnixStream,
    process: Option<ProcessId>,
    pub trust: Trust,
    pub line: Vec<u8>,
    open: HashMap<u64, (Time, Tool)>,
    pub is_handed_over: bool,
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
        }
    }

    /// `to_time` gives the time to believe for one that the sender states.
    pub fn handle(
        &mut self,
        message: Message,
        call_ids: &mut CallIdAllocator,
        to_time: impl Fn(u64) -> Time,
        out: &mut Vec<Report>,
    ) {
        match message {
            Message::Hello { .. } if self.trust == Trust::Sandbox => out.extend(
                self.process
                    .take()
                    .map(|tap| Report::Tap(ServerId(self.number), tap)),
            ),
            Message::Server { pid } if self.trust == Trust::Host => out.extend(
                self.process
                    .map(|bridge| Report::Server(ServerId(self.number), bridge.pid, pid)),
            ),
            Message::Hello { .. } | Message::Server { .. } | Message::Inference { .. } => {}
            Message::CallDenied {
                time,
                key,
                rule,
                reason,
            } => {
                let (rule, reason) = (
                    Some(head(&rule, NAME_MAX).into()),
                    Some(head(&reason, 8 * NAME_MAX).into()),
                );
                let (policy, tool) = (
                    Policy {
                        rule,
                        reason,
                        ..Policy::default()
                    },
                    self.open.get(&key).map(|(_, tool)| tool.clone()),
                );
                let decision = Event::new(to_time(time), Kind::PolicyDecision, Source::Mcp);
                out.push(
                    decision
                        .with(|detail| (detail.policy, detail.tool) = (Some(policy), tool))
                        .into(),
                );
                self.end_call(key, to_time(time), Status::Denied, out);
            }
            Message::Health {
                time,
                server,
                complaint,
            } => {
                let (part, complaint) = (
                    format!("server {}", head(&server, NAME_MAX)),
                    complaint.map(|it| head(&it, 8 * NAME_MAX).into()),
                );
                out.push(
                    Event {
                        source: Source::Mcp,
                        ..Event::health(to_time(time), &part, complaint)
                    }
                    .into(),
                );
            }
            Message::CallStart { time, .. } if self.open.len() >= OPEN_CALLS_MAX => {
                out.push(self.gap(to_time(time), GapReason::TableFull, 1));
            }
            Message::CallStart {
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
                let truncated = arguments::fit(&mut arguments)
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
            Message::CallEnd { time, key, outcome } => {
                let status = match outcome {
                    Outcome::Ok => Status::Ok,
                    Outcome::Error => Status::Error,
                    Outcome::Cancelled => Status::Cancelled,
                    Outcome::Lost => Status::Lost,
                };
                self.end_call(key, to_time(time), status, out);
            }
            Message::Event { time, event } => {
                let claim = serde_json::from_value(event)
                    .ok()
                    .and_then(|event| self.validate_event(event, to_time(time)));
                out.push(claim.map_or_else(
                    || self.gap(to_time(time), GapReason::BadLine, 1),
                    |it| Report::Claim(Box::new(it)),
                ));
            }
            Message::Dropped { time, count } => {
                out.push(self.gap(to_time(time), GapReason::TapDropped, count))
            }
        }
    }

    fn end_call(&mut self, key: u64, time: Time, status: Status, out: &mut Vec<Report>) {
        if let Some((start, tool)) = self.open.remove(&key) {
            let tool = Tool {
                status: Some(status),
                duration_ms: Some(milliseconds(time.since(start))),
                ..tool
            };
            out.push(self.call_report(time.max(start), Kind::ToolEnd, tool));
        }
    }

    /// Takes only what such a sender can know.
    fn validate_event(&self, event: Event, time: Time) -> Option<Claim> {
        let (kind, source, detail) = (event.kind, event.source, event.detail?);
        let mut claim = match (source, kind) {
            (Source::Hook, Kind::ToolStart | Kind::ToolEnd) => Claim::tool(
                time,
                kind,
                source,
                Tool {
                    trust: self.trust,
                    alias: None,
                    ..detail.tool?
                },
            ),
            (Source::Mcp, Kind::ToolDefine) => {
                let Tool {
                    name,
                    server,
                    description,
                    annotations,
                    definition,
                    digest,
                    truncated,
                    ..
                } = detail.tool?;
                let named = Tool {
                    name,
                    server,
                    trust: self.trust,
                    truncated,
                    ..Tool::default()
                };
                Claim::tool(
                    time,
                    kind,
                    source,
                    Tool {
                        description,
                        annotations,
                        definition,
                        digest,
                        ..named
                    },
                )
            }
            _ => return None,
        };
        claim.fit();
        Some(claim)
    }

    pub fn close(&mut self, now: Time, out: &mut Vec<Report>) {
        if !self.line.is_empty() {
            out.push(self.gap(now, GapReason::BadLine, 1));
        } else if (&self.stream).read(&mut [0]).is_ok_and(|unread| unread > 0) {
            out.push(Event::gap(now, Source::Mcp, GapReason::TapDropped, None).into());
        }
        for key in self.open.keys().copied().collect::<Vec<_>>() {
            self.end_call(key, now, Status::Lost, out);
        }
    }

    fn call_report(&self, time: Time, kind: Kind, tool: Tool) -> Report {
        let (seat, numbering) = (
            Seat::Server(ServerId(self.number)),
            tool.call.starts_with(CallIdAllocator::PREFIX).then_some(0),
        );
        Report::Claim(Box::new(Claim {
            seat,
            numbering,
            ..Claim::tool(time, kind, Source::Mcp, tool)
        }))
    }

    pub fn gap(&self, time: Time, reason: GapReason, count: u64) -> Report {
        Event::gap(time, Source::Mcp, reason, Some(count)).into()
    }
}
