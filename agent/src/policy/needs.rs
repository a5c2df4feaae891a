//! What a sandbox would have to allow for an event.

use std::net::IpAddr;
use std::sync::Arc;

pub use super::places::SandboxPlaces;
use crate::event::{Access, Cause, Event, Net};
use crate::model::paths::{PathClass, is_within};

/// How a sandbox or the system says no.
pub(super) const REFUSALS: [&str; 3] = ["EACCES", "EPERM", "EROFS"];

/// What a sandbox confines, and so whose events its policy must allow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PolicyScope {
    /// The agent with all that it starts.
    Agent,
    /// All that tool calls do.
    Calls,
    /// The programs that tool calls start, but not the agent's own file tools.
    Commands,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum NeededAccess {
    Read(Arc<str>),
    Write(Arc<str>),
    Connect(Destination),
    UnixSocket(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    /// A name or an address.
    pub host: String,
    pub port: Option<u16>,
}

/// How a write changes its path.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum WriteKind {
    #[default]
    InPlace,
    Create,
    /// It deletes the path, or renames something from it or to it.
    Replace,
}

/// One need, with what its event says about it.
#[derive(Clone, Debug)]
pub struct ObservedAccess {
    pub need: NeededAccess,
    pub cause: Option<Arc<Cause>>,
    pub program: Option<Arc<str>>,
    /// For a connection: the programs above that one.
    pub ancestors: Vec<Arc<str>>,
    pub was_denied: bool,
    pub write: WriteKind,
    /// The outermost folder that the run made, of those that are the path or hold it.
    pub new_folder: Option<Arc<str>>,
    /// The path in the trail is not the real one, since it was cut, escaped or masked.
    pub is_inexact: bool,
    /// What the host's name led to.
    pub address: Option<IpAddr>,
    pub is_tcp: bool,
    /// It speaks HTTP, TLS or SOCKS, so it is likely to follow a proxy's variables.
    pub can_use_proxy: bool,
}

impl NeededAccess {
    pub fn verb(&self) -> &'static str {
        match self {
            NeededAccess::Read(_) => "read",
            NeededAccess::Write(_) => "write",
            NeededAccess::Connect(_) | NeededAccess::UnixSocket(_) => "connect",
        }
    }

    pub fn target(&self) -> String {
        match self {
            NeededAccess::Read(path) | NeededAccess::Write(path) => path.to_string(),
            NeededAccess::Connect(destination) => destination.to_string(),
            NeededAccess::UnixSocket(path) => path.clone(),
        }
    }

    /// The needs of one event by itself, without regard to its outcome.
    pub fn of(event: &Event) -> Vec<NeededAccess> {
        if let Some(file) = &event.file {
            let is_read = file.access == Some(Access::Read) && !file.created;
            let paths = [file.path.clone()].into_iter().chain(file.to.clone());
            return paths
                .map(if is_read {
                    NeededAccess::Read
                } else {
                    NeededAccess::Write
                })
                .collect();
        }
        let net = event.detail().net.as_ref();
        net.and_then(Destination::of)
            .map(NeededAccess::Connect)
            .into_iter()
            .collect()
    }
}

impl Destination {
    pub(super) fn of(net: &Net) -> Option<Destination> {
        let host = net.host.clone().or(net.address.map(|it| it.to_string()))?;
        Some(Destination {
            host,
            port: net.port,
        })
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    pub fn is_loopback(&self) -> bool {
        Net::from_host(&self.host, None).is_loopback()
    }

    /// Whether it is a plain name or address, in which no format could see a pattern.
    pub fn is_plain(&self) -> bool {
        let is_label = |label: &str| {
            !label.is_empty()
                && label
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
        };
        self.address().is_some() || self.host.split('.').all(is_label)
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&Net::from_host(&self.host, self.port).endpoint())
    }
}

impl ObservedAccess {
    pub fn new(need: NeededAccess) -> ObservedAccess {
        ObservedAccess {
            need,
            cause: None,
            program: None,
            ancestors: Vec::new(),
            was_denied: false,
            write: WriteKind::default(),
            new_folder: None,
            is_inexact: false,
            address: None,
            is_tcp: true,
            can_use_proxy: true,
        }
    }

    pub(super) fn by(event: &Event, need: NeededAccess) -> ObservedAccess {
        let is_refused = event
            .error
            .as_deref()
            .is_some_and(|it| REFUSALS.contains(&it));
        ObservedAccess {
            cause: event.cause.clone(),
            program: event.process.as_ref().and_then(|it| it.exe.clone()),
            was_denied: is_refused || event.is_denial(),
            ..ObservedAccess::new(need)
        }
    }
}

/// Every sandbox gives its command a `/proc` and the harmless devices of its own.
pub fn is_provided(path: &str) -> bool {
    is_within(path, "/proc")
        || is_within(path, "/dev/shm")
        || matches!(path, "/dev/random" | "/dev/urandom" | "/dev/full")
        || PathClass::of(path) == PathClass::Sink
}
