//! One TCP connection that the sandbox opened, and the events that it gives.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use super::{RELAY_TIMEOUT, VERDICT_TIMEOUT, mark_relayed};
use crate::event::{Event, GapReason, Kind, Net, Process, Source, Time, Via};
use crate::source::kernel::handshake::{Handshake, HostRequest, ProxyVerdict};
use crate::source::kernel::translate::error_name;

/// A request that its proxy has not answered.
pub struct UnansweredRequest {
    pub event: Event,
    /// It has been recorded without a verdict, or it needs no event.
    pub is_reported: bool,
    /// It only passes on another connection's request.
    pub is_relayed: bool,
    pub has_reached_host: bool,
}

pub struct OutgoingConnection {
    /// The process that connected, whichever thread or child writes to the socket.
    pub process: Option<Arc<Process>>,
    pub opened: Time,
    pub peer: SocketAddr,
    /// The name that DNS gave the peer.
    peer_name: Option<String>,
    pub local_port: Option<u16>,
    pub handshake: Handshake,
    /// Its `net.connect`, while it is not known whether it is a relay's.
    pub held_connect: Option<Event>,
    pub is_relayed: bool,
    pub requests: VecDeque<UnansweredRequest>,
    /// The latest request to its proxy, and the server that it has named.
    pub asked_for: Option<HostRequest>,
    pub server_name: Option<String>,
    /// The name that DNS gave the address that its proxy was asked for.
    pub looked_up_name: Option<String>,
    /// The destination and the error of its last event.
    last_reported: Option<(Net, Option<Arc<str>>)>,
}

impl OutgoingConnection {
    pub fn new(peer: SocketAddr, connect: &Event) -> OutgoingConnection {
        OutgoingConnection {
            process: connect.process.clone(),
            opened: connect.time,
            peer,
            peer_name: connect.detail().net.as_ref().and_then(|it| it.host.clone()),
            local_port: None,
            handshake: Handshake::default(),
            held_connect: None,
            is_relayed: false,
            requests: VecDeque::new(),
            asked_for: None,
            server_name: None,
            looked_up_name: None,
            last_reported: None,
        }
    }

    /// Whether its peer can be this host, for all that DNS has said.
    pub fn may_lead_to(&self, host: &str) -> bool {
        self.peer_name.as_deref().is_none_or(|name| name == host)
    }

    pub fn is_waiting(&self) -> bool {
        self.held_connect.is_some() || self.requests.iter().any(|it| !it.is_reported)
    }

    pub fn release_connect(&mut self, is_relayed: bool, out: &mut Vec<Event>) {
        let Some(mut connect) = self.held_connect.take() else {
            return;
        };
        if is_relayed {
            self.is_relayed = true;
            mark_relayed(&mut connect);
        }
        out.push(connect);
    }

    pub fn report_overdue(&mut self, now: Time, out: &mut Vec<Event>) {
        if self.opened + RELAY_TIMEOUT <= now {
            self.release_connect(false, out);
        }
        let mut overdue = Vec::new();
        for request in &mut self.requests {
            if !request.is_reported && request.event.time + VERDICT_TIMEOUT <= now {
                request.is_reported = true;
                overdue.push(request.event.clone());
            }
        }
        for event in overdue {
            self.report(event, out);
        }
    }

    /// Gives the oldest request its verdict. Returns its event, if that says anything new.
    pub fn answer(&mut self, verdict: ProxyVerdict) -> Option<Event> {
        let request = self.requests.pop_front()?;
        let (denied, errno) = match verdict {
            ProxyVerdict::Allowed => (Some(false), 0),
            ProxyVerdict::DeniedOrPassedOn | ProxyVerdict::FailedOrPassedOn(_)
                if request.has_reached_host =>
            {
                (Some(false), 0)
            }
            ProxyVerdict::Denied | ProxyVerdict::DeniedOrPassedOn | ProxyVerdict::LoginNeeded => {
                (Some(true), 0)
            }
            ProxyVerdict::Failed(errno) | ProxyVerdict::FailedOrPassedOn(errno) => {
                (Some(false), errno)
            }
            ProxyVerdict::Unknown => (None, 0),
        };
        let is_refused = denied == Some(true) || errno != 0;
        if request.is_relayed || (request.is_reported && !is_refused) {
            return None;
        }
        let event = Event {
            error: error_name(errno),
            ..request.event
        };
        Some(event.with(|detail| {
            if let Some(net) = &mut detail.net {
                net.denied = denied;
            }
        }))
    }

    /// The connection has closed, so a tunnel that was never granted has carried nothing. A plain
    /// request may have been passed on all the same.
    pub fn fail_unanswered_tunnels(&mut self) {
        let is_tunnel = self
            .asked_for
            .as_ref()
            .is_some_and(|it| it.via != Via::Http);
        if is_tunnel && self.server_name.is_none() {
            for request in self.requests.iter_mut().filter(|it| !it.is_relayed) {
                request.event.error = error_name(libc::ECONNABORTED);
                request.is_reported = false;
            }
        }
    }

    /// Takes the unanswered plain requests of a connection that has been used before. A proxy may
    /// close such a connection at any time, and the client then sends its request again.
    pub fn take_repeatable(&mut self, is_wanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        let is_plain = self
            .asked_for
            .as_ref()
            .is_some_and(|it| it.via == Via::Http);
        let mut taken = Vec::new();
        if is_plain && self.last_reported.is_some() {
            for request in &mut self.requests {
                if !request.is_reported && is_wanted(&request.event) {
                    request.is_reported = true;
                    taken.push(request.event.clone());
                }
            }
        }
        taken
    }

    /// A connection that is kept alive gets one event for a run of requests to one host.
    pub fn report(&mut self, event: Event, out: &mut Vec<Event>) {
        let outcome = event
            .detail()
            .net
            .clone()
            .map(|net| (net, event.error.clone()));
        if outcome != self.last_reported {
            self.last_reported = outcome;
            out.push(event);
        }
    }

    pub fn proxied_event(&self, request: &HostRequest, time: Time) -> Event {
        let net = Net {
            host: self
                .looked_up_name
                .clone()
                .or_else(|| Some(request.host.clone())),
            address: request.address(),
            port: request.port,
            proxy: Some(self.peer),
            ..Net::default()
        };
        self.event(net, request.via, time)
    }

    /// `None` for a name that only repeats the host of its tunnel.
    pub fn server_name_event(&self, name: &HostRequest, time: Time) -> Option<Event> {
        let host = Some(name.host.clone());
        let net = match &self.asked_for {
            None => Net {
                host,
                address: Some(self.peer.ip()),
                port: Some(self.peer.port()),
                ..Net::default()
            },
            Some(tunnel) if tunnel.host == name.host || host == self.looked_up_name => return None,
            Some(tunnel) => Net {
                host,
                address: tunnel.address(),
                port: tunnel.port,
                proxy: Some(self.peer),
                tunnel: Some(Net::from_host(&tunnel.host, tunnel.port).endpoint()),
                ..Net::default()
            },
        };
        Some(self.event(net, name.via, time))
    }

    pub fn gap(&self, time: Time, reason: GapReason, problem: String) -> Event {
        Event {
            process: self.process.clone(),
            ..Event::gap(time, Source::Kernel, reason, Some(1)).with_problem(problem)
        }
    }

    fn event(&self, net: Net, via: Via, time: Time) -> Event {
        let event = Event {
            process: self.process.clone(),
            ..Event::new(time, Kind::NetDestination, Source::Kernel)
        };
        event.with(|detail| {
            detail.net = Some(Net {
                via: Some(via),
                local_port: self.local_port,
                ..net
            })
        })
    }
}
