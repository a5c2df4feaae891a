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

/// A flight recorder for AI-agent sandboxes: every process, file and connection, with the tool call that caused it.
#[derive(Parser)]
#[command(name = "sandtrail", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
struct Global {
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
    /// From the config.
    #[arg(skip)]
    findings: Settings,
}

#[derive(Subcommand)]
enum Command {
    /// Record a command
    #[command(override_usage = "sandtrail run [OPTIONS] -- <COMMAND>...")]
    #[command(after_help = "Example:\n  sandtrail run --name fix-login -- claude")]
    Run(run::Run),
    /// Record many sandboxes: containers, pods or cgroups
    Daemon(daemon::Daemon),
    /// Stand in front of a stdio MCP server, or serve it over HTTP, and report its tool calls
    #[command(override_usage = "sandtrail mcp [OPTIONS] -- <SERVER>...")]
    #[command(
        after_help = "Example, as the command in a client's config:\n  sandtrail mcp -- mcp-server-git"
    )]
    Mcp(mcp::Mcp),
    /// Stand in front of a model API, and report its requests and tool calls
    Proxy(proxy::Proxy),
    /// Take one tool call from an agent's hook, on stdin
    Hook(hook::Hook),
    /// Make a trail from existing logs
    Import(import::Import),
    /// Show events as they happen
    Watch(watch::Watch),
    /// Show sandboxes, their open calls, rates, findings and losses, live
    Top(top::Top),
    /// Show stored events, with their latest causes
    Events(events::Events),
    /// Show tool calls, each with what it ran, changed, read and contacted
    Calls(calls::Calls),
    /// Say which call touched a file, contacted a host or started a process, and how sure that is
    Why(why::Why),
    /// Show what deserves a look
    Findings(findings::Findings),
    /// Write one page that says what a sandbox changed, where it connected, and what it should not have done
    Report(report::Report),
    /// Learn what a workload usually does, into a file to review and commit
    Baseline(baseline::Baseline),
    /// Show what a sandbox did that its baseline does not have; exit with 3 if anything
    Diff(diff::Diff),
    /// Send a stored trail to an OpenTelemetry receiver, a SIEM, a webhook or a file
    #[command(
        after_help = "Example:\n  sandtrail export fix-login --to otlp=http://127.0.0.1:4318"
    )]
    Export(export::Export),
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
    Collect(collect::Collect),
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let Cli { command, global } = match Cli::try_parse() {
        Ok(cli) => cli,
        // To an agent, a hook's status 2 means that it must not run the tool.
        Err(error) if error.use_stderr() && is_a_hook_at_work() => return ExitCode::SUCCESS,
        Err(error) => error.exit(),
    };
    let is_silent = matches!(&command, Command::Hook(hook) if !hook.print_settings && !io::stdin().is_terminal());
    if !matches!(command, Command::Collect(_)) && (global.verbose || !is_silent) {
        logging::to_stderr(global.verbose);
    }
    let failure = if matches!(command, Command::Run(_) | Command::Mcp(_)) {
        OWN_FAILURE
    } else {
        1
    };
    match execute(command, global) {
        Ok(code) => ExitCode::from(code),
        // Whoever was reading has seen enough.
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

fn is_a_hook_at_work() -> bool {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    matches.is_ok_and(|matches| matches.subcommand_name() == Some("hook"))
        && !io::stdin().is_terminal()
}

fn execute(command: Command, mut global: Global) -> Result<u8> {
    // The daemon reads its own config, and again on SIGHUP.
    if !matches!(command, Command::Daemon(_) | Command::Collect(_)) {
        match Config::load(global.config.as_deref()) {
            Ok(config) => {
                (global.data_dir, global.findings) =
                    (global.data_dir.or(config.data_dir), config.findings)
            }
            // A tap or a hook must not cost its session.
            Err(error) if matches!(command, Command::Mcp(_) | Command::Hook(_)) => {
                log::warn!("{error:#}")
            }
            Err(error) => return Err(error),
        }
    }
    let global = &global;
    match command {
        Command::Status => return status::execute(global),
        Command::Daemon(daemon) => daemon.execute(global)?,
        Command::Run(run) => return run.execute(global),
        Command::Mcp(mcp) => return mcp.execute(global),
        Command::Proxy(proxy) => proxy.execute(global)?,
        Command::Hook(hook) => hook.execute(global)?,
        Command::Import(import) => return import.execute(global),
        Command::Watch(watch) => watch.execute(global)?,
        Command::Why(why) => why.execute(global)?,
        Command::Findings(findings) => return findings.execute(global),
        Command::Report(report) => report.execute(global)?,
        Command::Baseline(baseline) => baseline.execute(global)?,
        Command::Diff(diff) => return diff.execute(global),
        Command::Top(top) => top.execute(global)?,
        Command::Export(export) => export.execute(global)?,
        Command::Events(events) => events.execute(global)?,
        Command::Calls(calls) => calls.execute(global)?,
        Command::Sandboxes => sandboxes::execute(global)?,
        Command::Doctor => doctor::execute(global)?,
        Command::Load => load::execute(global)?,
        Command::Schema => {
            let schema = crate::event::schema();
            writeln!(
                io::stdout(),
                "{}",
                if global.json {
                    schema.to_string()
                } else {
                    format!("{schema:#}")
                }
            )?;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sandtrail", &mut script);
            io::stdout().write_all(&script)?;
        }
        Command::Man { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
        Command::Collect(collect) => collect.execute()?,
    }
    Ok(0)
}

impl Global {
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

/// Says where a listener is: to a person on stderr, and to a script on stdout.
fn announce(url: &str, words: &str, global: &Global) -> io::Result<()> {
    log::info!("{words}");
    let mut printer = global.printer();
    if global.json {
        printer.object(&serde_json::json!({"url": url}))
    } else {
        printer.lines((!io::stdout().is_terminal()).then(|| url.to_owned()))
    }
}

/// Writes a document to its file, which is returned, or else to stdout.
fn write_output<'a>(
    path: Option<&'a Path>,
    text: &str,
    global: &Global,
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

/// Whether nobody reads the output any more, or stops within this time.
fn is_stdout_closed(within: Duration) -> bool {
    let stdout = io::stdout();
    let mut closed = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    poll(&mut closed, within.try_into().unwrap_or(PollTimeout::ZERO)) == Ok(1)
}

/// A check must give its exit status even if nobody reads all of its output.
fn unless_closed(printed: io::Result<()>) -> io::Result<()> {
    printed.or_else(|error| {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// The collector has another working folder.
fn absolute(path: &str) -> io::Result<PathBuf> {
    std::path::absolute(path)
}
