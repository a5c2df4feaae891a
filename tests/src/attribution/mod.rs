//! Runs agents on a seeded workload, and scores the attribution against the ground truth.

mod recording;
mod score;
mod tests;
mod truth;
mod workload;

use serde_json::Value;

use self::score::{AttributionScore, OptionalClaims};
pub use self::tests::tests;
use self::truth::GroundTruth;
use self::workload::AgentWorkload;
use crate::harness::{Fixture, RunExt, env_path, stdout};

/// The agent, then words for how it is run and who sees its calls. Claude Code and Codex always
/// have a transcript.
const SETUPS: [&str; 13] = [
    "plain proxy",
    "plain proxy ids",
    "claude",
    "claude hook",
    "claude proxy",
    "codex",
    "codex proxy",
    "codex unsandboxed",
    "codex code-mode",
    "codex code-mode proxy",
    "opencode proxy",
    "gemini proxy",
    "mini proxy",
];
const RECORDED: [&str; 6] = [
    "claude proxy",
    "codex proxy",
    "codex code-mode",
    "opencode proxy",
    "gemini proxy",
    "mini proxy",
];

pub fn run(
    fixture: &Fixture,
    setup: &'static str,
    turns: usize,
    at_once_max: usize,
) -> (GroundTruth, Vec<Value>) {
    let agent = setup.split(' ').next().unwrap();
    let has = |word: &str| setup.split(' ').any(|it| it == word);
    let mut model = fixture.start_model(
        &AgentWorkload {
            agent,
            is_code_mode: has("code-mode"),
            turns,
            at_once_max,
        }
        .script(fixture),
    );
    if agent != "plain" {
        fixture.command(["git", "init", "--quiet"]).assert_success();
    }
    if has("hook") {
        fixture.write_settings(
            agent,
            "settings.json",
            &stdout(
                &fixture
                    .sandtrail(&["hook", "--print-settings"])
                    .assert_success(),
            ),
        );
    }
    // Tests share a network namespace.
    let port = (9300 + SETUPS.iter().position(|it| *it == setup).unwrap()).to_string();
    let upstream = model.url.clone();
    let mut options = Vec::new();
    if has("proxy") {
        model.url = format!("http://127.0.0.1:{port}");
        options = vec!["--listen", &port, "--upstream", &upstream];
    }
    let mut run = fixture.run_agent(&options, agent, &model);
    if has("ids") {
        run.arg("ids");
    }
    if has("unsandboxed") {
        run.args(["-s", "danger-full-access"]);
    }
    if has("code-mode") {
        run.args(["-m", "gpt-6.2-sol"]);
    }
    run.assert_success();
    let events = fixture.query(&["events", "--all"]);
    (
        GroundTruth::new(&model.into_log(), &events, &fixture.path("")),
        events,
    )
}

/// The claims that are zero for a set-up in the table of `docs/attribution.md`.
fn optional_claims(setup: &str) -> OptionalClaims {
    let has = |word: &str| setup.split(' ').any(|it| it == word);
    OptionalClaims {
        // mini-swe-agent has no file tools, so each of its calls is a command that matches exactly.
        inferred: has("mini"),
        // These set-ups can distinguish identical commands, by an id or a pid.
        ambiguous: has("ids") || has("codex") || has("gemini"),
    }
}

/// A short run must meet every target. For an agent that has a profile, little of its housekeeping
/// may be `unexplained`.
pub fn check(fixture: &Fixture, setup: &'static str) {
    let (ground_truth, events) = run(fixture, setup, 6, 5);
    let score = AttributionScore::new(&ground_truth, &events);
    let is_mostly_explained = setup.starts_with("plain") || score.unexplained.is_below(0.02);
    assert!(
        score.meets_targets(optional_claims(setup)) && is_mostly_explained,
        "{score}\n{}",
        score.faults[..score.faults.len().min(20)].join("\n")
    );
    assert_eq!(crate::findings::alarms(fixture), [""; 0]);
}

pub fn benchmark(_: &Fixture) {
    for setup in SETUPS {
        let (turns, at_once_max) = if setup.starts_with("plain") {
            (240, 16)
        } else {
            (16, 8)
        };
        let (ground_truth, events) = run(&Fixture::new(), setup, turns, at_once_max);
        let score = AttributionScore::new(&ground_truth, &events);
        println!(
            "\n{setup}: {score}{}",
            if score.meets_targets(optional_claims(setup)) {
                ""
            } else {
                "\n  MISSED"
            }
        );
        let should_print = |fault: &&String| {
            !setup.starts_with("plain")
                || !fault.contains("Housekeeping, not {\"certainty\":\"none\"")
        };
        for fault in score.faults.iter().filter(should_print).take(8) {
            println!("    {fault}");
        }
    }
}

/// Writes the runs that the correlator's tests replay, beside the binary.
pub fn record(_: &Fixture) {
    for setup in RECORDED {
        let fixture = Fixture::new();
        let (ground_truth, events) = run(&fixture, setup, 4, 4);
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
            recording::lines(&ground_truth, &events, &replacements),
        )
        .unwrap();
        println!("{}", path.display());
    }
}
