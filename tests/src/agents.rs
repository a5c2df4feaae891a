//! Real agents, and the MCP conformance suite. Only `cargo xtask test --heavy` runs these.

use serde_json::json;

use crate::harness::agent::turn;
use crate::harness::http::Listener;
use crate::harness::{Scene, SpawnExt, eventually, given, stderr, stdout, text};

tests! {
    claude_code_needs_no_set_up ["E2E_AGENTS", "python3"],
    the_recipes_for_claude_code_and_codex_work_as_written ["E2E_AGENTS", "git", "python3"],
    codex_needs_no_set_up ["E2E_AGENTS", "python3"],
    claude_codes_hook_and_its_transcript_give_one_call ["E2E_AGENTS", "python3"],
    the_proxy_and_a_transcript_give_one_call_and_one_request ["E2E_AGENTS", "python3"],
    causes_are_right_for_claude_code_by_its_transcript ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_claude_code_by_its_hook ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_codex_in_its_sandbox ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_codex_in_code_mode ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_opencode_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_gemini_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_mini_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    what_is_typed_into_codexs_terminal_is_the_typists ["E2E_AGENTS", "python3"],
    the_conformance_suite_scores_the_same_through_the_bridge ["E2E_AGENTS", "E2E_NODE"],
}

fn calls(scene: &Scene, fields: &[&str]) -> Vec<String> {
    let trail = scene.trail();
    let mut calls: Vec<_> = scene
        .json(&["calls"])
        .iter()
        .map(|call| trail.brief(call, fields))
        .collect();
    calls.sort();
    calls
}

fn claude_code_needs_no_set_up(scene: &Scene) {
    let task = json!({"description": "d", "prompt": "SUBAGENT go", "subagent_type": "general-purpose", "run_in_background": false});
    let turns = json!({
        "main": [turn(&[("Bash", json!({"command": "false"}))]), turn(&[("Agent", task)])],
        "SUBAGENT": [turn(&[("Bash", json!({"command": "true"}))])],
    });
    let model = scene.model(&turns);
    // Each run finds the transcripts of the earlier ones in its folder.
    for probes in ["auto", "off", "auto"] {
        let said = stderr(
            &scene
                .run_agent(&["--probes", probes], "claude", &model)
                .succeed(),
        );
        assert!(
            said.contains("3 tool calls")
                && said.contains("model requests")
                && said.contains("none lost"),
            "{said}"
        );
        let expected = [
            "toolu_mock0x0x0 Bash error",
            "toolu_mock0x1x0 Agent ok",
            "toolu_mock1x0x0 Bash ok toolu_mock0x1x0",
        ];
        assert_eq!(
            calls(scene, &["call", "tool", "status", "parent"]),
            expected
        );
    }
}

fn codex_needs_no_set_up(scene: &Scene) {
    let model = scene.model(&json!([turn(&[
        ("exec_command", json!({"cmd": "echo > made"})),
        ("exec_command", json!({"cmd": "exit 3"}))
    ])]));
    for probes in ["off", "auto"] {
        let said = stderr(
            &scene
                .run_agent(&["--probes", probes], "codex", &model)
                .succeed(),
        );
        assert!(
            said.contains("2 model requests (20 tokens in, 10 out)"),
            "{said}"
        );
        assert_eq!(
            calls(scene, &["call", "status"]),
            ["call_mock0x0x0 ok", "call_mock0x0x1 error"]
        );
    }
    let write = &scene.json(&["events", "--path", &scene.path("made")])[0];
    assert_eq!(
        [text(write, "cause.call"), text(write, "cause.certainty")],
        ["call_mock0x0x0", "exact"]
    );
}

fn claude_codes_hook_and_its_transcript_give_one_call(scene: &Scene) {
    scene.write_settings(
        "claude",
        "settings.json",
        &stdout(&scene.sandtrail(&["hook", "--print-settings"]).succeed()),
    );
    let model = scene.model(&json!([turn(&[("Bash", json!({"command": "true"}))])]));
    scene.run_agent(&[], "claude", &model).succeed();
    let calls = calls(scene, &["status", "sources"]);
    assert!(
        calls.len() == 1
            && ["ok", "hook", "claude-code"]
                .iter()
                .all(|word| calls[0].contains(word)),
        "{calls:?}"
    );
}

