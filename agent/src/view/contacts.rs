//! The hosts that events contacted, each under the name that its program asked for.
//!
//! A connect names only the socket's peer. When a destination follows, it takes the connection
//! over, so that a proxy is never listed in place of the hosts behind it.

use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::text::{self, count, escape, number};
use crate::event::{Event, Kind, Net, ProcessId, Time};

pub const HOSTS_MAX: usize = 100_000;
const CALLS_PER_HOST_MAX: usize = 3;

#[derive(Debug, Default)]
pub struct HostActivity {
    /// `HOST:PORT`, a socket's path, or a name that was only looked up.
    pub name: String,
    pub first: Time,
    pub connections: u64,
    seen_denials: u64,
    logged_denials: u64,
    pub failures: u64,
    pub last_error: Option<Arc<str>>,
    /// Bytes sent and received.
    pub bytes: [u64; 2],
    /// The first few calls that contacted it.
    pub calls: Vec<Arc<str>>,
    /// The agent that contacted it as housekeeping.
    pub owner: Option<Arc<str>>,
    /// What the socket was really connected to, if the name is only the program's claim.
    pub route: Option<SocketAddr>,
    pub is_name_server: bool,
    /// The address that it was connected to by, if that is all that is known of it.
    peer: Option<SocketAddr>,
}

/// The host that an open connection counts for.
#[derive(Debug)]
struct CountedConnection {
    host: usize,
    /// A later destination takes the connection away from that host, unless this is `Certain`.
    basis: ContactBasis,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ContactBasis {
    /// The host is a bare address.
    Address,
    /// The proxy had not answered.
    Unanswered,
    Certain,
}

#[derive(Debug, Default)]
pub struct ContactTable {
    hosts: Vec<HostActivity>,
    by_name: HashMap<String, usize>,
    open: HashMap<(ProcessId, u16), CountedConnection>,
    proxies: HashSet<SocketAddr>,
    /// Addresses that were connected to for hosts of other names, in order of first use.
    routes: Vec<SocketAddr>,
    known_routes: HashSet<SocketAddr>,
    pub is_full: bool,
}

impl ContactTable {
    pub fn add(&mut self, event: &Event) {
        match (event.kind, &event.detail().net, &event.detail().dns) {
            (Kind::NetConnect, Some(net), _) => self.add_connect(event, net),
            (Kind::NetDestination, Some(net), _) => self.add_destination(event, net),
            (Kind::NetClose, Some(net), _) if !net.relayed => self.add_close(event, net),
            (Kind::PolicyDecision, Some(net), _) => self.add_verdict(event, net),
            (Kind::DnsQuery, _, Some(dns)) => {
                self.host_of(dns.name.clone(), event);
            }
            _ => {}
        }
    }

    /// In order of first appearance. Proxies are left out.
    pub fn hosts(&self) -> impl Iterator<Item = &HostActivity> {
        self.hosts.iter().filter(|host| {
            let is_replaced = host
                .peer
                .is_some_and(|peer| self.known_routes.contains(&peer));
            let is_proxy = host.peer.is_some_and(|peer| self.proxies.contains(&peer));
            !is_proxy && (!is_replaced || host.attempts() > 0)
        })
    }

    pub fn contacted(&self) -> Vec<String> {
        self.names(|host| host.connections > 0)
    }

    pub fn denied(&self) -> Vec<String> {
        self.names(|host| host.denials() > 0)
    }

    /// The proxies, and the other machines that were reached under a name that DNS did not give.
    pub fn routes(&self) -> Vec<String> {
        let is_shown =
            |route: &&SocketAddr| self.proxies.contains(route) || !route.ip().is_loopback();
        self.routes
            .iter()
            .filter(is_shown)
            .map(ToString::to_string)
            .collect()
    }

    fn names(&self, is_wanted: fn(&HostActivity) -> bool) -> Vec<String> {
        let hosts = self.hosts().filter(|host| is_wanted(host));
        hosts.map(|host| host.name.clone()).collect()
    }

    fn add_connect(&mut self, event: &Event, net: &Net) {
        if net.relayed {
            if !net.repeats_a_contact() {
                self.add_route(net.peer());
            }
            return;
        }
        let Some(index) = self.host_of(net.endpoint(), event) else {
            return;
        };
        let host = &mut self.hosts[index];
        host.peer = net.peer();
        host.is_name_server = net.is_dns_lookup();
        host.count(event);
        let basis = match net.host {
            Some(_) => ContactBasis::Certain,
            None => ContactBasis::Address,
        };
        self.track(event, index, basis);
    }

    fn add_destination(&mut self, event: &Event, net: &Net) {
        let Some(index) = self.host_of(net.endpoint(), event) else {
            return;
        };
        self.proxies
            .extend(net.proxy.filter(|_| self.proxies.len() < HOSTS_MAX));
        let earlier = event.connection().and_then(|key| self.open.remove(&key));
        let is_same_host = earlier.as_ref().is_some_and(|it| it.host == index);
        if let Some(earlier) = earlier
            && self.is_taken_over(&earlier, net, is_same_host)
        {
            let connections = &mut self.hosts[earlier.host].connections;
            *connections = connections.saturating_sub(1);
        }
        self.hosts[index].count(event);
        if net.proxy.is_some() || !is_same_host {
            self.hosts[index].route = net.peer();
            self.add_route(net.peer());
        }
        let basis = if net.host == net.address.map(|address| address.to_string()) {
            ContactBasis::Address
        } else if net.proxy.is_some() && net.denied.is_none() {
            ContactBasis::Unanswered
        } else {
            ContactBasis::Certain
        };
        self.track(event, index, basis);
    }

