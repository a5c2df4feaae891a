//! A streaming reverse proxy for model APIs, built on the inference hook as any other proxy would be.

mod body;
pub mod shared;
mod websocket;

use std::net::TcpListener;
use std::sync::{Arc, Mutex, PoisonError};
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
use crate::http::{self, ConnectionAddresses, Guard, Response, error_response, header};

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

/// Gives the hook for a request that names this sandbox in its path, or none; and the name to report it under.
pub type HookResolver = Arc<dyn Fn(Option<&str>) -> HookTarget + Send + Sync>;

#[derive(Clone)]
pub struct HookTarget {
    pub hook: Hook,
    pub sandbox: Option<String>,
    /// Whether the connection that the kernel saw may say otherwise.
    pub may_match_connection: bool,
}

struct ReverseProxy {
    upstream: Url,
    client: Client,
    hooks: HookResolver,
}

/// The request's body may still be coming when the response begins.
#[derive(Clone)]
struct SharedExchange(Arc<Mutex<Option<Exchange>>>);

/// What is needed to report each request on one connection or WebSocket.
#[derive(Clone)]
struct RequestContext {
    target: HookTarget,
    url: Url,
    addresses: ConnectionAddresses,
}

pub fn client() -> Result<Client> {
    let builder = http::client::bare().redirect(reqwest::redirect::Policy::none());
    builder
        .connect_timeout(CONNECT_TIMEOUT)
        .build()
        .context("cannot set up TLS; are there CA certificates?")
}

pub fn serve(
    listener: TcpListener,
    guard: Guard,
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
        let path = request.uri().path();
        let prefix = path
            .strip_prefix(SANDBOX_PREFIX)
            .map(|rest| rest.split_at(rest.find('/').unwrap_or(rest.len())));
        let name =
            prefix.map(|(name, _)| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
        let url = self.upstream_url(prefix.map_or(path, |(_, rest)| rest), request.uri().query());
        let context = RequestContext {
            target: (self.hooks)(name.as_deref()),
            url,
            addresses,
        };

        let is_websocket = header(request.headers(), "upgrade")
            .is_some_and(|to| to.eq_ignore_ascii_case("websocket"));
        let upgrade = is_websocket.then(|| hyper::upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        let exchange = (head.method == Method::POST).then(|| context.open(&head.headers));
        let exchange = SharedExchange(Arc::new(Mutex::new(exchange)));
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
                exchange.take().into_iter().for_each(Exchange::fail);
                let cause = anyhow::Error::from(error.without_url());
                return error_response(
                    StatusCode::BAD_GATEWAY,
                    &format!(
                        "cannot reach {}: {}",
                        http::client::shown(&self.upstream),
                        cause.root_cause()
                    ),
                );
            }
        };

        let (status, mut headers) = (answer.status(), answer.headers().clone());
        exchange.with(|exchange| {
            exchange.response(status.as_u16(), header(&headers, "content-encoding"))
        });
        let upgrade = upgrade.filter(|_| status == StatusCode::SWITCHING_PROTOCOLS);
        remove_hop_by_hop(&mut headers, upgrade.is_some());
        let mut response = match upgrade {
            Some(upgrade) => {
                tokio::spawn(websocket::relay(upgrade, answer, context));
                http::json_response(status, String::new())
            }
            None => {
                Response::new(ObservedResponseBody::new(answer.into(), exchange).boxed_unsync())
            }
        };
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    }

    /// A client may or may not repeat the upstream's own path or its end, such as `/v1`.
    fn upstream_url(&self, path: &str, query: Option<&str>) -> Url {
        let (mut url, base) = (
            self.upstream.clone(),
            self.upstream.path().trim_end_matches('/'),
        );
        let after = |(at, _): (usize, &str)| {
            path.strip_prefix(&base[at..])
                .filter(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        url.set_path(&format!(
            "{base}{}",
            base.match_indices('/').find_map(after).unwrap_or(path)
        ));
        let queries: Vec<&str> = self.upstream.query().into_iter().chain(query).collect();
        url.set_query(Some(&*queries.join("&")).filter(|_| !queries.is_empty()));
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
            request.connection(self.addresses.0, self.addresses.1)
        } else {
            request
        })
    }
}

impl SharedExchange {
    fn with(&self, act: impl FnOnce(&mut Exchange)) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .as_mut()
            .map(act);
    }

    fn take(&self) -> Option<Exchange> {
        self.replace(None)
    }

    fn replace(&self, next: Option<Exchange>) -> Option<Exchange> {
        std::mem::replace(
            &mut self.0.lock().unwrap_or_else(PoisonError::into_inner),
            next,
        )
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    let named = header(headers, "connection")
        .unwrap_or_default()
        .to_ascii_lowercase();
    let is_for_the_upgrade = |name: &&str| is_upgrade && matches!(*name, "connection" | "upgrade");
    named
        .split(',')
        .map(str::trim)
        .chain(HOP_BY_HOP)
        .filter(|name| !is_for_the_upgrade(name))
        .for_each(|name| drop(headers.remove(name)));
}
