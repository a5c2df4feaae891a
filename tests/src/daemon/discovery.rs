//! Finding sandboxes by their cgroups.

use std::fs;

use crate::harness::daemon::Daemon;
use crate::harness::{Scene, SpawnExt, act, eventually, stderr, stdout, text};

tests! {
    a_hundred_sandboxes_that_come_and_go_at_once,
    a_sandbox_is_recorded_whole_while_the_daemon_is_not_looking,
    a_sandbox_that_was_running_before,
    a_brief_taps_call_reaches_a_daemon_that_lags,
    a_tap_says_so_if_the_daemon_never_reads_its_last_call,
    cgroups_further_down_are_the_sandboxs,
    nothing_else_is_recorded,
    the_daemon_can_be_in_a_cgroup_namespace_below_its_mount ["unshare"],
    the_containers_of_a_pod_are_one_sandbox_named_from_its_logs,
    a_guest_with_its_own_kernel_is_marked_opaque,
    dns_is_seen_once,
}

/// In an act: runs a shell in a new cgroup, and removes that.
pub fn come_and_go(name: &str, script: &str) {
    let cgroup = std::path::PathBuf::from(std::env::var_os("CGROUP").unwrap()).join(name);
    fs::create_dir_all(&cgroup).unwrap();
    act::wait(act::fork(|| {
        use std::os::unix::process::CommandExt;
        fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
        panic!(
            "{}",
            std::process::Command::new("/bin/sh")
                .args(["-c", script])
                .exec()
        );
    }));
    eventually("the cgroup to empty", || fs::remove_dir(&cgroup).is_ok());
}

/// As in a pod, where the sandboxes are neither above it nor below.
fn the_daemon_can_be_in_a_cgroup_namespace_below_its_mount(scene: &Scene) {
    let script = "mkdir -p /sys/fs/cgroup/boxes/pods/own; echo 0 > /sys/fs/cgroup/boxes/pods/own/cgroup.procs
        exec unshare --cgroup $SANDTRAIL daemon --require-kernel --cgroup 'boxes/pods/*'";
    let _daemon = Daemon::start(scene, scene.confined(["sh", "-ec", script]));
    let call = r#"{"id":1,"method":"tools/call","params":{"name":"edit"}}"#;
    scene
        .boxed(
            "pods/other",
            &format!("echo '{call}' | $SANDTRAIL mcp -- sh -c 'read line; echo > made'"),
        )
        .succeed();
    scene.remove_box("pods/other");
    scene.finished("other");
    assert!(stdout(&scene.sandtrail(&["why", "made"]).succeed()).contains("mcp-1 edit"));
    assert_eq!(scene.names(), ["other"]);
}

fn a_hundred_sandboxes_that_come_and_go_at_once(scene: &Scene) {
    let daemon = scene.daemon(&[]);
    let idle = daemon.descriptors();
    let all_at_once = || {
        let children: Vec<_> = (0..100)
            .map(|n| act::fork(|| come_and_go(&format!("boxes/box-{n}"), &format!("echo > {n}"))))
            .collect();
        for child in children {
            act::wait(child);
        }
    };
    scene.command(act::argv(all_at_once)).succeed();
    eventually("all to stop", || {
        scene
            .json(&["sandboxes"])
            .iter()
            .filter(|sandbox| sandbox["state"] == "stopped")
            .count()
            == 100
    });
    for n in 0..100 {
        let trail = crate::harness::Trail::new(
            scene.json(&["events", "--all", &format!("box-{n}")]),
            &scene.work,
        );
        assert_eq!(
            trail.list("process.", &["type"]),
            ["process.join", "process.exec", "process.exit"]
        );
        assert_eq!(trail.files(), [format!("open {n} write created")]);
    }
    // Two more watch the packets of `boxes`.
    eventually("everything to be released", || {
        daemon.descriptors() <= idle + 2 && daemon.status()["sandboxes"] == 0
    });
    eventually("every trail to be sealed", || {
        fs::read_dir(scene.data.join("trails/0"))
            .unwrap()
            .all(|file| file.unwrap().path().extension().unwrap() != "lock")
    });
}

