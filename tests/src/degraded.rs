//! Without the kernel probes, a run still works, records its calls, and reports what is missing.

use std::ffi::OsString;

use crate::harness::mcp::McpClient;
use crate::harness::{Fixture, RunExt, action, env_path, field_text, linux, stderr, stdout};
use crate::privilege::AS_NOBODY;

tests! {
    without_capabilities ["setpriv"],
    without_btf,
    without_cgroup_v2,
    when_sudo_refuses ["setpriv"],
    without_sudo ["setpriv"],
    with_one_probe_missing,
    doctor_passes_every_check_on_this_host,
}

/// `prefix` takes something away, then runs the rest of its argv.
#[track_caller]
fn check_degraded_run(fixture: &Fixture, prefix: Vec<OsString>, reason: &str, fix: &str) {
    let sandtrail = |arguments: &[&str]| {
        let mut command = fixture.command(&prefix);
        command.arg(env_path("E2E_SANDTRAIL")).args(arguments);
        command
    };
    let refusal = stderr(
        &sandtrail(&["run", "--require-kernel", "--", "touch", "made"]).assert_exit_code(125),
    );
    assert!(
        refusal.contains(reason) && refusal.contains(fix),
        "{refusal}"
    );
    assert!(!fixture.work_dir.join("made").exists());

    let output = stderr(
        &sandtrail(&["run", "--"])
            .args(action::argv(|| {
                drop(McpClient::start().call("echo > made"))
            }))
            .assert_success(),
    );
    let lines: Vec<&str> = output.lines().collect();
    assert!(
        lines[0].contains(reason) && lines[0].contains(fix) && lines[1].contains("exited with 0"),
        "{output}"
    );
    assert_eq!(fixture.read("made"), "\n");
    let trail = fixture.latest_trail();
    assert_eq!(
        trail.summaries("", &["type", "coverage.mode"]),
        [
            "sandbox.start logs",
            "tool.start",
            "tool.end",
            "sandbox.stop logs"
        ]
    );
    assert!(field_text(&trail.events[0], "coverage.missing").contains(reason));

    let advice = stdout(&sandtrail(&["doctor"]).assert_success());
    assert!(
        advice.contains(reason) && advice.contains(fix) && advice.contains("tool calls only"),
        "{advice}"
    );
}

fn without_capabilities(fixture: &Fixture) {
    check_degraded_run(
        fixture,
        ["setpriv", "--bounding-set=-bpf,-sys_admin"]
            .map(Into::into)
            .into(),
        "CAP_BPF",
        "--cap-add BPF",
    );
}

fn without_btf(fixture: &Fixture) {
    let hide = || {
        linux::unshare_mounts();
        linux::mount("tmpfs", "/sys/kernel/btf", "");
        action::exec_remaining_args();
    };
    check_degraded_run(
        fixture,
        action::argv(hide),
        "no BTF",
        "CONFIG_DEBUG_INFO_BTF",
    );
}

fn without_cgroup_v2(fixture: &Fixture) {
    let hide = || {
        linux::unshare_mounts();
        linux::mount("tmpfs", "/sys/fs/cgroup", "");
        action::exec_remaining_args();
    };
    check_degraded_run(
        fixture,
        action::argv(hide),
        "cgroup v2 is not mounted",
        "mount -t cgroup2",
    );
}

fn when_sudo_refuses(fixture: &Fixture) {
    let script = format!(
        "{0} run -- id -u && {0} sandboxes",
        fixture.public_sandtrail()
    );
    let output = fixture
        .command(AS_NOBODY)
        .args(["sh", "-c", &script])
        .env_remove("SANDTRAIL_DATA_DIR")
        .assert_success();
    assert!(stdout(&output).starts_with("65534\nID") && stdout(&output).contains("stopped  logs"));
    assert!(
        stderr(&output)
            .lines()
            .next()
            .unwrap()
            .contains("sudo setcap"),
        "{}",
        stderr(&output)
    );
    assert!(
        fixture
            .work_dir
            .join(".local/state/sandtrail/trails/65534")
            .exists()
    );
}

fn without_sudo(fixture: &Fixture) {
    let sandtrail = fixture.public_sandtrail();
    let output_of = |arguments: &str| {
        let output = fixture
            .command(AS_NOBODY)
            .args([
                "sh",
                "-c",
                &format!("mkdir -p p; cd p; PATH=/absent {sandtrail} {arguments}"),
            ])
            .env_remove("SANDTRAIL_DATA_DIR")
            .assert_success();
        stdout(&output) + &stderr(&output)
    };
    let run = output_of("run --snapshot -- /bin/sh -c 'echo > made'");
    for advice in [&run, &output_of("doctor")] {
        assert!(
            advice.contains("ask an administrator")
                && !advice.contains("`sudo")
                && !advice.contains("by sudo"),
            "{advice}"
        );
    }
    assert!(
        run.contains("differs from its snapshot") && run.contains("sandtrail changes"),
        "{run}"
    );
    for reader in ["changes", "undo --dry-run"] {
        let text = output_of(reader);
        assert!(
            text.contains("made") && text.contains("changes elsewhere are not known"),
            "{text}"
        );
    }
}

fn with_one_probe_missing(fixture: &Fixture) {
    let output = fixture
        .run_script(&[], "echo > made")
        .env("SANDTRAIL_SKIP_PROBE", "sched_process_exit")
        .assert_success();
    assert!(stderr(&output).starts_with(
        "sandtrail: not recording processes ending: the probe sched_process_exit did not start"
    ));
    let trail = fixture.latest_trail();
    assert_eq!(trail.file_summaries(), ["open made write created"]);
    assert_eq!(
        (
            trail
                .of_type("process.exec")
                .iter()
                .filter(|exec| exec["error"].is_null())
                .count(),
            trail.of_type("process.exit").len()
        ),
        (1, 0)
    );
    assert_eq!(
        trail.events[0]["coverage"]["missing"][0]["what"],
        "processes ending"
    );
    fixture
        .sandtrail(&["load"])
        .env("SANDTRAIL_SKIP_PROBE", "sched_process_exit")
        .assert_exit_code(1);
}

fn doctor_passes_every_check_on_this_host(fixture: &Fixture) {
    let checks = fixture.query(&["doctor"]);
    let results = fixture.query(&["load"]);
    assert!(
        checks.len() == 7 && checks.iter().all(|check| check["ok"] == true),
        "{checks:?}"
    );
    assert!(
        results.len() == 12 && results.iter().all(|result| result["loaded"] == true),
        "{results:?}"
    );
}
