//! What users and sandboxes can ask of the daemon, and what they cannot.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::harness::mcp::Client;
use crate::harness::{Scene, SpawnExt, act, eventually, stderr, stdout, text};

tests! {
    a_user_runs_without_sudo_and_reads_only_their_own ["setpriv"],
    a_caller_can_have_only_its_own_child_recorded,
    a_run_inside_a_sandbox_stays_in_that_sandboxs_trail,
    a_run_and_its_tap_outlive_a_restart,
    the_ingest_socket_is_write_only_versioned_and_limited,
    a_tap_outside_any_sandbox_keeps_its_own_trail,
    a_reader_that_locks_a_trail_stalls_nothing_and_loses_nothing,
}

fn as_user(scene: &Scene, uid: u32, groups: &str) -> std::process::Command {
    scene.command([
        "setpriv",
        &format!("--reuid={uid}"),
        &format!("--regid={uid}"),
        groups,
        &scene.public_sandtrail(),
    ])
}

fn ingest_socket() -> UnixStream {
    UnixStream::connect(
        std::env::var("SANDTRAIL_DATA_DIR").unwrap() + "/sockets/ingest/ingest.sock",
    )
    .unwrap()
}

fn a_user_runs_without_sudo_and_reads_only_their_own(scene: &Scene) {
    scene.write(
        "config.toml",
        "version = 1\n[daemon]\ncgroups = ['boxes/*']\nreaders = '4300'\n",
    );
    let _daemon = scene.daemon(&["--config", "config.toml"]);
    scene.boxed("roots", "true").succeed();
    let script = "id -u; echo > made; sleep 600 >/dev/null 2>&1 & exit 3";
    let output = as_user(scene, 4242, "--clear-groups")
        .args([
            "run",
            "--require-kernel",
            "--name",
            "mine",
            "--",
            "sh",
            "-c",
            script,
        ])
        .exit_with(3);
    assert!(
        stdout(&output) == "4242\n"
            && stderr(&output).contains("1 process still running")
            && stderr(&output).contains("none lost")
    );
    assert!(scene.run_cgroups().is_empty());
    let trail = scene.finished("mine");
    assert_eq!(
        (trail.files(), text(&trail.events[0], "sandbox.user")),
        (vec!["open made write created".into()], "4242".into())
    );
    assert_eq!(trail.list("process.leave", &["source"]), ["sandtrail"]);

    let visible = |uid: u32, groups: &str| {
        stdout(
            &as_user(scene, uid, groups)
                .args(["sandboxes", "--json"])
                .succeed(),
        )
        .lines()
        .count()
    };
    assert_eq!(
        [
            visible(4242, "--clear-groups"),
            visible(4243, "--clear-groups"),
            visible(4243, "--groups=4300")
        ],
        [1, 0, 2]
    );
}

fn a_caller_can_have_only_its_own_child_recorded(scene: &Scene) {
    let _daemon = scene.daemon(&[]);
    let mut other = scene.command(["sleep", "600"]).start();
    let ask = || {
        sys!(SYS_setuid, 4242);
        let control = UnixStream::connect(
            std::env::var("SANDTRAIL_DATA_DIR").unwrap() + "/sockets/control.sock",
        )
        .unwrap();
        let plan = json!({"name": "x", "user": {"uid": 0, "gid": 0}, "require_kernel": true, "ring_bytes": 4096, "verbose": false});
        let victim: u32 = std::env::args().nth(3).unwrap().parse().unwrap();
        write!(
            &control,
            "{}\n{}\n{}\n",
            json!({"Offer": {"protocol": 99}}),
            json!({"Prepare": plan}),
            json!({"Admit": victim})
        )
        .unwrap();
        for reply in BufReader::new(&control).lines().take(3) {
            println!("{}", reply.unwrap());
        }
    };
    let replies = stdout(
        &scene
            .command(act::argv(ask))
            .arg(other.id().to_string())
            .succeed(),
    );
    assert!(
        replies.contains("this sandtrail 99; restart the daemon")
            && replies.contains("only its own child"),
        "{replies}"
    );
    assert!(scene.names().is_empty() && scene.run_cgroups().is_empty());
    other.kill().unwrap();
    other.wait().unwrap();
}

fn a_run_inside_a_sandbox_stays_in_that_sandboxs_trail(scene: &Scene) {
    let _daemon = scene.daemon(&[]);
    scene
        .boxed("outer", "$SANDTRAIL run --name inner -- touch made")
        .succeed();
    scene.remove_box("outer");
    for name in ["outer", "inner"] {
        assert_eq!(scene.finished(name).files(), ["open made write created"]);
    }
}

