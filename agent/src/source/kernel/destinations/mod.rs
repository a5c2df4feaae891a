//! Makes a `net.destination` of what each TCP connection asked for, once a proxy has answered.

mod connection;
mod relays;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use sandtrail_common::kernel::StreamPosition;

use self::connection::{OutgoingConnection, UnansweredRequest};
use self::relays::RelayDetector;
use super::dns::DnsLookups;
use super::handshake::{HandshakeStep, HostRequest, ProxyVerdict};
use super::tcp::TRACKED_MAX;
use crate::event::{Event, GapReason, ProcessId, Time, Via};

/// How long a request waits for its verdict before it is recorded without one.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a request that was told to log in waits for its retry, before it counts as denied.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a relay's connect waits for the request that shows whose it is.
const RELAY_TIMEOUT: Duration = Duration::from_secs(1);
/// How many bytes of unfinished requests are held for one sandbox.
const BUFFERED_MAX: usize = 4 << 20;
const AWAITING_RETRY_MAX: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum StreamDirection {
    Sent,
    Received,
}

/// The tables are keyed by the socket's inode.
#[derive(Default)]
pub struct Destinations {
    connections: HashMap<u64, OutgoingConnection>,
    /// The connections that have an event waiting for something.
    waiting: HashSet<u64>,
    /// Denials for want of a login, and requests on a connection that the proxy had closed. Each has
    /// the time until which a retry replaces it.
    awaiting_retry: Vec<(Time, Event)>,
    relays: RelayDetector,
    buffered: usize,
}

impl Destinations {
    /// Starts following a connection that has sent its SYN, and marks `connect` if it is relayed.
    pub fn on_opening(&mut self, socket: u64, peer: SocketAddr, connect: &mut Event) {
        self.remove(socket);
        // Past this limit, the connection has a gap already.
        if self.connections.len() >= TRACKED_MAX {
            return;
        }
        let mut connection = OutgoingConnection::new(peer, connect);
        if self.relays.is_onward_connect(connect, &self.connections) {
            connection.is_relayed = true;
            mark_relayed(connect);
        }
        self.connections.insert(socket, connection);
    }

    /// Passes on the `net.connect` of an established connection, unless it may be a relay's.
    pub fn on_established(&mut self, socket: u64, connect: Event, out: &mut Vec<Event>) {
        let may_be_relayed = self.relays.may_be_relaying(&connect, &self.connections);
        if let Some(port) = connect.detail().net.as_ref().and_then(|net| net.local_port) {
            self.set_local_port(socket, port);
        }
        match self.connections.get_mut(&socket) {
            Some(connection) if may_be_relayed && !connection.is_relayed => {
                connection.held_connect = Some(connect);
                self.waiting.insert(socket);
            }
            _ => out.push(connect),
        }
    }

    pub fn set_local_port(&mut self, socket: u64, port: u16) {
        if let Some(connection) = self.connections.get_mut(&socket) {
            connection.local_port = Some(port);
            self.relays.add_connection(socket, connection);
        }
    }

    /// A broker opened this socket for the process of `connect`, and so its requests are that one's.
    pub fn on_brokered(&mut self, socket: u64, connect: &Event) {
        if let Some(connection) = self.connections.get_mut(&socket) {
            connection.process.clone_from(&connect.process);
        }
    }

    pub fn on_unix_connect(&mut self, connect: &Event) {
        self.relays.add_unix_connect(connect);
    }

    pub fn on_accept(&mut self, accept: &Event) {
        self.relays.add_accept(accept);
    }

    pub fn on_payload(
        &mut self,
        (direction, position): (StreamDirection, StreamPosition),
        bytes: &[u8],
        time: Time,
        lookups: &DnsLookups,
        out: &mut Vec<Event>,
    ) {
        // If the connect is missing, its loss has been counted already.
        let Some(connection) = self.connections.get_mut(&position.inode) else {
            return;
        };
        let handshake = &mut connection.handshake;
        self.buffered -= handshake.buffered();
        let mut steps = match direction {
            StreamDirection::Sent => handshake.on_sent(position, bytes),
            StreamDirection::Received => handshake.on_received(position, bytes),
        };
        if self.buffered + handshake.buffered() > BUFFERED_MAX {
            steps.extend(handshake.finish());
            let problem = "too many requests were unfinished at once to read this one";
            out.push(connection.gap(time, GapReason::TableFull, problem.into()));
        }
        self.buffered += connection.handshake.buffered();
        for step in steps {
            self.apply(position.inode, step, time, lookups, out);
        }
    }

    /// Reports what a connection still holds, and forgets it. Returns whether it was relayed. With
    /// [`Time::MAX`], it is the recording that has ended, and not the connection.
    pub fn close(
        &mut self,
        socket: u64,
        time: Time,
        lookups: &DnsLookups,
        out: &mut Vec<Event>,
    ) -> bool {
        let Some(connection) = self.connections.get_mut(&socket) else {
            return false;
        };
        self.buffered -= connection.handshake.buffered();
        let step_time = if time == Time::MAX {
            connection.opened
        } else {
            time
        };
        for step in connection.handshake.finish() {
            self.apply(socket, step, step_time, lookups, out);
        }
        let Some(mut connection) = self.remove(socket) else {
            return false;
        };
        if time != Time::MAX {
            connection.fail_unanswered_tunnels();
            if self.awaiting_retry.len() < AWAITING_RETRY_MAX {
                let unanswered = connection.take_repeatable(|_| true).into_iter();
                self.awaiting_retry
                    .extend(unanswered.map(|event| (time + RETRY_TIMEOUT, event)));
            }
        }
        connection.report_overdue(Time::MAX, out);
        connection.is_relayed
    }

