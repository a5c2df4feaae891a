//! The test runs.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{probes, tools, vm, workspace};

pub fn ordinary(shell: &Shell, filter: Option<&str>) -> Result<()> {
    if filter.is_none() {
        cmd!(shell, "cargo fmt --all --check").run()?;
        cmd!(shell, "cargo fmt --manifest-path agent-ebpf/Cargo.toml --check").run()?;
        probes::check()?;
        cmd!(shell, "cargo clippy --locked --workspace --all-targets -- -D warnings").run()?;
        cmd!(shell, "cargo clippy --locked --no-default-features --all-targets -- -D warnings").run()?;
        let without_probes = cmd!(shell, "cargo tree --locked --no-default-features --prefix none").read()?;
        ensure!(!without_probes.lines().any(|line| line.starts_with("aya")), "--no-default-features pulls in aya");
        cmd!(shell, "cargo test --locked").run()?;
    }
    end_to_end(shell, filter.as_slice())
}

pub fn heavy(shell: &Shell, filter: Option<&str>) -> Result<()> {
    probes::lint(shell)?;
    vm::run(shell, &[], filter)
}

/// Builds the release binary and `tests/`, and returns the folder that holds `sandtrail` and `e2e`.
pub fn build_suite(shell: &Shell) -> Result<PathBuf> {
    workspace::build(shell)?;
    cmd!(shell, "cargo build --release --locked --package sandtrail-tests").run()?;
    Ok(workspace::target().join("release"))
}

/// Runs `tests/` against the release binary, as root.
pub fn end_to_end(shell: &Shell, arguments: &[&str]) -> Result<()> {
    let programs = build_suite(shell)?;
    tools::require(&[
        ("busybox", "busybox-static"),
        ("cc", "gcc"),
        ("git", "git"),
        ("make", "make"),
        ("podman", "podman"),
        ("runc", "runc"),
        ("setpriv", "util-linux"),
        ("strace", "strace"),
        ("sudo", "sudo"),
        ("systemd-analyze", "systemd"),
        ("tmux", "tmux"),
    ])?;
    let mut variables: Vec<(&str, OsString)> = vec![
        ("E2E_SANDTRAIL", programs.join("sandtrail").into()),
        ("E2E_MCP", tools::python(shell, tools::MCP)?.into()),
        ("E2E_ROTEL", tools::python(shell, tools::ROTEL)?.into()),
        ("E2E_JSON_SCHEMA", tools::python(shell, tools::JSON_SCHEMA)?.into()),
    ];
    variables.extend(env::var_os("CI").map(|value| ("CI", value)));
    let status = workspace::as_root(&programs.join("e2e"), &variables).args(arguments).status()?;
    ensure!(status.success(), "the end-to-end tests failed");
    Ok(())
}