fn a_run_and_its_tap_outlive_a_restart(scene: &Scene) {
    let agent = || {
        let mut client = Client::start();
        client.call("echo > before; until test -e restarted; do sleep 0.05; done");
        // A tap looks for its collector at most once a second.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        client.call("echo > after");
    };
    let daemon = scene.daemon(&[]);
    let run = scene
        .sandtrail(&["run", "--name", "long", "--"])
        .args(act::argv(agent))
        .start();
    scene.await_file("before");
    daemon.stop();
    let _daemon = scene.daemon(&[]);
    scene.write("restarted", "");
    let output = run.wait_with_output().unwrap();
    assert!(
        output.status.success() && stderr(&output).contains("recording resumes when it is back")
    );
    let trail = scene.finished("long");
    let causes: Vec<_> = trail
        .in_work()
        .into_iter()
        .map(|event| trail.brief(event, &["file.path", "cause.call", "cause.certainty"]))
        .collect();
    assert_eq!(causes, ["before mcp-1 exact", "after mcp-2 exact"]);
    assert_eq!(trail.list("tool.end", &["tool.status"]), ["lost", "ok"]);
    assert!(scene.run_cgroups().is_empty());
}

fn the_ingest_socket_is_write_only_versioned_and_limited(scene: &Scene) {
    let daemon = scene.daemon(&[]);
    assert_eq!(
        std::fs::read_dir(scene.data.join("sockets/ingest"))
            .unwrap()
            .count(),
        1
    );
    let from_the_future = || {
        let mut socket = ingest_socket();
        socket
            .write_all(b"{\"type\":\"hello\",\"protocol\":99}\n")
            .unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    };
    scene
        .boxed("future", &act::script(from_the_future))
        .succeed();
    scene.remove_box("future");
    assert!(
        scene
            .finished("future")
            .list("health", &["health.reason"])
            .concat()
            .contains("speaks protocol 99, and this collector 1")
    );

    // Each line costs a thousand bytes of the allowance, so these would take over an hour to be read.
    let endless = || drop(ingest_socket().write_all(&b"x\n".repeat(20_000_000)));
    let mut flooder = scene.boxed("endless", &act::script(endless)).start();
    eventually("the bad lines", || {
        scene.names().len() == 2
            && !scene
                .json(&["events", "endless", "--type", "gap"])
                .is_empty()
    });
    scene
        .boxed(
            "polite",
            &act::script(|| {
                drop(
                    Client::start_as(std::process::Command::new(
                        std::env::var("SANDTRAIL").unwrap(),
                    ))
                    .call("true"),
                )
            }),
        )
        .succeed();
    scene.remove_box("polite");
    assert_eq!(
        scene
            .finished("polite")
            .list("tool.end", &["tool.status", "tool.trust"]),
        ["ok sandbox"]
    );
    assert!(
        flooder.try_wait().unwrap().is_none() && daemon.status()["lost"].as_u64() < Some(2_000_000)
    );
    scene.remove_box("endless");
    flooder.wait().unwrap();
    scene.await_state("endless", "stopped");
}

fn a_tap_outside_any_sandbox_keeps_its_own_trail(scene: &Scene) {
    let _daemon = scene.daemon(&[]);
    scene.boxed("other", "true").succeed();
    Client::start_as(scene.sandtrail(&[])).call("true");
    assert_eq!(
        (
            scene.finished("shell").of("tool.").len(),
            scene.json(&["calls", "other"]).len()
        ),
        (2, 0)
    );
}

fn a_reader_that_locks_a_trail_stalls_nothing_and_loses_nothing(scene: &Scene) {
    use std::os::fd::AsRawFd;
    let _daemon = scene.daemon(&[]);
    scene.boxed("locked", "true").succeed();
    eventually("its first events", || {
        !scene.names().is_empty() && !scene.json(&["events", "--type", "process.exit"]).is_empty()
    });
    // The byte that SQLite's writer locks. Read access is enough to be in its way.
    let index =
        std::fs::File::open(text(&scene.json(&["sandboxes"])[0], "trail") + "-shm").unwrap();
    let lock = libc::flock {
        l_type: libc::F_RDLCK as i16,
        l_whence: 0,
        l_start: 120,
        l_len: 1,
        l_pid: 0,
    };
    eventually("the lock", || {
        try_sys!(
            SYS_fcntl,
            index.as_raw_fd(),
            libc::F_OFD_SETLK,
            &raw const lock
        ) == 0
    });

    scene.boxed("locked", "echo > held").succeed();
    scene.boxed("other", "echo > made").succeed();
    scene.remove_box("other");
    assert_eq!(scene.finished("other").files(), ["open made write created"]);
    assert!(
        scene
            .json(&["events", "locked", "--path", "held"])
            .is_empty()
    );
    drop(index);
    scene.remove_box("locked");
    assert_eq!(
        scene.finished("locked").files(),
        ["open held write created"]
    );
}
