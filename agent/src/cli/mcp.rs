//! `sandtrail mcp`: runs an MCP server behind a tap (stdio) or a bridge (HTTP).

use std::ffi::OsString;
use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;

use super::GlobalArgs;
use crate::collector::{self, control};
use crate::http::{self, AccessArgs, AccessGuard};
use crate::mcp::bridge::{Bridge, RecordingTarget};
use crate::mcp::{TapReporter, tap};
use crate::source::mcp::ToolPolicy;
use crate::supervise::{CommandExit, SignalForwarder, program_name};

const FIRST_BRIDGE_PORT: u16 = 9100;

#[derive(Args)]
pub struct McpArgs {
    /// Use this name for the server [default: the name that the server reports]
    #[arg(long, value_parser = super::run::parse_name)]
    name: Option<String>,
    /// Serve over HTTP at the path /mcp, instead of over stdio [default: the first free loopback
    /// port from 9100]
    #[arg(long, value_name = "ADDR", value_parser = http::parse_address)]
    listen: Option<Option<SocketAddr>>,
    /// Record the server's calls and processes as part of this sandbox, and exit when the sandbox
    /// ends. This needs --listen
    #[arg(long, requires = "listen", value_parser = super::run::parse_name)]
    sandbox: Option<String>,
    /// Allow only the tools that match this glob. You can repeat this option. With --listen, all
    /// tools are denied unless you allow them
    #[arg(long, value_name = "GLOB")]
    allow: Vec<String>,
    /// Deny the tools that match this glob, even if --allow matches them. You can repeat this
    /// option
    #[arg(long, value_name = "GLOB")]
    deny: Vec<String>,
    #[command(flatten)]
    guard: AccessArgs,
    /// The server's command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "SERVER")]
    server: Vec<OsString>,
}

impl McpArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<u8> {
        let policy = ToolPolicy::new(&self.allow, &self.deny, self.listen.is_none())?;
        let has_rules = !self.allow.is_empty() || !self.deny.is_empty();
        match self.listen {
            Some(address) => self.bridge(address, policy, global),
            None => self.tap(has_rules.then_some(policy), global),
        }
    }

    fn bridge(
        self,
        address: Option<SocketAddr>,
        policy: ToolPolicy,
        global: &GlobalArgs,
    ) -> Result<u8> {
        let guard = AccessGuard::new(&self.guard)?;
        let listener = guard.bind_or_first_free(address, FIRST_BRIDGE_PORT)?;
        let url = format!("http://{}/mcp", listener.local_addr()?);
        let advice = if self.allow.is_empty() {
            "; every tool is denied, since no --allow was given"
        } else {
            ""
        };
        let target = RecordingTarget {
            sandbox: self.sandbox,
            data_folder: global.data_dir.clone(),
            settings: global.recording_settings()?,
            port: listener.local_addr()?.port(),
        };
        let bridge = Bridge {
            command: self.server,
            name: self.name,
            policy,
            target,
        };
        let message = format!("listening at {url}{advice}");
        let announce = || Ok(super::announce(&url, &message, global)?);
        Ok(bridge.serve(listener, guard, announce)?.code())
    }

    fn tap(self, policy: Option<ToolPolicy>, global: &GlobalArgs) -> Result<u8> {
        let (program, arguments) = self.server.split_first().context("no server was given")?;
        let data_folder = global.data_dir.clone();
        let find = move || control::find_collector(data_folder.as_deref());
        let signals = SignalForwarder::block()?;
        let (stream, own_collector) = match find() {
            Some(stream) => (Some(stream), None),
            None => {
                let name = self.name.clone().unwrap_or_else(|| program_name(program));
                let started = global
                    .recording_settings()
                    .and_then(|it| collector::standalone(name, global.data_dir.clone(), it));
                started
                    .inspect_err(|error| log::warn!("calls will not be recorded: {error:#}"))
                    .ok()
                    .unzip()
            }
        };
        let mut server = Command::new(program);
        server.args(arguments);
        let exit = tap(
            server,
            self.name,
            policy,
            TapReporter::new(
                stream,
                own_collector.is_none().then(|| Box::new(find) as _),
                Default::default(),
            ),
            &signals,
        );
        if let Some(Ok(Err(error))) = own_collector.map(|collector| collector.join()) {
            log::warn!("{error:#}");
        }
        Ok(exit
            .unwrap_or_else(|error| CommandExit::from_spawn_error(program, &error))
            .code())
    }
}
