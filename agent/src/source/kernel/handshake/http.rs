//! The host of an HTTP/1 request, and a proxy's verdict in its reply.

use httparse::{EMPTY_HEADER, Header, ParserConfig, Request, Response, Status};
use sandtrail_common::kernel::REQUEST_MAX;

use super::{HostRequest, ProxyVerdict, Reading};
use crate::event::{Net, Via};

const HEADERS_MAX: usize = 128;
/// A proxy adds one of these to a reply that it made itself.
const ERROR_HEADERS: [&str; 2] = ["x-proxy-error", "x-squid-error"];
/// More than is ever seen of one turn.
const WHOLE_TURN: usize = 2 * REQUEST_MAX;
const UNREADABLE: &str = "an HTTP request";

pub enum RequestTarget {
    /// `CONNECT HOST:PORT`.
    Tunnel(HostRequest),
    /// An absolute URL, which is how a proxy is asked.
    Url(HostRequest),
    /// A path on the peer itself, with the `Host` header if there is one.
    Path(Option<HostRequest>),
}

/// The length that it returns includes the request's body.
pub fn read_request(bytes: &[u8], is_final: bool) -> Reading<RequestTarget> {
    let mut headers = [EMPTY_HEADER; HEADERS_MAX];
    let mut request = Request::new(&mut headers);
    let status = ParserConfig::default()
        .allow_multiple_spaces_in_request_line_delimiters(true)
        .ignore_invalid_headers_in_requests(true)
        .parse_request(&mut request, bytes);
    // What was read of a request that is broken or cut short may still name its host.
    let head_len = match status {
        Ok(Status::Complete(len)) => Some(len),
        Ok(Status::Partial) if !is_final => return Reading::Incomplete,
        _ => None,
    };
    let (Some(method), Some(target), Some(_)) = (request.method, request.path, request.version)
    else {
        return read_broken_line(bytes, status.is_ok());
    };
    let header = |name: &str| value_of(request.headers, name);
    let target = if method.eq_ignore_ascii_case("CONNECT") {
        host_of(target, Some(443), Via::Connect).map(RequestTarget::Tunnel)
    } else if let Some(default_port) = default_port(target) {
        host_of(target, Some(default_port), Via::Http).map(RequestTarget::Url)
    } else if let Some(host) = header("host") {
        host_of(host, None, Via::Http).map(|host| RequestTarget::Path(Some(host)))
    } else {
        head_len.map(|_| RequestTarget::Path(None))
    };
    let Some(target) = target else {
        return Reading::Unreadable(UNREADABLE);
    };
    let body_len = match (header("transfer-encoding"), header("content-length")) {
        (None, None) => Some(0),
        (None, Some(len)) => len.parse().ok(),
        (Some(_), _) => None,
    };
    let len = match head_len.zip(body_len) {
        Some((head_len, body_len)) => head_len.saturating_add(body_len),
        None => WHOLE_TURN,
    };
    Reading::Complete(target, len)
}

/// `None` is an interim reply, which another follows.
pub fn read_reply(bytes: &[u8], is_tunnel: bool, is_final: bool) -> Reading<Option<ProxyVerdict>> {
    let mut headers = [EMPTY_HEADER; HEADERS_MAX];
    let mut reply = Response::new(&mut headers);
    let status = ParserConfig::default()
        .allow_multiple_spaces_in_response_status_delimiters(true)
        .ignore_invalid_headers_in_responses(true)
        .parse_response(&mut reply, bytes);
    let head_len = match status {
        Ok(Status::Complete(len)) => Some(len),
        Ok(Status::Partial) if !is_final => return Reading::Incomplete,
        _ => None,
    };
    let verdict = match (reply.code, head_len) {
        (None, _) => return Reading::Foreign,
        (Some(100 | 102 | 103), Some(len)) => return Reading::Complete(None, len),
        (Some(407), _) => ProxyVerdict::LoginNeeded,
        (Some(code), _) if is_tunnel => tunnel_verdict(code),
        (Some(code), _) => plain_verdict(code, reply.headers),
    };
    Reading::Complete(Some(verdict), bytes.len())
}

