//! The MCP bridge, and policy on it and on the tap.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::http::{HttpConnection, HttpMessage, ServerProcess};
use crate::harness::{
    Fixture, RunExt, action, env_path, field_text, mcp, stderr, stdout, test_program, wait_until,
};

tests! {
    the_official_client_works_with_both_protocol_revisions ["E2E_MCP"],
    clients_that_use_the_same_ids_get_their_own_answers,
    a_tool_is_denied_unless_it_is_allowed,
    the_tap_enforces_only_when_given_a_rule,
    stateless_headers_must_match_and_a_disconnect_cancels_the_call,
    a_crashed_server_is_restarted_and_its_open_calls_fail,
    calls_and_server_processes_are_recorded_in_the_named_sandbox,
    picks_the_first_free_port_and_reports_a_missing_server,
    a_server_request_never_reaches_the_wrong_client,
    attaches_to_a_sandbox_that_starts_after_the_first_client,
    the_server_does_not_outlive_a_killed_bridge,
    a_server_that_does_not_read_costs_bounded_memory,
    its_guards_hold,
}

fn command(fixture: &Fixture, options: &[&str], server: fn()) -> Command {
    let mut bridge = fixture.sandtrail(
        &[
            &["mcp", "--name", "shell", "--listen", "0"],
            options,
            &["--"],
        ]
        .concat(),
    );
    bridge.args(action::argv(server));
    bridge
}

fn bridge(fixture: &Fixture, options: &[&str], server: fn()) -> ServerProcess {
    ServerProcess::start(&mut command(fixture, options, server))
}

fn call(id: impl Into<Value>, tool: &str, command: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id.into(), "method": "tools/call", "params": {"name": tool, "arguments": {"command": command}}})
}

fn post_json(bridge: &ServerProcess, message: &Value) -> Value {
    bridge
        .connect()
        .post("", &[], format!("{message:#}").as_bytes())
        .json()
}

/// Keeps every line that it is sent, lists three tools, and answers all but a call to `wait`. A call to `crash` ends it.
fn logging_server() {
    use std::io::Write;
    for line in std::io::stdin().lines().map(Result::unwrap) {
        writeln!(
            std::fs::File::options()
                .create(true)
                .append(true)
                .open("heard")
                .unwrap(),
            "{line}"
        )
        .unwrap();
        let message: Value = line.parse().unwrap();
        for request in message
            .as_array()
            .cloned()
            .unwrap_or(vec![message])
            .iter()
            .filter(|it| !it["id"].is_null())
        {
            match request["params"]["name"].as_str() {
                Some("crash") => std::process::exit(3),
                Some("wait") => {}
                _ => println!(
                    "{}",
                    json!({"id": request["id"], "result": {"tools": [{"name": "git_log"}, {"name": "git_push"}, {"name": "rm"}]}})
                ),
            }
        }
    }
}

fn the_official_client_works_with_both_protocol_revisions(fixture: &Fixture) {
    let peer = [
        env_path("E2E_MCP").join("bin/python"),
        test_program("bridge_peers.py"),
    ];
    for (mode, revision) in [("legacy", "2025-11-25"), ("auto", "2026-07-28")] {
        let bridge = ServerProcess::start(
            fixture
                .sandtrail(&["mcp", "--listen", "0", "--allow", "add", "--"])
                .args(&peer)
                .arg("serve"),
        );
        for _ in 0..2 {
            assert_eq!(
                stdout(
                    &fixture
                        .command(&peer)
                        .args([&bridge.url, mode])
                        .assert_success()
                ),
                format!("{revision} add 1 2 3 4 5 6 7 8 8\n")
            );
        }
        bridge.stop();
        assert_eq!(
            fixture.latest_trail().summaries(
                "tool.end",
                &["tool.server", "tool.name", "tool.status", "tool.trust"]
            ),
            ["sums add ok host"; 16]
        );
    }
}

