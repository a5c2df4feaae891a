//! The inference hook, in `proxy`, in `run --inference`, and in the example of a proxy that embeds it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::process::Command;
use std::sync::{Mutex, mpsc};

use serde_json::{Value, json};

use crate::harness::agent::turn;
use crate::harness::http::{self, Connection, Listener, Message, STREAM_HEAD, chunk, read_chunk};
use crate::harness::{
    SAMPLES, Scene, SpawnExt, act, eventually, given, program, stderr, stdout, text,
};

tests! {
    recordings_give_their_counts_when_sent_a_byte_at_a_time ["SANDTRAIL_SAMPLES"],
    the_official_clients_work_through_it ["E2E_MODEL_CLIENTS"],
    any_agent_gets_its_calls_named,
    a_run_says_so_if_no_request_came,
    bytes_pass_as_they_come_and_other_paths_untouched,
    keys_are_never_stored_and_prompts_only_on_request,
    failures_reach_the_client_and_the_trail,
    a_websocket_is_relayed_and_read,
    it_honours_the_usual_proxy_variables,
    it_trusts_the_usual_certificates ["openssl", "python3"],
    one_proxy_serves_many_sandboxes,
    its_last_request_reaches_a_daemon_that_lags,
    it_says_so_if_the_daemon_never_reads_its_last_request,
    the_end_of_the_upstreams_path_is_not_doubled,
    a_sandbox_that_comes_after_a_request_gets_its_own,
    a_proxy_that_embeds_the_hook_goes_on_without_a_collector,
    its_guards_hold,
}

const ASK: &[u8] =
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

fn proxy_command(scene: &Scene, upstream: &str, options: &[&str]) -> Command {
    scene.sandtrail(&[&["proxy", "--listen", "0", "--upstream", upstream], options].concat())
}

fn proxy(scene: &Scene, upstream: &str, options: &[&str]) -> Listener {
    Listener::start(&mut proxy_command(scene, upstream, options))
}

fn replies(scene: &Scene, fields: &[&str]) -> Vec<String> {
    let trail = scene.trail();
    trail
        .of("inference.end")
        .into_iter()
        .map(|end| trail.brief(&end["inference"], fields))
        .collect()
}

fn recordings_give_their_counts_when_sent_a_byte_at_a_time(scene: &Scene) {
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
                std::fs::read(given(SAMPLES).join(format!("llm-wire/{name}.{ending}"))).ok()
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
        let proxy = proxy(scene, &upstream, &[]);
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
            replies(scene, &["model", "status", "input_tokens", "output_tokens"]),
            counts.map(|it| format!("{model} ok {it}"))
        );
        let ended: Vec<_> = scene
            .json(&["calls"])
            .iter()
            .filter(|call| call["status"] == "ok")
            .map(|call| text(call, "tool"))
            .collect();
        assert_eq!(ended.join(" "), tools);
    }
}

fn the_official_clients_work_through_it(scene: &Scene) {
    let model = scene.model(&json!([turn(&[("sh", json!({"command": "ls"}))])]));
    let mut run = scene.sandtrail(&["run", "--inference", "--"]);
    run.arg(given("E2E_MODEL_CLIENTS").join("bin/python"))
        .arg(program("model_clients.py"));
    run.env("OPENAI_BASE_URL", format!("{}/v1", model.url))
        .env("ANTHROPIC_BASE_URL", &model.url);
    assert_eq!(
        stdout(
            &run.env("OPENAI_API_KEY", "dummy")
                .env("ANTHROPIC_API_KEY", "dummy")
                .succeed()
        ),
        "done\n".repeat(6)
    );
    assert_eq!(
        replies(scene, &["status", "input_tokens", "output_tokens"]),
        ["ok 10 5"; 12]
    );
    let trail = scene.trail();
    let calls: Vec<_> = scene
        .json(&["calls"])
        .iter()
        .map(|call| trail.brief(call, &["tool", "arguments.command", "status", "trust"]))
        .collect();
    assert_eq!(calls, ["sh ls ok host"; 6]);
}

