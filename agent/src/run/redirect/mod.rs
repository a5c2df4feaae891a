//! `run --inference`: points an agent at local proxies, which forward to its usual upstreams.

mod base_urls;
mod command_line;
mod environment;
mod gemini_sign_in;

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use sandtrail_common::inference::Hook;
use url::Url;

use self::base_urls::BaseUrl;
use self::environment::{CommandEnvironment, VariableChanges};
use super::InferenceOptions;
use crate::http::{AccessArgs, AccessGuard};
use crate::proxy::{self, HookTarget};
use crate::source::socket;

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct InferenceRedirect {
    guard: AccessGuard,
    /// Each listener with its upstream. `serve` takes them.
    listeners: Vec<(TcpListener, Url)>,
    /// The run's collector, and its sandbox's id.
    collector: Arc<OnceLock<(PathBuf, String)>>,
    options: InferenceOptions,
    hook: Option<Hook>,
}

impl InferenceRedirect {
    /// Binds the listeners, and sets the command's variables, also where its `arguments` set them.
    /// It starts no thread.
    pub fn prepare(
        options: InferenceOptions,
        command: &mut Command,
        arguments: &mut Vec<OsString>,
    ) -> Result<InferenceRedirect> {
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
        };
        let mut argv = vec![command.get_program().to_owned()];
        argv.append(arguments);
        let may_be_gemini = gemini_sign_in::is_named_in(&argv);
        let mut changes_for =
            |environment: &CommandEnvironment| redirect.changes_for(environment, may_be_gemini);
        let environment = CommandEnvironment::of(command);
        command.envs(changes_for(&environment)?);
        command_line::add_assignments(&mut argv, &environment, &mut changes_for)?;
        *arguments = argv.split_off(1);
        Ok(redirect)
    }

    /// The variables that point a program with this environment at the proxies.
    fn changes_for(
        &mut self,
        environment: &CommandEnvironment,
        may_be_gemini: bool,
    ) -> Result<VariableChanges> {
        let mut changes = exempt_loopback_from_http_proxy(environment);
        for base_url in base_urls::find(environment, self.options.upstream.is_some()) {
            changes.push((base_url.variable.clone(), self.proxy_url(&base_url)?));
        }
        gemini_sign_in::preserve(environment, may_be_gemini, &mut changes);
        Ok(changes)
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

    /// The ports that it has bound, until `serve` takes the listeners.
    pub fn ports(&self) -> Vec<u16> {
        let addresses = self
            .listeners
            .iter()
            .filter_map(|(listener, _)| listener.local_addr().ok());
        addresses.map(|address| address.port()).collect()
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
            let resolve = move |_: Option<&str>| HookTarget {
                hook: hook.clone(),
                sandbox: collector.get().map(|(_, id)| id.clone()),
                may_match_connection: false,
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
fn exempt_loopback_from_http_proxy(environment: &CommandEnvironment) -> VariableChanges {
    if PROXY_VARIABLES
        .iter()
        .all(|name| environment.get(name).is_none())
    {
        return Vec::new();
    }
    let exempt = match environment.get("NO_PROXY").or(environment.get("no_proxy")) {
        Some(others) => format!("{others},127.0.0.1"),
        None => "127.0.0.1".to_owned(),
    };
    vec![
        ("NO_PROXY".into(), exempt.clone()),
        ("no_proxy".into(), exempt),
    ]
}
