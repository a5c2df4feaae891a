//! A sandbox that floods the collector or forges its messages.

use std::fs::File;
use std::io::{Read, Write};

use serde_json::json;

use crate::harness::{Fixture, RunExt, action, linux, stdout};

tests! {
    endless_paths_processes_and_calls_are_stored_or_counted,
    a_forger_speaks_only_for_itself,
}

fn ingest_socket() -> std::os::unix::net::UnixStream {
    std::os::unix::net::UnixStream::connect(std::env::var("SANDTRAIL_SOCKET").unwrap()).unwrap()
}

fn endless_paths_processes_and_calls_are_stored_or_counted(fixture: &Fixture) {
    let endless = || {
        let mut socket = ingest_socket();
        for n in 0..3000 {
            let start =
                json!({"type": "call_start", "time": 0, "key": n, "server": "s", "name": "never"});
            writeln!(socket, "{start}").unwrap();
            linux::wait(linux::fork(|| {
                for m in 0..80 {
                    drop(File::open(format!("absent-{n}-{m}")));
                }
            }));
        }
    };
    fixture
        .run_script(&["--ring-size", "64M"], &action::script(endless))
        .assert_success();
    let count = |filter: &[&str]| {
        stdout(
            &fixture
                .sandtrail(&[&["events", "--all"], filter].concat())
                .assert_success(),
        )
        .lines()
        .count()
    };
    let counts = [
        ["--path", "absent-*"],
        ["--type", "process.exit"],
        ["--type", "tool.start"],
        ["--type", "tool.end"],
        ["--type", "gap"],
    ];
    assert_eq!(
        counts.map(|filter| count(&filter)),
        [240_000, 3002, 256, 256, 3000 - 256]
    );
}

fn a_forger_speaks_only_for_itself(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    fixture.sandbox_shell("victim", "true").assert_success();
    fixture.wait_for_state("victim", "running");
    let forge = || {
        let mut socket = ingest_socket();
        writeln!(
            socket,
            "{}",
            json!({"type": "hello", "protocol": 1, "sandbox": "victim"})
        )
        .unwrap();
        for (kind, source) in [
            ("file.open", "kernel"),
            ("finding", "sandtrail"),
            ("cause.update", "hook"),
            ("tool.start", "kernel"),
        ] {
            let tool = json!({"call": "forged", "name": "forged", "trust": "host"});
            let event = json!({
                "time": "2026-01-01T00:00:00Z",
                "type": kind,
                "source": source,
                "file": {"path": "/forged"},
                "tool": tool,
            });
            writeln!(
                socket,
                "{}",
                json!({"type": "event", "time": 0, "event": event})
            )
            .unwrap();
        }
        std::io::copy(&mut std::io::repeat(b'x').take(24 << 20), &mut socket).unwrap();
    };
    let resident = || crate::benchmark::usage(daemon.process.id().into()).peak_resident_mb;
    let before = resident();
    fixture
        .sandbox_shell("forger", &action::script(forge))
        .env(
            "SANDTRAIL_SOCKET",
            fixture.data_dir.join("sockets/ingest/ingest.sock"),
        )
        .assert_success();
    assert!(resident() < before + 12.0, "the endless line was kept");
    for name in ["victim", "forger"] {
        fixture.remove_sandbox(name);
    }
    let [victim, forger] = ["victim", "forger"].map(|name| fixture.stopped_trail(name));
    assert!(
        victim.of_type("gap").is_empty()
            && !json!([victim.events, forger.events])
                .to_string()
                .contains("forged")
    );
    assert_eq!(
        forger.summaries("gap", &["gap.reason", "gap.count"])[..4],
        ["bad_line 1"; 4]
    );
}
