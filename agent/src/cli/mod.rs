//! The command line: one file for each command.

mod baseline;
mod calls;
mod changes;
mod collect;
mod daemon;
mod diff;
mod doctor;
mod events;
mod export;
mod findings;
mod help;
mod hook;
mod import;
mod load;
mod logging;
mod mcp;
mod output;
mod policy;
mod proxy;
mod report;
mod run;
mod sandboxes;
mod status;
#[cfg(test)]
mod tests;
mod top;
mod undo;
mod watch;
mod why;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, bail};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

use self::output::{announce, ignore_broken_pipe, is_stdout_closed, print_json, write_output};
use crate::changes::WorkspaceFacts;
use crate::changes::snapshot::SnapshotStore;
use crate::changes::snapshot::history::SnapshotHistory;
use crate::collector::RecordingSettings;
use crate::config::{AgentsConfig, Config, RetentionConfig, SnapshotConfig};
use crate::data_dir::DataDir;
use crate::findings::{FindingsPolicy, FindingsSettings};
use crate::sandbox::User;
use crate::supervise::INTERNAL_FAILURE;
use crate::trail::{Catalog, FileBodies, TrailReader};
use crate::view::Printer;

/// A flight recorder for AI-agent sandboxes. It records every process, file and connection,
/// together with the tool call that caused it.
#[derive(Parser)]
#[command(name = "sandtrail", version)]
#[command(after_help = examples(&["run --snapshot -- claude", "changes", "why src/main.rs", "undo"]))]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
    #[command(flatten)]
    global: GlobalArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
struct GlobalArgs {
    /// Keep trails and sockets in this folder [default: /var/lib/sandtrail for root, otherwise
    /// ~/.local/state/sandtrail]
    #[arg(long, global = true, env = "SANDTRAIL_DATA_DIR", value_name = "DIR")]
    #[arg(value_parser = absolute)]
    data_dir: Option<PathBuf>,
    /// Read the config from this file [default: /etc/sandtrail/config.toml]
    #[arg(long, global = true, env = "SANDTRAIL_CONFIG", value_name = "FILE")]
    #[arg(value_parser = absolute)]
    config: Option<PathBuf>,
    /// Print only JSON on stdout, with one object on each line
    #[arg(long, global = true)]
    json: bool,
    /// Print diagnostic messages on stderr, including those from the kernel probes
    #[arg(long, short, global = true)]
    verbose: bool,
    /// The findings settings of the config file.
    #[arg(skip)]
    findings: FindingsSettings,
    #[arg(skip)]
    agents: AgentsConfig,
    #[arg(skip)]
    snapshot: SnapshotConfig,
    #[arg(skip)]
    retention: RetentionConfig,
    #[arg(skip)]
    file_bodies: FileBodies,
}

#[derive(Args)]
struct FileBodiesArgs {
    /// Choose whether to keep the text that calls write to files, or only its size [default: keep]
    #[arg(long, value_enum, value_name = "CHOICE")]
    file_bodies: Option<FileBodies>,
}

impl FileBodiesArgs {
    fn or(&self, configured: FileBodies) -> FileBodies {
        self.file_bodies.unwrap_or(configured)
    }
}

