//! Recognises the connections by which a proxy or a relay in the sandbox passes on a request.
//!
//! `curl` may ask `socat`, which asks a proxy, which connects to the host. All of that is one
//! contact, by `curl`. A connection is taken for a later link of such a chain if its process serves
//! another connection that has asked a proxy for the same host.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::RELAY_TIMEOUT;
use super::connection::OutgoingConnection;
use crate::bounded_cache::BoundedCache;
use crate::event::text::file_name;
use crate::event::{Event, Net, Process, ProcessId};
use crate::source::kernel::handshake::HostRequest;

/// Forgetting a server, or not looking at a connection, only shows a relay as a contact of its own.
const SERVERS_KEPT: usize = 1024;
const SERVED_MAX: usize = 512;
const UNIX_NAMES_KEPT: usize = 8;

type Connections = HashMap<u64, OutgoingConnection>;

/// A process that has accepted a connection, with the children that it forks to serve them.
struct Acceptor {
    exe: Option<Arc<str>>,
    /// The names of the Unix sockets that it has lately accepted on, and connected to. The rest of
    /// a path can differ between mount namespaces.
    listens_at: VecDeque<String>,
    connects_to: VecDeque<String>,
}

/// A connection that a process may be serving.
struct ServedConnection<'a> {
    source: &'a OutgoingConnection,
    /// Another process accepted it, and passes it on through a Unix socket.
    is_behind_unix: bool,
}

pub struct RelayDetector {
    acceptors: BoundedCache<ProcessId, Acceptor>,
    /// The socket of each open connection, by its own port and its peer's.
    by_ports: HashMap<(u16, u16), u64>,
    /// The open connections that have both ends in the sandbox, and who accepted each.
    served: HashMap<u64, ProcessId>,
}

impl Default for RelayDetector {
    fn default() -> RelayDetector {
        RelayDetector {
            acceptors: BoundedCache::new(SERVERS_KEPT),
            by_ports: HashMap::default(),
            served: HashMap::default(),
        }
    }
}

impl RelayDetector {
    pub fn add_connection(&mut self, socket: u64, connection: &OutgoingConnection) {
        if let Some(port) = connection.local_port {
            self.by_ports.insert((port, connection.peer.port()), socket);
        }
    }

    pub fn remove_connection(&mut self, socket: u64, connection: &OutgoingConnection) {
        if let Some(port) = connection.local_port {
            self.by_ports.remove(&(port, connection.peer.port()));
        }
        self.served.remove(&socket);
    }

    pub fn add_accept(&mut self, accept: &Event) {
        let (Some(process), Some(net)) = (&accept.process, &accept.detail().net) else {
            return;
        };
        let acceptor = self
            .acceptors
            .touch_or_insert_with(&process.id, || Acceptor {
                exe: process.exe.clone(),
                listens_at: VecDeque::new(),
                connects_to: VecDeque::new(),
            });
        remember_name(&mut acceptor.listens_at, net);
        if let Some(ports) = net.port.zip(net.local_port)
            && let Some(socket) = self.by_ports.get(&ports)
            && self.served.len() < SERVED_MAX
        {
            self.served.insert(*socket, process.id);
        }
    }

    pub fn add_unix_connect(&mut self, connect: &Event) {
        if let (Some(process), Some(net)) = (&connect.process, &connect.detail().net)
            && let Some((id, _)) = self.acceptor_of(process)
            && let Some(mut acceptor) = self.acceptors.remove(&id)
        {
            remember_name(&mut acceptor.connects_to, net);
            self.acceptors.insert(id, acceptor);
        }
    }

