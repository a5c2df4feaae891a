//! A killed collector, and trails that are deleted, damaged or read-only.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use serde_json::Value;

use super::{resume_and_wait, start_pausing_run};
use crate::harness::{Fixture, RunExt, field_text, linux, send_signal, stderr, stdout, wait_until};

tests! {
    after_a_kill_at_any_moment_the_trail_has_all_that_was_shown,
    a_deleted_trail_is_begun_again_with_a_gap,
    a_damaged_trail_is_moved_aside_and_recreated,
    a_damaged_trail_is_reported_and_others_stay_readable,
    a_read_only_data_folder_leaves_a_gap,
}

fn trail_file(fixture: &Fixture) -> String {
    field_text(&fixture.query(&["sandboxes"])[0], "trail")
}

fn after_a_kill_at_any_moment_the_trail_has_all_that_was_shown(_: &Fixture) {
    for delay in [0, 3, 11, 29, 47, 83, 131, 257] {
        let fixture = Fixture::new();
        let watch = fixture
            .sandtrail(&["watch", "victim", "--wait", "--all", "--json"])
            .spawn_piped();
        let watch = std::thread::spawn(|| watch.wait_with_output().unwrap());
        let work =
            "echo > ready; until [ -e end ]; do echo > f; /bin/true; done; echo > finished; exit 9";
        let mut run = fixture
            .run_script(&["--name", "victim"], work)
            .spawn_piped();
        fixture.wait_for_file("ready");
        // The watcher takes a sandbox that has ended only if it began with the watch.
        std::thread::sleep(Duration::from_millis(150 + delay));
        send_signal(fixture.collector_pid(), libc::SIGKILL);
        let shown = watch.join().unwrap();
        fixture.write("end", "");
        assert_eq!(
            (run.wait().unwrap().code(), &*fixture.read("finished")),
            (Some(9), "\n")
        );
        assert!(
            stderr(&shown).contains("cut short")
                && fixture.query(&["sandboxes"])[0]["state"] == "cut_short"
        );
        let shown: Vec<Value> = stdout(&shown)
            .lines()
            .map(|line| line.parse().unwrap())
            .collect();
        assert!(!shown.is_empty() && fixture.latest_trail().events.starts_with(&shown));
    }
}

/// The trail must account for every `seq`, and go on to its end.
fn assert_trail_recreated(fixture: &Fixture, message: &str, damage: &str) {
    assert!(
        message.contains(&format!("was {damage}, with its")) && message.contains("(write_failed)"),
        "{message}"
    );
    let events = fixture.query(&["events", "--all"]);
    assert_eq!(
        [&events[0]["type"], &events[events.len() - 1]["type"]],
        ["sandbox.start", "sandbox.stop"]
    );
    assert_eq!(
        events[1]["gap"]["count"],
        events[0]["seq"].as_u64().unwrap() - 1
    );
    assert!(
        events
            .iter()
            .any(|event| field_text(event, "file.path") == fixture.path("last"))
    );
}

fn a_deleted_trail_is_begun_again_with_a_gap(fixture: &Fixture) {
    let run = start_pausing_run(
        fixture,
        &["--output", "lines"],
        "true",
        "sleep 1.2; echo > last",
    );
    fs::remove_dir_all(&fixture.data_dir).unwrap();
    assert_trail_recreated(fixture, &resume_and_wait(run), "deleted");
    assert!(
        fixture.read("lines").contains("/last")
            && fixture.read("lines").contains("the trail was deleted")
    );
}

fn a_damaged_trail_is_moved_aside_and_recreated(fixture: &Fixture) {
    let run = start_pausing_run(fixture, &[], "true", "sleep 1.2; echo > last");
    let trail = trail_file(fixture);
    for file in [trail.clone(), format!("{trail}-wal")] {
        let junk = vec![b'x'; fs::metadata(&file).unwrap().len() as usize];
        File::options()
            .write(true)
            .open(file)
            .unwrap()
            .write_all(&junk)
            .unwrap();
    }
    assert_trail_recreated(fixture, &resume_and_wait(run), "damaged");
    assert!(fs::exists(trail.replace(".db", ".damaged")).unwrap());
}

fn a_damaged_trail_is_reported_and_others_stay_readable(fixture: &Fixture) {
    fixture
        .run_script(&["--name", "whole"], "echo > made")
        .assert_success();
    fixture.run_script(&[], "true").assert_success();
    let trail = trail_file(fixture);
    File::options()
        .write(true)
        .open(&trail)
        .unwrap()
        .set_len(9000)
        .unwrap();
    for command in ["events", "calls", "findings", "report", "baseline"] {
        let message = stderr(&fixture.sandtrail(&[command]).assert_exit_code(1));
        assert!(
            message.contains(&trail) && message.contains("damaged"),
            "{message}"
        );
    }
    assert!(fixture.sandbox_names() == ["whole"] && fixture.query(&["why", "made"]).len() == 1);
}

fn a_read_only_data_folder_leaves_a_gap(fixture: &Fixture) {
    // The daemon has mounts of its own, but shares this file system's state.
    let trails = fixture.data_dir.join("trails/0").display().to_string();
    fs::create_dir_all(&trails).unwrap();
    linux::mount("tmpfs", &trails, "mode=700");
    let daemon = fixture.start_daemon(&[]);
    sys!(
        SYS_mount,
        0,
        &*trails,
        0,
        libc::MS_REMOUNT | libc::MS_RDONLY,
        0
    );
    fixture
        .sandbox_shell("early", "echo > first")
        .assert_success();
    wait_until("the complaint", || {
        daemon.log().contains("Read-only file system") && daemon.status()["ready"] == false
    });
    assert!(
        stderr(
            &fixture
                .run_script(&["--probes", "off"], "true")
                .assert_exit_code(125)
        )
        .contains("Read-only file system")
    );
    sys!(SYS_mount, 0, &*trails, 0, libc::MS_REMOUNT, 0);
    fixture.wait_for_state("early", "running");
    fixture
        .sandbox_shell("early", "echo > last")
        .assert_success();
    fixture.remove_sandbox("early");
    let trail = fixture.stopped_trail("early");
    assert!(
        trail.summaries("gap", &["gap.reason"]) == ["found_late"]
            && trail.work_dir_events().len() == 1
    );
    daemon.stop();
    sys!(SYS_umount2, &*trails, libc::MNT_DETACH);
}
