//! How the bridge routes MCP messages between HTTP clients and one server.

use serde_json::json;

use super::{bridge, call, command, logging_server};
use crate::harness::http::{HttpMessage, ServerProcess};
use crate::harness::{Fixture, RunExt, env_path, mcp, stdout, test_program, wait_until};

tests! {
    the_official_client_works_with_both_protocol_revisions ["E2E_MCP"],
    clients_that_use_the_same_ids_get_their_own_answers,
    stateless_headers_must_match_and_a_disconnect_cancels_the_call,
    a_server_request_never_reaches_the_wrong_client,
    a_server_that_does_not_read_costs_bounded_memory,
    its_guards_hold,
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

fn its_guards_hold(fixture: &Fixture) {
    crate::harness::guards::check_guards(&|options| command(fixture, options, mcp::server), "/mcp");
}
