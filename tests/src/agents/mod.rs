//! Real agents, and the MCP conformance suite. Only `cargo xtask test --heavy` runs these.

pub mod everyday;

use serde_json::json;

use crate::harness::agent::turn;
use crate::harness::http::ServerProcess;
use crate::harness::{Fixture, RunExt, env_path, field_text, stderr, stdout, wait_until};

tests! {
    claude_code_needs_no_set_up ["E2E_AGENTS", "python3"],
    the_recipes_for_claude_code_and_codex_work_as_written ["E2E_AGENTS", "git", "python3"],
    codex_needs_no_set_up ["E2E_AGENTS", "python3"],
    claude_code_hook_and_transcript_merge_into_one_call ["E2E_AGENTS", "python3"],
    the_proxy_and_a_transcript_give_one_call_and_one_request ["E2E_AGENTS", "python3"],
    causes_are_right_for_claude_code_by_its_transcript ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_claude_code_by_its_hook ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_codex_in_its_sandbox ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_codex_in_code_mode ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_opencode_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_gemini_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_mini_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_claude_code_in_its_sandbox ["E2E_AGENTS", "bwrap", "socat", "git", "python3"],
    causes_are_right_for_claude_code_without_its_profile ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_gemini_by_its_transcript ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_opencode_by_its_transcript ["E2E_AGENTS", "git", "python3"],
    codex_terminal_input_belongs_to_the_call_that_typed_it ["E2E_AGENTS", "python3"],
    the_conformance_suite_scores_the_same_through_the_bridge ["E2E_AGENTS", "E2E_NODE"],
}

fn calls(fixture: &Fixture, fields: &[&str]) -> Vec<String> {
    let trail = fixture.latest_trail();
    let mut calls: Vec<_> = fixture
        .query(&["calls"])
        .iter()
        .map(|call| trail.summarize(call, fields))
        .collect();
    calls.sort();
    calls
}

fn claude_code_needs_no_set_up(fixture: &Fixture) {
    let task = json!({
        "description": "d",
        "prompt": "SUBAGENT go",
        "subagent_type": "general-purpose",
        "run_in_background": false,
    });
    let turns = json!({
        "main": [turn(&[("Bash", json!({"command": "false"}))]), turn(&[("Agent", task)])],
        "SUBAGENT": [turn(&[("Bash", json!({"command": "true"}))])],
    });
    let model = fixture.start_model(&turns);
    // Each run finds the transcripts of the earlier ones in its folder.
    for probes in ["auto", "off", "auto"] {
        let messages = stderr(
            &fixture
                .run_agent(&["--probes", probes], "claude", &model)
                .assert_success(),
        );
        assert!(
            messages.contains("3 tool calls")
                && messages.contains("model requests")
                && messages.contains("none lost"),
            "{messages}"
        );
        let expected = [
            "toolu_mock0x0x0 Bash error",
            "toolu_mock0x1x0 Agent ok",
            "toolu_mock1x0x0 Bash ok toolu_mock0x1x0",
        ];
        assert_eq!(
            calls(fixture, &["call", "tool", "status", "parent"]),
            expected
        );
    }
}

fn codex_needs_no_set_up(fixture: &Fixture) {
    let model = fixture.start_model(&json!([turn(&[
        ("exec_command", json!({"cmd": "echo > made"})),
        ("exec_command", json!({"cmd": "exit 3"}))
    ])]));
    for probes in ["off", "auto"] {
        let messages = stderr(
            &fixture
                .run_agent(&["--probes", probes], "codex", &model)
                .assert_success(),
        );
        assert!(
            messages.contains("2 model requests (20 tokens in, 10 out)"),
            "{messages}"
        );
        assert_eq!(
            calls(fixture, &["call", "status"]),
            ["call_mock0x0x0 ok", "call_mock0x0x1 error"]
        );
    }
    let write = &fixture.query(&["events", "--path", &fixture.path("made")])[0];
    assert_eq!(
        [
            field_text(write, "cause.call"),
            field_text(write, "cause.certainty")
        ],
        ["call_mock0x0x0", "exact"]
    );
}

