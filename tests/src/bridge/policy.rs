//! `--allow` and `--deny`, on the bridge and on the tap.

use serde_json::{Value, json};

use super::{bridge, call, logging_server, post_json};
use crate::harness::{Fixture, RunExt, action, field_text, stdout};

tests! {
    a_tool_is_denied_unless_it_is_allowed,
    the_tap_enforces_only_when_given_a_rule,
}

const RULES: [&str; 4] = ["--allow", "git_*", "--deny", "*_push"];

fn check_denials(fixture: &Fixture, answers: &[Value]) {
    let outcome = |answer: &Value| {
        format!(
            "{} {}{}",
            answer["id"],
            field_text(answer, "error.code"),
            field_text(answer, "result.tools")
        )
    };
    let mut outcomes: Vec<_> = answers
        .iter()
        .flat_map(|it| it.as_array().cloned().unwrap_or(vec![it.clone()]))
        .map(|it| outcome(&it))
        .collect();
    outcomes.sort();
    assert_eq!(
        outcomes,
        [
            r#"1 [{"name":"git_log"}]"#,
            "2 -32001",
            "3 -32001",
            r#"4 [{"name":"git_log"}]"#,
            "5 -32600",
            "null -32700"
        ]
    );
    assert!(
        fixture.read("heard").lines().count() == 2
            && !fixture.read("heard").contains("rm")
            && !fixture.read("heard").contains("push")
    );
    let trail = fixture.latest_trail();
    let decisions = [
        "deny --deny *_push git_push",
        "deny default rm",
        "deny unreadable",
        "deny unreadable",
    ];
    assert_eq!(
        trail.summaries(
            "policy.decision",
            &["policy.action", "policy.rule", "tool.name"]
        ),
        decisions
    );
    assert_eq!(
        trail
            .summaries("tool.end", &["tool.status"])
            .iter()
            .filter(|status| *status == "denied")
            .count(),
        2
    );
}

fn forbidden_messages() -> [String; 5] {
    [
        json!({"id": 1, "method": "tools/list"}).to_string(),
        call(2, "git_push", "").to_string(),
        json!([call(3, "rm", ""), call(4, "git_log", "")]).to_string(),
        r#"{"id":5,"method":"tools/call","params":{"name":"rm","name":"git_log"}}"#.into(),
        r#"{"id":6,"method":"tools/call","params":{"name":"rm","n":NaN}}"#.into(),
    ]
}

fn a_tool_is_denied_unless_it_is_allowed(fixture: &Fixture) {
    let closed = bridge(fixture, &[], logging_server);
    assert_eq!(
        post_json(&closed, &call(1, "git_log", ""))["error"]["data"]["tool"],
        "git_log"
    );
    assert!(closed.stop().contains("every tool is denied"));

    let bridge = bridge(fixture, &RULES, logging_server);
    let answers = forbidden_messages()
        .map(|message| bridge.connect().post("", &[], message.as_bytes()).json());
    bridge.stop();
    check_denials(fixture, &answers);
}

fn the_tap_enforces_only_when_given_a_rule(fixture: &Fixture) {
    let tap = |options: &[&str], input: &str| {
        stdout(
            &fixture
                .sandtrail(&["mcp"])
                .args(options)
                .arg("--")
                .args(action::argv(logging_server))
                .output_with_stdin(input.as_bytes()),
        )
    };
    let answers: Vec<Value> = tap(&RULES, &forbidden_messages().join("\n"))
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    check_denials(fixture, &answers);
    assert!(tap(&[], &call(1, "rm", "").to_string()).contains("git_push"));
    assert!(!tap(&["--deny", "git_*"], &call(1, "rm", "").to_string()).contains("git_"));
}
