//! Connections, and questions to name servers.

use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::is_false;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Net {
    pub protocol: Protocol,
    /// The other end; on `net.listen`, this one. An IPv4 address is never in its IPv6 form.
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    /// This end's port, of a connection that was accepted, or made over TCP.
    pub local_port: Option<u16>,
    /// A Unix socket's path, or its abstract name after `@`.
    pub path: Option<String>,
    /// The name for which the sandbox was last given this address by DNS. On `net.destination`, it
    /// is the name or the address that the program asked for, which is the program's own claim.
    pub host: Option<String>,
    /// How the program named its destination.
    pub via: Option<Via>,
    /// The proxy that was asked, as `ADDRESS:PORT`.
    #[schemars(example = &"127.0.0.1:3128")]
    pub proxy: Option<SocketAddr>,
    /// Whether the proxy refused the request. Absent if no proxy answered.
    pub denied: Option<bool>,
    /// The `HOST:PORT` that the proxy was asked for, if the program named another host inside the
    /// tunnel.
    pub tunnel: Option<String>,
    /// A proxy or a relay in the sandbox made this connection to pass on another's request.
    #[serde(default, skip_serializing_if = "is_false")]
    pub relayed: bool,
    pub bytes_sent: Option<u64>,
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
            (_, Some(host), _, Some(port)) if host.contains(':') => format!("[{host}]:{port}"),
            (_, Some(host), _, Some(port)) => format!("{host}:{port}"),
            (_, _, Some(address), Some(port)) => SocketAddr::new(address, port).to_string(),
            (_, Some(host), ..) => host.clone(),
            (_, _, Some(address), None) => address.to_string(),
            _ => "a socket".into(),
        }
    }

    /// A datagram to a name server, of which a `dns.query` tells more.
    pub fn is_dns_lookup(&self) -> bool {
        self.protocol == Protocol::Udp && self.port == Some(53)
    }

    pub fn is_loopback(&self) -> bool {
        match self.address {
            Some(address) => address.is_loopback() || address.is_unspecified(),
            None => self.host.as_deref() == Some("localhost"),
        }
    }

    /// The address that the socket itself is connected to.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.proxy
            .or_else(|| Some(SocketAddr::new(self.address?, self.port?)))
    }

    /// Whether it only repeats the contact that began its chain of relays. A relay's connection to
    /// an address that has no name may lead anywhere, so it does not.
    pub fn repeats_a_contact(&self) -> bool {
        self.relayed && (self.host.is_some() || self.is_loopback())
    }

    /// A destination as a log gives it, by name or by address.
    pub fn from_host(host: &str, port: Option<u16>) -> Net {
        let host = host.trim_matches(['[', ']']).trim_end_matches('.');
        let address = host
            .parse::<IpAddr>()
            .ok()
            .map(|address| address.to_canonical());
        Net {
            address,
            port,
            host: address.is_none().then(|| host.to_ascii_lowercase()),
            ..Net::default()
        }
    }

    /// `HOST:PORT` or `HOST`. An IPv6 address need not be in brackets: its last part is the port if it can be.
    pub fn from_endpoint(endpoint: &str) -> Net {
        // Of a URL, the rest may hold secrets.
        let authority = endpoint
            .split_once("://")
            .map_or(endpoint, |(_, rest)| rest)
            .split(['/', '?', '#'])
            .next();
        let endpoint = authority
            .and_then(|authority| authority.rsplit('@').next())
            .unwrap_or_default();
        let is_host =
            |host: &str| !host.contains(':') || Net::from_host(host, None).address.is_some();
        let split = endpoint
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = split.filter(|(host, _)| is_host(host)).unzip();
        Net::from_host(host.unwrap_or(endpoint), port)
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

/// The part of a connection's first bytes that named its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Via {
    /// An HTTP `CONNECT` request.
    Connect,
    /// A SOCKS request.
    Socks,
    /// The absolute URL or the `Host` header of an HTTP request.
    Http,
    /// The server name of a TLS ClientHello.
    Tls,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Dns {
    /// In lower case, without the final dot.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// Addresses and names. Absent if no answer came.
    pub answers: Option<Vec<String>>,
    /// The server's verdict, as `NOERROR` or `NXDOMAIN`. Absent if no answer came.
    pub rcode: Option<String>,
    /// The answer was too long to read.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
    /// Some bytes were not UTF-8: in the strings here, `\xNN` and `\\` are escapes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub escaped: bool,
}