/// An agent that nobody has heard of, which starts its tool before the reply has ended.
fn agent() {
    let mut api = Connection::to(&std::env::var("ANTHROPIC_BASE_URL").unwrap());
    api.post("/v1/messages", &[], ASK);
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

fn any_agent_gets_its_calls_named(scene: &Scene) {
    for has_daemon in [false, true] {
        let _daemon = has_daemon.then(|| scene.daemon(&[]));
        let said = stderr(
            &scene
                .run(&["--inference"], &act::script(agent))
                .env("ANTHROPIC_BASE_URL", model())
                .succeed(),
        );
        assert!(
            said.contains("2 model requests (14 tokens in, 30 out)")
                && !said.contains("no model request"),
            "{said}"
        );
        let trail = scene.trail();
        let call = &scene.json(&["calls"])[0];
        assert_eq!(
            trail.brief(call, &["call", "status", "trust", "effects.wrote"]),
            r#"toolu_0001 error host ["made"]"#
        );
        assert_eq!(text(trail.in_work()[0], "cause.certainty"), "exact");
    }
}

fn a_run_says_so_if_no_request_came(scene: &Scene) {
    let mut run = scene.run(
        &["--inference", "--probes", "off"],
        "echo $OPENAI_BASE_URL $NO_PROXY",
    );
    let output = run
        .env("OPENAI_BASE_URL", "http://127.0.0.1:1/api/v2/")
        .env("HTTP_PROXY", "http://127.0.0.1:1")
        .succeed();
    assert!(
        stdout(&output).ends_with("/api/v2 127.0.0.1\n") && !stdout(&output).contains(":1/"),
        "{}",
        stdout(&output)
    );
    assert!(stderr(&output).contains("no model request came"));
    let refusal = stderr(
        &scene
            .run(&["--inference"], "true")
            .env("ANTHROPIC_BASE_URL", "nonsense")
            .exit_with(125),
    );
    assert!(
        refusal.contains("ANTHROPIC_BASE_URL is no base URL"),
        "{refusal}"
    );
}

fn bytes_pass_as_they_come_and_other_paths_untouched(scene: &Scene) {
    let (go_on, may_go_on) = mpsc::channel();
    let may_go_on = Mutex::new(may_go_on);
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
        may_go_on.lock().unwrap().recv().unwrap();
        client.write_all(&chunk(b"")).unwrap();
    });
    let proxy = proxy(scene, &format!("{upstream}/base"), &[]);
    let mut client = proxy.connect();
    client.send(
        "PUT",
        "/a%2Fb/?q=1&r=%20",
        &["X-Mine: é", "Accept: x/y", "Connection: x-hop", "X-Hop: 1"],
        b"\0\xff",
    );
    assert_eq!(Message::read_head(&mut client.line).status(), 200);
    let echo = Message::read(&mut &read_chunk(&mut client.line).unwrap()[..]);
    go_on.send(()).unwrap();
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
        (echo.body, read_chunk(&mut client.line)),
        (b"\0\xff".to_vec(), None)
    );
    proxy.stop();
    assert!(scene.names().is_empty());
}

fn keys_are_never_stored_and_prompts_only_on_request(scene: &Scene) {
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
        let proxy = proxy(scene, &model().replace("//", "//me:Zq1url@"), options);
        proxy.connect().post(
            "/v1/messages?key=Zq1query",
            &["X-Api-Key: Zq1header", "Authorization: Bearer Zq1bearer"],
            ASK,
        );
        assert!(!proxy.stop().contains("Zq1"));
        let trail = scene.trail();
        let kept = [
            text(trail.of("inference.start")[0], "inference.prompt"),
            text(trail.of("inference.end")[0], "inference.reply"),
        ];
        assert_eq!(
            kept.each_ref()
                .map(|text| if text.len() == 71 { &text[..7] } else { text }),
            [prompt, reply]
        );
        let stored = std::fs::read(text(&scene.json(&["sandboxes"])[0], "trail")).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains("Zq1"));
    }
}

