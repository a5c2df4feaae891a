//! Logs under the daemon.

use std::fs;
use std::time::Duration;

use serde_json::json;

use super::{SESSION, bridge_record, now, transcript};
use crate::harness::daemon::Daemon;
use crate::harness::{Scene, SpawnExt, eventually, stderr, stdout, text};
use crate::privilege::AS_NOBODY;

tests! {
    a_record_goes_to_the_sandbox_that_it_names,
    killing_it_during_rotations_repeats_and_skips_nothing,
    a_found_transcript_is_taken_up_again_after_a_restart,
    without_privileges_it_is_the_same_product ["setpriv"],
}

fn record(id: &str, sandbox: &str) -> String {
    bridge_record(id, sandbox, json!({"q": id}), Duration::from_millis(1))
}

fn calls(scene: &Scene, sandbox: &str) -> Vec<String> {
    if !scene.names().contains(&sandbox.to_owned()) {
        return Vec::new();
    }
    scene
        .json(&["events", sandbox, "--type", "tool.start"])
        .iter()
        .map(|start| text(start, "tool.call"))
        .collect()
}

fn a_record_goes_to_the_sandbox_that_it_names(scene: &Scene) {
    let _daemon = scene.daemon(&["--cgroup", "boxes/*", "--log", "darkshell:*.log"]);
    scene.boxed("dune", "true").succeed();
    scene.await_state("dune", "running");
    scene.write(
        "bridge.log",
        &(record("1", "dune") + &record("2", "reef") + &record("3", "dune")),
    );
    scene.remove_box("dune");
    assert_eq!(
        scene.finished("dune").list("tool.start", &["tool.call"]),
        ["1", "3"]
    );

    let deletion = json!({"event_type": "lifecycle", "kind": "sandbox_state_change", "sandbox": "reef", "phase": "deleted"});
    scene.append(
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
        scene
            .finished("reef")
            .list("", &["type", "coverage.mode", "tool.call"]),
        expected
    );
    assert_eq!(
        [calls(scene, "dune").len(), calls(scene, "dune.late").len()],
        [2, 1]
    );
}

fn killing_it_during_rotations_repeats_and_skips_nothing(scene: &Scene) {
    // No two lines are alike, and ids are not what keeps them from being repeated: a trail recalls too few of those.
    const ROUNDS: usize = 6;
    const LINES: usize = 6000;
    let line = |n: usize| {
        let sandbox = ["dune", "reef"][n / 50 % 2];
        json!({"event_type": "watch", "kind": "watch_meta", "sandbox": sandbox, "message": n.to_string()}).to_string()
            + "\n"
    };
    let start = || scene.daemon(&["--probes", "off", "--log", "darkshell:bridge.log*"]);
    for round in 0..ROUNDS {
        let daemon = start();
        scene.append(
            "bridge.log",
            &(round * LINES..(round + 1) * LINES)
                .map(line)
                .collect::<String>(),
        );
        eventually("some lines", || {
            daemon.status()["events"].as_u64() > Some(10)
        });
        fs::rename(
            scene.work.join("bridge.log"),
            scene.work.join(format!("bridge.log.{round}")),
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
            .flat_map(|name| scene.json(&["events", name, "--type", "log,gap"]));
        entries
            .map(|entry| text(&entry, "log.message").parse().unwrap())
            .collect::<Vec<usize>>()
    };
    eventually("every line", || numbers().len() >= ROUNDS * LINES);
    let mut numbers = numbers();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..ROUNDS * LINES) && scene.names() == ["dune", "reef"]);
}

fn a_found_transcript_is_taken_up_again_after_a_restart(scene: &Scene) {
    let daemon = scene.daemon(&[]);
    let log = format!("projects/-w/{SESSION}.jsonl");
    fs::create_dir_all(scene.work.join("projects/-w")).unwrap();
    scene.write("first", &transcript("first", "ls", "2099-01-01T00:00:00Z"));
    let mut sandbox = scene
        .boxed("box", &format!("cat first >> {log}; exec sleep 600"))
        .start();
    eventually("the first call", || calls(scene, "box") == ["first"]);
    daemon.stop();
    scene.append(&log, &transcript("meanwhile", "ls", &now()));
    let _daemon = scene.daemon(&[]);
    eventually("the second call", || calls(scene, "box").len() > 1);
    scene.remove_box("box");
    sandbox.wait().unwrap();
    let trail = scene.finished("box");
    assert_eq!(
        trail.list("inference.end", &["inference.id"]),
        ["reply-first", "reply-meanwhile"]
    );
    assert_eq!(
        trail.list("tool.", &["tool.call"]),
        ["first", "first", "meanwhile", "meanwhile"]
    );
}

fn without_privileges_it_is_the_same_product(scene: &Scene) {
    let sandtrail = scene.public_sandtrail();
    let folder = scene.path("own");
    let as_nobody = |arguments: &[&str]| {
        let mut command = scene.command(AS_NOBODY);
        command
            .arg(&sandtrail)
            .args(arguments)
            .env("SANDTRAIL_DATA_DIR", &folder);
        command
    };
    assert!(
        stderr(
            &as_nobody(&["daemon", "--require-kernel", "--log", "darkshell:*.log"]).exit_with(1)
        )
        .contains("CAP_BPF")
    );
    std::os::unix::fs::symlink(&folder, &scene.data).unwrap();
    let daemon = Daemon::start(scene, as_nobody(&["daemon", "--log", "darkshell:*.log"]));
    let watch = as_nobody(&["watch", "dune", "--wait", "--since", "1h"]).start();
    let deletion = json!({"event_type": "lifecycle", "kind": "sandbox_state_change", "sandbox": "dune", "phase": "deleted"});
    scene.write(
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
        status["ready"] == true && text(&status, "missing").contains("CAP_BPF"),
        "{status}"
    );
    assert_eq!(daemon.log().matches("CAP_BPF").count(), 1);
    as_nobody(&["run", "--", "true"]).succeed();
}
