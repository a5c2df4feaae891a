//! What a snapshot covers, and how its store shares and drops contents.

use super::FILES;
use super::tree::Tree;
use crate::harness::{Fixture, RunExt, stderr, stdout};

tests! {
    what_is_not_covered_is_said_first,
    runs_share_contents_and_the_oldest_go,
    a_snapshot_works_without_the_probes,
    the_daemon_concludes_a_run_too,
    another_folder_and_a_wrong_one,
}

fn what_is_not_covered_is_said_first(fixture: &Fixture) {
    fixture.shell(&[FILES, "mkdir node_modules raw; echo | tee raw/r > node_modules/m; head -c 3000000 /dev/zero | tee big > moved"]);
    fixture.write(
        "../config",
        "version = 1\n[snapshot]\nmax_file_size = '1M'\nskip = ['raw/']\n",
    );
    let options = ["--snapshot", "--config", "../config"];
    let said = stderr(
        &fixture
            .run_script(
                &options,
                "echo started >&2; rm big; mv moved src; mv node_modules nm",
            )
            .assert_success(),
    );
    let (first, _) = said.split_once("started").unwrap();
    for phrase in [
        "6 files",
        "node_modules/ (can be rebuilt)",
        "raw/ (in `snapshot.skip`)",
        "big, moved (over `snapshot.max_file_size`",
    ] {
        assert!(first.contains(phrase), "{phrase} in {said}");
    }
    let plan = stdout(&fixture.sandtrail(&["undo", "--yes"]).assert_success());
    assert!(
        plan.contains("big (it cannot be restored, since its content was not kept)"),
        "{plan}"
    );
    assert_eq!(
        ["moved", "node_modules/m"].map(|it| fixture.read(it).len()),
        [3_000_000, 1]
    );
}

fn runs_share_contents_and_the_oldest_go(fixture: &Fixture) {
    fixture.write(
        "../config",
        "version = 1\n[snapshot]\nmax_total_size = '5M'\n",
    );
    fixture.shell(&["head -c 1000000 /dev/urandom > shared"]);
    let megabytes = || {
        fixture
            .shell(&["du -sb ../data/snapshots | cut -f1"])
            .trim()
            .parse::<u64>()
            .unwrap()
            / 1_000_000
    };
    let mut sizes = Vec::new();
    for name in ["1", "2", "3", "4", "5", "6"] {
        let options = [
            "--snapshot",
            "--config",
            "../config",
            "--name",
            &format!("run{name}"),
        ];
        fixture
            .run_script(&options, "head -c 1000000 /dev/urandom > own")
            .assert_success();
        sizes.push(megabytes());
    }
    assert_eq!(sizes, [2, 3, 4, 5, 5, 5]);
    assert!(
        stderr(
            &fixture
                .sandtrail(&["undo", "run1", "--yes"])
                .assert_exit_code(1)
        )
        .contains("expired")
    );
    for name in ["run6", "run5"] {
        fixture.sandtrail(&["undo", name, "--yes"]).assert_success();
    }
}

fn change_and_undo(fixture: &Fixture, options: &[&str]) {
    fixture.shell(&[FILES]);
    let before = Tree::of(&fixture.work_dir);
    let options = [&["--snapshot"], options].concat();
    fixture
        .run_script(
            &options,
            "rm -r docs; echo >> src/a.py; echo > new; echo readme > README.md",
        )
        .assert_success();
    assert_eq!(
        fixture.lines_of(&["changes"]),
        ["deleted docs/guide.md", "created new", "changed src/a.py"]
    );
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    Tree::of(&fixture.work_dir).assert_same(&before, "after the undo");
}

fn a_snapshot_works_without_the_probes(fixture: &Fixture) {
    change_and_undo(fixture, &["--probes", "off"]);
}

fn the_daemon_concludes_a_run_too(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    change_and_undo(fixture, &[]);
    assert!(daemon.status()["events"].as_u64().unwrap() > 0);
}

fn another_folder_and_a_wrong_one(fixture: &Fixture) {
    fixture.shell(&[FILES]);
    fixture
        .run_script(&["--snapshot=src"], "rm src/a.py README.md")
        .assert_success();
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    assert_eq!(
        ["src/a.py", "README.md"].map(|it| fixture.read(it)),
        ["a = 1\n", ""]
    );
    for wrong in [
        "--snapshot=absent",
        "--snapshot=src/a.py",
        "--snapshot=../data/trails",
    ] {
        let output = fixture
            .run_script(&[wrong], "echo > started")
            .assert_exit_code(125);
        assert!(
            stderr(&output).contains("cannot take a snapshot of")
                && fixture.read("started").is_empty()
        );
    }
}
