//! The outside programs that the demo, the tests and the benchmarks use.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::workspace;

/// The official MCP library, and a real server built on it.
pub const MCP: &[&str] = &["mcp==2.4.1", "mcp-server-git==2026.10.19"];
/// An OpenTelemetry collector.
pub const ROTEL: &[&str] = &["rotel==0.0.1a15"];
pub const ZIG: &[&str] = &["ziglang==0.17.1"];
/// The real grammars of the dashboards' queries.
pub const GRAMMARS: &[&str] = &[
    "@grafana/lezer-logql@0.4.2",
    "@grafana/lezer-traceql@1.0.0",
    "@lezer/lr@1.4.10",
    "@prometheus-io/lezer-promql@0.315.0",
    "yaml@2.9.1",
];
pub const BROWSER_DRIVER: &[&str] = &["playwright-core@1.64.1"];
pub const CHECKERS: &[&str] = &["actionlint=1.7.12", "cargo-deny=0.19.0"];
pub const MODEL_CLIENTS: &[&str] = &["anthropic==2.25.0", "openai==3.76.1"];
pub const SIEM: &[&str] = &[
    "grpcio==1.86.1",
    "jsonschema==4.25.1",
    "ocsf-json-schema==1.2.0",
    "standardwebhooks==1.4.2",
];
const UV: &[&str] = &["uv==0.13.15"];
pub const JSON_SCHEMA: &[&str] = &["jsonschema==4.25.1"];

/// A Python environment that holds these packages. Returns its root.
pub fn python(shell: &Shell, packages: &[&str]) -> Result<PathBuf> {
    let environment = workspace::cache()?.join(packages.join("+").replace("==", "-"));
    let finished = environment.join("installed");
    if !finished.exists() {
        if cmd!(shell, "python3 -c 'import ensurepip'")
            .quiet()
            .ignore_stderr()
            .run()
            .is_err()
        {
            install(&["python3", "python3-venv"])?;
        }
        cmd!(shell, "python3 -m venv --clear {environment}").run()?;
        cmd!(
            shell,
            "{environment}/bin/pip install --quiet --disable-pip-version-check {packages...}"
        )
        .run()?;
        shell.write_file(finished, "")?;
    }
    Ok(environment)
}

/// The same with Python 3.12, for large packages: uv installs in seconds what takes pip minutes.
pub fn python_3_12(shell: &Shell, packages: &[&str]) -> Result<PathBuf> {
    let name = packages
        .join("+")
        .replace("==", "-")
        .replace(['[', ']'], "_");
    let environment = workspace::cache()?.join(name);
    let finished = environment.join("installed");
    if finished.exists() {
        return Ok(environment);
    }
    let interpreter = match conda(shell, &["python=3.12"])? {
        Some(root) => root.join("bin/python3"),
        None => workspace::find_program("python3.12")
            .context("install micromamba or Python 3.12, then try again")?,
    };
    let uv = python(shell, UV)?.join("bin/uv");
    cmd!(
        shell,
        "{interpreter} -m venv --clear --without-pip {environment}"
    )
    .run()?;
    // Like pip, it must trust the system's certificates. Without bytecode, each agent's first run
    // would write to this folder.
    cmd!(shell, "{uv} pip install --quiet --system-certs --compile-bytecode --python {environment}/bin/python {packages...}").run()?;
    shell.write_file(finished, "")?;
    Ok(environment)
}

/// The same for npm's packages.
pub fn npm(shell: &Shell, packages: &[&str]) -> Result<PathBuf> {
    let folder = workspace::cache()?.join(
        packages
            .join("+")
            .replace(['/', '@'], "-")
            .trim_start_matches('-'),
    );
    let finished = folder.join("installed");
    require(&[("npm", "npm")])?;
    if !finished.exists() {
        // An install script may start its program, which must not touch the user's own settings.
        let scratch = shell.create_dir(folder.join("scratch"))?;
        let places = [
            "TMPDIR",
            "XDG_CONFIG_HOME",
            "XDG_DATA_HOME",
            "XDG_CACHE_HOME",
            "XDG_STATE_HOME",
        ];
        cmd!(shell, "npm install --prefix {folder} --save-exact --no-audit --no-fund --loglevel=error {packages...}")
            .envs(places.map(|name| (name, &scratch)))
            .run()?;
        shell.write_file(finished, "")?;
    }
    Ok(folder)
}

/// The same for packages of conda-forge; `None` if there is no micromamba.
pub fn conda(shell: &Shell, packages: &[&str]) -> Result<Option<PathBuf>> {
    let environment = workspace::cache()?.join(packages.join("+").replace('=', "-"));
    let finished = environment.join("installed");
    if !finished.exists() {
        let Some(micromamba) = workspace::find_program("micromamba") else {
            return Ok(None);
        };
        cmd!(shell, "{micromamba} create --yes --quiet --prefix {environment} --channel conda-forge {packages...}")
            .run()?;
        shell.write_file(finished, "")?;
    }
    Ok(Some(environment))
}

/// Installs the Debian package of each program that is missing. A file that is no program is named
/// by its path.
pub fn require(programs_and_packages: &[(&str, &str)]) -> Result<()> {
    let is_present = |program: &str| {
        workspace::find_program(program).is_some() || Path::new("/usr/sbin").join(program).exists()
    };
    let missing = programs_and_packages
        .iter()
        .filter(|(program, _)| !is_present(program));
    install(&missing.map(|(_, package)| *package).collect::<Vec<_>>())
}

fn install(packages: &[&str]) -> Result<()> {
    /// A second apt would fail, not wait.
    static APT: Mutex<()> = Mutex::new(());
    if packages.is_empty() {
        return Ok(());
    }
    let _lock = APT.lock();
    let names = packages.join(" ");
    ensure!(
        workspace::find_program("apt-get").is_some(),
        "install what Debian calls {names}, then try again"
    );
    eprintln!("installing {names}");
    let apt = || {
        workspace::as_root(
            Path::new("apt-get"),
            &[("DEBIAN_FRONTEND", "noninteractive".into())],
        )
    };
    apt().args(["update", "-qq"]).status()?;
    let installed = apt()
        .args(["install", "-qq", "-y", "--no-install-recommends"])
        .args(packages)
        .status()?;
    ensure!(installed.success(), "apt-get could not install {names}");
    Ok(())
}
