//! Agents at work on a seeded workload, scored against what the workload knows.

mod recording;
mod score;
mod truth;
mod workload;

use serde_json::Value;

use self::score::Score;
use self::truth::Record;
use self::workload::Workload;
use crate::harness::{Scene, SpawnExt, given, stdout};

/// The agent, then words for how it is run and who sees its calls. Claude Code and Codex always have a transcript.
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
    scene: &Scene,
    setup: &'static str,
    turns: usize,
    at_once_max: usize,
) -> (Record, Vec<Value>) {
    let agent = setup.split(' ').next().unwrap();
    let has = |word: &str| setup.split(' ').any(|it| it == word);
    let mut model = scene.model(
        &Workload {
            agent,
            is_code_mode: has("code-mode"),
            turns,
            at_once_max,
        }
        .script(scene),
    );
    if agent != "plain" {
        scene.command(["git", "init", "--quiet"]).succeed();
    }
    if has("hook") {
        scene.write_settings(
            agent,
            "settings.json",
            &stdout(&scene.sandtrail(&["hook", "--print-settings"]).succeed()),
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
    let mut run = scene.run_agent(&options, agent, &model);
    if has("ids") {
        run.arg("ids");
    }
    if has("unsandboxed") {
        run.args(["-s", "danger-full-access"]);
    }
    if has("code-mode") {
        run.args(["-m", "gpt-6.2-sol"]);
    }
    run.succeed();
    let events = scene.json(&["events", "--all"]);
    (
        Record::new(&model.into_log(), &events, &scene.path("")),
        events,
    )
}

/// A short run must reach every figure, and of a known agent, leave little unexplained.
pub fn check(scene: &Scene, setup: &'static str) {
    let (record, events) = run(scene, setup, 6, 5);
    let score = Score::new(&record, &events);
    let is_tidy = setup.starts_with("plain") || !score.unexplained.is_at_least(0.02);
    assert!(
        score.is_good() && is_tidy,
        "{score}\n{}",
        score.faults[..score.faults.len().min(20)].join("\n")
    );
    assert_eq!(crate::findings::alarms(scene), [""; 0]);
}

pub fn benchmark(_: &Scene) {
    for setup in SETUPS {
        let (turns, at_once_max) = if setup.starts_with("plain") {
            (240, 16)
        } else {
            (16, 8)
        };
        let (record, events) = run(&Scene::new(), setup, turns, at_once_max);
        let score = Score::new(&record, &events);
        println!(
            "\n{setup}: {score}{}",
            if score.is_good() { "" } else { "\n  MISSED" }
        );
        let is_worth_showing = |fault: &&String| {
            !setup.starts_with("plain")
                || !fault.contains("Housekeeping, not {\"certainty\":\"none\"")
        };
        for fault in score.faults.iter().filter(is_worth_showing).take(8) {
            println!("    {fault}");
        }
    }
}

/// Writes the runs that the correlator's tests replay, beside the binary.
pub fn record(_: &Scene) {
    for setup in RECORDED {
        let scene = Scene::new();
        let (record, events) = run(&scene, setup, 4, 4);
        let root = scene.work.parent().unwrap().display().to_string();
        let installs = ["E2E_AGENTS", "E2E_MINI"]
            .map(|name| (given(name).display().to_string(), "/opt/agents"));
        let node = (
            given("E2E_NODE")
                .ancestors()
                .nth(2)
                .unwrap()
                .display()
                .to_string(),
            "/opt/node",
        );
        let places = [
            &[(root.replace('/', "-"), "-tmp"), (root, "/tmp"), node],
            &installs[..],
        ]
        .concat();
        let path =
            given("E2E_SANDTRAIL").with_file_name(format!("{}.jsonl", setup.replace(' ', "-")));
        std::fs::write(&path, recording::lines(&record, &events, &places)).unwrap();
        println!("{}", path.display());
    }
}
