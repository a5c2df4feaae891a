//! What the proxy reads from model traffic, and what it stores of it.

use std::io::{Read, Write};

use serde_json::{Value, json};

use super::{REQUEST, model, proxy, replies};
use crate::harness::agent::turn;
use crate::harness::http::{self, HttpMessage, STREAM_HEAD, chunk};
use crate::harness::{Fixture, RunExt, SAMPLES, env_path, field_text, stdout, test_program};

tests! {
    recordings_give_their_counts_when_sent_a_byte_at_a_time ["SANDTRAIL_SAMPLES"],
    the_official_clients_work_through_it ["E2E_MODEL_CLIENTS"],
    keys_are_never_stored_and_prompts_only_on_request,
    a_websocket_is_relayed_and_read,
}

fn recordings_give_their_counts_when_sent_a_byte_at_a_time(fixture: &Fixture) {
    let known = [
        (
            "openai-chat",
            "/v1/chat/completions",
            "gpt-4o-mini-2024-07-18",
            "multiply",
            ["54 20", "87 26"],
        ),
        (
            "openai-chat-compat",
            "/v1/chat/completions",
            "moonshotai/kimi-k2",
            "llm_version",
            ["57 17", "107 15"],
        ),
        (
            "openai-responses",
            "/v1/responses",
            "gpt-5.5-2026-04-23",
            "multiply",
            ["58 23", "94 18"],
        ),
        (
            "openai-responses-plain",
            "/v1/responses",
            "gpt-5.5-2026-04-23",
            "multiply",
            ["58 23", "94 17"],
        ),
        (
            "anthropic",
            "/v1/messages",
            "claude-haiku-4-5-20251001",
            "pelican_name_generator pelican_name_generator",
            ["542 62", "678 82"],
        ),
        (
            "gemini",
            "/v1beta/models/g:streamGenerateContent",
            "gemini-3-flash-preview",
            "multiply",
            ["60 48", "121 9"],
        ),
    ];
    fn read(name: &str) -> Vec<u8> {
        ["sse", "json"]
            .iter()
            .find_map(|ending| {
                std::fs::read(env_path(SAMPLES).join(format!("llm-wire/{name}.{ending}"))).ok()
            })
            .unwrap()
    }
    let upstream = http::serve(|request, client| {
        let bytes = read(&format!(
            "{}.response",
            request.header("x-recording").unwrap()
        ));
        client
            .write_all(
                &[
                    STREAM_HEAD.to_vec(),
                    bytes.chunks(1).flat_map(chunk).collect(),
                    chunk(b""),
                ]
                .concat(),
            )
            .unwrap();
    });
    for (name, path, model, tools, counts) in known {
        let proxy = proxy(fixture, &upstream, &[]);
        for turn in [format!("{name}-1"), format!("{name}-2")] {
            let response = proxy.connect().post(
                path,
                &[&format!("X-Recording: {turn}")],
                &read(&format!("{turn}.request")),
            );
            assert!(response.body == read(&format!("{turn}.response")), "{turn}");
        }
        proxy.stop();
        assert_eq!(
            replies(
                fixture,
                &["model", "status", "input_tokens", "output_tokens"]
            ),
            counts.map(|it| format!("{model} ok {it}"))
        );
        let ended: Vec<_> = fixture
            .query(&["calls"])
            .iter()
            .filter(|call| call["status"] == "ok")
            .map(|call| field_text(call, "tool"))
            .collect();
        assert_eq!(ended.join(" "), tools);
    }
}

fn the_official_clients_work_through_it(fixture: &Fixture) {
    let model = fixture.start_model(&json!([turn(&[("sh", json!({"command": "ls"}))])]));
    let mut run = fixture.sandtrail(&["run", "--inference", "--"]);
    run.arg(env_path("E2E_MODEL_CLIENTS").join("bin/python"))
        .arg(test_program("model_clients.py"));
    run.env("OPENAI_BASE_URL", format!("{}/v1", model.url))
        .env("ANTHROPIC_BASE_URL", &model.url);
    assert_eq!(
        stdout(
            &run.env("OPENAI_API_KEY", "dummy")
                .env("ANTHROPIC_API_KEY", "dummy")
                .assert_success()
        ),
        "done\n".repeat(6)
    );
    assert_eq!(
        replies(fixture, &["status", "input_tokens", "output_tokens"]),
        ["ok 10 5"; 12]
    );
    let trail = fixture.latest_trail();
    let calls: Vec<_> = fixture
        .query(&["calls"])
        .iter()
        .map(|call| trail.summarize(call, &["tool", "arguments.command", "status", "trust"]))
        .collect();
    assert_eq!(calls, ["sh ls ok host"; 6]);
}

