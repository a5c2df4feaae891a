//! `sandtrail hook`, which an agent runs before and after each tool call.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::{Fixture, RunExt, field_text, stdout, wait_until};

tests! {
    any_input_succeeds_silently,
    attributes_events_to_its_call_in_a_run,
    reports_to_the_daemon_from_a_sandbox,
    writes_a_log_when_there_is_no_collector,
}

fn input(event: &str) -> String {
    let input = json!({"command": "echo --password Zq1secret > made"});
    json!({
        "session_id": "../talk",
        "hook_event_name": event,
        "tool_name": "Bash",
        "tool_use_id": "toolu_1",
        "tool_input": input,
    })
    .to_string()
}

/// What an agent does for one call, with the command that `--print-settings` gives.
fn agent(fixture: &Fixture) -> String {
    let settings: Value = stdout(
        &fixture
            .sandtrail(&["hook", "--print-settings"])
            .assert_success(),
    )
    .parse()
    .unwrap();
    let hook = |event: &str| {
        fixture.write(event, &input(event));
        format!(
            "{} < {event}",
            field_text(&settings["hooks"][event][0]["hooks"][0], "command")
        )
    };
    format!(
        "{}; sh -c 'echo --password Zq1secret > made'; {}; true",
        hook("PreToolUse"),
        hook("PostToolUseFailure")
    )
}

fn any_input_succeeds_silently(fixture: &Fixture) {
    fixture.write("bad.toml", "nonsense");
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
            let output = fixture
                .sandtrail(&["hook"])
                .args(options)
                .output_with_stdin(input.as_bytes());
            assert!(
                output.status.success() && output.stdout.is_empty() && output.stderr.is_empty(),
                "{options:?} {output:?}"
            );
        }
    }
}

fn check_call(fixture: &Fixture) {
    let trail = fixture.latest_trail();
    assert_eq!(
        trail.summaries("tool", &["source", "tool.call", "tool.status"]),
        ["hook toolu_1", "hook toolu_1 error"]
    );
    assert_eq!(
        trail.summarize(
            &fixture.query(&["events", "--path", "made"])[0],
            &["cause.call", "cause.certainty"]
        ),
        "toolu_1 exact"
    );
    let own = trail
        .of_type("process.exec")
        .into_iter()
        .filter(|exec| exec["process"]["argv"][1] == "hook");
    assert_eq!(
        own.map(|exec| field_text(exec, "cause.reason"))
            .collect::<Vec<_>>(),
        ["harness"; 2]
    );
    assert!(!fixture.data_dir.join("hooks").exists());
}

fn attributes_events_to_its_call_in_a_run(fixture: &Fixture) {
    fixture
        .run_script(&["--require-kernel"], &agent(fixture))
        .assert_success();
    check_call(fixture);
}

fn reports_to_the_daemon_from_a_sandbox(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&[]);
    fixture
        .sandbox_shell("box", &agent(fixture))
        .assert_success();
    fixture.remove_sandbox("box");
    fixture.stopped_trail("box");
    check_call(fixture);
}

fn writes_a_log_when_there_is_no_collector(fixture: &Fixture) {
    fixture
        .command(["sh", "-c", &agent(fixture)])
        .assert_success();
    let log = fixture.data_dir.join("hooks/---talk.jsonl");
    assert!(
        !fs::read_to_string(&log).unwrap().contains("Zq1")
            && log.metadata().unwrap().permissions().mode() & 0o077 == 0
    );
    let _daemon = fixture.start_daemon(&["--probes", "off", "--log", "codex:none"]);
    wait_until("the call", || {
        fixture.sandbox_names() == ["---talk"]
            && fixture
                .query(&["calls"])
                .iter()
                .any(|call| call["status"] == "error")
    });
}
