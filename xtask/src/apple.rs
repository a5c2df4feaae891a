//! Type-checking for macOS, from Linux. Nothing is linked or run.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{tools, workspace, zig};

const TARGET: &str = "aarch64-apple-darwin";
/// The release that conda-forge has a Darwin standard library for.
const CONDA_RUST: &str = "1.96.0";

pub fn check(shell: &Shell) -> Result<()> {
    let Some(cargo) = cargo(shell)? else {
        ensure!(
            std::env::var_os("CI").is_none(),
            "no toolchain for {TARGET} can be had"
        );
        println!("SKIPPED: the check for macOS needs `rustup target add {TARGET}`, or micromamba");
        return Ok(());
    };
    // SQLite, zstd and ring are built by their crates' scripts even for a check, and zig has
    // Apple's C headers.
    let folder = workspace::target().join("apple");
    let [compiler, archiver] = zig::toolchain(shell, &folder, "aarch64-macos")?;
    let path = std::env::join_paths(
        cargo
            .parent()
            .map(PathBuf::from)
            .into_iter()
            .chain(std::env::split_paths(&shell.var("PATH")?)),
    )?;
    cmd!(
        shell,
        "{cargo} check --locked --all-targets --target {TARGET} --target-dir {folder}"
    )
    .env("PATH", path)
    .env("RUSTFLAGS", "-D warnings")
    .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc")
    .env("CC_aarch64_apple_darwin", compiler)
    .env("AR_aarch64_apple_darwin", archiver)
    .env("SDKROOT", "/")
    .run()?;
    Ok(())
}

/// Finds a cargo whose compiler has the macOS target.
fn cargo(shell: &Shell) -> Result<Option<PathBuf>> {
    if PathBuf::from(
        cmd!(shell, "rustc --print target-libdir --target {TARGET}")
            .quiet()
            .read()?,
    )
    .exists()
    {
        return Ok(workspace::find_program("cargo"));
    }
    let packages = [
        format!("rust={CONDA_RUST}"),
        format!("rust-std-{TARGET}={CONDA_RUST}"),
    ];
    Ok(
        tools::conda(shell, &packages.each_ref().map(String::as_str))?
            .map(|root| root.join("bin/cargo")),
    )
}
