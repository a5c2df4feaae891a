//! Reads socket addresses from records, and normalises them.

use std::net::{IpAddr, SocketAddr};

use sandtrail_common::kernel::{SocketInfo, Tag, part};

use super::files::FileTranslator;
use super::path::{RawPath, UnresolvedPath, components};
use super::record::{ProbeRecord, RecordPart};
use crate::event::text::Encoding;
use crate::event::{Event, Net, Protocol};

const SOCK_TYPE_MASK: i32 = 0xf;

/// `None` for a family that is not recorded.
pub fn protocol(family: i32, socket_type: i32, protocol: i32) -> Option<Protocol> {
    Some(match (family, socket_type & SOCK_TYPE_MASK, protocol) {
        (libc::AF_UNIX, ..) => Protocol::Unix,
        (other, ..) if other != libc::AF_INET && other != libc::AF_INET6 => return None,
        (_, _, libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6) => Protocol::Icmp,
        (_, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP | libc::IPPROTO_MPTCP) => Protocol::Tcp,
        (_, libc::SOCK_DGRAM, _) => Protocol::Udp,
        _ => Protocol::Ip,
    })
}

pub fn protocol_of(socket: &SocketInfo) -> Option<Protocol> {
    protocol(
        socket.family.into(),
        socket.socket_type.into(),
        socket.protocol.into(),
    )
}

pub fn peer(socket: &SocketInfo) -> SocketAddr {
    SocketAddr::new(ip(socket.family, socket.peer), socket.peer_port)
}

pub fn local(socket: &SocketInfo) -> SocketAddr {
    SocketAddr::new(ip(socket.family, socket.local), socket.local_port)
}

fn ip(family: u16, bytes: [u8; 16]) -> IpAddr {
    let [a, b, c, d, ..] = bytes;
    if i32::from(family) == libc::AF_INET6 {
        IpAddr::from(bytes).to_canonical()
    } else {
        IpAddr::from([a, b, c, d])
    }
}

/// The family of the `sockaddr` that the program passed, and the bytes after it.
fn sockaddr<'a>(record: &ProbeRecord<'a>, tag: Tag) -> Option<(i32, &'a [u8])> {
    let (family, rest) = record.part(tag)?.bytes.split_first_chunk()?;
    Some((u16::from_ne_bytes(*family).into(), rest))
}

/// Connecting to `AF_UNSPEC` undoes a connection.
pub fn is_disconnect(record: &ProbeRecord) -> bool {
    sockaddr(record, Tag::Address).is_some_and(|(family, _)| family == libc::AF_UNSPEC)
}

/// The IP address that the program passed.
pub fn requested(record: &ProbeRecord) -> Option<SocketAddr> {
    let (family, rest) = sockaddr(record, Tag::Address)?;
    let (port, rest) = rest.split_first_chunk()?;
    let address = match family {
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
        // A send takes `AF_UNSPEC` to mean IPv4.
        libc::AF_INET | libc::AF_UNSPEC => IpAddr::from(*rest.first_chunk::<4>()?),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(*port)))
}

/// Where a connection to `address` really goes: Linux takes the unspecified address to mean this
/// host.
pub fn destination(address: SocketAddr) -> SocketAddr {
    let ip = match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => std::net::Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) if ip.is_unspecified() => std::net::Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    SocketAddr::new(ip, address.port())
}

pub fn inet(protocol: Protocol, address: Option<SocketAddr>) -> Net {
    let has_ports = matches!(protocol, Protocol::Tcp | Protocol::Udp);
    let port = match address {
        Some(address) if has_ports => Some(address.port()),
        _ => None,
    };
    Net {
        protocol,
        address: address.map(|address| address.ip()),
        port,
        ..Net::default()
    }
}

/// A Unix socket's name. With `trust_kernel`, the socket that the kernel found comes before the one
/// asked for.
pub fn unix(
    record: &ProbeRecord,
    trust_kernel: bool,
    files: &FileTranslator,
    event: &Event,
) -> Net {
    let mut found = None;
    let mut bound = None;
    if trust_kernel {
        found = record.part(Tag::Path).and_then(RecordPart::readable);
        bound = sockaddr(record, Tag::BoundAddress);
    }
    let path = match (found, bound, sockaddr(record, Tag::Address)) {
        // A socket bound in another mount namespace has a path that means nothing in this one.
        (Some(walk), _, requested) if requested.is_none() || !walk.has(part::OUTSIDE_ROOT) => {
            Some(RawPath::from_walk(walk))
        }
        (_, Some((_, [0, name @ ..])), _) | (_, _, Some((_, [0, name @ ..]))) => {
            let name = name
                .iter()
                .map(|byte| if *byte == 0 { b'@' } else { *byte });
            Some(RawPath {
                bytes: [b'@'].into_iter().chain(name).collect(),
                truncated: false,
            })
        }
        (_, _, Some((_, name @ [first, ..]))) => {
            let name = name.split(|byte| *byte == 0).next().unwrap_or_default();
            let base = match record.part(Tag::Base) {
                Some(cwd) if *first != b'/' => RawPath::from_walk(cwd),
                _ => RawPath::root(),
            };
            let unresolved = UnresolvedPath {
                base,
                rest: components(name).collect(),
            };
            Some(files.follow(&unresolved, record, event, true))
        }
        _ => None,
    };
    let encoding = Encoding::for_all(path.iter().map(|path| &path.bytes[..]));
    Net {
        protocol: Protocol::Unix,
        truncated: path.as_ref().is_some_and(|path| path.truncated),
        path: path.map(|path| encoding.text(&path.bytes)),
        escaped: encoding.escaped,
        ..Net::default()
    }
}
