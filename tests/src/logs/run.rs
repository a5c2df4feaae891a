//! Logs during a run.

use std::fs::{self, File};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{SESSION, bridge_record, now, transcript};
use crate::harness::{Fixture, RunExt, Trail, action, field_text, stderr};
use crate::privilege::AS_NOBODY;

tests! {
    kernel_events_take_their_cause_from_a_bridge_record_that_comes_later,
    a_verdict_with_pid_0_is_joined_to_its_connect,
    existing_lines_give_context_but_no_events,
    a_transcript_is_discovered_from_the_opens_of_the_run,
    a_found_log_cannot_lead_elsewhere_or_hang_the_run,
    without_probes_a_transcript_is_matched_by_folder_and_time,
    without_probes_ambiguous_transcripts_are_reported,
    a_root_collector_reads_only_what_the_user_may ["setpriv"],
}

fn append(path: impl AsRef<Path>, text: &str) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    File::options()
        .create(true)
        .append(true)
        .open(path)
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
}

fn record_with(fixture: &Fixture, log: &str, action: fn()) -> Trail {
    fixture
        .sandtrail(&["run", "--require-kernel", "--log", log, "--"])
        .args(action::argv(action))
        .assert_success();
    fixture.latest_trail()
}

fn kernel_events_take_their_cause_from_a_bridge_record_that_comes_later(fixture: &Fixture) {
    fixture.write(
        "bridge.log",
        &bridge_record("earlier", "other", json!({}), Duration::ZERO),
    );
    let trail = record_with(fixture, "darkshell:*.log", || {
        let _bridge = TcpListener::bind("127.0.0.1:9100").unwrap();
        fs::write("before", "").unwrap();
        TcpStream::connect("127.0.0.1:9100").unwrap();
        let started = Instant::now();
        Command::new("sh")
            .args(["-c", "echo > by-command"])
            .status()
            .unwrap();
        fs::write("named", "").unwrap();
        fs::write("unnamed", "").unwrap();
        // All of that is in the trail long before the record is written.
        sleep(Duration::from_secs(1));
        append(
            "./bridge.log",
            &bridge_record(
                "late",
                "other",
                json!({"command": "echo > by-command", "path": "named"}),
                started.elapsed(),
            ),
        );
    });
    let fields = [
        "file.path",
        "net.port",
        "cause.certainty",
        "cause.call",
        "cause.evidence",
    ];
    let causes: Vec<_> = trail
        .of_type("net.connect")
        .into_iter()
        .chain(trail.work_dir_events())
        .map(|it| trail.summarize(it, &fields))
        .collect();
    let expected = [
        "9100 inferred late bridge",
        "before none",
        "by-command exact late argv",
        "named inferred late path",
        "unnamed none",
    ];
    assert_eq!(causes[..5], expected);
    assert_eq!(
        trail.summaries("tool.start", &["tool.call", "tool.trust"]),
        ["late host"]
    );
    assert!(
        trail.of_type("cause.update")[0]["seq"].as_u64()
            > trail.of_type("net.connect")[0]["seq"].as_u64()
    );
}

fn a_verdict_with_pid_0_is_joined_to_its_connect(fixture: &Fixture) {
    let trail = record_with(fixture, "openshell:shell.log", || {
        let log = |text: &str| append("./shell.log", &format!("{} OCSF {text}\n", now()));
        let program = std::env::current_exe().unwrap();
        log(
            "CONFIG:PUBLISHED [INFO] Policy DNS mapped api.example resolved=192.0.2.1 \
             synthetic=198.18.0.3 ports=443",
        );
        log("NET:OPEN [MED] DENIED /usr/bin/other(0) -> api.example:443");
        // A connect is held until its verdict has been given.
        log(&format!(
            "NET:OPEN [MED] DENIED {}(0) -> api.example:443 [reason:no rule]",
            program.display()
        ));
        sleep(Duration::from_millis(500));
        // This network has loopback alone.
        TcpStream::connect("198.18.0.3:443").unwrap_err();
    });
    let connect = trail.of_type("net.connect")[0];
    let verdicts = trail.of_type("policy.decision");
    assert_eq!(
        [&verdicts[0]["process"], &verdicts[1]["process"]],
        [&json!(null), &connect["process"]]
    );
    assert_eq!(verdicts[1]["cause"], connect["cause"]);
    assert_eq!(
        trail.summarize(verdicts[1], &["net.host", "net.address"]),
        "api.example 198.18.0.3"
    );
}

