//! Finding sandboxes by their cgroups.

use std::fs;

use crate::harness::daemon::Daemon;
use crate::harness::{Fixture, RunExt, action, field_text, linux, stderr, stdout, wait_until};

tests! {
    a_hundred_concurrent_short_lived_sandboxes_are_recorded,
    a_sandbox_is_fully_recorded_while_the_daemon_is_paused,
    a_sandbox_that_predates_the_daemon_is_recorded,
    a_call_from_a_short_lived_tap_reaches_a_slow_daemon,
    a_tap_warns_if_the_daemon_never_reads_its_last_call,
        a_hook_that_exits_before_the_daemon_wakes_is_recorded,
    nested_cgroups_belong_to_the_sandbox,
    only_selected_cgroups_are_recorded,
    the_daemon_can_be_in_a_cgroup_namespace_below_its_mount ["unshare"],
    the_containers_of_a_pod_are_one_sandbox_named_from_its_logs,
    a_guest_with_its_own_kernel_is_marked_opaque,
    a_dns_query_is_recorded_once,
}

/// In an action: runs a shell in a new cgroup, and removes that.
pub fn run_in_temporary_cgroup(name: &str, script: &str) {
    let cgroup = std::path::PathBuf::from(std::env::var_os("CGROUP").unwrap()).join(name);
    fs::create_dir_all(&cgroup).unwrap();
    linux::wait(linux::fork(|| {
        use std::os::unix::process::CommandExt;
        fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
        panic!(
            "{}",
            std::process::Command::new("/bin/sh")
                .args(["-c", script])
                .exec()
        );
    }));
    wait_until("the cgroup to empty", || fs::remove_dir(&cgroup).is_ok());
}

/// As in a pod, where the sandboxes are neither above it nor below.
fn the_daemon_can_be_in_a_cgroup_namespace_below_its_mount(fixture: &Fixture) {
    let script = "mkdir -p /sys/fs/cgroup/boxes/pods/own; echo 0 > \
        /sys/fs/cgroup/boxes/pods/own/cgroup.procs
        exec unshare --cgroup $SANDTRAIL daemon --require-kernel --cgroup 'boxes/pods/*'";
    let _daemon = Daemon::start(fixture, fixture.in_cgroup_namespace(["sh", "-ec", script]));
    let call = r#"{"id":1,"method":"tools/call","params":{"name":"edit"}}"#;
    fixture
        .sandbox_shell(
            "pods/other",
            &format!("echo '{call}' | $SANDTRAIL mcp -- sh -c 'read line; echo > made'"),
        )
        .assert_success();
    fixture.remove_sandbox("pods/other");
    fixture.stopped_trail("other");
    assert!(stdout(&fixture.sandtrail(&["why", "made"]).assert_success()).contains("mcp-1 edit"));
    assert_eq!(fixture.sandbox_names(), ["other"]);
}

fn a_hundred_concurrent_short_lived_sandboxes_are_recorded(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    let idle = daemon.descriptor_count();
    let all_at_once = || {
        let children: Vec<_> = (0..100)
            .map(|n| {
                linux::fork(|| {
                    run_in_temporary_cgroup(&format!("boxes/box-{n}"), &format!("echo > {n}"))
                })
            })
            .collect();
        for child in children {
            linux::wait(child);
        }
    };
    fixture.command(action::argv(all_at_once)).assert_success();
    wait_until("all to stop", || {
        fixture
            .query(&["sandboxes"])
            .iter()
            .filter(|sandbox| sandbox["state"] == "stopped")
            .count()
            == 100
    });
    for n in 0..100 {
        let trail = crate::harness::Trail::new(
            fixture.query(&["events", "--all", &format!("box-{n}")]),
            &fixture.work_dir,
        );
        assert_eq!(
            trail.summaries("process.", &["type"]),
            ["process.join", "process.exec", "process.exit"]
        );
        assert_eq!(trail.file_summaries(), [format!("open {n} write created")]);
    }
    // Two more watch the packets of `boxes`.
    wait_until("everything to be released", || {
        daemon.descriptor_count() <= idle + 2 && daemon.status()["sandboxes"] == 0
    });
    wait_until("every trail to be sealed", || {
        fs::read_dir(fixture.data_dir.join("trails/0"))
            .unwrap()
            .all(|file| file.unwrap().path().extension().unwrap() != "lock")
    });
}

