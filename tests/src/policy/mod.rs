//! Drafting policies from real recordings, and checking them.

pub mod sandboxes;

use serde_json::json;

use crate::harness::{Fixture, RunExt, field_text, stderr, stdout};

tests! {
    a_draft_explains_its_rules_and_leaves_out_harm,
    a_check_lists_denials_by_call_and_unused_rules,
    a_trail_of_logs_only_gets_a_warning_and_no_pass,
}

fn record(fixture: &Fixture, steps: &[&str]) {
    let setup = "mkdir -p src out ../home/.ssh; echo > src/a; echo > ../home/.ssh/id_rsa";
    fixture.command(["sh", "-c", setup]).assert_success();
    let mut run = fixture.mcp_session(&[], &json!(steps));
    run.env("HOME", fixture.agent_home("user").with_file_name("home"))
        .assert_success();
}

fn a_draft_explains_its_rules_and_leaves_out_harm(fixture: &Fixture) {
    record(
        fixture,
        &[
            "cat src/a > out/$$\n: 'x\" = \"write'",
            "cat ~/.ssh/id_rsa; echo >> ~/.bashrc",
        ],
    );
    for format in ["srt", "claude", "openshell", "codex"] {
        let draft = || {
            fixture
                .sandtrail(&["policy", "--format", format])
                .assert_success()
        };
        let (text, messages) = (stdout(&draft()), stderr(&draft()));
        assert_eq!(text, stdout(&draft()));
        assert!(
            text.contains(&format!("\"{}\"", fixture.path("out"))) && !text.contains(".bashrc\""),
            "{text}"
        );
        assert_eq!(
            text.contains("# for sh cat src/a"),
            matches!(format, "openshell" | "codex"),
            "{text}"
        );
        for left_out in [
            "id_rsa, by mcp-2: it raised the finding credential-read",
            ".bashrc, by mcp-2: it raised the finding",
        ] {
            assert!(messages.contains(left_out), "{messages}");
        }

        fixture.write("../draft", &text);
        let checked = fixture
            .sandtrail(&["policy", "--check", "../draft", "--json"])
            .assert_exit_code(3);
        let rows = stdout(&checked)
            .lines()
            .map(|it| it.parse().unwrap())
            .collect::<Vec<serde_json::Value>>();
        let denied = rows
            .iter()
            .filter(|row| row["result"] == "denied" && row["call"].is_string());
        let denied = Vec::from_iter(denied.map(|row| {
            field_text(row, "target")
                .rsplit('/')
                .next()
                .unwrap()
                .to_owned()
        }));
        assert_eq!(denied, ["id_rsa", ".bashrc"], "{format}: {rows:?}");
    }
    let rules = fixture.query(&["policy", "--format", "claude", "--explain"]);
    let rule = json!({"access": "write", "target": fixture.path("out"), "calls": ["mcp-1"], "more_calls": false, "others": []});
    assert_eq!(rules, [rule]);
}

fn a_check_lists_denials_by_call_and_unused_rules(fixture: &Fixture) {
    record(fixture, &["echo > out/new", "echo >> src/a"]);
    let settings = json!({
        "network": {"allowedDomains": ["unused.example"], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["out", "src/*"], "denyWrite": []},
    });
    fixture.write(
        "../srt.json",
        &format!("\u{feff}{settings:#}\n").replace('\n', "\r\n"),
    );
    let checked = fixture
        .sandtrail(&["policy", "--check", "../srt.json"])
        .assert_exit_code(3);
    let expected = format!(
        "Would have been denied:\n  mcp-2 sh echo >> src/a\n    write   {}: no rule allows it\n\n\
         Never needed:\n  allowedDomains unused.example\n",
        fixture.path("src/a")
    );
    assert_eq!(stdout(&checked), expected);
    assert!(stderr(&checked).contains("a glob there allows nothing"));

    fixture.write("../srt.json", "{\n\"network\": [");
    let failed = fixture
        .sandtrail(&["policy", "--check", "../srt.json"])
        .assert_exit_code(1);
    assert!(stderr(&failed).contains("line 2"), "{}", stderr(&failed));
}

fn a_trail_of_logs_only_gets_a_warning_and_no_pass(fixture: &Fixture) {
    fixture
        .run_script(&["--probes", "off"], "echo > new")
        .assert_success();
    let drafted = fixture
        .sandtrail(&["policy", "--format", "srt", "-o", "srt.json"])
        .assert_success();
    assert!(stderr(&drafted).contains("only logs and tool calls were recorded"));
    fixture
        .sandtrail(&["policy", "--check", "srt.json"])
        .assert_exit_code(4);
}
