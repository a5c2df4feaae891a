//! Access control for listeners. Even loopback needs it, because a web page that the user opens can
//! reach loopback.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use hyper::body::Body;
use hyper::{Request, StatusCode};
use subtle::ConstantTimeEq;

use super::{BODY_MAX, header};

pub const TOKEN_VARIABLE: &str = "SANDTRAIL_TOKEN";
/// How many ports are tried when the user names none.
const PORT_RANGE_LEN: u16 = 100;
const TOKEN_HEADER: &str = "x-sandtrail-token";

#[derive(Args, Clone, Default)]
pub struct AccessArgs {
    /// Require clients to send the token in this file. Listening beyond loopback needs a token
    /// [default: SANDTRAIL_TOKEN, if set]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Accept this name in the Host and Origin headers, as well as loopback names. This option can
    /// be repeated
    #[arg(long = "allow-host", value_name = "NAME")]
    hosts: Vec<String>,
}

#[derive(Clone, Default)]
pub struct AccessGuard {
    pub token: Option<String>,
    hosts: Vec<String>,
}

impl AccessGuard {
    pub fn new(options: &AccessArgs) -> Result<AccessGuard> {
        let token = match &options.token_file {
            Some(path) => Some(
                std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read the token in {}", path.display()))?,
            ),
            None => std::env::var(TOKEN_VARIABLE)
                .ok()
                .filter(|token| !token.is_empty()),
        };
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        let is_plain =
            |token: &String| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            token.as_ref().is_none_or(is_plain),
            "the token must be one word of ASCII; `openssl rand -hex 32` makes one"
        );
        Ok(AccessGuard {
            token,
            hosts: options.hosts.iter().map(|host| host_name(host)).collect(),
        })
    }

    pub fn bind(&self, address: SocketAddr) -> Result<TcpListener> {
        ensure!(
            address.ip().is_loopback() || self.token.is_some(),
            "{address} is not on loopback, so anyone who can reach it could use it; \
             set {TOKEN_VARIABLE}, or give --token-file"
        );
        TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))
    }

    /// Binds to `address`, or if there is none, to the first free loopback port from `first_port`.
    pub fn bind_or_first_free(
        &self,
        address: Option<SocketAddr>,
        first_port: u16,
    ) -> Result<TcpListener> {
        if let Some(address) = address {
            return self.bind(address);
        }
        let last_port = first_port + PORT_RANGE_LEN - 1;
        for port in first_port..=last_port {
            if let Ok(listener) = self.bind((Ipv4Addr::LOCALHOST, port).into()) {
                return Ok(listener);
            }
        }
        bail!("ports {first_port} to {last_port} are all taken; choose another with --listen")
    }

    /// Checks the origin, the host, the token and the size. It removes the token from the request,
    /// so that it is not forwarded.
    pub fn authorize(
        &self,
        request: &mut Request<impl Body>,
    ) -> Result<(), (StatusCode, &'static str)> {
        let is_known = |host: &str| {
            let name = host_name(host);
            name == "localhost"
                || name
                    .parse::<IpAddr>()
                    .is_ok_and(|address| address.is_loopback())
                || self.hosts.contains(&name)
        };
        let is_from_here = |origin: &str| {
            origin
                .split_once("://")
                .is_some_and(|(_, host)| is_known(host))
        };
        if !request
            .headers()
            .get_all("origin")
            .iter()
            .all(|origin| origin.to_str().is_ok_and(is_from_here))
        {
            return Err((
                StatusCode::FORBIDDEN,
                "that Origin is not allowed; see --allow-host",
            ));
        }
        match &self.token {
            Some(token) if !take_token(request, token) => {
                return Err((StatusCode::UNAUTHORIZED, "the token is missing or wrong"));
            }
            // This stops DNS rebinding. With a token there is no need, as a page cannot know it.
            None if !header(request.headers(), "host").is_some_and(is_known) => {
                return Err((
                    StatusCode::FORBIDDEN,
                    "that Host is not allowed; see --allow-host",
                ));
            }
            _ => {}
        }
        if request.body().size_hint().lower() > BODY_MAX as u64 {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, "the request is over 64 MiB"));
        }
        Ok(())
    }
}

/// Removes the token wherever the request has it, and returns whether it was there.
fn take_token(request: &mut Request<impl Body>, token: &str) -> bool {
    let in_header = request
        .headers_mut()
        .remove(TOKEN_HEADER)
        .is_some_and(|given| given.to_str().is_ok_and(|given| is_token(given, token)));
    let as_bearer = take_bearer_token(request, token);
    let in_path = take_path_token(request, token);
    in_header || as_bearer || in_path
}

/// Any other `Authorization` header stays, since it is meant for the upstream.
fn take_bearer_token(request: &mut Request<impl Body>, token: &str) -> bool {
    let bearer = header(request.headers(), "authorization").and_then(|value| value.split_once(' '));
    let is_match = bearer.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && is_token(given.trim(), token)
    });
    if is_match {
        request.headers_mut().remove("authorization");
    }
    is_match
}

/// Some agents let the user set only a base URL, so the path may start with `/token/TOKEN`.
fn take_path_token(request: &mut Request<impl Body>, token: &str) -> bool {
    if let Some(target) = request.uri().path_and_query()
        && let Some(rest) = target.as_str().strip_prefix("/token/")
        && let Some((given, rest)) = rest.split_once('/')
        && is_token(given, token)
        && let Ok(uri) = format!("/{rest}").parse()
    {
        *request.uri_mut() = uri;
        return true;
    }
    false
}

fn is_token(given: &str, token: &str) -> bool {
    given.as_bytes().ct_eq(token.as_bytes()).into()
}

/// The host in lower case, without its port.
fn host_name(host: &str) -> String {
    let name = match host.strip_prefix('[') {
        Some(rest) => rest.split(']').next(),
        None => host.split(':').next(),
    };
    name.unwrap_or_default().to_ascii_lowercase()
}
