//! Transcripts that are a database, a folder of files, or a file that is renamed into place.

use std::fs;
use std::os::unix::fs::{chown, symlink};

use serde_json::{Value, json};

use super::{SESSION, transcript};
use crate::harness::podman::Podman;
use crate::harness::{Fixture, RunExt, Trail, stderr, wait_until};
use crate::privilege::AS_NOBODY;

tests! {
    three_kinds_of_transcript_are_found_inside_a_container ["podman", "runc", "busybox"],
    a_stores_files_must_be_its_writers_own ["setpriv"],
    stores_are_imported_from_a_folder_or_by_name,
    stores_can_be_named_without_probes,
}

/// Later than any sandbox's start.
const TIME: &str = "2099-01-01T00:00:00Z";
const EVENTS: usize = 300;

/// Writes `made/opencode.db`, whose rows are all in its WAL, and `made/c1/events`.
fn make_stores(fixture: &Fixture, working_folder: &str) {
    fs::create_dir_all(fixture.path("made/c1/events")).unwrap();
    let database = rusqlite::Connection::open(fixture.path("live.db")).unwrap();
    let millisecond = TIME.parse::<jiff::Timestamp>().unwrap().as_millisecond();
    let part = |id: &str| {
        let state = json!({"status": "completed", "input": {}, "time": {"end": millisecond}});
        json!({"type": "tool", "tool": "bash", "callID": id, "state": state})
    };
    let (here, elsewhere) = (part("here"), part("elsewhere"));
    database
        .execute_batch(&format!(
            "PRAGMA journal_mode = WAL;
             CREATE TABLE session (id, parent_id, directory);
             CREATE TABLE message (id, time_created, data);
             CREATE TABLE part (id, message_id, session_id, time_created, data);
             INSERT INTO session VALUES ('s1', NULL, '{working_folder}'), ('s2', NULL, '/other');
             INSERT INTO message VALUES ('m', {millisecond}, '{{}}');
             INSERT INTO part VALUES ('p1', 'm', 's1', {millisecond}, '{here}'),
                                     ('p2', 'm', 's2', {millisecond}, '{elsewhere}')"
        ))
        .unwrap();
    for ending in ["db", "db-wal"] {
        let copy = fixture.path(&format!("made/opencode.{ending}"));
        fs::copy(fixture.path(&format!("live.{ending}")), copy).unwrap();
    }
    for number in 0..EVENTS {
        let event = json!({
            "kind": "ActionEvent", "source": "agent", "timestamp": TIME, "tool_name": "terminal",
            "tool_call_id": format!("call-{number}"), "tool_call": {"arguments": "{}"},
        });
        fixture.write(&event_file(number), &event.to_string());
    }
}

fn event_file(number: usize) -> String {
    format!("made/c1/events/event-{number:05}-0123abcd.json")
}

/// How many calls came from opencode, from OpenHands and from Claude Code.
fn count_calls<'a>(starts: impl IntoIterator<Item = &'a Value> + Clone) -> [usize; 3] {
    ["opencode", "openhands", "claude-code"].map(|source| {
        let sources = starts
            .clone()
            .into_iter()
            .map(|it| it["source"].as_str().unwrap());
        sources.filter(|it| it.replace('_', "-") == source).count()
    })
}

fn calls(trail: &Trail) -> [usize; 3] {
    count_calls(trail.of_type("tool.start"))
}