fn the_proxy_and_a_transcript_give_one_call_and_one_request(scene: &Scene) {
    let model = scene.model(&json!([turn(&[("Bash", json!({"command": "false"}))])]));
    let said = stderr(
        &scene
            .run_agent(&["--inference"], "claude", &model)
            .succeed(),
    );
    assert!(
        said.contains("2 model requests (20 tokens in, 10 out)"),
        "{said}"
    );
    assert_eq!(
        calls(scene, &["status", "trust", "sources"]),
        [r#"error host ["proxy","claude-code"]"#]
    );

    let mut model = scene.model(&json!([turn(&[(
        "exec_command",
        json!({"cmd": "exit 3"})
    )])]));
    let upstream = std::mem::replace(&mut model.url, "http://127.0.0.1:9277".into());
    let said = stderr(
        &scene
            .run_agent(
                &["--listen", "9277", "--upstream", &upstream],
                "codex",
                &model,
            )
            .succeed(),
    );
    assert!(
        said.contains("2 model requests (20 tokens in, 10 out)"),
        "{said}"
    );
    assert_eq!(calls(scene, &["status", "trust"]), ["error host"]);
}

fn the_conformance_suite_scores_the_same_through_the_bridge(scene: &Scene) {
    let node = given("E2E_NODE");
    let programs = given("E2E_AGENTS").join("node_modules/.bin");
    let score = |url: &str| {
        let output = scene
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
    let mut direct = scene
        .command(&server)
        .arg("streamableHttp")
        .env("PORT", "3001")
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    eventually("the server", || {
        std::net::TcpStream::connect("127.0.0.1:3001").is_ok()
    });
    let directly = score("http://127.0.0.1:3001/mcp");
    direct.kill().unwrap();
    direct.wait().unwrap();

    let bridge = Listener::start(
        scene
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
        "✓ server-sse-multiple-streams: 2 passed, 0 failed → ✓ server-sse-multiple-streams: 1 passed, 0 failed",
        // The server itself lets any Host in.
        "✗ dns-rebinding-protection: 1 passed, 1 failed → ✓ dns-rebinding-protection: 2 passed, 0 failed",
    ];
    assert_eq!(differences, explained);
}

fn causes_are_right_for_claude_code_by_its_transcript(scene: &Scene) {
    crate::attribution::check(scene, "claude");
}

fn causes_are_right_for_claude_code_by_its_hook(scene: &Scene) {
    crate::attribution::check(scene, "claude hook");
}

fn causes_are_right_for_codex_in_its_sandbox(scene: &Scene) {
    crate::attribution::check(scene, "codex");
}

fn causes_are_right_for_codex_in_code_mode(scene: &Scene) {
    crate::attribution::check(scene, "codex code-mode");
}

fn causes_are_right_for_opencode_through_the_proxy(scene: &Scene) {
    crate::attribution::check(scene, "opencode proxy");
}

fn causes_are_right_for_gemini_through_the_proxy(scene: &Scene) {
    crate::attribution::check(scene, "gemini proxy");
}

fn causes_are_right_for_mini_through_the_proxy(scene: &Scene) {
    crate::attribution::check(scene, "mini proxy");
}

fn what_is_typed_into_codexs_terminal_is_the_typists(scene: &Scene) {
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
    let model = scene.model(&json!([opening, typing("echo > b\n"), typing("touch c\n")]));
    scene.run_agent(&[], "codex", &model).succeed();
    let cause = |file: &str| {
        let event = &scene.json(&["why", file])[0];
        ["call.call", "event.cause.evidence"]
            .map(|field| text(event, field))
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

fn the_recipes_for_claude_code_and_codex_work_as_written(scene: &Scene) {
    scene.command(["git", "init", "--quiet"]).succeed();
    let path = format!(
        "{}/node_modules/.bin:{}",
        given("E2E_AGENTS").display(),
        given("E2E_NODE").parent().unwrap().display()
    );
    for (heading, agent, tool, argument) in [
        ("Claude Code", "claude", "Bash", "command"),
        ("Codex", "codex", "exec_command", "cmd"),
    ] {
        let model = scene.model(&json!([turn(&[(
            tool,
            json!({argument: "echo > login.py"})
        )])]));
        let set_up = scene.run_agent(&[], agent, &model);
        let variables = set_up
            .get_envs()
            .filter(|(name, _)| *name != "PATH")
            .map(|(name, value)| (name, value.unwrap()));
        let shown = stdout(
            &crate::recipes::shell(scene, heading, 0, &path)
                .envs(variables)
                .succeed(),
        );
        assert!(
            shown.contains(&format!("{tool} (ok"))
                && shown.contains("exact:")
                && scene.read("report.html").contains(tool),
            "{shown}"
        );
    }
}
