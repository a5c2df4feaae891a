//! Decides which client gets each of the server's messages.

use std::cmp::Reverse;

use serde_json::json;
use tokio::sync::mpsc::Sender;

use super::{BridgeRouter, ClientMessage, INITIALIZED, PendingRequest, REPLAY_KEY, internal_error};
use crate::source::json::{LazyObject, to_standard_json};
use crate::source::mcp::lines::McpLine;
use crate::source::mcp::rpc;
use crate::source::mcp::session::id_of_oversized;

const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
/// Notifications that are about the server, and not about one request.
const BROADCAST_SUFFIXES: [&str; 2] = ["/list_changed", "/updated"];
/// A client must declare these before the server may send it requests of that name.
const CLIENT_CAPABILITIES: [&str; 3] = ["elicitation", "roots", "sampling"];

impl BridgeRouter {
    pub fn handle_server_line(&mut self, line: McpLine) {
        match line {
            McpLine::Whole(bytes) => {
                let text = to_standard_json(String::from_utf8_lossy(bytes));
                let (messages, _) = rpc::split(text.as_bytes()).unwrap_or_default();
                for message in messages {
                    self.route(&message);
                }
            }
            McpLine::TooLong { head, tail } => {
                if let Some(id) = id_of_oversized(head, tail) {
                    self.route(&internal_error(
                        &id.to_string(),
                        "the server's answer is over 64 MiB",
                    ));
                } else {
                    // No call can be ended with an error, so the session counts the line as lost.
                    self.report(|session, time| session.handle_server_line(line, time));
                }
            }
        }
    }

    pub(super) fn route(&mut self, text: &str) {
        let Some(message) = LazyObject::parse(text) else {
            return;
        };
        match message.text("method") {
            Some(method) => self.route_server_initiated(&message, &method, text),
            None => self.route_response(&message, text),
        }
    }

