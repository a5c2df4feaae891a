//! Who may use a listener. A web page that the user opens can reach loopback too, and must not get in.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use hyper::body::Body;
use hyper::{Request, StatusCode};
use subtle::ConstantTimeEq;

use super::{BODY_MAX, header};

pub const TOKEN_VARIABLE: &str = "SANDTRAIL_TOKEN";
const TOKEN_HEADER: &str = "x-sandtrail-token";

#[derive(Args, Clone, Default)]
pub struct GuardOptions {
    /// Require the token in this file, and so allow listening beyond loopback [default: SANDTRAIL_TOKEN, if set]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Accept this name in Host and Origin, besides loopback's; can be repeated
    #[arg(long = "allow-host", value_name = "NAME")]
    hosts: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Guard {
    pub token: Option<String>,
    hosts: Vec<String>,
}

impl Guard {
    pub fn new(options: &GuardOptions) -> Result<Guard> {
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path)
                .with_context(|| format!("cannot read the token in {}", path.display()))
        };
        let token = options
            .token_file
            .as_ref()
            .map(read)
            .transpose()?
            .or(std::env::var(TOKEN_VARIABLE)
                .ok()
                .filter(|it| !it.is_empty()));
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        let is_plain =
            |token: &String| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            token.as_ref().is_none_or(is_plain),
            "a token is one word of ASCII; `openssl rand -hex 32` makes one"
        );
        Ok(Guard {
            token,
            hosts: options.hosts.iter().map(|host| host_name(host)).collect(),
        })
    }

    pub fn bind(&self, address: SocketAddr) -> Result<TcpListener> {
        ensure!(
            address.ip().is_loopback() || self.token.is_some(),
            "{address} is not on loopback, so anyone who can reach it could use it; set {TOKEN_VARIABLE}, or give --token-file"
        );
        TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))
    }

    pub fn bind_or_first_free(
        &self,
        address: Option<SocketAddr>,
        from: u16,
    ) -> Result<TcpListener> {
        let first_free = || {
            (from..from + 100).find_map(|port| self.bind((Ipv4Addr::LOCALHOST, port).into()).ok())
        };
        let none_free = || {
            format!(
                "ports {from} to {} are all taken; give --listen another",
                from + 99
            )
        };
        address.map_or_else(
            || first_free().with_context(none_free),
            |address| self.bind(address),
        )
    }

    /// Takes the token out of a request that it lets in.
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
            // A page cannot know the token, whatever name it has rebound to us.
            None if !header(request.headers(), "host").is_some_and(is_known) => {
                return Err((
                    StatusCode::FORBIDDEN,
                    "that Host is not allowed; see --allow-host",
                ));
            }
            _ => {}
        }
        match request.body().size_hint().lower() > BODY_MAX as u64 {
            true => Err((StatusCode::PAYLOAD_TOO_LARGE, "the request is over 64 MiB")),
            false => Ok(()),
        }
    }
}

/// From a header of its own, from `Authorization`, or from the path, which is all that some agents let one set.
fn take_token(request: &mut Request<impl Body>, token: &str) -> bool {
    let is_it = |given: &str| bool::from(given.as_bytes().ct_eq(token.as_bytes()));
    let in_header = request
        .headers_mut()
        .remove(TOKEN_HEADER)
        .is_some_and(|given| given.to_str().is_ok_and(is_it));
    let bearer = header(request.headers(), "authorization").and_then(|value| value.split_once(' '));
    let as_bearer = bearer.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && is_it(given.trim())
    });
    if as_bearer {
        request.headers_mut().remove("authorization");
    }
    let target = request
        .uri()
        .path_and_query()
        .map_or("", |target| target.as_str());
    let rest = target
        .strip_prefix("/token/")
        .and_then(|rest| rest.split_once('/'))
        .filter(|(given, _)| is_it(given));
    let in_path = rest
        .and_then(|(_, rest)| format!("/{rest}").parse().ok())
        .map(|uri| *request.uri_mut() = uri)
        .is_some();
    in_header || as_bearer || in_path
}

/// Without its port.
fn host_name(host: &str) -> String {
    let name = match host.strip_prefix('[') {
        Some(rest) => rest.split(']').next(),
        None => host.split(':').next(),
    };
    name.unwrap_or_default().to_ascii_lowercase()
}
