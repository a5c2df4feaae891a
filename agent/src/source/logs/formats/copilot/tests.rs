//! Tests of the `copilot` format.

use super::super::conversation::tests::seconds;
use super::super::testing::read;

pub const LOG: &str = r#"
    {"type":"session.start","data":{"sessionId":"s1"},"timestamp":"2026-01-01T00:00:00Z","parentId":null}
    {"type":"user.message","data":{"content":"Fix it.","transformedContent":"<now/>Fix it."},"timestamp":"2026-01-01T00:00:01Z"}
    {"type":"user.message","data":{"content":"A skill.","source":"skill-pdf"}}
    {"type":"user.message","data":{"content":"Go on.","isAutopilotContinuation":true}}
    {"type":"user.message","data":{"content":"Look."},"agentId":"h"}
    {"type":"session.usage_record","data":{"usage":{"apiCallId":"r1","inputTokens":9}},"timestamp":"2026-01-01T00:00:02Z"}
    {"type":"session.usage_record","data":{"usage":{"apiCallId":"r2","inputTokens":7}},"timestamp":"2026-01-01T00:00:02Z"}
    {"type":"assistant.message","data":{"apiCallId":"r1","content":"Testing.","toolRequests":[{"toolCallId":"a","name":"bash","arguments":{"command":"make"}}]},"timestamp":"2026-01-01T00:00:03Z"}
    {"type":"tool.execution_start","data":{"toolCallId":"a","toolName":"bash"},"timestamp":"2026-01-01T00:00:04Z"}
    {"type":"tool.execution_start","data":{"toolCallId":"b","toolName":"notes-find","mcpServerName":"notes","parentToolCallId":"a"}}
    {"type":"tool.execution_complete","data":{"toolCallId":"b","success":false,"error":{"code":"denied"}},"timestamp":"2026-01-01T00:00:05Z"}
    {"type":"tool.execution_complete","data":{"toolCallId":"a","success":true,"shellExecution":{"exitCode":2}}}
    {"type":"assistant.turn_end","data":{}}
    {"type":"assistant.message","data":{"messageId":"its-own","content":""}}
    {"type":"assistant.message","data":{"messageId":"old","outputTokens":3}}"#;

#[test]
fn each_call_and_each_request_counts_once() {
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
        "inference.input_tokens",
        "inference.calls",
    ];
    let expected = [
        "turn.start 1 Fix it.",
        "tool.start 2 a r1 Testing.",
        r#"inference.end 2 r1 9 ["a"]"#,
        "tool.start 4 b a notes",
        "tool.end 5 b denied",
        "tool.end 5 a error",
        "inference.end 5 old",
        "inference.end 2 r2 7",
    ];
    assert_eq!(seconds(read("copilot", LOG, &fields)), expected);
}

#[test]
fn a_subagents_call_starts_with_its_request() {
    let log = r#"
        {"type":"assistant.turn_start","data":{"parentToolCallId":"p"},"timestamp":"2026-01-01T00:00:01Z"}
        {"type":"assistant.turn_start","data":{"parentToolCallId":"q"},"timestamp":"2026-01-01T00:00:02Z"}
        {"type":"assistant.message","data":{"parentToolCallId":"p","toolRequests":[{"toolCallId":"a","name":"bash"}]},"timestamp":"2026-01-01T00:00:03Z"}"#;
    let events = read("copilot", log, &["time", "tool.parent"]);
    assert_eq!(seconds(events), ["tool.start 1 p"]);
}
