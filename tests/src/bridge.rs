//! The MCP bridge, and policy on it and on the tap.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::http::{Connection, Listener, Message};
use crate::harness::{Scene, SpawnExt, act, eventually, given, mcp, program, stderr, stdout, text};

tests! {
    the_official_client_works_in_both_eras ["E2E_MCP"],
    clients_that_use_the_same_ids_get_their_own_answers,
    a_tool_is_denied_unless_it_is_allowed,
    the_tap_enforces_only_when_given_a_rule,
    stateless_headers_must_agree_and_leaving_cancels,
    a_crashed_server_is_restarted_and_its_open_calls_fail,
    its_calls_and_processes_are_filed_under_its_sandbox,
    it_takes_the_first_free_port_and_names_a_server_that_is_not_there,
    a_servers_question_goes_to_no_client_but_its_own,
    a_sandbox_that_comes_after_a_client_is_still_joined,
    the_server_does_not_outlive_a_killed_bridge,
    a_server_that_does_not_read_costs_bounded_memory,
    its_guards_hold,
}

fn command(scene: &Scene, options: &[&str], server: fn()) -> Command {
    let mut bridge = scene.sandtrail(
        &[
            &["mcp", "--name", "shell", "--listen", "0"],
            options,
            &["--"],
        ]
        .concat(),
    );
    bridge.args(act::argv(server));
    bridge
}

fn bridge(scene: &Scene, options: &[&str], server: fn()) -> Listener {
    Listener::start(&mut command(scene, options, server))
}

fn call(id: impl Into<Value>, tool: &str, command: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id.into(), "method": "tools/call", "params": {"name": tool, "arguments": {"command": command}}})
}

fn ask(bridge: &Listener, message: &Value) -> Value {
    bridge
        .connect()
        .post("", &[], format!("{message:#}").as_bytes())
        .json()
}

