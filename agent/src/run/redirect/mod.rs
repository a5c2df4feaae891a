//! `run --inference`: points an agent at local proxies, which forward to its usual upstreams.

mod base_urls;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use sandtrail_common::inference::Hook;
use url::Url;

use self::base_urls::{BaseUrl, variable};
use super::InferenceOptions;
use crate::http::{AccessArgs, AccessGuard};
use crate::proxy::{self, HookTarget};
use crate::source::socket;

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

const UNUSED_WARNING: &str = "no model request came through --inference. If the agent's base URL \
    is in a config file, as Codex's is, set it to http://127.0.0.1:PORT and give --listen PORT \
    --upstream URL";

pub struct InferenceRedirect {
    guard: AccessGuard,
    /// Each listener with its upstream. `serve` takes them.
    listeners: Vec<(TcpListener, Url)>,
    /// The run's collector, and its sandbox's id.
    collector: Arc<OnceLock<(PathBuf, String)>>,
    options: InferenceOptions,
    hook: Option<Hook>,
    was_used: Arc<AtomicBool>,
}

impl InferenceRedirect {
    /// Binds the listeners, and sets the command's variables. It starts no thread.
    pub fn prepare(options: InferenceOptions, command: &mut Command) -> Result<InferenceRedirect> {
        let guard = if options.listen.is_some() {
            AccessGuard::new(&AccessArgs::default())?
        } else {
            AccessGuard::default()
        };
        let mut redirect = InferenceRedirect {
            guard,
            listeners: Vec::new(),
            collector: Arc::default(),
            options,
            hook: None,
            was_used: Arc::default(),
        };
        for base_url in base_urls::from_environment() {
            command.env(base_url.variable, redirect.proxy_url(&base_url)?);
        }
        exempt_loopback_from_http_proxy(command);
        Ok(redirect)
    }

    /// Returns the URL of a proxy that replaces `base_url`.
    fn proxy_url(&mut self, base_url: &BaseUrl) -> Result<String> {
        let (upstream, path) = match &self.options.upstream {
            Some(upstream) => (upstream.clone(), base_url.path_under(upstream).to_owned()),
            None => {
                let upstream = base_url.parse()?;
                let path = upstream.path().trim_end_matches('/').to_owned();
                (upstream, path)
            }
        };
        let address = self.listen_for(&upstream)?;
        Ok(match &self.guard.token {
            Some(token) => format!("http://{address}/token/{token}{path}"),
            None => format!("http://{address}{path}"),
        })
    }

    /// Threads are started here, and inherit the signal mask.
    pub fn serve(&mut self) -> Result<()> {
        let collector = self.collector.clone();
        let client = proxy::client()?;
        let hook = Hook::with_connector(
            move || socket::connect_to(&collector.get()?.0).ok(),
            self.options.capture,
        );
        for (listener, upstream) in self.listeners.drain(..) {
            let hook = hook.clone();
            let collector = self.collector.clone();
            let was_used = self.was_used.clone();
            let resolve = move |_: Option<&str>| {
                was_used.store(true, Ordering::Relaxed);
                HookTarget {
                    hook: hook.clone(),
                    sandbox: collector.get().map(|(_, id)| id.clone()),
                    may_match_connection: false,
                }
            };
            proxy::serve(
                listener,
                self.guard.clone(),
                upstream,
                client.clone(),
                Arc::new(resolve),
            )?;
        }
        self.hook = Some(hook);
        Ok(())
    }

    pub fn report_to(&self, socket: PathBuf, sandbox_id: String) {
        let _ = self.collector.set((socket, sandbox_id));
    }

    pub fn flush(&self) {
        if let Some(hook) = &self.hook {
            hook.flush(FLUSH_TIMEOUT);
        }
    }

    /// What the user should know when the run ends.
    pub fn warning(&self) -> Option<String> {
        if !self.was_used.load(Ordering::Relaxed) {
            return Some(UNUSED_WARNING.to_owned());
        }
        match self.hook.as_ref().map_or(0, Hook::dropped) {
            0 => None,
            dropped => Some(format!(
                "model requests that were forwarded, but not fully recorded: {dropped}"
            )),
        }
    }

    fn listen_for(&mut self, upstream: &Url) -> Result<SocketAddr> {
        if !self.listeners.iter().any(|(_, known)| known == upstream) {
            let address = self
                .options
                .listen
                .unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
            self.listeners
                .push((self.guard.bind(address)?, upstream.clone()));
        }
        let (listener, _) = self
            .listeners
            .iter()
            .find(|(_, known)| known == upstream)
            .context("there is no listener")?;
        let address = listener.local_addr()?;
        Ok(if address.ip().is_unspecified() {
            (Ipv4Addr::LOCALHOST, address.port()).into()
        } else {
            address
        })
    }
}

/// Keeps the agent from sending its requests for our listeners to an HTTP proxy.
fn exempt_loopback_from_http_proxy(command: &mut Command) {
    if PROXY_VARIABLES.iter().all(|name| variable(name).is_none()) {
        return;
    }
    let exempt = match variable("NO_PROXY").or(variable("no_proxy")) {
        Some(others) => format!("{others},127.0.0.1"),
        None => "127.0.0.1".to_owned(),
    };
    command.env("NO_PROXY", &exempt).env("no_proxy", exempt);
}
