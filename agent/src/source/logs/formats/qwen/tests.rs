//! Tests of the `qwen` format.

use super::super::conversation::tests::seconds;
use super::super::testing::read;

pub const LOG: &str = r#"
    {"uuid":"1","sessionId":"s1","timestamp":"2026-01-01T00:00:01Z","type":"user","provenance":"real_user","message":{"parts":[{"text":"Fix it."}]}}
    {"uuid":"2","sessionId":"s1","timestamp":"2026-01-01T00:00:02Z","type":"system","systemPayload":{"uiEvent":{"event.name":"qwen-code.api_response","response_id":"r1","input_token_count":9,"output_token_count":2,"total_token_count":14}}}
    {"uuid":"3","sessionId":"s1","timestamp":"2026-01-01T00:00:03Z","type":"assistant","message":{"parts":[{"text":"Hm.","thought":true},{"text":"Testing."},{"functionCall":{"id":"a","name":"sh","args":{"command":"make"}}},{"functionCall":{"id":"b","name":"mcp__notes__find"}}]},"usageMetadata":{"promptTokenCount":9}}
    {"uuid":"4","sessionId":"s1","timestamp":"2026-01-01T00:00:04Z","type":"system","systemPayload":{"uiEvent":{"event.name":"qwen-code.tool_call","call_id":"a","status":"success"}}}
    {"uuid":"5","sessionId":"s1","timestamp":"2026-01-01T00:00:05Z","type":"system","systemPayload":{"uiEvent":{"event.name":"qwen-code.api_response","response_id":"r2","subagent_name":"helper","output_token_count":1}}}
    {"uuid":"6","sessionId":"s1","timestamp":"2026-01-01T00:00:05Z","type":"system","systemPayload":{"uiEvent":{"event.name":"qwen-code.tool_call","call_id":"of-the-subagent","status":"success"}}}
    {"uuid":"7","sessionId":"s1","timestamp":"2026-01-01T00:00:06Z","type":"tool_result","message":{"parts":[{"functionResponse":{"id":"a"}}]},"toolCallResult":{"status":"success"}}
    {"uuid":"8","sessionId":"s1","timestamp":"2026-01-01T00:00:06Z","type":"tool_result","message":{"parts":[{"functionResponse":{"id":"b"}}]},"toolCallResult":{"status":"error","errorType":"execution_denied"}}
    {"uuid":"9","sessionId":"s1","timestamp":"2026-01-01T00:00:07Z","type":"user","provenance":"system","subtype":"notification","message":{"parts":[{"text":"A job ended."}]}}
    {"uuid":"10","sessionId":"s1","timestamp":"2026-01-01T00:00:08Z","type":"assistant","message":{"parts":[]},"usageMetadata":{"candidatesTokenCount":7}}"#;

#[test]
fn telemetry_gives_the_servers_id_and_the_earlier_end() {
    let fields = [
        "time",
        "turn.prompt",
        "tool.call",
        "tool.server",
        "tool.inference",
        "tool.preamble",
        "tool.status",
        "inference.id",
        "inference.output_tokens",
        "inference.calls",
    ];
    let expected = [
        "turn.start 1 Fix it.",
        "tool.start 3 a r1 Testing.",
        "tool.start 3 b notes r1 Testing.",
        r#"inference.end 2 r1 5 ["a","b"]"#,
        "tool.end 4 a ok",
        "inference.end 5 r2 1",
        "tool.end 6 b denied",
        "inference.end 8 10 7",
    ];
    assert_eq!(seconds(read("qwen", LOG, &fields)), expected);
}

#[test]
fn a_subagents_transcript_gives_only_calls() {
    let log = r#"
        {"uuid":"1","agentId":"h","type":"user","message":{"parts":[{"text":"Look."}]}}
        {"uuid":"2","agentId":"h","type":"assistant","message":{"parts":[{"functionCall":{"id":"a","name":"sh"}}]},"usageMetadata":{}}
        {"uuid":"3","agentId":"h","type":"tool_result","message":{"parts":[{"functionResponse":{"id":"a","response":{"error":"no"}}}]}}"#;
    assert_eq!(
        read("qwen", log, &["tool.status"]),
        ["tool.start", "tool.end error"]
    );
}
