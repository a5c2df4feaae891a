//! When things go wrong round the collector, the workload goes on and nothing is lost in silence.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{
    Scene, SpawnExt, act, eventually, given, program, signal, stderr, stdout, text,
};

tests! {
    after_a_kill_at_any_moment_the_trail_has_all_that_was_shown,
    a_deleted_trail_is_begun_again_with_a_gap,
    a_damaged_trail_is_kept_aside_and_begun_again,
    a_damaged_trail_is_named_and_costs_no_other,
    a_read_only_folder_costs_the_daemon_a_gap,
    too_few_descriptors_are_named,
    a_stopped_collector_holds_nothing_up_and_counts_what_it_missed,
    a_step_of_the_clock_is_followed_and_told ["cc"],
    a_sleep_in_the_middle_of_a_call_costs_nothing,
    a_reused_pid_is_another_process ["unshare"],
    endless_paths_processes_and_calls_are_stored_or_counted,
    a_forger_speaks_only_for_itself,
}

/// A run that waits for a line between its two halves.
fn in_two_halves(scene: &Scene, options: &[&str], first: &str, second: &str) -> Child {
    let run = scene
        .run(
            options,
            &format!("{first}; echo > ready; read line; {second}"),
        )
        .stdin(Stdio::piped())
        .start();
    eventually("the first half", || {
        !stdout(
            &scene
                .sandtrail(&["events", "--path", "ready"])
                .output()
                .unwrap(),
        )
        .is_empty()
    });
    run
}

/// Returns what it said.
fn go_on(mut run: Child) -> String {
    drop(run.stdin.take());
    let output = run.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    stderr(&output)
}

fn trail_file(scene: &Scene) -> String {
    text(&scene.json(&["sandboxes"])[0], "trail")
}

fn after_a_kill_at_any_moment_the_trail_has_all_that_was_shown(_: &Scene) {
    for delay in [0, 3, 11, 29, 47, 83, 131, 257] {
        let scene = Scene::new();
        let watch = scene
            .sandtrail(&["watch", "victim", "--wait", "--all", "--json"])
            .start();
        let watch = std::thread::spawn(|| watch.wait_with_output().unwrap());
        let work =
            "echo > ready; until [ -e end ]; do echo > f; /bin/true; done; echo > finished; exit 9";
        let mut run = scene.run(&["--name", "victim"], work).start();
        scene.await_file("ready");
        // The watcher takes a sandbox that has ended only if it began with the watch.
        std::thread::sleep(Duration::from_millis(150 + delay));
        signal(scene.collector(), libc::SIGKILL);
        let shown = watch.join().unwrap();
        scene.write("end", "");
        assert_eq!(
            (run.wait().unwrap().code(), &*scene.read("finished")),
            (Some(9), "\n")
        );
        assert!(
            stderr(&shown).contains("cut short")
                && scene.json(&["sandboxes"])[0]["state"] == "cut_short"
        );
        let shown: Vec<Value> = stdout(&shown)
            .lines()
            .map(|line| line.parse().unwrap())
            .collect();
        assert!(!shown.is_empty() && scene.trail().events.starts_with(&shown));
    }
}

/// The trail must account for every `seq`, and go on to its end.
fn assert_begun_again(scene: &Scene, said: &str, harm: &str) {
    assert!(
        said.contains(&format!("was {harm}, with its")) && said.contains("(write_failed)"),
        "{said}"
    );
    let events = scene.json(&["events", "--all"]);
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
            .any(|event| text(event, "file.path") == scene.path("last"))
    );
}

fn a_deleted_trail_is_begun_again_with_a_gap(scene: &Scene) {
    let run = in_two_halves(
        scene,
        &["--output", "lines"],
        "true",
        "sleep 1.2; echo > last",
    );
    fs::remove_dir_all(&scene.data).unwrap();
    assert_begun_again(scene, &go_on(run), "deleted");
    assert!(
        scene.read("lines").contains("/last")
            && scene.read("lines").contains("the trail was deleted")
    );
}