fn failures_reach_the_client_and_the_trail(scene: &Scene) {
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
    let proxy = proxy(scene, &upstream, &[]);
    let ask = |what: &str| {
        proxy
            .connect()
            .post("/v1/messages", &[&format!("X-Do: {what}")], ASK)
    };
    assert_eq!(ask("refuse").header("retry-after"), Some("3"));
    assert!(text(&ask("hang up").json(), "error.message").contains("cannot reach"));
    ask("break off");
    let mut client = proxy.connect();
    client.send("POST", "/v1/messages", &["X-Do: wait"], ASK);
    Message::read_head(&mut client.line);
    read_chunk(&mut client.line);
    drop(client);
    eventually("the last end", || {
        !scene.names().is_empty() && scene.json(&["events", "--type", "inference.end"]).len() == 4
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
            scene,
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

fn a_websocket_is_relayed_and_read(scene: &Scene) {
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
    let said = answer.clone();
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
        let mut heard = expected.clone();
        while client.read_exact(&mut heard).is_ok() && heard == expected {
            client.write_all(&said).unwrap();
        }
    });
    let proxy = proxy(scene, &upstream, &[]);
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
    assert_eq!(Message::read_head(&mut client.line).status(), 101);
    for _ in 0..2 {
        let mut heard = vec![0; answer.len()];
        client.line.get_mut().write_all(&request).unwrap();
        client.line.read_exact(&mut heard).unwrap();
        assert_eq!(heard, answer);
    }
    proxy.stop();
    assert_eq!(
        replies(scene, &["model", "status", "input_tokens"]),
        ["m ok 3"; 2]
    );
}

fn it_honours_the_usual_proxy_variables(scene: &Scene) {
    let onward = http::serve(|request, client| {
        write!(
            client,
            "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{}",
            request.head.len(),
            request.head
        )
        .unwrap()
    });
    let proxy = Listener::start(
        proxy_command(scene, "http://models.invalid", &[]).env("HTTP_PROXY", onward),
    );
    assert!(
        proxy
            .connect()
            .post("/v1/models", &[], b"")
            .body
            .starts_with(b"POST http://models.invalid/v1/models ")
    );
}

fn it_trusts_the_usual_certificates(scene: &Scene) {
    let make = "for name in own other; do openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout $name.key -out $name.pem; done";
    scene.command(["sh", "-ec", make]).succeed();
    let serve = "import http.server as h, ssl\ns = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)\n\
        c = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)\nc.load_cert_chain('own.pem', 'own.key')\ns.socket = c.wrap_socket(s.socket, server_side=True)\n\
        print(f'https://127.0.0.1:{s.server_port}', flush=True)\ns.serve_forever()";
    let server = Listener::start(&mut scene.command(["python3", "-c", serve]));
    for (trusted, status) in [("own.pem", 200), ("other.pem", 502)] {
        let mut client =
            Listener::start(proxy_command(scene, &server.url, &[]).env("SSL_CERT_FILE", trusted))
                .connect();
        client.send("GET", "/own.pem", &[], b"");
        assert_eq!(Message::read(&mut client.line).status(), status);
    }
}

fn its_last_request_reaches_a_daemon_that_lags(scene: &Scene) {
    let daemon = scene.daemon(&[]);
    let proxy = proxy(scene, &model(), &[]);
    let stopping = daemon.lag_behind(|| {
        proxy.connect().post("/v1/messages", &[], ASK);
        std::thread::spawn(|| proxy.stop())
    });
    stopping.join().unwrap();
    eventually("the trail", || scene.names() == ["proxy"]);
    eventually("the request", || {
        scene.json(&["events", "--type", "inference.end"]).len() == 1
    });
}

fn it_says_so_if_the_daemon_never_reads_its_last_request(scene: &Scene) {
    let daemon = scene.daemon(&[]);
    let proxy = proxy(scene, &model(), &[]);
    let said = daemon.lag_behind(|| {
        proxy.connect().post("/v1/messages", &[], ASK);
        proxy.stop()
    });
    assert!(
        said.contains("the last requests may not be recorded"),
        "{said}"
    );
}

fn one_proxy_serves_many_sandboxes(scene: &Scene) {
    let _daemon = scene.daemon(&[]);
    let proxy = proxy(scene, &model(), &[]);
    // What the kernel saw outranks what a path says.
    for (name, prefix) in [("dune", ""), ("reef", "/sandbox/dune")] {
        scene
            .boxed(name, &act::script(agent))
            .env("ANTHROPIC_BASE_URL", format!("{}{prefix}", proxy.url))
            .succeed();
    }
    for prefix in ["/sandbox/reef", "/sandbox/elsewhere", ""] {
        proxy
            .connect()
            .post(&format!("{prefix}/v1/messages"), &[], ASK);
    }
    proxy.stop();
    eventually("the trails", || {
        scene.names() == ["dune", "elsewhere", "proxy", "reef"]
    });
    let requests = |name: &str| {
        scene
            .json(&["events", name, "--type", "inference.end"])
            .len()
    };
    eventually("the requests", || {
        ["dune", "reef", "elsewhere", "proxy"].map(requests) == [2, 3, 1, 1]
    });
    assert_eq!(
        text(
            &scene.json(&["events", "reef", "--path", "made"])[0],
            "cause.call"
        ),
        "toolu_0001"
    );
}

fn a_proxy_that_embeds_the_hook_goes_on_without_a_collector(scene: &Scene) {
    let upstream = http::serve(|_, client| {
        write!(client, "HTTP/1.0 200 OK\r\n\r\n{}", reply_events().concat()).unwrap();
        client.shutdown(Shutdown::Both).unwrap()
    });
    let mut example = scene.command([given("E2E_EMBEDDED_PROXY")]);
    example.args(["127.0.0.1:0", upstream.trim_start_matches("http://")]);
    let proxy = Listener::start(example.env(
        "SANDTRAIL_SOCKET",
        scene.data.join("sockets/ingest/ingest.sock"),
    ));
    let ask = || {
        let mut client = proxy.connect();
        client.send("POST", "/v1/messages", &[], ASK);
        assert!(
            std::io::read_to_string(client.line)
                .unwrap()
                .ends_with(&reply_events().concat())
        );
    };
    ask();
    std::thread::sleep(std::time::Duration::from_millis(100));
    let _daemon = scene.daemon(&[]);
    eventually("the gap", || !scene.names().is_empty());
    ask();
    eventually("the reply", || replies(scene, &["output_tokens"]) == ["15"]);
    assert_eq!(
        scene.trail().list("gap", &["gap.reason", "gap.count"]),
        ["tap_dropped 1"]
    );
}

fn its_guards_hold(scene: &Scene) {
    let upstream = model();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    check_guards(
        &|options| proxy_command(scene, &upstream, options),
        "/v1/messages",
    );
    let taken = listener.local_addr().unwrap().to_string();
    assert!(
        stderr(
            &scene
                .sandtrail(&["proxy", "--upstream", &upstream, "--listen", &taken])
                .exit_with(1)
        )
        .contains("in use")
    );
    let open = stderr(
        &scene
            .sandtrail(&["proxy", "--upstream", &upstream, "--listen", "0.0.0.0:0"])
            .exit_with(1),
    );
    assert!(open.contains("SANDTRAIL_TOKEN"), "{open}");
}

/// For both listeners.
pub fn check_guards(command: &dyn Fn(&[&str]) -> Command, path: &str) {
    let plain = Listener::start(&mut command(&["--allow-host", "host.docker.internal"]));
    let origin = |listener: &Listener| listener.url.trim_end_matches("/mcp").to_owned();
    let mut silent = Connection::to(&origin(&plain));
    let mut slow = Connection::to(&origin(&plain));
    slow.send("POST", path, &["Content-Length: 99"], b"{");
    let status = |listener: &Listener, prefix: &str, headers: &[&str]| {
        Connection::to(&origin(listener))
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

    let guarded = Listener::start(command(&[]).env("SANDTRAIL_TOKEN", "sesame"));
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
            Message::read(&mut slow.line).status(),
            Message::read(&mut silent.line).status() % 408
        ],
        [408, 0]
    );
}

