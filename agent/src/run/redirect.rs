//! `run --inference`: pointing an agent at proxies, each of which goes on to where the agent would have gone.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use sandtrail_common::inference::Hook;
use url::Url;

use super::Inference;
use crate::http::{Guard, GuardOptions, parse_upstream};
use crate::proxy::{self, HookTarget};
use crate::source::socket;

/// The variables that hold each API's base URL, and where its clients go without them.
const APIS: [(&[&str], &str); 4] = [
    (&["ANTHROPIC_BASE_URL"], "https://api.anthropic.com"),
    (
        &["OPENAI_BASE_URL", "OPENAI_API_BASE"],
        "https://api.openai.com/v1",
    ),
    (
        &["GOOGLE_GEMINI_BASE_URL"],
        "https://generativelanguage.googleapis.com",
    ),
    (&["OLLAMA_HOST"], "http://127.0.0.1:11434"),
];
/// These have no default to go on to.
const IF_SET: [&str; 3] = [
    "ANTHROPIC_VERTEX_BASE_URL",
    "AZURE_OPENAI_ENDPOINT",
    "GOOGLE_VERTEX_BASE_URL",
];
const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct InferenceRedirect {
    guard: Guard,
    /// Until they are served.
    listeners: Vec<(TcpListener, Url)>,
    /// The run's collector, and its sandbox's id.
    collector: Arc<OnceLock<(PathBuf, String)>>,
    options: Inference,
    hook: Option<Hook>,
    was_used: Arc<AtomicBool>,
}

impl InferenceRedirect {
    /// Listens, and sets the command's variables. It starts no thread.
    pub fn prepare(options: Inference, command: &mut Command) -> Result<InferenceRedirect> {
        let guard = if options.listen.is_some() {
            Guard::new(&GuardOptions::default())?
        } else {
            Guard::default()
        };
        let (listeners, collector, was_used) = Default::default();
        let mut redirect = InferenceRedirect {
            guard,
            listeners,
            collector,
            options,
            hook: None,
            was_used,
        };
        let set = |name: &str| {
            std::env::var(name)
                .ok()
                .filter(|value| !value.trim().is_empty())
        };
        let usual = APIS.iter().flat_map(|(names, default)| {
            let fallback = names
                .iter()
                .find_map(|name| set(name))
                .unwrap_or((*default).to_owned());
            names
                .iter()
                .map(move |name| (*name, set(name).unwrap_or(fallback.clone())))
        });
        for (name, value) in usual.chain(IF_SET.iter().filter_map(|name| Some((*name, set(name)?))))
        {
            let upstream = match &redirect.options.upstream {
                Some(upstream) => upstream.clone(),
                None => parse_upstream(&with_scheme(name, &value))
                    .with_context(|| format!("{name} is no base URL"))?,
            };
            // OpenAI's clients expect the version in the base URL, and the others add it themselves.
            let path = match upstream.path().trim_end_matches('/') {
                "" if redirect.options.upstream.is_some() && name.starts_with("OPENAI") => "/v1",
                path if redirect.options.upstream.is_some() && !name.starts_with("OPENAI") => {
                    path.trim_end_matches("/v1")
                }
                path => path,
            };
            let token = redirect
                .guard
                .token
                .as_ref()
                .map(|token| format!("/token/{token}"))
                .unwrap_or_default();
            command.env(
                name,
                format!("http://{}{token}{path}", redirect.listen_for(&upstream)?),
            );
        }
        if PROXY_VARIABLES.iter().any(|name| set(name).is_some()) {
            let exempt = set("NO_PROXY")
                .or(set("no_proxy"))
                .map_or("127.0.0.1".into(), |others| format!("{others},127.0.0.1"));
            command.env("NO_PROXY", &exempt).env("no_proxy", exempt);
        }
        Ok(redirect)
    }

    /// Threads are started here, and inherit the signal mask.
    pub fn serve(&mut self) -> Result<()> {
        let (collector, client) = (self.collector.clone(), proxy::client()?);
        let hook = Hook::through(
            move || socket::connect_to(&collector.get()?.0).ok(),
            self.options.capture,
        );
        for (listener, upstream) in self.listeners.drain(..) {
            let (hook, collector, was_used) =
                (hook.clone(), self.collector.clone(), self.was_used.clone());
            let place = move |_: Option<&str>| {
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
                Arc::new(place),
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

    /// What the user should know at the end.
    pub fn warning(&self) -> Option<String> {
        match self.hook.as_ref().map_or(0, Hook::dropped) {
            _ if !self.was_used.load(Ordering::Relaxed) => Some(
                "no model request came through --inference. If the agent's base URL is in a config file, as Codex's is, set it \
                 to http://127.0.0.1:PORT and give --listen PORT --upstream URL"
                    .into(),
            ),
            0 => None,
            dropped => Some(format!("model requests that went through, but were not recorded whole: {dropped}")),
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

/// Ollama takes a bare host, with or without its port.
fn with_scheme(name: &str, value: &str) -> String {
    let (authority, path) = value.split_at(value.find('/').unwrap_or(value.len()));
    match (
        name == "OLLAMA_HOST" && !value.contains("://"),
        authority.rsplit_once(':'),
    ) {
        (true, Some((host, port))) if !port.ends_with(']') => {
            format!(
                "http://{}:{port}{path}",
                if host.is_empty() { "127.0.0.1" } else { host }
            )
        }
        (true, _) => format!("http://{authority}:11434{path}"),
        (false, _) => value.trim().to_owned(),
    }
}
