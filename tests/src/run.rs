//! `run` must behave as if the command were run directly, and leave nothing behind.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use crate::harness::{Scene, SpawnExt, act, eventually, signal, stderr, stdout, text};

tests! {
    passes_on_the_exit_status,
    leaves_streams_environment_and_descriptors_alone,
    keeps_inherited_signal_dispositions,
    delivers_each_signal_once,
    an_interrupt_ends_the_script_that_called_it ["bash"],
    holds_none_of_the_commands_pipes,
    nests_its_cgroup_and_removes_it,
    returns_survivors_to_the_callers_cgroup,
    waits_for_descendants_when_asked,
    clears_the_cgroup_of_a_killed_run,
    keeps_recording_when_the_sandbox_kills_run,
    writes_the_files_that_it_is_asked_for,
    refuses_a_bad_path_before_starting,
    shows_the_probes_diagnostics_when_verbose,
}

fn passes_on_the_exit_status(scene: &Scene) {
    scene.run(&[], "exit 3").exit_with(3);
    scene.run(&[], "kill -KILL $$").exit_with(137);
    scene.run(&[], "kill -40 $$").exit_with(168);
    scene.write("plain", "");
    assert!(
        stderr(&scene.sandtrail(&["run", "--", "./plain"]).exit_with(126))
            .contains("cannot run ./plain")
    );
    assert!(
        stderr(&scene.sandtrail(&["run", "--", "absent"]).exit_with(127))
            .contains("check its name")
    );
    scene.sandtrail(&["run"]).exit_with(2);
    assert!(scene.run_cgroups().is_empty());
}

