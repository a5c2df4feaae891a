//! Which client each of the server's messages is for. Clients share one server, so their ids and progress tokens are
//! replaced on the way in, and restored on the way out. No I/O but for reports.

use std::collections::BTreeMap;
use std::time::Instant;

use foldhash::HashMap;
use sandtrail_common::ingest::Message;
use serde_json::{Value, json};
use tokio::sync::mpsc::Sender;

use super::queue::ServerQueue;
use crate::clock;
use crate::mcp::Reporter;
use crate::source::json::Object;
use crate::source::mcp::lines::McpLine;
use crate::source::mcp::policy::Denial;
use crate::source::mcp::session::{McpSession, id_of_oversized};
use crate::source::mcp::{Policy, rpc};

const REQUESTS_MAX: usize = 1024;
const SESSIONS_MAX: usize = 256;
const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
const INITIALIZED: &str = "notifications/initialized";
/// Notifications that are about the server, and not about one request.
const BROADCAST_SUFFIXES: [&str; 2] = ["/list_changed", "/updated"];
/// The key of a handshake that is repeated after a restart, and whose answer is for nobody.
const REPLAY_KEY: u64 = 0;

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
    /// These two as the client wrote them.
    id: String,
    token: Option<String>,
    method: String,
}

struct BridgeClient {
    stream: Option<Sender<ClientMessage>>,
    last_active: Instant,
    capabilities: Value,
}

struct CachedHandshake {
    request: String,
    /// Its protocol version and capabilities.
    terms: [Option<Value>; 2],
    answer: Option<String>,
    is_complete: bool,
}

pub struct BridgeRouter {
    pub is_closing: bool,
    /// A client is waiting for the server's first start.
    pub has_waiting_client: bool,
    pub reporter: Option<Reporter>,
    /// `None` while the server is not running.
    to_server: Option<ServerQueue>,
    has_crashed: bool,
    session: McpSession,
    policy: Policy,
    requests: BTreeMap<u64, PendingRequest>,
    last_key: u64,
    clients: HashMap<String, BridgeClient>,
    handshake: Option<CachedHandshake>,
    /// While the handshake is being repeated: where the server will be reached after that.
    replaying: Option<ServerQueue>,
}

impl BridgeRouter {
    pub fn new(session: McpSession, policy: Policy) -> BridgeRouter {
        let (
            is_closing,
            has_waiting_client,
            reporter,
            to_server,
            has_crashed,
            requests,
            clients,
            handshake,
            replaying,
        ) = Default::default();
        BridgeRouter {
            is_closing,
            has_waiting_client,
            reporter,
            to_server,
            has_crashed,
            session,
            policy,
            requests,
            last_key: REPLAY_KEY,
            clients,
            handshake,
            replaying,
        }
    }

    pub fn is_up(&self) -> bool {
        self.to_server.is_some()
    }

    pub fn is_backed_up(&self) -> bool {
        self.to_server.as_ref().is_some_and(ServerQueue::is_full)
    }

    pub fn open_session(&mut self) -> String {
        let quietest = self
            .clients
            .iter()
            .min_by_key(|(_, client)| client.last_active)
            .map(|(id, _)| id.clone());
        quietest
            .filter(|_| self.clients.len() >= SESSIONS_MAX)
            .inspect(|id| self.close_session(id));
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

    pub fn touch_session(&mut self, id: &str) -> bool {
        self.clients
            .get_mut(id)
            .map(|client| client.last_active = Instant::now())
            .is_some()
    }

    pub fn close_session(&mut self, id: &str) {
        self.clients.remove(id);
        let its = self
            .requests
            .iter()
            .filter(|(_, request)| request.caller.session.as_deref() == Some(id));
        its.map(|(key, _)| *key)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|key| self.cancel(key));
    }

    /// A session's stream for what the server says of its own accord. A new one ends the old.
    pub fn listen(&mut self, session: &str, stream: Sender<ClientMessage>) {
        self.clients
            .entry(session.to_owned())
            .and_modify(|client| client.stream = Some(stream));
    }

    pub fn report_unreadable(&mut self, reason: &str) {
        self.report(|session, time| session.report_denial("", &Denial::unreadable(reason), time));
    }

