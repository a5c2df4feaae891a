//! Only the collector is privileged, and it needs little.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use crate::harness::{Fixture, NOBODY, RunExt, action, linux, stderr, stdout};
use crate::terminal::{JOB, Terminal, check_job_control};

tests! {
    sudo_run_drops_to_the_invoking_user,
    a_user_asks_sudo_for_the_collector_alone ["sudo", "setpriv"],
    sudo_leaves_the_terminal_to_the_command ["sudo", "setpriv", "tmux", "bash"],
    root_writes_in_a_users_folder_as_that_user,
    three_capabilities_suffice ["setpriv"],
    two_capabilities_see_all_but_packets ["setpriv"],
}

pub const AS_NOBODY: [&str; 4] = [
    "setpriv",
    "--reuid=65534",
    "--regid=65534",
    "--clear-groups",
];

fn with_sudo_variables(mut command: Command) -> Command {
    command.envs([
        ("SUDO_UID", "65534"),
        ("SUDO_GID", "65534"),
        ("SUDO_USER", "nobody"),
    ]);
    command
}

/// Lets `nobody` use sudo, for the command that follows and no other process.
fn allow_sudo() {
    linux::unshare_mounts();
    linux::mount("tmpfs", "/var/lib", "mode=755");
    linux::mount("tmpfs", "/run", "mode=755");
    fs::write(
        "/run/sudoers",
        "Defaults use_pty, !fqdn, !pam_session, !pam_acct_mgmt\nnobody ALL=(ALL) NOPASSWD: ALL\n",
    )
    .unwrap();
    linux::bind_mount("/run/sudoers", "/etc/sudoers");
    action::exec_remaining_args();
}

fn sudo_run_drops_to_the_invoking_user(fixture: &Fixture) {
    let script = "id -u; id -G; echo $USER$SUDO_UID; grep CapEff /proc/self/status
        for trail in $SANDTRAIL_DATA_DIR/trails/*/*.db; do echo x >> $trail; done";
    let output = with_sudo_variables(fixture.run_script(&["--trail", "copy.db"], script))
        .output()
        .unwrap();
    assert_eq!(
        stdout(&output),
        "65534\n65534\nnobody\nCapEff:\t0000000000000000\n"
    );
    assert!(
        stderr(&output).contains("1 attempt refused"),
        "{}",
        stderr(&output)
    );
    assert_eq!(fs::metadata(fixture.path("copy.db")).unwrap().uid(), NOBODY);
    assert_eq!(
        fixture.latest_trail().events[0]["sandbox"]["user"],
        "nobody"
    );
}

fn a_user_asks_sudo_for_the_collector_alone(fixture: &Fixture) {
    let sandtrail = fixture.public_sandtrail();
    let nobody = AS_NOBODY.join(" ");
    let script = format!(
        "set -e; {nobody} {sandtrail} run --require-kernel -- sh -c 'id -u; echo $KEPT > made'
         stat -c %u /var/lib/sandtrail/trails/65534/*.db
         {nobody} {sandtrail} events --path made | grep -c create
         setpriv --reuid=4242 --regid=4242 --clear-groups {sandtrail} sandboxes --json | wc -l"
    );
    let mut command = fixture.command(action::argv(allow_sudo));
    let output = command
        .args(["sh", "-c", &script])
        .env_remove("SANDTRAIL_DATA_DIR")
        .env("KEPT", "kept")
        .assert_success();
    assert_eq!(
        (stdout(&output), fixture.read("made")),
        ("65534\n0\n1\n0\n".into(), "kept\n".into())
    );
    assert!(fixture.run_cgroups().is_empty());
}

fn sudo_leaves_the_terminal_to_the_command(fixture: &Fixture) {
    let terminal = Terminal::open(fixture);
    let prefix: Vec<_> = action::argv(allow_sudo)
        .into_iter()
        .map(|word| word.into_string().unwrap())
        .collect();
    terminal.enter(&format!(
        "{} {} {} run --require-kernel -- {JOB}",
        prefix.join(" "),
        AS_NOBODY.join(" "),
        fixture.public_sandtrail()
    ));
    check_job_control(&terminal);
}

fn root_writes_in_a_users_folder_as_that_user(fixture: &Fixture) {
    with_sudo_variables(fixture.run_script(&["--data-dir", "mine"], "true")).assert_success();
    let trail = fs::read_dir(fixture.path("mine/trails/65534"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!(trail.metadata().unwrap().uid(), NOBODY);

    fs::create_dir(fixture.path("roots")).unwrap();
    std::os::unix::fs::symlink("roots", fixture.path("aimed")).unwrap();
    with_sudo_variables(fixture.run_script(&["--data-dir", "aimed"], "true")).assert_exit_code(125);
    assert_eq!(fs::read_dir(fixture.path("roots")).unwrap().count(), 0);
    assert!(fixture.run_cgroups().is_empty());
}

/// `nobody`, with these capabilities alone and a cgroup of its own, as a delegating service manager
/// would give.
fn with_capabilities(fixture: &Fixture, capabilities: &str) -> Command {
    for file in ["", "cgroup.procs"] {
        chown(fixture.cgroup.join(file), Some(NOBODY), None).unwrap();
    }
    fs::create_dir_all(&fixture.data_dir).unwrap();
    chown(&fixture.data_dir, Some(NOBODY), None).unwrap();
    let mut command = fixture.command(AS_NOBODY);
    command.args([
        format!("--inh-caps={capabilities}"),
        format!("--ambient-caps={capabilities}"),
        fixture.public_sandtrail(),
    ]);
    command
}

fn three_capabilities_suffice(fixture: &Fixture) {
    let script = "grep CapEff /proc/self/status; mkdir d; ln -s d l; echo > l/f; rm l/f";
    let output = with_capabilities(fixture, "+bpf,+perfmon,+net_admin")
        .args(["run", "--", "sh", "-c", script])
        .assert_success();
    assert_eq!(stdout(&output), "CapEff:\t0000000000000000\n");
    let trail = fixture.latest_trail();
    assert_eq!(
        trail.events[0]["coverage"],
        serde_json::json!({"mode": "kernel", "missing": []})
    );
    assert_eq!(
        trail.file_summaries(),
        [
            "mkdir d 0777",
            "link d l symbolic",
            "open d/f write created",
            "delete d/f"
        ]
    );
}

fn two_capabilities_see_all_but_packets(fixture: &Fixture) {
    let output = with_capabilities(fixture, "+bpf,+perfmon")
        .args(["run", "--", "sh", "-c", "echo > made"])
        .assert_success();
    assert!(
        stderr(&output).starts_with("sandtrail: not recording DNS questions")
            && stderr(&output).contains("CAP_NET_ADMIN")
    );
    assert_eq!(
        fixture.latest_trail().file_summaries(),
        ["open made write created"]
    );
    let advice = stdout(
        &with_capabilities(fixture, "+bpf,+perfmon")
            .arg("doctor")
            .assert_success(),
    );
    assert!(
        advice.contains("CAP_NET_ADMIN is missing") && advice.contains("sudo setcap"),
        "{advice}"
    );
}
