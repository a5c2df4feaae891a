//! Fairness between sandboxes, and retention.

use std::fs::{self, File};

use crate::harness::{Fixture, RunExt, action, field_text, wait_until};

tests! {
    a_flood_costs_only_the_flooder_and_its_reads_first,
    an_oversized_trail_drops_its_oldest_events,
    expired_events_and_trails_are_deleted,
    the_oldest_trails_are_deleted_above_the_total_size,
    a_flood_does_not_evict_the_trails_of_other_users ["setpriv"],
    more_sandboxes_than_descriptors,
}

/// The daemon is paused, which is the worst case of falling behind a flood.
fn a_flood_costs_only_the_flooder_and_its_reads_first(fixture: &Fixture) {
    fixture.write("file", "");
    let daemon = fixture.start_daemon(&[]);
    daemon.signal(libc::SIGSTOP);
    let flood = || {
        for _ in 0..300_000 {
            drop(File::open("file"));
        }
        fs::write("written", "").unwrap();
    };
    fixture
        .sandbox_shell("flooder", &format!("exec {}", action::script(flood)))
        .assert_success();
    fixture
        .sandbox_shell("quiet", "for n in $(seq 100); do /bin/cat file; done")
        .assert_success();
    for name in ["flooder", "quiet"] {
        fixture.remove_sandbox(name);
    }
    daemon.signal(libc::SIGCONT);

    let quiet = fixture.stopped_trail("quiet");
    assert_eq!(quiet.file_summaries(), ["open file read"; 100]);
    assert_eq!(
        quiet
            .summaries("process.exec", &["process.exe"])
            .iter()
            .filter(|exe| exe.ends_with("/cat"))
            .count(),
        100
    );
    fixture.wait_for_state("flooder", "stopped");
    let flooder_events =
        |filter: &[&str]| fixture.query(&[&["events", "flooder"], filter].concat());
    let lost: u64 = flooder_events(&["--type", "gap"])
        .iter()
        .map(|gap| gap["gap"]["count"].as_u64().unwrap())
        .sum();
    assert!(lost > 0 && daemon.status()["lost"] == lost);
    assert_eq!(
        flooder_events(&["--path", "*/work/file"]).len() as u64 + lost,
        300_000
    );
    assert_eq!(
        (
            flooder_events(&["--path", "written"]).len(),
            flooder_events(&["--type", "process.exit"]).len()
        ),
        (1, 1)
    );
}

fn with_retention<'a>(fixture: &'a Fixture, limits: &str) -> crate::harness::daemon::Daemon<'a> {
    fixture.write(
        "config.toml",
        &format!("version = 1\n[daemon]\ncgroups = ['boxes/*']\n[retention]\n{limits}\n"),
    );
    fixture.start_daemon(&["--config", "config.toml"])
}

