//! What every source but the kernel gives: an event on somebody's word.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use super::arguments;
use crate::event::text::head;
use crate::event::{Event, Inference, Kind, Source, Time, Tool, TraceParent};
use crate::hash::fingerprint;

/// Of an id, a tool, a server, a model or a rule.
const NAME_MAX: usize = 128;
/// Of a message, a reason, a path or a URL.
const TEXT_MAX: usize = 4096;
const CALLS_MAX: usize = 256;
const DESCRIPTION_MAX: usize = 64 * 1024;
const DEFINITION_MAX: usize = 128 * 1024;

/// One MCP server, as one tap sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ServerId(pub u64);

/// Who runs a call, as far as its source can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Seat {
    Agent,
    /// The child of a tap.
    Server(ServerId),
    /// A server behind someone else's bridge, which the sandbox reaches over TCP.
    Bridge,
}

/// Whose record it is, as far as it says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub sandbox: Option<Arc<str>>,
    pub sandbox_id: Option<Arc<str>>,
    /// The id of the agent's conversation.
    pub session: Option<Arc<str>>,
    /// The client's and the proxy's end of the connection that a request came over.
    pub connection: Option<(SocketAddr, SocketAddr)>,
}

impl Address {
    pub fn of(sandbox: Option<String>) -> Address {
        let plain = |name: String| head(&name, NAME_MAX).replace(char::is_control, "?").into();
        Address {
            sandbox: sandbox.filter(|name| !name.is_empty()).map(plain),
            ..Address::default()
        }
    }
}

/// The id of a record that has none of its own. Such ids sort by time, which makes them cheap to index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordId {
    pub milliseconds: i64,
    pub content: u64,
    pub is_second_form: bool,
}

impl RecordId {
    pub fn parse(id: &str) -> Option<RecordId> {
        let (milliseconds, rest) = id.split_once('-')?;
        Some(RecordId {
            milliseconds: i64::from_str_radix(milliseconds, 16).ok()?,
            content: u64::from_str_radix(rest.trim_end_matches('j'), 16).ok()?,
            is_second_form: rest.ends_with('j'),
        })
    }

    /// The ids that it could have in the other form, which is stamped a moment apart.
    pub fn in_other_form(self) -> [RecordId; 5] {
        let other = RecordId {
            is_second_form: !self.is_second_form,
            ..self
        };
        [0, -1, 1, -2, 2].map(|apart| RecordId {
            milliseconds: self.milliseconds.saturating_add(apart),
            ..other
        })
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{:x}-{:x}{}",
            self.milliseconds,
            self.content,
            if self.is_second_form { "j" } else { "" }
        )
    }
}

#[derive(Clone, Debug)]
pub struct Claim {
    pub event: Event,
    pub seat: Seat,
    pub address: Address,
    /// If the call's id means nothing to other sources: which of its source's ways of numbering calls it is from.
    pub numbering: Option<u8>,
    /// A fingerprint of the id or of the task of the subagent that this call starts.
    pub starts: Option<u64>,
    /// The same two, of the subagent that makes this call.
    pub made_by: [Option<u64>; 2],
}

impl Claim {
    pub fn new(event: Event) -> Claim {
        Claim {
            event,
            seat: Seat::Agent,
            address: Address::default(),
            numbering: None,
            starts: None,
            made_by: [None; 2],
        }
    }

    pub fn tool(time: Time, kind: Kind, source: Source, tool: Tool) -> Claim {
        Claim::new(Event::new(time, kind, source).with(|detail| detail.tool = Some(tool)))
    }

    pub fn inference(time: Time, kind: Kind, source: Source, inference: Inference) -> Claim {
        Claim::new(Event::new(time, kind, source).with(|detail| detail.inference = Some(inference)))
    }

    /// Cuts every part down to its limit.
    pub fn fit(&mut self) {
        let Some(detail) = &mut self.event.detail else {
            return;
        };
        let mut is_cut = false;
        let mut cut = |text: &mut String, limit: usize| {
            is_cut |= text.len() > limit;
            text.truncate(head(text, limit).len());
        };
        if let Some(inference) = &mut detail.inference {
            let names = [
                &mut inference.model,
                &mut inference.provider,
                &mut inference.response_id,
                &mut inference.host,
                &mut inference.error,
            ];
            names
                .into_iter()
                .flatten()
                .chain([&mut inference.id])
                .for_each(|name| cut(name, NAME_MAX));
            inference
                .traceparent
                .take_if(|it| TraceParent::parse(it).is_none());
            inference.calls.truncate(CALLS_MAX);
            for call in &mut inference.calls {
                shorten(call);
            }
        }
        if let Some(policy) = &mut detail.policy {
            [&mut policy.rule, &mut policy.engine, &mut policy.method]
                .into_iter()
                .flatten()
                .for_each(|it| cut(it, NAME_MAX));
            [&mut policy.reason, &mut policy.program, &mut policy.url]
                .into_iter()
                .flatten()
                .for_each(|it| cut(it, TEXT_MAX));
        }
        detail
            .net
            .iter_mut()
            .flat_map(|net| &mut net.host)
            .for_each(|host| cut(host, 2 * NAME_MAX));
        detail
            .health
            .iter_mut()
            .flat_map(|health| health.reason.iter_mut().chain([&mut health.part]))
            .for_each(|it| cut(it, TEXT_MAX));
        if let Some(log) = &mut detail.log {
            log.class
                .iter_mut()
                .chain([&mut log.id])
                .for_each(|name| cut(name, NAME_MAX));
            if let Some(message) = &mut log.message {
                cut(message, TEXT_MAX);
            }
            log.truncated |= is_cut;
        }
        if let Some(tool) = &mut detail.tool {
            for name in tool.server.iter_mut().chain(&mut tool.inference) {
                tool.truncated |= name.len() > NAME_MAX;
                name.truncate(head(name, NAME_MAX).len());
            }
            for name in [&mut tool.call, &mut tool.name]
                .into_iter()
                .chain(&mut tool.parent)
                .chain(&mut tool.alias)
            {
                tool.truncated |= shorten(name);
            }
            tool.traceparent
                .take_if(|it| TraceParent::parse(it).is_none());
            tool.truncated |= arguments::fit(&mut tool.arguments);
            // All of a definition must fit in one message.
            for part in [&mut tool.annotations, &mut tool.definition] {
                tool.truncated |= arguments::truncate_to(part, DEFINITION_MAX);
            }
            for (text, limit) in [
                (&mut tool.description, DESCRIPTION_MAX),
                (&mut tool.digest, NAME_MAX),
            ] {
                tool.truncated |= text.as_ref().is_some_and(|text| text.len() > limit);
                if let Some(text) = text {
                    text.truncate(head(text, limit).len());
                }
            }
        }
    }
}

/// Names that differ only in what is cut off still differ.
fn shorten(name: &mut Arc<str>) -> bool {
    let is_long = name.len() > NAME_MAX;
    if is_long {
        *name = format!(
            "{}~{:016x}",
            head(name, NAME_MAX - 17),
            fingerprint(&[name.as_bytes()])
        )
        .into();
    }
    is_long
}
