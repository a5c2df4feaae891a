//! What `undo` selects, and what it refuses.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::tree::Tree;
use super::{COMMIT, FILES, UNCOMMITTED};
use crate::harness::{Fixture, RunExt, stderr, stdout, wait_until};

tests! {
    each_call_has_its_own_patch_and_undo,
    named_paths_come_back_alone,
    a_later_change_is_a_conflict_and_nothing_is_changed,
    git_status_is_no_conflict_and_comes_back ["git"],
    no_link_is_followed_out_of_the_folder,
    what_cannot_come_back_is_said ["git"],
    an_only_copy_is_never_removed,
    later_commits_keep_their_objects ["git"],
    without_a_snapshot_or_a_yes_nothing_is_changed,
    the_snapshot_and_the_undo_have_the_users_rights,
}

fn each_call_has_its_own_patch_and_undo(fixture: &Fixture) {
    fixture.shell(&[FILES]);
    let wait = |number: u32| format!("until test -e ../go{number}; do sleep 0.02; done");
    let calls = [
        "echo one >> README.md",
        &wait(1),
        "echo two >> README.md; rm src/a.py",
        &wait(2),
        "echo three >> README.md; echo > new",
    ];
    let run = fixture
        .mcp_session(&["--snapshot"], &serde_json::json!(calls))
        .spawn_piped();
    for number in [1, 2] {
        let has_call = || {
            stdout(&fixture.sandtrail(&["calls"]).output().unwrap())
                .contains(&format!("go{number}"))
        };
        wait_until("the pause", has_call);
        std::thread::sleep(Duration::from_secs(1));
        let early = fixture.sandtrail(&["undo", "--yes"]).assert_exit_code(1);
        assert!(stderr(&early).contains("is still running"));
        fixture.write(&format!("../go{number}"), "");
    }
    assert!(run.wait_with_output().unwrap().status.success());
    let mut patch = fixture.lines_of(&["changes", "mcp-3", "--patch"]);
    patch.retain(|line| !line.contains('/') && line.starts_with(['+', '-']));
    assert_eq!(patch, ["+two", "-a = 1"]);

    let refusal = fixture
        .sandtrail(&["undo", "--call", "mcp-3", "--yes"])
        .assert_exit_code(1);
    assert!(
        stderr(&refusal).contains("README.md; use --from"),
        "{}",
        stderr(&refusal)
    );
    fixture
        .sandtrail(&["undo", "--call", "mcp-5", "--yes"])
        .assert_success();
    assert_eq!(
        ["README.md", "new", "src/a.py"].map(|it| fixture.read(it)),
        ["readme\none\ntwo\n", "", ""]
    );
    fixture
        .sandtrail(&["undo", "--from", "mcp-3", "--yes"])
        .assert_success();
    assert_eq!(
        ["README.md", "src/a.py"].map(|it| fixture.read(it)),
        ["readme\none\n", "a = 1\n"]
    );
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    assert_eq!(fixture.read("README.md"), "readme\n");
}

fn named_paths_come_back_alone(fixture: &Fixture) {
    fixture.shell(&[FILES]);
    fixture.record_calls(
        &["--snapshot", "--name", "job"],
        &["rm -r src; mv docs manual; echo new > README.md"],
    );
    fixture
        .sandtrail(&["undo", "job", "src/util", "manual/guide.md", "--yes"])
        .assert_success();
    let files = || {
        Vec::from_iter(
            Tree::of(&fixture.work_dir)
                .files()
                .0
                .into_keys()
                .map(|it| it.display().to_string()),
        )
    };
    assert_eq!(files(), ["README.md", "docs/guide.md", "src/util/u.py"]);
    fixture
        .sandtrail(&["undo", "../a.py", "--yes"])
        .current_dir(fixture.path("src/util"))
        .assert_success();
    assert_eq!(
        [fixture.read("src/a.py"), fixture.read("README.md")],
        ["a = 1\n", "new\n"]
    );
    for (path, problem) in [("typo", "no change at typo"), ("/etc/hosts", "is outside")] {
        let output = fixture
            .sandtrail(&["undo", "job", path, "--yes"])
            .assert_exit_code(1);
        assert!(stderr(&output).contains(problem), "{}", stderr(&output));
    }
}

fn a_later_change_is_a_conflict_and_nothing_is_changed(fixture: &Fixture) {
    fixture.shell(&[FILES]);
    fixture.record_calls(
        &["--snapshot"],
        &["echo new > README.md; rm src/a.py; mkdir made; echo > made/theirs"],
    );
    fixture.shell(&["echo mine > README.md; echo mine > src/b.py; echo mine > made/mine"]);
    let before = Tree::of(&fixture.work_dir);
    let output = fixture.sandtrail(&["undo", "--yes"]).assert_exit_code(1);
    assert!(
        stdout(&output).contains("conflict README.md (it has changed since)"),
        "{}",
        stdout(&output)
    );
    Tree::of(&fixture.work_dir).assert_same(&before, "after a conflict");

    fixture.write("README.md", "new\n");
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    let contents = [
        "README.md",
        "src/a.py",
        "src/b.py",
        "made/mine",
        "made/theirs",
    ]
    .map(|it| fixture.read(it));
    assert_eq!(contents, ["readme\n", "a = 1\n", "mine\n", "mine\n", ""]);
}

