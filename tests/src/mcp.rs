//! The tap, and the causes that its calls give.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::harness::mcp::Client;
use crate::harness::{Scene, SpawnExt, act, given, program, signal, stderr, stdout, text};

tests! {
    a_real_client_and_server_give_each_git_its_call ["E2E_MCP", "git"],
    overlapping_commands_are_told_apart,
    a_daemons_later_write_belongs_to_the_call_that_started_it,
    secrets_reach_no_output,
    every_byte_passes_through_the_tap,
    a_tap_alone_keeps_its_own_trail,
    a_tap_finds_its_run_from_another_network_namespace,
    the_session_goes_on_when_recording_fails,
    the_session_goes_on_when_the_collector_stalls,
}

fn a_real_client_and_server_give_each_git_its_call(scene: &Scene) {
    let setup = "for r in one two; do git init -q $r; git -C $r -c user.name=t -c user.email=t@t commit -q --allow-empty -m t; done; echo > one/new";
    scene.command(["sh", "-ec", setup]).succeed();
    let mut outsider = scene
        .command(["sh", "-c", "while :; do echo > outside; /bin/true; done"])
        .start();
    let tools = given("E2E_MCP").join("bin");
    let mut run = scene.sandtrail(&["run", "--require-kernel", "--"]);
    run.args([
        tools.join("python"),
        program("git_client.py"),
        given("E2E_SANDTRAIL"),
        tools.join("mcp-server-git"),
    ]);
    let rotel = crate::harness::rotel::Rotel::start(scene);
    run.args([scene.path("one"), scene.path("two")])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &rotel.url)
        .succeed();
    outsider.kill().unwrap();
    outsider.wait().unwrap();

    let trail = scene.trail();
    let ends = [
        "mcp-1 git_status ok",
        "mcp-2 git_add ok",
        "mcp-3 git_create_branch ok",
        "mcp-4 git_checkout ok",
        "mcp-5 git_checkout error",
    ];
    assert_eq!(
        trail.list("tool.end", &["tool.call", "tool.name", "tool.status"]),
        ends
    );
    let subcommands = trail
        .of("process.exec")
        .into_iter()
        .filter(|exec| exec["error"].is_null() && text(exec, "process.exe").ends_with("/git"));
    let mut by_call: Vec<_> = subcommands
        .map(|exec| {
            format!(
                "{} {}",
                exec["process"]["argv"][1].as_str().unwrap(),
                trail.brief(exec, &["cause.call", "cause.reason"])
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
        .in_work()
        .into_iter()
        .filter(|event| event["file"]["access"] != "read" && event["error"].is_null())
        .collect();
    let changes: Vec<_> = changes
        .into_iter()
        .map(|event| trail.brief(event, &["cause.call", "type", "file.path"]))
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
    assert!(scene.work.join("outside").exists() && !trail.events.iter().any(is_outsiders));

    let shown = scene.json(&["events"]);
    let records = rotel.records(shown.len());
    for event in shown {
        let uid = format!("{}-{}", text(&event, "sandbox.id"), event["seq"]);
        let record = records
            .iter()
            .find(|record| record["log.record.uid"] == uid)
            .unwrap();
        assert_eq!(
            record["EventName"],
            format!("sandtrail.{}", text(&event, "type"))
        );
        let call = text(&event, "cause.call") + &text(&event, "tool.call");
        assert_eq!(
            record
                .get("gen_ai.tool.call.id")
                .cloned()
                .unwrap_or_default(),
            call
        );
    }
}

fn overlapping_commands_are_told_apart(scene: &Scene) {
    let trail = scene.record(|| {
        let mut client = Client::start();
        // None ends until all have begun.
        for n in 1..=8 { client.send(json!({"command": format!("touch {n}; until test $(ls | wc -l) = 8; do sleep 0.05; done")})); }
        for _ in 1..=8 { client.answer(); }
    });
    let mut found: Vec<_> = trail
        .in_work()
        .into_iter()
        .map(|event| trail.brief(event, &["file.path", "cause.call", "cause.certainty"]))
        .collect();
    found.sort();
    assert_eq!(
        found,
        (1..=8)
            .map(|n| format!("{n} mcp-{n} exact"))
            .collect::<Vec<_>>()
    );
    let call = &scene.json(&["calls", &text(&trail.events[0], "sandbox.id"), "mcp-3"])[0];
    assert_eq!(
        (&call["effects"]["wrote"], &call["status"], &call["tool"]),
        (&json!([scene.path("3")]), &json!("ok"), &json!("sh"))
    );
    assert_eq!(&scene.json(&["calls", "mcp-3"])[0], call);
    assert!(
        scene.json(&["events", "--type", "net"]).is_empty(),
        "the tap's own connection is routine"
    );
    assert_eq!(
        scene
            .json(&["events", "--call", "mcp-3", "--path", "*/work/?"])
            .len(),
        1
    );
}

fn a_daemons_later_write_belongs_to_the_call_that_started_it(scene: &Scene) {
    let trail = scene.record(|| {
        let mut client = Client::start();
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
        .in_work()
        .into_iter()
        .map(|event| trail.brief(event, &fields))
        .collect();
    assert_eq!(
        found,
        ["second mcp-2 exact", "late mcp-1 exact after_return"]
    );
}

fn secrets_reach_no_output(scene: &Scene) {
    let act = || {
        let mut client = Client::start();
        client.call(
            "/bin/true --token Zq1flag https://bot:Zq2url@example.org/x -H 'Authorization: Bearer Zq3header' kept",
        );
        client.send(
            json!({"command": r#"sh -c "/bin/true \"$1\""; touch "$1""#, "password": "Zq4 it's"}),
        );
        client.answer();
    };
    let output = scene
        .sandtrail(&["run", "--follow", "--all", "--output", "lines", "--"])
        .args(act::argv(act))
        .succeed();
    let stored = std::fs::read(text(&scene.json(&["sandboxes"])[0], "trail")).unwrap();
    for place in [
        stderr(&output),
        scene.read("lines"),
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
        scene
            .trail()
            .of("process.exec")
            .iter()
            .any(|exec| exec["process"]["argv"] == masked)
    );
    assert_eq!(scene.trail().files(), ["open [redacted] write created"]);
}

fn every_byte_passes_through_the_tap(scene: &Scene) {
    let call = br#"{"id":1,"method":"tools/call","params":{"name":"echo"}}"#;
    let input = [
        b"banner \xff\r\n\n",
        &call[..],
        b"\r\n",
        &vec![b'x'; 20 << 20],
        b"\nhalf a li",
    ]
    .concat();
    let mut tap = scene
        .sandtrail(&["mcp", "--", "sh", "-c", "cat; echo noise >&2; exit 5"])
        .stdin(Stdio::piped())
        .start();
    let mut pipe = tap.stdin.take().unwrap();
    let sent = input.clone();
    std::thread::spawn(move || pipe.write_all(&sent));
    let output = tap.wait_with_output().unwrap();
    assert!(output.stdout == input);
    assert_eq!(
        (output.status.code(), stderr(&output)),
        (Some(5), "noise\n".into())
    );
    let trail = scene.trail();
    assert_eq!(
        trail.list("tool.end", &["tool.name", "tool.status"]),
        ["echo lost"]
    );
    assert_eq!(trail.list("gap", &["gap.reason"]), ["tap_dropped"; 2]);

    scene.sandtrail(&["mcp", "--", "absent"]).exit_with(127);
    let mut tap = scene
        .sandtrail(&["mcp", "--", "sh", "-c", "sleep 600 & echo > ready; wait"])
        .stdin(Stdio::piped())
        .start();
    scene.await_file("ready");
    signal(tap.id().into(), libc::SIGTERM);
    assert_eq!(tap.wait().unwrap().code(), Some(143));
}

fn a_tap_alone_keeps_its_own_trail(scene: &Scene) {
    Client::start_as(scene.sandtrail(&[])).call("false");
    let trail = scene.trail();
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
    assert_eq!(trail.list("", &fields), expected);
    assert!(
        stdout(&scene.sandtrail(&["calls", "shell"]).succeed())
            .starts_with("mcp-1 sh (error after ")
    );
}

fn a_tap_finds_its_run_from_another_network_namespace(scene: &Scene) {
    let act = || {
        act::own_network();
        Client::start().call("true");
    };
    // The socket's path is also too long for a socket address.
    let data = scene.path(&"d".repeat(120));
    scene
        .sandtrail(&["run", "--data-dir", &data, "--"])
        .args(act::argv(act))
        .succeed();
    assert_eq!(scene.json(&["calls", "--data-dir", &data]).len(), 1);
}

fn the_session_goes_on_when_recording_fails(scene: &Scene) {
    let mut tap = scene.sandtrail(&["--data-dir", "/proc/nowhere"]);
    tap.stderr(std::fs::File::create(scene.path("stderr")).unwrap());
    assert_eq!(Client::start_as(tap).call("true")["id"], 1);
    assert!(
        scene
            .read("stderr")
            .contains("calls will not be recorded: cannot write to /proc/nowhere")
    );

    let act = || {
        let mut client = Client::start();
        client.call("echo > ready; until test -e killed; do sleep 0.02; done");
        client.call("echo > after");
    };
    let run = scene.sandtrail(&["run", "--"]).args(act::argv(act)).start();
    scene.await_file("ready");
    signal(scene.collector(), libc::SIGKILL);
    scene.write("killed", "");
    let output = run.wait_with_output().unwrap();
    assert!(
        output.status.success()
            && scene.read("after") == "\n"
            && stderr(&output).contains("counts may be too low")
    );
    assert!(scene.run_cgroups().is_empty());
}

fn the_session_goes_on_when_the_collector_stalls(scene: &Scene) {
    let act = || {
        let mut client = Client::start();
        client.call("echo > ready; until test -e stopped; do sleep 0.02; done");
        for _ in 0..80 {
            client.send(json!({"padding": "x".repeat(100_000)}));
            client.answer();
        }
        client.call("echo > flooded; until test -e continued; do sleep 0.02; done");
    };
    let mut run = scene.sandtrail(&["run", "--"]).args(act::argv(act)).start();
    scene.await_file("ready");
    signal(scene.collector(), libc::SIGSTOP);
    scene.write("stopped", "");
    scene.await_file("flooded");
    signal(scene.collector(), libc::SIGCONT);
    scene.write("continued", "");
    assert!(run.wait().unwrap().success());
    let trail = scene.trail();
    let dropped: usize = trail
        .list("gap", &["gap.count"])
        .iter()
        .map(|count| count.parse::<usize>().unwrap())
        .sum();
    assert!(dropped > 0);
    assert_eq!(trail.of("tool.start").len() + dropped, 82);
}
