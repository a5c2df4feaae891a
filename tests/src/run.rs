//! `run` must behave as if the command were run directly, and leave nothing behind.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use crate::harness::{
    Fixture, RunExt, action, field_text, send_signal, stderr, stdout, wait_until,
};
use std::os::unix::process::ExitStatusExt;

tests! {
    passes_on_the_exit_status,
    leaves_streams_environment_and_descriptors_alone,
    keeps_inherited_signal_dispositions,
    leaves_the_setting_for_huge_pages_alone,
    delivers_each_signal_once,
    an_interrupt_ends_the_script_that_called_it ["bash"],
        a_command_that_never_starts_leaves_no_trail,
    holds_none_of_the_commands_pipes,
    only_the_collector_has_a_higher_priority,
    nests_its_cgroup_and_removes_it,
    returns_survivors_to_the_callers_cgroup,
    waits_for_descendants_when_asked,
    clears_the_cgroup_of_a_killed_run,
    keeps_recording_when_the_sandbox_kills_run,
    writes_the_files_that_it_is_asked_for,
    refuses_a_bad_path_before_starting,
    shows_the_probes_diagnostics_when_verbose,
}

fn leaves_the_setting_for_huge_pages_alone(fixture: &Fixture) {
    let script = "grep THP_enabled /proc/self/status";
    let alone = stdout(&fixture.command(["sh", "-c", script]).assert_success());
    for script in [script, &format!("$SANDTRAIL mcp -- {script}")] {
        let recorded = stdout(&fixture.run_script(&[], script).assert_success());
        assert_eq!(recorded, alone);
    }
}

fn only_the_collector_has_a_higher_priority(fixture: &Fixture) {
    // The second file is there only if the kernel can schedule by session.
    let priorities = |pid: &str| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let own = stat.rsplit(") ").next().unwrap().split(' ').nth(16);
        let session = fs::read_to_string(format!("/proc/{pid}/autogroup")).unwrap_or_default();
        [own, session.split_whitespace().nth(2)].map(|it| it.map(|it| it.parse::<i32>().unwrap()))
    };
    let ours = priorities("self");
    let mut run = fixture
        .run_script(&[], "echo $$ > pid; read line; true")
        .stdin(Stdio::piped())
        .spawn_piped();
    fixture.wait_for_file("pid");
    assert_eq!(priorities(fixture.read("pid").trim()), ours);
    let [own, session] = priorities(&fixture.collector_pid().to_string());
    assert!(
        own < ours[0] && session.is_none_or(|nice| nice == -15),
        "{own:?} {session:?}"
    );
    drop(run.stdin.take());
    assert!(run.wait().unwrap().success());
}

fn passes_on_the_exit_status(fixture: &Fixture) {
    fixture.run_script(&[], "exit 3").assert_exit_code(3);
    for signal in [libc::SIGKILL, libc::SIGPIPE, libc::SIGSEGV, 40] {
        let output = fixture
            .run_script(&[], &format!("ulimit -c 0; kill -{signal} $$"))
            .output()
            .unwrap();
        assert_eq!(
            (output.status.signal(), output.status.core_dumped()),
            (Some(signal), false)
        );
    }
    fixture.write("plain", "");
    assert!(
        stderr(
            &fixture
                .sandtrail(&["run", "--", "./plain"])
                .assert_exit_code(126)
        )
        .contains("cannot run ./plain")
    );
    assert!(
        stderr(
            &fixture
                .sandtrail(&["run", "--", "absent"])
                .assert_exit_code(127)
        )
        .contains("check its name")
    );
    fixture.sandtrail(&["run"]).assert_exit_code(2);
    assert!(fixture.run_cgroups().is_empty());
}

