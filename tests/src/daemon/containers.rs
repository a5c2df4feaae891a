//! Real containers, under Podman and runc.

use std::fs;

use crate::harness::podman::{Podman, podman};
use crate::harness::{Fixture, RunExt, field_text, send_signal, stdout, wait_until};

tests! {
    a_short_lived_container_is_fully_recorded_and_named ["podman", "runc", "busybox"],
    a_container_can_predate_the_daemon_and_be_deleted_during_a_watch ["podman", "runc", "busybox"],
    an_openshell_workload_and_its_supervisor_are_one_sandbox ["podman", "runc", "busybox"],
    a_runtime_that_restarts_is_found_again ["podman", "runc", "busybox"],
    a_tap_in_a_container_reports_through_the_mounted_folder ["podman", "runc", "busybox", "ldd"],
    logs_are_found_inside_a_container_and_in_a_supervisors_output ["podman", "runc", "busybox"],
    without_probes_a_containers_output_is_read_once_across_a_restart ["podman", "runc", "busybox"],
}

const RECORD: &str = "--label=sandtrail.record=true";

fn wait_script(file: &str) -> String {
    format!("until test -e /work/{file}; do sleep 0.1; done")
}

/// The changes that the container's own programs made, as opposed to runc's setting up.
fn changes(trail: &crate::harness::Trail) -> Vec<String> {
    let events = trail.of_type("file.").into_iter().filter(|event| {
        field_text(event, "process.exe") == "/bin/busybox" && event["routine"].is_null()
    });
    events
        .map(|event| {
            trail.summarize(
                event,
                &["type", "file.path", "file.access", "file.created", "error"],
            )
        })
        .collect()
}

fn a_short_lived_container_is_fully_recorded_and_named(fixture: &Fixture) {
    let podman = Podman::start(fixture);
    let daemon = podman.start_daemon(&["--label", "team=agents"]);
    podman
        .run("ignored", &[RECORD, "--label=team=other"], "echo > /new")
        .assert_success();
    // The daemon learns of it only when it has long gone.
    daemon.signal(libc::SIGSTOP);
    let script = "cat /old; echo > /new; rm /old; mkdir /sys/fs/cgroup/inner; \
        echo 0 > /sys/fs/cgroup/inner/cgroup.procs; echo > /nested; cat /proc/mounts";
    let options = [
        "--label=team=agents",
        "--label=api_token=Zq1label",
        "--cgroupns=private",
        "--security-opt=unmask=/sys/fs/cgroup",
    ];
    assert!(
        stdout(&podman.run("brief", &options, script).assert_success())
            .contains("overlay / overlay")
    );
    daemon.signal(libc::SIGCONT);

    let trail = fixture.stopped_trail("brief");
    let expected = [
        "file.open /old read",
        "file.open /new write created",
        "file.delete /old",
        "file.mkdir /sys/fs/cgroup/inner",
        "file.open /sys/fs/cgroup/inner/cgroup.procs write",
        "file.open /nested write created",
    ];
    assert_eq!(changes(&trail), expected);
    let first = trail
        .of_type("process.exec")
        .into_iter()
        .find(|exec| field_text(exec, "process.exe") == "/bin/busybox")
        .unwrap();
    assert_eq!(
        trail.summarize(first, &["process.inner_pid", "process.seccomp"])
            + first["process"]["argv"][2].as_str().unwrap(),
        format!("1 filter{script}")
    );
    let sandbox = &trail.events[0]["sandbox"];
    assert_eq!(
        trail.summarize(sandbox, &["image", "labels.team", "labels.api_token"]),
        "localhost/tools:latest agents [redacted]"
    );
    assert!(trail.of_type("gap").is_empty() && fixture.sandbox_names() == ["brief"]);
}