#[derive(Subcommand)]
enum CliCommand {
    /// Run a command and record what it does
    #[command(override_usage = "sandtrail run [OPTIONS] -- <COMMAND>...")]
    #[command(after_help = examples(&[
        "run --name fix-login -- claude",
        "run --inference --fail-on high -- codex exec 'fix the tests'",
    ]))]
    Run(run::RunArgs),
    /// Record containers, pods or cgroups as they start
    ///
    /// The options add to what the config file selects.
    #[command(after_help = examples(&["daemon --label team=agents", "daemon --cgroup 'agents/*'"]))]
    Daemon(daemon::DaemonArgs),
    /// Run a stdio MCP server and record its tool calls
    ///
    /// Use this in place of the server's command in your MCP client's config. With --listen, the
    /// server is offered over HTTP instead.
    #[command(override_usage = "sandtrail mcp [OPTIONS] -- <SERVER>...")]
    #[command(after_help = examples(&[
        "mcp -- mcp-server-git",
        "mcp --listen --allow 'git_*' -- mcp-server-git",
    ]))]
    Mcp(mcp::McpArgs),
    /// Forward requests to a model API and record them
    #[command(after_help = examples(&["proxy --upstream https://api.anthropic.com"]))]
    Proxy(proxy::ProxyArgs),
    /// Record one tool call that an agent's hook passes on stdin
    #[command(after_help = examples(&["hook --print-settings"]))]
    Hook(hook::HookArgs),
    /// Create trails from existing logs
    #[command(after_help = examples(&[
        "import ~/.claude/projects",
        "import --name fix-login --format codex rollout.jsonl",
    ]))]
    Import(import::ImportArgs),
    /// Show events as they happen
    #[command(after_help = examples(&["watch", "watch fix-login --wait --type net"]))]
    Watch(watch::WatchArgs),
    /// Show a live table of sandboxes and their activity
    #[command(after_help = examples(&["top", "top --once"]))]
    Top(top::TopArgs),
    /// Show recorded events and the tool calls that caused them
    #[command(after_help = examples(&["events", "events fix-login --type file,net.connect"]))]
    Events(events::EventsArgs),
    /// Show each tool call and what it ran, changed, read and contacted
    #[command(after_help = examples(&["calls", "calls fix-login mcp-3"]))]
    Calls(calls::CallsArgs),
    /// Show which files a run or one call created, changed, deleted or renamed
    #[command(after_help = examples(&["changes", "changes fix-login mcp-3 --patch"]))]
    Changes(changes::ChangesArgs),
    /// Put files back as they were, from the snapshot of `run --snapshot`
    ///
    /// It shows its plan and asks first. If a file has changed since the run, it changes nothing,
    /// and the exit status is 1.
    #[command(after_help = examples(&["undo", "undo fix-login --call mcp-3", "undo fix-login notes.md"]))]
    Undo(undo::UndoArgs),
    /// Explain which tool call touched a file, contacted a host or started a process
    #[command(after_help = examples(&["why src/main.rs", "why pypi.org:443 --sandbox fix-login"]))]
    Why(why::WhyArgs),
    /// Show suspicious activity that the rules have found
    #[command(after_help = examples(&["findings", "findings fix-login --fail-on high"]))]
    Findings(findings::FindingsArgs),
    /// Write a one-page report of a sandbox's changes, connections and findings
    #[command(after_help = examples(&[
        "report -o report.html",
        "report fix-login --format markdown",
    ]))]
    Report(report::ReportArgs),
    /// Write a baseline, which lists what a workload usually does
    ///
    /// Review the file, then pass it to `diff`, `run` or `daemon` with --baseline.
    #[command(after_help = examples(&["baseline monday tuesday -o baseline.toml"]))]
    Baseline(baseline::BaselineArgs),
    /// Show what a sandbox did that is not in a baseline
    ///
    /// The exit status is 3 if there is any such activity. It is 4 if there is none, but the
    /// recording is incomplete.
    #[command(after_help = examples(&["diff fix-login --baseline baseline.toml"]))]
    Diff(diff::DiffArgs),
    /// Draft a sandbox policy that allows only what the recorded work needed
    ///
    /// With --check, the exit status is 3 if the policy would have denied anything. It is 4 if it
    /// would not, but the recording is incomplete.
    #[command(after_help = examples(&[
        "policy fix-login --format srt -o srt.json",
        "policy fix-login --format claude --explain",
        "policy fix-login --check srt.json",
    ]))]
    Policy(policy::PolicyArgs),
    /// Send a trail to an OpenTelemetry receiver, a SIEM, a webhook or a file
    #[command(after_help = examples(&[
        "export fix-login --to otlp=http://127.0.0.1:4318",
        "export --to ocsf=events.jsonl,types=file+net.connect",
    ]))]
    Export(export::ExportArgs),
    /// List the sandboxes that have been recorded
    #[command(aliases = ["list", "ls"], after_help = examples(&["sandboxes"]))]
    Sandboxes,
    /// Show whether the daemon is ready, and the health of its parts
    ///
    /// The exit status is 1 unless the daemon is ready.
    #[command(after_help = examples(&["status", "status --json"]))]
    Status,
    /// Check what can be recorded on this host, and show how to fix what is missing
    #[command(after_help = examples(&["doctor"]))]
    Doctor,
    /// Check that the kernel accepts each probe, without recording anything
    #[command(after_help = examples(&["load"]))]
    Load,
    /// Print the JSON Schema of events
    #[command(after_help = examples(&["schema > event.schema.json"]))]
    Schema,
    /// Print a completion script for a shell
    #[command(after_help = examples(&["completions fish | source"]))]
    Completions {
        /// The shell that the script is for
        shell: Shell,
    },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
    #[command(hide = true)]
    Collect(collect::CollectArgs),
}