pub fn many_paths() {
    for n in 0..40_000 {
        drop(File::open(format!("absent-{n}")));
        if n % 1000 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
    fs::write("last", "").unwrap();
}

/// What is left must have no holes, and end with the newest events.
#[track_caller]
fn assert_trimmed(fixture: &Fixture, name: &str) {
    let events = fixture.query(&["events", name, "--all"]);
    let first = events[0]["seq"].as_u64().unwrap();
    assert!(
        first > 1
            && events
                .iter()
                .map(|event| event["seq"].as_u64().unwrap())
                .eq(first..first + events.len() as u64)
    );
    assert!(
        events
            .iter()
            .any(|event| event["gap"]["reason"] == "retention"
                && event["gap"]["count"].as_u64() > Some(0))
    );
    assert!(
        events
            .iter()
            .any(|event| field_text(event, "file.path") == fixture.path("last"))
    );
}

fn sealed_size(sandbox: &serde_json::Value) -> u64 {
    let trail = field_text(sandbox, "trail");
    wait_until("the seal", || {
        !fs::exists(trail.replace(".db", ".lock")).unwrap()
    });
    fs::metadata(trail).unwrap().len()
}

fn an_oversized_trail_drops_its_oldest_events(fixture: &Fixture) {
    let _daemon = with_retention(fixture, "max_sandbox_size = '1M'");
    let watch = fixture
        .sandtrail(&["watch", "big", "--wait", "--path", "last"])
        .spawn_piped();
    fixture
        .sandbox_shell("big", &action::script(many_paths))
        .assert_success();
    fixture.remove_sandbox("big");
    fixture.wait_for_state("big", "stopped");
    assert_trimmed(fixture, "big");
    assert!(sealed_size(&fixture.query(&["sandboxes"])[0]) < 1_300_000);
    assert!(
        String::from_utf8(watch.wait_with_output().unwrap().stdout)
            .unwrap()
            .contains("create")
    );
}

fn expired_events_and_trails_are_deleted(fixture: &Fixture) {
    let _daemon = with_retention(fixture, "max_age = '3s'");
    fixture.sandbox_shell("ended", "true").assert_success();
    fixture.remove_sandbox("ended");
    fixture
        .sandbox_shell("live", "echo > first")
        .assert_success();
    fixture.wait_for_state("live", "running");
    wait_until("the old to go", || {
        fixture.sandbox_names() == ["live"]
            && fixture
                .query(&["events", "live"])
                .first()
                .is_some_and(|first| first["type"] == "gap")
    });
    fixture
        .sandbox_shell("live", "echo > last")
        .assert_success();
    wait_until("the new to come", || {
        !fixture
            .query(&["events", "live", "--path", "last"])
            .is_empty()
    });
    assert_trimmed(fixture, "live");
}

fn the_oldest_trails_are_deleted_above_the_total_size(fixture: &Fixture) {
    let daemon = with_retention(fixture, "max_total_size = '1M'");
    fixture.sandbox_shell("ended", "true").assert_success();
    fixture.remove_sandbox("ended");
    fixture.wait_for_state("ended", "stopped");
    sealed_size(&fixture.query(&["sandboxes"])[0]);
    fixture
        .sandbox_shell("small", "echo > small")
        .assert_success();
    fixture
        .sandbox_shell("big", &action::script(many_paths))
        .assert_success();
    for name in ["small", "big"] {
        wait_until("the last write", || {
            !fixture
                .query(&["events", name, "--type", "process.exit"])
                .is_empty()
        });
    }
    assert_eq!(fixture.sandbox_names(), ["big", "small"]);
    assert_trimmed(fixture, "big");
    assert_eq!(fixture.query(&["events", "small"])[0]["seq"], 1);
    assert!(
        daemon.status()["disk"]["used_bytes"].as_u64() > Some(0)
            && daemon.log().contains("to keep within max_total_size")
    );
}

fn a_flood_does_not_evict_the_trails_of_other_users(fixture: &Fixture) {
    let _daemon = with_retention(fixture, "max_total_size = '1M'");
    fixture
        .command(crate::privilege::AS_NOBODY)
        .args([
            &fixture.public_sandtrail(),
            "run",
            "--name",
            "innocent",
            "--",
            "true",
        ])
        .assert_success();
    fixture
        .sandbox_shell("big", &action::script(many_paths))
        .assert_success();
    wait_until("the last write", || {
        !fixture
            .query(&["events", "big", "--path", "last"])
            .is_empty()
    });
    assert_trimmed(fixture, "big");
    assert_eq!(fixture.sandbox_names(), ["big", "innocent"]);
}

fn more_sandboxes_than_descriptors(fixture: &Fixture) {
    let mut command = fixture.daemon_command(&[]);
    command.env("DESCRIPTORS", "128");
    let daemon = crate::harness::daemon::Daemon::start(fixture, command);
    for round in ["one", "two"] {
        for n in 0..140 {
            fixture
                .sandbox_shell(&format!("box-{n}"), &format!("echo > {round}"))
                .assert_success();
        }
    }
    assert_eq!(daemon.status()["sandboxes"], 140);
    daemon.stop();
    let listed = fixture.query(&["sandboxes"]);
    assert_eq!(listed.len(), 140);
    for sandbox in listed {
        assert_eq!(
            fixture
                .query(&[
                    "events",
                    &field_text(&sandbox, "trail"),
                    "--type",
                    "file,gap",
                    "--path",
                    "*/work/*"
                ])
                .len(),
            2
        );
        assert_eq!(sandbox["gaps"], 0);
    }
}
