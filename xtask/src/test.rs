//! `cargo xtask test`: lints, unit tests and end-to-end tests.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, thread};

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::vm::Kernel;
use crate::vm::host::GuestScenario;
use crate::{agents, apple, dist, probes, tools, vm, workspace};

/// The end-to-end tests that install real agents, and those that install a back end or a browser.
const AGENTS: &str = "agents::";
const VIEWERS: &str = "viewers::";
/// Those of the rarer agents and set-ups, for which CI has no time.
const EXTENDED: &str = "extended::";
/// Those that need the release files.
pub const INSTALL: &str = "install::";

const WITH_HOOK: &[&str] = &["--features", "inference-hook"];

pub fn ordinary(shell: &Shell, filter: Option<&str>) -> Result<()> {
    if filter.is_none() {
        cmd!(shell, "cargo fmt --all --check").run()?;
        cmd!(
            shell,
            "cargo fmt --manifest-path agent-ebpf/Cargo.toml --check"
        )
        .run()?;
        // `cargo fmt` does not follow the modules that a macro declares.
        let matchers = shell.read_dir("agent/src/correlate/matchers")?;
        cmd!(shell, "rustfmt --edition 2024 --check {matchers...}")
            .quiet()
            .run()?;
        probes::check_stamp()?;
        lint(shell, &["--workspace"])?;
        lint(shell, &["--no-default-features"])?;
        let without_probes = cmd!(
            shell,
            "cargo tree --locked --no-default-features --prefix none"
        )
        .read()?;
        ensure!(
            !without_probes.lines().any(|line| line.starts_with("aya")),
            "--no-default-features pulls in aya"
        );
        check_hook_off(shell)?;
        unit_tests(shell)?;
        cmd!(shell, "cargo test --locked --package xtask").run()?;
    }
    end_to_end(
        shell,
        &[
            &[
                "--skip", AGENTS, "--skip", VIEWERS, "--skip", INSTALL, "--skip", EXTENDED,
            ],
            filter.as_slice(),
        ]
        .concat(),
    )
}

/// In the tests' profile, whose macros and C libraries the end-to-end tests need anyway.
fn lint(shell: &Shell, selection: &[&str]) -> Result<()> {
    Ok(cmd!(
        shell,
        "cargo clippy --profile testing --locked {selection...} --all-targets -- -D warnings"
    )
    .run()?)
}

/// Our own crates are built as for debugging, over optimised dependencies, so that those are
/// compiled only once.
fn unit_tests(shell: &Shell) -> Result<()> {
    let mut command = cmd!(shell, "cargo test --profile testing --locked");
    for package in ["sandtrail", "sandtrail-common"] {
        let settings = [
            "opt-level=0",
            "debug-assertions=true",
            "overflow-checks=true",
        ];
        command =
            command
                .args(["--package", package])
                .args(settings.map(|setting| {
                    format!("--config=profile.testing.package.{package}.{setting}")
                }));
    }
    Ok(command.run()?)
}

/// Without its feature, the inference hook must bring no dependency, and leave no code in a proxy
/// that calls it.
fn check_hook_off(shell: &Shell) -> Result<()> {
    let crates = cmd!(
        shell,
        "cargo tree --locked --package sandtrail-common --edges normal,build --prefix none"
    )
    .read()?;
    ensure!(
        crates.lines().count() == 1,
        "with no feature, sandtrail-common depends on more:\n{crates}"
    );
    lint(shell, &["--package", "sandtrail-common"])?;
    let has_hook = |features: &[&str]| -> Result<bool> {
        let program = std::fs::read(build_example(shell, features)?)?;
        Ok(program
            .windows("sandtrail_common".len())
            .any(|symbol| symbol == b"sandtrail_common"))
    };
    ensure!(
        !has_hook(&[])? && has_hook(WITH_HOOK)?,
        "the hook's code must be in the example with its feature, and only then"
    );
    Ok(())
}

fn build_example(shell: &Shell, features: &[&str]) -> Result<PathBuf> {
    cmd!(shell, "cargo build --profile testing --locked --package sandtrail-common --example embedded_proxy {features...}")
        .run()?;
    Ok(workspace::target().join("testing/examples/embedded_proxy"))
}