fn a_sandbox_is_recorded_whole_while_the_daemon_is_not_looking(scene: &Scene) {
    let daemon = scene.daemon(&[]);
    daemon.signal(libc::SIGSTOP);
    scene
        .command(act::argv(|| come_and_go("boxes/brief", "echo > made")))
        .succeed();
    daemon.signal(libc::SIGCONT);
    let trail = scene.finished("brief");
    assert_eq!(
        (trail.files(), trail.of("process.exec").len()),
        (vec!["open made write created".into()], 1)
    );
    assert!(text(&trail.events[0], "time") < text(&trail.events[1], "time"));
}

fn a_brief_taps_call_reaches_a_daemon_that_lags(scene: &Scene) {
    let daemon = scene.daemon(&[]);
    let call = r#"{"id":1,"method":"tools/call","params":{"name":"edit"}}"#;
    let mut shell = daemon.lag_behind(|| {
        let script = format!("echo '{call}' | $SANDTRAIL mcp -- sh -c 'read line; echo > made'");
        let shell = scene.boxed("brief", &script).start();
        scene.await_file("made");
        shell
    });
    assert!(shell.wait().unwrap().success());
    scene.remove_box("brief");
    eventually("the call", || {
        stdout(
            &scene
                .sandtrail(&["events", "--type", "tool.start"])
                .output()
                .unwrap(),
        )
        .contains("edit")
    });
}

fn a_tap_says_so_if_the_daemon_never_reads_its_last_call(scene: &Scene) {
    let script =
        r#"echo '{"id":1,"method":"tools/call","params":{"name":"edit"}}' | $SANDTRAIL mcp -- cat"#;
    let said = stderr(
        &scene
            .daemon(&[])
            .lag_behind(|| scene.boxed("brief", script).succeed()),
    );
    assert!(
        said.contains("the last calls may not be recorded"),
        "{said}"
    );
}

fn a_sandbox_that_was_running_before(scene: &Scene) {
    let mut shell = scene
        .boxed(
            "early",
            "sh -c 'echo $$ > pid; read line; echo > late'; true",
        )
        .stdin(std::process::Stdio::piped())
        .start();
    let pid = scene.await_file("pid");
    let _daemon = scene.daemon(&[]);
    shell.wait().unwrap();
    scene.remove_box("early");
    let trail = scene.finished("early");
    let joined = trail.of("process.join");
    assert_eq!(
        trail.list("process.join", &["process.pid"]),
        [shell.id().to_string(), pid]
    );
    assert_eq!(
        (
            &joined[1]["process"]["parent"],
            text(joined[1], "process.cwd") + "/"
        ),
        (&joined[0]["process"]["id"], scene.path(""))
    );
    assert_eq!(
        joined[1]["process"]["argv"][2],
        "echo $$ > pid; read line; echo > late"
    );
    assert_eq!(trail.files(), ["open late write created"]);
    assert_eq!(
        (
            &trail.in_work()[0]["process"]["id"],
            trail.of("process.exit").len()
        ),
        (&joined[1]["process"]["id"], 2)
    );
}

fn cgroups_further_down_are_the_sandboxs(scene: &Scene) {
    let _daemon = scene.daemon(&[]);
    scene
        .boxed("deep", "mkdir -p $CGROUP/boxes/deep/a/b; echo 0 > $CGROUP/boxes/deep/a/b/cgroup.procs; echo > made")
        .succeed();
    for name in ["deep/a/b", "deep/a", "deep"] {
        scene.remove_box(name);
    }
    assert_eq!(scene.finished("deep").files(), ["open made write created"]);
    assert_eq!(scene.names(), ["deep"]);
}

