//! Real containers, under Podman and runc.

use std::fs;
use std::process::{Child, Command};

use crate::harness::daemon::Daemon;
use crate::harness::{Scene, SpawnExt, eventually, signal, stdout, text};

tests! {
    a_short_lived_container_is_whole_and_named ["podman", "runc", "busybox"],
    one_started_before_the_daemon_and_deleted_during_a_watch ["podman", "runc", "busybox"],
    an_openshell_workload_and_its_supervisor_are_one_sandbox ["podman", "runc", "busybox"],
    a_runtime_that_restarts_is_found_again ["podman", "runc", "busybox"],
    a_tap_in_a_container_reports_through_the_mounted_folder ["podman", "runc", "busybox", "ldd"],
    logs_are_found_inside_a_container_and_in_a_supervisors_output ["podman", "runc", "busybox"],
    without_probes_a_containers_output_is_read_once_across_a_restart ["podman", "runc", "busybox"],
}

const RECORD: &str = "--label=sandtrail.record=true";

struct Podman<'a> {
    scene: &'a Scene,
    service: Child,
}

/// Each call has mounts of its own, so only the one that ran a container can unmount it. They share all their files.
pub fn podman(scene: &Scene) -> Command {
    let top = scene.work.with_file_name("p").display().to_string();
    let mut podman = scene.confined([
        "podman",
        "--cgroup-manager=cgroupfs",
        "--events-backend=file",
        "--runtime=runc",
        "--storage-driver=overlay",
    ]);
    podman.args(
        ["root", "runroot", "tmpdir", "network-config-dir"]
            .map(|folder| format!("--{folder}={top}/{folder}")),
    );
    podman
        .args([format!("--runtime-flag=root={top}/runc")])
        .env("CONTAINERS_CONF", format!("{top}/containers.conf"));
    podman
}

impl<'a> Podman<'a> {
    /// With an image, `tools`, that holds busybox alone.
    fn start(scene: &'a Scene) -> Podman<'a> {
        let setup = "mkdir -p ../p ../image/bin ../image/tmp; cd ..; printf '[engine]\\nlock_type = \"file\"\\n' > p/containers.conf
            cp $(command -v busybox) image/bin; for name in sh cat rm mkdir sleep; do ln -s busybox image/bin/$name; done
            echo old > image/old; tar -C image -cf image.tar .";
        scene.command(["sh", "-ec", setup]).succeed();
        podman(scene)
            .args(["import", "--quiet", "../image.tar", "tools"])
            .succeed();
        Podman {
            scene,
            service: Podman::serve(scene),
        }
    }

    fn serve(scene: &Scene) -> Child {
        let service = podman(scene)
            .args([
                "system",
                "service",
                "--time=0",
                &format!("unix://{}", scene.path("api")),
            ])
            .spawn()
            .unwrap();
        eventually("Podman to listen", || {
            std::os::unix::net::UnixStream::connect(scene.path("api")).is_ok()
        });
        service
    }

    fn daemon(&self, more: &[&str]) -> Daemon<'a> {
        let daemon = self
            .scene
            .daemon(&[&["--runtime-socket", "api"], more].concat());
        eventually("the daemon to connect", || daemon.status()["ready"] == true);
        daemon
    }

    fn run(&self, name: &str, options: &[&str], script: &str) -> Command {
        let mut run = podman(self.scene);
        run.args([
            "run",
            "--network=none",
            "--pids-limit=-1",
            "--ulimit=nofile=1024:1024",
            "--ulimit=nproc=1024:1024",
            "--rm",
        ]);
        run.args([
            "--name",
            name,
            "-v",
            &format!("{}:/work", self.scene.work.display()),
        ])
        .args(options)
        .args(["tools", "sh", "-c", script]);
        run
    }
}

fn until(file: &str) -> String {
    format!("until test -e /work/{file}; do sleep 0.1; done")
}

/// The changes that the container's own programs made, as opposed to runc's setting up.
fn changes(trail: &crate::harness::Trail) -> Vec<String> {
    let events = trail
        .of("file.")
        .into_iter()
        .filter(|event| text(event, "process.exe") == "/bin/busybox" && event["routine"].is_null());
    events
        .map(|event| {
            trail.brief(
                event,
                &["type", "file.path", "file.access", "file.created", "error"],
            )
        })
        .collect()
}

