//! The command line: one file for each command.

mod baseline;
mod calls;
mod collect;
mod daemon;
mod diff;
mod doctor;
mod events;
mod export;
mod findings;
mod hook;
mod import;
mod load;
mod logging;
mod mcp;
mod proxy;
mod report;
mod run;
mod sandboxes;
mod status;
#[cfg(test)]
mod tests;
mod top;
mod watch;
mod why;

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::config::Config;
use crate::findings::{Policy, Settings};
use crate::supervise::OWN_FAILURE;
use crate::trail::{Catalog, ensure_no_trail};
use crate::view::Printer;

/// A flight recorder for AI-agent sandboxes: every process, file and connection, with the tool call
/// that caused it.
#[derive(Parser)]
#[command(name = "sandtrail", version)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
    #[command(flatten)]
    global: GlobalArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
struct GlobalArgs {
    /// Keep trails and sockets here, not in /var/lib/sandtrail or ~/.local/state/sandtrail
    #[arg(long, global = true, env = "SANDTRAIL_DATA_DIR", value_name = "DIR", value_parser = absolute)]
    data_dir: Option<PathBuf>,
    /// Read this config, not /etc/sandtrail/config.toml
    #[arg(long, global = true, env = "SANDTRAIL_CONFIG", value_name = "FILE", value_parser = absolute)]
    config: Option<PathBuf>,
    /// Print one JSON object a line, and nothing else on stdout
    #[arg(long, global = true)]
    json: bool,
    /// Print diagnostics on stderr, the probes' own included
    #[arg(long, short, global = true)]
    verbose: bool,
    /// The findings settings of the config file.
    #[arg(skip)]
    findings: Settings,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Record a command
    #[command(override_usage = "sandtrail run [OPTIONS] -- <COMMAND>...")]
    #[command(after_help = "Example:\n  sandtrail run --name fix-login -- claude")]
    Run(run::RunArgs),
    /// Record many sandboxes: containers, pods or cgroups
    Daemon(daemon::DaemonArgs),
    /// Stand in front of a stdio MCP server, or serve it over HTTP, and report its tool calls
    #[command(override_usage = "sandtrail mcp [OPTIONS] -- <SERVER>...")]
    #[command(
        after_help = "Example, as the command in a client's config:\n  sandtrail mcp -- mcp-server-git"
    )]
    Mcp(mcp::McpArgs),
    /// Stand in front of a model API, and report its requests and tool calls
    Proxy(proxy::ProxyArgs),
    /// Take one tool call from an agent's hook, on stdin
    Hook(hook::HookArgs),
    /// Make a trail from existing logs
    Import(import::ImportArgs),
    /// Show events as they happen
    Watch(watch::WatchArgs),
    /// Show sandboxes, their open calls, rates, findings and losses, live
    Top(top::TopArgs),
    /// Show stored events, with their latest causes
    Events(events::EventsArgs),
    /// Show tool calls, each with what it ran, changed, read and contacted
    Calls(calls::CallsArgs),
    /// Say which call touched a file, contacted a host or started a process, and how sure that is
    Why(why::WhyArgs),
    /// Show what deserves a look
    Findings(findings::FindingsArgs),
    /// Write one page that says what a sandbox changed, where it connected, and what it should not
    /// have done
    Report(report::ReportArgs),
    /// Learn what a workload usually does, into a file to review and commit
    Baseline(baseline::BaselineArgs),
    /// Show what a sandbox did that its baseline does not have; exit with 3 if anything
    Diff(diff::DiffArgs),
    /// Send a stored trail to an OpenTelemetry receiver, a SIEM, a webhook or a file
    #[command(
        after_help = "Example:\n  sandtrail export fix-login --to otlp=http://127.0.0.1:4318"
    )]
    Export(export::ExportArgs),
    /// List what has been recorded
    #[command(aliases = ["list", "ls"])]
    Sandboxes,
    /// Say whether the daemon is ready, and how it is doing
    Status,
    /// Say what this host can observe, and how to get the rest
    Doctor,
    /// Load every probe, and report the kernel's answer
    Load,
    /// Print the JSON Schema of events
    Schema,
    /// Print a completion script for a shell
    Completions { shell: Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
    #[command(hide = true)]
    Collect(collect::CollectArgs),
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let Cli { command, global } = match Cli::try_parse() {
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
        OWN_FAILURE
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
            logging::print(&format!("{error:#}"));
            ExitCode::from(failure)
        }
    }
}

