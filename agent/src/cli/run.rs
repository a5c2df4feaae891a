//! `sandtrail run`: turns its options into a plan, and records a command.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use sandtrail_common::ingest::Capture;

use super::GlobalArgs;
use super::proxy::CaptureArgs;
use crate::collector::control::{LINE_MAX, Plan};
use crate::config::{ProbeMode, load_baseline, parse_ring_size};
use crate::event::Severity;
use crate::run::{self, Inference, Outputs};
use crate::sandbox::{User, host};
use crate::source::logs::{Guess, LogSpec};
use crate::supervise::program_name;

#[derive(Args)]
pub struct RunArgs {
    /// What to call the sandbox [default: the program's name]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// Print events on stderr as they happen
    #[arg(long)]
    follow: bool,
    /// Write events to this file, as JSON lines
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Leave a copy of the trail in this file
    #[arg(long, value_name = "FILE")]
    trail: Option<PathBuf>,
    /// Send events there as they settle; see `export --help`. Can be repeated
    #[arg(long = "export", value_name = "KIND=TARGET")]
    exports: Vec<crate::export::Target>,
    /// Print, write and export routine events too
    #[arg(long)]
    all: bool,
    /// If the command succeeds, exit with 3 if there is a finding this severe; with 4 if one could
    /// have gone unseen
    #[arg(long, value_enum, value_name = "SEVERITY")]
    fail_on: Option<Severity>,
    /// Raise a finding for whatever it does that this baseline does not have
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Keep recording until the last descendant has ended
    #[arg(long)]
    wait: bool,
    /// Exit with 125, before the command starts, if the probes cannot be loaded
    #[arg(long)]
    require_kernel: bool,
    /// Read what is added to these logs during the run; can be repeated
    #[arg(long = "log", value_name = "FORMAT:GLOB")]
    logs: Vec<LogSpec>,
    /// Route model requests through a proxy, to record them and the tool calls in their replies
    #[arg(long)]
    inference: bool,
    /// Where that proxy sends them [default: where the agent's variables say]
    #[arg(long, value_name = "URL", value_parser = crate::http::parse_upstream)]
    upstream: Option<url::Url>,
    /// Where it listens, for an agent whose base URL is in a config file
    #[arg(long, value_name = "ADDR", requires = "upstream", value_parser = crate::http::parse_address)]
    listen: Option<std::net::SocketAddr>,
    #[command(flatten)]
    capture: CaptureArgs,
    /// Whether to record from the kernel, asking sudo if need be
    #[arg(long, value_enum, default_value_t = ProbeMode::Auto)]
    probes: ProbeMode,
    /// The size of the kernel's buffer for events: a power of two from 4K to 1G. A daemon uses its
    /// own
    #[arg(long, value_name = "SIZE", default_value = "8M", value_parser = parse_ring_size)]
    ring_size: u32,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl RunArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<u8> {
        let (program, arguments) = self.command.split_first().context("no command was given")?;
        let sudoer = User::behind_sudo();
        let home = sudoer.map_or_else(std::env::home_dir, User::home);
        let plan = Plan {
            name: self.name.unwrap_or_else(|| program_name(program)),
            user: sudoer.unwrap_or_else(User::current),
            data_folder: global.data_dir.clone(),
            without_probes: (self.probes == ProbeMode::Off)
                .then(|| host::no_kernel("--probes off was given".into(), None)),
            require_kernel: self.require_kernel,
            ring_bytes: self.ring_size,
            verbose: global.verbose,
            // A log that the user names replaces the guess for its format.
            guess: Guess::for_command(&self.command, home)
                .filter(|guess| self.logs.iter().all(|it| it.format.name != guess.format)),
            logs: self.logs,
            findings: global.findings.clone(),
            baseline: self.baseline.as_deref().map(load_baseline).transpose()?,
        };
        ensure!(
            serde_json::to_vec(&plan)?.len() + 64 <= LINE_MAX,
            "the config's rules and the baseline are over 256 KiB together; \
             join some of their lines with wildcards"
        );
        let outputs = Outputs {
            follow: self.follow,
            all: self.all,
            json: global.json,
            lines: self.output,
            copy: self.trail,
            exports: self.exports,
            fail_on: self.fail_on,
            data_folder: global.data_dir.clone(),
        };
        let capture = self.capture.wanted();
        let wants_proxy = self.inference || self.upstream.is_some() || capture != Capture::Nothing;
        let inference = wants_proxy.then_some(Inference {
            upstream: self.upstream,
            listen: self.listen,
            capture,
        });
        run::run(plan, program, arguments, self.wait, inference, outputs)
    }
}

pub fn parse_name(name: &str) -> Result<String> {
    ensure!(
        (1..=128).contains(&name.len()) && !name.contains(char::is_control),
        "a name is 1 to 128 bytes of plain text"
    );
    Ok(name.to_owned())
}
