//! When things go wrong round the collector, the workload goes on and nothing is lost in silence.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{
    Fixture, RunExt, action, env_path, field_text, send_signal, stderr, stdout, test_program,
    wait_until,
};

tests! {
    after_a_kill_at_any_moment_the_trail_has_all_that_was_shown,
    a_deleted_trail_is_begun_again_with_a_gap,
    a_damaged_trail_is_moved_aside_and_recreated,
    a_damaged_trail_is_reported_and_others_stay_readable,
    a_read_only_data_folder_leaves_a_gap,
    running_out_of_descriptors_is_reported,
    a_stopped_collector_blocks_nothing_and_counts_lost_events,
    a_clock_step_is_followed_and_recorded ["cc"],
    a_suspend_during_a_call_loses_nothing,
    a_reused_pid_is_another_process ["unshare"],
    endless_paths_processes_and_calls_are_stored_or_counted,
    a_forger_speaks_only_for_itself,
}

/// A run that waits for a line between its two halves.
fn start_pausing_run(fixture: &Fixture, options: &[&str], first: &str, second: &str) -> Child {
    let run = fixture
        .run_script(
            options,
            &format!("{first}; echo > ready; read line; {second}"),
        )
        .stdin(Stdio::piped())
        .spawn_piped();
    wait_until("the first half", || {
        !stdout(
            &fixture
                .sandtrail(&["events", "--path", "ready"])
                .output()
                .unwrap(),
        )
        .is_empty()
    });
    run
}

