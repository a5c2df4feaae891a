//! Every event is stored, or counted.

use std::fs::File;

use crate::harness::{Scene, SpawnExt, act, signal, stderr, stdout, text};

tests! {
    every_probe_loads_with_room_to_spare,
    a_hundred_thousand_opens_are_all_stored,
    with_a_tiny_ring_stored_plus_counted_equals_made,
    a_full_disk_costs_a_counted_gap,
}

/// A verifier gives up at a million instructions, and older ones get there far sooner.
fn every_probe_loads_with_room_to_spare(scene: &Scene) {
    let output = scene.sandtrail(&["load", "--json"]).output().unwrap();
    let verdicts: Vec<serde_json::Value> = stdout(&output)
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    let has_room = |it: &serde_json::Value| {
        it["loaded"] == true && it["verified_instructions"].as_u64() < Some(500_000)
    };
    assert!(
        output.status.success() && verdicts.iter().all(has_room),
        "{}",
        stdout(&output)
    );
}

fn open_many() {
    for _ in 0..100_000 {
        drop(File::open("file").unwrap());
    }
}

fn a_hundred_thousand_opens_are_all_stored(scene: &Scene) {
    scene.write("file", "");
    scene
        .sandtrail(&["run", "--"])
        .args(act::argv(open_many))
        .succeed();
    let shown = scene
        .sandtrail(&["events", "--path", "*/work/file"])
        .succeed()
        .stdout;
    assert_eq!(
        (
            shown.iter().filter(|byte| **byte == b'\n').count(),
            &scene.json(&["sandboxes"])[0]["gaps"]
        ),
        (100_000, &0.into())
    );
}

/// The events that the newest trail holds or counts, and those that it only counts.
fn accounted_for(scene: &Scene, reason: &str) -> (u64, u64) {
    let gaps = scene.json(&["events", "--type", "gap"]);
    assert!(gaps.iter().all(|gap| text(gap, "gap.reason") == reason));
    let counted: u64 = gaps
        .iter()
        .map(|gap| gap["gap"]["count"].as_u64().unwrap())
        .sum();
    (
        scene.json(&["sandboxes"])[0]["events"].as_u64().unwrap() - gaps.len() as u64 + counted,
        counted,
    )
}

fn with_a_tiny_ring_stored_plus_counted_equals_made(scene: &Scene) {
    scene.write("file", "");
    let run = |ring: &str| {
        let output = scene
            .sandtrail(&["run", "--ring-size", ring, "--"])
            .args(act::argv(open_many))
            .succeed();
        (
            accounted_for(scene, "ring_full"),
            stderr(&output).contains("none lost"),
        )
    };
    let ((made, none), says_none) = run("32M");
    let ((accounted, counted), says_so_again) = run("4K");
    assert!(made > 100_000 && none == 0 && says_none && counted > 0 && !says_so_again);
    assert_eq!(accounted, made);
    assert_eq!(
        scene.json(&["events", "--type", "process.exit"]).len(),
        1,
        "the end of the ring is for process events"
    );
}

fn a_full_disk_costs_a_counted_gap(scene: &Scene) {
    /// Opens 1,000 times between one byte on stdin and the next.
    fn open_on_cue() {
        use std::io::Read;
        std::fs::write("ready", "\n").unwrap();
        std::io::stdin().read_exact(&mut [0]).unwrap();
        for n in 0..1000 {
            drop(File::open(format!("absent-{n}")));
        }
        std::io::stdin().read_exact(&mut [0]).unwrap();
    }
    use std::io::{BufRead, BufReader, Write};
    std::fs::create_dir(&scene.data).unwrap();
    act::mount("tmpfs", scene.data.to_str().unwrap(), "size=4m,mode=755");
    let record = |with_full_disk: bool| {
        scene.write("ready", "");
        let mut run = scene
            .sandtrail(&["run", "--"])
            .args(act::argv(open_on_cue))
            .stdin(std::process::Stdio::piped())
            .start();
        scene.await_file("ready");
        let mut cues = run.stdin.take().unwrap();
        let mut messages = BufReader::new(run.stderr.take().unwrap()).lines();
        if with_full_disk {
            signal(scene.collector(), libc::SIGSTOP);
            std::fs::write(scene.data.join("filler"), vec![0; 4 << 20]).unwrap_err();
            signal(scene.collector(), libc::SIGCONT);
        }
        cues.write_all(b"1").unwrap();
        if with_full_disk {
            assert!(messages.next().unwrap().unwrap().contains("disk is full"));
            std::fs::remove_file(scene.data.join("filler")).unwrap();
        }
        cues.write_all(b"2").unwrap();
        assert!(run.wait().unwrap().success());
        accounted_for(scene, "write_failed")
    };
    let (made, _) = record(false);
    let (accounted, counted) = record(true);
    sys!(SYS_umount2, scene.data.to_str().unwrap(), libc::MNT_DETACH);
    assert!(counted > 0);
    assert_eq!(accounted, made);
}