fn git_status_is_no_conflict_and_comes_back(fixture: &Fixture) {
    let status =
        || fixture.shell(&["git status --short --ignored; git log --oneline; git fsck 2>&1"]);
    fixture.shell(&[FILES, COMMIT, UNCOMMITTED]);
    let before = status();
    fixture.record_calls(
        &["--snapshot"],
        &["git reset -q --hard; git clean -fdxq; git commit -q --allow-empty -m second"],
    );
    fixture.shell(&["touch -d '1 hour ago' README.md"]);
    assert_ne!(status(), before);
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    assert_eq!(status(), before);
}

fn no_link_is_followed_out_of_the_folder(fixture: &Fixture) {
    fixture.shell(&[
        FILES,
        "mkdir ../other; echo theirs | tee ../other/guide.md > ../other/a.py",
    ]);
    let other = || Tree::of(&fixture.work_dir.with_file_name("other"));
    let (before, other_before) = (Tree::of(&fixture.work_dir), other());
    fixture.record_calls(
        &["--snapshot"],
        &["rm -r docs; ln -s ../other docs; ln -sf ../other/a.py README.md; rm src/a.py"],
    );
    fixture.shell(&["mv src ../kept; ln -s ../other src"]);
    fixture.sandtrail(&["undo", "--yes"]).assert_exit_code(1);
    fixture.shell(&["rm src; mv ../kept src"]);
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    Tree::of(&fixture.work_dir).assert_same(&before, "the folder");
    other().assert_same(&other_before, "the other folder");
}

fn what_cannot_come_back_is_said(fixture: &Fixture) {
    fixture.shell(&[FILES, COMMIT, "git init -q --bare ../remote; mkdir node_modules; echo > node_modules/m.js; echo > ~/budget.csv"]);
    fixture.record_calls(
        &["--snapshot"],
        &["git push -q ../remote main; rm ~/budget.csv node_modules/m.js README.md"],
    );
    let said = stderr(&fixture.sandtrail(&["undo", "--dry-run"]).assert_success());
    for phrase in [
        "pushes: git push -q ../remote main",
        "outside the snapshot's folder: ",
        "leaves out: node_modules/",
    ] {
        assert!(said.contains(phrase), "{phrase} in {said}");
    }
    assert_eq!(fixture.read("README.md"), "");
}

fn without_a_snapshot_or_a_yes_nothing_is_changed(fixture: &Fixture) {
    for (options, advice) in [(&[][..], "run --snapshot"), (&["--snapshot"], "--yes")] {
        fixture.write("notes", "mine");
        fixture.run_script(options, "rm notes").assert_success();
        assert!(stderr(&fixture.sandtrail(&["undo"]).assert_exit_code(1)).contains(advice));
        assert_eq!(fixture.read("notes"), "");
    }
}

fn the_snapshot_and_the_undo_have_the_users_rights(fixture: &Fixture) {
    fixture.shell(&["mkdir ../data mine; echo 1 > mine/a; chmod 500 mine; chown -R 65534:65534 ../data mine; echo 2 > roots; chmod 600 roots"]);
    let as_user = |arguments: &[&str]| {
        let mut command = fixture.sandtrail(arguments);
        command.envs([
            ("SUDO_UID", "65534"),
            ("SUDO_GID", "65534"),
            ("SUDO_USER", "nobody"),
        ]);
        stderr(&command.assert_success())
    };
    let said = as_user(&[
        "run",
        "--snapshot",
        "--",
        "sh",
        "-c",
        "chmod 700 mine; rm mine/a; chmod 500 mine; rm -f roots",
    ]);
    assert!(
        said.contains("not in the snapshot: roots (cannot be read)"),
        "{said}"
    );
    as_user(&["undo", "--yes"]);
    let status = |path: &str| {
        std::fs::metadata(fixture.path(path))
            .map(|it| (it.uid(), it.mode() & 0o777))
            .ok()
    };
    let found = ["mine/a", "mine", "../data/snapshots/65534", "roots"].map(status);
    assert_eq!(
        found,
        [
            Some((65534, 0o644)),
            Some((65534, 0o500)),
            Some((65534, 0o700)),
            None
        ]
    );
}

fn an_only_copy_is_never_removed(fixture: &Fixture) {
    fixture.shell(&["mkdir -p ../outer/deep node_modules; echo mine | tee ../outer/deep/one ../budget > node_modules/m"]);
    let calls = [
        "mv ../outer inner",
        "mkdir .venv; mv ../budget .venv; mv node_modules/m m",
    ];
    fixture.record_calls(&["--snapshot"], &calls);
    assert!(
        fixture
            .lines_of(&["changes"])
            .contains(&"created inner/deep/one mcp-1".into())
    );
    let after = Tree::of(&fixture.work_dir);
    for selection in [&["--call", "mcp-1"][..], &[]] {
        fixture
            .sandtrail(&["undo", "--yes"])
            .args(selection)
            .assert_success();
        Tree::of(&fixture.work_dir).assert_same(&after, "after the undo");
    }
}

fn later_commits_keep_their_objects(fixture: &Fixture) {
    fixture.shell(&[FILES, COMMIT]);
    fixture.record_calls(
        &["--snapshot"],
        &["git switch -qc agent; echo > new; git add new; git commit -qm new; git switch -q main"],
    );
    fixture.shell(&["git branch keep agent"]);
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    assert_eq!(
        fixture.shell(&["git fsck; git log --format=%s keep; git branch --list agent"]),
        "new\nfirst\n"
    );
}
