//! Starting, stopping, restarting and reloading.

use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;

use crate::harness::daemon::Daemon;
use crate::harness::{Fixture, RunExt, field_text, stderr, stdout, wait_until};

tests! {
    a_restart_resumes_the_same_trails,
    a_reload_takes_a_good_config_and_survives_a_bad_one,
    notifies_systemd_when_ready,
    the_unit_is_valid ["systemd-analyze"],
    status_is_not_ready_while_a_runtime_is_unreachable,
    exports_resume_from_their_cursors,
}

fn a_restart_resumes_the_same_trails(fixture: &Fixture) {
    for stop_signal in [libc::SIGTERM, libc::SIGKILL] {
        let surviving = format!("stays-{stop_signal}");
        let removed = format!("goes-{stop_signal}");
        let mut daemon = fixture.start_daemon(&[]);
        fixture.sandbox_shell(&removed, "true").assert_success();
        let mut shell = fixture
            .sandbox_shell(&surviving, "while read name; do echo > $name; done")
            .stdin(Stdio::piped())
            .spawn_piped();
        let write = |name: &str| {
            writeln!(shell.stdin.as_ref().unwrap(), "{name}-{stop_signal}").unwrap();
            fixture.wait_for_file(&format!("{name}-{stop_signal}"));
        };
        let watch = fixture
            .sandtrail(&[
                "watch",
                &surviving,
                "--wait",
                "--json",
                "--type",
                "gap,sandbox",
            ])
            .spawn_piped();
        write("before");
        if stop_signal == libc::SIGKILL {
            wait_until("the write to be stored", || {
                fixture.sandbox_names().contains(&surviving)
                    && !fixture
                        .query(&["events", &surviving, "--path", "before*"])
                        .is_empty()
            });
        }
        daemon.signal(stop_signal);
        assert_eq!(
            daemon.process.wait().unwrap().success(),
            stop_signal == libc::SIGTERM
        );
        fixture.wait_for_state(&surviving, "paused");
        write("unseen");
        fixture.remove_sandbox(&removed);

        let daemon = fixture.start_daemon(&[]);
        write("after");
        shell.wait().unwrap();
        fixture.remove_sandbox(&surviving);
        let trail = fixture.stopped_trail(&surviving);
        let files: Vec<_> = trail
            .work_dir_events()
            .into_iter()
            .map(|event| trail.summarize(event, &["file.path"]))
            .collect();
        assert_eq!(
            files,
            [
                format!("before-{stop_signal}"),
                format!("after-{stop_signal}")
            ]
        );
        for trail in [trail, fixture.stopped_trail(&removed)] {
            assert_eq!(trail.summaries("gap", &["gap.reason"]), ["restart"]);
            assert!(
                field_text(trail.of_type("gap")[0], "gap.since")
                    < field_text(trail.of_type("gap")[0], "time")
                    && trail.of_type("sandbox").len() == 2
            );
        }
        let watched = watch.wait_with_output().unwrap();
        assert!(watched.status.success() && stdout(&watched).lines().count() == 3);
        daemon.stop();
    }
    assert_eq!(fixture.sandbox_names().len(), 4);
}

fn a_reload_takes_a_good_config_and_survives_a_bad_one(fixture: &Fixture) {
    fixture.write(
        "config.toml",
        "version = 1\n[daemon]\ncgroups = ['boxes/a*']\nlabel = []\n",
    );
    let daemon = fixture.start_daemon(&["--config", "config.toml"]);
    assert!(daemon.log().contains("did you mean daemon.labels?"));
    let reload = |config: &str, message: &str| {
        fixture.write("config.toml", config);
        daemon.signal(libc::SIGHUP);
        wait_until(message, || daemon.log().contains(message));
    };
    for name in ["a1", "b1"] {
        fixture.sandbox_shell(name, "true").assert_success();
    }
    fixture.wait_for_state("a1", "running");

    reload("version = 1\n[daemon\n", "line 2");
    assert!(
        daemon.status()["ready"] == true
            && field_text(&daemon.status(), "parts").contains("the old config stays in force")
    );
    fixture.sandbox_shell("a2", "true").assert_success();
    fixture.wait_for_state("a2", "running");
    assert_eq!(fixture.sandbox_names(), ["a1", "a2"]);

    reload(
        "version = 1\n[daemon]\ncgroups = ['boxes/b*']\n",
        "reloaded",
    );
    for name in ["a3", "b2"] {
        fixture.sandbox_shell(name, "true").assert_success();
    }
    fixture.wait_for_state("b2", "running");
    assert_eq!(fixture.sandbox_names(), ["a1", "a2", "b1", "b2"]);
    fixture.remove_sandbox("a1");
    assert_eq!(
        fixture
            .stopped_trail("a1")
            .summaries("health", &["health.part", "health.state"]),
        ["config degraded", "config ok"]
    );

    fixture.write("config.toml", "version = 2\n");
    let warning = stderr(
        &fixture
            .sandtrail(&["sandboxes", "--config", "config.toml"])
            .assert_success(),
    );
    assert!(
        warning.contains("upgrade sandtrail; going on with the config that the daemon has"),
        "{warning}"
    );
}

