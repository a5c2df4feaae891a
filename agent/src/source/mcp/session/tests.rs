//! Tests of pairing MCP calls with their responses.

use proptest::prelude::*;

use super::*;

/// Lines that start with `>` are the client's, and with `<` the server's.
fn reports(lines: &[&str]) -> Vec<String> {
    let mut session = McpSession::new(None, "program".into());
    let mut reports = Vec::new();
    for line in lines {
        let parsed = McpLine::Whole(&line.as_bytes()[1..]);
        reports.extend(if line.starts_with('>') {
            session.handle_client_line(parsed, 0)
        } else {
            session.handle_server_line(parsed, 0)
        });
    }
    reports.extend(session.close(0));
    let describe = |report: IngestMessage| match report {
        IngestMessage::CallStart {
            key,
            id,
            server,
            name,
            ..
        } => {
            format!("{key} {server} {name} {}", id.unwrap_or_default())
        }
        IngestMessage::CallEnd { key, outcome, .. } => format!("{key} {outcome:?}"),
        other => format!("{other:?}"),
    };
    reports
        .into_iter()
        .map(|report| describe(report).trim().to_owned())
        .collect()
}

#[test]
fn a_call_that_returns_a_task_ends_with_the_task() {
    let call =
        |id: u8| format!(r#">{{"id":{id},"method":"tools/call","params":{{"name":"t{id}"}}}}"#);
    let lines = [
        &call(1),
        r#"<{"id":1,"result":{"resultType":"task","taskId":"a","status":"working"}}"#,
        &call(2),
        r#"<{"id":2,"result":{"task":{"taskId":"b","status":"working"}}}"#,
        &call(3),
        r#"<{"id":3,"result":{"resultType":"task","taskId":"c","status":"working"}}"#,
        r#">{"id":4,"method":"tasks/result","params":{"taskId":"b"}}"#,
        r#"<{"id":4,"result":{"content":[]}}"#,
        r#"<{"id":5,"result":{"taskId":"a","status":"completed","result":{"isError":true}}}"#,
    ];
    assert_eq!(
        reports(&lines),
        [
            "1 program t1",
            "2 program t2",
            "3 program t3",
            "2 Ok",
            "1 Error",
            "3 Lost"
        ]
    );
}

#[test]
fn a_call_that_needs_input_is_one_call_with_its_repetition() {
    let lines = [
        r#">{"id":1,"method":"tools/call","params":{"name":"a"}}"#,
        r#"<{"id":1,"result":{"resultType":"input_required","requestState":"s"}}"#,
        r#">{"id":2,"method":"tools/call","params":{"name":"a","requestState":"s"}}"#,
        r#"<{"id":2,"result":{}}"#,
        r#">{"id":3,"method":"tools/call","params":{"name":"b"}}"#,
        r#"<{"id":3,"result":{"resultType":"input_required","requestState":"s"}}"#,
    ];
    assert_eq!(
        reports(&lines),
        ["1 program a", "1 Ok", "2 program b", "2 Cancelled"]
    );
}

#[test]
fn answers_are_paired_by_typed_id_and_direction() {
    let found = reports(&[
        r#"<{"id":0,"result":{"serverInfo":{"name":"notes"}}}"#,
        r#">{"id":1,"method":"tools/call","params":{"name":"a","_meta":{"claudecode/toolUseId":"toolu_1"}}}"#,
        "> \u{feff}not json",
        ">\u{feff}[{\"id\":\"1\",\"method\":\"tools\\/call\",\"params\":{\"name\":\"b\"}}]\r\n",
        r#"<{"id":1,"method":"roots/list"}"#,
        r#">{"id":1,"result":{}}"#,
        r#"<{"id":"1","result":{"isError":true}}"#,
        r#"<{"id":1,"result":{},"error":null}"#,
    ]);
    assert_eq!(found, ["1 notes a toolu_1", "2 notes b", "2 Error", "1 Ok"]);
}

#[test]
fn lax_json_is_read_and_the_unreadable_is_counted() {
    let lax = r#"{"a":[NaN,-Infinity],"b":"NaN \" \ud800 \ud83d\ude00 \\ud800"}"#;
    assert_eq!(
        to_standard_json(lax.into()),
        r#"{"a":[null,null],"b":"NaN \" \ufffd \ud83d\ude00 \\ud800"}"#
    );
    let found = reports(&[
        r#">{"id":1,"method":"tools/call","params":{"name":"a","arguments":{"x":NaN}}}"#,
        r#">{"method":"tools/call","#,
    ]);
    assert_eq!(
        found,
        ["1 program a", "Dropped { time: 0, count: 1 }", "1 Lost"]
    );
}

#[test]
fn every_way_of_ending_is_reported() {
    let call = |id: u8| {
        format!(
            r#">{{"id":0,"id":{id},"method":"tools/call","params":{{"name":"a","arguments":"\ud800"}}}}"#
        )
    };
    let cancel = r#">{"method":"notifications/cancelled","params":{"requestId":1}}"#;
    let found = reports(&[
        &call(1),
        &call(2),
        &call(3),
        cancel,
        r#"<{"id":2,"error":{"code":1}}"#,
        r#"<{"id":1,"result":{}}"#,
    ]);
    assert_eq!(found[3..], ["1 Cancelled", "2 Error", "3 Lost"]);
}

#[test]
fn an_answer_too_long_to_parse_still_ends_its_call() {
    let ends: [(&[u8], &[u8]); 2] = [
        (br#"{"jsonrpc":"2.0","id":7,"result":{"#, b"}}\n"),
        (br#"{"result":{"#, b"},\"jsonrpc\":\"2.0\",\"id\":7}\n"),
    ];
    for (head, tail) in ends {
        let mut session = McpSession::new(None, "program".into());
        session.handle_client_line(McpLine::Whole(br#"{"id":7,"method":"tools/call"}"#), 0);
        assert_eq!(
            session.handle_server_line(McpLine::TooLong { head, tail }, 0),
            [IngestMessage::CallEnd {
                time: 0,
                key: 1,
                outcome: ToolCallOutcome::Ok
            }]
        );
    }
}

#[test]
fn too_many_open_calls_leave_a_gap() {
    let calls: Vec<String> = (0..=OPEN_MAX)
        .map(|id| format!(r#">{{"id":{id},"method":"tools/call"}}"#))
        .collect();
    let found = reports(&calls.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(
        found[OPEN_MAX..OPEN_MAX + 2],
        ["1 Lost", "Dropped { time: 0, count: 1 }"]
    );
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn every_call_ends_once(lines in prop::collection::vec(
        r#"[<>]\[?\{("id":(1|2|"1"|null),)?("method":"(tools/call|notifications/cancelled)",)?"(params|result)":\{("requestId":1)?\}\}\]?"#,
        0..30,
    )) {
        let found = reports(&lines.iter().map(String::as_str).collect::<Vec<_>>());
        let keys = |is_start: bool| {
            let reports = found.iter().filter(|report| report.contains("program") == is_start && !report.starts_with("Dropped"));
            let mut keys: Vec<_> = reports.map(|report| report.split(' ').next()).collect();
            keys.sort();
            keys
        };
        prop_assert_eq!(keys(true), keys(false));
    }
}