fn a_sandbox_is_fully_recorded_while_the_daemon_is_paused(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    daemon.signal(libc::SIGSTOP);
    fixture
        .command(action::argv(|| {
            run_in_temporary_cgroup("boxes/brief", "echo > made")
        }))
        .assert_success();
    daemon.signal(libc::SIGCONT);
    let trail = fixture.stopped_trail("brief");
    assert_eq!(
        (trail.file_summaries(), trail.of_type("process.exec").len()),
        (vec!["open made write created".into()], 1)
    );
    assert!(field_text(&trail.events[0], "time") < field_text(&trail.events[1], "time"));
}

fn a_call_from_a_short_lived_tap_reaches_a_slow_daemon(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    let call = r#"{"id":1,"method":"tools/call","params":{"name":"edit"}}"#;
    let mut shell = daemon.pause_during(|| {
        // With this backlog in the ring, the daemon meets the tap before it learns of its cgroup.
        let backlog = "i=0; while [ $i -lt 10000 ]; do : > busy; i=$((i+1)); done";
        fixture.sandbox_shell("busy", backlog).assert_success();
        let script = format!("echo '{call}' | $SANDTRAIL mcp -- sh -c 'read line; echo > made'");
        let shell = fixture.sandbox_shell("brief", &script).spawn_piped();
        fixture.wait_for_file("made");
        shell
    });
    assert!(shell.wait().unwrap().success());
    fixture.remove_sandbox("brief");
    wait_until("the call", || {
        stdout(
            &fixture
                .sandtrail(&["events", "brief", "--type", "tool.start"])
                .output()
                .unwrap(),
        )
        .contains("edit")
    });
}

fn a_tap_warns_if_the_daemon_never_reads_its_last_call(fixture: &Fixture) {
    let script =
        r#"echo '{"id":1,"method":"tools/call","params":{"name":"edit"}}' | $SANDTRAIL mcp -- cat"#;
    let messages = stderr(
        &fixture
            .start_daemon(&[])
            .pause_during(|| fixture.sandbox_shell("brief", script).assert_success()),
    );
    assert!(
        messages.contains("the last calls may not be recorded"),
        "{messages}"
    );
}

fn a_sandbox_that_predates_the_daemon_is_recorded(fixture: &Fixture) {
    let mut shell = fixture
        .sandbox_shell(
            "early",
            "sh -c 'echo $$ > pid; read line; echo > late'; true",
        )
        .stdin(std::process::Stdio::piped())
        .spawn_piped();
    let pid = fixture.wait_for_file("pid");
    let _daemon = fixture.start_daemon(&[]);
    shell.wait().unwrap();
    fixture.remove_sandbox("early");
    let trail = fixture.stopped_trail("early");
    let joined = trail.of_type("process.join");
    assert_eq!(
        trail.summaries("process.join", &["process.pid"]),
        [shell.id().to_string(), pid]
    );
    assert_eq!(
        (
            &joined[1]["process"]["parent"],
            field_text(joined[1], "process.cwd") + "/"
        ),
        (&joined[0]["process"]["id"], fixture.path(""))
    );
    assert_eq!(
        joined[1]["process"]["argv"][2],
        "echo $$ > pid; read line; echo > late"
    );
    assert_eq!(trail.file_summaries(), ["open late write created"]);
    assert_eq!(
        (
            &trail.work_dir_events()[0]["process"]["id"],
            trail.of_type("process.exit").len()
        ),
        (&joined[1]["process"]["id"], 2)
    );
}

fn nested_cgroups_belong_to_the_sandbox(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&[]);
    fixture
        .sandbox_shell(
            "deep",
            "mkdir -p $CGROUP/boxes/deep/a/b; \
            echo 0 > $CGROUP/boxes/deep/a/b/cgroup.procs; echo > made",
        )
        .assert_success();
    for name in ["deep/a/b", "deep/a", "deep"] {
        fixture.remove_sandbox(name);
    }
    assert_eq!(
        fixture.stopped_trail("deep").file_summaries(),
        ["open made write created"]
    );
    assert_eq!(fixture.sandbox_names(), ["deep"]);
}

fn only_selected_cgroups_are_recorded(fixture: &Fixture) {
    assert!(
        stderr(
            &fixture
                .daemon_command(&["--cgroup", "*"])
                .assert_exit_code(1)
        )
        .contains("would record the whole host")
    );
    let _daemon = fixture.start_daemon(&["--cgroup", "boxes/agent-*.scope"]);
    let three = || {
        for name in [
            "boxes/agent-1.other",
            "elsewhere/agent-2.scope",
            "boxes/agent-3.scope",
        ] {
            run_in_temporary_cgroup(name, "echo > made");
        }
    };
    fixture.command(action::argv(three)).assert_success();
    assert_eq!(
        fixture.stopped_trail("agent-3.scope").file_summaries(),
        ["open made write"]
    );
    assert_eq!(fixture.sandbox_names(), ["agent-3.scope"]);
    assert!(
        stderr(&fixture.daemon_command(&[]).assert_exit_code(1))
            .contains("another daemon is already listening")
    );
}