    /// Returns the request's key if the server has it, or the answer if it needs no server or may not reach it.
    pub fn handle_client_line(
        &mut self,
        text: &str,
        caller: &BridgeCaller,
    ) -> Option<Result<u64, String>> {
        let message = Object::parse(text)?;
        let (id, params) = (message.raw("id"), message.object("params"));
        if let Some(denial) = self.policy.check(&message) {
            self.report(|session, time| session.report_denial(text, &denial, time));
            return id.map(|id| Err(denial.error_response(Some(id))));
        }
        match (message.text("method"), id) {
            (Some(method), Some(id)) => return Some(self.request(&message, method, id, caller)),
            (Some(method), None) if method == "notifications/cancelled" => {
                // Without a session, nothing says whose id it is.
                let is_it = |request: &PendingRequest| {
                    caller.session.is_some()
                        && request.caller.session == caller.session
                        && Some(&*request.id) == params.raw("requestId")
                };
                self.requests
                    .iter()
                    .rfind(|(_, it)| is_it(it))
                    .map(|(key, _)| *key)
                    .into_iter()
                    .for_each(|key| self.cancel(key));
            }
            (Some(method), None) if method == INITIALIZED => {
                if self
                    .handshake
                    .as_mut()
                    .is_none_or(|it| !std::mem::replace(&mut it.is_complete, true))
                {
                    self.send(text.to_owned());
                }
            }
            // A notification, or the answer to a request of the server's, which has the server's own id.
            _ => _ = self.send(text.to_owned()),
        }
        None
    }

    pub fn cancel(&mut self, key: u64) {
        if let Some(request) = self.requests.remove(&key) {
            let _ = request.caller.outbox.try_send(ClientMessage::Cancelled);
            self.send(
                json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": key}})
                    .to_string(),
            );
        }
    }

    pub fn handle_server_line(&mut self, line: McpLine) {
        let (head, tail) = match line {
            McpLine::Whole(bytes) => {
                let text = crate::source::json::strict(String::from_utf8_lossy(bytes));
                let (messages, _) = rpc::split(text.as_bytes()).unwrap_or_default();
                return messages.into_iter().for_each(|message| self.route(message));
            }
            McpLine::TooLong { head, tail } => (head, tail),
        };
        if let Some(id) = id_of_oversized(head, tail) {
            self.route(rpc::error(
                Some(&id.to_string()),
                rpc::INTERNAL_ERROR,
                "the server's answer is over 64 MiB",
                json!(null),
            ));
        }
    }

    /// Clients that have had their handshake know nothing of a restart, so it is repeated for them.
    pub fn server_started(&mut self, to_server: ServerQueue) {
        match self
            .handshake
            .as_ref()
            .filter(|it| it.answer.is_some())
            .and_then(|it| Object::parse(&it.request))
        {
            Some(request) => {
                to_server.push(request.with(&["id"], &REPLAY_KEY.to_string()));
                self.replaying = Some(to_server);
            }
            None => self.to_server = Some(to_server),
        }
    }

    /// With no `complaint`, it was meant to.
    pub fn server_ended(&mut self, complaint: Option<String>) {
        (self.to_server, self.replaying) = (None, None);
        let reason = format!(
            "the server {}",
            complaint.as_deref().unwrap_or("has been stopped")
        );
        for key in self.requests.keys().copied().collect::<Vec<_>>() {
            self.route(rpc::error(
                Some(&key.to_string()),
                rpc::INTERNAL_ERROR,
                &reason,
                json!(null),
            ));
        }
        if complaint.is_some() && !std::mem::replace(&mut self.has_crashed, true) {
            self.report_health(Some(format!("it {}", complaint.unwrap_or_default())));
        }
    }

