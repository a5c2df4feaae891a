//! Reading a guest's console. Only a whole, successful run of at least one test is a pass.

use anyhow::{Context, Result, ensure};

/// How many tests passed, if all did.
pub fn passed(console: &str) -> Result<u32> {
    let after = |start: &str| {
        console
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix(start))
    };
    let (summary, status) = after("test result: ")
        .zip(after("suite exited with "))
        .context("the guest gave no verdict")?;
    ensure!(status == "0", "the suite exited with {status}: {summary}");
    ensure!(!console.contains("Kernel panic"), "the kernel panicked");
    let count = summary
        .strip_prefix("ok. ")
        .and_then(|rest| rest.split_once(" passed; 0 failed; 0 ignored;"));
    let count = count
        .and_then(|(count, _)| count.parse().ok())
        .with_context(|| format!("not a pass: {summary}"))?;
    ensure!(count > 0, "the guest ran no tests");
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASS: &str =
        "test result: ok. 3 passed; 0 failed; 0 ignored; 0 measured\n\nsuite exited with 0\n";

    #[test]
    fn only_a_whole_run_passes() {
        assert_eq!(passed(PASS).unwrap(), 3);
        for console in [
            String::new(),
            PASS.replace("suite exited with 0", ""),
            PASS.replace("with 0", "with 101"),
            PASS.replace("3 passed", "0 passed"),
            PASS.replace("0 ignored", "1 ignored"),
            format!("{PASS}Kernel panic - not syncing\n"),
        ] {
            assert!(passed(&console).is_err(), "{console}");
        }
    }
}
