//! Tests of the scoring itself.

use serde_json::{Value, json};

use super::score::{AttributionScore, Ratio};
use super::selection::SetupSelection;
use super::setup::AgentSetup;
use super::table::{self, ScoreRow};
use super::truth::{GroundTruth, TrueCause};
use crate::harness::Fixture;

tests! {
    a_measure_without_samples_fails_unless_it_is_optional,
    the_truth_gives_a_kept_shell_to_no_one_call,
    identical_commands_count_towards_the_target,
    words_choose_the_set_ups,
}

const EMPTY: Ratio = Ratio {
    hits: 0,
    samples: 0,
};
const ALL: Ratio = Ratio {
    hits: 9,
    samples: 9,
};
const NONE: Ratio = Ratio {
    hits: 0,
    samples: 9,
};

/// Whether a perfect score still meets the targets of a set-up after a change.
fn passes(setup: &'static str, change: fn(&mut AttributionScore)) -> bool {
    let mut score = AttributionScore {
        exact: ALL,
        inferred: ALL,
        ambiguous: ALL,
        effects: ALL,
        credited: NONE,
        ..AttributionScore::default()
    };
    change(&mut score);
    score.meets_targets(AgentSetup(setup))
}

fn a_measure_without_samples_fails_unless_it_is_optional(_: &Fixture) {
    assert!(passes("claude", |_| {}));
    assert!(!passes("claude", |score| score.exact = EMPTY));
    assert!(!passes("claude", |score| score.inferred = EMPTY));
    assert!(!passes("claude", |score| score.ambiguous = EMPTY));
    assert!(!passes("claude", |score| score.effects = EMPTY));
    assert!(!passes("claude", |score| score.credited = EMPTY));

    assert!(passes("codex", |score| score.ambiguous = EMPTY));
    assert!(!passes("codex", |score| score.ambiguous = NONE));
    assert!(!passes("codex", |score| score.inferred = EMPTY));

    assert!(passes("mini proxy", |score| score.inferred = EMPTY));
    assert!(!passes("mini proxy", |score| score.inferred = NONE));
    assert!(!passes("mini proxy", |score| score.ambiguous = EMPTY));
}

fn event(second: u32, kind: &str, process: Value, path: &str) -> Value {
    let time = format!("1970-01-01T00:00:{second:02}Z");
    json!({"time": time, "type": kind, "process": process, "file": {"path": path}})
}

fn the_truth_gives_a_kept_shell_to_no_one_call(_: &Fixture) {
    let log = [
        json!({"event": "call", "t": 10, "id": "a", "tag": "t0x0", "command": "echo > t0x0.txt"}),
        json!({"event": "result", "t": 20, "id": "a"}),
        json!({"event": "call", "t": 30, "id": "b", "tag": "t1x0", "command": "ls | tee t1x0.txt"}),
        json!({"event": "call", "t": 30, "id": "c", "command": "true"}),
        json!({"event": "result", "t": 40, "id": "b"}),
        json!({"event": "result", "t": 40, "id": "c"}),
    ];
    let fork = |at, id: &str, parent: &str| {
        event(at, "process.fork", json!({"id": id, "parent": parent}), "")
    };
    let exec = |at, id: &str, argv: &[&str]| {
        let process = json!({"id": id, "exe": format!("/bin/{}", argv[0]), "argv": argv});
        event(at, "process.exec", process, "")
    };
    let open = |at, id: &str, path: &str| event(at, "file.open", json!({"id": id}), path);
    let effect = |call: &str| TrueCause::Effect {
        call: call.into(),
        is_duplicate: false,
    };
    let shell =
        |open: &[&str]| TrueCause::KeptShell(open.iter().map(|call| call.to_string()).collect());
    let only_b = TrueCause::OneOf(vec!["b".into()]);
    let (events, expected): (Vec<_>, Vec<_>) = [
        (fork(1, "agent", "outside"), TrueCause::Housekeeping),
        (fork(11, "tmux", "agent"), TrueCause::Housekeeping),
        (fork(12, "shell", "tmux"), shell(&["a"])),
        (exec(12, "shell", &["bash"]), shell(&["a"])),
        (open(13, "shell", "/work/t0x0.txt"), effect("a")),
        (open(25, "shell", "/home/.history"), shell(&[])),
        (fork(31, "keys", "agent"), only_b.clone()),
        (
            exec(31, "keys", &["tmux", "send-keys", "ls | tee t1x0.txt"]),
            only_b.clone(),
        ),
        (fork(32, "ls", "shell"), only_b.clone()),
        (exec(32, "ls", &["ls"]), only_b),
        (fork(32, "tee", "shell"), TrueCause::InCallTree("b".into())),
        (fork(33, "prompt", "shell"), shell(&["b", "c"])),
        (open(45, "tee", "/work/t1x0.txt"), effect("b")),
    ]
    .into_iter()
    .unzip();
    assert_eq!(GroundTruth::new(&log, &events, "/work/").causes, expected);
    assert!(shell(&["b", "c"]).allows(&["c"]));
    assert!(!shell(&["b", "c"]).allows(&["a", "b"]));
}

fn identical_commands_count_towards_the_target(_: &Fixture) {
    let is_met = |duplicates: Ratio| {
        let row = ScoreRow {
            setup: AgentSetup("claude"),
            score: AttributionScore {
                effects: ALL,
                duplicates,
                ..AttributionScore::default()
            },
            alarms: 0,
            is_complete: true,
        };
        table::line("claude", &[row]).ends_with("| met |")
    };
    assert!(is_met(ALL));
    assert!(!is_met(NONE));
}

fn words_choose_the_set_ups(_: &Fixture) {
    let words = ["keep", "codex", "-proxy,", "pi"].map(String::from);
    let selection = SetupSelection::new(words.into_iter());
    let setups = ["codex code-mode", "codex proxy", "pi proxy", "copilot"];
    assert_eq!(
        setups.map(|name| selection.includes(AgentSetup(name))),
        [true, false, true, false]
    );
    assert!(selection.keeps_files && selection.has_job && !selection.is_short);
}