/// The end of a command's help, from the arguments of each example.
fn examples(examples: &[&str]) -> String {
    let mut text = String::from("Examples:");
    for arguments in examples {
        text += &format!("\n  sandtrail {arguments}");
    }
    text
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    crate::allocator::configure();
    let Cli { command, global } = match parse() {
        Ok(cli) => cli,
        // To an agent, a hook's status 2 means that it must not run the tool.
        Err(error) if error.use_stderr() && is_hook_run_by_agent() => return ExitCode::SUCCESS,
        Err(error) => error.exit(),
    };
    let is_silent = match &command {
        CliCommand::Hook(hook) => !hook.print_settings && !io::stdin().is_terminal(),
        _ => false,
    };
    if !matches!(command, CliCommand::Collect(_)) && (global.verbose || !is_silent) {
        logging::to_stderr(global.verbose);
    }
    let failure = if matches!(command, CliCommand::Run(_) | CliCommand::Mcp(_)) {
        INTERNAL_FAILURE
    } else {
        1
    };
    match execute(command, global) {
        Ok(code) => ExitCode::from(code),
        // The reader of the output has gone, as `head` does.
        Err(error)
            if failure == 1
                && error
                    .downcast_ref::<io::Error>()
                    .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            logging::print(log::Level::Error, &format!("{error:#}"));
            ExitCode::from(failure)
        }
    }
}

fn parse() -> Result<Cli, clap::Error> {
    Cli::from_arg_matches(&help::with_groups(Cli::command()).try_get_matches()?)
}

fn is_hook_run_by_agent() -> bool {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    matches.is_ok_and(|matches| matches.subcommand_name() == Some("hook"))
        && !io::stdin().is_terminal()
}

fn execute(command: CliCommand, mut global: GlobalArgs) -> Result<u8> {
    // The daemon reads its own config, and again on SIGHUP.
    if !matches!(command, CliCommand::Daemon(_) | CliCommand::Collect(_)) {
        match load_config(&global) {
            Ok(config) => {
                global.data_dir = global.data_dir.or(config.data_dir);
                global.findings = config.findings;
                global.agents = config.agents;
                global.snapshot = config.snapshot;
                global.retention = config.retention;
                global.file_bodies = config.privacy.file_bodies;
            }
            // A bad config must not break an agent's session, nor the search for the fault.
            Err(error)
                if matches!(
                    command,
                    CliCommand::Mcp(_)
                        | CliCommand::Hook(_)
                        | CliCommand::Status
                        | CliCommand::Doctor
                ) =>
            {
                log::warn!("{error:#}")
            }
            Err(error) => return Err(error),
        }
    }
    let global = &global;
    match command {
        CliCommand::Status => return status::execute(global),
        CliCommand::Daemon(daemon) => return daemon.execute(global),
        CliCommand::Run(run) => return run.execute(global),
        CliCommand::Mcp(mcp) => return mcp.execute(global),
        CliCommand::Proxy(proxy) => proxy.execute(global)?,
        CliCommand::Hook(hook) => hook.execute(global)?,
        CliCommand::Import(import) => return import.execute(global),
        CliCommand::Watch(watch) => watch.execute(global)?,
        CliCommand::Why(why) => why.execute(global)?,
        CliCommand::Findings(findings) => return findings.execute(global),
        CliCommand::Report(report) => report.execute(global)?,
        CliCommand::Baseline(baseline) => baseline.execute(global)?,
        CliCommand::Diff(diff) => return diff.execute(global),
        CliCommand::Policy(policy) => return policy.execute(global),
        CliCommand::Top(top) => top.execute(global)?,
        CliCommand::Export(export) => export.execute(global)?,
        CliCommand::Events(events) => events.execute(global)?,
        CliCommand::Calls(calls) => calls.execute(global)?,
        CliCommand::Changes(changes) => changes.execute(global)?,
        CliCommand::Undo(undo) => undo.execute(global)?,
        CliCommand::Sandboxes => sandboxes::execute(global)?,
        CliCommand::Doctor => doctor::execute(global)?,
        CliCommand::Load => load::execute(global)?,
        CliCommand::Schema => print_json(&crate::event::schema(), global)?,
        CliCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sandtrail", &mut script);
            io::stdout().write_all(&script)?;
        }
        CliCommand::Man { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
        CliCommand::Collect(collect) => collect.execute()?,
    }
    Ok(0)
}