fn a_damaged_trail_is_kept_aside_and_begun_again(scene: &Scene) {
    let run = in_two_halves(scene, &[], "true", "sleep 1.2; echo > last");
    let trail = trail_file(scene);
    for file in [trail.clone(), format!("{trail}-wal")] {
        let junk = vec![b'x'; fs::metadata(&file).unwrap().len() as usize];
        File::options()
            .write(true)
            .open(file)
            .unwrap()
            .write_all(&junk)
            .unwrap();
    }
    assert_begun_again(scene, &go_on(run), "damaged");
    assert!(fs::exists(trail.replace(".db", ".damaged")).unwrap());
}

fn a_damaged_trail_is_named_and_costs_no_other(scene: &Scene) {
    scene.run(&["--name", "whole"], "echo > made").succeed();
    scene.run(&[], "true").succeed();
    let trail = trail_file(scene);
    File::options()
        .write(true)
        .open(&trail)
        .unwrap()
        .set_len(9000)
        .unwrap();
    for command in ["events", "calls", "findings", "report", "baseline"] {
        let said = stderr(&scene.sandtrail(&[command]).exit_with(1));
        assert!(said.contains(&trail) && said.contains("damaged"), "{said}");
    }
    assert!(scene.names() == ["whole"] && scene.json(&["why", "made"]).len() == 1);
}

fn a_read_only_folder_costs_the_daemon_a_gap(scene: &Scene) {
    // The daemon has mounts of its own, but shares this file system's state.
    let trails = scene.data.join("trails/0").display().to_string();
    fs::create_dir_all(&trails).unwrap();
    act::mount("tmpfs", &trails, "mode=700");
    let daemon = scene.daemon(&[]);
    sys!(
        SYS_mount,
        0,
        &*trails,
        0,
        libc::MS_REMOUNT | libc::MS_RDONLY,
        0
    );
    scene.boxed("early", "echo > first").succeed();
    eventually("the complaint", || {
        daemon.log().contains("Read-only file system") && daemon.status()["ready"] == false
    });
    assert!(
        stderr(&scene.run(&["--probes", "off"], "true").exit_with(125))
            .contains("Read-only file system")
    );
    sys!(SYS_mount, 0, &*trails, 0, libc::MS_REMOUNT, 0);
    scene.await_state("early", "running");
    scene.boxed("early", "echo > last").succeed();
    scene.remove_box("early");
    let trail = scene.finished("early");
    assert!(trail.list("gap", &["gap.reason"]) == ["found_late"] && trail.in_work().len() == 1);
    daemon.stop();
    sys!(SYS_umount2, &*trails, libc::MNT_DETACH);
}

fn too_few_descriptors_are_named(scene: &Scene) {
    for limit in 8..64 {
        let script = format!("ulimit -n {limit}; exec $SANDTRAIL run -- sh -c 'exit 7'");
        let output = scene.command(["sh", "-c", &script]).output().unwrap();
        let said = stderr(&output);
        let code = output.status.code();
        let is_whole = said.contains("none lost")
            && !said.contains("not record")
            && !said.contains("not observed");
        assert!(
            matches!(code, Some(7 | 125)) && (is_whole || said.contains("Too many open files")),
            "{limit}: {output:?}"
        );
    }
}

fn a_stopped_collector_holds_nothing_up_and_counts_what_it_missed(scene: &Scene) {
    const OPENS: u64 = 200_000;
    scene.write("file", "");
    let flood = act::script(|| {
        for _ in 0..OPENS {
            drop(File::open("file"));
        }
    });
    let mut run = in_two_halves(scene, &[], "true", &format!("{flood}; echo > flooded"));
    signal(scene.collector(), libc::SIGSTOP);
    run.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    scene.await_file("flooded");
    signal(scene.collector(), libc::SIGCONT);
    assert!(go_on(run).contains("(ring_full)"));
    let lost: u64 = scene
        .json(&["events", "--type", "gap"])
        .iter()
        .map(|gap| gap["gap"]["count"].as_u64().unwrap())
        .sum();
    let stored = stdout(
        &scene
            .sandtrail(&["events", "--path", "*/work/file"])
            .succeed(),
    )
    .lines()
    .count() as u64;
    assert!(lost > 0 && stored + lost == OPENS, "{stored} {lost}");
}

