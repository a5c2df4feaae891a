//! Causes on the real kernel, and the commands that show them.

use serde_json::json;

use crate::harness::agent::turn;
use crate::harness::{Scene, SpawnExt, stderr, stdout, text};

tests! {
    an_unknown_agent_gets_the_general_rules ["python3"],
    ids_tell_identical_commands_apart ["python3"],
    only_the_listed_variables_are_recorded,
    why_and_calls_tell_what_a_call_did ["python3"],
    why_says_what_would_make_it_sure,
}

fn an_unknown_agent_gets_the_general_rules(scene: &Scene) {
    crate::attribution::check(scene, "plain proxy");
}

fn ids_tell_identical_commands_apart(scene: &Scene) {
    crate::attribution::check(scene, "plain proxy ids");
    let causes = scene
        .trail()
        .list("process.exec", &["cause.certainty", "cause.evidence"]);
    assert!(
        causes
            .iter()
            .all(|cause| cause == "exact id" || cause == "none"),
        "{causes:?}"
    );
}

fn only_the_listed_variables_are_recorded(scene: &Scene) {
    let mut run = scene.run(&[], "true");
    run.envs([
        ("A_LONG_ONE", &*"é".repeat(9000)),
        ("A_SECRET", "Zq1"),
        ("SANDTRAIL_CALLS", "Zq1"),
        ("TRACEPARENT", "no id"),
    ]);
    run.envs((0..300).map(|index| (format!("B{index}"), "Zq1")))
        .env("SANDTRAIL_CALL", "call_1")
        .succeed();
    let trail = scene.trail();
    assert_eq!(
        trail.of("process.exec").last().unwrap()["process"]["env"],
        json!({"SANDTRAIL_CALL": "call_1"})
    );
}

fn why_and_calls_tell_what_a_call_did(scene: &Scene) {
    for name in ["old", "gone"] {
        scene.write(name, "text");
    }
    let command = "echo > t; mv t new; echo >> old; rm gone; cat old > copy; cat /root/x/y/ > /proc/no; sleep 9 >&- 2>&- & sleep 0.1";
    let mut model = scene.model(&json!([turn(&[("bash", json!({"command": command}))])]));
    let upstream = std::mem::replace(&mut model.url, "http://127.0.0.1:9299".into());
    let summary = stderr(
        &scene
            .run_agent(
                &["--listen", "9299", "--upstream", &upstream],
                "plain",
                &model,
            )
            .succeed(),
    );
    assert!(
        summary.contains("deleted   gone") && summary.contains("% explained"),
        "{summary}"
    );

    let trail = scene.trail();
    let call = &scene.json(&["calls"])[0];
    let files = trail.brief(
        call,
        &[
            "effects.created",
            "effects.changed",
            "effects.deleted",
            "effects.wrote",
        ],
    );
    assert_eq!(files, r#"["copy"] ["old"] ["gone"] ["copy","new","old"]"#);
    assert!(
        text(call, "effects.running").ends_with(r#" sleep 9"]"#)
            && text(call, "effects.refused").contains("/proc/no"),
        "{call}"
    );

    let found = &scene.json(&["why", "gone"])[0];
    assert_eq!(
        trail.brief(found, &["event.type", "call.call", "inference.model"]),
        "file.delete call_mock0x0x0 m"
    );
    assert_eq!(
        found["chain"].as_array().unwrap().last().unwrap()["argv"],
        json!(["rm", "gone"])
    );
    let story = stdout(
        &scene
            .sandtrail(&["why", &text(found, "event.process.pid")])
            .succeed(),
    );
    assert!(
        ["m, reply", "call_mock0x0x0 bash", "exec rm gone", "exact: "]
            .iter()
            .all(|part| story.contains(part)),
        "{story}"
    );
    assert_eq!(
        text(&scene.json(&["why", "localhost:9299"])[0], "event.type"),
        "net.connect"
    );
}

fn why_says_what_would_make_it_sure(scene: &Scene) {
    scene.run(&[], "echo > \"$(printf 'a\\033[2J')\"").succeed();
    let story = stdout(&scene.sandtrail(&["why", "a\x1b[2J"]).succeed());
    assert!(
        story.contains("unexplained: no tool calls")
            && story.contains("--inference")
            && !story.contains('\x1b'),
        "{story}"
    );
    let absent = scene.sandtrail(&["why", "example.org"]).output().unwrap();
    assert!(
        !absent.status.success()
            && stderr(&absent).contains("no event in 1 sandbox is about \"example.org\"")
    );
}
