//! Starting, stopping, restarting and reloading.

use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;

use crate::harness::daemon::Daemon;
use crate::harness::{Scene, SpawnExt, eventually, stderr, stdout, text};

tests! {
    a_restart_resumes_the_same_trails,
    a_reload_takes_a_good_config_and_survives_a_bad_one,
    it_tells_systemd_when_it_is_ready,
    the_unit_is_valid ["systemd-analyze"],
    alive_is_not_ready,
    exports_resume_from_their_cursors,
}

fn a_restart_resumes_the_same_trails(scene: &Scene) {
    for way in [libc::SIGTERM, libc::SIGKILL] {
        let stays = format!("stays-{way}");
        let goes = format!("goes-{way}");
        let mut daemon = scene.daemon(&[]);
        scene.boxed(&goes, "true").succeed();
        let mut shell = scene
            .boxed(&stays, "while read name; do echo > $name; done")
            .stdin(Stdio::piped())
            .start();
        let write = |name: &str| {
            writeln!(shell.stdin.as_ref().unwrap(), "{name}-{way}").unwrap();
            scene.await_file(&format!("{name}-{way}"));
        };
        let watch = scene
            .sandtrail(&["watch", &stays, "--wait", "--json", "--type", "gap,sandbox"])
            .start();
        write("before");
        if way == libc::SIGKILL {
            eventually("the write to be stored", || {
                scene.names().contains(&stays)
                    && !scene
                        .json(&["events", &stays, "--path", "before*"])
                        .is_empty()
            });
        }
        daemon.signal(way);
        assert_eq!(
            daemon.process.wait().unwrap().success(),
            way == libc::SIGTERM
        );
        scene.await_state(&stays, "paused");
        write("unseen");
        scene.remove_box(&goes);

        let daemon = scene.daemon(&[]);
        write("after");
        shell.wait().unwrap();
        scene.remove_box(&stays);
        let trail = scene.finished(&stays);
        let files: Vec<_> = trail
            .in_work()
            .into_iter()
            .map(|event| trail.brief(event, &["file.path"]))
            .collect();
        assert_eq!(files, [format!("before-{way}"), format!("after-{way}")]);
        for trail in [trail, scene.finished(&goes)] {
            assert_eq!(trail.list("gap", &["gap.reason"]), ["restart"]);
            assert!(
                text(trail.of("gap")[0], "gap.since") < text(trail.of("gap")[0], "time")
                    && trail.of("sandbox").len() == 2
            );
        }
        let watched = watch.wait_with_output().unwrap();
        assert!(watched.status.success() && stdout(&watched).lines().count() == 3);
        daemon.stop();
    }
    assert_eq!(scene.names().len(), 4);
}

fn a_reload_takes_a_good_config_and_survives_a_bad_one(scene: &Scene) {
    scene.write(
        "config.toml",
        "version = 1\n[daemon]\ncgroups = ['boxes/a*']\nlabel = []\n",
    );
    let daemon = scene.daemon(&["--config", "config.toml"]);
    assert!(daemon.log().contains("did you mean daemon.labels?"));
    let reload = |config: &str, said: &str| {
        scene.write("config.toml", config);
        daemon.signal(libc::SIGHUP);
        eventually(said, || daemon.log().contains(said));
    };
    for name in ["a1", "b1"] {
        scene.boxed(name, "true").succeed();
    }
    scene.await_state("a1", "running");

    reload("version = 1\n[daemon\n", "line 2");
    assert!(
        daemon.status()["ready"] == true
            && text(&daemon.status(), "parts").contains("the old config stays in force")
    );
    scene.boxed("a2", "true").succeed();
    scene.await_state("a2", "running");
    assert_eq!(scene.names(), ["a1", "a2"]);

    reload(
        "version = 1\n[daemon]\ncgroups = ['boxes/b*']\n",
        "reloaded",
    );
    for name in ["a3", "b2"] {
        scene.boxed(name, "true").succeed();
    }
    scene.await_state("b2", "running");
    assert_eq!(scene.names(), ["a1", "a2", "b1", "b2"]);
    scene.remove_box("a1");
    assert_eq!(
        scene
            .finished("a1")
            .list("health", &["health.part", "health.state"]),
        ["config degraded", "config ok"]
    );

    scene.write("config.toml", "version = 2\n");
    assert!(
        stderr(
            &scene
                .sandtrail(&["sandboxes", "--config", "config.toml"])
                .exit_with(1)
        )
        .contains("upgrade sandtrail")
    );
}

