//! Without the kernel's help, a run still runs, records its calls, and says what it lacks.

use std::ffi::OsString;

use crate::harness::mcp::Client;
use crate::harness::{Scene, SpawnExt, act, given, stderr, stdout, text};
use crate::privilege::AS_NOBODY;

tests! {
    without_capabilities ["setpriv"],
    without_btf,
    without_cgroup_v2,
    when_sudo_refuses ["setpriv"],
    with_one_probe_missing,
    doctor_finds_nothing_amiss_here,
}

/// `prefix` takes something away, then runs the rest of its argv.
#[track_caller]
fn check(scene: &Scene, prefix: Vec<OsString>, reason: &str, fix: &str) {
    let sandtrail = |arguments: &[&str]| {
        let mut command = scene.command(&prefix);
        command.arg(given("E2E_SANDTRAIL")).args(arguments);
        command
    };
    let refusal =
        stderr(&sandtrail(&["run", "--require-kernel", "--", "touch", "made"]).exit_with(125));
    assert!(
        refusal.contains(reason) && refusal.contains(fix),
        "{refusal}"
    );
    assert!(!scene.work.join("made").exists());

    let output = stderr(
        &sandtrail(&["run", "--"])
            .args(act::argv(|| drop(Client::start().call("echo > made"))))
            .succeed(),
    );
    let lines: Vec<&str> = output.lines().collect();
    assert!(
        lines[0].contains(reason) && lines[0].contains(fix) && lines[1].contains("exited with 0"),
        "{output}"
    );
    assert_eq!(scene.read("made"), "\n");
    let trail = scene.trail();
    assert_eq!(
        trail.list("", &["type", "coverage.mode"]),
        [
            "sandbox.start logs",
            "tool.start",
            "tool.end",
            "sandbox.stop logs"
        ]
    );
    assert!(text(&trail.events[0], "coverage.missing").contains(reason));

    let advice = stdout(&sandtrail(&["doctor"]).succeed());
    assert!(
        advice.contains(reason) && advice.contains(fix) && advice.contains("tool calls only"),
        "{advice}"
    );
}

fn without_capabilities(scene: &Scene) {
    check(
        scene,
        ["setpriv", "--bounding-set=-bpf,-sys_admin"]
            .map(Into::into)
            .into(),
        "CAP_BPF",
        "--cap-add BPF",
    );
}

fn without_btf(scene: &Scene) {
    let hide = || {
        act::own_mounts();
        act::mount("tmpfs", "/sys/kernel/btf", "");
        act::exec_rest();
    };
    check(scene, act::argv(hide), "no BTF", "CONFIG_DEBUG_INFO_BTF");
}

fn without_cgroup_v2(scene: &Scene) {
    let hide = || {
        act::own_mounts();
        act::mount("tmpfs", "/sys/fs/cgroup", "");
        act::exec_rest();
    };
    check(
        scene,
        act::argv(hide),
        "cgroup v2 is not mounted",
        "mount -t cgroup2",
    );
}

fn when_sudo_refuses(scene: &Scene) {
    let script = format!(
        "{0} run -- id -u && {0} sandboxes",
        scene.public_sandtrail()
    );
    let output = scene
        .command(AS_NOBODY)
        .args(["sh", "-c", &script])
        .env_remove("SANDTRAIL_DATA_DIR")
        .succeed();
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
        scene
            .work
            .join(".local/state/sandtrail/trails/65534")
            .exists()
    );
}

fn with_one_probe_missing(scene: &Scene) {
    let output = scene
        .run(&[], "echo > made")
        .env("SANDTRAIL_SKIP_PROBE", "sched_process_exit")
        .succeed();
    assert!(stderr(&output).starts_with(
        "sandtrail: not recording processes ending: the probe sched_process_exit did not start"
    ));
    let trail = scene.trail();
    assert_eq!(trail.files(), ["open made write created"]);
    assert_eq!(
        (
            trail
                .of("process.exec")
                .iter()
                .filter(|exec| exec["error"].is_null())
                .count(),
            trail.of("process.exit").len()
        ),
        (1, 0)
    );
    assert_eq!(
        trail.events[0]["coverage"]["missing"][0]["what"],
        "processes ending"
    );
    scene
        .sandtrail(&["load"])
        .env("SANDTRAIL_SKIP_PROBE", "sched_process_exit")
        .exit_with(1);
}

fn doctor_finds_nothing_amiss_here(scene: &Scene) {
    let checks = scene.json(&["doctor"]);
    let verdicts = scene.json(&["load"]);
    assert!(
        checks.len() == 6 && checks.iter().all(|check| check["ok"] == true),
        "{checks:?}"
    );
    assert!(
        verdicts.len() == 12 && verdicts.iter().all(|verdict| verdict["loaded"] == true),
        "{verdicts:?}"
    );
}
