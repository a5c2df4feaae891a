//! `import`.

use std::fs;
use std::time::Duration;

use serde_json::json;

use super::{bridge_record, transcript};
use crate::harness::{Scene, SpawnExt, act, stderr, stdout, text};

tests! {
    twice_or_from_overlapping_logs_counts_nothing_twice,
    a_log_that_has_grown_adds_only_its_new_part,
    a_reply_that_was_imported_half_written_gets_its_last_usage,
    a_broken_line_is_a_gap_and_an_unknown_type_is_counted,
    what_is_no_log_is_refused_before_anything_is_written,
    each_record_goes_to_the_sandbox_that_it_names,
    our_own_lines_come_back_whole,
    secrets_in_logs_are_masked,
    a_terminal_gets_a_progress_bar ["script"],
}

const NOON: &str = "2026-01-01T12:00:00Z";

fn counts(scene: &Scene) -> [usize; 3] {
    let trail = scene.trail();
    ["tool.start", "tool.end", "inference.end"].map(|kind| trail.of(kind).len())
}

fn twice_or_from_overlapping_logs_counts_nothing_twice(scene: &Scene) {
    fs::create_dir(scene.work.join("logs")).unwrap();
    scene.write("logs/first.jsonl", &transcript("a", "ls", NOON));
    scene.write(
        "logs/resumed.jsonl",
        &(transcript("a", "ls", NOON) + &transcript("b", "pwd", NOON)),
    );
    scene.write("logs/notes.txt", "no log");
    let hook = json!({"session_id": "s", "hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_use_id": "b", "tool_input": {"command": "pwd"}});
    scene.sandtrail(&["hook"]).feed(hook.to_string().as_bytes());
    for _ in 0..2 {
        scene
            .sandtrail(&["import", "logs", "logs/first.jsonl"])
            .arg(scene.data.join("hooks"))
            .succeed();
        assert_eq!(
            (counts(scene), scene.names()),
            ([2, 2, 2], vec!["logs".to_owned()])
        );
    }
    assert_eq!(
        scene.json(&["calls", "b"])[0]["sources"],
        json!(["claude-code", "hook"])
    );

    let short = "2026-06-01T10:00:03.251Z OCSF NET:OPEN [MED] DENIED /bin/nc(7) -> a.example:443\n";
    let long = json!({"class_uid": 4001, "activity_name": "Open", "time": 1780308003250_u64, "action_id": 2, "actor": {"process": {"name": "/bin/nc", "pid": 7}}, "dst_endpoint": {"domain": "a.example", "port": 443}});
    scene.write("short.log", &short.repeat(2));
    scene.write("long.jsonl", &long.to_string());
    for files in [["short.log", "long.jsonl"], ["long.jsonl", "short.log"]] {
        scene
            .sandtrail(&["import", "--name", "shell"])
            .args(files)
            .succeed();
        assert_eq!(scene.trail().of("policy.decision").len(), 2);
    }
}

fn a_log_that_has_grown_adds_only_its_new_part(scene: &Scene) {
    let whole = transcript("a", "ls", NOON) + &transcript("b", "pwd", NOON);
    scene.write("log", &whole[..whole.len() - 20]);
    assert!(stdout(&scene.sandtrail(&["import", "log"]).succeed()).contains("half-written"));
    assert_eq!(
        (counts(scene), scene.trail().of("gap").len()),
        ([2, 1, 2], 0)
    );
    scene.write("log", &whole);
    assert_eq!(scene.json(&["import", "log"])[0]["events"], 1);
    assert_eq!(
        (counts(scene), text(&scene.json(&["sandboxes"])[0], "state")),
        ([2, 2, 2], "stopped".into())
    );
    let calls = scene.sandtrail(&["calls"]).succeed();
    assert!(stderr(&calls).contains("not observed") && !stdout(&calls).contains("ran"));
}

fn a_broken_line_is_a_gap_and_an_unknown_type_is_counted(scene: &Scene) {
    let first = transcript("a", "ls", NOON);
    let log = format!(
        "{first}{{\"type\":\n{}\n{{\"type\":\"hologram\"}}\n{}",
        "x".repeat(17 << 20),
        transcript("b", "ls", NOON)
    );
    let output = scene.sandtrail(&["import", "--json"]).feed(log.as_bytes());
    let report: serde_json::Value = stdout(&output).parse().unwrap();
    assert_eq!(
        (&report["read"]["unknown"], counts(scene)),
        (&json!({"hologram": 1}), [2, 2, 2])
    );
    let gaps = [
        format!("bad_line {} it is not a JSON object", first.len()),
        format!("bad_line {} it is longer than 16 MiB", first.len() + 9),
    ];
    assert_eq!(
        scene
            .trail()
            .list("gap", &["gap.reason", "gap.offset", "gap.problem"]),
        gaps
    );
}

