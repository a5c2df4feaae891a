//! Fairness between sandboxes, and retention.

use std::fs::{self, File};

use crate::harness::{Scene, SpawnExt, act, eventually, text};

tests! {
    a_flood_costs_only_the_flooder_and_its_reads_first,
    a_trail_over_its_size_loses_its_front_and_goes_on,
    old_events_and_old_trails_go,
    the_oldest_trails_go_when_all_are_too_large,
    one_users_flood_costs_no_other_users_trail ["setpriv"],
    more_sandboxes_than_descriptors,
}

/// The daemon is held still, which is the worst that a flood can do to it.
fn a_flood_costs_only_the_flooder_and_its_reads_first(scene: &Scene) {
    scene.write("file", "");
    let daemon = scene.daemon(&[]);
    daemon.signal(libc::SIGSTOP);
    let flood = || {
        for _ in 0..300_000 {
            drop(File::open("file"));
        }
        fs::write("written", "").unwrap();
    };
    scene
        .boxed("flooder", &format!("exec {}", act::script(flood)))
        .succeed();
    scene
        .boxed("quiet", "for n in $(seq 100); do /bin/cat file; done")
        .succeed();
    for name in ["flooder", "quiet"] {
        scene.remove_box(name);
    }
    daemon.signal(libc::SIGCONT);

    let quiet = scene.finished("quiet");
    assert_eq!(quiet.files(), ["open file read"; 100]);
    assert_eq!(
        quiet
            .list("process.exec", &["process.exe"])
            .iter()
            .filter(|exe| exe.ends_with("/cat"))
            .count(),
        100
    );
    scene.await_state("flooder", "stopped");
    let of_flooder = |filter: &[&str]| scene.json(&[&["events", "flooder"], filter].concat());
    let lost: u64 = of_flooder(&["--type", "gap"])
        .iter()
        .map(|gap| gap["gap"]["count"].as_u64().unwrap())
        .sum();
    assert!(lost > 0 && daemon.status()["lost"] == lost);
    assert_eq!(
        of_flooder(&["--path", "*/work/file"]).len() as u64 + lost,
        300_000
    );
    assert_eq!(
        (
            of_flooder(&["--path", "written"]).len(),
            of_flooder(&["--type", "process.exit"]).len()
        ),
        (1, 1)
    );
}

fn with_retention<'a>(scene: &'a Scene, limits: &str) -> crate::harness::daemon::Daemon<'a> {
    scene.write(
        "config.toml",
        &format!("version = 1\n[daemon]\ncgroups = ['boxes/*']\n[retention]\n{limits}\n"),
    );
    scene.daemon(&["--config", "config.toml"])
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
fn assert_trimmed(scene: &Scene, name: &str) {
    let events = scene.json(&["events", name, "--all"]);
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
            .any(|event| text(event, "file.path") == scene.path("last"))
    );
}

fn size_of(sandbox: &serde_json::Value) -> u64 {
    let trail = text(sandbox, "trail");
    eventually("the seal", || {
        !fs::exists(trail.replace(".db", ".lock")).unwrap()
    });
    fs::metadata(trail).unwrap().len()
}

fn a_trail_over_its_size_loses_its_front_and_goes_on(scene: &Scene) {
    let _daemon = with_retention(scene, "max_sandbox_size = '1M'");
    let watch = scene
        .sandtrail(&["watch", "big", "--wait", "--path", "last"])
        .start();
    scene.boxed("big", &act::script(many_paths)).succeed();
    scene.remove_box("big");
    scene.await_state("big", "stopped");
    assert_trimmed(scene, "big");
    assert!(size_of(&scene.json(&["sandboxes"])[0]) < 1_300_000);
    assert!(
        String::from_utf8(watch.wait_with_output().unwrap().stdout)
            .unwrap()
            .contains("create")
    );
}

fn old_events_and_old_trails_go(scene: &Scene) {
    let _daemon = with_retention(scene, "max_age = '3s'");
    scene.boxed("ended", "true").succeed();
    scene.remove_box("ended");
    scene.boxed("live", "echo > first").succeed();
    scene.await_state("live", "running");
    eventually("the old to go", || {
        scene.names() == ["live"]
            && scene
                .json(&["events", "live"])
                .first()
                .is_some_and(|first| first["type"] == "gap")
    });
    scene.boxed("live", "echo > last").succeed();
    eventually("the new to come", || {
        !scene.json(&["events", "live", "--path", "last"]).is_empty()
    });
    assert_trimmed(scene, "live");
}

fn the_oldest_trails_go_when_all_are_too_large(scene: &Scene) {
    let daemon = with_retention(scene, "max_total_size = '1M'");
    scene.boxed("ended", "true").succeed();
    scene.remove_box("ended");
    scene.await_state("ended", "stopped");
    size_of(&scene.json(&["sandboxes"])[0]);
    scene.boxed("small", "echo > small").succeed();
    scene.boxed("big", &act::script(many_paths)).succeed();
    for name in ["small", "big"] {
        eventually("the last write", || {
            !scene
                .json(&["events", name, "--type", "process.exit"])
                .is_empty()
        });
    }
    assert_eq!(scene.names(), ["big", "small"]);
    assert_trimmed(scene, "big");
    assert_eq!(scene.json(&["events", "small"])[0]["seq"], 1);
    assert!(
        daemon.status()["disk"]["used_bytes"].as_u64() > Some(0)
            && daemon.log().contains("to keep within max_total_size")
    );
}

fn one_users_flood_costs_no_other_users_trail(scene: &Scene) {
    let _daemon = with_retention(scene, "max_total_size = '1M'");
    scene
        .command(crate::privilege::AS_NOBODY)
        .args([
            &scene.public_sandtrail(),
            "run",
            "--name",
            "innocent",
            "--",
            "true",
        ])
        .succeed();
    scene.boxed("big", &act::script(many_paths)).succeed();
    eventually("the last write", || {
        !scene.json(&["events", "big", "--path", "last"]).is_empty()
    });
    assert_trimmed(scene, "big");
    assert_eq!(scene.names(), ["big", "innocent"]);
}

fn more_sandboxes_than_descriptors(scene: &Scene) {
    let mut command = scene.daemon_command(&[]);
    command.env("DESCRIPTORS", "128");
    let daemon = crate::harness::daemon::Daemon::start(scene, command);
    for round in ["one", "two"] {
        for n in 0..140 {
            scene
                .boxed(&format!("box-{n}"), &format!("echo > {round}"))
                .succeed();
        }
    }
    assert_eq!(daemon.status()["sandboxes"], 140);
    daemon.stop();
    let listed = scene.json(&["sandboxes"]);
    assert_eq!(listed.len(), 140);
    for sandbox in listed {
        assert_eq!(
            scene
                .json(&[
                    "events",
                    &text(&sandbox, "trail"),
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
