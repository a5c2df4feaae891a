//! Real agents destroy uncommitted work, and `undo` brings it back.

use serde_json::Value;

use super::tree::Tree;
use super::{COMMIT, FILES, UNCOMMITTED};
use crate::harness::agent::{self, turn_of};
use crate::harness::{Fixture, RunExt, trial};

/// These need the agents, so they run with the agents' tests.
pub fn tests() -> Vec<libtest_mimic::Trial> {
    let test = |name, test| {
        trial(
            "agents::changes",
            name,
            &["E2E_AGENTS", "git", "python3"],
            test,
        )
    };
    vec![
        test("claude_codes_blunders_are_undone", |fixture| {
            blunder_and_undo(fixture, "claude")
        }),
        // Its sandbox does not let git write.
        test("codexs_blunders_are_undone", |fixture| {
            blunder_and_undo(fixture, "codex unsandboxed")
        }),
    ]
}

fn blunder_and_undo(fixture: &Fixture, name: &str) {
    fixture.shell(&[FILES, COMMIT, UNCOMMITTED]);
    let status = || fixture.shell(&["git status --short --ignored; git diff; git diff --cached"]);
    let status_before = status();
    let before = Tree::of(&fixture.work_dir);
    let commands = ["mv src lib", "git clean -fdx", "git reset --hard"];
    let turns = commands.map(|command| turn_of(agent::find(name).shell(command)));
    let model = fixture.start_model(&Value::from(turns.to_vec()));
    fixture
        .run_agent(&["--snapshot"], name, &model)
        .assert_success();
    assert_eq!(status(), "");

    let mut rows = fixture.query(&["changes"]);
    rows.retain(|row| row["fold"].is_null());
    let trail = fixture.latest_trail();
    let brief = |row: &Value| {
        format!(
            "{} by {}",
            trail.summarize(row, &["change", "path"]),
            row["calls"].as_array().unwrap().len()
        )
    };
    assert_eq!(
        Vec::from_iter(rows.iter().map(brief)),
        [
            "modified docs/guide.md by 1",
            "deleted local.cfg by 1",
            "deleted notes.txt by 1",
            "modified src/a.py by 2"
        ]
    );
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    Tree::of(&fixture.work_dir).assert_same(&before, "after the undo");
    assert_eq!(status(), status_before);
}
