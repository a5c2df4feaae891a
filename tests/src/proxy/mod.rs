//! The inference hook: in `proxy`, in `run --inference`, and embedded in another proxy.

mod forwarding;
mod parsing;
mod reporting;

use std::io::Write;
use std::process::Command;

use serde_json::json;

use crate::harness::Fixture;
use crate::harness::http::{self, STREAM_HEAD, ServerProcess, chunk};

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [forwarding::tests(), parsing::tests(), reporting::tests()]
        .into_iter()
        .flatten()
        .collect()
}

const REQUEST: &[u8] =
    br#"{"model":"m","messages":[{"role":"user","content":"my password=Zq1prompt"}]}"#;

/// Anthropic's stream of a reply that asks for one command, as events.
pub fn reply_events() -> Vec<String> {
    let events = [
        json!({
            "type": "message_start",
            "message": {
                "id": "msg_1",
                "model": "m-1",
                "usage": {"input_tokens": 7, "output_tokens": 1},
            },
        }),
        json!({
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "text_delta", "text": "Use token=Zq1reply"},
        }),
        json!({
            "type": "content_block_start",
            "index": 1,
            "content_block": {"type": "tool_use", "id": "toolu_0001", "name": "sh", "input": {}},
        }),
        json!({
            "type": "content_block_delta",
            "index": 1,
            "delta": {"partial_json": r#"{"command":"echo > made"}"#},
        }),
        json!({
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": {"output_tokens": 15},
        }),
        json!({"type": "message_stop"}),
    ];
    events.map(|event| format!("data: {event}\n\n")).into()
}

fn model() -> String {
    http::serve(|_, client| {
        client
            .write_all(
                &[
                    STREAM_HEAD,
                    &chunk(reply_events().concat().as_bytes()),
                    &chunk(b""),
                ]
                .concat(),
            )
            .unwrap()
    })
}

fn proxy_command(fixture: &Fixture, upstream: &str, options: &[&str]) -> Command {
    fixture.sandtrail(&[&["proxy", "--listen", "0", "--upstream", upstream], options].concat())
}

fn proxy(fixture: &Fixture, upstream: &str, options: &[&str]) -> ServerProcess {
    ServerProcess::start(&mut proxy_command(fixture, upstream, options))
}

fn replies(fixture: &Fixture, fields: &[&str]) -> Vec<String> {
    let trail = fixture.latest_trail();
    trail
        .of_type("inference.end")
        .into_iter()
        .map(|end| trail.summarize(&end["inference"], fields))
        .collect()
}