fn a_container_can_predate_the_daemon_and_be_deleted_during_a_watch(fixture: &Fixture) {
    let runtime = Podman::start(fixture);
    let mut container = runtime
        .run(
            "early",
            &[RECORD],
            &format!(
                "echo > /work/ready; {}; echo > /work/late; sleep 600",
                wait_script("go")
            ),
        )
        .spawn_piped();
    fixture.wait_for_file("ready");
    let daemon = runtime.start_daemon(&[]);
    fixture.wait_for_state("early", "running");
    let watch = fixture
        .sandtrail(&["watch", "early", "--since", "1h"])
        .spawn_piped();
    fixture.write("go", "");
    fixture.wait_for_file("late");
    podman(fixture).args(["kill", "early"]).assert_success();
    container.wait().unwrap();

    let watched = watch.wait_with_output().unwrap();
    assert!(watched.status.success() && stdout(&watched).contains("create   /work/late"));
    assert!(stdout(&watched).contains("SIGKILL") && stdout(&watched).trim_end().ends_with("stop"));
    let trail = fixture.stopped_trail("early");
    assert_eq!(
        trail.summarize(
            trail.of_type("process.join")[0],
            &["process.exe", "process.inner_pid"]
        ),
        "/bin/busybox 1"
    );
    assert_eq!(daemon.status()["sandboxes"], 0);
}

fn an_openshell_workload_and_its_supervisor_are_one_sandbox(fixture: &Fixture) {
    let podman = Podman::start(fixture);
    let _daemon = podman.start_daemon(&[]);
    let labels = [
        "--label=openshell.ai/sandbox-id=7f3a",
        "--label=openshell.ai/sandbox-name=fix-login",
    ];
    let mut supervisor = podman
        .run(
            "openshell-supervisor-7f3a",
            &labels,
            &format!("echo > /work/ready; {}; echo > /last", wait_script("go")),
        )
        .spawn_piped();
    fixture.wait_for_file("ready");
    podman
        .run(
            "openshell-default--fix-login-7f3a",
            &labels,
            "echo > /workload",
        )
        .assert_success();
    podman
        .run("unlabelled", &[], "echo > /other")
        .assert_success();
    fixture.wait_for_state("fix-login", "running");
    fixture.write("go", "");
    supervisor.wait().unwrap();
    let expected =
        ["/work/ready", "/workload", "/last"].map(|path| format!("file.open {path} write created"));
    assert_eq!(changes(&fixture.stopped_trail("fix-login")), expected);
    assert_eq!(fixture.sandbox_names(), ["fix-login"]);
}

fn a_runtime_that_restarts_is_found_again(fixture: &Fixture) {
    let mut podman = Podman::start(fixture);
    let daemon = podman.start_daemon(&[]);
    let mut steady = podman
        .run("steady", &[RECORD], &wait_script("go"))
        .spawn_piped();
    fixture.wait_for_state("steady", "running");
    send_signal(podman.service.id().into(), libc::SIGKILL);
    podman.service.wait().unwrap();
    wait_until("the daemon to notice", || daemon.status()["ready"] == false);
    podman
        .run("meanwhile", &[RECORD], "echo > /made")
        .assert_success();

    fs::remove_file(fixture.path("api")).unwrap();
    podman.service = Podman::serve(fixture);
    assert_eq!(
        changes(&fixture.stopped_trail("meanwhile")),
        ["file.open /made write created"]
    );
    fixture.write("go", "");
    steady.wait().unwrap();
    assert_eq!(
        fixture
            .stopped_trail("steady")
            .summaries("health", &["health.state"]),
        ["degraded", "ok"]
    );
    assert_eq!(daemon.status()["ready"], true);
}

fn a_tap_in_a_container_reports_through_the_mounted_folder(fixture: &Fixture) {
    let podman = Podman::start(fixture);
    let _daemon = podman.start_daemon(&[]);
    let sandtrail = fixture.public_sandtrail();
    let libraries = stdout(&fixture.command(["ldd", &sandtrail]).assert_success());
    let mut options: Vec<String> = libraries
        .split_whitespace()
        .filter(|word| word.starts_with('/'))
        .map(|path| format!("-v={path}:{path}:ro"))
        .collect();
    options.extend([
        RECORD.into(),
        format!("-v={sandtrail}:/bin/sandtrail:ro"),
        format!(
            "-v={}/sockets/ingest:/run/sandtrail/ingest:ro",
            fixture.data_dir.display()
        ),
    ]);
    fixture.write(
        "call",
        "{\"id\":1,\"method\":\"tools/call\",\"params\":{\"name\":\"save\",\"arguments\":{\"path\":\"/saved\"}}}\n",
    );
    fixture.write(
        "server",
        "read call; echo > /saved; sleep 0.3; echo '{\"id\":1,\"result\":{}}'",
    );
    podman
        .run(
            "tapped",
            &options.iter().map(String::as_str).collect::<Vec<_>>(),
            "sandtrail mcp -- sh /work/server < /work/call",
        )
        .assert_success();
    let trail = fixture.stopped_trail("tapped");
    let saved = trail
        .of_type("file.open")
        .into_iter()
        .find(|event| field_text(event, "file.path") == "/saved")
        .unwrap();
    assert_eq!(
        trail.summarize(saved, &["cause.call", "cause.tool", "cause.evidence"]),
        "mcp-1 save path"
    );
}

