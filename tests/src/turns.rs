//! Turns and their text, ids that a model uses again, and what is said when there are no calls.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::http::{self, HttpConnection, STREAM_HEAD, chunk};
use crate::harness::{Fixture, RunExt, action, field_text, stderr, stdout};

tests! {
    no_text_is_stored_unless_it_is_asked_for,
    calls_are_grouped_by_turn_and_imported_once,
    a_secret_in_a_prompt_is_masked_where_it_goes_next,
    why_says_what_was_asked,
    the_summary_names_the_step_that_would_record_calls,
    gemini_keeps_its_way_of_signing_in,
}

/// Claude Code's records of two turns, whose calls have the same id.
fn transcript(prompt: &str, command: &str) -> String {
    let mut log = String::new();
    for turn in 1..=2 {
        let reply =
            |block: Value| json!({"id": format!("m{turn}"), "content": [block], "usage": {}});
        let input = json!({"command": command});
        let records = [
            json!({"type": "user", "message": {"content": format!("{prompt} {turn}")}}),
            json!({"type": "call-started", "toolUseId": "a", "name": "Bash", "input": input}),
            json!({"type": "assistant", "message": reply(json!({"type": "text", "text": "Zq1words"}))}),
            json!({"type": "assistant", "message": reply(json!({"type": "tool_use", "id": "a", "name": "Bash", "input": input}))}),
            json!({"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": "a"}]}}),
        ];
        for (second, mut record) in records.into_iter().enumerate() {
            record["timestamp"] = format!("2026-01-01T00:0{turn}:0{second}Z").into();
            record["sessionId"] = "s".into();
            log += &format!("{record}\n");
        }
    }
    log
}

fn is_stored(folder: &Path, text: &str) -> bool {
    std::fs::read_dir(folder).unwrap().flatten().any(|entry| {
        let path = entry.path();
        if path.is_dir() {
            return is_stored(&path, text);
        }
        String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(text)
    })
}

fn no_text_is_stored_unless_it_is_asked_for(fixture: &Fixture) {
    fixture.write("source", &transcript("Zq1prompt", "ls"));
    fixture.write(
        "hook",
        r#"{"hook_event_name":"UserPromptSubmit","prompt":"Zq1hook"}"#,
    );
    let log = format!("claude-code:{}", fixture.path("*.jsonl"));
    fixture.sandtrail(&["import", "source"]).assert_success();
    fixture
        .command(["sh", "-c", "$SANDTRAIL hook < hook"])
        .assert_success();
    fixture
        .run_script(
            &["--log", &log],
            "cp source a.jsonl; $SANDTRAIL hook < hook",
        )
        .assert_success();
    assert_eq!(fixture.latest_trail().of_type("turn.start").len(), 3);
    assert!(!is_stored(&fixture.data_dir, "Zq1"));

    std::fs::remove_file(fixture.path("a.jsonl")).unwrap();
    fixture
        .run_script(
            &["--prompts", "--log", &log],
            "cp source b.jsonl; $SANDTRAIL hook < hook",
        )
        .assert_success();
    for text in ["Zq1prompt", "Zq1words", "Zq1hook"] {
        assert!(is_stored(&fixture.data_dir, text), "{text}");
    }
}