    fn request(
        &mut self,
        message: &Object,
        method: String,
        id: &str,
        caller: &BridgeCaller,
    ) -> Result<u64, String> {
        let (params, key) = (message.object("params"), self.last_key + 1);
        let mut terms = ["protocolVersion", "capabilities"].map(|name| params.value(name));
        if method == "initialize" {
            self.merge_capabilities(&mut terms[1], caller);
        }
        // Some servers refuse a second handshake, or refuse other clients' calls during one.
        let known = self
            .handshake
            .as_ref()
            .filter(|it| method == "initialize" && it.terms == terms);
        if let Some(answer) = known.and_then(|it| Object::parse(it.answer.as_ref()?)) {
            return Err(answer.with(&["id"], id));
        }
        let mut text = message.with(&["id"], &key.to_string());
        let token = params
            .object("_meta")
            .raw("progressToken")
            .map(str::to_owned);
        if token.is_some() {
            text = Object::parse(&text)
                .unwrap_or_default()
                .with(&["params", "_meta", "progressToken"], &key.to_string());
        }
        if method == "initialize" {
            if let Some((request, all)) = Object::parse(&text).zip(terms[1].as_ref()) {
                text = request.with(&["params", "capabilities"], &all.to_string());
            }
            let answer = self.handshake.take().and_then(|earlier| earlier.answer);
            self.handshake = Some(CachedHandshake {
                request: text.clone(),
                terms,
                answer,
                is_complete: false,
            });
        }
        self.last_key = key;
        self.requests.insert(
            key,
            PendingRequest {
                caller: caller.clone(),
                id: id.to_owned(),
                token,
                method,
            },
        );
        if self.requests.len() > REQUESTS_MAX {
            let abandoned = self
                .requests
                .iter()
                .find(|(_, it)| it.caller.outbox.is_closed())
                .map(|(key, _)| *key);
            if let Some(key) = abandoned {
                self.cancel(key);
            }
        }
        let is_crowded = self.requests.len() > REQUESTS_MAX;
        if is_crowded || !self.send(text) {
            let reason = if self.is_up() {
                "the server has too many requests waiting"
            } else {
                "the server is not running; it is being restarted"
            };
            let error = rpc::error(
                Some(&key.to_string()),
                rpc::INTERNAL_ERROR,
                reason,
                json!(null),
            );
            self.report(|session, time| {
                session.handle_server_line(McpLine::Whole(error.as_bytes()), time)
            });
            self.requests.remove(&key);
            return Err(rpc::error(
                Some(id),
                rpc::INTERNAL_ERROR,
                reason,
                json!(null),
            ));
        }
        Ok(key)
    }

    /// The server has one view of its clients, so it is told what any of them can do.
    fn merge_capabilities(&mut self, declared: &mut Option<Value>, caller: &BridgeCaller) {
        if let Some(client) = caller
            .session
            .as_ref()
            .and_then(|id| self.clients.get_mut(id))
        {
            client.capabilities = declared.clone().unwrap_or_default();
        }
        if let Some(all) = declared.as_mut().and_then(Value::as_object_mut) {
            for (name, detail) in self
                .clients
                .values()
                .filter_map(|client| client.capabilities.as_object())
                .flatten()
            {
                all.entry(name).or_insert_with(|| detail.clone());
            }
        }
    }

    /// Whether a session has declared what it takes to answer the server's request.
    fn is_capable(&self, session: Option<&String>, method: &str) -> bool {
        let needed = method
            .split('/')
            .next()
            .filter(|name| ["elicitation", "roots", "sampling"].contains(name));
        needed
            .zip(session.and_then(|id| self.clients.get(id)))
            .is_none_or(|(name, client)| client.capabilities.get(name).is_some())
    }

    fn send(&mut self, text: String) -> bool {
        self.report(|session, time| {
            session.handle_client_line(McpLine::Whole(text.as_bytes()), time)
        });
        // A server may ask something before it answers a repeated handshake.
        let is_answer =
            || Object::parse(&text).is_some_and(|message| message.raw("method").is_none());
        self.to_server
            .as_ref()
            .or(self.replaying.as_ref().filter(|_| is_answer()))
            .is_some_and(|server| server.push(text))
    }

