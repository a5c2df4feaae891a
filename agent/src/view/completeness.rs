//! The reasons why a trail may not hold everything that happened.

use std::collections::BTreeSet;

use super::text::{count, escape};
use crate::event::{Coverage, Entry, GapReason, Kind, Mode, Source, name_of};

/// The kinds of landmark that [`coverage_problems`] looks at.
pub const COVERAGE_KINDS: [Kind; 4] = [
    Kind::SandboxStart,
    Kind::SandboxStop,
    Kind::Gap,
    Kind::ProcessLeave,
];

/// What is true of the changes in a trail that has a snapshot but no events from the probes.
pub const ONLY_FOLDER_COMPARED: &str =
    "only the working folder was compared with its snapshot, so changes elsewhere are not known";

/// Returns one escaped phrase for each reason, or none if the trail is complete.
pub fn coverage_problems(landmarks: &[Entry], is_live: bool) -> Vec<String> {
    let events = || landmarks.iter().map(|entry| &entry.event);
    let mut problems = Vec::new();
    for coverage in events().filter_map(|event| event.detail().coverage.as_ref()) {
        let mut missing = not_recorded(coverage);
        missing.retain(|problem| !problems.contains(problem));
        problems.extend(missing);
    }

    let gaps: Vec<_> = events()
        .filter_map(|event| event.detail().gap.as_ref())
        .collect();
    if !gaps.is_empty() {
        let reasons: BTreeSet<_> = gaps.iter().map(|gap| name_of(&gap.reason)).collect();
        let reasons = Vec::from_iter(reasons).join(", ");
        let write_error = gaps
            .iter()
            .filter(|gap| gap.reason == GapReason::WriteFailed)
            .find_map(|gap| gap.problem.as_ref());
        let cause = write_error
            .map(|it| format!(": {}", escape(it)))
            .unwrap_or_default();
        problems.push(format!(
            "the trail has {} ({reasons}{cause})",
            count(gaps.len() as u64, "gap")
        ));
    }

    let survivors = events()
        .filter(|event| event.kind == Kind::ProcessLeave && event.source == Source::Sandtrail)
        .count();
    if survivors > 0 {
        let survivors = count(survivors as u64, "process");
        problems.push(format!(
            "{survivors} kept running after the recording ended (use \
                --wait to record to the end)"
        ));
    }

    let last_mark = events().rfind(|event| event.kind.family() == "sandbox");
    if last_mark.is_none_or(|event| event.kind != Kind::SandboxStop) {
        let problem = if is_live {
            "the sandbox is still running"
        } else {
            "the trail is cut short"
        };
        problems.push(problem.into());
    }
    problems
}

fn not_recorded(coverage: &Coverage) -> Vec<String> {
    if coverage.mode == Mode::Logs {
        return vec!["only logs and tool calls were recorded".into()];
    }
    coverage
        .missing
        .iter()
        .map(|missing| escape(&format!("not recorded: {}", missing.what)))
        .collect()
}