fn three_kinds_of_transcript_are_found_inside_a_container(fixture: &Fixture) {
    make_stores(fixture, "/tmp");
    fixture.write("made/claude", &transcript("renamed", "ls", TIME));
    let podman = Podman::start(fixture);
    let _daemon = podman.start_daemon(&[]);
    let script = format!(
        "cd /tmp; mkdir -p /h/opencode /h/c1/events /h/projects/-w
        cat /work/made/opencode.db > /h/opencode/opencode.db
        cat /work/made/opencode.db-wal > /h/opencode/opencode.db-wal
        exec 3>> /h/opencode/opencode.db
        for file in /work/made/c1/events/*; do
            cat $file > /h/new; busybox mv /h/new /h/c1/events/${{file##*/}}
        done
        cat /work/made/claude > /h/new; busybox mv /h/new /h/projects/-w/{SESSION}.jsonl
        until test -e /work/done; do sleep 0.1; done"
    );
    let mut container = podman
        .run("box", &["--label=sandtrail.record=true"], &script)
        .spawn_piped();
    fixture.wait_for_state("box", "running");
    wait_until("every call", || {
        count_calls(&fixture.query(&["events", "box", "--type", "tool.start"])) == [1, EVENTS, 1]
    });
    fixture.write("done", "");
    assert!(container.wait().unwrap().success());
    let trail = fixture.stopped_trail("box");
    assert_eq!(calls(&trail), [1, EVENTS, 1]);
    assert_eq!(trail.summaries("gap", &["gap.problem"]), [""; 0]);
}

fn a_stores_files_must_be_its_writers_own(fixture: &Fixture) {
    make_stores(fixture, &fixture.work_dir.display().to_string());
    fs::rename(fixture.path("made"), fixture.path("opencode")).unwrap();
    let event = |number| fixture.path(&event_file(number).replace("made", "opencode"));
    // The WAL and the first event stay root's, and the second event is a link.
    fs::remove_file(event(1)).unwrap();
    symlink(event(2), event(1)).unwrap();
    for path in [fixture.path("opencode/opencode.db"), event(2)] {
        chown(path, Some(65534), None).unwrap();
    }
    for number in 3..EVENTS {
        fs::remove_file(event(number)).unwrap();
    }
    let script = format!("exec 3>> opencode/opencode.db 4>> {}; sleep 1", event(2));
    fixture
        .sandtrail(&["run", "--require-kernel", "--"])
        .args(AS_NOBODY)
        .args(["sh", "-c", &script])
        .assert_success();
    let trail = fixture.latest_trail();
    assert_eq!(calls(&trail), [0, 1, 0]);
    let gaps = trail.summaries("gap", &["gap.problem"]);
    let refused = gaps.iter().filter(|gap| gap.contains("another user"));
    assert!(gaps.len() == 3 && refused.count() == 2, "{gaps:?}");
}

fn stores_are_imported_from_a_folder_or_by_name(fixture: &Fixture) {
    make_stores(fixture, "/app");
    let (first, second) = (event_file(0), event_file(1));
    let cases: [(&[&str], _); 4] = [
        (&["made"], [2, EVENTS, 0]),
        (&["made/opencode.db"], [2, 0, 0]),
        (&["made/c1"], [0, EVENTS, 0]),
        (&[&first, &second], [0, 2, 0]),
    ];
    for (index, (paths, expected)) in cases.into_iter().enumerate() {
        let name = format!("case{index}");
        for _ in 0..2 {
            fixture
                .sandtrail(&["import", "--name", &name])
                .args(paths)
                .assert_success();
        }
        let starts = fixture.query(&["events", &name, "--type", "tool.start"]);
        assert_eq!(count_calls(&starts), expected);
    }
    let foreign = rusqlite::Connection::open(fixture.path("notes.db")).unwrap();
    foreign.execute_batch("CREATE TABLE notes (text)").unwrap();
    let failure = fixture
        .sandtrail(&["import", "notes.db"])
        .assert_exit_code(1);
    assert!(stderr(&failure).contains("it has no table part"));
}

fn stores_can_be_named_without_probes(fixture: &Fixture) {
    make_stores(fixture, "/app");
    fixture
        .sandtrail(&[
            "run",
            "--probes",
            "off",
            "--log",
            "opencode:new/opencode.db",
        ])
        .args([
            "--log",
            "openhands:new/*/events/*.json",
            "--",
            "mv",
            "made",
            "new",
        ])
        .assert_success();
    assert_eq!(calls(&fixture.latest_trail()), [2, EVENTS, 0]);
}
