//! Trouble on the host: too few descriptors, pauses, clock steps and reused pids.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use serde_json::json;

use super::{resume_and_wait, start_pausing_run};
use crate::harness::{
    Fixture, RunExt, action, env_path, field_text, send_signal, stderr, stdout, test_program,
};

tests! {
    running_out_of_descriptors_is_reported,
    a_stopped_collector_blocks_nothing_and_counts_lost_events,
    a_clock_step_is_followed_and_recorded ["cc"],
    a_suspend_during_a_call_loses_nothing,
    a_reused_pid_is_another_process ["unshare"],
}

fn running_out_of_descriptors_is_reported(fixture: &Fixture) {
    for limit in 8..64 {
        let script = format!("ulimit -n {limit}; exec $SANDTRAIL run -- sh -c 'exit 7'");
        let output = fixture.command(["sh", "-c", &script]).output().unwrap();
        // That hint is about a source of calls, which `sh` does not have.
        let message = stderr(&output).replace("calls were not observed", "");
        let code = output.status.code();
        let is_whole = message.contains("none lost")
            && !message.contains("not record")
            && !message.contains("not observed");
        assert!(
            matches!(code, Some(7 | 125)) && (is_whole || message.contains("Too many open files")),
            "{limit}: {output:?}"
        );
    }
}

fn a_stopped_collector_blocks_nothing_and_counts_lost_events(fixture: &Fixture) {
    const OPENS: u64 = 200_000;
    fixture.write("file", "");
    let flood = action::script(|| {
        for _ in 0..OPENS {
            drop(File::open("file"));
        }
    });
    let mut run = start_pausing_run(fixture, &[], "true", &format!("{flood}; echo > flooded"));
    send_signal(fixture.collector_pid(), libc::SIGSTOP);
    run.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    fixture.wait_for_file("flooded");
    send_signal(fixture.collector_pid(), libc::SIGCONT);
    assert!(resume_and_wait(run).contains("(ring_full)"));
    let lost: u64 = fixture
        .query(&["events", "--type", "gap"])
        .iter()
        .map(|gap| gap["gap"]["count"].as_u64().unwrap())
        .sum();
    let stored = stdout(
        &fixture
            .sandtrail(&["events", "--path", "*/work/file"])
            .assert_success(),
    )
    .lines()
    .count() as u64;
    assert!(lost > 0 && stored + lost == OPENS, "{stored} {lost}");
}

fn a_clock_step_is_followed_and_recorded(fixture: &Fixture) {
    fixture
        .command(["cc", "-shared", "-fPIC", "-o", "clock.so"])
        .arg(test_program("stepped_clock.c"))
        .assert_success();
    let mut run = fixture.mcp_session(
        &[],
        &json!(["echo > before", 0.3, "echo > step", 0.3, "echo > after"]),
    );
    run.env("LD_PRELOAD", fixture.path("clock.so"))
        .env("STEP_FILE", fixture.path("step"))
        .assert_success();
    let trail = fixture.latest_trail();
    let time = |file: &str| field_text(&fixture.query(&["events", "--path", file])[0], "time");
    assert!(time("after") < time("before"));
    assert_eq!(
        trail.summaries("health", &["health.part", "health.reason"]),
        ["clock it was set back by 3600.0 s", "clock"]
    );
    assert_eq!(
        field_text(&fixture.query(&["why", "after"])[0], "event.cause.call"),
        "mcp-3"
    );
}

/// Freezing the cgroup stands in for suspending the host: processes cannot see a difference.
fn a_suspend_during_a_call_loses_nothing(fixture: &Fixture) {
    let calls = json!([
        "echo > before; until [ -e awake ]; do sleep 0.05; done; echo > after",
        "echo > next"
    ]);
    let run = fixture.mcp_session(&[], &calls).spawn_piped();
    fixture.wait_for_file("before");
    fs::write(fixture.cgroup.join("cgroup.freeze"), "1").unwrap();
    std::thread::sleep(Duration::from_secs(6));
    fixture.write("awake", "");
    fs::write(fixture.cgroup.join("cgroup.freeze"), "0").unwrap();
    assert!(resume_and_wait(run).contains("none lost"));
    let call = |file: &str| field_text(&fixture.query(&["why", file])[0], "event.cause.call");
    assert_eq!(
        ["before", "after", "next"].map(call),
        ["mcp-1", "mcp-1", "mcp-2"]
    );
    assert!(
        ["gap", "health", "finding"]
            .iter()
            .all(|kind| fixture.latest_trail().of_type(kind).is_empty())
    );
}

fn a_reused_pid_is_another_process(fixture: &Fixture) {
    let reuse =
        |file: &str| format!("echo 499 > /proc/sys/kernel/ns_last_pid; touch {file}; sleep 0.03");
    let run = fixture.mcp_session(&[], &json!([reuse("a"), reuse("b")]));
    let mut inside = fixture.command(["unshare", "--pid", "--fork", "--mount-proc"]);
    inside
        .arg(env_path("E2E_SANDTRAIL"))
        .args(run.get_args())
        .envs(run.get_envs().map(|(name, value)| (name, value.unwrap())))
        .assert_success();
    let [a, b] = ["a", "b"].map(|file| {
        fixture
            .query(&["events", "--path", &fixture.path(file)])
            .remove(0)
    });
    assert!(
        a["process"]["pid"] == 500
            && b["process"]["pid"] == 500
            && a["process"]["id"] != b["process"]["id"]
    );
    assert_eq!(
        [&a["cause"]["call"], &b["cause"]["call"]],
        ["mcp-1", "mcp-2"]
    );
}
