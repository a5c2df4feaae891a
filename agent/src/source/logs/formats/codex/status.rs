//! Whether one of Codex's calls failed, judged from the text of its output.

use crate::event::Status;
use crate::event::text::head;
use crate::source::json::LazyObject;

/// The command's own output follows this in a result.
const OUTPUT_LABEL: &str = "Output:";

const EXIT_LINES: [&str; 2] = ["Exit code: ", "Process exited with code "];
const FAILURES: [&str; 4] = [
    "Script failed",
    "apply_patch verification failed",
    "execution error",
    "unsupported call",
];
const REFUSALS: [&str; 2] = ["rejected by user", "rejected by configuration"];
/// How much of an output is looked at for its status.
const HEADER_MAX: usize = 512;

/// An output has no failure flag. Each tool reports failure in its own words, before the command's
/// output.
pub fn output_status(item: &LazyObject) -> Status {
    let output = item
        .text("output")
        .or_else(|| item.objects("output").first()?.text("text"))
        .unwrap_or_default();
    let header = head(&output, HEADER_MAX)
        .split(OUTPUT_LABEL)
        .next()
        .unwrap_or_default();
    let exit_code_in = |line: &str| {
        EXIT_LINES
            .iter()
            .find_map(|lead| line.strip_prefix(lead)?.trim().parse::<i64>().ok())
    };
    let code = header.lines().find_map(exit_code_in).or_else(|| {
        LazyObject::parse(&output)?
            .object("metadata")
            .get("exit_code")
    });
    match code {
        Some(0) => Status::Ok,
        Some(_) => Status::Error,
        None if REFUSALS.iter().any(|sign| header.contains(sign)) => Status::Denied,
        None if header.starts_with("aborted") || header.contains("aborted by user") => {
            Status::Cancelled
        }
        None if FAILURES.iter().any(|sign| header.starts_with(sign)) => Status::Error,
        None => Status::Ok,
    }
}
