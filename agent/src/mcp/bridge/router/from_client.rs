//! Checks a client's messages against the policy, and rewrites them for the shared server.

use serde_json::Value;

use super::{
    BridgeCaller, BridgeRouter, CachedHandshake, HandshakeTerms, INITIALIZED, PendingRequest,
    internal_error,
};
use crate::source::json::LazyObject;
use crate::source::mcp::lines::McpLine;

const REQUESTS_MAX: usize = 1024;

/// What became of a client's message.
pub enum Dispatch {
    /// The server has the request, under this key.
    Forwarded(u64),
    /// The bridge has responded itself.
    Answered(String),
    /// The message was not a request.
    NoResponse,
}

impl BridgeRouter {
    pub fn handle_client_message(&mut self, text: &str, caller: &BridgeCaller) -> Dispatch {
        let Some(message) = LazyObject::parse(text) else {
            return Dispatch::NoResponse;
        };
        let id = message.raw("id");
        if let Some(denial) = self.policy.check(&message) {
            self.report(|session, time| session.report_denial(text, &denial, time));
            return match id {
                Some(_) => Dispatch::Answered(denial.error_response(id)),
                None => Dispatch::NoResponse,
            };
        }
        match (message.text("method").as_deref(), id) {
            (Some(method), Some(id)) => return self.handle_request(&message, method, id, caller),
            (Some("notifications/cancelled"), None) => self.handle_cancellation(&message, caller),
            (Some(INITIALIZED), None) => self.handle_initialized(text),
            // Another notification, or a response to the server, which has the server's own id.
            _ => {
                self.send(text.to_owned());
            }
        }
        Dispatch::NoResponse
    }

    fn handle_cancellation(&mut self, message: &LazyObject, caller: &BridgeCaller) {
        // Without a session, the id could be any client's.
        if caller.session.is_none() {
            return;
        }
        let params = message.object("params");
        let cancelled = self.requests.iter().rfind(|(_, request)| {
            request.caller.session == caller.session
                && Some(&*request.id) == params.raw("requestId")
        });
        if let Some((&key, _)) = cancelled {
            self.cancel(key);
        }
    }

    /// Every client sends this notification, but the server gets it once for each handshake.
    fn handle_initialized(&mut self, text: &str) {
        if let Some(handshake) = &mut self.handshake {
            if handshake.is_complete {
                return;
            }
            handshake.is_complete = true;
        }
        self.send(text.to_owned());
    }

    fn handle_request(
        &mut self,
        message: &LazyObject,
        method: &str,
        id: &str,
        caller: &BridgeCaller,
    ) -> Dispatch {
        let params = message.object("params");
        let key = self.last_key + 1;
        let mut text = message.to_json_replacing(&["id"], &key.to_string());
        let token = params
            .object("_meta")
            .raw("progressToken")
            .map(str::to_owned);
        if token.is_some() {
            text = LazyObject::parse(&text)
                .unwrap_or_default()
                .to_json_replacing(&["params", "_meta", "progressToken"], &key.to_string());
        }
        if method == "initialize" {
            let terms = HandshakeTerms {
                protocol_version: params.value("protocolVersion"),
                capabilities: self.merge_capabilities(params.value("capabilities"), caller),
            };
            if let Some(response) = self.cached_handshake_response(&terms) {
                return Dispatch::Answered(response.to_json_replacing(&["id"], id));
            }
            text = self.begin_handshake(text, terms);
        }
        self.last_key = key;
        let request = PendingRequest {
            caller: caller.clone(),
            id: id.to_owned(),
            token,
            method: method.to_owned(),
        };
        self.requests.insert(key, request);
        if self.requests.len() > REQUESTS_MAX {
            self.cancel_one_abandoned();
        }
        if self.requests.len() <= REQUESTS_MAX && self.send(text) {
            Dispatch::Forwarded(key)
        } else {
            Dispatch::Answered(self.reject(key, id))
        }
    }

    /// Some servers refuse a second handshake, or refuse other clients' calls during one. So a
    /// handshake on the same terms gets the earlier response.
    fn cached_handshake_response(&self, terms: &HandshakeTerms) -> Option<LazyObject<'_>> {
        let handshake = self.handshake.as_ref()?;
        if handshake.terms != *terms {
            return None;
        }
        LazyObject::parse(handshake.response.as_ref()?)
    }

    /// Caches a new handshake, and returns its request with the merged capabilities.
    fn begin_handshake(&mut self, mut text: String, terms: HandshakeTerms) -> String {
        if let Some(capabilities) = &terms.capabilities {
            text = LazyObject::parse(&text)
                .unwrap_or_default()
                .to_json_replacing(&["params", "capabilities"], &capabilities.to_string());
        }
        let response = self.handshake.take().and_then(|earlier| earlier.response);
        self.handshake = Some(CachedHandshake {
            request: text.clone(),
            terms,
            response,
            is_complete: false,
        });
        text
    }

    /// Stores the caller's capabilities, and returns them merged with all other clients'. The
    /// server sees a single client, so it is told what any of them can do.
    fn merge_capabilities(
        &mut self,
        mut declared: Option<Value>,
        caller: &BridgeCaller,
    ) -> Option<Value> {
        if let Some(id) = &caller.session
            && let Some(client) = self.clients.get_mut(id)
        {
            client.capabilities = declared.clone().unwrap_or_default();
        }
        if let Some(Value::Object(merged)) = &mut declared {
            let others = self
                .clients
                .values()
                .filter_map(|client| client.capabilities.as_object());
            for (name, detail) in others.flatten() {
                merged.entry(name).or_insert_with(|| detail.clone());
            }
        }
        declared
    }

    /// Makes room by cancelling the oldest request whose client has disconnected.
    fn cancel_one_abandoned(&mut self) {
        let abandoned = self
            .requests
            .iter()
            .find(|(_, request)| request.caller.outbox.is_closed());
        if let Some((&key, _)) = abandoned {
            self.cancel(key);
        }
    }

    /// Ends a request that the server cannot be given, and returns the error for its client.
    fn reject(&mut self, key: u64, id: &str) -> String {
        let reason = if self.is_up() {
            "the server has too many requests waiting"
        } else {
            "the server is not running; it is being restarted"
        };
        let error = internal_error(&key.to_string(), reason);
        self.report(|session, time| {
            session.handle_server_line(McpLine::Whole(error.as_bytes()), time)
        });
        self.requests.remove(&key);
        internal_error(id, reason)
    }
}
