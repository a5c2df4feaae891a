//! HTTP code that the proxy, the bridge and the exporters share: a server, access control and
//! clients.

pub mod client;
mod guard;
mod server;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};

pub use self::guard::{AccessArgs, AccessGuard, TOKEN_VARIABLE};
pub use self::server::serve;

pub const BODY_MAX: usize = 64 << 20;
/// How long a client may take over its headers, and may pause in its body or in reading.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long it may take over the whole of a body.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(300);

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Response = hyper::Response<Body>;

/// The two ends of a connection to one of our listeners.
#[derive(Clone, Copy)]
pub struct ConnectionAddresses {
    pub client: SocketAddr,
    pub local: SocketAddr,
}

/// `HOST:PORT`, or a port alone for loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr> {
    let on_loopback = text
        .trim_start_matches(':')
        .parse()
        .ok()
        .map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|| text.to_socket_addrs().ok()?.min())
        .context("give HOST:PORT or a port, as in 127.0.0.1:9100")
}

pub fn json_response(status: StatusCode, json: String) -> Response {
    let has_body = !json.is_empty();
    let mut response = Response::new(
        Full::new(json.into())
            .map_err(|never| match never {})
            .boxed_unsync(),
    );
    *response.status_mut() = status;
    if has_body {
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    response
}

/// An error in a shape that the clients of both JSON-RPC and the model APIs display.
pub fn error_response(status: StatusCode, reason: &str) -> Response {
    let error = serde_json::json!({
        "code": -32000,
        "type": "sandtrail_error",
        "message": format!("sandtrail: {reason}"),
    });
    json_response(
        status,
        serde_json::json!({"jsonrpc": "2.0", "id": null, "error": error}).to_string(),
    )
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub fn parse_upstream(text: &str) -> Result<url::Url> {
    let url = url::Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.has_host());
    let url = url.context("give a URL such as https://api.anthropic.com")?;
    anyhow::ensure!(
        url.fragment().is_none(),
        "a base URL must not contain a # fragment"
    );
    Ok(url)
}