fn logs_are_found_inside_a_container_and_in_a_supervisors_output(fixture: &Fixture) {
    let podman = Podman::start(fixture);
    let _daemon = podman.start_daemon(&[]);
    let labels = |role: &'static str| {
        [
            "--label=openshell.ai/sandbox-id=7f3a",
            "--label=openshell.ai/sandbox-name=dune",
            role,
        ]
    };
    let verdict =
        |host: &str| format!("echo '2099-01-01T00:00:00Z OCSF NET:OPEN [MED] DENIED {host}:443'");
    let script = format!(
        "mkdir -p /var/log; ({0}; {1}) > /var/log/openshell.2099-01-01.log; ({1}; {2}) >&2; {3}",
        verdict("file"),
        verdict("both"),
        verdict("stream"),
        wait_script("go")
    );
    let mut supervisor = podman
        .run(
            "supervisor",
            &labels("--label=openshell.ai/isolation-role=supervisor"),
            &script,
        )
        .spawn_piped();
    fixture.wait_for_state("dune", "running");
    fixture.write(
        "transcript",
        &crate::logs::transcript("inside", "ls", "2099-01-01T00:00:00Z"),
    );
    let folder = "/home/agent/.claude/projects/-w";
    let script = format!(
        "{}; mkdir -p {folder}; cat /work/transcript > {folder}/agent-1.jsonl; {}",
        verdict("forged"),
        wait_script("go")
    );
    let mut workload = podman
        .run(
            "workload",
            &labels("--label=openshell.ai/isolation-role=sandbox"),
            &script,
        )
        .spawn_piped();
    wait_until("the logs", || {
        fixture
            .query(&["events", "dune", "--type", "tool.end,policy"])
            .len()
            >= 4
    });
    fixture.write("go", "");
    assert!(supervisor.wait().unwrap().success() && workload.wait().unwrap().success());
    let trail = fixture.stopped_trail("dune");
    let mut hosts = trail.summaries("policy.decision", &["net.host"]);
    hosts.sort();
    assert_eq!(
        (hosts, trail.summaries("tool.start", &["tool.call"])),
        (
            ["both", "file", "stream"].map(String::from).into(),
            vec!["inside".into()]
        )
    );
    assert_eq!(trail.summaries("gap", &["gap"]), [""; 0]);
}

fn without_probes_a_containers_output_is_read_once_across_a_restart(fixture: &Fixture) {
    let podman = Podman::start(fixture);
    let daemon = podman.start_daemon(&["--probes", "off"]);
    let log_script =
        |word: &str| format!("echo starting; echo 'OCSF EVENT [INFO] {word}'; echo > /work/{word}");
    let script = [
        log_script("one"),
        wait_script("away"),
        log_script("two"),
        wait_script("back"),
        log_script("three"),
        wait_script("go"),
    ]
    .join("; ");
    let mut container = podman
        .run(
            "dune",
            &[RECORD, "--label=sandtrail.log=openshell"],
            &script,
        )
        .spawn_piped();
    let wait_for_lines = |count: usize| {
        wait_until("a line", || {
            fixture.query(&["events", "dune", "--type", "log"]).len() >= count
        })
    };
    fixture.wait_for_state("dune", "running");
    wait_for_lines(1);
    daemon.stop();
    fixture.write("away", "");
    fixture.wait_for_file("two");
    let _daemon = podman.start_daemon(&["--probes", "off"]);
    fixture.write("back", "");
    wait_for_lines(3);
    fixture.write("go", "");
    container.wait().unwrap();
    let trail = fixture.stopped_trail("dune");
    assert_eq!(
        trail.summaries("log", &["log.message"]),
        ["one", "two", "three"]
    );
    assert_eq!(
        trail.summarize(&trail.events[0], &["coverage.mode", "sandbox.image"]),
        "logs localhost/tools:latest"
    );
}
