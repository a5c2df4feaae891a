//! `sandtrail import`, which turns stored logs into trails.

use std::fs;
use std::time::Duration;

use serde_json::json;

use super::{bridge_record, transcript};
use crate::harness::{Fixture, RunExt, action, field_text, stderr, stdout};

tests! {
    repeated_and_overlapping_imports_add_no_duplicates,
    a_log_that_has_grown_adds_only_its_new_part,
    a_reply_that_was_imported_half_written_gets_its_last_usage,
    a_broken_line_is_a_gap_and_an_unknown_type_is_counted,
    invalid_input_is_refused_before_anything_is_written,
    each_record_goes_to_the_sandbox_that_it_names,
    exported_events_import_unchanged,
    secrets_in_logs_are_masked,
    a_terminal_gets_a_progress_bar ["script"],
}

const NOON: &str = "2026-01-01T12:00:00Z";

fn counts(fixture: &Fixture) -> [usize; 3] {
    let trail = fixture.latest_trail();
    ["tool.start", "tool.end", "inference.end"].map(|kind| trail.of_type(kind).len())
}

fn repeated_and_overlapping_imports_add_no_duplicates(fixture: &Fixture) {
    fs::create_dir(fixture.work_dir.join("logs")).unwrap();
    fixture.write("logs/first.jsonl", &transcript("a", "ls", NOON));
    fixture.write(
        "logs/resumed.jsonl",
        &(transcript("a", "ls", NOON) + &transcript("b", "pwd", NOON)),
    );
    fixture.write("logs/notes.txt", "no log");
    let hook = json!({
        "session_id": "s",
        "hook_event_name": "PreToolUse",
        "tool_name": "Bash",
        "tool_use_id": "b",
        "tool_input": {"command": "pwd"},
    });
    fixture
        .sandtrail(&["hook"])
        .output_with_stdin(hook.to_string().as_bytes());
    for _ in 0..2 {
        fixture
            .sandtrail(&["import", "logs", "logs/first.jsonl"])
            .arg(fixture.data_dir.join("hooks"))
            .assert_success();
        assert_eq!(
            (counts(fixture), fixture.sandbox_names()),
            ([2, 2, 2], vec!["logs".to_owned()])
        );
    }
    assert_eq!(
        fixture.query(&["calls", "b"])[0]["sources"],
        json!(["claude-code", "hook"])
    );

    let short = "2026-06-01T10:00:03.251Z OCSF NET:OPEN [MED] DENIED /bin/nc(7) -> a.example:443\n";
    let long = json!({
        "class_uid": 4001,
        "activity_name": "Open",
        "time": 1780308003250_u64,
        "action_id": 2,
        "actor": {"process": {"name": "/bin/nc", "pid": 7}},
        "dst_endpoint": {"domain": "a.example", "port": 443},
    });
    fixture.write("short.log", &short.repeat(2));
    fixture.write("long.jsonl", &long.to_string());
    for files in [["short.log", "long.jsonl"], ["long.jsonl", "short.log"]] {
        fixture
            .sandtrail(&["import", "--name", "shell"])
            .args(files)
            .assert_success();
        assert_eq!(fixture.latest_trail().of_type("policy.decision").len(), 2);
    }
}

fn a_log_that_has_grown_adds_only_its_new_part(fixture: &Fixture) {
    let whole = transcript("a", "ls", NOON) + &transcript("b", "pwd", NOON);
    fixture.write("log", &whole[..whole.len() - 20]);
    assert!(
        stdout(&fixture.sandtrail(&["import", "log"]).assert_success()).contains("half-written")
    );
    assert_eq!(
        (counts(fixture), fixture.latest_trail().of_type("gap").len()),
        ([2, 1, 2], 0)
    );
    fixture.write("log", &whole);
    assert_eq!(fixture.query(&["import", "log"])[0]["events"], 1);
    assert_eq!(
        (
            counts(fixture),
            field_text(&fixture.query(&["sandboxes"])[0], "state")
        ),
        ([2, 2, 2], "stopped".into())
    );
    let calls = fixture.sandtrail(&["calls"]).assert_success();
    assert!(stderr(&calls).contains("not observed") && !stdout(&calls).contains("ran"));
}

fn a_broken_line_is_a_gap_and_an_unknown_type_is_counted(fixture: &Fixture) {
    let first = transcript("a", "ls", NOON);
    let log = format!(
        "{first}{{\"type\":\n{}\n{{\"type\":\"hologram\"}}\n{}",
        "x".repeat(17 << 20),
        transcript("b", "ls", NOON)
    );
    let output = fixture
        .sandtrail(&["import", "--json"])
        .output_with_stdin(log.as_bytes());
    let report: serde_json::Value = stdout(&output).parse().unwrap();
    assert_eq!(
        (&report["read"]["unknown"], counts(fixture)),
        (&json!({"hologram": 1}), [2, 2, 2])
    );
    let gaps = [
        format!("bad_line {} it is not a JSON object", first.len()),
        format!("bad_line {} it is longer than 16 MiB", first.len() + 9),
    ];
    assert_eq!(
        fixture
            .latest_trail()
            .summaries("gap", &["gap.reason", "gap.offset", "gap.problem"]),
        gaps
    );
}

