//! A streaming reverse proxy for model APIs. It reports through the public inference hook.

mod body;
mod exchange;
mod lanes;
pub mod registry;
mod websocket;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap};
use hyper::{Method, StatusCode};
use reqwest::Client;
use sandtrail_common::inference::{Exchange, Hook, Request};
use url::Url;

use self::body::{ObservedRequestBody, ObservedResponseBody};
use self::exchange::SharedExchange;
use crate::http::{self, AccessGuard, ConnectionAddresses, Response, error_response, header};

const SANDBOX_PREFIX: &str = "/sandbox/";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// These are about one connection, and not about the request.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "host",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Chooses where to report a request, given the sandbox name in its path, if any.
pub type HookResolver = Arc<dyn Fn(Option<&str>) -> HookTarget + Send + Sync>;

#[derive(Clone)]
pub struct HookTarget {
    pub hook: Hook,
    pub sandbox: Option<String>,
    /// Whether the collector may find the sandbox from the request's connection instead.
    pub may_match_connection: bool,
}

struct ReverseProxy {
    upstream: Url,
    client: Client,
    hooks: HookResolver,
}

/// What is needed to report each request on one connection or WebSocket.
#[derive(Clone)]
struct RequestContext {
    target: HookTarget,
    url: Url,
    addresses: ConnectionAddresses,
}

pub fn client(upstream: &Url) -> Result<Client> {
    let mut builder =
        http::client::forwarding_builder().redirect(reqwest::redirect::Policy::none());
    // Plain HTTP must work on a host that has no certificates at all.
    if upstream.scheme() == "http" {
        builder = builder.tls_certs_only([]);
    }
    builder
        .connect_timeout(CONNECT_TIMEOUT)
        .build()
        .context("cannot set up TLS; are there CA certificates?")
}

pub fn serve(
    listener: TcpListener,
    guard: AccessGuard,
    upstream: Url,
    client: Client,
    hooks: HookResolver,
) -> Result<()> {
    let proxy = Arc::new(ReverseProxy {
        upstream,
        client,
        hooks,
    });
    http::serve(listener, guard, move |request, addresses| {
        proxy.clone().forward(request, addresses)
    })
}

impl ReverseProxy {
    async fn forward(
        self: Arc<Self>,
        mut request: hyper::Request<Incoming>,
        addresses: ConnectionAddresses,
    ) -> Response {
        let context = self.request_context(request.uri(), addresses);

        let is_websocket = header(request.headers(), "upgrade")
            .is_some_and(|to| to.eq_ignore_ascii_case("websocket"));
        let upgrade = is_websocket.then(|| hyper::upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        let exchange = (head.method == Method::POST).then(|| context.open(&head.headers));
        let exchange = SharedExchange::new(exchange);
        remove_hop_by_hop(&mut head.headers, is_websocket);
        // Compressed frames could not be read.
        head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);

        let mut outgoing = self
            .client
            .request(head.method, context.url.clone())
            .headers(head.headers);
        let upload = ObservedRequestBody::new(body, exchange.clone());
        let client_error = upload.client_error.clone();
        if !upload.is_end_stream() {
            outgoing = outgoing.body(reqwest::Body::wrap(upload));
        }
        let answer = match (outgoing.send().await, client_error.get()) {
            (Ok(answer), _) => answer,
            (Err(_), Some((status, reason))) => return error_response(*status, reason),
            (Err(error), None) => {
                exchange.fail();
                return self.bad_gateway(error);
            }
        };

        let status = answer.status();
        let mut headers = answer.headers().clone();
        exchange.with(|exchange| {
            exchange.response(status.as_u16(), header(&headers, "content-encoding"))
        });
        let mut response = match upgrade {
            Some(upgrade) if status == StatusCode::SWITCHING_PROTOCOLS => {
                remove_hop_by_hop(&mut headers, true);
                tokio::spawn(websocket::relay(upgrade, answer, context));
                http::json_response(status, String::new())
            }
            _ => {
                remove_hop_by_hop(&mut headers, false);
                Response::new(ObservedResponseBody::new(answer.into(), exchange).boxed_unsync())
            }
        };
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        response
    }

    /// A path may start with `/sandbox/NAME`, which says where to report it, and is not forwarded.
    fn request_context(&self, uri: &hyper::Uri, addresses: ConnectionAddresses) -> RequestContext {
        let (sandbox, path) = match uri.path().strip_prefix(SANDBOX_PREFIX) {
            Some(rest) => {
                let (name, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                (
                    Some(percent_encoding::percent_decode_str(name).decode_utf8_lossy()),
                    path,
                )
            }
            None => (None, uri.path()),
        };
        RequestContext {
            target: (self.hooks)(sandbox.as_deref()),
            url: self.upstream_url(path, uri.query()),
            addresses,
        }
    }

    fn bad_gateway(&self, error: reqwest::Error) -> Response {
        let error = anyhow::Error::from(error.without_url());
        let upstream = http::client::display_url(&self.upstream);
        let reason = format!("cannot reach {upstream}: {}", error.root_cause());
        error_response(StatusCode::BAD_GATEWAY, &reason)
    }

    /// Joins `path` to the upstream's URL. A client may repeat the upstream's own path, or its
    /// last segments such as `/v1`, and these are not added twice.
    fn upstream_url(&self, path: &str, query: Option<&str>) -> Url {
        let base = self.upstream.path().trim_end_matches('/');
        let rest = base
            .match_indices('/')
            .filter_map(|(start, _)| path.strip_prefix(&base[start..]))
            .find(|rest| rest.is_empty() || rest.starts_with('/'))
            .unwrap_or(path);
        let mut url = self.upstream.clone();
        url.set_path(&format!("{base}{rest}"));
        let queries: Vec<&str> = self.upstream.query().into_iter().chain(query).collect();
        if !queries.is_empty() {
            url.set_query(Some(&queries.join("&")));
        }
        url
    }
}

impl RequestContext {
    fn open(&self, headers: &hyper::HeaderMap) -> Exchange {
        let HookTarget {
            hook,
            sandbox,
            may_match_connection,
        } = &self.target;
        let request = Request::new(self.url.path()).host(self.url.host_str().unwrap_or_default());
        let request = request
            .encoding(header(headers, "content-encoding"))
            .traceparent(header(headers, "traceparent"));
        let request = request.sandbox(sandbox.as_deref());
        hook.request(if *may_match_connection {
            request.connection(self.addresses.client, self.addresses.local)
        } else {
            request
        })
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    let named = header(headers, "connection")
        .unwrap_or_default()
        .to_ascii_lowercase();
    for name in named.split(',').map(str::trim).chain(HOP_BY_HOP) {
        let is_needed = is_upgrade && matches!(name, "connection" | "upgrade");
        if !is_needed {
            headers.remove(name);
        }
    }
}
