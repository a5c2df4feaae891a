//! Every event is stored, or counted.

use std::fs::File;

use crate::harness::{Fixture, RunExt, action, field_text, linux, send_signal, stderr, stdout};

tests! {
    every_probe_loads_with_room_to_spare,
    a_hundred_thousand_opens_are_all_stored,
    with_a_tiny_ring_stored_plus_counted_equals_made,
    a_full_disk_leaves_a_counted_gap,
}

/// A verifier gives up at a million instructions, and older ones get there far sooner.
fn every_probe_loads_with_room_to_spare(fixture: &Fixture) {
    let output = fixture.sandtrail(&["load", "--json"]).output().unwrap();
    let results: Vec<serde_json::Value> = stdout(&output)
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    let types = std::fs::read("/sys/kernel/btf/vmlinux").unwrap();
    let mut names = types.split(|byte| *byte == 0);
    let allows_direct_loads = names.any(|name| name == b"bpf_rdonly_cast");
    let has_room = |it: &serde_json::Value| {
        it["loaded"] == true
            && it["direct_loads"] == allows_direct_loads
            && it["verified_instructions"].as_u64() < Some(500_000)
    };
    assert!(
        output.status.success() && results.iter().all(has_room),
        "{}",
        stdout(&output)
    );
}

fn open_many() {
    for _ in 0..100_000 {
        drop(File::open("file").unwrap());
    }
}

fn a_hundred_thousand_opens_are_all_stored(fixture: &Fixture) {
    fixture.write("file", "");
    fixture
        .sandtrail(&["run", "--"])
        .args(action::argv(open_many))
        .assert_success();
    let shown = fixture
        .sandtrail(&["events", "--path", "*/work/file"])
        .assert_success()
        .stdout;
    assert_eq!(
        (
            shown.iter().filter(|byte| **byte == b'\n').count(),
            &fixture.query(&["sandboxes"])[0]["gaps"]
        ),
        (100_000, &0.into())
    );
}

/// The events that the newest trail holds or counts, and those that it only counts.
fn accounted_for(fixture: &Fixture, reason: &str) -> (u64, u64) {
    let gaps = fixture.query(&["events", "--type", "gap"]);
    assert!(
        gaps.iter()
            .all(|gap| field_text(gap, "gap.reason") == reason)
    );
    let counted: u64 = gaps
        .iter()
        .map(|gap| gap["gap"]["count"].as_u64().unwrap())
        .sum();
    (
        fixture.query(&["sandboxes"])[0]["events"].as_u64().unwrap() - gaps.len() as u64 + counted,
        counted,
    )
}

fn with_a_tiny_ring_stored_plus_counted_equals_made(fixture: &Fixture) {
    fixture.write("file", "");
    let run = |ring: &str| {
        let output = fixture
            .sandtrail(&["run", "--ring-size", ring, "--"])
            .args(action::argv(open_many))
            .assert_success();
        (
            accounted_for(fixture, "ring_full"),
            stderr(&output).contains("none lost"),
        )
    };
    let ((made, none), says_none) = run("32M");
    let ((accounted, counted), tiny_says_none) = run("4K");
    assert!(made > 100_000 && none == 0 && says_none && counted > 0 && !tiny_says_none);
    assert_eq!(accounted, made);
    assert_eq!(
        fixture.query(&["events", "--type", "process.exit"]).len(),
        1,
        "the end of the ring is for process events"
    );
}

fn a_full_disk_leaves_a_counted_gap(fixture: &Fixture) {
    /// Opens 1,000 times between one byte on stdin and the next.
    fn open_when_prompted() {
        use std::io::Read;
        std::fs::write("ready", "\n").unwrap();
        std::io::stdin().read_exact(&mut [0]).unwrap();
        for n in 0..1000 {
            drop(File::open(format!("absent-{n}")));
        }
        std::io::stdin().read_exact(&mut [0]).unwrap();
    }
    use std::io::{BufRead, BufReader, Write};
    std::fs::create_dir(&fixture.data_dir).unwrap();
    linux::mount(
        "tmpfs",
        fixture.data_dir.to_str().unwrap(),
        "size=4m,mode=755",
    );
    let record = |with_full_disk: bool| {
        fixture.write("ready", "");
        let mut run = fixture
            .sandtrail(&["run", "--"])
            .args(action::argv(open_when_prompted))
            .stdin(std::process::Stdio::piped())
            .spawn_piped();
        fixture.wait_for_file("ready");
        let mut prompts = run.stdin.take().unwrap();
        let mut messages = BufReader::new(run.stderr.take().unwrap()).lines();
        if with_full_disk {
            send_signal(fixture.collector_pid(), libc::SIGSTOP);
            std::fs::write(fixture.data_dir.join("filler"), vec![0; 4 << 20]).unwrap_err();
            send_signal(fixture.collector_pid(), libc::SIGCONT);
        }
        prompts.write_all(b"1").unwrap();
        if with_full_disk {
            assert!(messages.next().unwrap().unwrap().contains("disk is full"));
            std::fs::remove_file(fixture.data_dir.join("filler")).unwrap();
        }
        prompts.write_all(b"2").unwrap();
        assert!(run.wait().unwrap().success());
        accounted_for(fixture, "write_failed")
    };
    let (made, _) = record(false);
    let (accounted, counted) = record(true);
    sys!(
        SYS_umount2,
        fixture.data_dir.to_str().unwrap(),
        libc::MNT_DETACH
    );
    assert!(counted > 0);
    assert_eq!(accounted, made);
}
