//! Recording a command and showing its calls.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;
use xshell::Shell;

use crate::{tools, workspace};

pub fn demo(shell: &Shell) -> Result<ExitCode> {
    let sandtrail = workspace::build(shell)?;
    tools::require(&[("git", "git"), ("curl", "curl")])?;
    let python = tools::python(shell, tools::MCP)?.join("bin/python");
    let project = tempfile::Builder::new().prefix("demo-").tempdir()?;
    let client = workspace::root().join("xtask/demo/client.py");
    let command = [python.into(), client.into(), sandtrail.clone().into(), project.path().into()];
    record(&sandtrail, "demo", &command)
}

/// Runs `command` under sandtrail, which asks sudo for its collector alone, then lists the calls.
pub fn record(sandtrail: &Path, name: &str, command: &[OsString]) -> Result<ExitCode> {
    let folder = tempfile::tempdir()?;
    let trail = folder.path().join("trail.db");
    let status = Command::new(sandtrail)
        .args(["run", "--name", name, "--trail"])
        .arg(&trail)
        .arg("--")
        .args(command)
        .status()?;
    if trail.exists() {
        eprintln!();
        Command::new(sandtrail).arg("calls").arg(trail).status()?;
    }
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}
