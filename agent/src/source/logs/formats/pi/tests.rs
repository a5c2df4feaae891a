//! Tests of the `pi` format.

use super::super::conversation::tests::seconds;
use super::super::testing::read;

pub const LOG: &str = r#"
    {"type":"session","version":3,"id":"s1","timestamp":"2026-01-01T00:00:00Z","cwd":"/w"}
    {"type":"message","id":"1","parentId":null,"timestamp":"2026-01-01T00:00:00Z","message":{"role":"system","content":""}}
    {"type":"message","id":"2","parentId":"1","timestamp":"2026-01-01T00:00:01Z","message":{"role":"user","content":"Fix it.\ud83d"}}
    {"type":"message","id":"3","parentId":"2","timestamp":"2026-01-01T00:00:02Z","message":{"role":"assistant","content":[{"type":"thinking","thinking":"Hm."},{"type":"text","text":"Testing."},{"type":"toolCall","id":"a|fc_1","name":"script","arguments":{"code":"go()"}}],"responseId":"r1","usage":{"input":4,"cacheRead":6},"stopReason":"toolUse"}}
    {"type":"message","id":"4","parentId":"3","timestamp":"2026-01-01T00:00:03Z","message":{"role":"toolResult","toolCallId":"a|fc_1","isError":true,"nestedCalls":{"calls":[{"id":"a|fc_1/1","name":"mcp__notes__find","status":"ok"}]}}}
    {"type":"message","id":"5","parentId":"4","timestamp":"2026-01-01T00:00:04Z","message":{"role":"assistant","content":[{"type":"toolCall","id":"b","name":"bash"}],"stopReason":"aborted"}}
    {"type":"usage","id":"6","parentId":"5","timestamp":"2026-01-01T00:00:05Z","usage":{"cacheRead":8}}"#;

#[test]
fn calls_have_the_models_ids_and_nested_ones_a_parent() {
    let fields = [
        "time",
        "turn.prompt",
        "tool.call",
        "tool.parent",
        "tool.server",
        "tool.inference",
        "tool.preamble",
        "tool.status",
        "inference.id",
        "inference.status",
        "inference.input_tokens",
        "inference.calls",
    ];
    let expected = [
        "turn.start 1 Fix it.\u{fffd}",
        "tool.start 2 a r1 Testing.",
        r#"inference.end 2 r1 ok 10 ["a"]"#,
        "tool.start 2 a/1 a notes",
        "tool.end 3 a/1 ok",
        "tool.end 3 a error",
        "tool.start 4 b s1-5",
        "tool.end 4 b cancelled",
        r#"inference.end 4 s1-5 cancelled ["b"]"#,
        "inference.end 5 s1-6 ok 8",
    ];
    assert_eq!(seconds(read("pi", LOG, &fields)), expected);
}