    fn route(&mut self, text: String) {
        let Some(message) = Object::parse(&text) else {
            return;
        };
        let Some(method) = message.text("method") else {
            return self.route_response(&message, &text);
        };
        let params = message.object("params");
        let about = |key: Option<u64>| self.requests.get(&key?);
        let (request, restored) = if method == "notifications/progress" {
            let Some((request, token)) =
                about(params.get("progressToken")).and_then(|it| Some((it, it.token.as_ref()?)))
            else {
                return;
            };
            (
                Some(request),
                message.with(&["params", "progressToken"], token),
            )
        } else if let Some(request) = about(params.object("_meta").get(SUBSCRIPTION)) {
            (
                Some(request),
                message.with(&["params", "_meta", SUBSCRIPTION], &request.id),
            )
        } else {
            // Over stdio, nothing says which request it is about, so it is passed on only if one client is waiting.
            let is_for_all = BROADCAST_SUFFIXES
                .iter()
                .any(|ending| method.ends_with(ending));
            let is_waiting = |it: &&PendingRequest| {
                !is_for_all && !it.caller.outbox.is_closed() && it.method != "subscriptions/listen"
            };
            let mut waiting: Vec<_> = self.requests.values().filter(is_waiting).collect();
            if waiting
                .iter()
                .any(|it| self.is_capable(it.caller.session.as_ref(), &method))
            {
                waiting.retain(|it| self.is_capable(it.caller.session.as_ref(), &method));
            }
            if method != "ping"
                && waiting
                    .windows(2)
                    .any(|two| !two[0].caller.is_same_client(&two[1].caller))
            {
                let reason =
                    "several clients have calls open, and the bridge cannot tell whose this is";
                let refusal = message
                    .raw("id")
                    .map(|id| rpc::error(Some(id), rpc::INTERNAL_ERROR, reason, json!(null)));
                return refusal
                    .into_iter()
                    .for_each(|refusal| _ = self.send(refusal));
            }
            (
                waiting.into_iter().rfind(|it| it.caller.accepts_sse),
                text.clone(),
            )
        };
        // The last places in an outbox are kept for answers.
        let deliver = |outbox: &Sender<ClientMessage>| {
            outbox.capacity() > outbox.max_capacity() / 2
                && outbox
                    .try_send(ClientMessage::Interim(restored.clone()))
                    .is_ok()
        };
        let mut streams: Vec<_> = self
            .clients
            .iter()
            .filter(|(id, _)| self.is_capable(Some(id), &method))
            .filter_map(|(_, client)| Some((client.last_active, client.stream.as_ref()?)))
            .collect();
        streams.sort_by_key(|(last_active, _)| std::cmp::Reverse(*last_active));
        match (request, message.raw("id")) {
            (Some(request), None) => {
                _ = request.caller.accepts_sse && deliver(&request.caller.outbox)
            }
            (None, None) => streams.iter().for_each(|(_, stream)| _ = deliver(stream)),
            (request, Some(id)) => {
                let mut outboxes = request
                    .map(|it| &it.caller.outbox)
                    .into_iter()
                    .chain(streams.iter().map(|(_, stream)| *stream));
                if method == "ping" {
                    self.send(format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{}}}}"#));
                } else if !outboxes.any(deliver) {
                    self.send(rpc::error(
                        Some(id),
                        rpc::INTERNAL_ERROR,
                        "no client is listening",
                        json!(null),
                    ));
                }
            }
        }
    }

    fn route_response(&mut self, answer: &Object, text: &str) {
        let (key, is_result) = (answer.get::<u64>("id"), answer.raw("result").is_some());
        self.report(|session, time| {
            session.handle_server_line(McpLine::Whole(text.as_bytes()), time)
        });
        if let Some(to_server) = self.replaying.take_if(|_| key == Some(REPLAY_KEY)) {
            to_server.push(json!({"jsonrpc": "2.0", "method": INITIALIZED}).to_string());
            self.to_server = Some(to_server);
        }
        self.mark_healthy();
        let Some(request) = key.and_then(|key| self.requests.remove(&key)) else {
            return;
        };
        let mut text = self
            .policy
            .filter_list(answer)
            .unwrap_or_else(|| text.to_owned());
        if let Some(handshake) = self
            .handshake
            .as_mut()
            .filter(|_| request.method == "initialize")
        {
            text = handshake
                .answer
                .clone()
                .filter(|_| !is_result)
                .unwrap_or(text);
            handshake.answer = is_result.then(|| text.clone()).or(handshake.answer.take());
        }
        let _ = request.caller.outbox.try_send(ClientMessage::Response(
            Object::parse(&text)
                .unwrap_or_default()
                .with(&["id"], &request.id),
        ));
    }

    /// It has answered, or has run for a while.
    pub fn mark_healthy(&mut self) {
        if self.is_up() && std::mem::take(&mut self.has_crashed) {
            self.report_health(None);
        }
    }

    fn report_health(&mut self, complaint: Option<String>) {
        self.report(|session, time| {
            vec![Message::Health {
                time,
                server: session.server().to_owned(),
                complaint,
            }]
        });
    }

    fn report(&mut self, parse: impl FnOnce(&mut McpSession, u64) -> Vec<Message>) {
        let reports = parse(&mut self.session, clock::since_boot());
        if let Some(reporter) = self.reporter.as_mut().filter(|_| !reports.is_empty()) {
            reporter.send(reports);
        }
    }
}