fn keys_are_never_stored_and_prompts_only_on_request(fixture: &Fixture) {
    let cases: [(&[&str], &str, &str); 3] = [
        (&[], "", ""),
        (
            &["--capture"],
            "my password=[redacted]",
            "Use token=[redacted]",
        ),
        (&["--capture", "hashes"], "sha256:", "sha256:"),
    ];
    for (options, prompt, reply) in cases {
        let proxy = proxy(fixture, &model().replace("//", "//me:Zq1url@"), options);
        proxy.connect().post(
            "/v1/messages?key=Zq1query",
            &["X-Api-Key: Zq1header", "Authorization: Bearer Zq1bearer"],
            REQUEST,
        );
        assert!(!proxy.stop().contains("Zq1"));
        let trail = fixture.latest_trail();
        let kept = [
            field_text(trail.of_type("inference.start")[0], "inference.prompt"),
            field_text(trail.of_type("inference.end")[0], "inference.reply"),
        ];
        assert_eq!(
            kept.each_ref()
                .map(|text| if text.len() == 71 { &text[..7] } else { text }),
            [prompt, reply]
        );
        let stored = std::fs::read(field_text(&fixture.query(&["sandboxes"])[0], "trail")).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains("Zq1"));
    }
}

fn a_websocket_is_relayed_and_read(fixture: &Fixture) {
    fn frame(message: &Value, mask: Option<[u8; 4]>) -> Vec<u8> {
        let payload = message.to_string().into_bytes();
        let key = mask.unwrap_or_default();
        let masked = payload
            .iter()
            .zip(key.iter().cycle())
            .map(|(byte, key)| byte ^ key)
            .collect();
        [
            vec![
                0x81,
                payload.len() as u8 | if mask.is_some() { 0x80 } else { 0 },
            ],
            mask.into_iter().flatten().collect(),
            masked,
        ]
        .concat()
    }
    // Two requests overlap, and the second is answered first.
    let request = ["a", "b"]
        .map(|lane| {
            frame(
                &json!({"type": "response.create", "model": lane, "stream_id": lane}),
                Some([1, 2, 3, 4]),
            )
        })
        .concat();
    let answer = [("b", 4), ("a", 3)]
        .map(|(lane, tokens)| {
            let response = json!({"usage": {"input_tokens": tokens, "output_tokens": 1}});
            frame(
                &json!({"type": "response.completed", "stream_id": lane, "response": response}),
                None,
            )
        })
        .concat();
    let expected = request.clone();
    let response = answer.clone();
    let upstream = http::serve(move |opening, client| {
        assert_eq!(
            [
                opening.header("upgrade"),
                opening.header("sec-websocket-extensions")
            ],
            [Some("websocket"), None]
        );
        client
            .write_all(
                b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
            )
            .unwrap();
        let mut received = expected.clone();
        while client.read_exact(&mut received).is_ok() && received == expected {
            client.write_all(&response).unwrap();
        }
    });
    let proxy = proxy(fixture, &upstream, &[]);
    let mut client = proxy.connect();
    client.send(
        "GET",
        "/v1/responses",
        &[
            "Connection: Upgrade",
            "Upgrade: websocket",
            "Sec-WebSocket-Extensions: permessage-deflate",
        ],
        b"",
    );
    assert_eq!(HttpMessage::read_head(&mut client.stream).status(), 101);
    for _ in 0..2 {
        let mut received = vec![0; answer.len()];
        client.stream.get_mut().write_all(&request).unwrap();
        client.stream.read_exact(&mut received).unwrap();
        assert_eq!(received, answer);
    }
    proxy.stop();
    assert_eq!(
        replies(fixture, &["model", "status", "input_tokens"]),
        ["b ok 4", "a ok 3", "b ok 4", "a ok 3"]
    );
}