const UNIT: &str = include_str!("../../../deploy/sandtrail.service");

/// With no more than the unit's capabilities.
fn it_tells_systemd_when_it_is_ready(scene: &Scene) {
    let manager = UnixDatagram::bind(scene.path("notify")).unwrap();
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
    let mut command = scene.confined([
        "setpriv",
        &bounds,
        "--no-new-privs",
        &scene.public_sandtrail(),
        "daemon",
        "--cgroup",
        "boxes/*",
    ]);
    command.env("NOTIFY_SOCKET", scene.path("notify"));
    let daemon = Daemon::start(scene, command);
    let hear = || {
        let mut message = [0; 64];
        let len = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..len]).into_owned()
    };
    assert_eq!(
        (hear(), text(&daemon.status(), "missing")),
        ("READY=1".into(), "[]".into())
    );
    scene
        .command(crate::privilege::AS_NOBODY)
        .args([
            &scene.public_sandtrail(),
            "run",
            "--require-kernel",
            "--",
            "touch",
            "made",
        ])
        .succeed();
    assert_eq!(scene.trail().files(), ["open made write created"]);
    daemon.stop();
    assert_eq!(hear(), "STOPPING=1");
}

fn the_unit_is_valid(scene: &Scene) {
    scene.write(
        "sandtrail.service",
        &UNIT
            .replace("/usr/local/bin/sandtrail", &scene.public_sandtrail())
            .replace("/bin/kill", "/bin/true"),
    );
    let output = scene
        .command(["systemd-analyze", "verify", "./sandtrail.service"])
        .succeed();
    assert!(
        !stderr(&output).contains("sandtrail"),
        "{}",
        stderr(&output)
    );
}

fn alive_is_not_ready(scene: &Scene) {
    assert!(stderr(&scene.sandtrail(&["status"]).exit_with(1)).contains("no daemon is listening"));
    let daemon = scene.daemon(&["--runtime-socket", "absent.sock"]);
    eventually("the first try", || daemon.log().contains("trying again"));
    let shown = stdout(&scene.sandtrail(&["status"]).exit_with(1));
    assert!(
        shown.starts_with("NOT READY") && shown.contains("absent.sock  No such file"),
        "{shown}"
    );
    assert!(
        daemon.log().contains(
            "recording containers labelled as OpenShell sandboxes or sandtrail.record=true"
        )
    );
}

fn exports_resume_from_their_cursors(scene: &Scene) {
    let start = |endpoint: &str| {
        let mut command = scene.daemon_command(&[]);
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
        Daemon::start(scene, command)
    };
    let daemon = start("http://127.0.0.1:1");
    scene.boxed("done", "echo > made").succeed();
    scene.remove_box("done");
    scene.boxed("live", "echo > made").succeed();
    eventually("the lag to show", || {
        daemon.status()["exporter_lag"].as_u64() > Some(0)
            && text(&daemon.status(), "parts").contains("refused")
    });
    daemon.stop();

    let (url, accepted) = crate::export::receiver(|_, _| "200 OK");
    let daemon = start(&url);
    scene.remove_box("live");
    scene.await_state("live", "stopped");
    eventually("the backlog to drain", || {
        daemon.status()["exporter_lag"] == 0
    });
    let shown = scene.json(&["events", "done"]).len() + scene.json(&["events", "live"]).len();
    assert_eq!(
        accepted.lock().unwrap().matches("log.record.uid").count(),
        shown
    );
    eventually("the cursors to go", || {
        std::fs::read_dir(scene.data.join("cursors/otlp"))
            .unwrap()
            .count()
            == 0
    });
}
