//! What users and sandboxes can ask of the daemon, and what they cannot.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::harness::mcp::McpClient;
use crate::harness::{Fixture, RunExt, action, field_text, stderr, stdout, wait_until};

tests! {
    a_user_runs_without_sudo_and_reads_only_their_own ["setpriv"],
    a_caller_can_have_only_its_own_child_recorded,
    a_nested_run_is_also_recorded_in_the_outer_sandbox,
    a_run_and_its_tap_outlive_a_restart,
    the_ingest_socket_is_write_only_versioned_and_limited,
    a_tap_outside_any_sandbox_keeps_its_own_trail,
    a_reader_that_locks_a_trail_stalls_nothing_and_loses_nothing,
}

fn as_user(fixture: &Fixture, uid: u32, groups: &str) -> std::process::Command {
    fixture.command([
        "setpriv",
        &format!("--reuid={uid}"),
        &format!("--regid={uid}"),
        groups,
        &fixture.public_sandtrail(),
    ])
}

fn ingest_socket() -> UnixStream {
    UnixStream::connect(
        std::env::var("SANDTRAIL_DATA_DIR").unwrap() + "/sockets/ingest/ingest.sock",
    )
    .unwrap()
}

fn a_user_runs_without_sudo_and_reads_only_their_own(fixture: &Fixture) {
    fixture.write(
        "config.toml",
        "version = 1\n[daemon]\ncgroups = ['boxes/*']\nreaders = '4300'\n",
    );
    let _daemon = fixture.start_daemon(&["--config", "config.toml"]);
    fixture.sandbox_shell("roots", "true").assert_success();
    let script = "id -u; echo > made; sleep 600 >/dev/null 2>&1 & exit 3";
    let output = as_user(fixture, 4242, "--clear-groups")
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
        .assert_exit_code(3);
    assert!(
        stdout(&output) == "4242\n"
            && stderr(&output).contains("1 process still running")
            && stderr(&output).contains("none lost")
    );
    assert!(fixture.run_cgroups().is_empty());
    let trail = fixture.stopped_trail("mine");
    assert_eq!(
        (
            trail.file_summaries(),
            field_text(&trail.events[0], "sandbox.user")
        ),
        (vec!["open made write created".into()], "4242".into())
    );
    assert_eq!(trail.summaries("process.leave", &["source"]), ["sandtrail"]);

    let visible = |uid: u32, groups: &str| {
        stdout(
            &as_user(fixture, uid, groups)
                .args(["sandboxes", "--json"])
                .assert_success(),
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

fn a_caller_can_have_only_its_own_child_recorded(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&[]);
    let mut other = fixture.command(["sleep", "600"]).spawn_piped();
    let ask = || {
        sys!(SYS_setuid, 4242);
        let control = UnixStream::connect(
            std::env::var("SANDTRAIL_DATA_DIR").unwrap() + "/sockets/control.sock",
        )
        .unwrap();
        let plan = json!({
            "name": "x",
            "user": {"uid": 0, "gid": 0},
            "require_kernel": true,
            "ring_bytes": 4096,
            "verbose": false,
            "file_bodies": "keep",
            "size_limit": 1 << 30,
        });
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
        &fixture
            .command(action::argv(ask))
            .arg(other.id().to_string())
            .assert_success(),
    );
    assert!(
        replies.contains("this sandtrail 99; restart the daemon")
            && replies.contains("only its own child"),
        "{replies}"
    );
    assert!(fixture.sandbox_names().is_empty() && fixture.run_cgroups().is_empty());
    other.kill().unwrap();
    other.wait().unwrap();
}

fn a_nested_run_is_also_recorded_in_the_outer_sandbox(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&[]);
    fixture
        .sandbox_shell("outer", "$SANDTRAIL run --name inner -- touch made")
        .assert_success();
    fixture.remove_sandbox("outer");
    for name in ["outer", "inner"] {
        assert_eq!(
            fixture.stopped_trail(name).file_summaries(),
            ["open made write created"]
        );
    }
}

fn a_run_and_its_tap_outlive_a_restart(fixture: &Fixture) {
    let agent = || {
        let mut client = McpClient::start();
        client.call("echo > before; until test -e restarted; do sleep 0.05; done");
        // A tap looks for its collector at most once a second.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        client.call("echo > after");
    };
    let daemon = fixture.start_daemon(&[]);
    let run = fixture
        .sandtrail(&["run", "--name", "long", "--"])
        .args(action::argv(agent))
        .spawn_piped();
    fixture.wait_for_file("before");
    daemon.stop();
    let _daemon = fixture.start_daemon(&[]);
    fixture.write("restarted", "");
    let output = run.wait_with_output().unwrap();
    assert!(
        output.status.success() && stderr(&output).contains("recording resumes when it is back")
    );
    let trail = fixture.stopped_trail("long");
    let causes: Vec<_> = trail
        .work_dir_events()
        .into_iter()
        .map(|event| trail.summarize(event, &["file.path", "cause.call", "cause.certainty"]))
        .collect();
    assert_eq!(causes, ["before mcp-1 exact", "after mcp-2 exact"]);
    assert_eq!(
        trail.summaries("tool.end", &["tool.status"]),
        ["lost", "ok"]
    );
    assert!(fixture.run_cgroups().is_empty());
}

fn the_ingest_socket_is_write_only_versioned_and_limited(fixture: &Fixture) {
    let daemon = fixture.start_daemon(&[]);
    assert_eq!(
        std::fs::read_dir(fixture.data_dir.join("sockets/ingest"))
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
    fixture
        .sandbox_shell("future", &action::script(from_the_future))
        .assert_success();
    fixture.remove_sandbox("future");
    assert!(
        fixture
            .stopped_trail("future")
            .summaries("health", &["health.reason"])
            .concat()
            .contains("speaks protocol 99, and this collector 1")
    );

    // Each line costs a thousand bytes of the allowance, so these would take over an hour to be
    // read.
    let endless = || drop(ingest_socket().write_all(&b"x\n".repeat(20_000_000)));
    let mut flooder = fixture
        .sandbox_shell("endless", &action::script(endless))
        .spawn_piped();
    wait_until("the bad lines", || {
        fixture.sandbox_names().len() == 2
            && !fixture
                .query(&["events", "endless", "--type", "gap"])
                .is_empty()
    });
    fixture
        .sandbox_shell(
            "polite",
            &action::script(|| {
                drop(
                    McpClient::start_with(std::process::Command::new(
                        std::env::var("SANDTRAIL").unwrap(),
                    ))
                    .call("true"),
                )
            }),
        )
        .assert_success();
    fixture.remove_sandbox("polite");
    assert_eq!(
        fixture
            .stopped_trail("polite")
            .summaries("tool.end", &["tool.status", "tool.trust"]),
        ["ok sandbox"]
    );
    assert!(
        flooder.try_wait().unwrap().is_none() && daemon.status()["lost"].as_u64() < Some(2_000_000)
    );
    fixture.remove_sandbox("endless");
    flooder.wait().unwrap();
    fixture.wait_for_state("endless", "stopped");
}

fn a_tap_outside_any_sandbox_keeps_its_own_trail(fixture: &Fixture) {
    let _daemon = fixture.start_daemon(&[]);
    fixture.sandbox_shell("other", "true").assert_success();
    McpClient::start_with(fixture.sandtrail(&[])).call("true");
    assert_eq!(
        (
            fixture.stopped_trail("shell").of_type("tool.").len(),
            fixture.query(&["calls", "other"]).len()
        ),
        (2, 0)
    );
}

fn a_reader_that_locks_a_trail_stalls_nothing_and_loses_nothing(fixture: &Fixture) {
    use std::os::fd::AsRawFd;
    let _daemon = fixture.start_daemon(&[]);
    fixture.sandbox_shell("locked", "true").assert_success();
    wait_until("its first events", || {
        !fixture.sandbox_names().is_empty()
            && !fixture
                .query(&["events", "--type", "process.exit"])
                .is_empty()
    });
    // The byte that SQLite's writer locks. Read access is enough to be in its way.
    let index =
        std::fs::File::open(field_text(&fixture.query(&["sandboxes"])[0], "trail") + "-shm")
            .unwrap();
    let lock = libc::flock {
        l_type: libc::F_RDLCK as i16,
        l_whence: 0,
        l_start: 120,
        l_len: 1,
        l_pid: 0,
    };
    wait_until("the lock", || {
        try_sys!(
            SYS_fcntl,
            index.as_raw_fd(),
            libc::F_OFD_SETLK,
            &raw const lock
        ) == 0
    });

    fixture
        .sandbox_shell("locked", "echo > held")
        .assert_success();
    fixture
        .sandbox_shell("other", "echo > made")
        .assert_success();
    fixture.remove_sandbox("other");
    assert_eq!(
        fixture.stopped_trail("other").file_summaries(),
        ["open made write created"]
    );
    assert!(
        fixture
            .query(&["events", "locked", "--path", "held"])
            .is_empty()
    );
    drop(index);
    fixture.remove_sandbox("locked");
    assert_eq!(
        fixture.stopped_trail("locked").file_summaries(),
        ["open held write created"]
    );
}
