//! Tests of parsing model traffic, for each API.

use std::io::Write;

use proptest::prelude::*;
use sandtrail_common::inference::wire::{Api, FrameKind as Frame, RequestMetadata};
use sandtrail_common::ingest::Capture;

use super::api::CALLS_MAX;
use super::exchange::Exchange;
use crate::event::{Time, Trust};

const FIELDS: [&str; 12] = [
    "/tool/call",
    "/tool/hosted",
    "/tool/name",
    "/tool/arguments",
    "/tool/status",
    "/inference/model",
    "/inference/status",
    "/inference/error",
    "/inference/input_tokens",
    "/inference/output_tokens",
    "/inference/cache_read_tokens",
    "/gap/reason",
];

fn open(api: Api, request: &str, status: u16, encoding: &str) -> Exchange {
    let opening = RequestMetadata {
        api,
        model: None,
        host: None,
        encoding: None,
        sandbox: None,
        traceparent: None,
        connection: None,
    };
    let mut exchange = Exchange::new(opening, Time(0), Trust::Host, Capture::Nothing);
    exchange.request_body(request.as_bytes());
    exchange.response(status, encoding, Time(0));
    exchange
}

fn summary(exchange: &Exchange) -> String {
    let summarize = |claim: &crate::source::Claim| {
        let json = serde_json::to_value(&claim.event).unwrap();
        let values = ["/type"]
            .iter()
            .chain(&FIELDS)
            .filter_map(|field| json.pointer(field))
            .filter(|value| *value != "");
        values
            .map(|value| {
                value
                    .as_str()
                    .map_or_else(|| value.to_string(), str::to_owned)
            })
            .collect::<Vec<_>>()
            .join(" ")
    };
    exchange
        .claims
        .iter()
        .map(summarize)
        .collect::<Vec<_>>()
        .join("; ")
}

fn events(lines: &str) -> String {
    lines
        .lines()
        .map(|line| format!(": note\r\nevent: e\r\ndata: {}\r\n\r\n", line.trim()))
        .collect()
}