pub fn heavy(shell: &Shell, filter: Option<&str>) -> Result<()> {
    if filter.is_none() {
        while_installing(install_for_heavy, || {
            probes::lint(shell)?;
            probes::check_rebuild(shell)?;
            apple::check(shell)?;
            check_licences_and_workflows(shell)
        })?;
    }
    match filter {
        Some(filter) if filter.starts_with(AGENTS) || filter.starts_with(VIEWERS) => {
            end_to_end(shell, &[filter])
        }
        Some(_) => vm::run(shell, &[], filter),
        None => {
            end_to_end(shell, &[AGENTS])?;
            end_to_end(shell, &[VIEWERS])?;
            on_real_host(shell, &[GuestScenario::Host], false)?;
            // Each guest takes up to eight minutes, and arm64 a build besides. The host stands for
            // the newest kernel.
            println!(
                "left out, and run by `cargo xtask vm`: arm64, and on 6.12 all but the loading of the probes"
            );
            vm::run(shell, &[Kernel::Linux6_12], Some("every_probe_loads"))?;
            vm::run(shell, &[Kernel::Linux6_1], None)
        }
    }
}

pub fn all(shell: &Shell, filter: Option<&str>) -> Result<()> {
    match filter {
        Some(filter)
            if [EXTENDED, AGENTS, VIEWERS]
                .iter()
                .any(|module| filter.starts_with(module)) =>
        {
            end_to_end(shell, &[filter])
        }
        Some(_) => ordinary(shell, filter),
        None => {
            ordinary(shell, None)?;
            heavy(shell, None)?;
            end_to_end(shell, &[EXTENDED])?;
            dist::make(shell)?;
            end_to_end(shell, &[INSTALL])?;
            on_real_host(shell, GuestScenario::value_variants(), true)
        }
    }
}

/// The static binary takes as long to build as all the rest, so unless `uses_dist`, the package is
/// made around the tests' binary.
pub fn on_real_host(shell: &Shell, scenarios: &[GuestScenario], uses_dist: bool) -> Result<()> {
    let package = if uses_dist {
        dist::package_path()
    } else {
        dist::package_of(
            shell,
            &workspace::build_for_tests(shell)?,
            &workspace::target().join("vm/package"),
        )?
    };
    ensure!(
        package.exists(),
        "there is no package; run `cargo xtask dist` first"
    );
    vm::host::run(shell, scenarios, &package)
}

/// pip and npm use one core and often wait, so they run beside a compiler.
fn while_installing(
    install: fn(&Shell) -> Result<()>,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let installing = scope.spawn(|| install(&Shell::new()?));
        work()?;
        installing
            .join()
            .map_err(|_| anyhow!("installing the tests' tools panicked"))?
    })
}

fn install_for_heavy(shell: &Shell) -> Result<()> {
    agents::install_common(shell)?;
    vm::host::machine(shell)?;
    for packages in [tools::GRAMMARS, tools::BROWSER_DRIVER] {
        tools::npm(shell, packages)?;
    }
    Ok(())
}

fn check_licences_and_workflows(shell: &Shell) -> Result<()> {
    let Some(checkers) = tools::conda(shell, tools::CHECKERS)? else {
        ensure!(
            env::var_os("CI").is_none(),
            "cargo-deny and actionlint cannot be had without micromamba"
        );
        println!("SKIPPED: the checks of licences and workflows need micromamba");
        return Ok(());
    };
    cmd!(shell, "{checkers}/bin/cargo-deny --locked check licenses").run()?;
    Ok(cmd!(
        shell,
        "{checkers}/bin/actionlint .github/workflows/ci.yml .github/workflows/action.yml"
    )
    .run()?)
}

/// Builds the binary and `tests/`, and returns the folder that holds `sandtrail` and `e2e`.
pub fn build_suite(shell: &Shell) -> Result<PathBuf> {
    workspace::build_for_tests(shell)?;
    cmd!(
        shell,
        "cargo build --profile testing --locked --package sandtrail-tests"
    )
    .run()?;
    Ok(workspace::target().join("testing"))
}