fn load_config(global: &GlobalArgs) -> Result<Config> {
    let named = global.config.as_deref();
    Config::load(named).or_else(|error| {
        let Some(config) = crate::config_in_force::load(named, global.data_dir.as_deref()) else {
            return Err(error);
        };
        log::warn!("{error:#}; going on with the config that the daemon has");
        Ok(config)
    })
}

impl GlobalArgs {
    fn catalog(&self) -> Catalog {
        Catalog::new(self.data_dir.clone())
    }

    /// The trail that a SANDBOX argument names, with a warning if its end is missing.
    fn open_trail(&self, sandbox: Option<&str>) -> Result<TrailReader> {
        let reader = self.catalog().find(sandbox)?;
        warn_if_cut_short(&reader)?;
        Ok(reader)
    }

    /// For a command that keeps a trail of its own.
    fn recording_settings(&self) -> Result<RecordingSettings> {
        Ok(RecordingSettings {
            policy: self.policy()?,
            file_bodies: self.file_bodies,
            size_limit: Some(self.retention.max_sandbox_size),
            ..RecordingSettings::default()
        })
    }

    fn policy(&self) -> Result<Arc<FindingsPolicy>> {
        FindingsPolicy::new(&self.findings, None).map(Arc::new)
    }

    /// The snapshot of a trail, if this user has one.
    fn snapshot_of(
        &self,
        reader: &mut TrailReader,
        sudoer: Option<User>,
    ) -> Result<Option<SnapshotHistory>> {
        let mut folders = DataDir::for_snapshots(self.data_dir.as_deref(), sudoer);
        folders.extend(DataDir::containing(reader.path()));
        for folder in folders {
            let store = SnapshotStore::in_folder(&folder);
            if let Some(history) = SnapshotHistory::open(&store, reader, self.snapshot.limits())? {
                return Ok(Some(history));
            }
        }
        Ok(None)
    }

    /// As [`GlobalArgs::snapshot_of`], but the lack of one is an error that says how to get it.
    fn required_snapshot_of(
        &self,
        reader: &mut TrailReader,
        sudoer: Option<User>,
    ) -> Result<SnapshotHistory> {
        if let Some(history) = self.snapshot_of(reader, sudoer)? {
            return Ok(history);
        }
        let had_one = WorkspaceFacts::read(reader)?.had_snapshot;
        let name = &reader.header.sandbox.name;
        if had_one {
            bail!(
                "the snapshot of {name} is not here: it has expired, or it is another user's or another machine's"
            );
        }
        bail!(
            "{name} has no snapshot, so its files' contents were not kept; next time, start it with `sandtrail run --snapshot -- COMMAND`"
        )
    }

    fn printer(&self) -> Printer {
        Printer::to_stdout(self.json)
    }
}

fn warn_if_cut_short(reader: &TrailReader) -> Result<()> {
    if reader.is_cut_short()? {
        log::warn!(
            "the trail of {} is cut short: its recorder ended before it did, so later events are missing",
            reader.header.sandbox.name
        );
    }
    Ok(())
}

/// Paths are made absolute because the collector has a different working folder.
fn absolute(path: &str) -> io::Result<PathBuf> {
    std::path::absolute(path)
}
