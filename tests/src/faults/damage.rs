//! Finished trails that were cut or overwritten.

use std::fs;

use serde_json::json;

use crate::harness::{Fixture, RunExt, field_text, send_signal, stderr, stdout};

tests! {
    every_reader_is_right_or_says_that_the_trail_is_damaged,
    a_copy_without_a_checksum_is_checked_for_its_structure ["python3"],
    every_reader_mentions_a_trail_that_is_cut_short,
}

const READERS: [&[&str]; 10] = [
    &["findings", "ci", "--fail-on", "medium"],
    &["diff", "ci", "--baseline", "baseline.toml"],
    &["events", "ci", "--all", "--json"],
    &["calls", "ci", "--json"],
    &["changes", "ci"],
    &["why", "made"],
    &["report", "ci", "--format", "markdown"],
    &["export", "ci", "--to", "ocsf=-"],
    &["sandboxes"],
    &["top", "--once"],
];

/// Records a harmless run called `ci`, then one that fails the gate. Returns the second's trail.
fn record_two_runs(fixture: &Fixture) -> String {
    fixture
        .run_script(&["--name", "ci"], "true")
        .assert_success();
    fixture
        .sandtrail(&["baseline", "-o", "baseline.toml"])
        .assert_success();
    let steps = json!(["echo > made", "echo true >> .bashrc"]);
    fixture
        .mcp_session(&["--name", "ci"], &steps)
        .assert_success();
    fixture.sandtrail(READERS[0]).assert_exit_code(3);
    field_text(&fixture.query(&["sandboxes"])[0], "trail")
}

fn every_reader_is_right_or_says_that_the_trail_is_damaged(fixture: &Fixture) {
    let trail = record_two_runs(fixture);
    let whole = fs::read(&trail).unwrap();
    let read_all = || READERS.map(|reader| fixture.sandtrail(reader).output().unwrap());
    let right = read_all();
    let mut random = fastrand::Rng::with_seed(20);
    let fixed_cuts = [0, 50, whole.len() - 100, whole.len() - 24, whole.len() - 1];
    for round in 0..60 {
        let mut bytes = whole.clone();
        let at = random.usize(..bytes.len());
        let end = bytes.len().min(at + random.choice([1, 16, 5000]).unwrap());
        match (fixed_cuts.get(round), round % 4) {
            (Some(len), _) => bytes.truncate(*len),
            (_, 0) => bytes.truncate(at),
            (_, 1) => bytes[at..end].fill(0),
            _ => random.fill(&mut bytes[at..end]),
        }
        fs::write(&trail, &bytes).unwrap();
        for ((reader, got), right) in READERS.iter().zip(read_all()).zip(&right) {
            let is_right = (got.status, &got.stdout) == (right.status, &right.stdout);
            let reads_all_trails = !reader.contains(&"ci");
            let is_reported =
                stderr(&got).contains(&trail) && (reads_all_trails || got.status.code() == Some(1));
            assert!(
                is_right || is_reported,
                "round {round}, {reader:?}: {got:?}"
            );
        }
    }
}

fn a_copy_without_a_checksum_is_checked_for_its_structure(fixture: &Fixture) {
    let trail = record_two_runs(fixture);
    let sql = |file: &str, statement: &str| {
        let script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
        fixture
            .command(["python3", "-c", script, file, statement])
            .assert_success();
    };
    let gate = |code: i32| {
        stderr(
            &fixture
                .sandtrail(&["findings", "copy.db", "--fail-on", "medium"])
                .assert_exit_code(code),
        )
    };
    sql(&trail, "VACUUM INTO 'copy.db'");
    gate(3);
    sql(
        "copy.db",
        "DELETE FROM events WHERE detail LIKE '%severity%'",
    );
    assert!(gate(1).contains("events are missing"));
}

fn every_reader_mentions_a_trail_that_is_cut_short(fixture: &Fixture) {
    fixture.run_script(&[], "true").assert_success();
    fixture
        .sandtrail(&["baseline", "-o", "baseline.toml"])
        .assert_success();
    let run = super::start_pausing_run(fixture, &["--name", "ci"], "true", "echo > made");
    send_signal(fixture.collector_pid(), libc::SIGKILL);
    super::resume_and_wait(run);
    fixture.wait_for_state("ci", "cut_short");
    for reader in READERS {
        let output = fixture.sandtrail(reader).output().unwrap();
        assert!(
            (stdout(&output) + &stderr(&output)).contains("cut short"),
            "{reader:?}: {output:?}"
        );
    }
    fixture.sandtrail(READERS[0]).assert_exit_code(4);
}