fn is_hook_run_by_agent() -> bool {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    matches.is_ok_and(|matches| matches.subcommand_name() == Some("hook"))
        && !io::stdin().is_terminal()
}

fn execute(command: CliCommand, mut global: GlobalArgs) -> Result<u8> {
    // The daemon reads its own config, and again on SIGHUP.
    if !matches!(command, CliCommand::Daemon(_) | CliCommand::Collect(_)) {
        match Config::load(global.config.as_deref()) {
            Ok(config) => {
                global.data_dir = global.data_dir.or(config.data_dir);
                global.findings = config.findings;
            }
            // A bad config must not make a tap or a hook break the agent's session.
            Err(error) if matches!(command, CliCommand::Mcp(_) | CliCommand::Hook(_)) => {
                log::warn!("{error:#}")
            }
            Err(error) => return Err(error),
        }
    }
    let global = &global;
    match command {
        CliCommand::Status => return status::execute(global),
        CliCommand::Daemon(daemon) => daemon.execute(global)?,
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
        CliCommand::Top(top) => top.execute(global)?,
        CliCommand::Export(export) => export.execute(global)?,
        CliCommand::Events(events) => events.execute(global)?,
        CliCommand::Calls(calls) => calls.execute(global)?,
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

impl GlobalArgs {
    fn catalog(&self) -> Catalog {
        Catalog::new(self.data_dir.clone())
    }

    fn policy(&self) -> Result<Arc<Policy>> {
        Policy::new(&self.findings, None).map(Arc::new)
    }

    fn printer(&self) -> Printer {
        Printer::to_stdout(self.json)
    }
}

/// Prints a listener's address: `message` on stderr for a person, and `url` on stdout for a script.
fn announce(url: &str, message: &str, global: &GlobalArgs) -> io::Result<()> {
    log::info!("{message}");
    let mut printer = global.printer();
    if global.json {
        printer.object(&serde_json::json!({"url": url}))
    } else if io::stdout().is_terminal() {
        Ok(())
    } else {
        printer.lines([url.to_owned()])
    }
}

/// Prints JSON on one line with `--json`, and otherwise indented.
fn print_json(value: &serde_json::Value, global: &GlobalArgs) -> io::Result<()> {
    if global.json {
        writeln!(io::stdout(), "{value}")
    } else {
        writeln!(io::stdout(), "{value:#}")
    }
}

/// Writes a document to its file, which is returned, or else to stdout.
fn write_output<'a>(
    path: Option<&'a Path>,
    text: &str,
    global: &GlobalArgs,
) -> Result<Option<&'a Path>> {
    let path = path.filter(|path| *path != "-");
    if let Some(path) = path {
        ensure_no_trail(path)?;
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    match (path, global.json) {
        (Some(path), true) => global
            .printer()
            .object(&serde_json::json!({"path": path.to_string_lossy()}))?,
        (None, true) => global
            .printer()
            .object(&serde_json::json!({"text": text}))?,
        (None, false) => io::stdout().write_all(text.as_bytes())?,
        (Some(_), false) => {}
    }
    Ok(path)
}

/// Whether stdout's reader has gone, or goes within this time.
fn is_stdout_closed(within: Duration) -> bool {
    let stdout = io::stdout();
    let mut closed = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    poll(&mut closed, within.try_into().unwrap_or(PollTimeout::ZERO)) == Ok(1)
}

/// A check must give its exit status even if nobody reads all of its output.
fn ignore_broken_pipe(printed: io::Result<()>) -> io::Result<()> {
    match printed {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Paths are made absolute because the collector has a different working folder.
fn absolute(path: &str) -> io::Result<PathBuf> {
    std::path::absolute(path)
}