fn a_step_of_the_clock_is_followed_and_told(scene: &Scene) {
    scene
        .command(["cc", "-shared", "-fPIC", "-o", "clock.so"])
        .arg(program("stepped_clock.c"))
        .succeed();
    let mut run = scene.session(
        &[],
        &json!(["echo > before", 0.3, "echo > step", 0.3, "echo > after"]),
    );
    run.env("LD_PRELOAD", scene.path("clock.so"))
        .env("STEP_FILE", scene.path("step"))
        .succeed();
    let trail = scene.trail();
    let time = |file: &str| text(&scene.json(&["events", "--path", file])[0], "time");
    assert!(time("after") < time("before"));
    assert_eq!(
        trail.list("health", &["health.part", "health.reason"]),
        ["clock it was set back by 3600.0 s", "clock"]
    );
    assert_eq!(
        text(&scene.json(&["why", "after"])[0], "event.cause.call"),
        "mcp-3"
    );
}

/// To processes, a host's sleep is the freezer.
fn a_sleep_in_the_middle_of_a_call_costs_nothing(scene: &Scene) {
    let calls = json!([
        "echo > before; until [ -e awake ]; do sleep 0.05; done; echo > after",
        "echo > next"
    ]);
    let run = scene.session(&[], &calls).start();
    scene.await_file("before");
    fs::write(scene.cgroup.join("cgroup.freeze"), "1").unwrap();
    std::thread::sleep(Duration::from_secs(6));
    scene.write("awake", "");
    fs::write(scene.cgroup.join("cgroup.freeze"), "0").unwrap();
    assert!(go_on(run).contains("none lost"));
    let call = |file: &str| text(&scene.json(&["why", file])[0], "event.cause.call");
    assert_eq!(
        ["before", "after", "next"].map(call),
        ["mcp-1", "mcp-1", "mcp-2"]
    );
    assert!(
        ["gap", "health", "finding"]
            .iter()
            .all(|kind| scene.trail().of(kind).is_empty())
    );
}

fn a_reused_pid_is_another_process(scene: &Scene) {
    let reuse =
        |file: &str| format!("echo 499 > /proc/sys/kernel/ns_last_pid; touch {file}; sleep 0.03");
    let run = scene.session(&[], &json!([reuse("a"), reuse("b")]));
    let mut inside = scene.command(["unshare", "--pid", "--fork", "--mount-proc"]);
    inside
        .arg(given("E2E_SANDTRAIL"))
        .args(run.get_args())
        .envs(run.get_envs().map(|(name, value)| (name, value.unwrap())))
        .succeed();
    let [a, b] = ["a", "b"].map(|file| {
        scene
            .json(&["events", "--path", &scene.path(file)])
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

fn endless_paths_processes_and_calls_are_stored_or_counted(scene: &Scene) {
    let endless = || {
        let mut socket = ingest_socket();
        for n in 0..3000 {
            let start =
                json!({"type": "call_start", "time": 0, "key": n, "server": "s", "name": "never"});
            writeln!(socket, "{start}").unwrap();
            act::wait(act::fork(|| {
                for m in 0..80 {
                    drop(File::open(format!("absent-{n}-{m}")));
                }
            }));
        }
    };
    scene
        .run(&["--ring-size", "64M"], &act::script(endless))
        .succeed();
    let count = |filter: &[&str]| {
        stdout(
            &scene
                .sandtrail(&[&["events", "--all"], filter].concat())
                .succeed(),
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

fn a_forger_speaks_only_for_itself(scene: &Scene) {
    let daemon = scene.daemon(&[]);
    scene.boxed("victim", "true").succeed();
    scene.await_state("victim", "running");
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
    scene
        .boxed("forger", &act::script(forge))
        .env(
            "SANDTRAIL_SOCKET",
            scene.data.join("sockets/ingest/ingest.sock"),
        )
        .succeed();
    assert!(resident() < before + 12.0, "the endless line was kept");
    for name in ["victim", "forger"] {
        scene.remove_box(name);
    }
    let [victim, forger] = ["victim", "forger"].map(|name| scene.finished(name));
    assert!(
        victim.of("gap").is_empty()
            && !json!([victim.events, forger.events])
                .to_string()
                .contains("forged")
    );
    assert_eq!(
        forger.list("gap", &["gap.reason", "gap.count"])[..4],
        ["bad_line 1"; 4]
    );
}