fn a_short_lived_container_is_whole_and_named(scene: &Scene) {
    let podman = Podman::start(scene);
    let daemon = podman.daemon(&["--label", "team=agents"]);
    podman
        .run("ignored", &[RECORD, "--label=team=other"], "echo > /new")
        .succeed();
    // The daemon learns of it only when it has long gone.
    daemon.signal(libc::SIGSTOP);
    let script = "cat /old; echo > /new; rm /old; mkdir /sys/fs/cgroup/inner; echo 0 > /sys/fs/cgroup/inner/cgroup.procs; echo > /nested; cat /proc/mounts";
    let options = [
        "--label=team=agents",
        "--label=api_token=Zq1label",
        "--cgroupns=private",
        "--security-opt=unmask=/sys/fs/cgroup",
    ];
    assert!(stdout(&podman.run("brief", &options, script).succeed()).contains("overlay / overlay"));
    daemon.signal(libc::SIGCONT);

    let trail = scene.finished("brief");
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
        .of("process.exec")
        .into_iter()
        .find(|exec| text(exec, "process.exe") == "/bin/busybox")
        .unwrap();
    assert_eq!(
        trail.brief(first, &["process.inner_pid", "process.seccomp"])
            + first["process"]["argv"][2].as_str().unwrap(),
        format!("1 filter{script}")
    );
    let sandbox = &trail.events[0]["sandbox"];
    assert_eq!(
        trail.brief(sandbox, &["image", "labels.team", "labels.api_token"]),
        "localhost/tools:latest agents [redacted]"
    );
    assert!(trail.of("gap").is_empty() && scene.names() == ["brief"]);
}

fn one_started_before_the_daemon_and_deleted_during_a_watch(scene: &Scene) {
    let runtime = Podman::start(scene);
    let mut container = runtime
        .run(
            "early",
            &[RECORD],
            &format!(
                "echo > /work/ready; {}; echo > /work/late; sleep 600",
                until("go")
            ),
        )
        .start();
    scene.await_file("ready");
    let daemon = runtime.daemon(&[]);
    scene.await_state("early", "running");
    let watch = scene
        .sandtrail(&["watch", "early", "--since", "1h"])
        .start();
    scene.write("go", "");
    scene.await_file("late");
    podman(scene).args(["kill", "early"]).succeed();
    container.wait().unwrap();

    let watched = watch.wait_with_output().unwrap();
    assert!(watched.status.success() && stdout(&watched).contains("create   /work/late"));
    assert!(stdout(&watched).contains("SIGKILL") && stdout(&watched).trim_end().ends_with("stop"));
    let trail = scene.finished("early");
    assert_eq!(
        trail.brief(
            trail.of("process.join")[0],
            &["process.exe", "process.inner_pid"]
        ),
        "/bin/busybox 1"
    );
    assert_eq!(daemon.status()["sandboxes"], 0);
}

fn an_openshell_workload_and_its_supervisor_are_one_sandbox(scene: &Scene) {
    let podman = Podman::start(scene);
    let _daemon = podman.daemon(&[]);
    let labels = [
        "--label=openshell.ai/sandbox-id=7f3a",
        "--label=openshell.ai/sandbox-name=fix-login",
    ];
    let mut supervisor = podman
        .run(
            "openshell-supervisor-7f3a",
            &labels,
            &format!("echo > /work/ready; {}; echo > /last", until("go")),
        )
        .start();
    scene.await_file("ready");
    podman
        .run(
            "openshell-default--fix-login-7f3a",
            &labels,
            "echo > /workload",
        )
        .succeed();
    podman.run("unlabelled", &[], "echo > /other").succeed();
    scene.await_state("fix-login", "running");
    scene.write("go", "");
    supervisor.wait().unwrap();
    let expected =
        ["/work/ready", "/workload", "/last"].map(|path| format!("file.open {path} write created"));
    assert_eq!(changes(&scene.finished("fix-login")), expected);
    assert_eq!(scene.names(), ["fix-login"]);
}

fn a_runtime_that_restarts_is_found_again(scene: &Scene) {
    let mut podman = Podman::start(scene);
    let daemon = podman.daemon(&[]);
    let mut steady = podman.run("steady", &[RECORD], &until("go")).start();
    scene.await_state("steady", "running");
    signal(podman.service.id().into(), libc::SIGKILL);
    podman.service.wait().unwrap();
    eventually("the daemon to notice", || daemon.status()["ready"] == false);
    podman.run("meanwhile", &[RECORD], "echo > /made").succeed();

    fs::remove_file(scene.path("api")).unwrap();
    podman.service = Podman::serve(scene);
    assert_eq!(
        changes(&scene.finished("meanwhile")),
        ["file.open /made write created"]
    );
    scene.write("go", "");
    steady.wait().unwrap();
    assert_eq!(
        scene.finished("steady").list("health", &["health.state"]),
        ["degraded", "ok"]
    );
    assert_eq!(daemon.status()["ready"], true);
}