fn calls_are_grouped_by_turn_and_imported_once(fixture: &Fixture) {
    fixture.write("a.jsonl", &transcript("fix \x1b[2J", "ls"));
    for _ in 0..2 {
        fixture
            .sandtrail(&["import", "--prompts", "a.jsonl"])
            .assert_success();
    }
    let trail = fixture.latest_trail();
    assert_eq!(trail.summaries("turn.start", &["turn.number"]), ["1", "2"]);
    assert_eq!(
        trail.summaries("inference.end", &["inference.calls"]),
        [r#"["a"]"#, r#"["a#2"]"#]
    );
    let calls = fixture.query(&["calls"]);
    let calls = calls
        .iter()
        .map(|call| trail.summarize(call, &["call", "aliases", "turn", "preamble", "status"]));
    assert_eq!(
        Vec::from_iter(calls),
        ["a [] 1 Zq1words ok", r#"a#2 ["a"] 2 Zq1words ok"#]
    );
    let listing = stdout(&fixture.sandtrail(&["calls"]).assert_success());
    assert!(
        listing.contains("turn 2, you asked: fix \\x1b[2J 2\n\na#2 Bash"),
        "{listing}"
    );
    let events = stdout(&fixture.sandtrail(&["events"]).assert_success());
    assert!(events.contains("2: fix \\x1b[2J 2"), "{events}");
    let exported = stdout(
        &fixture
            .sandtrail(&["export", "--to", "ocsf=-"])
            .assert_success(),
    );
    assert!(
        exported.contains(r#""turn":{"number":2,"prompt":"fix"#),
        "{exported}"
    );
}

fn a_secret_in_a_prompt_is_masked_where_it_goes_next(fixture: &Fixture) {
    let prompt = "use password=Zq9short and token=Zq9muchlongerthanthat";
    fixture.write(
        "source",
        &transcript(prompt, "login Zq9short Zq9muchlongerthanthat"),
    );
    let log = format!("claude-code:{}", fixture.path("*.jsonl"));
    fixture.sandtrail(&["import", "source"]).assert_success();
    fixture
        .sandtrail(&["import", "--prompts", "--name", "b", "source"])
        .assert_success();
    fixture
        .run_script(&["--log", &log], "cp source a.jsonl")
        .assert_success();
    assert!(is_stored(&fixture.data_dir, "login [redacted] [redacted]"));
    assert!(!is_stored(&fixture.data_dir, "Zq9"));
}

fn model(reply: Value) -> String {
    http::serve(move |_, client| {
        let body = format!(
            "data: {}\n\ndata: [DONE]\n\n",
            json!({"choices": [{"delta": reply}]})
        );
        client
            .write_all(&[STREAM_HEAD, &chunk(body.as_bytes()), &chunk(b"")].concat())
            .unwrap()
    })
}

/// An agent that has a variable of its own for its base URL.
fn agent() {
    let request = json!({"tools": [{}], "messages": [{"role": "user", "content": "make it"}]});
    let mut api = HttpConnection::open(&std::env::var("SCOUT_LLM_BASE_URL").unwrap());
    api.post("/chat/completions", &[], request.to_string().as_bytes());
    std::process::Command::new("/bin/sh")
        .args(["-c", "echo > made"])
        .status()
        .unwrap();
}

/// Runs the agent under `env -i`. Returns the summary.
fn run_agent(fixture: &Fixture, options: &[&str], reply: Value) -> String {
    let variable = format!("SCOUT_LLM_BASE_URL={}", model(reply));
    let mut run = fixture.sandtrail(&[&["run"], options, &["--", "env", "-i", &variable]].concat());
    stderr(&run.args(action::argv(agent)).assert_success())
}

fn why_says_what_was_asked(fixture: &Fixture) {
    let function = json!({"name": "sh", "arguments": r#"{"command":"echo > made"}"#});
    let reply = json!({"content": "I will.", "tool_calls": [{"id": "a", "function": function}]});
    run_agent(fixture, &["--inference", "--prompts"], reply);
    let story = stdout(&fixture.sandtrail(&["why", "made"]).assert_success());
    assert!(
        story.contains("1, you asked: make it") && story.contains("I will."),
        "{story}"
    );
    assert_eq!(
        field_text(&fixture.query(&["why", "made"])[0], "turn.prompt"),
        "make it"
    );
}

fn the_summary_names_the_step_that_would_record_calls(fixture: &Fixture) {
    let reply = json!({"content": "<code>open('made')</code>"});
    let summary = run_agent(fixture, &[], reply.clone());
    assert!(
        summary.contains("calls were not observed: if this is an agent, add --inference"),
        "{summary}"
    );

    let summary = stderr(
        &fixture
            .run_script(&["--inference"], "true")
            .assert_success(),
    );
    assert!(
        summary.contains("calls were not observed: no model request came")
            && summary.contains("--listen"),
        "{summary}"
    );

    let summary = run_agent(fixture, &["--inference"], reply);
    let story = stdout(
        &fixture
            .sandtrail(&["why", "made", "--sandbox", "env"])
            .assert_success(),
    );
    for text in [summary, story] {
        assert!(
            text.contains("asked for no tool calls") && !text.contains("--inference"),
            "{text}"
        );
    }
}

fn gemini_keeps_its_way_of_signing_in(fixture: &Fixture) {
    let way = || {
        let mut run = fixture.run_script(
            &["--inference", "--probes", "off"],
            "echo $GEMINI_CLI_AUTH_OVERRIDE",
        );
        stdout(&run.env("GEMINI_API_KEY", "dummy").assert_success())
    };
    assert_eq!(way(), "gemini-api-key\n");
    std::fs::create_dir(fixture.path(".gemini")).unwrap();
    fixture.write(
        ".gemini/settings.json",
        r#"{"security":{"auth":{"selectedType":"oauth-personal"}}}"#,
    );
    assert_eq!(way(), "\n");
}
