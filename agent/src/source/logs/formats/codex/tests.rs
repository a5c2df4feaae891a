//! Tests of the `codex` format.

use super::super::testing::read;

#[test]
fn a_request_is_a_change_of_the_total() {
    let count = |total: u8, last: u8| {
        format!(
            r#"{{"type":"event_msg","payload":{{"type":"token_count","info":{{"total_token_usage":{{"input_tokens":{total}}},"last_token_usage":{{"input_tokens":{last}}}}}}}}}"#
        )
    };
    let context = r#"{"type":"turn_context","payload":{"model":"m"}}"#.to_owned();
    let empty = r#"{"type":"event_msg","payload":{"type":"token_count","info":null}}"#.to_owned();
    let log = [context, empty, count(5, 5), count(5, 5), count(12, 7)].join("\n");
    let fields = [
        "inference.model",
        "inference.input_tokens",
        "inference.output_tokens",
    ];
    assert_eq!(
        read("codex", &log, &fields),
        ["inference.end m 5", "inference.end m 7"]
    );
}

#[test]
fn a_scripts_command_has_a_parent_only_if_that_is_clear() {
    let script = |id: &str, input: &str| {
        serde_json::json!({"type": "custom_tool_call", "call_id": id, "name": "exec", "input": input}).to_string()
    };
    let command = |id: &str, text: &str| {
        let item = serde_json::json!({"type": "CommandExecution", "id": id, "command": ["sh", "-c", text]});
        serde_json::json!({"type": "event_msg", "payload": {"type": "item_completed", "item": item}}).to_string()
    };
    let log = [
        script("a", "run({cmd: 'ls'})"),
        command("exec-1", "x"),
        script("b", r#"run({"cmd":"a\nb"})"#),
        command("exec-2", "ls"),
        command("exec-3", "a\nb"),
        command("exec-4", "x"),
    ];
    let mut starts = read("codex", &log.join("\n"), &["tool.call", "tool.parent"]);
    starts.retain(|line| line.starts_with("tool.start exec"));
    assert_eq!(
        starts,
        ["exec-1 a", "exec-2 a", "exec-3 b", "exec-4"].map(|it| format!("tool.start {it}"))
    );
}

#[test]
fn the_status_is_read_from_each_kind_of_output() {
    let cases = [
        (r#""Exit code: 2\nOutput:\n""#, "error"),
        (
            r#""Chunk ID: 1\nProcess exited with code 0\nOutput:\nExit code: 1""#,
            "ok",
        ),
        (
            r#""Process running with session ID 3\nOutput:\nExit code: 1""#,
            "ok",
        ),
        (
            r#""{\"output\":\"\",\"metadata\":{\"exit_code\":1}}""#,
            "error",
        ),
        (r#"[{"type":"input_text","text":"Script failed"}]"#, "error"),
        (r#""exec command rejected by user""#, "denied"),
    ];
    for (output, status) in cases {
        let log = format!(r#"{{"type":"function_call_output","call_id":"a","output":{output}}}"#);
        assert_eq!(
            read("codex", &log, &["tool.status"]),
            [format!("tool.end {status}")],
            "{output}"
        );
    }
}

#[test]
fn calls_and_scripts_beyond_their_limits_are_gaps() {
    for (name, limit) in [("patch", super::CALLS_MAX), ("exec", super::SCRIPTS_MAX)] {
        let mut log = vec![r#"{"type":"session_meta","payload":{"id":"s"}}"#.to_owned()];
        for id in 0..=limit {
            log.push(format!(
                r#"{{"type":"custom_tool_call","call_id":"{id}","name":"{name}","input":""}}"#
            ));
        }
        let mut events = read("codex", &log.join("\n"), &["gap.reason"]);
        events.retain(|event| event != "tool.start");
        assert_eq!(events, ["gap table_full"], "{name}");
    }
}

#[test]
fn a_turn_is_the_users_message_but_not_a_subagents_task() {
    let log = r#"
        {"type":"response_item","payload":{"type":"message","role":"user","content":[{"text":"context"}]}}
        {"type":"event_msg","payload":{"type":"user_message","message":"one"}}
        {"type":"event_msg","payload":{"type":"item_completed","item":{"type":"UserMessage","content":[{"text":"two"}]}}}
        {"type":"session_meta","payload":{"id":"s","source":{"subagent":"review"}}}
        {"type":"event_msg","payload":{"type":"user_message","message":"task"}}"#;
    assert_eq!(
        read("codex", log, &["turn.prompt"]),
        ["turn.start one", "turn.start two"]
    );
}

#[test]
fn a_fork_gives_its_parents_requests_their_ids() {
    let count = r#"{"type":"event_msg","payload":{"type":"token_count","info":{"total_token_usage":{"input_tokens":5}}}}"#;
    let ids = |header: &str| {
        let log = format!("{{\"type\":\"session_meta\",\"payload\":{{{header}}}}}\n{count}");
        read("codex", &log, &["inference.id"])
    };
    assert_eq!(ids(r#""id":"a""#), ids(r#""id":"b","forked_from_id":"a""#));
    assert_ne!(ids(r#""id":"a""#), ids(r#""id":"b""#));
}

#[test]
fn searches_and_local_shells_start_and_end() {
    let log = r#"{"type":"local_shell_call","call_id":"a","action":{}}
        {"type":"local_shell_call_output","id":"a"}
        {"type":"tool_search_call","call_id":"b","execution":"client"}
        {"type":"tool_search_output","call_id":"b"}
        {"type":"web_search_call","action":{"query":"x"}}"#;
    assert_eq!(
        read("codex", log, &["tool.name", "tool.hosted"])
            .iter()
            .map(|it| it.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect::<Vec<_>>(),
        [
            "tool.start shell",
            "tool.end",
            "tool.start tool_search",
            "tool.end",
            "tool.start web_search true",
            "tool.end true"
        ]
    );
}