fn a_tap_in_a_container_reports_through_the_mounted_folder(scene: &Scene) {
    let podman = Podman::start(scene);
    let _daemon = podman.daemon(&[]);
    let sandtrail = scene.public_sandtrail();
    let libraries = stdout(&scene.command(["ldd", &sandtrail]).succeed());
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
            scene.data.display()
        ),
    ]);
    scene.write(
        "call",
        "{\"id\":1,\"method\":\"tools/call\",\"params\":{\"name\":\"save\",\"arguments\":{\"path\":\"/saved\"}}}\n",
    );
    scene.write(
        "server",
        "read call; echo > /saved; sleep 0.3; echo '{\"id\":1,\"result\":{}}'",
    );
    podman
        .run(
            "tapped",
            &options.iter().map(String::as_str).collect::<Vec<_>>(),
            "sandtrail mcp -- sh /work/server < /work/call",
        )
        .succeed();
    let trail = scene.finished("tapped");
    let saved = trail
        .of("file.open")
        .into_iter()
        .find(|event| text(event, "file.path") == "/saved")
        .unwrap();
    assert_eq!(
        trail.brief(saved, &["cause.call", "cause.tool", "cause.evidence"]),
        "mcp-1 save path"
    );
}

fn logs_are_found_inside_a_container_and_in_a_supervisors_output(scene: &Scene) {
    let podman = Podman::start(scene);
    let _daemon = podman.daemon(&[]);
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
        until("go")
    );
    let mut supervisor = podman
        .run(
            "supervisor",
            &labels("--label=openshell.ai/isolation-role=supervisor"),
            &script,
        )
        .start();
    scene.await_state("dune", "running");
    scene.write(
        "transcript",
        &crate::logs::transcript("inside", "ls", "2099-01-01T00:00:00Z"),
    );
    let folder = "/home/agent/.claude/projects/-w";
    let script = format!(
        "{}; mkdir -p {folder}; cat /work/transcript > {folder}/agent-1.jsonl; {}",
        verdict("forged"),
        until("go")
    );
    let mut workload = podman
        .run(
            "workload",
            &labels("--label=openshell.ai/isolation-role=sandbox"),
            &script,
        )
        .start();
    eventually("the logs", || {
        scene
            .json(&["events", "dune", "--type", "tool.end,policy"])
            .len()
            >= 4
    });
    scene.write("go", "");
    assert!(supervisor.wait().unwrap().success() && workload.wait().unwrap().success());
    let trail = scene.finished("dune");
    let mut hosts = trail.list("policy.decision", &["net.host"]);
    hosts.sort();
    assert_eq!(
        (hosts, trail.list("tool.start", &["tool.call"])),
        (
            ["both", "file", "stream"].map(String::from).into(),
            vec!["inside".into()]
        )
    );
    assert_eq!(trail.list("gap", &["gap"]), [""; 0]);
}

fn without_probes_a_containers_output_is_read_once_across_a_restart(scene: &Scene) {
    let podman = Podman::start(scene);
    let daemon = podman.daemon(&["--probes", "off"]);
    let say =
        |word: &str| format!("echo starting; echo 'OCSF EVENT [INFO] {word}'; echo > /work/{word}");
    let script = [
        say("one"),
        until("away"),
        say("two"),
        until("back"),
        say("three"),
        until("go"),
    ]
    .join("; ");
    let mut container = podman
        .run(
            "dune",
            &[RECORD, "--label=sandtrail.log=openshell"],
            &script,
        )
        .start();
    let await_lines = |count: usize| {
        eventually("a line", || {
            scene.json(&["events", "dune", "--type", "log"]).len() >= count
        })
    };
    scene.await_state("dune", "running");
    await_lines(1);
    daemon.stop();
    scene.write("away", "");
    scene.await_file("two");
    let _daemon = podman.daemon(&["--probes", "off"]);
    scene.write("back", "");
    await_lines(3);
    scene.write("go", "");
    container.wait().unwrap();
    let trail = scene.finished("dune");
    assert_eq!(trail.list("log", &["log.message"]), ["one", "two", "three"]);
    assert_eq!(
        trail.brief(&trail.events[0], &["coverage.mode", "sandbox.image"]),
        "logs localhost/tools:latest"
    );
}
