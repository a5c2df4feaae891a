//! What it takes to compile Rust to BPF on the stable compiler: a linker, and the source of `core`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::workspace;

/// The last version that uses rustc's own LLVM. Later ones want a system LLVM.
const LINKER_VERSION: &str = "0.10.3";

pub fn rust_version(shell: &Shell) -> Result<String> {
    let version = cmd!(shell, "rustc --version").quiet().read()?;
    Ok(version
        .split_whitespace()
        .nth(1)
        .context("rustc did not print its version")?
        .to_owned())
}

pub fn linker(shell: &Shell) -> Result<PathBuf> {
    let prefix = workspace::cache()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    let linker = prefix.join("bin/bpf-linker");
    if !linker.exists() {
        // LLVM does its work, so optimising it would only make this wait longer.
        cmd!(
            shell,
            "cargo install bpf-linker --version {LINKER_VERSION} --locked --root {prefix}"
        )
        .envs([
            ("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"),
            ("CARGO_PROFILE_RELEASE_DEBUG", "false"),
        ])
        .run()?;
    }
    Ok(linker)
}

/// The standard library's source: the toolchain's own, or else conda-forge's copy of the same
/// version.
pub fn library_source(shell: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let version = rust_version(shell)?;
    let in_sysroot =
        PathBuf::from(cmd!(shell, "rustc --print sysroot").quiet().read()?).join(LIBRARY);
    let prefix = workspace::cache()?.join(format!("rust-src-{version}"));
    if prefix.join(LIBRARY).exists() {
        return Ok(prefix.join(LIBRARY));
    }
    if in_sysroot.exists()
        || cmd!(shell, "rustup component add rust-src")
            .ignore_stderr()
            .run()
            .is_ok()
    {
        return Ok(in_sysroot);
    }
    if workspace::find_program("micromamba").is_none() {
        bail!(
            "the probes need Rust's source: run `rustup component add rust-src`, or install micromamba"
        );
    }
    cmd!(
        shell,
        "micromamba create -y -q -p {prefix} --no-deps -c conda-forge rust-src={version}"
    )
    .run()?;
    Ok(prefix.join(LIBRARY))
}