const UNIT: &str = include_str!("../../../deploy/sandtrail.service");

/// With no more than the unit's capabilities.
fn notifies_systemd_when_ready(fixture: &Fixture) {
    let manager = UnixDatagram::bind(fixture.path("notify")).unwrap();
    let allowed = UNIT
        .lines()
        .find_map(|line| line.strip_prefix("CapabilityBoundingSet="))
        .unwrap();
    let bounds = format!(
        "--bounding-set=-all,{}",
        allowed
            .replace("CAP_", "+")
            .replace(' ', ",")
            .to_lowercase()
    );
    let mut command = fixture.in_cgroup_namespace([
        "setpriv",
        &bounds,
        "--no-new-privs",
        &fixture.public_sandtrail(),
        "daemon",
        "--cgroup",
        "boxes/*",
    ]);
    command.env("NOTIFY_SOCKET", fixture.path("notify"));
    let daemon = Daemon::start(fixture, command);
    let receive = || {
        let mut message = [0; 64];
        let len = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..len]).into_owned()
    };
    assert_eq!(
        (receive(), field_text(&daemon.status(), "missing")),
        ("READY=1".into(), "[]".into())
    );
    fixture
        .command(crate::privilege::AS_NOBODY)
        .args([
            &fixture.public_sandtrail(),
            "run",
            "--require-kernel",
            "--",
            "touch",
            "made",
        ])
        .assert_success();
    assert_eq!(
        fixture.latest_trail().file_summaries(),
        ["open made write created"]
    );
    daemon.stop();
    assert_eq!(receive(), "STOPPING=1");
}

fn the_unit_is_valid(fixture: &Fixture) {
    fixture.write(
        "sandtrail.service",
        &UNIT
            .replace("/usr/local/bin/sandtrail", &fixture.public_sandtrail())
            .replace("/bin/kill", "/bin/true"),
    );
    let output = fixture
        .command(["systemd-analyze", "verify", "./sandtrail.service"])
        .assert_success();
    assert!(
        !stderr(&output).contains("sandtrail"),
        "{}",
        stderr(&output)
    );
}

fn status_is_not_ready_while_a_runtime_is_unreachable(fixture: &Fixture) {
    assert!(
        stderr(&fixture.sandtrail(&["status"]).assert_exit_code(1))
            .contains("no daemon is listening")
    );
    let daemon = fixture.start_daemon(&["--runtime-socket", "absent.sock"]);
    wait_until("the first try", || daemon.log().contains("trying again"));
    let shown = stdout(&fixture.sandtrail(&["status"]).assert_exit_code(1));
    assert!(
        shown.starts_with("NOT READY") && shown.contains("absent.sock  No such file"),
        "{shown}"
    );
    assert!(
        daemon
            .log()
            .contains("OpenShell and DarkShell, and containers labelled sandtrail.record=true")
    );
}

fn exports_resume_from_their_cursors(fixture: &Fixture) {
    let start = |endpoint: &str| {
        let mut command = fixture.daemon_command(&[]);
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
        Daemon::start(fixture, command)
    };
    let daemon = start("http://127.0.0.1:1");
    fixture
        .sandbox_shell("done", "echo > made")
        .assert_success();
    fixture.remove_sandbox("done");
    fixture
        .sandbox_shell("live", "echo > made")
        .assert_success();
    wait_until("the lag to show", || {
        daemon.status()["exporter_lag"].as_u64() > Some(0)
            && field_text(&daemon.status(), "parts").contains("refused")
    });
    daemon.stop();

    let (url, accepted) = crate::export::receiver(|_, _| "200 OK");
    let daemon = start(&url);
    fixture.remove_sandbox("live");
    fixture.wait_for_state("live", "stopped");
    wait_until("the backlog to drain", || {
        daemon.status()["exporter_lag"] == 0
    });
    let shown = fixture.query(&["events", "done"]).len() + fixture.query(&["events", "live"]).len();
    assert_eq!(
        accepted.lock().unwrap().matches("log.record.uid").count(),
        shown
    );
    wait_until("the cursors to go", || {
        std::fs::read_dir(fixture.data_dir.join("cursors/otlp"))
            .unwrap()
            .count()
            == 0
    });
}