/// Runs `tests/` as root. A benchmark measures the release binary.
pub fn end_to_end(shell: &Shell, arguments: &[&str]) -> Result<()> {
    let programs = build_suite(shell)?;
    tools::require(&[
        ("busybox", "busybox-static"),
        ("cc", "gcc"),
        ("curl", "curl"),
        ("git", "git"),
        ("jq", "jq"),
        ("make", "make"),
        ("microsocks", "microsocks"),
        ("npm", "npm"),
        ("openssl", "openssl"),
        ("podman", "podman"),
        ("rsyslogd", "rsyslog-openssl"),
        ("runc", "runc"),
        ("script", "bsdutils"),
        ("setpriv", "util-linux"),
        ("socat", "socat"),
        ("squid", "squid"),
        ("strace", "strace"),
        ("sudo", "sudo"),
        ("systemd-analyze", "systemd"),
        ("time", "time"),
        ("tinyproxy", "tinyproxy-bin"),
        ("tmux", "tmux"),
        ("wget", "wget"),
    ])?;
    let variables = suite_variables(shell, &programs, arguments)?;
    let status = workspace::as_root(&programs.join("e2e"), &variables)
        .args(arguments)
        .status()?;
    ensure!(status.success(), "the end-to-end tests failed");
    Ok(())
}

/// Installs the tools that the selected tests need, and returns the variables that point to them.
fn suite_variables(
    shell: &Shell,
    programs: &Path,
    arguments: &[&str],
) -> Result<Vec<(&'static str, OsString)>> {
    let binary = if arguments.first() == Some(&"benchmark") {
        workspace::build(shell)?
    } else {
        programs.join("sandtrail")
    };
    let mut variables: Vec<(&str, OsString)> = vec![
        ("E2E_SANDTRAIL", binary.into()),
        (
            "E2E_TOOLCHAIN",
            (cmd!(shell, "rustc --print sysroot").read()? + "/bin").into(),
        ),
        ("E2E_MCP", tools::python(shell, tools::MCP)?.into()),
        (
            "E2E_EMBEDDED_PROXY",
            build_example(shell, WITH_HOOK)?.into(),
        ),
        (
            "E2E_MODEL_CLIENTS",
            tools::python(shell, tools::MODEL_CLIENTS)?.into(),
        ),
        ("E2E_SIEM", tools::python(shell, tools::SIEM)?.into()),
        ("E2E_ROTEL", tools::python(shell, tools::ROTEL)?.into()),
        (
            "E2E_JSON_SCHEMA",
            tools::python(shell, tools::JSON_SCHEMA)?.into(),
        ),
    ];
    let selects = |module: &str| {
        arguments
            .first()
            .is_some_and(|first| first.starts_with(module))
    };
    let needs_all_agents =
        selects(EXTENDED) || matches!(arguments, ["benchmark", "" | "attribution", ..]);
    if needs_all_agents
        || selects(AGENTS)
        || matches!(
            arguments,
            ["benchmark", "findings" | "recordings" | "session"]
        )
    {
        variables.extend(agents::install_common(shell)?);
    }
    if needs_all_agents {
        variables.extend(agents::install_rare(shell)?);
    }
    if selects(VIEWERS) || matches!(arguments, ["benchmark", "" | "report"]) {
        variables.push(("E2E_GRAMMARS", tools::npm(shell, tools::GRAMMARS)?.into()));
        variables.extend(workspace::find_program("node").map(|node| ("E2E_NODE", node.into())));
        tools::require(&[("chromium", "chromium")])?;
        variables.push((
            "E2E_BROWSER_DRIVER",
            tools::npm(shell, tools::BROWSER_DRIVER)?.into(),
        ));
        let victoria = vm::Archive::unpack_from_trixie(shell, "victoria-metrics")?;
        variables.push((
            "E2E_VICTORIA",
            victoria.join("usr/bin/victoria-metrics").into(),
        ));
    }
    if arguments.first() == Some(&"benchmark") {
        tools::require(&[("bpftrace", "bpftrace")])?;
        variables.push((
            "E2E_C_SOURCE",
            workspace::source_of(shell, "zstd-sys")?
                .join("zstd/lib")
                .into(),
        ));
    }
    if arguments == [INSTALL] {
        tools::require(&[("man", "man-db")])?;
        variables.push(("E2E_DIST", dist::folder().into()));
    }
    variables.extend(
        ["CI", "SANDTRAIL_SAMPLES"]
            .into_iter()
            .filter_map(|name| Some((name, env::var_os(name)?))),
    );
    Ok(variables)
}