/// Only the proxy can have written the reply to a `CONNECT`.
fn tunnel_verdict(code: u16) -> ProxyVerdict {
    match code {
        200..300 => ProxyVerdict::Allowed,
        408 | 504 => ProxyVerdict::Failed(libc::ETIMEDOUT),
        500.. => ProxyVerdict::Failed(libc::EHOSTUNREACH),
        _ => ProxyVerdict::Denied,
    }
}

/// The reply to a plain request may be the proxy's own, or the host's.
fn plain_verdict(code: u16, headers: &[Header]) -> ProxyVerdict {
    let has = |name: &str| value_of(headers, name).is_some();
    let mentions = |name: &str, word: &str| {
        value_of(headers, name).is_some_and(|value| value.to_ascii_lowercase().contains(word))
    };
    let is_own = ERROR_HEADERS.into_iter().any(has) || mentions("proxy-status", "error=");
    match code {
        400.. if is_own => tunnel_verdict(code),
        // A proxy adds `Via` to what it passes on.
        _ if has("via") => ProxyVerdict::Allowed,
        403 | 451 => ProxyVerdict::DeniedOrPassedOn,
        502 => ProxyVerdict::FailedOrPassedOn(libc::EHOSTUNREACH),
        504 => ProxyVerdict::FailedOrPassedOn(libc::ETIMEDOUT),
        // tinyproxy has no other code for a host that it cannot reach.
        500 if mentions("server", "proxy") => ProxyVerdict::FailedOrPassedOn(libc::EHOSTUNREACH),
        _ => ProxyVerdict::Allowed,
    }
}

fn value_of<'a>(headers: &[Header<'a>], name: &str) -> Option<&'a str> {
    let header = headers
        .iter()
        .find(|it| it.name.eq_ignore_ascii_case(name))?;
    Some(str::from_utf8(header.value).unwrap_or_default().trim())
}

/// The port that a target's scheme implies, if the target is an absolute URL.
fn default_port(target: &str) -> Option<u16> {
    let (scheme, _) = target.split_once("://")?;
    match scheme.to_ascii_lowercase().as_str() {
        "http" | "ws" => Some(80),
        "https" | "wss" => Some(443),
        "ftp" => Some(21),
        _ => None,
    }
}

/// The host of a URL or of `HOST:PORT`, without any login or path.
fn host_of(target: &str, default_port: Option<u16>, via: Via) -> Option<HostRequest> {
    let net = Net::from_endpoint(target);
    let host = net
        .host
        .or(net.address.map(|address| address.to_string()))?;
    HostRequest::new(&host, net.port.or(default_port), via)
}

/// A first line that is cut short or malformed may still be meant as HTTP. But other protocols have
/// commands such as `GET /key` and `CONNECT {…}`.
fn read_broken_line(bytes: &[u8], is_cut_short: bool) -> Reading<RequestTarget> {
    let line = bytes
        .split(|byte| *byte == b'\n')
        .next()
        .unwrap_or_default();
    let line = String::from_utf8_lossy(line);
    let Some((method, target)) = line.split_once(' ') else {
        return Reading::Foreign;
    };
    let is_http = match method {
        "CONNECT" => !target.starts_with('{'),
        "GET" | "HEAD" | "POST" | "PUT" | "PATCH" | "DELETE" | "OPTIONS" => {
            default_port(target).is_some()
                || (target.starts_with('/') && (is_cut_short || target.contains(" HTTP/1")))
        }
        _ => false,
    };
    if !is_http {
        return Reading::Foreign;
    }
    // The host of a URL is whole once its path has begun.
    let has_whole_host = target.matches('/').count() > 2;
    if let Some(port) = default_port(target)
        && has_whole_host
        && let Some(host) = host_of(target, Some(port), Via::Http)
    {
        return Reading::Complete(RequestTarget::Url(host), WHOLE_TURN);
    }
    Reading::Unreadable(UNREADABLE)
}