fn leaves_streams_environment_and_descriptors_alone(scene: &Scene) {
    let script = "cat; env | grep -v ^SANDTRAIL_SOCKET= | sort; ls /proc/$$/fd; umask; nice; echo complaint >&2";
    let outputs = [
        scene.command(["sh", "-c", script]),
        scene.run(&["--json", "--follow"], script),
    ]
    .map(|mut command| {
        let mut child = command.stdin(Stdio::piped()).start();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(b"input \xff\n")
            .unwrap();
        child.wait_with_output().unwrap()
    });
    assert_eq!(
        String::from_utf8_lossy(&outputs[0].stdout),
        String::from_utf8_lossy(&outputs[1].stdout)
    );
    assert!(
        stderr(&outputs[1]).contains("complaint\n")
            && stderr(&outputs[1]).contains(r#""type":"sandbox.stop""#)
    );
}

fn keeps_inherited_signal_dispositions(scene: &Scene) {
    let ignore = || {
        // SAFETY: no handler is installed.
        let _ = unsafe {
            [libc::SIGHUP, libc::SIGCHLD].map(|signal| libc::signal(signal, libc::SIG_IGN))
        };
        act::exec_rest();
    };
    let report = ["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"];
    let direct = scene.command(act::argv(ignore)).args(report).succeed();
    let recorded = scene
        .command(act::argv(ignore))
        .arg(scene.public_sandtrail())
        .args(["run", "--"])
        .args(report)
        .succeed();
    assert_eq!(stdout(&recorded), stdout(&direct));
}

fn delivers_each_signal_once(scene: &Scene) {
    /// Logs each signal as it arrives, so that a second delivery would not be merged with the first.
    fn log_signals() {
        let mask: u64 =
            1 << (libc::SIGUSR1 - 1) | 1 << (libc::SIGINT - 1) | 1 << (libc::SIGTERM - 1);
        sys!(SYS_rt_sigprocmask, libc::SIG_BLOCK, &raw const mask, 0, 8);
        let mut log = fs::File::create("log").unwrap();
        writeln!(log, "ready").unwrap();
        loop {
            let signal = sys!(SYS_rt_sigtimedwait, &raw const mask, 0, 0, 8);
            writeln!(log, "{signal}").unwrap();
            if signal == i64::from(libc::SIGTERM) {
                std::process::exit(9);
            }
        }
    }
    let mut run = scene
        .sandtrail(&["run", "--"])
        .args(act::argv(log_signals))
        .process_group(0)
        .start();
    let pid = i64::from(run.id());
    for (count, (target, number)) in [
        (pid, libc::SIGINT),
        (-pid, libc::SIGINT),
        (-pid, libc::SIGUSR1),
        (pid, libc::SIGTERM),
    ]
    .into_iter()
    .enumerate()
    {
        eventually("the last signal", || {
            scene.read("log").lines().count() > count
        });
        signal(target, number);
    }
    assert_eq!(run.wait().unwrap().code(), Some(9));
    assert_eq!(scene.read("log"), "ready\n2\n2\n10\n15\n");
}

fn an_interrupt_ends_the_script_that_called_it(scene: &Scene) {
    let script = "$SANDTRAIL run -- sh -c 'echo > ready; exec sleep 600'; echo went on";
    let shell = scene
        .command(["bash", "-c", script])
        .process_group(0)
        .start();
    scene.await_file("ready");
    signal(-i64::from(shell.id()), libc::SIGINT);
    let output = shell.wait_with_output().unwrap();
    assert!(stdout(&output).is_empty() && stderr(&output).contains("killed by signal 2"));
}

fn holds_none_of_the_commands_pipes(scene: &Scene) {
    let command = "echo passed >&3; grep SigIgn /proc/self/status; exec >&- 3>&-; exec sleep 600";
    let mut run = scene
        .command([
            "sh",
            "-c",
            &format!("trap '' PIPE; exec $SANDTRAIL run -- sh -c '{command}' 3>&1"),
        ])
        .start();
    let said = std::io::read_to_string(run.stdout.take().unwrap()).unwrap();
    let ignored =
        u64::from_str_radix(said.strip_prefix("passed\nSigIgn:").unwrap().trim(), 16).unwrap();
    assert!(run.try_wait().unwrap().is_none() && ignored >> (libc::SIGPIPE - 1) & 1 == 1);
    signal(run.id().into(), libc::SIGTERM);
    run.wait().unwrap();
}

fn cgroup_name(scene: &Scene) -> String {
    scene
        .cgroup
        .file_name()
        .unwrap()
        .to_string_lossy()
        .into_owned()
}

fn nests_its_cgroup_and_removes_it(scene: &Scene) {
    let output = scene
        .run(&[], "grep ^0:: /proc/self/cgroup; mkdir -p $CGROUP/$(basename $(grep ^0:: /proc/self/cgroup))/a/b")
        .succeed();
    assert!(stdout(&output).contains(&format!("/{}/sandtrail-", cgroup_name(scene))));
    assert!(scene.run_cgroups().is_empty());
    let trail = scene.trail();
    assert_eq!(trail.events[0]["type"], "sandbox.start");
    assert_eq!(
        trail.events[0]["coverage"],
        serde_json::json!({"mode": "kernel", "missing": []})
    );
    assert_eq!(trail.events.last().unwrap()["type"], "sandbox.stop");
    assert!(
        trail
            .of("file.")
            .iter()
            .all(|event| !text(event, "file.path").starts_with(scene.data.to_str().unwrap()))
    );
    assert_eq!(fs::read_dir(scene.data.join("sockets")).unwrap().count(), 0);
}

fn returns_survivors_to_the_callers_cgroup(scene: &Scene) {
    let output = scene
        .run(&[], "sleep 600 >/dev/null 2>&1 & echo $! > pid; while ! grep -q sleep /proc/$!/comm; do :; done")
        .succeed();
    let pid = scene.await_file("pid");
    assert!(
        stderr(&output).contains("1 process still running")
            && stderr(&output).contains(&format!("{pid} sleep"))
    );
    assert!(
        fs::read_to_string(format!("/proc/{pid}/cgroup"))
            .unwrap()
            .trim_end()
            .ends_with(&cgroup_name(scene))
    );
    assert!(scene.run_cgroups().is_empty());
    assert_eq!(
        scene
            .trail()
            .list("process.leave", &["process.pid", "source"]),
        [format!("{pid} sandtrail")]
    );
}

fn waits_for_descendants_when_asked(scene: &Scene) {
    for probes in ["off", "auto"] {
        let script = format!("(sleep 1; echo > {probes}) >/dev/null 2>&1 & exit 4");
        scene
            .run(&["--wait", "--probes", probes], &script)
            .exit_with(4);
        assert_eq!(scene.read(probes), "\n");
    }
    assert_eq!(scene.trail().files(), ["open auto write created"]);

    let run = scene
        .run(&["--wait"], "sleep 600 >/dev/null 2>&1 & echo $$ > pid")
        .start();
    let shell = scene.await_file("pid");
    eventually("the command to end", || {
        !fs::exists(format!("/proc/{shell}")).unwrap()
    });
    signal(run.id().into(), libc::SIGINT);
    assert!(stderr(&run.wait_with_output().unwrap()).contains("1 process still running"));
}

fn clears_the_cgroup_of_a_killed_run(scene: &Scene) {
    let mut run = scene
        .run(&["--name", "killed"], "echo $$ > pid; exec sleep 600")
        .start();
    let pid = scene.await_file("pid");
    let collector = scene.collector();
    signal(collector, libc::SIGKILL);
    run.kill().unwrap();
    run.wait().unwrap();
    eventually("the trail to be abandoned", || {
        scene.json(&["sandboxes"])[0]["state"] == "cut_short"
    });
    assert_eq!(scene.run_cgroups().len(), 1);

    eventually("a later run to clear it", || {
        scene.run(&[], "true").succeed().status.success() && scene.run_cgroups().is_empty()
    });
    assert!(
        fs::read_to_string(format!("/proc/{pid}/cgroup"))
            .unwrap()
            .trim_end()
            .ends_with(&cgroup_name(scene))
    );
    assert!(stderr(&scene.sandtrail(&["watch", "killed"]).exit_with(1)).contains("cut short"));
}

fn keeps_recording_when_the_sandbox_kills_run(scene: &Scene) {
    scene
        .run(&[], "kill -KILL $PPID; sleep 1; echo > later")
        .output()
        .unwrap();
    eventually("the sandbox to end", || {
        scene.json(&["sandboxes"])[0]["state"] == "stopped"
    });
    assert_eq!(scene.trail().files(), ["open later write created"]);
    assert!(scene.run_cgroups().is_empty());
}

fn writes_the_files_that_it_is_asked_for(scene: &Scene) {
    let output = scene
        .run(
            &["--follow", "--output", "events.jsonl", "--trail", "copy.db"],
            "echo > made; sleep 1.2",
        )
        .succeed();
    let stored = scene.json(&["events"]);
    let written: Vec<serde_json::Value> = scene
        .read("events.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(written, stored);
    assert_eq!(scene.json(&["events", "copy.db"]), stored);
    assert!(stderr(&output).contains(&format!("create   {}", scene.path("made"))));
    assert!(
        stderr(&output).contains("2 programs run, 1 file changed")
            && stderr(&output).contains("none lost")
    );
}

fn refuses_a_bad_path_before_starting(scene: &Scene) {
    scene.write("file", "");
    for option in ["--output", "--trail", "--data-dir"] {
        let output = scene
            .run(&[option, "file/below"], "echo > ran")
            .exit_with(125);
        assert!(
            stderr(&output).contains("cannot write") && stderr(&output).contains("file/below"),
            "{}",
            stderr(&output)
        );
    }
    assert!(scene.read("ran").is_empty() && scene.run_cgroups().is_empty());
}

fn shows_the_probes_diagnostics_when_verbose(scene: &Scene) {
    let said = |options: &[&str]| {
        stderr(&scene.run(options, "sleep 0.2").succeed()).contains("sandtrail: probe: process ")
    };
    assert!(said(&["--verbose"]) && !said(&[]));
}
