//! The tap, and the causes that its calls give.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::harness::mcp::McpClient;
use crate::harness::{
    Fixture, RunExt, action, env_path, field_text, send_signal, stderr, stdout, test_program,
};

tests! {
    a_real_client_and_server_give_each_git_its_call ["E2E_MCP", "git"],
    overlapping_commands_get_their_own_calls,
    a_daemons_later_write_belongs_to_the_call_that_started_it,
    secrets_reach_no_output,
    every_byte_passes_through_the_tap,
    a_tap_alone_keeps_its_own_trail,
    a_tap_finds_its_run_from_another_network_namespace,
    the_session_continues_when_recording_fails,
    the_session_continues_when_the_collector_stalls,
}

fn a_real_client_and_server_give_each_git_its_call(fixture: &Fixture) {
    let setup = "for r in one two; do git init -q $r; git -C $r -c user.name=t -c user.email=t@t commit -q --allow-empty -m t; done; echo > one/new";
    fixture.command(["sh", "-ec", setup]).assert_success();
    let mut outsider = fixture
        .command(["sh", "-c", "while :; do echo > outside; /bin/true; done"])
        .spawn_piped();
    let tools = env_path("E2E_MCP").join("bin");
    let mut run = fixture.sandtrail(&["run", "--require-kernel", "--"]);
    run.args([
        tools.join("python"),
        test_program("git_client.py"),
        env_path("E2E_SANDTRAIL"),
        tools.join("mcp-server-git"),
    ]);
    let rotel = crate::harness::rotel::Rotel::start(fixture);
    run.args([fixture.path("one"), fixture.path("two")])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &rotel.url)
        .assert_success();
    outsider.kill().unwrap();
    outsider.wait().unwrap();

    let trail = fixture.latest_trail();
    let ends = [
        "mcp-1 git_status ok",
        "mcp-2 git_add ok",
        "mcp-3 git_create_branch ok",
        "mcp-4 git_checkout ok",
        "mcp-5 git_checkout error",
    ];
    assert_eq!(
        trail.summaries("tool.end", &["tool.call", "tool.name", "tool.status"]),
        ends
    );
    let subcommands = trail.of_type("process.exec").into_iter().filter(|exec| {
        exec["error"].is_null() && field_text(exec, "process.exe").ends_with("/git")
    });
    let mut by_call: Vec<_> = subcommands
        .map(|exec| {
            format!(
                "{} {}",
                exec["process"]["argv"][1].as_str().unwrap(),
                trail.summarize(exec, &["cause.call", "cause.reason"])
            )
        })
        .collect();
    by_call.retain(|line| !line.starts_with("cat-file") && line != "version harness");
    assert_eq!(
        by_call,
        [
            "status mcp-1",
            "ls-files mcp-2",
            "add mcp-2",
            "ls-files mcp-2",
            "checkout mcp-4"
        ]
    );

    let changes: Vec<_> = trail
        .work_dir_events()
        .into_iter()
        .filter(|event| event["file"]["access"] != "read" && event["error"].is_null())
        .collect();
    let changes: Vec<_> = changes
        .into_iter()
        .map(|event| trail.summarize(event, &["cause.call", "type", "file.path"]))
        .collect();
    for expected in [
        "mcp-2 file.rename one/.git/index.lock",
        "mcp-3 file.rename two/.git/refs/heads/topic.lock",
        "mcp-4 file.rename two/.git/HEAD.lock",
    ] {
        assert!(
            changes.iter().any(|change| change == expected),
            "{expected} is not in {changes:#?}"
        );
    }
    let is_in_its_repository = |change: &String| {
        change.contains(if change[..5] < *"mcp-3" {
            " one/"
        } else {
            " two/"
        })
    };
    assert!(
        changes
            .iter()
            .all(|change| change.starts_with("mcp-") && is_in_its_repository(change)),
        "{changes:#?}"
    );
    let is_outsiders = |event: &serde_json::Value| {
        event["process"]["pid"] == outsider.id() || event.to_string().contains("/outside")
    };
    assert!(fixture.work_dir.join("outside").exists() && !trail.events.iter().any(is_outsiders));

    let shown = fixture.query(&["events"]);
    let records = rotel.records(shown.len());
    for event in shown {
        let uid = format!("{}-{}", field_text(&event, "sandbox.id"), event["seq"]);
        let record = records
            .iter()
            .find(|record| record["log.record.uid"] == uid)
            .unwrap();
        assert_eq!(
            record["EventName"],
            format!("sandtrail.{}", field_text(&event, "type"))
        );
        let call = field_text(&event, "cause.call") + &field_text(&event, "tool.call");
        assert_eq!(
            record
                .get("gen_ai.tool.call.id")
                .cloned()
                .unwrap_or_default(),
            call
        );
    }
}

fn overlapping_commands_get_their_own_calls(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let mut client = McpClient::start();
        // None ends until all have begun.
        for n in 1..=8 { client.send(json!({"command": format!("touch {n}; until test $(ls | wc -l) = 8; do sleep 0.05; done")})); }
        for _ in 1..=8 { client.receive(); }
    });
    let mut found: Vec<_> = trail
        .work_dir_events()
        .into_iter()
        .map(|event| trail.summarize(event, &["file.path", "cause.call", "cause.certainty"]))
        .collect();
    found.sort();
    assert_eq!(
        found,
        (1..=8)
            .map(|n| format!("{n} mcp-{n} exact"))
            .collect::<Vec<_>>()
    );
    let call = &fixture.query(&[
        "calls",
        &field_text(&trail.events[0], "sandbox.id"),
        "mcp-3",
    ])[0];
    assert_eq!(
        (&call["effects"]["wrote"], &call["status"], &call["tool"]),
        (&json!([fixture.path("3")]), &json!("ok"), &json!("sh"))
    );
    assert_eq!(&fixture.query(&["calls", "mcp-3"])[0], call);
    assert!(
        fixture.query(&["events", "--type", "net"]).is_empty(),
        "the tap's own connection is routine"
    );
    assert_eq!(
        fixture
            .query(&["events", "--call", "mcp-3", "--path", "*/work/?"])
            .len(),
        1
    );
}

fn a_daemons_later_write_belongs_to_the_call_that_started_it(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let mut client = McpClient::start();
        client.call("(setsid sh -c 'until test -e second; do sleep 0.02; done; echo > late' &)");
        client.call("echo > second; until test -e late; do sleep 0.02; done");
    });
    let fields = [
        "file.path",
        "cause.call",
        "cause.certainty",
        "cause.after_return",
    ];
    let found: Vec<_> = trail
        .work_dir_events()
        .into_iter()
        .map(|event| trail.summarize(event, &fields))
        .collect();
    assert_eq!(
        found,
        ["second mcp-2 exact", "late mcp-1 exact after_return"]
    );
}

fn secrets_reach_no_output(fixture: &Fixture) {
    let action = || {
        let mut client = McpClient::start();
        client.call(
            "/bin/true --token Zq1flag https://bot:Zq2url@example.org/x -H 'Authorization: Bearer Zq3header' kept",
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
        action::unshare_network();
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
