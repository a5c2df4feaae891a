//! `sandtrail run`: turns its options into a plan, and records a command.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use sandtrail_common::ingest::Capture;

use super::GlobalArgs;
use super::proxy::CaptureArgs;
use crate::collector::RecordingSettings;
use crate::collector::control::{LINE_MAX, RunPlan};
use crate::config::{ProbeMode, load_baseline, parse_ring_size};
use crate::data_dir::DataDir;
use crate::event::Severity;
use crate::run::{self, InferenceOptions, OutputOptions, WorkspaceOptions};
use crate::sandbox::{User, host};
use crate::source::logs::{LogSpec, MovedAgentHome, TranscriptSearch};
use crate::supervise::program_name;

#[derive(Args)]
pub struct RunArgs {
    /// Use this name for the sandbox [default: the program's name]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// Print events on stderr as they happen
    #[arg(long)]
    follow: bool,
    /// Also write events to this file, with one JSON object on each line
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Save a copy of the trail to this file when the run ends
    #[arg(long, value_name = "FILE")]
    trail: Option<PathBuf>,
    /// Also send events to this destination, which has the form of `export --to`. You can repeat
    /// this option
    #[arg(long = "export", value_name = "KIND=TARGET")]
    exports: Vec<crate::export::ExportTarget>,
    /// Include routine events, such as reads of system files, in --follow, --output and --export
    #[arg(long)]
    all: bool,
    /// Exit with status 3 if there is a finding of at least this severity, or with 4 if the
    /// recording is incomplete. A command that fails keeps its own status
    #[arg(long, value_enum, value_name = "SEVERITY")]
    fail_on: Option<Severity>,
    /// Raise a finding for any activity that is not in this baseline file
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Keep the contents of the working folder, or of DIR, for `changes --patch` and `undo`
    #[arg(long, value_name = "DIR", num_args = 0..=1, require_equals = true, default_missing_value = ".")]
    snapshot: Option<PathBuf>,
    /// Keep recording after the command exits, until all the processes that it started have ended
    #[arg(long)]
    wait: bool,
    /// If the kernel probes cannot be loaded, exit with status 125 and do not start the command
    #[arg(long)]
    require_kernel: bool,
    /// Also record what is appended to these logs during the run. You can repeat this option
    #[arg(long = "log", value_name = "FORMAT:GLOB")]
    logs: Vec<LogSpec>,
    /// Send the agent's model requests through a proxy, which records them and the tool calls in
    /// their replies
    #[arg(long)]
    inference: bool,
    /// Have the proxy forward requests to this base URL [default: taken from the agent's
    /// environment variables]
    #[arg(long, value_name = "URL", value_parser = crate::http::parse_upstream)]
    upstream: Option<url::Url>,
    /// Have the proxy listen at this address. Use this if the agent reads its base URL from a
    /// config file
    #[arg(long, value_name = "ADDR", requires = "upstream")]
    #[arg(value_parser = crate::http::parse_address)]
    listen: Option<std::net::SocketAddr>,
    /// Also store what the user asked, and the model's words before each call, with secrets masked
    #[arg(long)]
    prompts: bool,
    #[command(flatten)]
    file_bodies: super::FileBodiesArgs,
    #[command(flatten)]
    capture: CaptureArgs,
    /// Choose whether to use the kernel probes. Loading them may ask for sudo
    #[arg(long, value_enum, default_value_t = ProbeMode::Auto)]
    probes: ProbeMode,
    /// Set the size of the kernel's event buffer, as a power of two from 4K to 1G. This is ignored
    /// when a daemon records the run
    #[arg(long, value_name = "SIZE", default_value = "8M", value_parser = parse_ring_size)]
    ring_size: u32,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl RunArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<u8> {
        let (program, arguments) = self.command.split_first().context("no command was given")?;
        let sudoer = User::sudo_caller();
        let home = sudoer.map_or_else(std::env::home_dir, User::home);
        let profiles = RecordingSettings::default()
            .with_profiles(global.agents.built_in, &global.agents.profiles)?
            .profiles;
        let capture = self.capture.wanted();
        let wants_proxy = self.inference || self.upstream.is_some() || capture != Capture::Nothing;
        let file_bodies = self.file_bodies.or(global.file_bodies);
        let plan = RunPlan {
            keeps_prompts: self.prompts || capture == Capture::Text,
            file_bodies,
            size_limit: global.retention.max_sandbox_size,
            has_proxy: wants_proxy,
            proxy_pid: None,
            proxy_ports: Vec::new(),
            workspace: None,
            name: self.name.unwrap_or_else(|| program_name(program)),
            user: sudoer.unwrap_or_else(User::current),
            data_folder: global.data_dir.clone(),
            without_probes: (self.probes == ProbeMode::Off)
                .then(|| host::missing_kernel_events("--probes off was given".into(), None)),
            require_kernel: self.require_kernel,
            ring_bytes: self.ring_size,
            verbose: global.verbose,
            moved_home: MovedAgentHome::for_command(&self.command, home.clone(), &profiles),
            // A log that the user names replaces the guess for its format.
            guess: TranscriptSearch::for_command(&self.command, home.clone(), &profiles)
                .filter(|guess| self.logs.iter().all(|it| it.format.name != guess.format)),
            logs: self.logs,
            findings: global.findings.clone(),
            profiles: global.agents.profiles.clone(),
            without_built_in_profiles: !global.agents.built_in,
            baseline: self.baseline.as_deref().map(load_baseline).transpose()?,
        };
        ensure!(
            serde_json::to_vec(&plan)?.len() + run::START_SIZE_MAX <= LINE_MAX,
            "the config's rules, its profiles and the baseline are over 240 KiB together; \
             join some of their lines with wildcards"
        );
        let outputs = OutputOptions {
            follow: self.follow,
            include_routine: self.all,
            file_bodies,
            json: global.json,
            json_lines_path: self.output,
            trail_copy_path: self.trail,
            exports: self.exports,
            fail_on: self.fail_on,
            data_folder: global.data_dir.clone(),
        };
        let inference = wants_proxy.then_some(InferenceOptions {
            upstream: self.upstream,
            listen: self.listen,
            capture,
        });
        let workspace = WorkspaceOptions {
            snapshot: self.snapshot,
            limits: global.snapshot.limits(),
            skipped: global.snapshot.skipped()?,
            data_folders: DataDir::for_snapshots(global.data_dir.as_deref(), sudoer),
            data_folder: global.data_dir.clone(),
            home,
        };
        run::run(
            plan, program, arguments, self.wait, inference, outputs, workspace,
        )
    }
}

pub fn parse_name(name: &str) -> Result<String> {
    ensure!(
        (1..=128).contains(&name.len()) && !name.contains(char::is_control),
        "a name is 1 to 128 bytes of plain text"
    );
    Ok(name.to_owned())
}
