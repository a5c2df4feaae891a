//! Kernel events are attributed to the calls that pass through the tap.

use serde_json::json;

use crate::harness::mcp::McpClient;
use crate::harness::{Fixture, RunExt, env_path, field_text, test_program};

tests! {
    a_real_client_and_server_give_each_git_its_call ["E2E_MCP", "git"],
    overlapping_commands_get_their_own_calls,
    a_daemons_later_write_belongs_to_the_call_that_started_it,
}

fn a_real_client_and_server_give_each_git_its_call(fixture: &Fixture) {
    let setup = "for r in one two; do git init -q $r; git -C $r -c user.name=t -c \
        user.email=t@t commit -q --allow-empty -m t; done; echo > one/new";
    fixture.command(["sh", "-ec", setup]).assert_success();
    let mut outsider = fixture
        .command(["sh", "-c", "while :; do echo > outside; /bin/true; done"])
        .spawn_piped();
    let tools = env_path("E2E_MCP").join("bin");
    let mut run = fixture.sandtrail(&["run", "--require-kernel", "--"]);
    run.args([
        tools.join("python"),
        test_program("git_client.py"),
        env_path("E2E_SANDTRAIL"),
        tools.join("mcp-server-git"),
    ]);
    let rotel = crate::harness::rotel::Rotel::start(fixture);
    run.args([fixture.path("one"), fixture.path("two")])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &rotel.url)
        .assert_success();
    outsider.kill().unwrap();
    outsider.wait().unwrap();

    let trail = fixture.latest_trail();
    let ends = [
        "mcp-1 git_status ok",
        "mcp-2 git_add ok",
        "mcp-3 git_create_branch ok",
        "mcp-4 git_checkout ok",
        "mcp-5 git_checkout error",
    ];
    assert_eq!(
        trail.summaries("tool.end", &["tool.call", "tool.name", "tool.status"]),
        ends
    );
    let subcommands = trail.of_type("process.exec").into_iter().filter(|exec| {
        exec["error"].is_null() && field_text(exec, "process.exe").ends_with("/git")
    });
    let mut by_call: Vec<_> = subcommands
        .map(|exec| {
            format!(
                "{} {}",
                exec["process"]["argv"][1].as_str().unwrap(),
                trail.summarize(exec, &["cause.call", "cause.reason"])
            )
        })
        .collect();
    by_call.retain(|line| !line.starts_with("cat-file") && line != "version harness");
    assert_eq!(
        by_call,
        [
            "status mcp-1",
            "ls-files mcp-2",
            "add mcp-2",
            "ls-files mcp-2",
            "checkout mcp-4"
        ]
    );

    let changes: Vec<_> = trail
        .work_dir_events()
        .into_iter()
        .filter(|event| event["file"]["access"] != "read" && event["error"].is_null())
        .collect();
    let changes: Vec<_> = changes
        .into_iter()
        .map(|event| trail.summarize(event, &["cause.call", "type", "file.path"]))
        .collect();
    for expected in [
        "mcp-2 file.rename one/.git/index.lock",
        "mcp-3 file.rename two/.git/refs/heads/topic.lock",
        "mcp-4 file.rename two/.git/HEAD.lock",
    ] {
        assert!(
            changes.iter().any(|change| change == expected),
            "{expected} is not in {changes:#?}"
        );
    }
    let is_in_its_repository = |change: &String| {
        change.contains(if change[..5] < *"mcp-3" {
            " one/"
        } else {
            " two/"
        })
    };
    assert!(
        changes
            .iter()
            .all(|change| change.starts_with("mcp-") && is_in_its_repository(change)),
        "{changes:#?}"
    );
    let is_outsiders = |event: &serde_json::Value| {
        event["process"]["pid"] == outsider.id() || event.to_string().contains("/outside")
    };
    assert!(fixture.work_dir.join("outside").exists() && !trail.events.iter().any(is_outsiders));

    let shown = fixture.query(&["events"]);
    let records = rotel.records(shown.len());
    for event in shown {
        let uid = format!("{}-{}", field_text(&event, "sandbox.id"), event["seq"]);
        let record = records
            .iter()
            .find(|record| record["log.record.uid"] == uid)
            .unwrap();
        assert_eq!(
            record["EventName"],
            format!("sandtrail.{}", field_text(&event, "type"))
        );
        let call = field_text(&event, "cause.call") + &field_text(&event, "tool.call");
        assert_eq!(
            record
                .get("gen_ai.tool.call.id")
                .cloned()
                .unwrap_or_default(),
            call
        );
    }
}

fn overlapping_commands_get_their_own_calls(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let mut client = McpClient::start();
        // None ends until all have begun.
        for n in 1..=8 {
            client.send(json!({
                "command": format!("touch {n}; until test $(ls | wc -l) = 8; do sleep 0.05; done"),
            }));
        }
        for _ in 1..=8 {
            client.receive();
        }
    });
    let mut found: Vec<_> = trail
        .work_dir_events()
        .into_iter()
        .map(|event| trail.summarize(event, &["file.path", "cause.call", "cause.certainty"]))
        .collect();
    found.sort();
    assert_eq!(
        found,
        (1..=8)
            .map(|n| format!("{n} mcp-{n} exact"))
            .collect::<Vec<_>>()
    );
    let call = &fixture.query(&[
        "calls",
        &field_text(&trail.events[0], "sandbox.id"),
        "mcp-3",
    ])[0];
    assert_eq!(
        (&call["effects"]["wrote"], &call["status"], &call["tool"]),
        (&json!([fixture.path("3")]), &json!("ok"), &json!("sh"))
    );
    assert_eq!(&fixture.query(&["calls", "mcp-3"])[0], call);
    assert!(
        fixture.query(&["events", "--type", "net"]).is_empty(),
        "the tap's own connection is routine"
    );
    assert_eq!(
        fixture
            .query(&["events", "--call", "mcp-3", "--path", "*/work/?"])
            .len(),
        1
    );
}

fn a_daemons_later_write_belongs_to_the_call_that_started_it(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let mut client = McpClient::start();
        client.call("(setsid sh -c 'until test -e second; do sleep 0.02; done; echo > late' &)");
        client.call("echo > second; until test -e late; do sleep 0.02; done");
    });
    let fields = [
        "file.path",
        "cause.call",
        "cause.certainty",
        "cause.after_return",
    ];
    let found: Vec<_> = trail
        .work_dir_events()
        .into_iter()
        .map(|event| trail.summarize(event, &fields))
        .collect();
    assert_eq!(
        found,
        ["second mcp-2 exact", "late mcp-1 exact after_return"]
    );
}
