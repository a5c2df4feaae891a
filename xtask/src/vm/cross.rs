//! The binary and the suite, built for arm64.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{toolchain, tools, workspace};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const COMPILER: &str = "aarch64-linux-gnu-gcc";
/// The large crates that the kernel tests hardly run. They are not optimised at all, which saves
/// minutes.
const UNOPTIMISED_CRATES: &str = "brotli-decompressor clap_complete encoding_rs h2 hyper indicatif jiff nix opentelemetry-otlp \
    opentelemetry-proto opentelemetry_sdk procfs procfs-core ratatui-core ratatui-widgets reqwest ring rustls schemars \
    simple-dns tokio toml zstd-sys";

/// Returns the folder that holds `sandtrail` and `e2e`.
pub fn build_for_arm64(shell: &Shell) -> Result<PathBuf> {
    tools::require(&[
        (COMPILER, "gcc-aarch64-linux-gnu"),
        (
            "/usr/aarch64-linux-gnu/lib/libc.so",
            "libc6-dev-arm64-cross",
        ),
    ])?;
    let folder = workspace::target().join("cross");
    // The standard library is built from the source that the probes need anyway, so no other
    // download must be had.
    cmd!(
        shell,
        "cargo build --profile testing --locked -Zbuild-std --target {TARGET} --target-dir {folder}"
    )
    .args(["--package", "sandtrail", "--package", "sandtrail-tests"])
    .args(
        UNOPTIMISED_CRATES
            .split_whitespace()
            .map(|name| format!("--config=profile.testing.package.{name}.opt-level=0")),
    )
    .env("RUSTC_BOOTSTRAP", "1")
    .env(
        "__CARGO_TESTS_ONLY_SRC_ROOT",
        toolchain::library_source(shell)?,
    )
    .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER)
    // More would cost more time to build than it saves under emulation.
    .env("CARGO_PROFILE_TESTING_OPT_LEVEL", "1")
    .run()?;
    Ok(folder.join(TARGET).join("testing"))
}
