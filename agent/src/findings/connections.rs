//! Which connects have been followed by a destination that says more.
//!
//! A finding should name the host, and not the proxy that was asked for it. But a host is the
//! sandbox's own claim, so it only stands in for a peer that cannot be a stranger's server.

use std::net::IpAddr;
use std::time::Duration;

use super::actors::Actor;
use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind, Net, ProcessId, Protocol};

/// A destination is recorded at most this long after its connect, however slow the proxy is.
pub const DESTINATION_DELAY_MAX: Duration = Duration::from_secs(5);
/// Forgetting a connection can only add the proxy's address to a finding.
const CONNECTIONS_KEPT: usize = 4096;

enum ConnectionState {
    Open,
    /// It asked for this `HOST:PORT`.
    Named(String),
}

/// The open connections whose connects may be left out of findings in favour of their hosts.
pub struct ConnectReplacements(BoundedCache<(ProcessId, u16), ConnectionState>);

impl ConnectReplacements {
    pub fn new() -> ConnectReplacements {
        ConnectReplacements(BoundedCache::new(CONNECTIONS_KEPT))
    }

    pub fn update(&mut self, event: &Event, actor: Option<&Actor>) {
        let (Some(key), Some(net)) = (event.connection(), &event.detail().net) else {
            return;
        };
        match event.kind {
            Kind::NetConnect if net.protocol == Protocol::Tcp && is_trusted_peer(net, actor) => {
                self.0.insert(key, ConnectionState::Open)
            }
            Kind::NetDestination
                if self.is_open(key) && (net.proxy.is_some() || net.is_loopback()) =>
            {
                self.0.insert(key, ConnectionState::Named(net.endpoint()))
            }
            Kind::NetDestination | Kind::NetClose if self.is_open(key) => {
                self.0.remove(&key);
            }
            _ => {}
        }
    }

    /// Whether this is a connect that a destination may still replace.
    pub fn awaits_destination(&self, event: &Event) -> bool {
        event.kind == Kind::NetConnect && event.connection().is_some_and(|key| self.is_open(key))
    }

    /// Whether this is a connect for which a destination stands.
    pub fn is_replaced(&self, event: &Event) -> bool {
        let (Some(key), Some(net)) = (event.connection(), &event.detail().net) else {
            return false;
        };
        match self.0.get(&key) {
            Some(ConnectionState::Named(host)) => {
                event.kind == Kind::NetConnect && *host != net.endpoint()
            }
            _ => false,
        }
    }

    fn is_open(&self, key: (ProcessId, u16)) -> bool {
        matches!(self.0.get(&key), Some(ConnectionState::Open))
    }
}

/// Whether a connect is to this machine, or to the process's own proxy on a private network.
fn is_trusted_peer(net: &Net, actor: Option<&Actor>) -> bool {
    let is_private = match net.address {
        Some(IpAddr::V4(ip)) => ip.is_private() || ip.is_link_local(),
        Some(IpAddr::V6(ip)) => ip.is_unique_local(),
        None => false,
    };
    net.is_loopback() || (is_private && actor.is_some_and(|actor| actor.has_as_proxy(net)))
}
