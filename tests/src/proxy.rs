//! The inference hook, in `proxy`, in `run --inference`, and in the example of a proxy that embeds it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::process::Command;
use std::sync::{Mutex, mpsc};

use serde_json::{Value, json};

use crate::harness::agent::turn;
use crate::harness::http::{
    self, HttpConnection, HttpMessage, STREAM_HEAD, ServerProcess, chunk, read_chunk,
};
use crate::harness::{
    Fixture, RunExt, SAMPLES, action, env_path, field_text, stderr, stdout, test_program,
    wait_until,
};

tests! {
    recordings_give_their_counts_when_sent_a_byte_at_a_time ["SANDTRAIL_SAMPLES"],
    the_official_clients_work_through_it ["E2E_MODEL_CLIENTS"],
    any_agent_gets_its_calls_named,
    a_run_warns_if_no_request_came,
    responses_are_streamed_and_other_paths_pass_unchanged,
    keys_are_never_stored_and_prompts_only_on_request,
    failures_reach_the_client_and_the_trail,
    a_websocket_is_relayed_and_read,
    honours_the_standard_proxy_variables,
    trusts_the_certificates_in_ssl_cert_file ["openssl", "python3"],
    one_proxy_serves_many_sandboxes,
    the_last_request_reaches_a_slow_daemon,
    warns_if_the_daemon_never_reads_the_last_request,
    the_end_of_the_upstreams_path_is_not_doubled,
    attaches_to_a_sandbox_that_starts_after_the_first_request,
    a_proxy_that_embeds_the_hook_works_without_a_collector,
    its_guards_hold,
}

const REQUEST: &[u8] =
    br#"{"model":"m","messages":[{"role":"user","content":"my password=Zq1prompt"}]}"#;