fn clients_that_use_the_same_ids_get_their_own_answers(fixture: &Fixture) {
    let bridge = bridge(fixture, &["--allow", "*"], mcp::server);
    // None can end until all have begun.
    let script = |n: usize| {
        format!(
            "touch began-{n}; until test $(ls began-* | wc -l) = 32; do sleep 0.05; done; exit {}",
            n % 2
        )
    };
    let mut clients: Vec<_> = (0..32).map(|_| bridge.connect()).collect();
    for (n, client) in clients.iter_mut().enumerate() {
        client.send(
            "POST",
            "",
            &[],
            call("same", "sh", &script(n)).to_string().as_bytes(),
        );
    }
    for (n, client) in clients.iter_mut().enumerate() {
        assert_eq!(
            HttpMessage::read(&mut client.stream).json(),
            json!({"id": "same", "result": {"isError": n % 2 == 1}})
        );
    }
    assert_eq!(
        bridge
            .connect()
            .post("", &[], br#"{"method":"notifications/initialized"}"#)
            .status(),
        202
    );
    assert_eq!(
        bridge
            .connect()
            .post("", &["Mcp-Session-Id: unknown"], b"{}")
            .status(),
        404
    );
}

const RULES: [&str; 4] = ["--allow", "git_*", "--deny", "*_push"];

fn check_denials(fixture: &Fixture, answers: &[Value]) {
    let outcome = |answer: &Value| {
        format!(
            "{} {}{}",
            answer["id"],
            field_text(answer, "error.code"),
            field_text(answer, "result.tools")
        )
    };
    let mut outcomes: Vec<_> = answers
        .iter()
        .flat_map(|it| it.as_array().cloned().unwrap_or(vec![it.clone()]))
        .map(|it| outcome(&it))
        .collect();
    outcomes.sort();
    assert_eq!(
        outcomes,
        [
            r#"1 [{"name":"git_log"}]"#,
            "2 -32001",
            "3 -32001",
            r#"4 [{"name":"git_log"}]"#,
            "5 -32600",
            "null -32700"
        ]
    );
    assert!(
        fixture.read("heard").lines().count() == 2
            && !fixture.read("heard").contains("rm")
            && !fixture.read("heard").contains("push")
    );
    let trail = fixture.latest_trail();
    let decisions = [
        "deny --deny *_push git_push",
        "deny default rm",
        "deny unreadable",
        "deny unreadable",
    ];
    assert_eq!(
        trail.summaries(
            "policy.decision",
            &["policy.action", "policy.rule", "tool.name"]
        ),
        decisions
    );
    assert_eq!(
        trail
            .summaries("tool.end", &["tool.status"])
            .iter()
            .filter(|status| *status == "denied")
            .count(),
        2
    );
}

fn forbidden_messages() -> [String; 5] {
    [
        json!({"id": 1, "method": "tools/list"}).to_string(),
        call(2, "git_push", "").to_string(),
        json!([call(3, "rm", ""), call(4, "git_log", "")]).to_string(),
        r#"{"id":5,"method":"tools/call","params":{"name":"rm","name":"git_log"}}"#.into(),
        r#"{"id":6,"method":"tools/call","params":{"name":"rm","n":NaN}}"#.into(),
    ]
}

fn a_tool_is_denied_unless_it_is_allowed(fixture: &Fixture) {
    let closed = bridge(fixture, &[], logging_server);
    assert_eq!(
        post_json(&closed, &call(1, "git_log", ""))["error"]["data"]["tool"],
        "git_log"
    );
    assert!(closed.stop().contains("every tool is denied"));

    let bridge = bridge(fixture, &RULES, logging_server);
    let answers = forbidden_messages()
        .map(|message| bridge.connect().post("", &[], message.as_bytes()).json());
    bridge.stop();
    check_denials(fixture, &answers);
}

fn the_tap_enforces_only_when_given_a_rule(fixture: &Fixture) {
    let tap = |options: &[&str], input: &str| {
        stdout(
            &fixture
                .sandtrail(&["mcp"])
                .args(options)
                .arg("--")
                .args(action::argv(logging_server))
                .output_with_stdin(input.as_bytes()),
        )
    };
    let answers: Vec<Value> = tap(&RULES, &forbidden_messages().join("\n"))
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    check_denials(fixture, &answers);
    assert!(tap(&[], &call(1, "rm", "").to_string()).contains("git_push"));
    assert!(!tap(&["--deny", "git_*"], &call(1, "rm", "").to_string()).contains("git_"));
}

fn stateless_headers_must_match_and_a_disconnect_cancels_the_call(fixture: &Fixture) {
    let bridge = bridge(fixture, &["--allow", "*"], logging_server);
    let mut request = call(7, "wait", "");
    request["params"]["_meta"] = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    let headers = |name: &'static str| {
        [
            "MCP-Protocol-Version: 2026-07-28",
            "Mcp-Method: tools/call",
            name,
        ]
    };
    let refusal = bridge.connect().post(
        "",
        &headers("Mcp-Name: harmless"),
        request.to_string().as_bytes(),
    );
    assert_eq!(
        (refusal.status(), &refusal.json()["error"]["code"]),
        (400, &json!(-32020))
    );
    let mut client = bridge.connect();
    client.send(
        "POST",
        "",
        &headers("Mcp-Name: =?base64?d2FpdA==?="),
        request.to_string().as_bytes(),
    );
    fixture.wait_for_file("heard");
    drop(client);
    wait_until("the cancellation", || {
        fixture.read("heard").contains("notifications/cancelled")
    });
    bridge.stop();
    assert_eq!(
        fixture
            .latest_trail()
            .summaries("tool.end", &["tool.status"]),
        ["cancelled"]
    );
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
        HttpConnection::open("http://127.0.0.1:9177/mcp").post(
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
            "9177",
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
            .find(|it| it["net"]["port"] == 9177)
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
    let script = "$SANDTRAIL mcp --listen -- cat > first & until test -s first; do sleep 0.02; done; $SANDTRAIL mcp --listen -- absent; echo $?; cat first";
    let in_own_network = action::argv(|| {
        action::unshare_network();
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

fn its_guards_hold(fixture: &Fixture) {
    crate::proxy::check_guards(&|options| command(fixture, options, mcp::server), "/mcp");
}

fn a_server_request_never_reaches_the_wrong_client(fixture: &Fixture) {
    let server =
        r#"read a; echo > one; read b; echo '{"id":9,"method":"elicitation/create"}'; cat > heard"#;
    let bridge = ServerProcess::start(&mut fixture.sandtrail(&[
        "mcp", "--listen", "0", "--allow", "*", "--", "sh", "-c", server,
    ]));
    let mut clients = [bridge.connect(), bridge.connect()];
    for client in &mut clients {
        client.send(
            "POST",
            "",
            &["Accept: text/event-stream"],
            call(1, "a", "").to_string().as_bytes(),
        );
        fixture.wait_for_file("one");
    }
    assert!(fixture.wait_for_file("heard").contains("cannot tell whose"));
    let cancel = br#"{"method":"notifications/cancelled","params":{"requestId":1}}"#;
    bridge.connect().post("", &[], cancel);
    bridge.connect().post("", &[], br#"{"method":"last"}"#);
    wait_until("the last message", || {
        fixture.read("heard").contains("last")
    });
    assert!(!fixture.read("heard").contains("cancelled"));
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

fn a_server_that_does_not_read_costs_bounded_memory(fixture: &Fixture) {
    let bridge = ServerProcess::start(
        &mut fixture.sandtrail(&["mcp", "--listen", "0", "--", "sleep", "100"]),
    );
    let large = json!({"method": "note", "params": {"text": "x".repeat(33 << 20)}}).to_string();
    assert_eq!(
        [(); 3].map(|()| bridge.connect().post("", &[], large.as_bytes()).status()),
        [202, 202, 503]
    );
}
