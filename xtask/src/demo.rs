//! Recording a command and showing its calls.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;
use xshell::Shell;

use crate::{tools, workspace};

pub fn demo(shell: &Shell) -> Result<ExitCode> {
    let sandtrail = workspace::build(shell)?;
    tools::require(&[("curl", "curl")])?;
    let python = tools::python(shell, tools::MCP)?.join("bin/python");
    let project = tempfile::Builder::new().prefix("demo-").tempdir()?;
    let client = workspace::root().join("xtask/demo/client.py");
    let command = [
        python.into(),
        client.into(),
        sandtrail.clone().into(),
        project.path().into(),
        serve_http()?.into(),
    ];
    record(&sandtrail, "demo", &command)
}

/// Starts a loopback HTTP server that answers 200 to everything. Returns its URL.
fn serve_http() -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client.read(&mut [0; 4096]);
            let _ = client.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok");
            let _ = std::io::copy(&mut client, &mut std::io::sink());
        }
    });
    Ok(url)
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
