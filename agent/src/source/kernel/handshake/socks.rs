//! The messages of SOCKS 4, 4a and 5. A login is stepped over, and never copied.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::{HostRequest, ProxyVerdict, Reading};
use crate::event::Via;

const CONNECT: u8 = 1;
const UNREADABLE: &str = "a SOCKS request";

pub fn read_v4_request(bytes: &[u8], is_final: bool) -> Reading<HostRequest> {
    let Some((&[_, command, high, low, a, b, c, d], rest)) = bytes.split_first_chunk() else {
        return Reading::Incomplete;
    };
    let port = u16::from_be_bytes([high, low]);
    // Little else tells SOCKS 4 from a binary protocol that starts with the same two bytes.
    let user = until_nul(rest).map_or(rest, |(user, _)| user);
    if command != CONNECT || port == 0 || user.iter().any(u8::is_ascii_control) {
        return Reading::Foreign;
    }
    let Some((_, rest)) = until_nul(rest) else {
        return cut_short(is_final);
    };
    // In SOCKS 4a, an address of 0.0.0.x says that a name follows.
    if [a, b, c] != [0, 0, 0] {
        let address = Ipv4Addr::new(a, b, c, d).to_string();
        return request(address.as_bytes(), port, bytes.len() - rest.len());
    }
    match until_nul(rest) {
        _ if d == 0 => Reading::Foreign,
        Some((name, rest)) => request(name, port, bytes.len() - rest.len()),
        None => cut_short(is_final),
    }
}

pub fn read_v4_reply(bytes: &[u8]) -> Reading<ProxyVerdict> {
    match bytes {
        [] | [_] => Reading::Incomplete,
        [_, 90, ..] => Reading::Complete(ProxyVerdict::Allowed, bytes.len()),
        [_, 91..=93, ..] => Reading::Complete(ProxyVerdict::Denied, bytes.len()),
        _ => Reading::Foreign,
    }
}

/// The version, and a list of ways to log in.
pub fn read_v5_greeting(bytes: &[u8]) -> Reading<()> {
    match bytes.get(1..).and_then(with_length) {
        Some(([], _)) => Reading::Foreign,
        Some((_, rest)) => Reading::Complete((), bytes.len() - rest.len()),
        None => Reading::Incomplete,
    }
}

/// The version, a name and a password.
pub fn read_v5_login(bytes: &[u8]) -> Reading<()> {
    let after_name = bytes.get(1..).and_then(with_length);
    match after_name.and_then(|(_, rest)| with_length(rest)) {
        Some((_, rest)) => Reading::Complete((), bytes.len() - rest.len()),
        None => Reading::Incomplete,
    }
}

pub fn read_v5_request(bytes: &[u8], is_final: bool) -> Reading<HostRequest> {
    let (address_type, rest) = match bytes {
        [5, CONNECT, 0, address_type, rest @ ..] => (*address_type, rest),
        [5, 3, 0, ..] => return Reading::Unreadable("a SOCKS request to relay datagrams"),
        [5, _, 0, _, ..] => return Reading::Unreadable(UNREADABLE),
        [5] | [5, _] | [5, _, 0] => return Reading::Incomplete,
        _ => return Reading::Foreign,
    };
    let host: Option<(Vec<u8>, &[u8])> = match address_type {
        1 => rest
            .split_first_chunk()
            .map(|(address, rest)| (Ipv4Addr::from(*address).to_string().into(), rest)),
        3 => with_length(rest).map(|(name, rest)| (name.to_vec(), rest)),
        4 => rest
            .split_first_chunk::<16>()
            .map(|(address, rest)| (Ipv6Addr::from(*address).to_string().into(), rest)),
        _ => return Reading::Unreadable(UNREADABLE),
    };
    if let Some((host, rest)) = host
        && let Some((port, rest)) = rest.split_first_chunk()
    {
        return request(&host, u16::from_be_bytes(*port), bytes.len() - rest.len());
    }
    cut_short(is_final)
}

pub fn read_v5_reply(bytes: &[u8]) -> Reading<ProxyVerdict> {
    let verdict = match bytes {
        [] | [_] => return Reading::Incomplete,
        [5, 0, ..] => ProxyVerdict::Allowed,
        [5, 2, ..] => ProxyVerdict::Denied,
        [5, 3, ..] => ProxyVerdict::Failed(libc::ENETUNREACH),
        [5, 5, ..] => ProxyVerdict::Failed(libc::ECONNREFUSED),
        [5, 6, ..] => ProxyVerdict::Failed(libc::ETIMEDOUT),
        [5, 7 | 8, ..] => ProxyVerdict::Failed(libc::EOPNOTSUPP),
        [5, ..] => ProxyVerdict::Failed(libc::EHOSTUNREACH),
        _ => return Reading::Foreign,
    };
    Reading::Complete(verdict, bytes.len())
}

fn request(host: &[u8], port: u16, len: usize) -> Reading<HostRequest> {
    let host = str::from_utf8(host).unwrap_or_default();
    match HostRequest::new(host, Some(port), Via::Socks) {
        Some(request) => Reading::Complete(request, len),
        None => Reading::Unreadable(UNREADABLE),
    }
}

fn cut_short(is_final: bool) -> Reading<HostRequest> {
    if is_final {
        Reading::Unreadable(UNREADABLE)
    } else {
        Reading::Incomplete
    }
}

/// A field that ends in a NUL, and the bytes after it.
fn until_nul(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(0, bytes)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

/// A field that has its length in its first byte, and the bytes after it.
fn with_length(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first()?;
    rest.split_at_checked((*len).into())
}