/// Anthropic's stream of a reply that asks for one command, as events.
pub fn reply_events() -> Vec<String> {
    let events = [
        json!({"type": "message_start", "message": {"id": "msg_1", "model": "m-1", "usage": {"input_tokens": 7, "output_tokens": 1}}}),
        json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Use token=Zq1reply"}}),
        json!({"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "id": "toolu_0001", "name": "sh", "input": {}}}),
        json!({"type": "content_block_delta", "index": 1, "delta": {"partial_json": r#"{"command":"echo > made"}"#}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 15}}),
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

/// An agent that nobody has heard of, which starts its tool before the reply has ended.
fn agent() {
    let mut api = HttpConnection::open(&std::env::var("ANTHROPIC_BASE_URL").unwrap());
    api.post("/v1/messages", &[], REQUEST);
    Command::new("sh")
        .args(["-c", "echo > made"])
        .status()
        .unwrap();
    let result = json!({"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_0001", "is_error": true}]}]});
    api.post(
        "/v1/messages/count_tokens",
        &[],
        result.to_string().as_bytes(),
    );
    api.post("/v1/messages", &[], result.to_string().as_bytes());
}

fn any_agent_gets_its_calls_named(fixture: &Fixture) {
    for has_daemon in [false, true] {
        let _daemon = has_daemon.then(|| fixture.start_daemon(&[]));
        let messages = stderr(
            &fixture
                .run_script(&["--inference"], &action::script(agent))
                .env("ANTHROPIC_BASE_URL", model())
                .assert_success(),
        );
        assert!(
            messages.contains("2 model requests (14 tokens in, 30 out)")
                && !messages.contains("no model request"),
            "{messages}"
        );
        let trail = fixture.latest_trail();
        let call = &fixture.query(&["calls"])[0];
        assert_eq!(
            trail.summarize(call, &["call", "status", "trust", "effects.wrote"]),
            r#"toolu_0001 error host ["made"]"#
        );
        assert_eq!(
            field_text(trail.work_dir_events()[0], "cause.certainty"),
            "exact"
        );
    }
}

fn a_run_warns_if_no_request_came(fixture: &Fixture) {
    let mut run = fixture.run_script(
        &["--inference", "--probes", "off"],
        "echo $OPENAI_BASE_URL $NO_PROXY",
    );
    let output = run
        .env("OPENAI_BASE_URL", "http://127.0.0.1:1/api/v2/")
        .env("HTTP_PROXY", "http://127.0.0.1:1")
        .assert_success();
    assert!(
        stdout(&output).ends_with("/api/v2 127.0.0.1\n") && !stdout(&output).contains(":1/"),
        "{}",
        stdout(&output)
    );
    assert!(stderr(&output).contains("no model request came"));
    let refusal = stderr(
        &fixture
            .run_script(&["--inference"], "true")
            .env("ANTHROPIC_BASE_URL", "nonsense")
            .assert_exit_code(125),
    );
    assert!(
        refusal.contains("ANTHROPIC_BASE_URL is no base URL"),
        "{refusal}"
    );
}

fn responses_are_streamed_and_other_paths_pass_unchanged(fixture: &Fixture) {
    let (resume, resume_signal) = mpsc::channel();
    let resume_signal = Mutex::new(resume_signal);
    let upstream = http::serve(move |request, client| {
        client
            .write_all(
                &[
                    STREAM_HEAD,
                    &chunk(&[request.head.as_bytes(), &request.body].concat()),
                ]
                .concat(),
            )
            .unwrap();
        resume_signal.lock().unwrap().recv().unwrap();
        client.write_all(&chunk(b"")).unwrap();
    });
    let proxy = proxy(fixture, &format!("{upstream}/base"), &[]);
    let mut client = proxy.connect();
    client.send(
        "PUT",
        "/a%2Fb/?q=1&r=%20",
        &["X-Mine: é", "Accept: x/y", "Connection: x-hop", "X-Hop: 1"],
        b"\0\xff",
    );
    assert_eq!(HttpMessage::read_head(&mut client.stream).status(), 200);
    let echo = HttpMessage::read(&mut &read_chunk(&mut client.stream).unwrap()[..]);
    resume.send(()).unwrap();
    let mut lines: Vec<_> = echo.head.trim().lines().collect();
    lines.sort_unstable();
    let host = format!("host: {}", upstream.trim_start_matches("http://"));
    assert_eq!(
        lines,
        [
            "PUT /base/a%2Fb/?q=1&r=%20 HTTP/1.1",
            "accept: x/y",
            "content-length: 2",
            &host,
            "x-mine: é"
        ]
    );
    assert_eq!(
        (echo.body, read_chunk(&mut client.stream)),
        (b"\0\xff".to_vec(), None)
    );
    proxy.stop();
    assert!(fixture.sandbox_names().is_empty());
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

fn failures_reach_the_client_and_the_trail(fixture: &Fixture) {
    const RATE_LIMITED: &[u8] =
        b"HTTP/1.1 429 Slow\r\nretry-after: 3\r\ncontent-length: 31\r\n\r\n\
        {\"error\":{\"type\":\"rate_limit\"}}";
    let upstream = http::serve(|request, client| match request.header("x-do").unwrap() {
        "refuse" => client.write_all(RATE_LIMITED).unwrap(),
        "hang up" => client.shutdown(Shutdown::Both).unwrap(),
        other => {
            let first_event = chunk(reply_events()[0].as_bytes());
            client
                .write_all(&[STREAM_HEAD, &first_event].concat())
                .unwrap();
            if other == "break off" {
                let _ = client.shutdown(Shutdown::Both);
            } else {
                let _ = client.read(&mut [0]);
            }
        }
    });
    let proxy = proxy(fixture, &upstream, &[]);
    let ask = |what: &str| {
        proxy
            .connect()
            .post("/v1/messages", &[&format!("X-Do: {what}")], REQUEST)
    };
    assert_eq!(ask("refuse").header("retry-after"), Some("3"));
    assert!(field_text(&ask("hang up").json(), "error.message").contains("cannot reach"));
    ask("break off");
    let mut client = proxy.connect();
    client.send("POST", "/v1/messages", &["X-Do: wait"], REQUEST);
    HttpMessage::read_head(&mut client.stream);
    read_chunk(&mut client.stream);
    drop(client);
    wait_until("the last end", || {
        !fixture.sandbox_names().is_empty()
            && fixture.query(&["events", "--type", "inference.end"]).len() == 4
    });
    proxy.stop();
    let expected = [
        "error 429 rate_limit",
        "error unreachable",
        "error 200 broken_off 7",
        "cancelled 200 7",
    ];
    assert_eq!(
        replies(
            fixture,
            &[
                "status",
                "http_status",
                "error",
                "input_tokens",
                "output_tokens"
            ]
        ),
        expected
    );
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
    let request = frame(
        &json!({"type": "response.create", "model": "m"}),
        Some([1, 2, 3, 4]),
    );
    let answer = frame(
        &json!({"type": "response.completed", "response": {"usage": {"input_tokens": 3, "output_tokens": 1}}}),
        None,
    );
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
        ["m ok 3"; 2]
    );
}

fn honours_the_standard_proxy_variables(fixture: &Fixture) {
    let forward_proxy = http::serve(|request, client| {
        write!(
            client,
            "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{}",
            request.head.len(),
            request.head
        )
        .unwrap()
    });
    let proxy = ServerProcess::start(
        proxy_command(fixture, "http://models.invalid", &[]).env("HTTP_PROXY", forward_proxy),
    );
    assert!(
        proxy
            .connect()
            .post("/v1/models", &[], b"")
            .body
            .starts_with(b"POST http://models.invalid/v1/models ")
    );
}

fn trusts_the_certificates_in_ssl_cert_file(fixture: &Fixture) {
    let make = "for name in own other; do openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout $name.key -out $name.pem; done";
    fixture.command(["sh", "-ec", make]).assert_success();
    let serve = "import http.server as h, ssl\ns = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)\n\
        c = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)\nc.load_cert_chain('own.pem', 'own.key')\ns.socket = c.wrap_socket(s.socket, server_side=True)\n\
        print(f'https://127.0.0.1:{s.server_port}', flush=True)\ns.serve_forever()";
    let server = ServerProcess::start(&mut fixture.command(["python3", "-c", serve]));
    for (trusted, status) in [("own.pem", 200), ("other.pem", 502)] {
        let mut client = ServerProcess::start(
            proxy_command(fixture, &server.url, &[]).env("SSL_CERT_FILE", trusted),
        )
        .connect();
        client.send("GET", "/own.pem", &[], b"");
        assert_eq!(HttpMessage::read(&mut client.stream).status(), status);
    }
}

fn the_last_request_reaches_a_slow_daemon(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    let proxy = proxy(fixture, &model(), &[]);
    let stopping = daemon.pause_during(|| {
        proxy.connect().post("/v1/messages", &[], REQUEST);
        std::thread::spawn(|| proxy.stop())
    });
    stopping.join().unwrap();
    wait_until("the trail", || fixture.sandbox_names() == ["proxy"]);
    wait_until("the request", || {
        fixture.query(&["events", "--type", "inference.end"]).len() == 1
    });
}

fn warns_if_the_daemon_never_reads_the_last_request(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    let proxy = proxy(fixture, &model(), &[]);
    let messages = daemon.pause_during(|| {
        proxy.connect().post("/v1/messages", &[], REQUEST);
        proxy.stop()
    });
    assert!(
        messages.contains("the last requests may not be recorded"),
        "{messages}"
    );
}

fn one_proxy_serves_many_sandboxes(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&[]);
    let proxy = proxy(fixture, &model(), &[]);
    // What the kernel saw outranks what a path says.
    for (name, prefix) in [("dune", ""), ("reef", "/sandbox/dune")] {
        fixture
            .sandbox_shell(name, &action::script(agent))
            .env("ANTHROPIC_BASE_URL", format!("{}{prefix}", proxy.url))
            .assert_success();
    }
    for prefix in ["/sandbox/reef", "/sandbox/elsewhere", ""] {
        proxy
            .connect()
            .post(&format!("{prefix}/v1/messages"), &[], REQUEST);
    }
    proxy.stop();
    wait_until("the trails", || {
        fixture.sandbox_names() == ["dune", "elsewhere", "proxy", "reef"]
    });
    let requests = |name: &str| {
        fixture
            .query(&["events", name, "--type", "inference.end"])
            .len()
    };
    wait_until("the requests", || {
        ["dune", "reef", "elsewhere", "proxy"].map(requests) == [2, 3, 1, 1]
    });
    assert_eq!(
        field_text(
            &fixture.query(&["events", "reef", "--path", "made"])[0],
            "cause.call"
        ),
        "toolu_0001"
    );
}

fn a_proxy_that_embeds_the_hook_works_without_a_collector(fixture: &Fixture) {
    let upstream = http::serve(|_, client| {
        write!(client, "HTTP/1.0 200 OK\r\n\r\n{}", reply_events().concat()).unwrap();
        client.shutdown(Shutdown::Both).unwrap()
    });
    let mut example = fixture.command([env_path("E2E_EMBEDDED_PROXY")]);
    example.args(["127.0.0.1:0", upstream.trim_start_matches("http://")]);
    let proxy = ServerProcess::start(example.env(
        "SANDTRAIL_SOCKET",
        fixture.data_dir.join("sockets/ingest/ingest.sock"),
    ));
    let ask = || {
        let mut client = proxy.connect();
        client.send("POST", "/v1/messages", &[], REQUEST);
        assert!(
            std::io::read_to_string(client.stream)
                .unwrap()
                .ends_with(&reply_events().concat())
        );
    };
    ask();
    std::thread::sleep(std::time::Duration::from_millis(100));
    let _daemon = fixture.start_daemon(&[]);
    wait_until("the gap", || !fixture.sandbox_names().is_empty());
    ask();
    wait_until("the reply", || {
        replies(fixture, &["output_tokens"]) == ["15"]
    });
    assert_eq!(
        fixture
            .latest_trail()
            .summaries("gap", &["gap.reason", "gap.count"]),
        ["tap_dropped 1"]
    );
}

fn its_guards_hold(fixture: &Fixture) {
    let upstream = model();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    check_guards(
        &|options| proxy_command(fixture, &upstream, options),
        "/v1/messages",
    );
    let taken = listener.local_addr().unwrap().to_string();
    assert!(
        stderr(
            &fixture
                .sandtrail(&["proxy", "--upstream", &upstream, "--listen", &taken])
                .assert_exit_code(1)
        )
        .contains("in use")
    );
    let open = stderr(
        &fixture
            .sandtrail(&["proxy", "--upstream", &upstream, "--listen", "0.0.0.0:0"])
            .assert_exit_code(1),
    );
    assert!(open.contains("SANDTRAIL_TOKEN"), "{open}");
}

/// For both listeners.
pub fn check_guards(command: &dyn Fn(&[&str]) -> Command, path: &str) {
    let plain = ServerProcess::start(&mut command(&["--allow-host", "host.docker.internal"]));
    let origin = |listener: &ServerProcess| listener.url.trim_end_matches("/mcp").to_owned();
    let mut silent = HttpConnection::open(&origin(&plain));
    let mut slow = HttpConnection::open(&origin(&plain));
    slow.send("POST", path, &["Content-Length: 99"], b"{");
    let status = |listener: &ServerProcess, prefix: &str, headers: &[&str]| {
        HttpConnection::open(&origin(listener))
            .post(
                &format!("{prefix}{path}"),
                headers,
                br#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#,
            )
            .status()
    };
    let cases = [
        ("Host: localhost:1", 200),
        ("Host: host.docker.internal", 200),
        ("Host: rebound.example", 403),
        ("Host: 127.0.0.1.example", 403),
        ("Origin: http://[::1]:3000", 200),
        ("Origin: http://localhost.example", 403),
        ("Origin: null", 403),
        ("Content-Length: 67108865", 413),
    ];
    assert_eq!(
        cases.map(|(header, _)| (header, status(&plain, "", &[header]))),
        cases
    );

    let guarded = ServerProcess::start(command(&[]).env("SANDTRAIL_TOKEN", "sesame"));
    let cases = [
        ("", "X-Other: 1", 401),
        ("", "Authorization: Bearer sesam", 401),
        ("/token/other", "X-Other: 1", 401),
        ("", "Authorization: Bearer sesame", 200),
        ("", "X-Sandtrail-Token: sesame", 200),
        ("/token/sesame", "Host: any.example", 200),
        ("/token/sesame", "Origin: http://any.example", 403),
    ];
    assert_eq!(
        cases.map(|(prefix, header, _)| (prefix, header, status(&guarded, prefix, &[header]))),
        cases
    );
    assert_eq!(
        [
            HttpMessage::read(&mut slow.stream).status(),
            HttpMessage::read(&mut silent.stream).status() % 408
        ],
        [408, 0]
    );
}

fn attaches_to_a_sandbox_that_starts_after_the_first_request(fixture: &Fixture) {
    let proxy = proxy(fixture, &model(), &["--sandbox", "dune"]);
    proxy.connect().post("/v1/messages", &[], REQUEST);
    wait_until("its own trail", || !fixture.sandbox_names().is_empty());
    let script = format!("sleep 0.2; {}; sleep 0.5", action::script(agent));
    fixture
        .run_script(&["--name", "dune"], &script)
        .env("ANTHROPIC_BASE_URL", &proxy.url)
        .assert_success();
    assert_eq!(
        field_text(
            &fixture.query(&["events", "dune", "--path", "made"])[0],
            "cause.call"
        ),
        "toolu_0001"
    );
    wait_until("both trails to end", || {
        fixture
            .query(&["sandboxes"])
            .iter()
            .all(|it| it["state"] == "stopped")
    });
}

fn the_end_of_the_upstreams_path_is_not_doubled(fixture: &Fixture) {
    let (sender, heads) = mpsc::channel();
    let upstream = http::serve(move |request, client| {
        sender.send(format!("{request:?}")).unwrap();
        client
            .write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
            .unwrap()
    });
    let proxy = proxy(fixture, &format!("{upstream}/api/v1"), &[]);
    for path in ["/a", "/v1/a", "/api/v1/a"] {
        let mut client = proxy.connect();
        client.send("GET", path, &[], b"");
        assert!(heads.recv().unwrap().contains("GET /api/v1/a "), "{path}");
    }
}
