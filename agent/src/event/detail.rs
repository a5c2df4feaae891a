//! The objects that only some types of event have.

use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Finding, Inference, Log, Policy, ProcessId, Time, Tool, is_false};

macro_rules! detail {
    ($($field:ident: $type:ty,)+) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        pub struct Detail {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)+
        }

        impl Detail {
            pub const NONE: Detail = Detail { $($field: None,)+ };
        }
    };
}

detail! {
    exit: Exit,
    net: Net,
    dns: Dns,
    tool: Tool,
    inference: Inference,
    policy: Policy,
    log: Log,
    coverage: Coverage,
    finding: Finding,
    gap: Gap,
    health: Health,
    update: Update,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Exit {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<i32>,
    /// The name of the signal that ended the process, as `SIGKILL`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
    /// Since the fork.
    pub duration_ms: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Net {
    pub protocol: Protocol,
    /// The other end; on `net.listen`, this one. An IPv4 address is never in its IPv6 form.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// This end's port, of a connection that was accepted, or made over TCP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_port: Option<u16>,
    /// A Unix socket's path, or its abstract name after `@`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The name for which the sandbox was last given this address by DNS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_sent: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_received: Option<u64>,
    /// The path was cut at a limit.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
    /// Some bytes were not UTF-8: in the strings here, `\xNN` and `\\` are escapes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub escaped: bool,
}

impl Net {
    /// The other end of a connection, by name if it has one.
    pub fn endpoint(&self) -> String {
        match (&self.path, &self.host, self.address, self.port) {
            (Some(path), ..) => path.clone(),
            (_, Some(host), _, Some(port)) => format!("{host}:{port}"),
            (_, _, Some(address), Some(port)) => SocketAddr::new(address, port).to_string(),
            (_, Some(host), ..) => host.clone(),
            (_, _, Some(address), None) => address.to_string(),
            _ => "a socket".into(),
        }
    }

    /// A datagram to a name server, of which a `dns.query` tells more.
    pub fn is_a_lookup(&self) -> bool {
        self.protocol == Protocol::Udp && self.port == Some(53)
    }

    pub fn is_loopback(&self) -> bool {
        self.address.is_some_and(|address| address.is_loopback() || address.is_unspecified())
    }

    /// A destination as a log gives it, by name or by address.
    pub fn to(host: &str, port: Option<u16>) -> Net {
        let host = host.trim_matches(['[', ']']).trim_end_matches('.');
        let address = host.parse::<IpAddr>().ok().map(|address| address.to_canonical());
        Net { address, port, host: address.is_none().then(|| host.to_ascii_lowercase()), ..Net::default() }
    }

    /// `HOST:PORT` or `HOST`. An IPv6 address need not be in brackets: its last part is the port if it can be.
    pub fn to_endpoint(endpoint: &str) -> Net {
        // Of a URL, the rest may hold secrets.
        let authority = endpoint.split_once("://").map_or(endpoint, |(_, rest)| rest).split(['/', '?', '#']).next();
        let endpoint = authority.and_then(|authority| authority.rsplit('@').next()).unwrap_or_default();
        let is_host = |host: &str| !host.contains(':') || Net::to(host, None).address.is_some();
        let split = endpoint.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = split.filter(|(host, _)| is_host(host)).unzip();
        Net::to(host.unwrap_or(endpoint), port)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Unix,
    Icmp,
    /// A raw socket, or any other protocol over IP.
    Ip,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Dns {
    /// In lower case, without the final dot.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// Addresses and names. Absent if no answer came.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answers: Option<Vec<String>>,
    /// The server's verdict, as `NOERROR` or `NXDOMAIN`. Absent if no answer came.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rcode: Option<String>,
    /// The answer was too long to read.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
    /// Some bytes were not UTF-8: in the strings here, `\xNN` and `\\` are escapes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub escaped: bool,
}

/// What is and is not being observed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Coverage {
    pub mode: Mode,
    pub missing: Vec<Lack>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Kernel,
    Logs,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Lack {
    /// What cannot be seen.
    pub what: String,
    pub reason: String,
    /// How to get it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

/// Something happened that the trail does not hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    pub reason: GapReason,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// With `restart`: the time of the last event before it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// The log that could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// Where in that log, in bytes of its text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// What is wrong there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    /// The kernel made records faster than the collector took them.
    RingFull,
    /// There were more cgroups, processes, connections or calls at once than can be tracked.
    TableFull,
    /// The kernel skipped a probe in the last few seconds, perhaps for an event of this sandbox.
    ProbeSkipped,
    /// Work done through io_uring could not be resolved.
    IoUring,
    /// A name in a program's memory, or a descriptor, was gone before it could be read.
    Unreadable,
    /// A line of a log, or a message from a tap, was malformed or too long.
    BadLine,
    /// A log, or the rest of one, could not be read.
    LogUnread,
    /// A tap could not report some messages.
    TapDropped,
    /// The trail could not be written for a time.
    WriteFailed,
    /// The daemon was not running, from `gap.since` until now.
    Restart,
    /// The sandbox had been running for a while when the daemon learned that it was wanted.
    FoundLate,
    /// The oldest events were removed, to keep within the limits of age and size.
    Retention,
}

impl GapReason {
    pub const ALL: [GapReason; 12] = {
        use GapReason::*;
        [
            RingFull,
            TableFull,
            ProbeSkipped,
            IoUring,
            Unreadable,
            BadLine,
            LogUnread,
            TapDropped,
            WriteFailed,
            Restart,
            FoundLate,
            Retention,
        ]
    };
}

/// A part of the recording changed its state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub part: String,
    pub state: Condition,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Health {
    /// With a `complaint`, the part is degraded; with none, it is well.
    pub fn new(part: String, complaint: Option<String>) -> Health {
        Health { part, state: if complaint.is_some() { Condition::Degraded } else { Condition::Ok }, reason: complaint }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Ok,
    Degraded,
}

/// Which earlier events get the new `cause`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Update {
    /// Every event so far of this process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<ProcessId>,
    /// These events, by `seq`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<u64>,
}
