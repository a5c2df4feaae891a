use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;

use super::Global;
use crate::collector::{self, control};
use crate::source::mcp::{Reporter, tap};
use crate::supervise::{Ending, Signals, program_name};

#[derive(Args)]
pub struct Mcp {
    /// What to call the server [default: what it calls itself]
    #[arg(long, value_parser = super::run::parse_name)]
    name: Option<String>,
    /// The server's command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "SERVER")]
    server: Vec<OsString>,
}

impl Mcp {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let (program, arguments) = self.server.split_first().context("no server was given")?;
        let data_folder = global.data_dir.clone();
        let find = move || control::find_collector(data_folder.as_deref());
        let signals = Signals::hold()?;
        let (stream, own_collector) = match find() {
            Some(stream) => (Some(stream), None),
            None => {
                let name = self.name.clone().unwrap_or_else(|| program_name(program));
                let started = collector::standalone(name, global.data_dir.clone());
                started.inspect_err(|error| log::warn!("calls will not be recorded: {error:#}")).ok().unzip()
            }
        };
        let mut server = Command::new(program);
        server.args(arguments);
        let ending = tap(
            server,
            self.name,
            Reporter::new(stream, own_collector.is_none().then(|| Box::new(find) as _)),
            &signals,
        );
        if let Some(Ok(Err(error))) = own_collector.map(|collector| collector.join()) {
            log::warn!("{error:#}");
        }
        Ok(ending.unwrap_or_else(|error| Ending::of_failed_start(program, &error)).code())
    }
}