fn nothing_else_is_recorded(scene: &Scene) {
    assert!(
        stderr(&scene.daemon_command(&["--cgroup", "*"]).exit_with(1))
            .contains("would record the whole host")
    );
    let _daemon = scene.daemon(&["--cgroup", "boxes/agent-*.scope"]);
    let three = || {
        for name in [
            "boxes/agent-1.other",
            "elsewhere/agent-2.scope",
            "boxes/agent-3.scope",
        ] {
            come_and_go(name, "echo > made");
        }
    };
    scene.command(act::argv(three)).succeed();
    assert_eq!(scene.finished("agent-3.scope").files(), ["open made write"]);
    assert_eq!(scene.names(), ["agent-3.scope"]);
    assert!(
        stderr(&scene.daemon_command(&[]).exit_with(1))
            .contains("another daemon is already listening")
    );
}

fn the_containers_of_a_pod_are_one_sandbox_named_from_its_logs(scene: &Scene) {
    const POD: &str = "kubepods.slice/kubepods-pod1b2c3d4e_0000_4000_8000_a1b2c3d4e5f6.slice";
    fs::create_dir(scene.path("logs")).unwrap();
    let _daemon = scene.daemon(&["--kubernetes-logs", "logs"]);
    let cgroup = |digit: &str| format!("../{POD}/cri-containerd-{}.scope", digit.repeat(64));
    fs::create_dir(scene.cgroup.join("boxes")).unwrap();
    // The third is the pause container, which has no log. The links come after the containers have run.
    for digit in ["a", "b", "c"] {
        scene
            .boxed(&cgroup(digit), &format!("echo > {digit}"))
            .succeed();
    }
    scene.write(&format!("logs/web-1_team_main-{}.log", "a".repeat(64)), "");
    scene.write(&format!("logs/web-1_team_side-{}.log", "b".repeat(20)), "");
    eventually("both to be named", || {
        !scene.names().is_empty() && scene.json(&["events", "--path", "*/work/?"]).len() == 3
    });
    for digit in ["a", "b"] {
        scene.remove_box(&cgroup(digit));
    }
    // A user who has a cgroup cannot add to the pod by giving a child its shape.
    let delegated = scene.cgroup.join("boxes/user");
    fs::create_dir(&delegated).unwrap();
    std::os::unix::fs::chown(&delegated, Some(4242), None).unwrap();
    let imitation = format!(
        "user/kubepods-pod1b2c3d4e_0000_4000_8000_a1b2c3d4e5f6.slice:cri-containerd:{}",
        "a".repeat(64)
    );
    scene.boxed(&imitation, "echo > f").succeed();
    assert_eq!(scene.json(&["sandboxes"])[0]["state"], "running");
    scene.remove_box(&cgroup("c"));
    let trail = scene.finished("web-1");
    let mut files = trail.files();
    files.sort();
    assert_eq!(
        (files, scene.names().len()),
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

fn a_guest_with_its_own_kernel_is_marked_opaque(scene: &Scene) {
    let _daemon = scene.daemon(&[]);
    scene
        .boxed(
            "guest",
            "cp /bin/true firecracker; ./firecracker; ./firecracker",
        )
        .succeed();
    scene.remove_box("guest");
    let trail = scene.finished("guest");
    assert_eq!(
        trail.list("health", &["health.part", "health.state"]),
        ["coverage degraded"]
    );
    assert!(text(trail.events.last().unwrap(), "coverage.missing").contains("opaque: firecracker"));
}

fn dns_is_seen_once(scene: &Scene) {
    let _daemon = scene.daemon(&["--cgroup", "boxes/*", "--cgroup", "boxes/plain/*"]);
    let ask = || {
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        socket
            .send_to(
                b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01",
                "127.0.0.1:53",
            )
            .unwrap();
    };
    scene.boxed("asker", "true").succeed();
    scene.await_state("asker", "running");
    scene.boxed("asker", &act::script(ask)).succeed();
    scene.remove_box("asker");
    assert_eq!(
        scene.finished("asker").list("dns.query", &["dns.name"]),
        ["a.test"]
    );
}
