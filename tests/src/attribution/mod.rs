//! Runs agents on a seeded workload, and scores the attribution against the ground truth.

mod benchmark;
mod recording;
mod run;
mod score;
mod selection;
mod setup;
mod table;
mod tests;
mod truth;
mod workload;

pub use self::benchmark::benchmark;
use self::run::WorkloadRun;
use self::score::AttributionScore;
pub use self::setup::AgentSetup;
pub use self::tests::tests;
use self::workload::AgentWorkload;
use crate::harness::{Fixture, env_path};

const RECORDED: [&str; 6] = [
    "claude proxy",
    "codex proxy",
    "codex code-mode",
    "opencode proxy",
    "gemini proxy",
    "mini proxy",
];

/// Records an agent at ordinary work.
pub fn record_ordinary_work(fixture: &Fixture, setup: &'static str) {
    let workload = AgentWorkload {
        turns: 12,
        ..AgentWorkload::SHORT
    };
    WorkloadRun::new(fixture, AgentSetup(setup), workload, || {});
}

/// A short run must meet every target. For an agent that has a profile, little of its housekeeping
/// may be `unexplained`.
pub fn check(fixture: &Fixture, setup: &'static str) {
    let setup = AgentSetup(setup);
    let run = WorkloadRun::new(fixture, setup, AgentWorkload::SHORT, || {});
    assert_eq!(run.problems, [""; 0]);
    let score = AttributionScore::new(&run.ground_truth, &run.events);
    let is_mostly_explained = !setup.has_profile() || score.unexplained.is_below(0.02);
    let faults = score
        .wrong_claims
        .iter()
        .chain(&score.missed_effects)
        .chain(&score.unexplained_faults);
    assert!(
        score.meets_targets(setup) && is_mostly_explained,
        "{score}\n{}",
        Vec::from_iter(faults.take(20).cloned()).join("\n")
    );
    // Without its profile, an agent's use of its own login is rightly a finding.
    if !setup.has("no-profiles") {
        assert_eq!(crate::findings::alarms(fixture), [""; 0]);
    }
}

/// Writes the runs that the correlator's tests replay, beside the binary.
pub fn record(_: &Fixture) {
    for setup in RECORDED {
        let fixture = Fixture::new();
        let workload = AgentWorkload {
            turns: 4,
            at_once_max: 4,
            quick_edits: 0,
            has_job: false,
        };
        let run = WorkloadRun::new(&fixture, AgentSetup(setup), workload, || {});
        let root = fixture.work_dir.parent().unwrap().display().to_string();
        let installs = ["E2E_AGENTS", "E2E_MINI"]
            .map(|name| (env_path(name).display().to_string(), "/opt/agents"));
        let node = (
            env_path("E2E_NODE")
                .ancestors()
                .nth(2)
                .unwrap()
                .display()
                .to_string(),
            "/opt/node",
        );
        let replacements = [
            &[(root.replace('/', "-"), "-tmp"), (root, "/tmp"), node],
            &installs[..],
        ]
        .concat();
        let path =
            env_path("E2E_SANDTRAIL").with_file_name(format!("{}.jsonl", setup.replace(' ', "-")));
        std::fs::write(
            &path,
            recording::lines(&run.ground_truth, &run.events, &replacements),
        )
        .unwrap();
        println!("{}", path.display());
    }
}
