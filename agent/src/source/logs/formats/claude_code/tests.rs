//! Tests of the `claude_code` format.

use super::super::testing::read;

const FIELDS: &[&str] = &[
    "tool.call",
    "tool.server",
    "tool.arguments",
    "tool.status",
    "inference.id",
    "inference.input_tokens",
    "inference.output_tokens",
    "inference.calls",
];

#[test]
fn a_reply_counts_once_with_its_last_usage() {
    let log = r#"
            {"type":"assistant","message":{"id":"m1","model":"x","content":[{"type":"tool_use","id":"a","name":"mcp__notes__find","input":{"q":"\ud83d"}}],"usage":{"input_tokens":4,"cache_read_input_tokens":6,"output_tokens":1}}}
            {"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"a","is_error":true}]},"toolUseResult":"Error"}
            {"type":"assistant","message":{"id":"m1","model":"x","content":["odd",{"type":"tool_use","id":"b","name":"Bash"}],"usage":{"input_tokens":4,"cache_read_input_tokens":6,"output_tokens":15}}}
            {"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"b","is_error":true}]},"toolDenialKind":"user-rejected"}
            {"type":"assistant","message":{"id":"m2","model":"<synthetic>","content":"text","usage":{"input_tokens":0}}}
            {"type":"hologram","message":7}"#;
    let expected = [
        "tool.start a notes {\"q\":\"\u{fffd}\"}",
        "tool.end a error",
        "tool.start b",
        "tool.end b denied",
        r#"inference.end m1 10 15 ["a","b"]"#,
        r#"Unknown("hologram")"#,
    ];
    assert_eq!(read("claude-code", log, FIELDS), expected);
}

#[test]
fn the_mixed_replies_of_old_subagents_are_kept_apart() {
    let line = |(id, tokens): (&str, u8)| {
        format!(
            r#"{{"type":"assistant","isSidechain":true,"message":{{"id":"{id}","usage":{{"output_tokens":{tokens}}}}}}}"#
        )
    };
    let log = [("a", 1), ("b", 1), ("a", 5), ("b", 7)]
        .map(line)
        .join("\n");
    assert_eq!(
        read("claude-code", &log, FIELDS),
        ["inference.end a 5", "inference.end b 7"]
    );
}

#[test]
fn blocks_beyond_the_limit_are_a_gap() {
    let blocks = [r#"{"type":"text"}"#; 8192 + 3].join(",");
    for role in ["user", "assistant"] {
        let log = format!(r#"{{"type":"{role}","message":{{"content":[{blocks}]}}}}"#);
        assert_eq!(
            read("claude-code", &log, &["gap.reason", "gap.count"]),
            ["gap table_full 3"]
        );
    }
}

#[test]
fn a_reply_with_too_many_calls_is_flagged() {
    let line = |block: String| {
        format!(r#"{{"type":"assistant","message":{{"id":"m","content":[{block}],"usage":{{}}}}}}"#)
    };
    for (count, expected) in [(256, "inference.end"), (257, "inference.end true")] {
        let mut lines: Vec<_> = (0..count)
            .map(|id| {
                line(format!(
                    r#"{{"type":"tool_use","id":"{id}","name":"Bash"}}"#
                ))
            })
            .collect();
        lines.push(line(r#"{"type":"text"}"#.into()));
        let events = read("claude-code", &lines.join("\n"), &["inference.truncated"]);
        assert_eq!(events.last().unwrap(), expected);
    }
}

#[test]
fn a_turn_is_only_what_the_user_typed() {
    let log = r#"
        {"type":"user","message":{"content":"one"}}
        {"type":"user","isMeta":true,"message":{"content":"note"}}
        {"type":"user","isSidechain":true,"message":{"content":"task"}}
        {"type":"user","message":{"content":"<task-notification>done</task-notification>"}}
        {"type":"user","message":{"content":[{"type":"image"},{"type":"text","text":"two"}]}}"#;
    assert_eq!(
        read("claude-code", log, &["turn.prompt"]),
        ["turn.start one", "turn.start two"]
    );
}

#[test]
fn an_advisors_tokens_and_the_providers_calls_count() {
    let log = r#"{"type":"assistant","message":{"id":"m","content":[{"type":"server_tool_use","id":"s","name":"advisor"},{"type":"advisor_tool_result","tool_use_id":"s"},{"type":"tool_use"}],"usage":{"input_tokens":4,"output_tokens":1,"iterations":[{"type":"advisor_message","input_tokens":5000,"output_tokens":9}]}}}"#;
    let fields = [
        "tool.call",
        "tool.hosted",
        "inference.input_tokens",
        "inference.output_tokens",
        "gap.reason",
    ];
    assert_eq!(
        read("claude-code", log, &fields),
        [
            "tool.start s true",
            "tool.end s true",
            "gap bad_line",
            "inference.end 5004 10"
        ]
    );
}