    /// Whether a destination tells of the same contact as its connection's last event, only better.
    fn is_taken_over(&self, earlier: &CountedConnection, net: &Net, is_same_host: bool) -> bool {
        match earlier.basis {
            // An address that a proxy was asked for is named only inside its tunnel.
            ContactBasis::Address if self.hosts[earlier.host].route.is_some() => {
                is_same_host || net.tunnel.is_some()
            }
            ContactBasis::Address => true,
            ContactBasis::Unanswered => is_same_host,
            ContactBasis::Certain => is_same_host && net.proxy.is_none(),
        }
    }

    fn add_close(&mut self, event: &Event, net: &Net) {
        let counted = event.connection().and_then(|key| self.open.remove(&key));
        let by_name = || self.by_name.get(&net.endpoint()).copied();
        if let Some(index) = counted.map(|it| it.host).or_else(by_name) {
            let [sent, received] = &mut self.hosts[index].bytes;
            *sent = sent.saturating_add(net.bytes_sent.unwrap_or(0));
            *received = received.saturating_add(net.bytes_received.unwrap_or(0));
        }
    }

    /// A verdict that has a cause is about a connection that the kernel has reported too.
    fn add_verdict(&mut self, event: &Event, net: &Net) {
        if !event.is_denial() && event.cause.is_some() {
            return;
        }
        if let Some(index) = self.host_of(net.endpoint(), event) {
            let host = &mut self.hosts[index];
            if event.is_denial() {
                host.logged_denials += 1;
            } else {
                host.connections += 1;
            }
        }
    }

    fn track(&mut self, event: &Event, host: usize, basis: ContactBasis) {
        let is_open = event.error.is_none() && !event.is_denial();
        if let Some(key) = event.connection()
            && is_open
            && self.open.len() < HOSTS_MAX
        {
            self.open.insert(key, CountedConnection { host, basis });
        }
    }

    fn add_route(&mut self, route: Option<SocketAddr>) {
        if let Some(route) = route
            && self.routes.len() < HOSTS_MAX
            && self.known_routes.insert(route)
        {
            self.routes.push(route);
        }
    }

    /// Finds or adds a host, and notes the event's cause on it. `None` if there is no room.
    fn host_of(&mut self, name: String, event: &Event) -> Option<usize> {
        let index = match self.by_name.get(&name) {
            Some(index) => *index,
            None if self.hosts.len() >= HOSTS_MAX => {
                self.is_full = true;
                return None;
            }
            None => {
                self.by_name.insert(name.clone(), self.hosts.len());
                self.hosts.push(HostActivity {
                    name,
                    first: event.time,
                    ..HostActivity::default()
                });
                self.hosts.len() - 1
            }
        };
        let host = &mut self.hosts[index];
        if host.owner.is_none()
            && let Some(cause) = &event.cause
        {
            host.owner.clone_from(&cause.owner);
        }
        if let Some(call) = event.call()
            && host.calls.len() < CALLS_PER_HOST_MAX
            && !host.calls.contains(call)
        {
            host.calls.push(call.clone());
        }
        Some(index)
    }
}

impl HostActivity {
    pub fn denials(&self) -> u64 {
        // A proxy's log repeats the denials that were seen on the connection.
        self.seen_denials.max(self.logged_denials)
    }

    pub fn attempts(&self) -> u64 {
        self.connections + self.denials() + self.failures
    }

    /// As in "2 connections, 1 denied, through 127.0.0.1:3128".
    pub fn outcome(&self) -> String {
        let mut parts = Vec::new();
        if self.connections > 0 {
            parts.push(count(self.connections, "connection"));
        }
        if self.denials() > 0 {
            parts.push(format!("{} denied", number(self.denials())));
        }
        if let Some(error) = &self.last_error {
            parts.push(format!(
                "{} failed ({})",
                number(self.failures),
                escape(error)
            ));
        }
        if self.bytes != [0, 0] {
            let [sent, received] = self.bytes.map(|bytes| match bytes {
                ..1024 => format!("{bytes} B"),
                _ => text::bytes(bytes),
            });
            parts.push(format!("{sent} sent, {received} received"));
        }
        if let Some(route) = self.route {
            parts.push(format!("through {route}"));
        }
        if parts.is_empty() {
            "looked up".into()
        } else {
            parts.join(", ")
        }
    }

    fn count(&mut self, event: &Event) {
        if event.is_denial() {
            self.seen_denials += 1;
        } else if event.error.is_some() {
            self.failures += 1;
            self.last_error.clone_from(&event.error);
        } else {
            self.connections += 1;
        }
    }
}
