//! `hook`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::{Scene, SpawnExt, eventually, stdout, text};

tests! {
    it_is_silent_and_succeeds_whatever_it_is_given,
    in_a_run_it_gives_events_their_call,
    in_a_sandbox_it_reports_to_the_daemon,
    alone_it_keeps_a_log_that_a_daemon_reads,
}

fn input(event: &str) -> String {
    let input = json!({"command": "echo --password Zq1secret > made"});
    json!({"session_id": "../talk", "hook_event_name": event, "tool_name": "Bash", "tool_use_id": "toolu_1", "tool_input": input}).to_string()
}

/// What an agent does for one call, with the command that `--print-settings` gives.
fn agent(scene: &Scene) -> String {
    let settings: Value = stdout(&scene.sandtrail(&["hook", "--print-settings"]).succeed())
        .parse()
        .unwrap();
    let hook = |event: &str| {
        scene.write(event, &input(event));
        format!(
            "{} < {event}",
            text(&settings["hooks"][event][0]["hooks"][0], "command")
        )
    };
    format!(
        "{}; sh -c 'echo --password Zq1secret > made'; {}; true",
        hook("PreToolUse"),
        hook("PostToolUseFailure")
    )
}

fn it_is_silent_and_succeeds_whatever_it_is_given(scene: &Scene) {
    scene.write("bad.toml", "nonsense");
    let options: [&[&str]; 4] = [
        &[],
        &["--unknown"],
        &["--config", "bad.toml"],
        &["--data-dir", "/proc/none"],
    ];
    for options in options {
        for input in [
            input("PreToolUse"),
            input("Stop"),
            "{".into(),
            String::new(),
            "[".repeat(1 << 20),
        ] {
            let output = scene
                .sandtrail(&["hook"])
                .args(options)
                .feed(input.as_bytes());
            assert!(
                output.status.success() && output.stdout.is_empty() && output.stderr.is_empty(),
                "{options:?} {output:?}"
            );
        }
    }
}

fn check_call(scene: &Scene) {
    let trail = scene.trail();
    assert_eq!(
        trail.list("tool", &["source", "tool.call", "tool.status"]),
        ["hook toolu_1", "hook toolu_1 error"]
    );
    assert_eq!(
        trail.brief(
            &scene.json(&["events", "--path", "made"])[0],
            &["cause.call", "cause.certainty"]
        ),
        "toolu_1 exact"
    );
    let own = trail
        .of("process.exec")
        .into_iter()
        .filter(|exec| exec["process"]["argv"][1] == "hook");
    assert_eq!(
        own.map(|exec| text(exec, "cause.reason"))
            .collect::<Vec<_>>(),
        ["harness"; 2]
    );
    assert!(!scene.data.join("hooks").exists());
}

fn in_a_run_it_gives_events_their_call(scene: &Scene) {
    scene.run(&["--require-kernel"], &agent(scene)).succeed();
    check_call(scene);
}

fn in_a_sandbox_it_reports_to_the_daemon(scene: &Scene) {
    let _daemon = scene.daemon(&[]);
    scene.boxed("box", &agent(scene)).succeed();
    scene.remove_box("box");
    scene.finished("box");
    check_call(scene);
}

fn alone_it_keeps_a_log_that_a_daemon_reads(scene: &Scene) {
    scene.command(["sh", "-c", &agent(scene)]).succeed();
    let log = scene.data.join("hooks/---talk.jsonl");
    assert!(
        !fs::read_to_string(&log).unwrap().contains("Zq1")
            && log.metadata().unwrap().permissions().mode() & 0o077 == 0
    );
    let _daemon = scene.daemon(&["--probes", "off", "--log", "codex:none"]);
    eventually("the call", || {
        scene.names() == ["---talk"]
            && scene
                .json(&["calls"])
                .iter()
                .any(|call| call["status"] == "error")
    });
}
