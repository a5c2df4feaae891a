//! Where things are, and how to build and run them.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::probes;

pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Where downloaded tools are kept, for all checkouts.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = base
        .context("there is no home folder to keep tools in; set XDG_CACHE_HOME")?
        .join("sandtrail-dev");
    std::fs::create_dir_all(&cache)
        .with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(cache)
}

/// Builds the release binary and returns its path.
pub fn build(shell: &Shell) -> Result<PathBuf> {
    build_with_profile(shell, "release")
}

/// The same code, which is quicker to build.
pub fn build_for_tests(shell: &Shell) -> Result<PathBuf> {
    build_with_profile(shell, "testing")
}

fn build_with_profile(shell: &Shell, profile: &str) -> Result<PathBuf> {
    if probes::check_stamp().is_err() {
        probes::rebuild(shell)?;
    }
    cmd!(shell, "cargo build --profile {profile} --locked").run()?;
    Ok(target().join(profile).join("sandtrail"))
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

pub fn is_root() -> bool {
    Command::new("id")
        .arg("-u")
        .output()
        .is_ok_and(|id| id.stdout == b"0\n")
}

/// A command that runs as root, through sudo if need be, with these variables set.
pub fn as_root(program: &Path, variables: &[(&str, OsString)]) -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    if !is_root() {
        command.arg("env");
    }
    for (name, value) in variables {
        command.arg(
            [OsString::from(name), "=".into(), value.clone()]
                .into_iter()
                .collect::<OsString>(),
        );
    }
    command.arg(program);
    command
}

/// The folder in which cargo has unpacked a dependency.
pub fn source_of(shell: &Shell, name: &str) -> Result<PathBuf> {
    let metadata = cmd!(shell, "cargo metadata --locked --format-version 1")
        .quiet()
        .read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"]
        .as_array()
        .context("cargo metadata lists no packages")?;
    let package = packages
        .iter()
        .find(|package| package["name"] == name)
        .with_context(|| format!("{name} is not a dependency"))?;
    let folder = package["manifest_path"]
        .as_str()
        .and_then(|manifest| Path::new(manifest).parent())
        .with_context(|| format!("cargo metadata gives no manifest path for {name}"))?;
    Ok(folder.to_owned())
}