    /// Reports what has waited long enough at `now`. With [`Time::MAX`], that is everything.
    pub fn expire(&mut self, now: Time, lookups: &DnsLookups, out: &mut Vec<Event>) {
        if now == Time::MAX {
            for socket in Vec::from_iter(self.connections.keys().copied()) {
                self.close(socket, now, lookups, out);
            }
        }
        self.waiting.retain(|socket| {
            let Some(connection) = self.connections.get_mut(socket) else {
                return false;
            };
            connection.report_overdue(now, out);
            connection.is_waiting()
        });
        let overdue = self
            .awaiting_retry
            .extract_if(.., |(until, _)| *until <= now);
        out.extend(overdue.map(|(_, denial)| denial));
    }

    pub fn has_pending(&self) -> bool {
        !self.waiting.is_empty() || !self.awaiting_retry.is_empty()
    }

    fn remove(&mut self, socket: u64) -> Option<OutgoingConnection> {
        let connection = self.connections.remove(&socket)?;
        self.buffered -= connection.handshake.buffered();
        self.waiting.remove(&socket);
        self.relays.remove_connection(socket, &connection);
        Some(connection)
    }

    fn apply(
        &mut self,
        socket: u64,
        step: HandshakeStep,
        time: Time,
        lookups: &DnsLookups,
        out: &mut Vec<Event>,
    ) {
        match step {
            HandshakeStep::ProxyRequest(request) => {
                self.on_proxy_request(socket, request, time, lookups, out)
            }
            HandshakeStep::ServerName(name) => self.on_server_name(socket, &name, time, out),
            HandshakeStep::Verdict(verdict) => self.on_verdict(socket, verdict, time, out),
            HandshakeStep::Unreadable(what) => {
                if let Some(connection) = self.connections.get(&socket) {
                    let problem = format!("the destination of {what} could not be read");
                    out.push(connection.gap(time, GapReason::Unreadable, problem));
                }
            }
        }
    }

    fn on_proxy_request(
        &mut self,
        socket: u64,
        request: HostRequest,
        time: Time,
        lookups: &DnsLookups,
        out: &mut Vec<Event>,
    ) {
        let is_relayed = self
            .relays
            .is_passing_on(socket, &request, &self.connections);
        let Some(connection) = self.connections.get_mut(&socket) else {
            return;
        };
        connection.release_connect(is_relayed, out);
        // A program may look a name up itself, and give the proxy the address.
        connection.looked_up_name = request
            .address()
            .and_then(|address| lookups.name_of(address));
        let event = connection.proxied_event(&request, time);
        self.awaiting_retry
            .retain(|(_, denial)| !is_retry(denial, &event));
        let repeat = event.clone();
        connection.requests.push_back(UnansweredRequest {
            event,
            is_reported: is_relayed,
            is_relayed,
            has_reached_host: false,
        });
        connection.asked_for = Some(request);
        if !is_relayed {
            self.waiting.insert(socket);
            self.forget_repeated(socket, &repeat);
        }
    }

    /// A retry can be seen before the close of the connection that it was first sent on.
    fn forget_repeated(&mut self, socket: u64, request: &Event) {
        for other in self.waiting.iter().filter(|other| **other != socket) {
            if let Some(connection) = self.connections.get_mut(other) {
                connection.take_repeatable(|earlier| is_retry(earlier, request));
            }
        }
    }

    fn on_server_name(
        &mut self,
        socket: u64,
        name: &HostRequest,
        time: Time,
        out: &mut Vec<Event>,
    ) {
        let is_relayed = self.relays.is_passing_on(socket, name, &self.connections);
        let Some(connection) = self.connections.get_mut(&socket) else {
            return;
        };
        connection.release_connect(is_relayed && connection.may_lead_to(&name.host), out);
        connection.server_name = Some(name.host.clone());
        if !is_relayed {
            out.extend(connection.server_name_event(name, time));
        } else if name.via == Via::Http && connection.asked_for.is_none() {
            self.mark_as_reached(&name.host);
        }
    }

    /// A relay has sent a plain request to the host itself, so any refusal is the host's.
    fn mark_as_reached(&mut self, host: &str) {
        for socket in &self.waiting {
            if let Some(connection) = self.connections.get_mut(socket)
                && connection
                    .asked_for
                    .as_ref()
                    .is_some_and(|it| it.host == host)
                && let Some(request) = connection.requests.back_mut()
            {
                request.has_reached_host = true;
            }
        }
    }

    fn on_verdict(&mut self, socket: u64, verdict: ProxyVerdict, time: Time, out: &mut Vec<Event>) {
        let Some(connection) = self.connections.get_mut(&socket) else {
            return;
        };
        let Some(event) = connection.answer(verdict) else {
            return;
        };
        if verdict == ProxyVerdict::LoginNeeded && self.awaiting_retry.len() < AWAITING_RETRY_MAX {
            self.awaiting_retry.push((time + RETRY_TIMEOUT, event));
        } else {
            connection.report(event, out);
        }
    }
}

fn is_retry(denial: &Event, request: &Event) -> bool {
    let endpoint = |event: &Event| event.detail().net.as_ref().map(|net| net.endpoint());
    process_id(denial) == process_id(request) && endpoint(denial) == endpoint(request)
}

fn process_id(event: &Event) -> Option<ProcessId> {
    event.process.as_ref().map(|process| process.id)
}

pub fn mark_relayed(event: &mut Event) {
    if let Some(net) = event.detail.as_mut().and_then(|detail| detail.net.as_mut()) {
        net.relayed = true;
    }
}