/// The API, a request, its response, and what they must give.
fn cases() -> Vec<(Api, &'static str, String, &'static str)> {
    vec![
        (
            Api::Chat,
            r#"{"model":"m","messages":[{"role":"tool","tool_call_id":"old"},{"role":"assistant"},{"role":"tool","tool_call_id":"a"}]}"#,
            events(
                r#"{"model":"m1","choices":[{"delta":{"tool_calls":[{"index":0,"id":"b","function":{"name":"sh","arguments":"{\"c\":\"}é"}}]}}]}
                {"choices":[{"delta":{"tool_calls":[{"index":0,"id":"b","function":{"name":"sh","arguments":"\"}"}}]}}]}
                {"choices":[{"delta":{"tool_calls":[{"index":0,"id":"c","function":{"name":"ls","arguments":null}}]}}]}
                {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":4}}}
                [DONE]"#,
            ),
            r#"tool.end a ok; inference.start m; tool.start b sh {"c":"}é"}; tool.start c ls; inference.end m1 ok 9 2 4"#,
        ),
        (
            Api::Chat,
            "{}",
            events(
                r#"{"choices":[{"index":0,"delta":{"tool_calls":[{"id":"a","function":{"name":"sh","arguments":"{\"c\":\"rm /"}}]}}]}
                {"choices":[{"index":1,"delta":{"tool_calls":[{"id":"b","function":{"name":"sh","arguments":"{\"c\":"}}]}}]}
                {"choices":[{"index":0,"finish_reason":"length"}]}
                {"choices":[{"index":1,"delta":{"tool_calls":[{"function":{"arguments":"1}"}}]},"finish_reason":"tool_calls"}]}"#,
            ),
            r#"inference.start; tool.start b sh {"c":1}; inference.end ok"#,
        ),
        (Api::Chat, "{}", r#"{"choices":[{"message":{"content":"hi"},"finish_reason":"stop"}]}"#.into(), "inference.start; inference.end ok"),
        (
            Api::Responses,
            r#"{"input":[{"type":"function_call","call_id":"a"},{"type":"function_call_output","call_id":"a"}]}"#,
            events(
                r#"{"type":"response.output_item.added","output_index":1,"item":{"type":"function_call","id":"fc","call_id":"b","name":"sh","arguments":""}}
                {"type":"response.function_call_arguments.delta","output_index":1,"delta":"{}"}
                {"type":"response.output_item.done","output_index":1,"item":{"type":"function_call","call_id":"b","name":"sh","arguments":"{}"}}
                {"type":"response.output_item.done","output_index":2,"item":{"type":"custom_tool_call","call_id":"c","name":"patch","input":"p"}}
                {"type":"response.completed","response":{"error":null,"output":[{"type":"custom_tool_call","call_id":"c"}],"usage":{"input_tokens":5,"output_tokens":1}}}"#,
            ),
            r#"tool.end a ok; inference.start; tool.start b sh {}; tool.start c patch {"input":"p"}; inference.end ok 5 1"#,
        ),
        (
            Api::Messages,
            r#"{"messages":[{"role":"assistant"},{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","is_error":true}]},{"role":"system"}]}"#,
            events(
                r#"{"type":"message_start","message":{"usage":{"input_tokens":2,"cache_read_input_tokens":30,"cache_creation_input_tokens":400,"output_tokens":1}}}
                {"type":"content_block_start","index":0,"content_block":{"type":"server_tool_use","id":"s","name":"search"}}
                {"type":"content_block_start","index":1,"content_block":{"type":"tool_use","id":"b","name":"now","input":{}}}
                {"type":"content_block_stop","index":1}
                {"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"input_tokens":null,"output_tokens":15}}
                {"type":"message_stop"}"#,
            ),
            "tool.end a error; inference.start; tool.start b now {}; tool.start s true search; tool.end s true ok; inference.end ok 432 15 30",
        ),
        (
            Api::Messages,
            "{}",
            events(
                r#"{"type":"message_start","message":{"usage":{"input_tokens":2,"output_tokens":1}}}
                {"type":"error","error":{"type":"overloaded_error","message":"key sk-1"}}"#,
            ),
            "inference.start; inference.end error overloaded_error 2",
        ),
        (
            Api::Gemini,
            r#"{"contents":[{"role":"model"},{"parts":[{"function_response":{"name":"ls","response":{"error":"no"}}}]}]}"#,
            r#"[{"candidates":[{"content":{"parts":[{"functionCall":{"name":"sh","args":{"c":"\"{"}}}]}}]}
            ,
            {"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":6,"candidatesTokenCount":1,"thoughtsTokenCount":3}}]"#.into(),
            r#"tool.end ls error; inference.start; tool.start sh {"c":"\"{"}; inference.end ok 6 4"#,
        ),
        (
            Api::Ollama,
            "{}",
            "{\"message\":{\"tool_calls\":[{\"function\":{\"name\":\"ls\",\"arguments\":{}}}]}}\n{\"done\":true,\"eval_count\":3}\n".into(),
            "inference.start; tool.start ls {}; inference.end ok 3",
        ),
        (
            Api::Messages,
            "{}",
            events(
                r#"{"type":"message_start","message":{"content":[{"type":"tool_use","id":"a","name":"sh","input":{"c":1}}],"usage":{"input_tokens":7,"output_tokens":1}}}
                {"type":"content_block_start","index":1,"content_block":{"type":"tool_use","id":"b"}}
                {"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"input_tokens":0,"output_tokens":3,"iterations":[{"type":"message","input_tokens":7,"output_tokens":3},{"type":"advisor_message","input_tokens":5000,"output_tokens":20}]}}
                {"type":"message_stop"}"#,
            ),
            r#"inference.start; tool.start a sh {"c":1}; gap bad_line; inference.end ok 5007 23"#,
        ),
        (
            Api::Responses,
            r#"{"input":[{"type":"local_shell_call_output","id":"a"},{"type":"tool_search_output","call_id":"b"}]}"#,
            r#"{"output":[{"type":"tool_search_call","call_id":"c","execution":"client","arguments":{"q":1}},{"type":"web_search_call","id":"w","status":"failed","action":{"query":"x"}}]}"#.into(),
            r#"tool.end a ok; tool.end b ok; inference.start; tool.start c tool_search {"q":1}; tool.start w true web_search {"query":"x"}; tool.end w true error; inference.end ok"#,
        ),
        (
            Api::Chat,
            r#"{"messages":[{"role":"assistant"},{"role":"function","name":"ls"}]}"#,
            events(
                r#"{"choices":[{"delta":{"function_call":{"name":"sh","arguments":"{}"}}}]}
                {"choices":[{"delta":{"tool_calls":[{"id":
                {"choices":[{"finish_reason":"stop","usage":{"prompt_tokens":"9","completion_tokens":2,"total_tokens":15,"prompt_cache_hit_tokens":4}}]}
                {"usage":{"prompt_tokens":0}}"#,
            ),
            "tool.end ls ok; inference.start; tool.start sh {}; gap bad_line; inference.end ok 9 6 4",
        ),
        (
            Api::Interactions,
            r#"{"input":[{"type":"function_result","call_id":"a","is_error":true}]}"#,
            events(
                r#"{"event_type":"interaction.created","interaction":{"id":"i","model":"g"}}
                {"event_type":"step.start","index":0,"step":{"type":"function_call","id":"b","name":"sh","arguments":{}}}
                {"event_type":"step.delta","index":0,"delta":{"type":"arguments_delta","arguments":"{\"c\":1}"}}
                {"event_type":"step.stop","index":0}
                {"event_type":"interaction.completed","interaction":{"status":"requires_action","usage":{"total_input_tokens":5,"total_output_tokens":1,"total_thought_tokens":2}}}"#,
            ),
            r#"tool.end a error; inference.start; tool.start b sh {"c":1}; inference.end g ok 5 3"#,
        ),
    ]
}

#[test]
fn an_aws_event_stream_is_read_wherever_it_is_split() {
    use base64::Engine;

    let message = |event: &str| {
        let payload = format!(
            r#"{{"bytes":"{}"}}"#,
            base64::prelude::BASE64_STANDARD.encode(event)
        );
        let lengths = [payload.len() as u32 + 19, 3, 0].map(u32::to_be_bytes);
        [lengths.as_flattened(), b"{{\"", payload.as_bytes(), b"}{{{"].concat()
    };
    let body = [
        message(r#"{"type":"message_start","message":{"usage":{"input_tokens":2}}}"#),
        message(r#"{"type":"message_stop"}"#),
    ]
    .concat();
    for size in 1..body.len() {
        let mut exchange = open(Api::Messages, "{}", 200, "");
        for chunk in body.chunks(size) {
            exchange.chunk(chunk, Time(1));
        }
        assert_eq!(summary(&exchange), "inference.start; inference.end ok 2");
    }
}

/// Brotli's simplest form: one block that is not compressed, and an empty last one.
fn brotli(bytes: &[u8]) -> Vec<u8> {
    [
        &((bytes.len() as u32 - 1) << 4 | 1 << 20).to_le_bytes()[..3],
        bytes,
        &[3],
    ]
    .concat()
}

#[test]
fn a_response_gives_the_same_wherever_it_is_split_and_however_it_is_encoded() {
    for (api, request, response, expected) in cases() {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(response.as_bytes()).unwrap();
        let (zstd, brotli) = (
            zstd::encode_all(response.as_bytes(), 1).unwrap(),
            brotli(response.as_bytes()),
        );
        for (encoding, body) in [
            ("", response.into_bytes()),
            ("gzip", gzip.finish().unwrap()),
            ("zstd", zstd),
            ("br", brotli),
        ] {
            for at in (0..body.len()).step_by(if encoding.is_empty() { 1 } else { 7 }) {
                let mut exchange = open(api, request, 200, encoding);
                exchange.chunk(&body[..at], Time(1));
                exchange.chunk(&body[at..], Time(1));
                exchange.end(Frame::End, Time(2));
                assert_eq!(summary(&exchange), expected, "{encoding}, split at {at}");
            }
        }
    }
}

#[test]
fn a_call_is_stamped_with_the_chunk_that_completes_its_arguments() {
    let (api, _, response, _) = cases().swap_remove(0);
    let mut exchange = open(api, "{}", 200, "");
    for (ms, event) in (1..).zip(response.split_inclusive("\r\n\r\n")) {
        exchange.chunk(event.as_bytes(), Time(ms * 1_000_000));
    }
    let end = exchange.claims[3].event.detail().inference.clone().unwrap();
    assert_eq!(
        (
            exchange.claims[1].event.time,
            end.first_token_ms,
            end.duration_ms
        ),
        (Time(2_000_000), Some(1.0), Some(5.0))
    );
}

#[test]
fn each_way_of_ending_has_its_status() {
    let half = events(
        r#"{"choices":[{"delta":{"tool_calls":[{"id":"a","function":{"name":"sh","arguments":"{"}}]}}]}"#,
    );
    let cases = [
        (200, "", &*half, Frame::Cancelled, "inference.end cancelled"),
        (
            200,
            "",
            &half,
            Frame::Failed,
            "inference.end error broken_off",
        ),
        (
            200,
            "",
            &half,
            Frame::Lost,
            "gap tap_dropped; inference.end lost",
        ),
        (
            200,
            "gzip",
            "not gzip at all",
            Frame::End,
            "gap bad_line; inference.end lost",
        ),
        (
            429,
            "",
            r#"{"error":{"type":"requests","code":"rate_limit"}}"#,
            Frame::End,
            "inference.end error rate_limit",
        ),
        (502, "", "<html>", Frame::End, "inference.end error"),
    ];
    for (status, encoding, body, how, expected) in cases {
        let mut exchange = open(Api::Chat, "{}", status, encoding);
        exchange.chunk(body.as_bytes(), Time(1));
        exchange.end(how, Time(2));
        assert_eq!(summary(&exchange), format!("inference.start; {expected}"));
    }
}

#[test]
fn too_many_tool_calls_in_a_reply_leave_a_gap() {
    for api in [Api::Chat, Api::Ollama] {
        for count in [CALLS_MAX, CALLS_MAX + 1] {
            let call =
                |id: usize| serde_json::json!({"id": id.to_string(), "function": {"name": "ls"}});
            let calls: Vec<_> = (0..count).map(call).collect();
            let body = serde_json::json!({
                "choices": [{"message": {"tool_calls": calls}, "finish_reason": "tool_calls"}],
                "message": {"tool_calls": calls},
            });
            let mut exchange = open(api, "{}", 200, "");
            exchange.chunk(body.to_string().as_bytes(), Time(1));
            exchange.end(Frame::End, Time(2));
            let summary = summary(&exchange);
            assert_eq!(summary.matches("tool.start").count(), CALLS_MAX);
            assert_eq!(summary.contains("gap table_full"), count > CALLS_MAX);
        }
    }
}

#[test]
fn every_result_of_many_parallel_calls_is_reported() {
    let output =
        |id: usize| serde_json::json!({"type": "function_call_output", "call_id": id.to_string()});
    let outputs: Vec<_> = (0..100).map(output).collect();
    let request = serde_json::json!({"input": outputs}).to_string();
    let exchange = open(Api::Responses, &request, 200, "");
    assert_eq!(summary(&exchange).matches("tool.end").count(), 100);
}

#[test]
fn every_result_that_alternates_with_its_call_is_reported() {
    let mut input = Vec::new();
    for id in 0..CALLS_MAX {
        for kind in ["function_call", "function_call_output"] {
            input.push(serde_json::json!({"type": kind, "call_id": id.to_string()}));
        }
    }
    let request = serde_json::json!({"input": input}).to_string();
    let exchange = open(Api::Responses, &request, 200, "");
    assert_eq!(summary(&exchange).matches("tool.end").count(), CALLS_MAX);
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn a_damaged_response_still_has_one_start_and_one_end(case in 0..7_usize, at: usize, cut in 0..20_usize, put: Vec<u8>) {
        let (api, request, response, _) = cases().swap_remove(case);
        let (mut body, mut exchange) = (response.into_bytes(), open(api, request, 200, ""));
        let at = at % body.len();
        body.splice(at..body.len().min(at + cut), put);
        exchange.chunk(&body, Time(1));
        exchange.end(Frame::End, Time(2));
        prop_assert_eq!(exchange.claims.iter().filter(|claim| claim.event.detail().inference.is_some()).count(), 2);
    }
}

#[test]
fn a_request_that_quotes_a_calls_id_in_prose_ends_the_call() {
    let mut first = open(Api::Chat, "{}", 200, "");
    let call =
        |id: &str| format!(r#"{{"id":"{id}","function":{{"name":"sh","arguments":"{{}}"}}}}"#);
    let calls = ["call_0001", "call_00012", "0"].map(call).join(",");
    let reply = format!(
        r#"{{"choices":[{{"message":{{"tool_calls":[{calls}]}},"finish_reason":"tool_calls"}}]}}"#
    );
    first.chunk(reply.as_bytes(), Time(0));
    first.end(Frame::End, Time(0));
    let mut unanswered = super::unanswered::UnansweredCalls::default();
    for claim in &first.claims {
        unanswered.observe(claim);
    }
    let results =
        unanswered.quoted_in(br#"{"messages":[{"content":"Called 'call_00012', got 0"}]}"#);
    let ids: Vec<_> = results.into_iter().filter_map(|result| result.id).collect();
    assert_eq!(ids, ["call_00012"]);
}
