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

use self::body::{Download, Upload};
use crate::http::{self, Ends, Guard, Response, header, refusal};

const SANDBOX_PREFIX: &str = "/sandbox/";
const CONNECT_PATIENCE: Duration = Duration::from_secs(30);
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
pub type Hooks = Arc<dyn Fn(Option<&str>) -> Placing + Send + Sync>;

#[derive(Clone)]
pub struct Placing {
    pub hook: Hook,
    pub sandbox: Option<String>,
    /// Whether the connection that the kernel saw may say otherwise.
    pub is_open: bool,
}

struct Proxy {
    upstream: Url,
    client: Client,
    hooks: Hooks,
}

/// The request's body may still be coming when the response begins.
#[derive(Clone)]
struct Shared(Arc<Mutex<Option<Exchange>>>);

/// What is needed to report each request on one connection or WebSocket.
#[derive(Clone)]
struct Route {
    placing: Placing,
    url: Url,
    ends: Ends,
}

pub fn client() -> Result<Client> {
    let builder = http::client::bare().redirect(reqwest::redirect::Policy::none());
    builder
        .connect_timeout(CONNECT_PATIENCE)
        .build()
        .context("cannot set up TLS; are there CA certificates?")
}

pub fn serve(
    listener: TcpListener,
    guard: Guard,
    upstream: Url,
    client: Client,
    hooks: Hooks,
) -> Result<()> {
    let proxy = Arc::new(Proxy {
        upstream,
        client,
        hooks,
    });
    http::serve(listener, guard, move |request, ends| {
        proxy.clone().forward(request, ends)
    })
}

impl Proxy {
    async fn forward(
        self: Arc<Self>,
        mut request: hyper::Request<Incoming>,
        ends: Ends,
    ) -> Response {
        let path = request.uri().path();
        let prefix = path
            .strip_prefix(SANDBOX_PREFIX)
            .map(|rest| rest.split_at(rest.find('/').unwrap_or(rest.len())));
        let name =
            prefix.map(|(name, _)| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
        let url = self.locate(prefix.map_or(path, |(_, rest)| rest), request.uri().query());
        let route = Route {
            placing: (self.hooks)(name.as_deref()),
            url,
            ends,
        };

        let is_websocket = header(request.headers(), "upgrade")
            .is_some_and(|to| to.eq_ignore_ascii_case("websocket"));
        let upgrade = is_websocket.then(|| hyper::upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        let exchange = (head.method == Method::POST).then(|| route.open(&head.headers));
        let exchange = Shared(Arc::new(Mutex::new(exchange)));
        keep_end_to_end(&mut head.headers, is_websocket);
        // Compressed frames could not be read.
        head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);

        let mut onward = self
            .client
            .request(head.method, route.url.clone())
            .headers(head.headers);
        let upload = Upload::new(body, exchange.clone());
        let fault = upload.fault.clone();
        if !upload.is_end_stream() {
            onward = onward.body(reqwest::Body::wrap(upload));
        }
        let answer = match (onward.send().await, fault.get()) {
            (Ok(answer), _) => answer,
            (Err(_), Some((status, reason))) => return refusal(*status, reason),
            (Err(error), None) => {
                exchange.take().into_iter().for_each(Exchange::fail);
                let cause = anyhow::Error::from(error.without_url());
                return refusal(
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
        keep_end_to_end(&mut headers, upgrade.is_some());
        let mut response = match upgrade {
            Some(upgrade) => {
                tokio::spawn(websocket::relay(upgrade, answer, route));
                http::whole(status, String::new())
            }
            None => Response::new(Download::new(answer.into(), exchange).boxed_unsync()),
        };
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    }

    /// A client may or may not repeat the upstream's own path or its end, such as `/v1`.
    fn locate(&self, path: &str, query: Option<&str>) -> Url {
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

impl Route {
    fn open(&self, headers: &hyper::HeaderMap) -> Exchange {
        let Placing {
            hook,
            sandbox,
            is_open,
        } = &self.placing;
        let request = Request::new(self.url.path()).host(self.url.host_str().unwrap_or_default());
        let request = request
            .encoding(header(headers, "content-encoding"))
            .traceparent(header(headers, "traceparent"));
        let request = request.sandbox(sandbox.as_deref());
        hook.request(if *is_open {
            request.connection(self.ends.0, self.ends.1)
        } else {
            request
        })
    }
}

impl Shared {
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

fn keep_end_to_end(headers: &mut HeaderMap, is_upgrade: bool) {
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
