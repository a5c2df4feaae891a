//! Fuzzing the parsers with cargo-fuzz and AddressSanitizer.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::workspace;

/// Each folder of `fuzz/inputs` is a parser. An input that finds a fault is left there, where the
/// unit tests read it. `jobs` parsers are fuzzed at once.
pub fn run(shell: &Shell, wanted: Option<&str>, seconds: u32, jobs: usize) -> Result<()> {
    if workspace::find_program("cargo-fuzz").is_none() {
        cmd!(shell, "cargo install --locked cargo-fuzz").run()?;
    }
    shell.copy_file("Cargo.lock", "fuzz/Cargo.lock")?;
    let target = workspace::target().join("fuzz");
    // The sanitizer is an unstable feature, which this variable allows on a stable compiler.
    cmd!(
        shell,
        "cargo fuzz build --codegen-units 16 --target-dir {target} parse"
    )
    .env("RUSTC_BOOTSTRAP", "1")
    .run()?;
    let host = cmd!(shell, "rustc --print host-tuple").read()?;
    let fuzzer = target.join(host).join("release/parse");
    let mut folders = shell.read_dir("fuzz/inputs")?;
    folders.retain(|inputs| wanted.is_none_or(|wanted| inputs.ends_with(wanted)));
    ensure!(
        !folders.is_empty(),
        "the parsers are the folders of fuzz/inputs"
    );
    let mut failed = Vec::new();
    for batch in folders.chunks(jobs.max(1)) {
        let mut running = Vec::new();
        for inputs in batch {
            let parser = inputs.file_name().unwrap_or_default().to_string_lossy();
            let corpus = shell.create_dir(target.join("corpus").join(&*parser))?;
            let mut command = fuzz_command(&fuzzer, &corpus, inputs, seconds);
            running.push((command.env("PARSER", &*parser).spawn()?, parser));
        }
        for (mut child, parser) in running {
            if !child.wait()?.success() {
                failed.push(parser);
            }
        }
    }
    ensure!(
        failed.is_empty(),
        "faults were found in {}",
        failed.join(", ")
    );
    Ok(())
}

fn fuzz_command(fuzzer: &Path, corpus: &Path, inputs: &Path, seconds: u32) -> Command {
    let mut command = Command::new(fuzzer);
    command
        .args([corpus, inputs])
        .args([
            "-timeout=10",
            "-max_len=8192",
            "-verbosity=0",
            "-print_final_stats=1",
        ])
        .arg(format!("-max_total_time={seconds}"))
        .arg(format!("-artifact_prefix={}/", inputs.display()))
        .env(
            "ASAN_OPTIONS",
            "detect_odr_violation=0:quarantine_size_mb=32",
        );
    command
}
