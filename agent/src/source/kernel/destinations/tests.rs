//! Tests of destinations and relays, from a connection's bytes to its events.

use std::sync::Arc;

use super::*;
use crate::event::{Kind, Net, Process, Protocol, Source};

const CONNECT: &str = "CONNECT a.example:443 HTTP/1.1\r\n\r\n";
const GET: &str = "GET http://a.example/ HTTP/1.1\r\n\r\n";

/// A sandbox in which each connection's inode is also its local port.
struct FakeNetwork {
    destinations: Destinations,
    lookups: DnsLookups,
    now: Time,
    out: Vec<Event>,
    sent: HashMap<(u64, bool), u32>,
}

impl FakeNetwork {
    fn new() -> FakeNetwork {
        FakeNetwork {
            destinations: Destinations::default(),
            lookups: DnsLookups::new(),
            now: Time(0),
            out: Vec::new(),
            sent: HashMap::default(),
        }
    }

    /// A process of 10 or more is a fork of the one that has its first digit.
    fn event(&self, kind: Kind, pid: u32, net: Net) -> Event {
        let id = |pid| ProcessId {
            pid,
            start_ticks: 1,
        };
        let process = Process {
            id: id(pid),
            pid,
            parent: (pid >= 10).then(|| id(pid / 10)),
            ..Process::default()
        };
        let mut event = Event::new(self.now, kind, Source::Kernel);
        event.process = Some(Arc::new(process));
        event.with(|detail| detail.net = Some(net))
    }

    fn connect(&mut self, socket: u64, pid: u32, peer: &str, name: Option<&str>) {
        let net = Net {
            local_port: Some(socket as u16),
            host: name.map(str::to_owned),
            ..Net::from_endpoint(peer)
        };
        let mut connect = self.event(Kind::NetConnect, pid, net);
        self.destinations
            .on_opening(socket, peer.parse().unwrap(), &mut connect);
        self.destinations
            .on_established(socket, connect, &mut self.out);
    }

    fn unix_link(&mut self, client: u32, server: u32, name: &str) {
        let net = Net {
            protocol: Protocol::Unix,
            path: Some(name.into()),
            ..Net::default()
        };
        self.destinations
            .on_accept(&self.event(Kind::NetAccept, server, net.clone()));
        self.destinations
            .on_unix_connect(&self.event(Kind::NetConnect, client, net));
    }

    fn accept(&mut self, socket: u64, pid: u32, port: u16) {
        let net = Net {
            port: Some(socket as u16),
            local_port: Some(port),
            ..Net::default()
        };
        self.destinations
            .on_accept(&self.event(Kind::NetAccept, pid, net));
    }

    fn payload(&mut self, inode: u64, direction: StreamDirection, text: &str) {
        let next = self
            .sent
            .entry((inode, direction == StreamDirection::Sent))
            .or_default();
        let position = StreamPosition {
            inode,
            turn_start: *next,
            sequence: *next,
        };
        *next += text.len() as u32;
        self.destinations.on_payload(
            (direction, position),
            text.as_bytes(),
            self.now,
            &self.lookups,
            &mut self.out,
        );
    }

    fn send(&mut self, socket: u64, text: &str) {
        self.payload(socket, StreamDirection::Sent, text);
    }

    fn reply(&mut self, socket: u64, code: u16) {
        self.payload(
            socket,
            StreamDirection::Received,
            &format!("HTTP/1.1 {code} X\r\n\r\n"),
        );
    }

    fn wait(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
        self.destinations
            .expire(self.now, &self.lookups, &mut self.out);
    }

    /// The events since the last call.
    fn take(&mut self) -> Vec<String> {
        let brief = |event: Event| {
            let pid = process_id(&event).unwrap().pid;
            let Some(net) = &event.detail().net else {
                return format!("{pid} gap");
            };
            let remark = match (event.kind, net.denied) {
                (Kind::NetConnect, _) if net.relayed => "relayed",
                (Kind::NetConnect, _) => "connect",
                (_, Some(true)) => "denied",
                (_, Some(false)) => "allowed",
                (_, None) => "asked",
            };
            format!("{pid} {remark} {}", net.endpoint())
        };
        self.out.drain(..).map(brief).collect()
    }
}

#[test]
fn a_chain_of_relays_is_one_contact() {
    let mut network = FakeNetwork::new();
    network.connect(1, 1, "127.0.0.1:3128", None);
    network.accept(1, 2, 3128);
    network.unix_link(21, 3, "/tmp/relay.sock");
    // This relay connects before there is a request to pass on, in another network namespace.
    network.connect(2, 31, "127.0.0.1:3128", None);
    network.accept(2, 4, 3128);
    network.send(1, CONNECT);
    network.send(2, CONNECT);
    network.connect(3, 4, "10.0.0.1:443", Some("a.example"));
    network.connect(4, 4, "10.0.0.2:443", Some("own.example"));
    network.reply(2, 200);
    network.reply(1, 200);
    network.wait(1);
    let expected = [
        "1 connect 127.0.0.1:3128",
        "31 relayed 127.0.0.1:3128",
        "4 relayed a.example:443",
        "1 allowed a.example:443",
        "4 connect own.example:443",
    ];
    assert_eq!(network.take(), expected);
    assert!(!network.destinations.has_pending());
}