fn a_sandbox_that_comes_after_a_request_gets_its_own(scene: &Scene) {
    let proxy = proxy(scene, &model(), &["--sandbox", "dune"]);
    proxy.connect().post("/v1/messages", &[], ASK);
    eventually("its own trail", || !scene.names().is_empty());
    let script = format!("sleep 0.2; {}; sleep 0.5", act::script(agent));
    scene
        .run(&["--name", "dune"], &script)
        .env("ANTHROPIC_BASE_URL", &proxy.url)
        .succeed();
    assert_eq!(
        text(
            &scene.json(&["events", "dune", "--path", "made"])[0],
            "cause.call"
        ),
        "toolu_0001"
    );
    eventually("both trails to end", || {
        scene
            .json(&["sandboxes"])
            .iter()
            .all(|it| it["state"] == "stopped")
    });
}

fn the_end_of_the_upstreams_path_is_not_doubled(scene: &Scene) {
    let (sender, heads) = mpsc::channel();
    let upstream = http::serve(move |request, client| {
        sender.send(format!("{request:?}")).unwrap();
        client
            .write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
            .unwrap()
    });
    let proxy = proxy(scene, &format!("{upstream}/api/v1"), &[]);
    for path in ["/a", "/v1/a", "/api/v1/a"] {
        let mut client = proxy.connect();
        client.send("GET", path, &[], b"");
        assert!(heads.recv().unwrap().contains("GET /api/v1/a "), "{path}");
    }
}
