//! Logs under the daemon.

use std::fs;
use std::time::Duration;

use serde_json::json;

use super::{SESSION, bridge_record, now, transcript};
use crate::harness::daemon::Daemon;
use crate::harness::{Fixture, RunExt, field_text, stderr, stdout, wait_until};
use crate::privilege::AS_NOBODY;

tests! {
    a_record_goes_to_the_sandbox_that_it_names,
    kills_during_log_rotation_neither_repeat_nor_skip_lines,
    a_discovered_transcript_is_resumed_after_a_restart,
    an_unprivileged_daemon_records_logs ["setpriv"],
}

fn record(id: &str, sandbox: &str) -> String {
    bridge_record(id, sandbox, json!({"q": id}), Duration::from_millis(1))
}

fn calls(fixture: &Fixture, sandbox: &str) -> Vec<String> {
    if !fixture.sandbox_names().contains(&sandbox.to_owned()) {
        return Vec::new();
    }
    fixture
        .query(&["events", sandbox, "--type", "tool.start"])
        .iter()
        .map(|start| field_text(start, "tool.call"))
        .collect()
}

fn a_record_goes_to_the_sandbox_that_it_names(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&["--cgroup", "boxes/*", "--log", "darkshell:*.log"]);
    fixture.sandbox_shell("dune", "true").assert_success();
    fixture.wait_for_state("dune", "running");
    fixture.write(
        "bridge.log",
        &(record("1", "dune") + &record("2", "reef") + &record("3", "dune")),
    );
    fixture.remove_sandbox("dune");
    assert_eq!(
        fixture
            .stopped_trail("dune")
            .summaries("tool.start", &["tool.call"]),
        ["1", "3"]
    );

    let deletion = json!({
        "event_type": "lifecycle",
        "kind": "sandbox_state_change",
        "sandbox": "reef",
        "phase": "deleted",
    });
    fixture.append(
        "bridge.log",
        &format!("{}{deletion}\n", record("4", "dune")),
    );
    let expected = [
        "sandbox.start logs",
        "tool.start 2",
        "tool.end 2",
        "log.entry",
        "sandbox.stop logs",
    ];
    assert_eq!(
        fixture
            .stopped_trail("reef")
            .summaries("", &["type", "coverage.mode", "tool.call"]),
        expected
    );
    assert_eq!(
        [
            calls(fixture, "dune").len(),
            calls(fixture, "dune.late").len()
        ],
        [2, 1]
    );
}

fn kills_during_log_rotation_neither_repeat_nor_skip_lines(fixture: &Fixture) {
    // No two lines are alike, and ids are not what keeps them from being repeated: a trail recalls
    // too few of those.
    const ROUNDS: usize = 6;
    const LINES: usize = 6000;
    let line = |n: usize| {
        let sandbox = ["dune", "reef"][n / 50 % 2];
        json!({
            "event_type": "watch",
            "kind": "watch_meta",
            "sandbox": sandbox,
            "message": n.to_string(),
        })
        .to_string()
            + "\n"
    };
    let start = || fixture.start_daemon(&["--probes", "off", "--log", "darkshell:bridge.log*"]);
    for round in 0..ROUNDS {
        let daemon = start();
        fixture.append(
            "bridge.log",
            &(round * LINES..(round + 1) * LINES)
                .map(line)
                .collect::<String>(),
        );
        wait_until("some lines", || {
            daemon.status()["events"].as_u64() > Some(10)
        });
        fs::rename(
            fixture.work_dir.join("bridge.log"),
            fixture.work_dir.join(format!("bridge.log.{round}")),
        )
        .unwrap();
        if round % 3 == 2 {
            daemon.stop()
        } else {
            drop(daemon)
        }
    }
    let _daemon = start();
    let numbers = || {
        let entries = ["dune", "reef"]
            .into_iter()
            .flat_map(|name| fixture.query(&["events", name, "--type", "log,gap"]));
        entries
            .map(|entry| field_text(&entry, "log.message").parse().unwrap())
            .collect::<Vec<usize>>()
    };
    wait_until("every line", || numbers().len() >= ROUNDS * LINES);
    let mut numbers = numbers();
    numbers.sort_unstable();
    assert!(
        numbers.into_iter().eq(0..ROUNDS * LINES) && fixture.sandbox_names() == ["dune", "reef"]
    );
}

fn a_discovered_transcript_is_resumed_after_a_restart(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    let log = format!("projects/-w/{SESSION}.jsonl");
    fs::create_dir_all(fixture.work_dir.join("projects/-w")).unwrap();
    fixture.write("first", &transcript("first", "ls", "2099-01-01T00:00:00Z"));
    let mut sandbox = fixture
        .sandbox_shell("box", &format!("cat first >> {log}; exec sleep 600"))
        .spawn_piped();
    wait_until("the first call", || calls(fixture, "box") == ["first"]);
    daemon.stop();
    fixture.append(&log, &transcript("meanwhile", "ls", &now()));
    let _daemon = fixture.start_daemon(&[]);
    wait_until("the second call", || calls(fixture, "box").len() > 1);
    fixture.remove_sandbox("box");
    sandbox.wait().unwrap();
    let trail = fixture.stopped_trail("box");
    assert_eq!(
        trail.summaries("inference.end", &["inference.id"]),
        ["reply-first", "reply-meanwhile"]
    );
    assert_eq!(
        trail.summaries("tool.", &["tool.call"]),
        ["first", "first", "meanwhile", "meanwhile"]
    );
}

fn an_unprivileged_daemon_records_logs(fixture: &Fixture) {
    let sandtrail = fixture.public_sandtrail();
    let folder = fixture.path("own");
    let as_nobody = |arguments: &[&str]| {
        let mut command = fixture.command(AS_NOBODY);
        command
            .arg(&sandtrail)
            .args(arguments)
            .env("SANDTRAIL_DATA_DIR", &folder);
        command
    };
    assert!(
        stderr(
            &as_nobody(&["daemon", "--require-kernel", "--log", "darkshell:*.log"])
                .assert_exit_code(1)
        )
        .contains("CAP_BPF")
    );
    std::os::unix::fs::symlink(&folder, &fixture.data_dir).unwrap();
    let daemon = Daemon::start(fixture, as_nobody(&["daemon", "--log", "darkshell:*.log"]));
    let watch = as_nobody(&["watch", "dune", "--wait", "--since", "1h"]).spawn_piped();
    let deletion = json!({
        "event_type": "lifecycle",
        "kind": "sandbox_state_change",
        "sandbox": "dune",
        "phase": "deleted",
    });
    fixture.write(
        "bridge.log",
        &format!("{}{deletion}\n", record("1", "dune")),
    );
    let watched = stdout(&watch.wait_with_output().unwrap());
    assert!(
        watched.matches("CAP_BPF").count() == 1 && watched.contains("darkshell says"),
        "{watched}"
    );
    let status = daemon.status();
    assert!(
        status["ready"] == true && field_text(&status, "missing").contains("CAP_BPF"),
        "{status}"
    );
    assert_eq!(daemon.log().matches("CAP_BPF").count(), 1);
    as_nobody(&["run", "--", "true"]).assert_success();
}
