//! Reads from a TCP connection's first bytes where it asks to go, and whether a proxy agreed.
//!
//! The bytes go no further than this module: only a host, a port and a verdict come out.

mod buffer;
mod http;
mod socks;
#[cfg(test)]
mod tests;
mod tls;

use std::collections::VecDeque;
use std::net::IpAddr;

use sandtrail_common::kernel::{REPLY_MAX, REQUEST_MAX, StreamPosition};

use self::buffer::StreamBuffer;
use self::tls::HelloReader;
use crate::event::{Net, Via};

const HOST_MAX: usize = 253;
/// How many requests may wait for their replies on one connection.
const AWAITED_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRequest {
    /// A name in lower case without a final dot, or an address without brackets.
    pub host: String,
    /// `None` for a server name, and for a `Host` header that has none.
    pub port: Option<u16>,
    pub via: Via,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyVerdict {
    Allowed,
    Denied,
    /// A refusal that may be the proxy's own, or the host's.
    DeniedOrPassedOn,
    /// A gateway's error that may be the proxy's own, or the host's.
    FailedOrPassedOn(i32),
    /// The proxy wants a login. The program may try again, on this connection or another.
    LoginNeeded,
    /// The proxy could not reach the host, with the nearest errno.
    Failed(i32),
    /// The reply cannot be found or read.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HandshakeStep {
    /// The program asked a proxy for a host.
    ProxyRequest(HostRequest),
    /// The answer to the oldest [`HandshakeStep::ProxyRequest`] that has had none.
    Verdict(ProxyVerdict),
    /// The program named the server that it talks to, directly or inside a tunnel.
    ServerName(HostRequest),
    /// A request was recognised but could not be read. This says what kind it was.
    Unreadable(&'static str),
}

/// What a parser makes of the bytes so far.
enum Reading<T> {
    /// A message, and its length.
    Complete(T, usize),
    Incomplete,
    /// The bytes are of another protocol.
    Foreign,
    Unreadable(&'static str),
}

/// The kinds of reply that a proxy owes.
#[derive(Clone, Copy, PartialEq)]
enum AwaitedReply {
    HttpTunnel,
    HttpPlain,
    Socks4,
    /// Two bytes: the method that it chose, or the outcome of a login.
    Socks5Negotiation,
    Socks5,
}

impl AwaitedReply {
    fn has_verdict(self) -> bool {
        self != AwaitedReply::Socks5Negotiation
    }
}

/// What the program is expected to send next.
#[derive(Default)]
enum HandshakeStage {
    /// The start of any protocol. A tunnel starts here again, and so does a retry after a 407.
    #[default]
    Start,
    Socks5,
    /// Another request to an HTTP proxy, or the body of the last one.
    PlainHttp,
    Tls(Box<HelloReader>),
    Done,
}

/// One connection's handshake.
#[derive(Default)]
pub struct Handshake {
    stage: HandshakeStage,
    sent: StreamBuffer,
    received: StreamBuffer,
    awaited: VecDeque<AwaitedReply>,
    /// The proxy has asked for the body of the last request, so the next turn is that body.
    is_body_next: bool,
}

impl Handshake {
    pub fn on_sent(&mut self, position: StreamPosition, bytes: &[u8]) -> Vec<HandshakeStep> {
        let mut steps = Vec::new();
        if self.sent.is_cut_off_by(position) {
            self.read_requests(true, &mut steps);
        }
        if !matches!(self.stage, HandshakeStage::Done) {
            self.sent.push(position, bytes);
            if std::mem::take(&mut self.is_body_next) {
                self.sent.skip_turn();
            }
            self.read_requests(self.sent.turn_len() >= REQUEST_MAX, &mut steps);
        }
        steps
    }

    pub fn on_received(&mut self, position: StreamPosition, bytes: &[u8]) -> Vec<HandshakeStep> {
        let mut steps = Vec::new();
        if !self.awaited.is_empty() {
            self.received.push(position, bytes);
            self.read_replies(self.received.turn_len() >= REPLY_MAX, &mut steps);
        }
        steps
    }

    /// No more will be read. Returns what can be made of the bytes so far.
    pub fn finish(&mut self) -> Vec<HandshakeStep> {
        let mut steps = Vec::new();
        self.read_requests(true, &mut steps);
        self.read_replies(true, &mut steps);
        *self = Handshake {
            stage: HandshakeStage::Done,
            ..Handshake::default()
        };
        steps
    }

    /// How many bytes it holds of messages that are not complete.
    pub fn buffered(&self) -> usize {
        let in_reader = match &self.stage {
            HandshakeStage::Tls(reader) => reader.buffered(),
            _ => 0,
        };
        self.sent.buffered() + self.received.buffered() + in_reader
    }

    /// With `is_final`, no more bytes of the current message will come.
    fn read_requests(&mut self, is_final: bool, steps: &mut Vec<HandshakeStep>) {
        loop {
            let is_in_hello = matches!(self.stage, HandshakeStage::Tls(_));
            if self.sent.bytes().is_empty() && !is_in_hello {
                return;
            }
            match self.read_request(is_final, steps) {
                Reading::Complete((), len) => self.sent.consume(len),
                Reading::Incomplete => return,
                // The body of a request is no reason to stop reading the requests after it.
                Reading::Foreign if matches!(self.stage, HandshakeStage::PlainHttp) => {
                    self.sent.skip_turn()
                }
                Reading::Foreign => self.stop_reading_requests(),
                Reading::Unreadable(what) => {
                    steps.push(HandshakeStep::Unreadable(what));
                    self.stop_reading_requests();
                }
            }
            if matches!(self.stage, HandshakeStage::Done) {
                self.stop_reading_requests();
            }
        }
    }

    fn stop_reading_requests(&mut self) {
        self.stage = HandshakeStage::Done;
        self.sent.skip_turn();
    }

    fn read_request(&mut self, is_final: bool, steps: &mut Vec<HandshakeStep>) -> Reading<()> {
        if self.awaited.len() >= AWAITED_MAX {
            return Reading::Unreadable("too many requests to a proxy at once");
        }
        let bytes = self.sent.bytes();
        match (&mut self.stage, bytes.first()) {
            (HandshakeStage::Tls(reader), _) => {
                let (reading, len) = (reader.read(bytes, is_final), bytes.len());
                self.sent.consume(len);
                reading.map(|name| {
                    steps.extend(name.map(HandshakeStep::ServerName));
                    self.stage = HandshakeStage::Done;
                })
            }
            (HandshakeStage::Start, Some(&tls::HANDSHAKE_RECORD)) => {
                self.stage = HandshakeStage::Tls(Box::default());
                Reading::Complete((), 0)
            }
            (HandshakeStage::Start, Some(4)) => socks::read_v4_request(bytes, is_final)
                .map(|request| self.ask_proxy(request, AwaitedReply::Socks4, steps)),
            (HandshakeStage::Start, Some(5)) => socks::read_v5_greeting(bytes).map(|()| {
                self.stage = HandshakeStage::Socks5;
                self.awaited.push_back(AwaitedReply::Socks5Negotiation);
            }),
            (HandshakeStage::Socks5, Some(1)) => socks::read_v5_login(bytes)
                .map(|()| self.awaited.push_back(AwaitedReply::Socks5Negotiation)),
            (HandshakeStage::Socks5, _) => socks::read_v5_request(bytes, is_final)
                .map(|request| self.ask_proxy(request, AwaitedReply::Socks5, steps)),
            (HandshakeStage::Start | HandshakeStage::PlainHttp, _) => {
                http::read_request(bytes, is_final).map(|request| self.on_http(request, steps))
            }
            (HandshakeStage::Done, _) => Reading::Foreign,
        }
    }

    fn on_http(&mut self, request: http::RequestTarget, steps: &mut Vec<HandshakeStep>) {
        match request {
            http::RequestTarget::Tunnel(host) => {
                self.ask_proxy(host, AwaitedReply::HttpTunnel, steps)
            }
            http::RequestTarget::Url(host) => self.ask_proxy(host, AwaitedReply::HttpPlain, steps),
            http::RequestTarget::Path(host) => {
                steps.extend(host.map(HandshakeStep::ServerName));
                self.stage = HandshakeStage::Done;
            }
        }
    }

    fn ask_proxy(
        &mut self,
        request: HostRequest,
        reply: AwaitedReply,
        steps: &mut Vec<HandshakeStep>,
    ) {
        steps.push(HandshakeStep::ProxyRequest(request));
        self.awaited.push_back(reply);
        self.stage = if reply == AwaitedReply::HttpPlain {
            HandshakeStage::PlainHttp
        } else {
            HandshakeStage::Start
        };
    }

    fn read_replies(&mut self, is_final: bool, steps: &mut Vec<HandshakeStep>) {
        while let Some(&awaited) = self.awaited.front() {
            let bytes = self.received.bytes();
            let reading = match awaited {
                _ if bytes.is_empty() => return,
                AwaitedReply::HttpTunnel => http::read_reply(bytes, true, is_final),
                AwaitedReply::HttpPlain => http::read_reply(bytes, false, is_final),
                AwaitedReply::Socks4 => socks::read_v4_reply(bytes).map(Some),
                AwaitedReply::Socks5Negotiation if bytes.len() < 2 => Reading::Incomplete,
                AwaitedReply::Socks5Negotiation => Reading::Complete(None, 2),
                AwaitedReply::Socks5 => socks::read_v5_reply(bytes).map(Some),
            };
            match reading {
                Reading::Incomplete => return,
                Reading::Complete(None, len) => {
                    self.received.consume(len);
                    // An interim reply of HTTP is followed by the real one.
                    if awaited.has_verdict() {
                        self.is_body_next = awaited == AwaitedReply::HttpPlain;
                    } else {
                        self.awaited.pop_front();
                    }
                }
                Reading::Complete(Some(verdict), _) => return self.settle(verdict, steps),
                Reading::Foreign | Reading::Unreadable(_) => {
                    return self.settle(ProxyVerdict::Unknown, steps);
                }
            }
        }
    }

    /// Gives the oldest request its verdict. The replies to any that were sent without waiting for
    /// it lie behind its body, out of sight.
    fn settle(&mut self, mut verdict: ProxyVerdict, steps: &mut Vec<HandshakeStep>) {
        self.received.skip_turn();
        self.is_body_next = false;
        for awaited in self.awaited.drain(..) {
            if awaited.has_verdict() {
                steps.push(HandshakeStep::Verdict(verdict));
                verdict = ProxyVerdict::Unknown;
            }
        }
    }
}

impl<T> Reading<T> {
    fn map<U>(self, convert: impl FnOnce(T) -> U) -> Reading<U> {
        match self {
            Reading::Complete(message, len) => Reading::Complete(convert(message), len),
            Reading::Incomplete => Reading::Incomplete,
            Reading::Foreign => Reading::Foreign,
            Reading::Unreadable(what) => Reading::Unreadable(what),
        }
    }
}

impl HostRequest {
    /// `None` unless `host` is an address or can be a name, so that nothing else is ever kept.
    fn new(host: &str, port: Option<u16>, via: Via) -> Option<HostRequest> {
        // A link-local address may name its interface.
        let host = match host.split_once('%') {
            Some((address, _)) if address.contains(':') => address,
            _ => host,
        };
        let net = Net::from_host(host, port);
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        let host = match (net.address, net.host) {
            (Some(address), _) => address.to_string(),
            (_, Some(name)) if name.bytes().all(is_name_byte) => name,
            _ => return None,
        };
        let has_valid_length = (1..=HOST_MAX).contains(&host.len());
        has_valid_length.then_some(HostRequest { host, port, via })
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}