fn claude_code_hook_and_transcript_merge_into_one_call(fixture: &Fixture) {
    fixture.write_settings(
        "claude",
        "settings.json",
        &stdout(
            &fixture
                .sandtrail(&["hook", "--print-settings"])
                .assert_success(),
        ),
    );
    let model = fixture.start_model(&json!([turn(&[("Bash", json!({"command": "true"}))])]));
    fixture.run_agent(&[], "claude", &model).assert_success();
    let calls = calls(fixture, &["status", "sources"]);
    assert!(
        calls.len() == 1
            && ["ok", "hook", "claude-code"]
                .iter()
                .all(|word| calls[0].contains(word)),
        "{calls:?}"
    );
}

fn the_proxy_and_a_transcript_give_one_call_and_one_request(fixture: &Fixture) {
    let model = fixture.start_model(&json!([turn(&[("Bash", json!({"command": "false"}))])]));
    let messages = stderr(
        &fixture
            .run_agent(&["--inference"], "claude", &model)
            .assert_success(),
    );
    assert!(
        messages.contains("2 model requests (20 tokens in, 10 out)"),
        "{messages}"
    );
    assert_eq!(
        calls(fixture, &["status", "trust", "sources"]),
        [r#"error host ["proxy","claude-code"]"#]
    );

    let mut model = fixture.start_model(&json!([turn(&[(
        "exec_command",
        json!({"cmd": "exit 3"})
    )])]));
    let upstream = std::mem::replace(&mut model.url, "http://127.0.0.1:9277".into());
    let messages = stderr(
        &fixture
            .run_agent(
                &["--listen", "9277", "--upstream", &upstream],
                "codex",
                &model,
            )
            .assert_success(),
    );
    assert!(
        messages.contains("2 model requests (20 tokens in, 10 out)"),
        "{messages}"
    );
    assert_eq!(calls(fixture, &["status", "trust"]), ["error host"]);
}

fn the_conformance_suite_scores_the_same_through_the_bridge(fixture: &Fixture) {
    let node = env_path("E2E_NODE");
    let programs = env_path("E2E_AGENTS").join("node_modules/.bin");
    let score = |url: &str| {
        let output = fixture
            .command([&node, &programs.join("conformance")])
            .args(["server", "--url", url])
            .output()
            .unwrap();
        let lines: Vec<_> = stdout(&output)
            .lines()
            .filter(|line| line.starts_with(['✓', '✗']))
            .map(str::to_owned)
            .collect();
        assert!(lines.len() > 20, "{}", stderr(&output));
        lines
    };
    let server = [node.clone(), programs.join("mcp-server-everything")];
    let mut direct = fixture
        .command(&server)
        .arg("streamableHttp")
        .env("PORT", "3001")
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    wait_until("the server", || {
        std::net::TcpStream::connect("127.0.0.1:3001").is_ok()
    });
    let directly = score("http://127.0.0.1:3001/mcp");
    direct.kill().unwrap();
    direct.wait().unwrap();

    let bridge = ServerProcess::start(
        fixture
            .sandtrail(&["mcp", "--listen", "0", "--allow", "*", "--"])
            .args(&server)
            .arg("stdio"),
    );
    let differences: Vec<_> = directly
        .iter()
        .zip(score(&bridge.url))
        .filter(|(a, b)| *a != b)
        .map(|(a, b)| format!("{a} → {b}"))
        .collect();
    let explained = [
        // A quick answer comes as JSON, so there is no stream for the second check to look at.
        "✓ server-sse-multiple-streams: 2 passed, 0 failed → ✓ server-sse-multiple-streams: 1 \
         passed, 0 failed",
        // The server itself lets any Host in.
        "✗ dns-rebinding-protection: 1 passed, 1 failed → ✓ dns-rebinding-protection: 2 passed, \
         0 failed",
    ];
    assert_eq!(differences, explained);
}

fn causes_are_right_for_claude_code_by_its_transcript(fixture: &Fixture) {
    crate::attribution::check(fixture, "claude");
}

fn causes_are_right_for_claude_code_by_its_hook(fixture: &Fixture) {
    crate::attribution::check(fixture, "claude hook");
}

fn causes_are_right_for_codex_in_its_sandbox(fixture: &Fixture) {
    crate::attribution::check(fixture, "codex");
}

fn causes_are_right_for_codex_in_code_mode(fixture: &Fixture) {
    crate::attribution::check(fixture, "codex code-mode");
}

fn causes_are_right_for_opencode_through_the_proxy(fixture: &Fixture) {
    crate::attribution::check(fixture, "opencode proxy");
}

fn causes_are_right_for_gemini_through_the_proxy(fixture: &Fixture) {
    crate::attribution::check(fixture, "gemini proxy");
}

fn causes_are_right_for_mini_through_the_proxy(fixture: &Fixture) {
    crate::attribution::check(fixture, "mini proxy");
}

fn causes_are_right_for_claude_code_in_its_sandbox(fixture: &Fixture) {
    crate::attribution::check(fixture, "claude sandbox");
}

fn causes_are_right_for_claude_code_without_its_profile(fixture: &Fixture) {
    crate::attribution::check(fixture, "claude proxy no-profiles");
}

fn causes_are_right_for_gemini_by_its_transcript(fixture: &Fixture) {
    crate::attribution::check(fixture, "gemini");
}

fn causes_are_right_for_opencode_by_its_transcript(fixture: &Fixture) {
    crate::attribution::check(fixture, "opencode");
}

fn codex_terminal_input_belongs_to_the_call_that_typed_it(fixture: &Fixture) {
    let typing = |chars: &str| {
        turn(&[(
            "write_stdin",
            json!({"session_id": "SESSION", "chars": chars, "yield_time_ms": 300}),
        )])
    };
    let opening = turn(&[(
        "exec_command",
        json!({"cmd": "echo > a; bash --norc", "tty": true, "yield_time_ms": 1000}),
    )]);
    let model = fixture.start_model(&json!([opening, typing("echo > b\n"), typing("touch c\n")]));
    fixture.run_agent(&[], "codex", &model).assert_success();
    let cause = |file: &str| {
        let event = &fixture.query(&["why", file])[0];
        ["call.call", "event.cause.evidence"]
            .map(|field| field_text(event, field))
            .join(" ")
    };
    assert_eq!(
        ["./a", "./b", "./c"].map(cause),
        [
            "call_mock0x0x0 id",
            "call_mock0x1x0 terminal",
            "call_mock0x2x0 terminal"
        ]
    );
}

fn the_recipes_for_claude_code_and_codex_work_as_written(fixture: &Fixture) {
    fixture.command(["git", "init", "--quiet"]).assert_success();
    let path = format!(
        "{}/node_modules/.bin:{}",
        env_path("E2E_AGENTS").display(),
        env_path("E2E_NODE").parent().unwrap().display()
    );
    for (heading, agent, tool, argument) in [
        ("Claude Code", "claude", "Bash", "command"),
        ("Codex", "codex", "exec_command", "cmd"),
    ] {
        let model = fixture.start_model(&json!([turn(&[(
            tool,
            json!({argument: "echo > login.py"})
        )])]));
        let set_up = fixture.run_agent(&[], agent, &model);
        let variables = set_up
            .get_envs()
            .filter(|(name, _)| *name != "PATH")
            .map(|(name, value)| (name, value.unwrap()));
        let shown = stdout(
            &crate::recipes::shell(fixture, heading, 0, &path)
                .envs(variables)
                .assert_success(),
        );
        assert!(
            shown.contains(&format!("{tool} (ok"))
                && shown.contains("exact:")
                && fixture.read("report.html").contains(tool),
            "{shown}"
        );
    }
}
