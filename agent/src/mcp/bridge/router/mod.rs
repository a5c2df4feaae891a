//! Routes messages between many clients and one server. Clients' request ids and progress tokens
//! could collide, so they are replaced with unique keys, and restored in what the server sends.

mod from_client;
mod from_server;

use std::collections::BTreeMap;
use std::time::Instant;

use foldhash::HashMap;
use sandtrail_common::ingest::IngestMessage;
use serde_json::{Value, json};
use tokio::sync::mpsc::Sender;

pub use self::from_client::Dispatch;
use super::queue::ServerQueue;
use crate::clock;
use crate::mcp::TapReporter;
use crate::source::json::LazyObject;
use crate::source::mcp::header_params::HeaderParams;
use crate::source::mcp::lines::McpLine;
use crate::source::mcp::policy::Denial;
use crate::source::mcp::session::McpSession;
use crate::source::mcp::{ToolPolicy, rpc};

const SESSIONS_MAX: usize = 256;
const INITIALIZED: &str = "notifications/initialized";
/// The key of a handshake that is replayed after a restart. No client gets its response.
const REPLAY_KEY: u64 = 0;

/// A message on its way to a client.
pub enum ClientMessage {
    /// A notification, or a request of the server's.
    Interim(String),
    Response(String),
    /// The request was cancelled, and gets no answer.
    Cancelled,
}

/// Who a message is from, and where its answer goes.
#[derive(Clone)]
pub struct BridgeCaller {
    pub session: Option<String>,
    pub outbox: Sender<ClientMessage>,
    pub accepts_sse: bool,
}

impl BridgeCaller {
    fn is_same_client(&self, other: &BridgeCaller) -> bool {
        (self.session.is_some() && self.session == other.session)
            || self.outbox.same_channel(&other.outbox)
    }
}

struct PendingRequest {
    caller: BridgeCaller,
    /// The id and the progress token, as the client wrote them.
    id: String,
    token: Option<String>,
    method: String,
}

struct BridgeClient {
    /// The client's GET stream, if it has one open.
    stream: Option<Sender<ClientMessage>>,
    last_active: Instant,
    capabilities: Value,
}

/// The latest `initialize` exchange, kept for later clients and for restarts.
struct CachedHandshake {
    request: String,
    terms: HandshakeTerms,
    response: Option<String>,
    /// The server has been sent `notifications/initialized`.
    is_complete: bool,
}

#[derive(PartialEq)]
struct HandshakeTerms {
    protocol_version: Option<Value>,
    capabilities: Option<Value>,
}

pub struct BridgeRouter {
    pub is_closing: bool,
    /// A client is waiting for the server's first start.
    pub has_waiting_client: bool,
    pub reporter: Option<TapReporter>,
    /// `None` while the server is not running.
    to_server: Option<ServerQueue>,
    has_crashed: bool,
    session: McpSession,
    policy: ToolPolicy,
    requests: BTreeMap<u64, PendingRequest>,
    last_key: u64,
    clients: HashMap<String, BridgeClient>,
    handshake: Option<CachedHandshake>,
    /// Holds the queue to a restarted server until it has answered the replayed handshake.
    replaying: Option<ServerQueue>,
}

impl BridgeRouter {
    pub fn new(session: McpSession, policy: ToolPolicy) -> BridgeRouter {
        BridgeRouter {
            is_closing: false,
            has_waiting_client: false,
            reporter: None,
            to_server: None,
            has_crashed: false,
            session,
            policy,
            requests: BTreeMap::new(),
            last_key: REPLAY_KEY,
            clients: HashMap::default(),
            handshake: None,
            replaying: None,
        }
    }

    pub fn header_params(&self) -> &HeaderParams {
        &self.session.header_params
    }

    pub fn is_up(&self) -> bool {
        self.to_server.is_some()
    }

    pub fn is_backed_up(&self) -> bool {
        self.to_server.as_ref().is_some_and(ServerQueue::is_full)
    }

    /// Returns the id of a new session. If there are too many, it closes the one idle for longest.
    pub fn open_session(&mut self) -> String {
        if self.clients.len() >= SESSIONS_MAX
            && let Some((idlest, _)) = self
                .clients
                .iter()
                .min_by_key(|(_, client)| client.last_active)
        {
            self.close_session(&idlest.clone());
        }
        // The random parts of two ULIDs, without their timestamps.
        let id = [ulid::Ulid::generate(), ulid::Ulid::generate()]
            .map(|part| part.to_string()[10..].to_owned())
            .concat();
        self.clients.insert(
            id.clone(),
            BridgeClient {
                stream: None,
                last_active: Instant::now(),
                capabilities: Value::Null,
            },
        );
        id
    }