/// Returns what it said.
fn resume_and_wait(mut run: Child) -> String {
    drop(run.stdin.take());
    let output = run.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    stderr(&output)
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
    action::mount("tmpfs", &trails, "mode=700");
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

fn running_out_of_descriptors_is_reported(fixture: &Fixture) {
    for limit in 8..64 {
        let script = format!("ulimit -n {limit}; exec $SANDTRAIL run -- sh -c 'exit 7'");
        let output = fixture.command(["sh", "-c", &script]).output().unwrap();
        let message = stderr(&output);
        let code = output.status.code();
        let is_whole = message.contains("none lost")
            && !message.contains("not record")
            && !message.contains("not observed");
        assert!(
            matches!(code, Some(7 | 125)) && (is_whole || message.contains("Too many open files")),
            "{limit}: {output:?}"
        );
    }
}

fn a_stopped_collector_blocks_nothing_and_counts_lost_events(fixture: &Fixture) {
    const OPENS: u64 = 200_000;
    fixture.write("file", "");
    let flood = action::script(|| {
        for _ in 0..OPENS {
            drop(File::open("file"));
        }
    });
    let mut run = start_pausing_run(fixture, &[], "true", &format!("{flood}; echo > flooded"));
    send_signal(fixture.collector_pid(), libc::SIGSTOP);
    run.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    fixture.wait_for_file("flooded");
    send_signal(fixture.collector_pid(), libc::SIGCONT);
    assert!(resume_and_wait(run).contains("(ring_full)"));
    let lost: u64 = fixture
        .query(&["events", "--type", "gap"])
        .iter()
        .map(|gap| gap["gap"]["count"].as_u64().unwrap())
        .sum();
    let stored = stdout(
        &fixture
            .sandtrail(&["events", "--path", "*/work/file"])
            .assert_success(),
    )
    .lines()
    .count() as u64;
    assert!(lost > 0 && stored + lost == OPENS, "{stored} {lost}");
}

fn a_clock_step_is_followed_and_recorded(fixture: &Fixture) {
    fixture
        .command(["cc", "-shared", "-fPIC", "-o", "clock.so"])
        .arg(test_program("stepped_clock.c"))
        .assert_success();
    let mut run = fixture.mcp_session(
        &[],
        &json!(["echo > before", 0.3, "echo > step", 0.3, "echo > after"]),
    );
    run.env("LD_PRELOAD", fixture.path("clock.so"))
        .env("STEP_FILE", fixture.path("step"))
        .assert_success();
    let trail = fixture.latest_trail();
    let time = |file: &str| field_text(&fixture.query(&["events", "--path", file])[0], "time");
    assert!(time("after") < time("before"));
    assert_eq!(
        trail.summaries("health", &["health.part", "health.reason"]),
        ["clock it was set back by 3600.0 s", "clock"]
    );
    assert_eq!(
        field_text(&fixture.query(&["why", "after"])[0], "event.cause.call"),
        "mcp-3"
    );
}

/// To processes, a host's sleep is the freezer.
fn a_suspend_during_a_call_loses_nothing(fixture: &Fixture) {
    let calls = json!([
        "echo > before; until [ -e awake ]; do sleep 0.05; done; echo > after",
        "echo > next"
    ]);
    let run = fixture.mcp_session(&[], &calls).spawn_piped();
    fixture.wait_for_file("before");
    fs::write(fixture.cgroup.join("cgroup.freeze"), "1").unwrap();
    std::thread::sleep(Duration::from_secs(6));
    fixture.write("awake", "");
    fs::write(fixture.cgroup.join("cgroup.freeze"), "0").unwrap();
    assert!(resume_and_wait(run).contains("none lost"));
    let call = |file: &str| field_text(&fixture.query(&["why", file])[0], "event.cause.call");
    assert_eq!(
        ["before", "after", "next"].map(call),
        ["mcp-1", "mcp-1", "mcp-2"]
    );
    assert!(
        ["gap", "health", "finding"]
            .iter()
            .all(|kind| fixture.latest_trail().of_type(kind).is_empty())
    );
}

fn a_reused_pid_is_another_process(fixture: &Fixture) {
    let reuse =
        |file: &str| format!("echo 499 > /proc/sys/kernel/ns_last_pid; touch {file}; sleep 0.03");
    let run = fixture.mcp_session(&[], &json!([reuse("a"), reuse("b")]));
    let mut inside = fixture.command(["unshare", "--pid", "--fork", "--mount-proc"]);
    inside
        .arg(env_path("E2E_SANDTRAIL"))
        .args(run.get_args())
        .envs(run.get_envs().map(|(name, value)| (name, value.unwrap())))
        .assert_success();
    let [a, b] = ["a", "b"].map(|file| {
        fixture
            .query(&["events", "--path", &fixture.path(file)])
            .remove(0)
    });
    assert!(
        a["process"]["pid"] == 500
            && b["process"]["pid"] == 500
            && a["process"]["id"] != b["process"]["id"]
    );
    assert_eq!(
        [&a["cause"]["call"], &b["cause"]["call"]],
        ["mcp-1", "mcp-2"]
    );
}

fn ingest_socket() -> std::os::unix::net::UnixStream {
    std::os::unix::net::UnixStream::connect(std::env::var("SANDTRAIL_SOCKET").unwrap()).unwrap()
}

fn endless_paths_processes_and_calls_are_stored_or_counted(fixture: &Fixture) {
    let endless = || {
        let mut socket = ingest_socket();
        for n in 0..3000 {
            let start =
                json!({"type": "call_start", "time": 0, "key": n, "server": "s", "name": "never"});
            writeln!(socket, "{start}").unwrap();
            action::wait(action::fork(|| {
                for m in 0..80 {
                    drop(File::open(format!("absent-{n}-{m}")));
                }
            }));
        }
    };
    fixture
        .run_script(&["--ring-size", "64M"], &action::script(endless))
        .assert_success();
    let count = |filter: &[&str]| {
        stdout(
            &fixture
                .sandtrail(&[&["events", "--all"], filter].concat())
                .assert_success(),
        )
        .lines()
        .count()
    };
    let counts = [
        ["--path", "absent-*"],
        ["--type", "process.exit"],
        ["--type", "tool.start"],
        ["--type", "tool.end"],
        ["--type", "gap"],
    ];
    assert_eq!(
        counts.map(|filter| count(&filter)),
        [240_000, 3002, 256, 256, 3000 - 256]
    );
}

fn a_forger_speaks_only_for_itself(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    fixture.sandbox_shell("victim", "true").assert_success();
    fixture.wait_for_state("victim", "running");
    let forge = || {
        let mut socket = ingest_socket();
        writeln!(
            socket,
            "{}",
            json!({"type": "hello", "protocol": 1, "sandbox": "victim"})
        )
        .unwrap();
        for (kind, source) in [
            ("file.open", "kernel"),
            ("finding", "sandtrail"),
            ("cause.update", "hook"),
            ("tool.start", "kernel"),
        ] {
            let tool = json!({"call": "forged", "name": "forged", "trust": "host"});
            let event = json!({"time": "2026-01-01T00:00:00Z", "type": kind, "source": source, "file": {"path": "/forged"}, "tool": tool});
            writeln!(
                socket,
                "{}",
                json!({"type": "event", "time": 0, "event": event})
            )
            .unwrap();
        }
        std::io::copy(&mut std::io::repeat(b'x').take(24 << 20), &mut socket).unwrap();
    };
    let resident = || crate::benchmark::usage(daemon.process.id().into()).1;
    let before = resident();
    fixture
        .sandbox_shell("forger", &action::script(forge))
        .env(
            "SANDTRAIL_SOCKET",
            fixture.data_dir.join("sockets/ingest/ingest.sock"),
        )
        .assert_success();
    assert!(resident() < before + 12.0, "the endless line was kept");
    for name in ["victim", "forger"] {
        fixture.remove_sandbox(name);
    }
    let [victim, forger] = ["victim", "forger"].map(|name| fixture.stopped_trail(name));
    assert!(
        victim.of_type("gap").is_empty()
            && !json!([victim.events, forger.events])
                .to_string()
                .contains("forged")
    );
    assert_eq!(
        forger.summaries("gap", &["gap.reason", "gap.count"])[..4],
        ["bad_line 1"; 4]
    );
}