    /// Whether this is a proxy's connect to the very host that it has been asked for.
    pub fn is_onward_connect(&self, connect: &Event, connections: &Connections) -> bool {
        let (Some(process), Some(net)) = (&connect.process, &connect.detail().net) else {
            return false;
        };
        let served = self.served_by(process, connections);
        served.iter().any(|ServedConnection { source, .. }| {
            let Some(asked) = source.asked_for.as_ref() else {
                return false;
            };
            let is_its_host = match (asked.address(), &net.host) {
                (Some(address), _) => net.address == Some(address),
                (None, Some(name)) => *name == asked.host,
                // A name from /etc/hosts has no DNS query.
                (None, None) => true,
            };
            !source.requests.is_empty() && asked.port == net.port && is_its_host
        })
    }

    /// Whether a connect may prove to be a relay's. One that only copies bytes connects before it
    /// has any, and even before its client's connect to a Unix socket has returned.
    pub fn may_be_relaying(&self, connect: &Event, connections: &Connections) -> bool {
        let Some(process) = &connect.process else {
            return false;
        };
        let Some((id, acceptor)) = self.acceptor_of(process) else {
            return false;
        };
        self.served.iter().any(|(socket, accepted_by)| {
            let Some(source) = connections.get(socket) else {
                return false;
            };
            let may_serve_it = *accepted_by == id || !acceptor.listens_at.is_empty();
            let is_own = source
                .process
                .as_ref()
                .is_some_and(|it| it.id == process.id);
            let is_silent = source.asked_for.is_none() && source.server_name.is_none();
            let is_new = connect.time.since(source.opened) < RELAY_TIMEOUT;
            may_serve_it && !is_own && ((is_silent && is_new) || !source.requests.is_empty())
        })
    }

    /// Whether `socket` passes on another connection's request when it names this host.
    pub fn is_passing_on(&self, socket: u64, request: &HostRequest, all: &Connections) -> bool {
        let Some(connection) = all.get(&socket) else {
            return false;
        };
        let Some(process) = &connection.process else {
            return false;
        };
        self.served_by(process, all).iter().any(|served| {
            let source = served.source;
            let Some(asked) = &source.asked_for else {
                return false;
            };
            let is_same_request =
                asked.host == request.host && request.port.is_none_or(|it| asked.port == Some(it));
            let is_same_name = source.server_name.as_ref() == Some(&request.host);
            // Two connections to one proxy are two requests. Behind a Unix socket, the same address
            // is in another network namespace.
            let is_next_link = source.peer != connection.peer || served.is_behind_unix;
            is_next_link && (is_same_request || is_same_name)
        })
    }

    /// The sandbox's own connections that a process may be serving.
    fn served_by<'a>(
        &self,
        process: &Process,
        connections: &'a Connections,
    ) -> Vec<ServedConnection<'a>> {
        let Some((id, acceptor)) = self.acceptor_of(process) else {
            return Vec::new();
        };
        let passes_on_to_it = |other: &Acceptor| {
            other
                .connects_to
                .iter()
                .any(|name| acceptor.listens_at.contains(name))
        };
        let mut served = Vec::new();
        for (socket, accepted_by) in &self.served {
            let is_behind_unix = *accepted_by != id;
            let is_its =
                !is_behind_unix || self.acceptors.get(accepted_by).is_some_and(passes_on_to_it);
            if is_its && let Some(source) = connections.get(socket) {
                served.push(ServedConnection {
                    source,
                    is_behind_unix,
                });
            }
        }
        served
    }

    /// The process itself, or the parent that forked it to serve one connection.
    fn acceptor_of(&self, process: &Process) -> Option<(ProcessId, &Acceptor)> {
        if let Some(acceptor) = self.acceptors.get(&process.id) {
            return Some((process.id, acceptor));
        }
        let parent = process.parent?;
        let acceptor = self.acceptors.get(&parent)?;
        (acceptor.exe == process.exe).then_some((parent, acceptor))
    }
}

fn remember_name(names: &mut VecDeque<String>, socket: &Net) {
    if let Some(name) = socket.path.as_deref().map(file_name)
        && !names.iter().any(|known| known == name)
    {
        names.push_front(name.to_owned());
        names.truncate(UNIX_NAMES_KEPT);
    }
}