/// Keeps every line that it is sent, lists three tools, and answers all but a call to `wait`. A call to `crash` ends it.
fn noting_server() {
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

fn the_official_client_works_in_both_eras(scene: &Scene) {
    let peer = [
        given("E2E_MCP").join("bin/python"),
        program("bridge_peers.py"),
    ];
    for (mode, revision) in [("legacy", "2025-11-25"), ("auto", "2026-07-28")] {
        let bridge = Listener::start(
            scene
                .sandtrail(&["mcp", "--listen", "0", "--allow", "add", "--"])
                .args(&peer)
                .arg("serve"),
        );
        for _ in 0..2 {
            assert_eq!(
                stdout(&scene.command(&peer).args([&bridge.url, mode]).succeed()),
                format!("{revision} add 1 2 3 4 5 6 7 8 8\n")
            );
        }
        bridge.stop();
        assert_eq!(
            scene.trail().list(
                "tool.end",
                &["tool.server", "tool.name", "tool.status", "tool.trust"]
            ),
            ["sums add ok host"; 16]
        );
    }
}

fn clients_that_use_the_same_ids_get_their_own_answers(scene: &Scene) {
    let bridge = bridge(scene, &["--allow", "*"], mcp::server);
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
            Message::read(&mut client.line).json(),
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

fn check_denials(scene: &Scene, answers: &[Value]) {
    let outcome = |answer: &Value| {
        format!(
            "{} {}{}",
            answer["id"],
            text(answer, "error.code"),
            text(answer, "result.tools")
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
        scene.read("heard").lines().count() == 2
            && !scene.read("heard").contains("rm")
            && !scene.read("heard").contains("push")
    );
    let trail = scene.trail();
    let decisions = [
        "deny --deny *_push git_push",
        "deny default rm",
        "deny unreadable",
        "deny unreadable",
    ];
    assert_eq!(
        trail.list(
            "policy.decision",
            &["policy.action", "policy.rule", "tool.name"]
        ),
        decisions
    );
    assert_eq!(
        trail
            .list("tool.end", &["tool.status"])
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

fn a_tool_is_denied_unless_it_is_allowed(scene: &Scene) {
    let closed = bridge(scene, &[], noting_server);
    assert_eq!(
        ask(&closed, &call(1, "git_log", ""))["error"]["data"]["tool"],
        "git_log"
    );
    assert!(closed.stop().contains("every tool is denied"));

    let bridge = bridge(scene, &RULES, noting_server);
    let answers = forbidden_messages()
        .map(|message| bridge.connect().post("", &[], message.as_bytes()).json());
    bridge.stop();
    check_denials(scene, &answers);
}

fn the_tap_enforces_only_when_given_a_rule(scene: &Scene) {
    let tap = |options: &[&str], input: &str| {
        stdout(
            &scene
                .sandtrail(&["mcp"])
                .args(options)
                .arg("--")
                .args(act::argv(noting_server))
                .feed(input.as_bytes()),
        )
    };
    let answers: Vec<Value> = tap(&RULES, &forbidden_messages().join("\n"))
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    check_denials(scene, &answers);
    assert!(tap(&[], &call(1, "rm", "").to_string()).contains("git_push"));
    assert!(!tap(&["--deny", "git_*"], &call(1, "rm", "").to_string()).contains("git_"));
}

fn stateless_headers_must_agree_and_leaving_cancels(scene: &Scene) {
    let bridge = bridge(scene, &["--allow", "*"], noting_server);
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
    scene.await_file("heard");
    drop(client);
    eventually("the cancellation", || {
        scene.read("heard").contains("notifications/cancelled")
    });
    bridge.stop();
    assert_eq!(
        scene.trail().list("tool.end", &["tool.status"]),
        ["cancelled"]
    );
}

fn a_crashed_server_is_restarted_and_its_open_calls_fail(scene: &Scene) {
    let bridge = bridge(scene, &["--allow", "*"], noting_server);
    ask(&bridge, &json!({"id": 0, "method": "initialize"}));
    let mut waiting = bridge.connect();
    waiting.send("POST", "", &[], call(1, "wait", "").to_string().as_bytes());
    eventually("the call", || scene.read("heard").contains("wait"));
    assert_eq!(
        ask(&bridge, &call(2, "crash", ""))["error"]["message"],
        "the server exited with 3"
    );
    assert_eq!(
        Message::read(&mut waiting.line).json()["error"]["code"],
        -32603
    );
    assert!(ask(&bridge, &call(3, "git_log", ""))["result"].is_object());
    assert!(bridge.stop().contains("starting it again in"));
    let methods: Vec<_> = scene
        .read("heard")
        .lines()
        .map(|line| text(&line.parse().unwrap(), "method"))
        .collect();
    assert_eq!(
        methods[3..],
        ["initialize", "notifications/initialized", "tools/call"]
    );
    let trail = scene.trail();
    assert_eq!(
        trail.list("health", &["health.part", "health.state", "health.reason"]),
        ["server shell degraded it exited with 3", "server shell ok"]
    );
    assert_eq!(
        trail.list("tool.end", &["tool.status"]),
        ["error", "error", "ok"]
    );
}

fn its_calls_and_processes_are_filed_under_its_sandbox(scene: &Scene) {
    let client = act::script(|| {
        let call = call(1, "sh", "echo $CREDENTIAL$SANDTRAIL_TOKEN > made");
        Connection::to("http://127.0.0.1:9177/mcp").post(
            "",
            &["Authorization: Bearer sesame"],
            call.to_string().as_bytes(),
        );
    });
    for has_daemon in [false, true] {
        let _daemon = has_daemon.then(|| scene.daemon(&[]));
        let mut bridge = scene.sandtrail(&[
            "mcp",
            "--listen",
            "9177",
            "--allow",
            "sh",
            "--sandbox",
            "dune",
            "--",
        ]);
        let bridge = Listener::start(
            bridge
                .args(act::argv(mcp::server))
                .env("CREDENTIAL", "hosts")
                .env("SANDTRAIL_TOKEN", "sesame"),
        );
        if has_daemon {
            scene.boxed("dune", &client).succeed();
            scene.remove_box("dune");
        } else {
            scene.run(&["--name", "dune"], &client).succeed();
        }
        let ended = bridge.process.wait_with_output().unwrap();
        assert!(
            ended.status.success() && stderr(&ended).contains("the sandbox has ended"),
            "{ended:?}"
        );
        let trail = scene.finished("dune");
        assert_eq!(
            (
                scene.read("made"),
                trail.list("tool.end", &["tool.call", "tool.trust"])
            ),
            ("hosts\n".into(), vec!["mcp-1 host".into()])
        );
        let connect = trail
            .of("net.connect")
            .into_iter()
            .find(|it| it["net"]["port"] == 9177)
            .unwrap();
        let causes = [trail.in_work()[0], connect]
            .map(|event| trail.brief(&event["cause"], &["call", "evidence"]));
        assert_eq!(causes, ["mcp-1 argv", "mcp-1 bridge"]);
        eventually("the server's cgroup to go", || {
            scene.run_cgroups().is_empty()
        });
    }
}

fn it_takes_the_first_free_port_and_names_a_server_that_is_not_there(scene: &Scene) {
    let script = "$SANDTRAIL mcp --listen -- cat > first & until test -s first; do sleep 0.02; done; $SANDTRAIL mcp --listen -- absent; echo $?; cat first";
    let in_own_network = act::argv(|| {
        act::own_network();
        act::exec_rest();
    });
    let output = scene
        .command(in_own_network)
        .args(["sh", "-c", &format!("exec 2> said; {script}; kill $!")])
        .succeed();
    assert_eq!(
        stdout(&output),
        "http://127.0.0.1:9101/mcp\n127\nhttp://127.0.0.1:9100/mcp\n"
    );
    assert!(scene.read("said").contains("cannot run absent"));
}

fn its_guards_hold(scene: &Scene) {
    crate::proxy::check_guards(&|options| command(scene, options, mcp::server), "/mcp");
}

fn a_servers_question_goes_to_no_client_but_its_own(scene: &Scene) {
    let server =
        r#"read a; echo > one; read b; echo '{"id":9,"method":"elicitation/create"}'; cat > heard"#;
    let bridge = Listener::start(&mut scene.sandtrail(&[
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
        scene.await_file("one");
    }
    assert!(scene.await_file("heard").contains("cannot tell whose"));
    let cancel = br#"{"method":"notifications/cancelled","params":{"requestId":1}}"#;
    bridge.connect().post("", &[], cancel);
    bridge.connect().post("", &[], br#"{"method":"last"}"#);
    eventually("the last message", || scene.read("heard").contains("last"));
    assert!(!scene.read("heard").contains("cancelled"));
}

fn a_sandbox_that_comes_after_a_client_is_still_joined(scene: &Scene) {
    let bridge = bridge(scene, &["--sandbox", "dune"], noting_server);
    ask(&bridge, &json!({"id": 1, "method": "ping"}));
    scene.run(&["--name", "dune"], "sleep 2").succeed();
    assert!(stderr(&bridge.process.wait_with_output().unwrap()).contains("the sandbox has ended"));
}

fn the_server_does_not_outlive_a_killed_bridge(scene: &Scene) {
    let mut bridge = Listener::start(&mut scene.sandtrail(&[
        "mcp",
        "--listen",
        "0",
        "--",
        "sh",
        "-c",
        "echo $$ > pid; exec sleep 100",
    ]));
    let program = format!("/proc/{}/exe", scene.await_file("pid"));
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert!(std::fs::exists(&program).unwrap());
    bridge.process.kill().unwrap();
    bridge.process.wait().unwrap();
    eventually("the server to end", || {
        std::fs::read_link(&program).is_err()
    });
}

fn a_server_that_does_not_read_costs_bounded_memory(scene: &Scene) {
    let bridge =
        Listener::start(&mut scene.sandtrail(&["mcp", "--listen", "0", "--", "sleep", "100"]));
    let large = json!({"method": "note", "params": {"text": "x".repeat(33 << 20)}}).to_string();
    assert_eq!(
        [(); 3].map(|()| bridge.connect().post("", &[], large.as_bytes()).status()),
        [202, 202, 503]
    );
}
