//! Fuzzing the parsers with cargo-fuzz, on the stable toolchain.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::workspace;

/// Each folder of `fuzz/inputs` is a parser. An input that finds a fault is left there, where the
/// unit tests read it.
pub fn run(shell: &Shell, wanted: Option<&str>, seconds: u32) -> Result<()> {
    if workspace::find_program("cargo-fuzz").is_none() {
        cmd!(shell, "cargo install --locked cargo-fuzz").run()?;
    }
    shell.copy_file("Cargo.lock", "fuzz/Cargo.lock")?;
    let target = workspace::target().join("fuzz");
    let seconds = seconds.to_string();
    let mut failed = Vec::new();
    for inputs in shell.read_dir("fuzz/inputs")? {
        let parser = inputs
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        if wanted.is_none_or(|wanted| wanted == parser) {
            let corpus = shell.create_dir(target.join("corpus").join(&parser))?;
            // The parsers have no unsafe code for a sanitizer to check.
            let fuzz = cmd!(
                shell,
                "cargo fuzz run --sanitizer none --codegen-units 16 --target-dir {target} parse {corpus} {inputs}"
            );
            let limits = [
                format!("-max_total_time={seconds}"),
                format!("-artifact_prefix={}/", inputs.display()),
            ];
            let outcome = fuzz
                .args([
                    "--",
                    "-timeout=10",
                    "-max_len=8192",
                    "-verbosity=0",
                    "-print_final_stats=1",
                ])
                .args(limits)
                .env("PARSER", &parser)
                .run();
            if outcome.is_err() {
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
