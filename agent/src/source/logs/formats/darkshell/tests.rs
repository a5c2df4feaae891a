//! Tests of the `darkshell` format.

use super::super::testing::read;

#[test]
fn a_call_began_its_duration_before_its_record() {
    let log = r#"
            {"request_id":"r1","server_name":"s","tool_name":"t","arguments":"{\"q\":1}","response_summary":"{\"isError\":true}","duration_ms":250,"timestamp":"2026-05-02T09:00:01Z","success":true}
            2026-05-02T09:00:02Z  WARN darkshell_mcp::logging: MCP tool call failed server=s tool=t duration_ms=0 success=false error_message=Some("no tool=x") request_id=r2
            2026-05-02T09:00:02Z  INFO darkshell_mcp::bridge: listening
            what is this"#;
    let expected = [
        r#"tool.start 2026-05-02T09:00:00.750000000Z r1 t {"q":1}"#,
        "tool.end 2026-05-02T09:00:01.000000000Z r1 t error",
        "tool.start 2026-05-02T09:00:02.000000000Z r2 t",
        "tool.end 2026-05-02T09:00:02.000000000Z r2 t error",
        r#"Broken("it is neither a record nor a tracing line")"#,
    ];
    assert_eq!(
        read(
            "darkshell",
            log,
            &[
                "time",
                "tool.call",
                "tool.name",
                "tool.arguments",
                "tool.status"
            ]
        ),
        expected
    );
}

#[test]
fn a_denial_is_a_call_and_a_decision() {
    let log = "\x1b[2m2026-05-02T09:00:02Z\x1b[0m WARN x: denied MCP tool call by policy tool=rm reason=not in the list sandbox=a";
    let found = read(
        "darkshell",
        log,
        &["tool.name", "tool.status", "policy.action", "policy.reason"],
    );
    assert_eq!(
        found,
        [
            "tool.start rm",
            "tool.end rm denied",
            "policy.decision rm deny not in the list"
        ]
    );
}

#[test]
fn watch_events_take_the_nearest_type() {
    let log = r#"
            {"event_type":"command","kind":"command_executed","command":"ls 'a b'","exit_code":0,"duration_ms":null}
            {"event_type":"file","kind":"file_changed","path":"/a","operation":"delete","process":null}
            {"event_type":"network","kind":"network_request","host":"a.example","port":443,"policy_result":"denied"}
            {"event_type":"policy","kind":"policy_decision","action":"connect","endpoint":"10.0.0.1:80","result":"allow"}
            {"event_type":"watch","kind":"watch_meta","message":"full","overflow_count":3}
            {"timestamp":"2026-01-01T00:00:09Z","event_type":"inference","kind":"inference","request_id":"i","timestamp":"2026-01-01T00:00:00Z","prompt":"private","prompt_tokens":null,"completion_tokens":2,"latency_ms":5}
            {"event_type":"x","kind":"teleport"}"#;
    let fields = [
        "process",
        "file.path",
        "policy.action",
        "net.host",
        "net.address",
        "net.port",
        "gap.count",
        "inference",
    ];
    let expected = [
        r#"process.exec {"argv":["ls","a b"]}"#,
        "file.delete /a",
        "policy.decision deny a.example 443",
        "policy.decision allow 10.0.0.1 80",
        "gap 3",
        r#"inference.start {"id":"i"}"#,
        r#"inference.end {"id":"i","status":"ok","output_tokens":2,"duration_ms":5.0}"#,
        r#"Unknown("teleport")"#,
    ];
    assert_eq!(read("darkshell", log, &fields), expected);
}

#[test]
fn a_command_that_is_cut_is_flagged() {
    let command = "x".repeat(200_000);
    let log = format!(r#"{{"kind":"command_executed","command":"{command}"}}"#);
    assert_eq!(
        read("darkshell", &log, &["process.truncated"]),
        ["process.exec true"]
    );
}
