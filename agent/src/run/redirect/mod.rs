//! `run --inference`: points an agent at local proxies, which forward to its usual upstreams.

mod base_urls;
mod command_line;
mod environment;
mod gemini_sign_in;
mod proxy_process;

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use url::Url;

use self::base_urls::BaseUrl;
use self::environment::{CommandEnvironment, VariableChanges};
use self::proxy_process::ProxyProcess;
pub use self::proxy_process::serve_for_run;
use super::InferenceOptions;
use crate::http::{AccessArgs, AccessGuard};

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];

pub struct InferenceRedirect {
    token: Option<String>,
    /// Each listener's address, with its upstream.
    listeners: Vec<(SocketAddr, Url)>,
    options: InferenceOptions,
    proxy: ProxyProcess,
}

impl InferenceRedirect {
    /// Starts the proxies, and sets the command's variables, also where its `arguments` set them.
    /// It starts no thread.
    pub fn prepare(
        options: InferenceOptions,
        command: &mut Command,
        arguments: &mut Vec<OsString>,
    ) -> Result<InferenceRedirect> {
        let token = match options.listen {
            Some(_) => AccessGuard::new(&AccessArgs::default())?.token,
            None => None,
        };
        let mut redirect = InferenceRedirect {
            proxy: ProxyProcess::start(options.capture, token.clone())?,
            token,
            listeners: Vec::new(),
            options,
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
        Ok(match &self.token {
            Some(token) => format!("http://{address}/token/{token}{path}"),
            None => format!("http://{address}{path}"),
        })
    }

    pub fn ports(&self) -> Vec<u16> {
        self.listeners
            .iter()
            .map(|(address, _)| address.port())
            .collect()
    }

    pub fn pid(&self) -> u32 {
        self.proxy.pid
    }

    pub fn report_to(&self, socket: PathBuf, sandbox_id: String, command: u32) {
        self.proxy.report_to(socket, sandbox_id, command);
    }

    /// Waits for the last requests to be reported. Returns what the user should know of them.
    pub fn flush(&self) -> Option<String> {
        match self.proxy.flush() {
            Ok(0) => None,
            Ok(dropped) => Some(format!(
                "model requests that were forwarded, but not fully recorded: {dropped}"
            )),
            Err(error) => Some(format!("{error:#} before the command did")),
        }
    }

    fn listen_for(&mut self, upstream: &Url) -> Result<SocketAddr> {
        let address = match self.listeners.iter().find(|(_, known)| known == upstream) {
            Some((address, _)) => *address,
            None => {
                let wanted = self
                    .options
                    .listen
                    .unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
                let address = self.proxy.listen(upstream, wanted)?;
                self.listeners.push((address, upstream.clone()));
                address
            }
        };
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