#[test]
fn a_second_client_of_the_same_host_is_no_relay() {
    let mut network = FakeNetwork::new();
    for (socket, pid) in [(1, 1), (2, 2), (3, 4)] {
        network.connect(socket, pid, "127.0.0.1:3128", None);
        network.accept(socket, 4, 3128);
        network.send(socket, CONNECT);
    }
    for socket in 1..=3 {
        network.reply(socket, 403);
    }
    let denials = [
        "1 denied a.example:443",
        "2 denied a.example:443",
        "4 denied a.example:443",
    ];
    assert_eq!(network.take()[3..], denials);
}

#[test]
fn a_server_that_no_relay_reaches_makes_its_own_contacts() {
    let mut network = FakeNetwork::new();
    network.connect(1, 1, "127.0.0.1:3128", None);
    network.accept(1, 2, 3128);
    network.send(1, GET);
    network.unix_link(5, 3, "/tmp/other.sock");
    network.connect(2, 3, "203.0.113.5:80", None);
    network.send(2, "GET / HTTP/1.1\r\nHost: a.example\r\n\r\n");
    assert_eq!(
        network.take()[1..],
        ["3 connect 203.0.113.5:80", "3 asked a.example:80"]
    );
}

#[test]
fn a_tunnel_that_closes_without_an_answer_has_failed() {
    let mut network = FakeNetwork::new();
    network.connect(1, 1, "127.0.0.1:3128", None);
    network.send(1, CONNECT);
    network
        .destinations
        .close(1, Time(1), &network.lookups, &mut network.out);
    assert_eq!(network.out[1].error.as_deref(), Some("ECONNABORTED"));
}

#[test]
fn a_403_is_the_hosts_if_the_request_was_seen_to_reach_it() {
    let mut network = FakeNetwork::new();
    network.connect(1, 1, "127.0.0.1:3128", None);
    network.accept(1, 2, 3128);
    network.send(1, GET);
    network.connect(2, 2, "127.0.0.2:80", None);
    network.send(2, "GET / HTTP/1.1\r\nHost: a.example\r\n\r\n");
    network.reply(1, 403);
    assert_eq!(
        network.take()[1..],
        ["2 relayed 127.0.0.2:80", "1 allowed a.example:80"]
    );
}

#[test]
fn a_407_is_a_denial_only_if_no_retry_follows() {
    let mut network = FakeNetwork::new();
    for (socket, pid, code) in [(1, 1, 407), (2, 2, 407), (3, 1, 200)] {
        network.connect(socket, pid, "127.0.0.1:3128", None);
        network.send(socket, CONNECT);
        network.reply(socket, code);
    }
    assert_eq!(network.take()[3..], ["1 allowed a.example:443"]);
    network.wait(3);
    assert_eq!(network.take(), ["2 denied a.example:443"]);
}

#[test]
fn a_slow_verdict_is_a_second_event_only_if_it_refuses() {
    let mut network = FakeNetwork::new();
    for socket in [1, 2] {
        network.connect(socket, socket as u32, "127.0.0.1:3128", None);
        network.send(socket, CONNECT);
        network.wait(4);
    }
    network.reply(1, 200);
    network.reply(2, 403);
    let expected = [
        "1 asked a.example:443",
        "2 connect 127.0.0.1:3128",
        "2 asked a.example:443",
        "2 denied a.example:443",
    ];
    assert_eq!(network.take()[1..], expected);
}

#[test]
fn a_kept_connection_has_an_event_for_each_change_of_host_or_verdict() {
    let mut network = FakeNetwork::new();
    network.connect(1, 1, "127.0.0.1:3128", None);
    for (host, code) in [("a", 200), ("a", 404), ("b", 200), ("b", 403)] {
        network.send(1, &GET.replace("a.", &format!("{host}.")));
        network.reply(1, code);
    }
    let expected = [
        "1 allowed a.example:80",
        "1 allowed b.example:80",
        "1 denied b.example:80",
    ];
    assert_eq!(network.take()[1..], expected);
}

#[test]
fn unfinished_requests_take_bounded_memory_and_leave_gaps() {
    let mut network = FakeNetwork::new();
    let unfinished = format!("GET / HTTP/1.1\r\nCookie: {}", "x".repeat(16_000));
    for socket in 0..300 {
        network.connect(socket, 1, "127.0.0.1:80", None);
        network.send(socket, &unfinished);
        assert!(network.destinations.buffered <= BUFFERED_MAX);
    }
    assert!(network.take().contains(&"1 gap".to_owned()));
    network
        .destinations
        .expire(Time::MAX, &network.lookups, &mut network.out);
    assert_eq!(network.destinations.buffered, 0);
}

#[test]
fn a_request_that_is_sent_again_after_the_proxy_has_closed_counts_once() {
    const SECOND: &str = "GET http://b.example/ HTTP/1.1\r\n\r\n";
    for (closes_first, retries) in [(true, true), (false, true), (true, false)] {
        let mut net = FakeNetwork::new();
        let close = |net: &mut FakeNetwork| {
            net.destinations
                .close(1, net.now, &net.lookups, &mut net.out)
        };
        net.connect(1, 2, "10.0.0.1:3128", None);
        net.send(1, GET);
        net.reply(1, 200);
        net.send(1, SECOND);
        if closes_first {
            close(&mut net);
        }
        if retries {
            net.connect(3, 2, "10.0.0.1:3128", None);
            net.send(3, SECOND);
            net.reply(3, 403);
        }
        close(&mut net);
        net.wait(10);
        let mut seen = net.take();
        seen.retain(|line| line.contains("b.example"));
        let expected = if retries {
            "2 denied b.example:80"
        } else {
            "2 asked b.example:80"
        };
        assert_eq!(seen, [expected]);
    }
}