fn invalid_input_is_refused_before_anything_is_written(fixture: &Fixture) {
    fixture.write("good", &transcript("a", "ls", NOON));
    fixture.write("prose", "Dear diary\n");
    fixture.write("empty", "");
    fs::write(
        fixture.work_dir.join("wide"),
        fixture
            .read("good")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    )
    .unwrap();
    let cases: [(&[&str], &str); 5] = [
        (
            &["good", "prose"],
            "qwen, claude-code, codex, gemini, pi, copilot, opencode, openhands, openshell, darkshell, sandtrail",
        ),
        (&["empty"], "it is empty"),
        (&["wide"], "UTF-16"),
        (&["absent"], "No such file"),
        (&["--format", "codex", "good"], "it is a log of claude-code"),
    ];
    for (arguments, advice) in cases {
        let messages = stderr(
            &fixture
                .sandtrail(&["import"])
                .args(arguments)
                .assert_exit_code(1),
        );
        assert!(messages.contains(advice), "{messages}");
    }
    assert!(fixture.sandbox_names().is_empty());
}

fn each_record_goes_to_the_sandbox_that_it_names(fixture: &Fixture) {
    let record =
        |(id, sandbox): (&str, &str)| bridge_record(id, sandbox, json!({}), Duration::ZERO);
    fixture.write(
        "log",
        &[("1", "dune"), ("2", "reef"), ("3", "dune")]
            .map(record)
            .concat(),
    );
    fixture.sandtrail(&["import", "log"]).assert_success();
    assert_eq!(
        ["dune", "reef"].map(|name| fixture.query(&["calls", name]).len()),
        [2, 1]
    );
}

fn exported_events_import_unchanged(fixture: &Fixture) {
    let original =
        fixture.record(|| drop(crate::harness::mcp::McpClient::start().call("echo > made")));
    let lines = fixture
        .sandtrail(&["events", "--all", "--json"])
        .assert_success()
        .stdout;
    for _ in 0..2 {
        assert!(
            fixture
                .sandtrail(&["import", "-"])
                .output_with_stdin(&lines)
                .status
                .success()
        );
    }
    let fields = [
        "time", "type", "source", "process", "file", "cause", "tool", "coverage",
    ];
    let sorted = |trail: &crate::harness::Trail| {
        trail
            .summaries("", &fields)
            .into_iter()
            .collect::<std::collections::BTreeSet<_>>()
    };
    let copy = fixture.latest_trail();
    assert_eq!(
        sorted(&copy)
            .symmetric_difference(&sorted(&original))
            .next(),
        None
    );
    assert_eq!(
        (copy.events.len(), fixture.sandbox_names().len()),
        (original.events.len(), 2)
    );
}

fn secrets_in_logs_are_masked(fixture: &Fixture) {
    fixture.write(
        "a",
        &transcript("a", "curl -u me:Zq1first https://a.example", NOON),
    );
    fixture.write(
        "b",
        "OCSF HTTP:GET [MED] DENIED GET http://a.example/?token=Zq1second \
        [reason:password=Zq1third]\nOCSF PROC:LAUNCH [INFO] sh(4) [cmd:login --password \
        Zq1fourth]\n",
    );
    fixture.sandtrail(&["import", "a", "b"]).assert_success();
    let stored = fs::read(field_text(&fixture.query(&["sandboxes"])[0], "trail")).unwrap();
    assert!(
        !String::from_utf8_lossy(&stored).contains("Zq1")
            && fixture.latest_trail().of_type("policy.decision").len() == 1
    );
}

fn a_terminal_gets_a_progress_bar(fixture: &Fixture) {
    let slow = || {
        for id in ["a", "b", "c"] {
            print!("{}", transcript(id, "ls", NOON));
            std::thread::sleep(Duration::from_millis(100));
        }
    };
    let pipeline = format!("{} | $SANDTRAIL import", action::script(slow));
    let on_a_terminal = fixture
        .command(["script", "-qec", &pipeline, "/dev/null"])
        .env("TERM", "xterm")
        .assert_success();
    assert!(stdout(&on_a_terminal).contains("importing"));
    assert_eq!(
        stderr(&fixture.command(["sh", "-c", &pipeline]).assert_success()),
        ""
    );
}

fn a_reply_that_was_imported_half_written_gets_its_last_usage(fixture: &Fixture) {
    for (id, tokens) in [("a", 1), ("a", 15), ("b", 2), ("b", 7)] {
        fixture.append(
            "log",
            &format!(
                "{}\n",
                json!({
                    "type": "assistant",
                    "message": {"id": id, "usage": {"output_tokens": tokens}},
                })
            ),
        );
        fixture.sandtrail(&["import", "log"]).assert_success();
    }
    let fields = [
        "inference.id",
        "inference.output_tokens",
        "inference.provisional",
    ];
    assert_eq!(
        fixture.latest_trail().summaries("inference.end", &fields),
        ["a 15", "b 7 provisional"]
    );
}
