//! How changes are shown by `changes`, `calls`, `why`, the summary and the report.

use serde_json::json;

use super::{COMMIT, FILES, UNCOMMITTED};
use crate::harness::{Fixture, RunExt, field_text, stderr, stdout};
use crate::terminal::Terminal;

tests! {
    own_files_come_first_and_the_rest_is_folded ["git"],
    a_lost_file_has_its_old_name_and_both_calls ["git"],
    why_tells_changes_before_reads,
    only_a_real_refusal_is_refused ["git", "setpriv"],
    a_container_has_its_changes_from_events_alone,
    secrets_in_a_diff_are_masked_for_people_only ["tmux", "bash"],
}

fn own_files_come_first_and_the_rest_is_folded(fixture: &Fixture) {
    fixture.shell(&[FILES, COMMIT, "echo 1 > ~/budget.csv"]);
    let calls = [
        "mkdir -p .venv/lib; for n in $(seq 40); do echo > .venv/lib/$n.py; done",
        "sed -i s/1/2/ src/a.py; echo new > src/new.py; rm README.md; mv docs manual",
        "git add src; git commit -qm second; rm ~/budget.csv",
    ];
    let summary = stderr(&fixture.record_calls(&[], &calls));
    let mut lines = fixture.lines_of(&["changes"]);
    let git = lines.remove(8);
    assert!(
        git.starts_with("also a commit (") && git.ends_with(" files in .git)"),
        "{git}"
    );
    assert_eq!(
        lines,
        [
            "deleted README.md mcp-2",
            "renamed docs/ → manual/ (1 file) mcp-2",
            "changed src/a.py mcp-2",
            "created src/new.py mcp-2",
            "",
            "Outside the working folder:",
            "deleted ~/budget.csv mcp-3",
            "",
            "also 40 files in .venv",
        ]
    );
    assert!(
        fixture
            .lines_of(&["changes", "--all"])
            .contains(&"created .venv/lib/7.py mcp-1".into())
    );
    assert_eq!(
        fixture.lines_of(&["changes", "mcp-1"]),
        ["also 40 files in .venv"]
    );
    let report = fixture.lines_of(&["report", "--format", "md"]).join("\n");
    for (text, phrase) in [
        (
            &summary,
            "5 files changed, 0 addresses contacted, 0 attempts refused\n",
        ),
        (&summary, "outside   deleted ~/budget.csv"),
        (&summary, "40 files in .venv"),
        (
            &report,
            "5 files (1 created, 1 changed, 2 deleted, 1 renamed, 1 of them outside",
        ),
        (&report, "- deleted `~/budget.csv` (**outside**"),
    ] {
        assert!(text.contains(phrase), "{phrase} in {text}");
    }
}

fn a_lost_file_has_its_old_name_and_both_calls(fixture: &Fixture) {
    fixture.shell(&[FILES, COMMIT, UNCOMMITTED]);
    fixture.record_calls(&[], &["mv src lib", "git clean -fdq"]);
    let path = fixture.path("src/b.py");
    let rows = fixture.query(&["changes"]);
    assert!(
        rows.contains(&json!({"path": path, "change": "deleted", "calls": ["mcp-1", "mcp-2"]})),
        "{rows:?}"
    );
    let calls = fixture.query(&["calls"]);
    assert_eq!(calls[0]["effects"]["deleted"], json!([]));
    assert!(
        calls[1]["effects"]["deleted"]
            .as_array()
            .unwrap()
            .contains(&json!(path))
    );
    let why = fixture.query(&["why", "src/b.py"]);
    let told: Vec<_> = why
        .iter()
        .map(|it| {
            fixture
                .latest_trail()
                .summarize(it, &["event.type", "call.call"])
        })
        .collect();
    assert_eq!(told, ["file.rename mcp-1", "file.delete mcp-2"]);
}