    /// Marks a session as active, and returns whether it exists.
    pub fn touch_session(&mut self, id: &str) -> bool {
        let Some(client) = self.clients.get_mut(id) else {
            return false;
        };
        client.last_active = Instant::now();
        true
    }

    pub fn close_session(&mut self, id: &str) {
        self.clients.remove(id);
        let keys: Vec<u64> = self
            .requests
            .iter()
            .filter(|(_, request)| request.caller.session.as_deref() == Some(id))
            .map(|(key, _)| *key)
            .collect();
        for key in keys {
            self.cancel(key);
        }
    }

    /// Sets a session's stream for messages that belong to no request. It closes any earlier one.
    pub fn listen(&mut self, session: &str, stream: Sender<ClientMessage>) {
        if let Some(client) = self.clients.get_mut(session) {
            client.stream = Some(stream);
        }
    }

    pub fn report_unreadable(&mut self, reason: &str) {
        self.report(|session, time| session.report_denial("", &Denial::unreadable(reason), time));
    }

    pub fn cancel(&mut self, key: u64) {
        if let Some(request) = self.requests.remove(&key) {
            let _ = request.caller.outbox.try_send(ClientMessage::Cancelled);
            let notification = json!({
                "jsonrpc": "2.0",
                "method": "notifications/cancelled",
                "params": {"requestId": key},
            });
            self.send(notification.to_string());
        }
    }

    /// Clients do not know that the server has restarted, so their handshake is replayed for them.
    pub fn server_started(&mut self, to_server: ServerQueue) {
        if let Some(handshake) = &self.handshake
            && handshake.response.is_some()
            && let Some(request) = LazyObject::parse(&handshake.request)
        {
            to_server.push(request.to_json_replacing(&["id"], &REPLAY_KEY.to_string()));
            self.replaying = Some(to_server);
        } else {
            self.to_server = Some(to_server);
        }
    }

    /// Fails the pending requests. `failure` is `None` if the server was stopped on purpose.
    pub fn server_ended(&mut self, failure: Option<String>) {
        self.to_server = None;
        self.replaying = None;
        let reason = format!(
            "the server {}",
            failure.as_deref().unwrap_or("has been stopped")
        );
        for key in self.requests.keys().copied().collect::<Vec<_>>() {
            self.route(&internal_error(&key.to_string(), &reason));
        }
        if let Some(failure) = failure
            && !self.has_crashed
        {
            self.has_crashed = true;
            self.report_health(Some(format!("it {failure}")));
        }
    }

    /// Reports a message and queues it for the server. Returns whether it was queued.
    fn send(&mut self, text: String) -> bool {
        self.report(|session, time| {
            session.handle_client_line(McpLine::Whole(text.as_bytes()), time)
        });
        match (&self.to_server, &self.replaying) {
            (Some(server), _) => server.push(text),
            // A server may need a response from us before it answers the replayed handshake.
            (None, Some(server)) if is_response(&text) => server.push(text),
            _ => false,
        }
    }

    /// Called when the server has responded, or has run for a while.
    pub fn mark_healthy(&mut self) {
        if self.is_up() && std::mem::take(&mut self.has_crashed) {
            self.report_health(None);
        }
    }

    fn report_health(&mut self, complaint: Option<String>) {
        self.report(|session, time| {
            vec![IngestMessage::Health {
                time,
                server: session.server().to_owned(),
                complaint,
            }]
        });
    }

    fn report(&mut self, parse: impl FnOnce(&mut McpSession, u64) -> Vec<IngestMessage>) {
        let reports = parse(&mut self.session, clock::since_boot());
        if !reports.is_empty()
            && let Some(reporter) = &mut self.reporter
        {
            reporter.send(reports);
        }
    }
}

fn is_response(text: &str) -> bool {
    LazyObject::parse(text).is_some_and(|message| message.raw("method").is_none())
}

fn internal_error(id: &str, reason: &str) -> String {
    rpc::error(Some(id), rpc::INTERNAL_ERROR, reason, Value::Null)
}
