//! Starting and stopping the bridge and its server, and attaching to a sandbox.

use serde_json::json;

use super::{bridge, call, logging_server, post_json};
use crate::harness::http::{HttpConnection, HttpMessage, ServerProcess};
use crate::harness::{Fixture, RunExt, action, field_text, linux, mcp, stderr, stdout, wait_until};

tests! {
    a_crashed_server_is_restarted_and_its_open_calls_fail,
    calls_and_server_processes_are_recorded_in_the_named_sandbox,
    picks_the_first_free_port_and_reports_a_missing_server,
    attaches_to_a_sandbox_that_starts_after_the_first_client,
    the_server_does_not_outlive_a_killed_bridge,
}

fn a_crashed_server_is_restarted_and_its_open_calls_fail(fixture: &Fixture) {
    let bridge = bridge(fixture, &["--allow", "*"], logging_server);
    post_json(&bridge, &json!({"id": 0, "method": "initialize"}));
    let mut waiting = bridge.connect();
    waiting.send("POST", "", &[], call(1, "wait", "").to_string().as_bytes());
    wait_until("the call", || fixture.read("heard").contains("wait"));
    assert_eq!(
        post_json(&bridge, &call(2, "crash", ""))["error"]["message"],
        "the server exited with 3"
    );
    assert_eq!(
        HttpMessage::read(&mut waiting.stream).json()["error"]["code"],
        -32603
    );
    assert!(post_json(&bridge, &call(3, "git_log", ""))["result"].is_object());
    assert!(bridge.stop().contains("starting it again in"));
    let methods: Vec<_> = fixture
        .read("heard")
        .lines()
        .map(|line| field_text(&line.parse().unwrap(), "method"))
        .collect();
    assert_eq!(
        methods[3..],
        ["initialize", "notifications/initialized", "tools/call"]
    );
    let trail = fixture.latest_trail();
    assert_eq!(
        trail.summaries("health", &["health.part", "health.state", "health.reason"]),
        ["server shell degraded it exited with 3", "server shell ok"]
    );
    assert_eq!(
        trail.summaries("tool.end", &["tool.status"]),
        ["error", "error", "ok"]
    );
}

fn calls_and_server_processes_are_recorded_in_the_named_sandbox(fixture: &Fixture) {
    let client = action::script(|| {
        let call = call(1, "sh", "echo $CREDENTIAL$SANDTRAIL_TOKEN > made");
        HttpConnection::open("http://127.0.0.1:8477/mcp").post(
            "",
            &["Authorization: Bearer sesame"],
            call.to_string().as_bytes(),
        );
    });
    for has_daemon in [false, true] {
        let _daemon = has_daemon.then(|| fixture.start_daemon(&[]));
        let mut bridge = fixture.sandtrail(&[
            "mcp",
            "--listen",
            "8477",
            "--allow",
            "sh",
            "--sandbox",
            "dune",
            "--",
        ]);
        let bridge = ServerProcess::start(
            bridge
                .args(action::argv(mcp::server))
                .env("CREDENTIAL", "hosts")
                .env("SANDTRAIL_TOKEN", "sesame"),
        );
        if has_daemon {
            fixture.sandbox_shell("dune", &client).assert_success();
            fixture.remove_sandbox("dune");
        } else {
            fixture
                .run_script(&["--name", "dune"], &client)
                .assert_success();
        }
        let ended = bridge.process.wait_with_output().unwrap();
        assert!(
            ended.status.success() && stderr(&ended).contains("the sandbox has ended"),
            "{ended:?}"
        );
        let trail = fixture.stopped_trail("dune");
        assert_eq!(
            (
                fixture.read("made"),
                trail.summaries("tool.end", &["tool.call", "tool.trust"])
            ),
            ("hosts\n".into(), vec!["mcp-1 host".into()])
        );
        let connect = trail
            .of_type("net.connect")
            .into_iter()
            .find(|it| it["net"]["port"] == 8477)
            .unwrap();
        let causes = [trail.work_dir_events()[0], connect]
            .map(|event| trail.summarize(&event["cause"], &["call", "evidence"]));
        assert_eq!(causes, ["mcp-1 argv", "mcp-1 bridge"]);
        wait_until("the server's cgroup to go", || {
            fixture.run_cgroups().is_empty()
        });
    }
}

fn picks_the_first_free_port_and_reports_a_missing_server(fixture: &Fixture) {
    let script = "$SANDTRAIL mcp --listen -- cat > first & until test -s first; do sleep 0.02; \
        done; $SANDTRAIL mcp --listen -- absent; echo $?; cat first";
    let in_own_network = action::argv(|| {
        linux::unshare_network();
        action::exec_remaining_args();
    });
    let output = fixture
        .command(in_own_network)
        .args(["sh", "-c", &format!("exec 2> said; {script}; kill $!")])
        .assert_success();
    assert_eq!(
        stdout(&output),
        "http://127.0.0.1:9101/mcp\n127\nhttp://127.0.0.1:9100/mcp\n"
    );
    assert!(fixture.read("said").contains("cannot run absent"));
}

fn attaches_to_a_sandbox_that_starts_after_the_first_client(fixture: &Fixture) {
    let bridge = bridge(fixture, &["--sandbox", "dune"], logging_server);
    post_json(&bridge, &json!({"id": 1, "method": "ping"}));
    fixture
        .run_script(&["--name", "dune"], "sleep 2")
        .assert_success();
    assert!(stderr(&bridge.process.wait_with_output().unwrap()).contains("the sandbox has ended"));
}

fn the_server_does_not_outlive_a_killed_bridge(fixture: &Fixture) {
    let mut bridge = ServerProcess::start(&mut fixture.sandtrail(&[
        "mcp",
        "--listen",
        "0",
        "--",
        "sh",
        "-c",
        "echo $$ > pid; exec sleep 100",
    ]));
    let program = format!("/proc/{}/exe", fixture.wait_for_file("pid"));
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert!(std::fs::exists(&program).unwrap());
    bridge.process.kill().unwrap();
    bridge.process.wait().unwrap();
    wait_until("the server to end", || {
        std::fs::read_link(&program).is_err()
    });
}