fn leaves_streams_environment_and_descriptors_alone(fixture: &Fixture) {
    let script = "cat; env | grep -v ^SANDTRAIL_SOCKET= | sort; ls /proc/$$/fd; umask; nice; \
        echo complaint >&2";
    let outputs = [
        fixture.command(["sh", "-c", script]),
        fixture.run_script(&["--json", "--follow"], script),
    ]
    .map(|mut command| {
        let mut child = command.stdin(Stdio::piped()).spawn_piped();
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

fn keeps_inherited_signal_dispositions(fixture: &Fixture) {
    let ignore = || {
        // SAFETY: no handler is installed.
        let _ = unsafe {
            [libc::SIGHUP, libc::SIGCHLD].map(|signal| libc::signal(signal, libc::SIG_IGN))
        };
        action::exec_remaining_args();
    };
    let report = ["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"];
    let direct = fixture
        .command(action::argv(ignore))
        .args(report)
        .assert_success();
    let recorded = fixture
        .command(action::argv(ignore))
        .arg(fixture.public_sandtrail())
        .args(["run", "--"])
        .args(report)
        .assert_success();
    assert_eq!(stdout(&recorded), stdout(&direct));
}

fn delivers_each_signal_once(fixture: &Fixture) {
    /// Logs each signal as it arrives, so that a second delivery would not be merged with the
    /// first.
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
    let mut run = fixture
        .sandtrail(&["run", "--"])
        .args(action::argv(log_signals))
        .process_group(0)
        .spawn_piped();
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
        wait_until("the last signal", || {
            fixture.read("log").lines().count() > count
        });
        send_signal(target, number);
    }
    assert_eq!(run.wait().unwrap().code(), Some(9));
    assert_eq!(fixture.read("log"), "ready\n2\n2\n10\n15\n");
}

fn an_interrupt_ends_the_script_that_called_it(fixture: &Fixture) {
    let script = "$SANDTRAIL run -- sh -c 'echo > ready; exec sleep 600'; echo went on";
    let shell = fixture
        .command(["bash", "-c", script])
        .process_group(0)
        .spawn_piped();
    fixture.wait_for_file("ready");
    send_signal(-i64::from(shell.id()), libc::SIGINT);
    let output = shell.wait_with_output().unwrap();
    assert!(stdout(&output).is_empty() && stderr(&output).contains("killed by signal 2"));
}

fn holds_none_of_the_commands_pipes(fixture: &Fixture) {
    let command = "echo passed >&3; grep SigIgn /proc/self/status; exec >&- 3>&-; exec sleep 600";
    let mut run = fixture
        .command([
            "sh",
            "-c",
            &format!("trap '' PIPE; exec $SANDTRAIL run -- sh -c '{command}' 3>&1"),
        ])
        .spawn_piped();
    let messages = std::io::read_to_string(run.stdout.take().unwrap()).unwrap();
    let ignored =
        u64::from_str_radix(messages.strip_prefix("passed\nSigIgn:").unwrap().trim(), 16).unwrap();
    assert!(run.try_wait().unwrap().is_none() && ignored >> (libc::SIGPIPE - 1) & 1 == 1);
    send_signal(run.id().into(), libc::SIGTERM);
    run.wait().unwrap();
}

fn cgroup_name(fixture: &Fixture) -> String {
    fixture
        .cgroup
        .file_name()
        .unwrap()
        .to_string_lossy()
        .into_owned()
}

fn nests_its_cgroup_and_removes_it(fixture: &Fixture) {
    let output = fixture
        .run_script(
            &[],
            "grep ^0:: /proc/self/cgroup; mkdir -p $CGROUP/$(basename $(grep ^0:: \
            /proc/self/cgroup))/a/b",
        )
        .assert_success();
    assert!(stdout(&output).contains(&format!("/{}/sandtrail-", cgroup_name(fixture))));
    assert!(fixture.run_cgroups().is_empty());
    let trail = fixture.latest_trail();
    assert_eq!(trail.events[0]["type"], "sandbox.start");
    assert_eq!(
        trail.events[0]["coverage"],
        serde_json::json!({"mode": "kernel", "missing": []})
    );
    assert_eq!(trail.events.last().unwrap()["type"], "sandbox.stop");
    assert!(trail.of_type("file.").iter().all(|event| {
        !field_text(event, "file.path").starts_with(fixture.data_dir.to_str().unwrap())
    }));
    assert_eq!(
        fs::read_dir(fixture.data_dir.join("sockets"))
            .unwrap()
            .count(),
        0
    );
}

fn returns_survivors_to_the_callers_cgroup(fixture: &Fixture) {
    let output = fixture
        .run_script(
            &[],
            "sleep 600 >/dev/null 2>&1 & echo $! > pid; \
            while ! grep -q sleep /proc/$!/comm; do :; done",
        )
        .assert_success();
    let pid = fixture.wait_for_file("pid");
    assert!(
        stderr(&output).contains("1 process still running")
            && stderr(&output).contains(&format!("{pid} sleep"))
    );
    assert!(
        fs::read_to_string(format!("/proc/{pid}/cgroup"))
            .unwrap()
            .trim_end()
            .ends_with(&cgroup_name(fixture))
    );
    assert!(fixture.run_cgroups().is_empty());
    assert_eq!(
        fixture
            .latest_trail()
            .summaries("process.leave", &["process.pid", "source"]),
        [format!("{pid} sandtrail")]
    );
}

fn waits_for_descendants_when_asked(fixture: &Fixture) {
    for probes in ["off", "auto"] {
        let script = format!("(sleep 1; echo > {probes}) >/dev/null 2>&1 & exit 4");
        fixture
            .run_script(&["--wait", "--probes", probes], &script)
            .assert_exit_code(4);
        assert_eq!(fixture.read(probes), "\n");
    }
    assert_eq!(
        fixture.latest_trail().file_summaries(),
        ["open auto write created"]
    );

    let run = fixture
        .run_script(&["--wait"], "sleep 600 >/dev/null 2>&1 & echo $$ > pid")
        .spawn_piped();
    let shell = fixture.wait_for_file("pid");
    wait_until("the command to end", || {
        !fs::exists(format!("/proc/{shell}")).unwrap()
    });
    send_signal(run.id().into(), libc::SIGINT);
    assert!(stderr(&run.wait_with_output().unwrap()).contains("1 process still running"));
}

fn clears_the_cgroup_of_a_killed_run(fixture: &Fixture) {
    let mut run = fixture
        .run_script(&["--name", "killed"], "echo $$ > pid; exec sleep 600")
        .spawn_piped();
    let pid = fixture.wait_for_file("pid");
    let collector = fixture.collector_pid();
    send_signal(collector, libc::SIGKILL);
    run.kill().unwrap();
    run.wait().unwrap();
    wait_until("the trail to be abandoned", || {
        fixture.query(&["sandboxes"])[0]["state"] == "cut_short"
    });
    assert_eq!(fixture.run_cgroups().len(), 1);

    wait_until("a later run to clear it", || {
        fixture
            .run_script(&[], "true")
            .assert_success()
            .status
            .success()
            && fixture.run_cgroups().is_empty()
    });
    assert!(
        fs::read_to_string(format!("/proc/{pid}/cgroup"))
            .unwrap()
            .trim_end()
            .ends_with(&cgroup_name(fixture))
    );
    assert!(
        stderr(&fixture.sandtrail(&["watch", "killed"]).assert_exit_code(1)).contains("cut short")
    );
}

fn keeps_recording_when_the_sandbox_kills_run(fixture: &Fixture) {
    fixture
        .run_script(&[], "kill -KILL $PPID; sleep 1; echo > later")
        .output()
        .unwrap();
    wait_until("the sandbox to end", || {
        fixture.query(&["sandboxes"])[0]["state"] == "stopped"
    });
    let trail = fixture.latest_trail();
    let opened = trail.summaries("file.open", &["file.path", "file.created"]);
    assert!(opened.iter().any(|it| it == "later created"), "{opened:?}");
    // It is `run` that looks for destroyed work at the end.
    assert_eq!(trail.summaries("gap", &["gap.reason"]), ["unchecked"]);
    assert!(fixture.run_cgroups().is_empty());
}

fn writes_the_files_that_it_is_asked_for(fixture: &Fixture) {
    let output = fixture
        .run_script(
            &["--follow", "--output", "events.jsonl", "--trail", "copy.db"],
            "echo > made; sleep 1.2",
        )
        .assert_success();
    let stored = fixture.query(&["events"]);
    let written: Vec<serde_json::Value> = fixture
        .read("events.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(written, stored);
    assert_eq!(fixture.query(&["events", "copy.db"]), stored);
    assert!(stderr(&output).contains(&format!("create   {}", fixture.path("made"))));
    assert!(
        stderr(&output).contains("2 programs run, 1 file changed")
            && stderr(&output).contains("none lost")
    );
}

fn refuses_a_bad_path_before_starting(fixture: &Fixture) {
    fixture.write("file", "");
    for option in ["--output", "--trail", "--data-dir"] {
        let output = fixture
            .run_script(&[option, "file/below"], "echo > ran")
            .assert_exit_code(125);
        assert!(
            stderr(&output).contains("cannot write") && stderr(&output).contains("file/below"),
            "{}",
            stderr(&output)
        );
    }
    assert!(fixture.read("ran").is_empty() && fixture.run_cgroups().is_empty());
}

fn shows_the_probes_diagnostics_when_verbose(fixture: &Fixture) {
    let messages = |options: &[&str]| {
        stderr(&fixture.run_script(options, "sleep 0.2").assert_success())
            .contains("sandtrail: probe: process ")
    };
    assert!(messages(&["--verbose"]) && !messages(&[]));
}

fn a_command_that_never_starts_leaves_no_trail(fixture: &Fixture) {
    fixture
        .run_script(&["--name", "earlier"], "true")
        .assert_success();
    for has_daemon in [false, true] {
        let _daemon = has_daemon.then(|| fixture.start_daemon(&[]));
        fixture
            .sandtrail(&["run", "--", "absent"])
            .assert_exit_code(127);
        assert_eq!(fixture.sandbox_names(), ["earlier"]);
    }
}