fn own_transcript() -> String {
    format!("anywhere/projects/-w/{SESSION}.jsonl")
}

fn a_transcript_is_discovered_from_the_opens_of_the_run(fixture: &Fixture) {
    let others = fixture
        .work_dir
        .join("anywhere/projects/-w/fedcba98-89ab-cdef-0123-456789abcdef.jsonl");
    append(
        fixture.work_dir.join(own_transcript()),
        &transcript("yesterdays", "ls", "2020-01-01T00:00:00Z"),
    );
    append(
        &others,
        &transcript("anothers", "ls", "2099-01-01T00:00:00Z"),
    );
    let trail = fixture.record(|| {
        for entry in fs::read_dir("anywhere/projects/-w").unwrap() {
            drop(fs::read(entry.unwrap().path()));
        }
        let asked = now();
        let log = own_transcript();
        Command::new("sh")
            .args(["-c", "echo > made"])
            .status()
            .unwrap();
        let lines = transcript("own", "echo > made", &asked);
        let (call, result) = lines.split_once('\n').unwrap();
        append(log, &format!("{call}\n{}", result.replace(&asked, &now())));
    });
    assert_eq!(
        trail.summaries("tool.start", &["tool.call", "tool.trust", "source"]),
        ["own sandbox claude-code"]
    );
    assert_eq!(
        trail.summaries("inference.end", &["inference.calls"]),
        [r#"["own"]"#]
    );
    assert_eq!(
        field_text(
            &fixture.query(&["events", "--path", "made"])[0],
            "cause.call"
        ),
        "own"
    );
}

fn a_found_log_cannot_lead_elsewhere_or_hang_the_run(fixture: &Fixture) {
    fixture.write(
        "private",
        &transcript("private", "ls", "2099-01-01T00:00:00Z"),
    );
    let trail = fixture.record(|| {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let collector = own.trim_end().rsplit('-').nth(1).unwrap().parse().unwrap();
        crate::harness::send_signal(collector, libc::SIGSTOP);
        let [link, pipe] = ["link", "pipe"].map(|name| format!("sessions/rollout-{name}.jsonl"));
        for path in [&link, &pipe] {
            append(path, "");
        }
        fs::remove_file(&link).unwrap();
        fs::remove_file(&pipe).unwrap();
        symlink("../private", link).unwrap();
        sys!(
            SYS_mknodat,
            libc::AT_FDCWD,
            &*pipe,
            libc::S_IFIFO | 0o666,
            0
        );
        crate::harness::send_signal(collector, libc::SIGCONT);
    });
    let gaps = trail.summaries("gap", &["gap.reason", "gap.log", "gap.problem"]);
    assert!(
        gaps.len() == 2
            && gaps[0].contains("symbolic links")
            && gaps[1].ends_with("pipe.jsonl it is not a regular file"),
        "{gaps:?}"
    );
    assert!(trail.of_type("tool").is_empty() && trail.of_type("log").is_empty());
}

/// Where Claude Code keeps the transcripts of the working folder.
fn project(work: &Path) -> std::path::PathBuf {
    work.join(".claude/projects").join(
        work.to_string_lossy()
            .replace(|c: char| !c.is_ascii_alphanumeric(), "-"),
    )
}

fn run_as_claude(fixture: &Fixture, action: fn()) -> String {
    fixture.write(
        "claude",
        &format!("#!/bin/sh\nexec {}", action::script(action)),
    );
    fs::set_permissions(
        fixture.work_dir.join("claude"),
        fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    stderr(
        &fixture
            .sandtrail(&["run", "--probes", "off", "--", "sh", "-c", "sh ./claude"])
            .assert_success(),
    )
}

fn without_probes_a_transcript_is_matched_by_folder_and_time(fixture: &Fixture) {
    append(
        project(&fixture.work_dir).join("running.jsonl"),
        &transcript("old", "ls", "2020-01-01T00:00:00Z"),
    );
    let messages = run_as_claude(fixture, || {
        let project = project(&std::env::current_dir().unwrap());
        append(
            project.join("running.jsonl"),
            &transcript("anothers", "ls", &now()),
        );
        append(
            project.join("lookalike.jsonl"),
            &transcript("elsewhere", "ls", &now()).replace("/work", "-work"),
        );
        append(
            project.join(format!("{SESSION}.jsonl")),
            &transcript("own", "ls", &now()),
        );
        append(
            project.join(format!("{SESSION}/subagents/agent-1.jsonl")),
            &transcript("subagents", "ls", &now()),
        );
    });
    assert!(
        messages.contains("2 tool calls; processes, files and connections were not observed")
            && !messages.contains("fit"),
        "{messages}"
    );
    let mut calls = fixture
        .latest_trail()
        .summaries("tool.start", &["tool.call"]);
    calls.sort();
    assert_eq!(calls, ["own", "subagents"]);
    assert!(run_as_claude(fixture, || {}).contains("no transcript of this run appeared"));
}

fn without_probes_ambiguous_transcripts_are_reported(fixture: &Fixture) {
    let messages = run_as_claude(fixture, || {
        for name in ["one", "two"] {
            append(
                project(&std::env::current_dir().unwrap()).join(format!("{name}.jsonl")),
                &transcript(name, "ls", &now()),
            );
        }
    });
    assert!(
        ["two conversations fit", "one.jsonl", "two.jsonl"]
            .iter()
            .all(|words| messages.contains(words)),
        "{messages}"
    );
    assert!(fixture.latest_trail().of_type("tool.start").len() <= 1);
}

fn a_root_collector_reads_only_what_the_user_may(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&[]);
    for (name, mode) in [("roots.log", 0o640), ("public.log", 0o644)] {
        fixture.write(name, "");
        fs::set_permissions(
            fixture.work_dir.join(name),
            fs::Permissions::from_mode(mode),
        )
        .unwrap();
    }
    let sandtrail = fixture.public_sandtrail();
    let arguments = [
        &sandtrail,
        "run",
        "--require-kernel",
        "--log",
        "darkshell:*.log",
        "--",
        "sh",
        "-c",
        "echo > ready; until test -e go; do sleep 0.05; done",
    ];
    let run = fixture.command(AS_NOBODY).args(arguments).spawn_piped();
    fixture.wait_for_file("ready");
    for name in ["roots.log", "public.log"] {
        fixture.append(name, &bridge_record(name, "any", json!({}), Duration::ZERO));
    }
    fixture.write("go", "");
    let messages = stderr(&run.wait_with_output().unwrap());
    assert!(
        messages.contains("roots.log: Permission denied"),
        "{messages}"
    );
    assert_eq!(
        fixture
            .latest_trail()
            .summaries("tool.start", &["tool.call"]),
        ["public.log"]
    );
}

fn existing_lines_give_context_but_no_events(fixture: &Fixture) {
    let count = |total: u8| {
        json!({
            "type": "event_msg",
            "payload": {
                "type": "token_count",
                "info": {"total_token_usage": {"input_tokens": total}},
            },
        })
    };
    fixture.write(
        "log",
        &format!(
            "{}\n{}\n",
            json!({"type": "turn_context", "payload": {"model": "m"}}),
            count(1)
        ),
    );
    let script = format!(
        "echo garbage >> log; echo '{}' >> log; echo 'OCSF EVENT [INFO] x' > other",
        count(2)
    );
    let messages = stderr(
        &fixture
            .run_script(
                &[
                    "--probes",
                    "off",
                    "--log",
                    "codex:log",
                    "--log",
                    "codex:other",
                    "--log",
                    "codex:none",
                ],
                &script,
            )
            .assert_success(),
    );
    assert!(
        messages.contains("other is read as codex, but looks like a log of openshell")
            && messages.contains("matched"),
        "{messages}"
    );
    let trail = fixture.latest_trail();
    assert_eq!(
        [
            trail.summaries("inference", &["inference.model"]),
            trail.summaries("gap", &["gap.reason"])
        ],
        [["m"], ["bad_line"]]
    );
}
