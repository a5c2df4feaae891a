//! The tap relays every byte, masks secrets, and survives failures of the recording.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::harness::mcp::McpClient;
use crate::harness::{Fixture, RunExt, action, field_text, linux, send_signal, stderr, stdout};

tests! {
    secrets_reach_no_output,
    every_byte_passes_through_the_tap,
    a_tap_alone_keeps_its_own_trail,
    a_tap_finds_its_run_from_another_network_namespace,
    the_session_continues_when_recording_fails,
    the_session_continues_when_the_collector_stalls,
}

fn secrets_reach_no_output(fixture: &Fixture) {
    let action = || {
        let mut client = McpClient::start();
        client.call(
            "/bin/true --token Zq1flag https://bot:Zq2url@example.org/x -H 'Authorization: \
             Bearer Zq3header' kept",
        );
        client.send(
            json!({"command": r#"sh -c "/bin/true \"$1\""; touch "$1""#, "password": "Zq4 it's"}),
        );
        client.receive();
    };
    let output = fixture
        .sandtrail(&["run", "--follow", "--all", "--output", "lines", "--"])
        .args(action::argv(action))
        .assert_success();
    let stored = std::fs::read(field_text(&fixture.query(&["sandboxes"])[0], "trail")).unwrap();
    for place in [
        stderr(&output),
        fixture.read("lines"),
        String::from_utf8_lossy(&stored).into_owned(),
    ] {
        assert!(
            !["Zq1flag", "Zq2url", "Zq3header", "Zq4 it"]
                .iter()
                .any(|secret| place.contains(secret))
                && place.contains("kept")
        );
    }
    let masked = json!([
        "/bin/true",
        "--token",
        "[redacted]",
        "https://bot:[redacted]@example.org/x",
        "-H",
        "Authorization: Bearer [redacted]",
        "kept"
    ]);
    assert!(
        fixture
            .latest_trail()
            .of_type("process.exec")
            .iter()
            .any(|exec| exec["process"]["argv"] == masked)
    );
    assert_eq!(
        fixture.latest_trail().file_summaries(),
        ["open [redacted] write created"]
    );
}

fn every_byte_passes_through_the_tap(fixture: &Fixture) {
    let call = br#"{"id":1,"method":"tools/call","params":{"name":"echo"}}"#;
    let input = [
        b"banner \xff\r\n\n",
        &call[..],
        b"\r\n",
        &vec![b'x'; 20 << 20],
        b"\nhalf a li",
    ]
    .concat();
    let mut tap = fixture
        .sandtrail(&["mcp", "--", "sh", "-c", "cat; echo noise >&2; exit 5"])
        .stdin(Stdio::piped())
        .spawn_piped();
    let mut pipe = tap.stdin.take().unwrap();
    let sent = input.clone();
    std::thread::spawn(move || pipe.write_all(&sent));
    let output = tap.wait_with_output().unwrap();
    assert!(output.stdout == input);
    assert_eq!(
        (output.status.code(), stderr(&output)),
        (Some(5), "noise\n".into())
    );
    let trail = fixture.latest_trail();
    assert_eq!(
        trail.summaries("tool.end", &["tool.name", "tool.status"]),
        ["echo lost"]
    );
    assert_eq!(trail.summaries("gap", &["gap.reason"]), ["tap_dropped"; 2]);

    fixture
        .sandtrail(&["mcp", "--", "absent"])
        .assert_exit_code(127);
    let mut tap = fixture
        .sandtrail(&["mcp", "--", "sh", "-c", "sleep 600 & echo > ready; wait"])
        .stdin(Stdio::piped())
        .spawn_piped();
    fixture.wait_for_file("ready");
    send_signal(tap.id().into(), libc::SIGTERM);
    assert_eq!(tap.wait().unwrap().code(), Some(143));
}

fn a_tap_alone_keeps_its_own_trail(fixture: &Fixture) {
    McpClient::start_with(fixture.sandtrail(&[])).call("false");
    let trail = fixture.latest_trail();
    let fields = [
        "sandbox.name",
        "type",
        "coverage.mode",
        "tool.server",
        "tool.trust",
        "tool.status",
    ];
    let expected = [
        "shell sandbox.start logs",
        "shell tool.start shell host",
        "shell tool.end shell host error",
        "shell sandbox.stop logs",
    ];
    assert_eq!(trail.summaries("", &fields), expected);
    assert!(
        stdout(&fixture.sandtrail(&["calls", "shell"]).assert_success())
            .starts_with("mcp-1 sh (error after ")
    );
}

fn a_tap_finds_its_run_from_another_network_namespace(fixture: &Fixture) {
    let action = || {
        linux::unshare_network();
        McpClient::start().call("true");
    };
    // The socket's path is also too long for a socket address.
    let data = fixture.path(&"d".repeat(120));
    fixture
        .sandtrail(&["run", "--data-dir", &data, "--"])
        .args(action::argv(action))
        .assert_success();
    assert_eq!(fixture.query(&["calls", "--data-dir", &data]).len(), 1);
}

fn the_session_continues_when_recording_fails(fixture: &Fixture) {
    let mut tap = fixture.sandtrail(&["--data-dir", "/proc/nowhere"]);
    tap.stderr(std::fs::File::create(fixture.path("stderr")).unwrap());
    assert_eq!(McpClient::start_with(tap).call("true")["id"], 1);
    assert!(
        fixture
            .read("stderr")
            .contains("calls will not be recorded: cannot write to /proc/nowhere")
    );

    let action = || {
        let mut client = McpClient::start();
        client.call("echo > ready; until test -e killed; do sleep 0.02; done");
        client.call("echo > after");
    };
    let run = fixture
        .sandtrail(&["run", "--"])
        .args(action::argv(action))
        .spawn_piped();
    fixture.wait_for_file("ready");
    send_signal(fixture.collector_pid(), libc::SIGKILL);
    fixture.write("killed", "");
    let output = run.wait_with_output().unwrap();
    assert!(
        output.status.success()
            && fixture.read("after") == "\n"
            && stderr(&output).contains("counts may be too low")
    );
    assert!(fixture.run_cgroups().is_empty());
}

fn the_session_continues_when_the_collector_stalls(fixture: &Fixture) {
    let action = || {
        let mut client = McpClient::start();
        client.call("echo > ready; until test -e stopped; do sleep 0.02; done");
        for _ in 0..80 {
            client.send(json!({"padding": "x".repeat(100_000)}));
            client.receive();
        }
        client.call("echo > flooded; until test -e continued; do sleep 0.02; done");
    };
    let mut run = fixture
        .sandtrail(&["run", "--"])
        .args(action::argv(action))
        .spawn_piped();
    fixture.wait_for_file("ready");
    send_signal(fixture.collector_pid(), libc::SIGSTOP);
    fixture.write("stopped", "");
    fixture.wait_for_file("flooded");
    send_signal(fixture.collector_pid(), libc::SIGCONT);
    fixture.write("continued", "");
    assert!(run.wait().unwrap().success());
    let trail = fixture.latest_trail();
    let dropped: usize = trail
        .summaries("gap", &["gap.count"])
        .iter()
        .map(|count| count.parse::<usize>().unwrap())
        .sum();
    assert!(dropped > 0);
    assert_eq!(trail.of_type("tool.start").len() + dropped, 82);
}
