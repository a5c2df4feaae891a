//! The HTTP/1.1 server of the proxy and the bridge, the guards in front of it, and clients.

pub mod client;
mod guard;

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Semaphore;

pub use self::guard::{Guard, GuardOptions, TOKEN_VARIABLE};

pub const BODY_MAX: usize = 64 << 20;
/// How long a client may take over its headers, and may pause in its body or in reading.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long it may take over the whole of a body.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(300);
const CONNECTIONS_MAX: usize = 512;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Response = hyper::Response<Body>;

/// The client's end of a connection, and ours.
pub type ConnectionAddresses = (SocketAddr, SocketAddr);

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

/// Serves for ever, on a thread of its own.
pub fn serve<F>(
    listener: std::net::TcpListener,
    guard: Guard,
    answer: impl Fn(Request<Incoming>, ConnectionAddresses) -> F + Send + Sync + 'static,
) -> Result<()>
where
    F: Future<Output = Response> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let (shared, places) = (
        Arc::new((guard, answer)),
        Arc::new(Semaphore::new(CONNECTIONS_MAX)),
    );
    let accept = async move {
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((addresses, stream)) = listener
                .accept()
                .await
                .and_then(|(stream, client)| Ok(((client, stream.local_addr()?), stream)))
            else {
                // Probably out of descriptors.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let _ = stream.set_nodelay(true);
            #[cfg(target_os = "linux")]
            let _ = nix::sys::socket::setsockopt(
                &stream,
                nix::sys::socket::sockopt::TcpUserTimeout,
                &(4 * CLIENT_TIMEOUT.as_millis() as u32),
            );
            let shared = shared.clone();
            let service = hyper::service::service_fn(move |mut request| {
                let answer = shared
                    .0
                    .authorize(&mut request)
                    .map(|()| shared.1(request, addresses));
                async move {
                    Ok::<_, Infallible>(match answer {
                        Ok(answer) => answer.await,
                        Err((status, reason)) => error_response(status, reason),
                    })
                }
            });
            tokio::spawn(async move {
                let mut server = hyper::server::conn::http1::Builder::new();
                server
                    .timer(TokioTimer::new())
                    .header_read_timeout(CLIENT_TIMEOUT)
                    .auto_date_header(false);
                let _ = server
                    .serve_connection(TokioIo::new(stream), service)
                    .with_upgrades()
                    .await;
                drop(place);
            });
        }
    };
    std::thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(accept))?;
    Ok(())
}

pub fn json_response(status: StatusCode, json: String) -> Response {
    let has_body = !json.is_empty();
    let mut response = Response::new(
        Full::new(json.into())
            .map_err(|never| match never {})
            .boxed_unsync(),
    );
    *response.status_mut() = status;
    response
        .headers_mut()
        .extend(has_body.then(|| (CONTENT_TYPE, HeaderValue::from_static("application/json"))));
    response
}

/// In a shape that both JSON-RPC's and the model APIs' clients show.
pub fn error_response(status: StatusCode, reason: &str) -> Response {
    let error = serde_json::json!({"code": -32000, "type": "sandtrail_error", "message": format!("sandtrail: {reason}")});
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
    anyhow::ensure!(url.fragment().is_none(), "a base URL has no #");
    Ok(url)
}