    /// Routes a notification, or a request of the server's own.
    fn route_server_initiated(&mut self, message: &LazyObject, method: &str, text: &str) {
        let params = message.object("params");
        let find_request = |key: Option<u64>| self.requests.get(&key?);
        let (request, text) = if method == "notifications/progress" {
            let Some(request) = find_request(params.get("progressToken")) else {
                return;
            };
            let Some(token) = &request.token else {
                return;
            };
            (
                Some(request),
                message.to_json_replacing(&["params", "progressToken"], token),
            )
        } else if let Some(request) = find_request(params.object("_meta").get(SUBSCRIPTION)) {
            (
                Some(request),
                message.to_json_replacing(&["params", "_meta", SUBSCRIPTION], &request.id),
            )
        } else {
            // Nothing says which request it is about, so it is passed on only if all the
            // candidates are from one client.
            let candidates = self.candidate_requests(method);
            let is_ambiguous = candidates
                .windows(2)
                .any(|pair| !pair[0].caller.is_same_client(&pair[1].caller));
            if is_ambiguous && method != "ping" {
                if let Some(id) = message.raw("id") {
                    let reason =
                        "several clients have calls open, and the bridge cannot tell whose this is";
                    self.send(internal_error(id, reason));
                }
                return;
            }
            let newest = candidates
                .into_iter()
                .rfind(|request| request.caller.accepts_sse);
            (newest, text.to_owned())
        };
        match message.raw("id") {
            None => self.deliver_notification(request, method, &text),
            Some(id) if method == "ping" => {
                self.send(format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{}}}}"#));
            }
            Some(id) => {
                if !self.deliver_request(request, method, &text) {
                    self.send(internal_error(id, "no client is listening"));
                }
            }
        }
    }

    /// The pending requests that could have made the server send `method`, oldest first.
    fn candidate_requests(&self, method: &str) -> Vec<&PendingRequest> {
        if BROADCAST_SUFFIXES
            .iter()
            .any(|suffix| method.ends_with(suffix))
        {
            return Vec::new();
        }
        let mut candidates: Vec<_> = self
            .requests
            .values()
            .filter(|request| {
                !request.caller.outbox.is_closed() && request.method != "subscriptions/listen"
            })
            .collect();
        let is_capable =
            |request: &&PendingRequest| self.is_capable(request.caller.session.as_ref(), method);
        if candidates.iter().any(is_capable) {
            candidates.retain(is_capable);
        }
        candidates
    }

    /// Sends a notification to the client of `request`, or if there is none, to every client.
    fn deliver_notification(&self, request: Option<&PendingRequest>, method: &str, text: &str) {
        match request {
            Some(request) if request.caller.accepts_sse => {
                try_deliver(&request.caller.outbox, text);
            }
            Some(_) => {}
            None => {
                for stream in self.capable_streams(method) {
                    try_deliver(stream, text);
                }
            }
        }
    }

    /// Sends the server's request to one client, preferably that of `request`. Returns whether
    /// any took it.
    fn deliver_request(&self, request: Option<&PendingRequest>, method: &str, text: &str) -> bool {
        if let Some(request) = request
            && try_deliver(&request.caller.outbox, text)
        {
            return true;
        }
        self.capable_streams(method)
            .into_iter()
            .any(|stream| try_deliver(stream, text))
    }

    /// The GET streams of the clients that can handle `method`, the most recently active first.
    fn capable_streams(&self, method: &str) -> Vec<&Sender<ClientMessage>> {
        let mut clients: Vec<_> = self
            .clients
            .iter()
            .filter(|(id, _)| self.is_capable(Some(id), method))
            .map(|(_, client)| client)
            .collect();
        clients.sort_by_key(|client| Reverse(client.last_active));
        clients
            .into_iter()
            .filter_map(|client| client.stream.as_ref())
            .collect()
    }

    /// Whether a session has declared the capability that `method` needs. A client without a
    /// session is assumed to have it.
    fn is_capable(&self, session: Option<&String>, method: &str) -> bool {
        let capability = method.split('/').next().unwrap_or_default();
        if !CLIENT_CAPABILITIES.contains(&capability) {
            return true;
        }
        let client = session.and_then(|id| self.clients.get(id));
        client.is_none_or(|client| client.capabilities.get(capability).is_some())
    }

    fn route_response(&mut self, response: &LazyObject, text: &str) {
        let key = response.get::<u64>("id");
        self.report(|session, time| {
            session.handle_server_line(McpLine::Whole(text.as_bytes()), time)
        });
        if key == Some(REPLAY_KEY)
            && let Some(to_server) = self.replaying.take()
        {
            to_server.push(json!({"jsonrpc": "2.0", "method": INITIALIZED}).to_string());
            self.to_server = Some(to_server);
        }
        self.mark_healthy();
        let Some(request) = key.and_then(|key| self.requests.remove(&key)) else {
            return;
        };
        let mut text = self
            .policy
            .filter_list(response)
            .unwrap_or_else(|| text.to_owned());
        if request.method == "initialize"
            && let Some(handshake) = &mut self.handshake
        {
            if response.raw("result").is_some() {
                handshake.response = Some(text.clone());
            } else if let Some(earlier) = &handshake.response {
                // The server has refused a second handshake, so the first one still holds.
                text = earlier.clone();
            }
        }
        let restored = LazyObject::parse(&text)
            .unwrap_or_default()
            .to_json_replacing(&["id"], &request.id);
        let _ = request
            .caller
            .outbox
            .try_send(ClientMessage::Response(restored));
    }
}

/// Returns whether there was room. Half of each outbox is reserved for responses.
fn try_deliver(outbox: &Sender<ClientMessage>, text: &str) -> bool {
    outbox.capacity() > outbox.max_capacity() / 2
        && outbox
            .try_send(ClientMessage::Interim(text.to_owned()))
            .is_ok()
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::mcp::TapReporter;
    use crate::source::mcp::ToolPolicy;
    use crate::source::mcp::session::McpSession;

    #[test]
    fn an_oversized_message_without_an_id_leaves_a_gap() {
        let (stream, mut collector) = UnixStream::pair().unwrap();
        let reporter = TapReporter::new(Some(stream), None, Default::default());
        let session = McpSession::new(None, "server".into());
        let policy = ToolPolicy::new(&[], &[], true).unwrap();
        let line = McpLine::TooLong {
            head: b"{",
            tail: b"}",
        };
        let mut router = BridgeRouter::new(session, policy);
        router.reporter = Some(reporter);
        router.handle_server_line(line);
        drop(router);
        let mut reports = String::new();
        collector.read_to_string(&mut reports).unwrap();
        assert!(reports.contains(r#""type":"dropped""#), "{reports}");
    }
}