fn what_is_no_log_is_refused_before_anything_is_written(scene: &Scene) {
    scene.write("good", &transcript("a", "ls", NOON));
    scene.write("prose", "Dear diary\n");
    scene.write("empty", "");
    fs::write(
        scene.work.join("wide"),
        scene
            .read("good")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    )
    .unwrap();
    let cases: [(&[&str], &str); 5] = [
        (
            &["good", "prose"],
            "claude-code, codex, openshell, darkshell, sandtrail",
        ),
        (&["empty"], "it is empty"),
        (&["wide"], "UTF-16"),
        (&["absent"], "No such file"),
        (&["--format", "codex", "good"], "it is a log of claude-code"),
    ];
    for (arguments, advice) in cases {
        let said = stderr(&scene.sandtrail(&["import"]).args(arguments).exit_with(1));
        assert!(said.contains(advice), "{said}");
    }
    assert!(scene.names().is_empty());
}

fn each_record_goes_to_the_sandbox_that_it_names(scene: &Scene) {
    let record =
        |(id, sandbox): (&str, &str)| bridge_record(id, sandbox, json!({}), Duration::ZERO);
    scene.write(
        "log",
        &[("1", "dune"), ("2", "reef"), ("3", "dune")]
            .map(record)
            .concat(),
    );
    scene.sandtrail(&["import", "log"]).succeed();
    assert_eq!(
        ["dune", "reef"].map(|name| scene.json(&["calls", name]).len()),
        [2, 1]
    );
}

fn our_own_lines_come_back_whole(scene: &Scene) {
    let original = scene.record(|| drop(crate::harness::mcp::Client::start().call("echo > made")));
    let lines = scene
        .sandtrail(&["events", "--all", "--json"])
        .succeed()
        .stdout;
    for _ in 0..2 {
        assert!(
            scene
                .sandtrail(&["import", "-"])
                .feed(&lines)
                .status
                .success()
        );
    }
    let fields = [
        "time", "type", "source", "process", "file", "cause", "tool", "coverage",
    ];
    let sorted = |trail: &crate::harness::Trail| {
        trail
            .list("", &fields)
            .into_iter()
            .collect::<std::collections::BTreeSet<_>>()
    };
    let copy = scene.trail();
    assert_eq!(
        sorted(&copy)
            .symmetric_difference(&sorted(&original))
            .next(),
        None
    );
    assert_eq!(
        (copy.events.len(), scene.names().len()),
        (original.events.len(), 2)
    );
}

fn secrets_in_logs_are_masked(scene: &Scene) {
    scene.write(
        "a",
        &transcript("a", "curl -u me:Zq1first https://a.example", NOON),
    );
    scene.write("b", "OCSF HTTP:GET [MED] DENIED GET http://a.example/?token=Zq1second [reason:password=Zq1third]\nOCSF PROC:LAUNCH [INFO] sh(4) [cmd:login --password Zq1fourth]\n");
    scene.sandtrail(&["import", "a", "b"]).succeed();
    let stored = fs::read(text(&scene.json(&["sandboxes"])[0], "trail")).unwrap();
    assert!(
        !String::from_utf8_lossy(&stored).contains("Zq1")
            && scene.trail().of("policy.decision").len() == 1
    );
}

fn a_terminal_gets_a_progress_bar(scene: &Scene) {
    let slow = || {
        for id in ["a", "b", "c"] {
            print!("{}", transcript(id, "ls", NOON));
            std::thread::sleep(Duration::from_millis(100));
        }
    };
    let pipeline = format!("{} | $SANDTRAIL import", act::script(slow));
    let on_a_terminal = scene
        .command(["script", "-qec", &pipeline, "/dev/null"])
        .env("TERM", "xterm")
        .succeed();
    assert!(stdout(&on_a_terminal).contains("importing"));
    assert_eq!(
        stderr(&scene.command(["sh", "-c", &pipeline]).succeed()),
        ""
    );
}

fn a_reply_that_was_imported_half_written_gets_its_last_usage(scene: &Scene) {
    for (id, tokens) in [("a", 1), ("a", 15), ("b", 2), ("b", 7)] {
        scene.append(
            "log",
            &format!("{}\n", json!({"type": "assistant", "message": {"id": id, "usage": {"output_tokens": tokens}}})),
        );
        scene.sandtrail(&["import", "log"]).succeed();
    }
    let fields = [
        "inference.id",
        "inference.output_tokens",
        "inference.provisional",
    ];
    assert_eq!(
        scene.trail().list("inference.end", &fields),
        ["a 15", "b 7 provisional"]
    );
}