fn why_tells_changes_before_reads(fixture: &Fixture) {
    fixture.shell(&[FILES]);
    let calls = [
        ["echo 1 >> README.md", "sed -i s/1/2/ README.md"].as_slice(),
        &["cat README.md"; 8],
    ]
    .concat();
    fixture.record_calls(&[], &calls);
    let mut shown = fixture.lines_of(&["why", "README.md"]);
    shown.retain(|line| line.starts_with("call "));
    let ids: Vec<_> = shown
        .iter()
        .map(|line| line.split(' ').nth(1).unwrap())
        .collect();
    assert_eq!(ids, ["mcp-1", "mcp-2", "mcp-8", "mcp-9", "mcp-10"]);
}

fn only_a_real_refusal_is_refused(fixture: &Fixture) {
    fixture.shell(&[FILES, COMMIT, "echo more >> README.md"]);
    let refused = format!(
        "! {} sh -c 'echo >> README.md' 2>&1",
        crate::privilege::AS_NOBODY.join(" ")
    );
    fixture.record_calls(&[], &["git commit -qam second; ! rmdir src 2>&1", &refused]);
    let calls = fixture.query(&["calls"]);
    assert_eq!(
        [
            &calls[0]["effects"]["refused"],
            &calls[0]["effects"]["failed"]
        ],
        [&json!([]); 2]
    );
    let refusals = calls[1]["effects"]["refused"].as_array().unwrap();
    assert!(
        refusals.contains(&json!(format!(
            "write {} (EACCES)",
            fixture.path("README.md")
        ))),
        "{refusals:?}"
    );
}

/// The daemon lists no folder, so it cannot know of files that no event names.
fn a_container_has_its_changes_from_events_alone(fixture: &Fixture) {
    fixture.shell(&[FILES]);
    let _daemon = fixture.start_daemon(&[]);
    let script = "mv src lib; rm -r lib/util; ln README.md t; echo >> t; rm t; echo > n; mv n new; rm new; sed -i s/g/G/ docs/guide.md";
    fixture.sandbox_shell("box", script).assert_success();
    fixture.remove_sandbox("box");
    let trail = fixture.stopped_trail("box");
    let rows: Vec<_> = fixture
        .query(&["changes", "box"])
        .iter()
        .map(|row| trail.summarize(row, &["change", "path"]))
        .collect();
    assert_eq!(
        rows,
        [
            "modified README.md",
            "modified docs/guide.md",
            "deleted src/util/u.py"
        ]
    );
    assert!(
        fixture
            .lines_of(&["changes", "box"])
            .contains(&"renamed src/ → lib/".into())
    );
}

fn secrets_in_a_diff_are_masked_for_people_only(fixture: &Fixture) {
    let token = ["gh", "p_", &"a1B2".repeat(9)].concat();
    fixture.write(
        "../source",
        &format!("token = '{token}'\n\x1b[2J<b>bold</b>\n"),
    );
    fixture.record_calls(
        &["--snapshot"],
        &["cp ../source app.py; tr a-z n-za-m < ../source > .env"],
    );
    assert!(stdout(&fixture.sandtrail(&["changes", "--patch"]).assert_success()).contains(&token));
    assert!(!fixture.lines_of(&["report"]).concat().contains("bold&lt;"));
    let report = fixture.lines_of(&["report", "--diffs"]).concat();
    assert!(
        report.contains("<ins>+token = '[redacted]'</ins>")
            && report.contains(r"\x1b[2J&lt;b&gt;bold")
    );
    assert!(!report.contains(&token) && !report.contains("gbxra"));

    let terminal = Terminal::open(fixture);
    terminal.enter("$SANDTRAIL changes --patch");
    for text in [
        "+token = '[redacted]'",
        r"+\x1b[2J<b>",
        "(it holds credentials, so its lines are not shown)",
    ] {
        terminal.wait_for_text(text);
    }
    terminal.enter("$SANDTRAIL undo; echo status=$?");
    terminal.wait_for_text("[y/N]");
    terminal.enter("y");
    terminal.wait_for_text("status=0");
    assert_eq!(fixture.read("app.py"), "");
    assert_eq!(
        field_text(&fixture.query(&["changes"])[1], "change"),
        "created"
    );
}
