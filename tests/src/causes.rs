//! Causes on the real kernel, and the commands that show them.

use serde_json::json;

use crate::harness::agent::turn;
use crate::harness::{Fixture, RunExt, field_text, stderr, stdout};

tests! {
    an_unknown_agent_gets_the_general_rules ["python3"],
    ids_distinguish_identical_commands ["python3"],
    only_the_listed_variables_are_recorded,
    why_and_calls_show_the_effects_of_a_call ["python3"],
    why_suggests_a_fix_for_an_unexplained_event,
}

fn an_unknown_agent_gets_the_general_rules(fixture: &Fixture) {
    crate::attribution::check(fixture, "plain proxy");
}

fn ids_distinguish_identical_commands(fixture: &Fixture) {
    crate::attribution::check(fixture, "plain proxy ids");
    let causes = fixture
        .latest_trail()
        .summaries("process.exec", &["cause.certainty", "cause.evidence"]);
    assert!(
        causes
            .iter()
            .all(|cause| cause == "exact id" || cause == "none"),
        "{causes:?}"
    );
}

fn only_the_listed_variables_are_recorded(fixture: &Fixture) {
    let mut run = fixture.run_script(&[], "true");
    run.envs([
        ("A_LONG_ONE", &*"é".repeat(9000)),
        ("A_SECRET", "Zq1"),
        ("SANDTRAIL_CALLS", "Zq1"),
        ("TRACEPARENT", "no id"),
    ]);
    run.envs((0..300).map(|index| (format!("B{index}"), "Zq1")))
        .env("SANDTRAIL_CALL", "call_1")
        .assert_success();
    let trail = fixture.latest_trail();
    assert_eq!(
        trail.of_type("process.exec").last().unwrap()["process"]["env"],
        json!({"SANDTRAIL_CALL": "call_1"})
    );
}

fn why_and_calls_show_the_effects_of_a_call(fixture: &Fixture) {
    for name in ["old", "gone"] {
        fixture.write(name, "text");
    }
    let command = "echo > t; mv t new; echo >> old; rm gone; cat old > copy; \
        cat /root/x/y/ > /proc/no; sleep 9 >&- 2>&- & sleep 0.1";
    let mut model = fixture.start_model(&json!([turn(&[("bash", json!({"command": command}))])]));
    let upstream = std::mem::replace(&mut model.url, "http://127.0.0.1:9299".into());
    let summary = stderr(
        &fixture
            .run_agent(
                &["--listen", "9299", "--upstream", &upstream],
                "plain",
                &model,
            )
            .assert_success(),
    );
    assert!(
        summary.contains("deleted   gone") && summary.contains("% explained"),
        "{summary}"
    );

    let trail = fixture.latest_trail();
    let call = &fixture.query(&["calls"])[0];
    let files = trail.summarize(
        call,
        &[
            "effects.created",
            "effects.changed",
            "effects.deleted",
            "effects.wrote",
        ],
    );
    assert_eq!(
        files,
        r#"["copy","new"] ["old"] ["gone"] ["copy","new","old"]"#
    );
    assert!(
        field_text(call, "effects.running").ends_with(r#" sleep 9"]"#)
            && field_text(call, "effects.failed").contains("/proc/no"),
        "{call}"
    );

    let found = &fixture.query(&["why", "gone"])[0];
    assert_eq!(
        trail.summarize(found, &["event.type", "call.call", "inference.model"]),
        "file.delete call_mock0x0x0 m"
    );
    assert_eq!(
        found["chain"].as_array().unwrap().last().unwrap()["argv"],
        json!(["rm", "gone"])
    );
    let story = stdout(
        &fixture
            .sandtrail(&["why", &field_text(found, "event.process.pid")])
            .assert_success(),
    );
    assert!(
        ["m, reply", "call_mock0x0x0 bash", "exec rm gone", "exact: "]
            .iter()
            .all(|part| story.contains(part)),
        "{story}"
    );
    assert_eq!(
        field_text(&fixture.query(&["why", "localhost:9299"])[0], "event.type"),
        "net.connect"
    );
}

fn why_suggests_a_fix_for_an_unexplained_event(fixture: &Fixture) {
    fixture
        .run_script(&[], "echo > \"$(printf 'a\\033[2J')\"")
        .assert_success();
    let story = stdout(&fixture.sandtrail(&["why", "a\x1b[2J"]).assert_success());
    assert!(
        story.contains("unexplained: calls were not observed")
            && story.contains("--inference")
            && !story.contains('\x1b'),
        "{story}"
    );
    let absent = fixture.sandtrail(&["why", "example.org"]).output().unwrap();
    assert!(
        !absent.status.success()
            && stderr(&absent).contains("no event in 1 sandbox is about \"example.org\"")
    );
}
