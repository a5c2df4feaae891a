//! How requests reach the right trail: in a run, under a daemon, and from an embedded hook.

use std::io::Write;
use std::net::Shutdown;
use std::process::Command;

use serde_json::json;

use super::{REQUEST, model, proxy, replies, reply_events};
use crate::harness::http::{self, HttpConnection, ServerProcess};
use crate::harness::{Fixture, RunExt, action, env_path, field_text, stderr, stdout, wait_until};

tests! {
    the_agent_keeps_its_model_when_the_recorder_is_killed,
    any_agent_gets_its_calls_named,
    a_run_warns_if_no_request_came,
    the_last_request_reaches_a_slow_daemon,
    warns_if_the_daemon_never_reads_the_last_request,
    one_proxy_serves_many_sandboxes,
    a_proxy_that_embeds_the_hook_works_without_a_collector,
    attaches_to_a_sandbox_that_starts_after_the_first_request,
}

/// An agent with no profile, which starts its tool before the reply has ended.
fn agent() {
    let mut api = HttpConnection::open(&std::env::var("ANTHROPIC_BASE_URL").unwrap());
    api.post("/v1/messages", &[], REQUEST);
    Command::new("sh")
        .args(["-c", "echo > made"])
        .status()
        .unwrap();
    let result = json!({
        "messages": [{
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "toolu_0001", "is_error": true}],
        }],
    });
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
    let requests = |name: &str| {
        fixture
            .query(&["events", name, "--type", "inference.end"])
            .len()
    };
    // Until its own requests have arrived, the sandbox may not have ended.
    wait_until("the sandbox's own requests", || requests("reef") == 2);
    for prefix in ["/sandbox/reef", "/sandbox/elsewhere", ""] {
        proxy
            .connect()
            .post(&format!("{prefix}/v1/messages"), &[], REQUEST);
    }
    proxy.stop();
    wait_until("the trails", || {
        fixture.sandbox_names() == ["dune", "elsewhere", "proxy", "reef"]
    });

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

fn the_agent_keeps_its_model_when_the_recorder_is_killed(fixture: &Fixture) {
    let script = format!(
        "echo $ANTHROPIC_BASE_URL > url; until [ -e go ]; do sleep 0.05; done; {} && echo > answered",
        action::script(agent)
    );
    let mut run = fixture
        .run_script(&["--inference"], &script)
        .env("ANTHROPIC_BASE_URL", model())
        .spawn_piped();
    let address = fixture.wait_for_file("url").replace("http://", "");
    for pid in [fixture.collector_pid(), run.id().into()] {
        crate::harness::send_signal(pid, libc::SIGKILL);
    }
    run.wait().unwrap();
    fixture.write("go", "");
    fixture.wait_for_file("answered");
    wait_until("the proxy to end", || {
        std::net::TcpStream::connect(&address).is_err()
    });
}
