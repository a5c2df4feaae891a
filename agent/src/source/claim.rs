//! A claim: an event that a tap, hook, proxy or log reports, which the kernel did not observe.

use std::net::SocketAddr;

use std::sync::Arc;

use super::limits::NAME_MAX;
use crate::event::text::head;
use crate::event::{Event, Inference, Kind, Source, Status, Time, Tool, Turn};

/// Identifies one MCP server behind one tap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ServerId(pub u64);

/// Who executes a call, as far as its source can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Executor {
    Agent,
    /// An MCP server that a tap started.
    McpServer(ServerId),
    /// A server behind someone else's bridge, which the sandbox reaches over TCP.
    Bridge,
}

/// The sandbox, conversation and connection that a record says it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimAddress {
    pub sandbox: Option<Arc<str>>,
    pub sandbox_id: Option<Arc<str>>,
    /// The id of the agent's conversation.
    pub session: Option<Arc<str>>,
    /// The client's and the proxy's end of the connection that a request came over.
    pub connection: Option<(SocketAddr, SocketAddr)>,
}

impl ClaimAddress {
    pub fn for_sandbox(sandbox: Option<String>) -> ClaimAddress {
        let plain = |name: String| head(&name, NAME_MAX).replace(char::is_control, "?").into();
        ClaimAddress {
            sandbox: sandbox.filter(|name| !name.is_empty()).map(plain),
            ..ClaimAddress::default()
        }
    }
}

/// The model request in which a proxy has found a turn.
#[derive(Clone, Debug)]
pub struct TurnRequest {
    /// Its `inference.id`.
    pub id: String,
    /// It holds no earlier reply.
    pub opens_conversation: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BridgePort {
    Known(u16),
    /// The bridge's log does not say.
    Unknown,
}

/// A reported event, with what is needed to route it and to merge it with duplicates.
#[derive(Clone, Debug)]
pub struct Claim {
    pub event: Event,
    pub executor: Executor,
    /// Where the bridge that reports this call listens.
    pub bridge_port: Option<BridgePort>,
    pub address: ClaimAddress,
    /// Set if the call's id is private to its source, and so cannot be compared with the ids of
    /// other sources. The number says which of the source's id schemes it is from.
    pub id_scheme: Option<u8>,
    /// A fingerprint of the id or of the task of the subagent that this call starts.
    pub starts_subagent: Option<u64>,
    /// Fingerprints of the id and of the task of the subagent that makes this call.
    pub made_by_subagent: [Option<u64>; 2],
    pub turn_request: Option<TurnRequest>,
    /// Its source was told to store prompts and preambles.
    pub keeps_prompts: bool,
}

impl Claim {
    pub fn new(event: Event) -> Claim {
        Claim {
            event,
            executor: Executor::Agent,
            bridge_port: None,
            address: ClaimAddress::default(),
            id_scheme: None,
            starts_subagent: None,
            made_by_subagent: [None; 2],
            turn_request: None,
            keeps_prompts: false,
        }
    }

    pub fn tool(time: Time, kind: Kind, source: Source, tool: Tool) -> Claim {
        Claim::new(Event::new(time, kind, source).with(|detail| detail.tool = Some(tool)))
    }

    /// The end of a call that the model's provider ran.
    pub fn hosted_end(time: Time, source: Source, call: Arc<str>, status: Status) -> Claim {
        let tool = Tool {
            call,
            hosted: true,
            status: Some(status),
            ..Tool::default()
        };
        Claim::tool(time, Kind::ToolEnd, source, tool)
    }

    /// The user has spoken. The turn is numbered later, and its prompt is stored only on request.
    pub fn turn(time: Time, source: Source, prompt: String) -> Claim {
        let turn = Turn {
            prompt: Some(prompt).filter(|text| !text.is_empty()),
            ..Turn::default()
        };
        Claim::new(
            Event::new(time, Kind::TurnStart, source).with(|detail| detail.turn = Some(turn)),
        )
    }

    pub fn inference(time: Time, kind: Kind, source: Source, inference: Inference) -> Claim {
        Claim::new(Event::new(time, kind, source).with(|detail| detail.inference = Some(inference)))
    }
}
