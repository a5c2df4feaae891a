//! Tests of the `gemini` format.

use super::super::conversation::tests::seconds;
use super::super::testing::read;

pub const LOG: &str = r#"
    {"sessionId":"s1","projectHash":"ab","startTime":"2026-01-01T00:00:00Z","kind":"main"}
    {"id":"u0","timestamp":"2026-01-01T00:00:00Z","type":"user","content":[{"text":"<session_context>…"}]}
    {"id":"u1","timestamp":"2026-01-01T00:00:01Z","type":"user","content":[{"text":"Fix it."},{"text":"<hook_context>…"}]}
    {"$set":{"lastUpdated":"2026-01-01T00:00:01Z"}}
    {"id":"m1","timestamp":"2026-01-01T00:00:02Z","type":"gemini","content":"Testing.","tokens":{"input":9,"output":2,"thoughts":3},"model":"g"}
    {"id":"m1","timestamp":"2026-01-01T00:00:02Z","type":"gemini","content":"Testing.","tokens":{"input":9,"output":2,"thoughts":3},"model":"g","toolCalls":[{"id":"sh__a","name":"sh","args":{"command":"make"},"status":"scheduled","timestamp":"2026-01-01T00:00:03Z"},{"id":"mcp_notes_find__b","name":"mcp_notes_find","displayName":"find (notes MCP Server)","status":"scheduled","timestamp":"2026-01-01T00:00:03Z"}]}
    {"id":"m1","timestamp":"2026-01-01T00:00:02Z","type":"gemini","content":"Testing.","model":"g","toolCalls":[{"id":"sh__a","name":"sh","status":"success","timestamp":"2026-01-01T00:00:04Z","result":[{"functionResponse":{"response":{"output":"Output: no\nExit Code: 2\nProcess Group PGID: 77\n</untrusted_context>"}}}]},{"id":"mcp_notes_find__b","name":"mcp_notes_find","status":"scheduled","timestamp":"2026-01-01T00:00:03Z"}]}
    {"id":"m1","timestamp":"2026-01-01T00:00:02Z","type":"gemini","content":"Testing.","model":"g","toolCalls":[{"id":"sh__a","name":"sh","status":"success","timestamp":"2026-01-01T00:00:04Z"},{"id":"mcp_notes_find__b","name":"mcp_notes_find","status":"cancelled","timestamp":"2026-01-01T00:00:05Z"}]}
    {"id":"u2","timestamp":"2026-01-01T00:00:05Z","type":"user","content":[{"functionResponse":{"id":"sh__a"}},{"text":"a note"}]}
    {"id":"u3","timestamp":"2026-01-01T00:00:06Z","type":"user","content":[{"text":"See @a"},{"text":"all of a"}],"displayContent":[{"text":"See @a"}]}"#;

#[test]
fn a_message_that_is_appended_again_counts_once() {
    let fields = [
        "time",
        "turn.prompt",
        "tool.call",
        "tool.server",
        "tool.inference",
        "tool.preamble",
        "tool.status",
        "tool.pid",
        "inference.output_tokens",
        "inference.calls",
    ];
    let expected = [
        "turn.start 1 Fix it.",
        "tool.start 3 a m1 Testing.",
        "tool.start 3 b notes m1 Testing.",
        r#"inference.end 2 5 ["a","b"]"#,
        "tool.end 4 a error 77",
        "tool.end 5 b cancelled",
        "turn.start 6 See @a",
    ];
    assert_eq!(seconds(read("gemini", LOG, &fields)), expected);
}

#[test]
fn a_call_that_is_written_only_at_its_end_starts_at_an_earlier_time() {
    let log = r#"
        {"id":"m1","timestamp":"2026-01-01T00:00:01Z","type":"gemini","toolCalls":[{"id":"a","name":"sh","status":"success","timestamp":"2026-01-01T00:00:02Z"}]}
        {"id":"m2","timestamp":"2026-01-01T00:00:05Z","type":"gemini","toolCalls":[{"id":"b","name":"sh","status":"error","timestamp":"2026-01-01T00:00:05Z"}]}"#;
    let expected = ["tool.start 1", "tool.end 2", "tool.start 1", "tool.end 5"];
    assert_eq!(seconds(read("gemini", log, &["time"])), expected);
}

#[test]
fn a_call_with_an_earlier_id_belongs_to_the_latest_reply() {
    let log = r#"
        {"id":"m1","type":"gemini","content":"Old.","model":"g","toolCalls":[{"id":"a","name":"sh","status":"success","timestamp":"2026-01-01T00:00:02Z"}]}
        {"id":"m2","type":"gemini","model":"g"}
        {"id":"m1","type":"gemini","content":"Old.","model":"g","toolCalls":[{"id":"a","name":"sh","status":"scheduled","timestamp":"2026-01-01T00:00:04Z"}]}"#;
    let events = read("gemini", log, &["tool.inference", "tool.preamble"]);
    assert_eq!(events[3..], ["tool.start m2", "inference.end"]);
}

#[test]
fn the_messages_that_follow_a_summary_are_not_new_turns() {
    let log = r#"
        {"id":"1","type":"user","content":"go"}
        {"id":"2","type":"user","content":"<state_snapshot>…"}
        {"id":"3","type":"user","content":"go"}
        {"id":"4","type":"user","content":"stop"}
        {"id":"5","type":"gemini","model":"g"}
        {"id":"6","type":"user","content":"go"}"#;
    let expected = [
        "turn.start go",
        "turn.start stop",
        "inference.end",
        "turn.start go",
    ];
    assert_eq!(read("gemini", log, &["turn.prompt"]), expected);
}