fn the_containers_of_a_pod_are_one_sandbox_named_from_its_logs(fixture: &Fixture) {
    const POD: &str = "kubepods.slice/kubepods-pod1b2c3d4e_0000_4000_8000_a1b2c3d4e5f6.slice";
    fs::create_dir(fixture.path("logs")).unwrap();
    let _daemon = fixture.start_daemon(&["--kubernetes-logs", "logs"]);
    let cgroup = |digit: &str| format!("../{POD}/cri-containerd-{}.scope", digit.repeat(64));
    fs::create_dir(fixture.cgroup.join("boxes")).unwrap();
    // The third is the pause container, which has no log. The links come after the containers have
    // run.
    for digit in ["a", "b", "c"] {
        fixture
            .sandbox_shell(&cgroup(digit), &format!("echo > {digit}"))
            .assert_success();
    }
    fixture.write(&format!("logs/web-1_team_main-{}.log", "a".repeat(64)), "");
    fixture.write(&format!("logs/web-1_team_side-{}.log", "b".repeat(20)), "");
    wait_until("both to be named", || {
        !fixture.sandbox_names().is_empty()
            && fixture.query(&["events", "--path", "*/work/?"]).len() == 3
    });
    for digit in ["a", "b"] {
        fixture.remove_sandbox(&cgroup(digit));
    }
    // A user who has a cgroup cannot add to the pod by giving a child its shape.
    let delegated = fixture.cgroup.join("boxes/user");
    fs::create_dir(&delegated).unwrap();
    std::os::unix::fs::chown(&delegated, Some(4242), None).unwrap();
    let imitation = format!(
        "user/kubepods-pod1b2c3d4e_0000_4000_8000_a1b2c3d4e5f6.slice:cri-containerd:{}",
        "a".repeat(64)
    );
    fixture
        .sandbox_shell(&imitation, "echo > f")
        .assert_success();
    assert_eq!(fixture.query(&["sandboxes"])[0]["state"], "running");
    fixture.remove_sandbox(&cgroup("c"));
    let trail = fixture.stopped_trail("web-1");
    let mut files = trail.file_summaries();
    files.sort();
    assert_eq!(
        (files, fixture.sandbox_names().len()),
        (
            vec![
                "open a write created".into(),
                "open b write created".into(),
                "open c write created".into()
            ],
            1
        )
    );
    assert_eq!(
        trail.events[0]["sandbox"]["labels"]["k8s.namespace.name"],
        "team"
    );
}

fn a_guest_with_its_own_kernel_is_marked_opaque(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&[]);
    fixture
        .sandbox_shell(
            "guest",
            "cp /bin/true firecracker; ./firecracker; ./firecracker",
        )
        .assert_success();
    fixture.remove_sandbox("guest");
    let trail = fixture.stopped_trail("guest");
    assert_eq!(
        trail.summaries("health", &["health.part", "health.state"]),
        ["coverage degraded"]
    );
    assert!(
        field_text(trail.events.last().unwrap(), "coverage.missing")
            .contains("opaque: firecracker")
    );
}

fn a_dns_query_is_recorded_once(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&["--cgroup", "boxes/*", "--cgroup", "boxes/plain/*"]);
    let ask = || {
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        socket
            .send_to(
                b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01",
                "127.0.0.1:53",
            )
            .unwrap();
    };
    fixture.sandbox_shell("asker", "true").assert_success();
    fixture.wait_for_state("asker", "running");
    fixture
        .sandbox_shell("asker", &action::script(ask))
        .assert_success();
    fixture.remove_sandbox("asker");
    assert_eq!(
        fixture
            .stopped_trail("asker")
            .summaries("dns.query", &["dns.name"]),
        ["a.test"]
    );
}

fn a_hook_that_exits_before_the_daemon_wakes_is_recorded(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    let hook = r#"{"hook_event_name":"PreToolUse","tool_use_id":"call-1","tool_name":"edit"}"#;
    daemon.pause_during(|| {
        fixture
            .sandbox_shell("brief", &format!("echo '{hook}' | $SANDTRAIL hook"))
            .assert_success();
        fixture.remove_sandbox("brief");
    });
    let trail = fixture.stopped_trail("brief");
    assert_eq!(trail.summaries("tool.start", &["tool.call"]), ["call-1"]);
    assert!(trail.of_type("gap").is_empty());
}
