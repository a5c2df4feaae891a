//! Only the collector is privileged, and it needs little.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use crate::harness::{NOBODY, Scene, SpawnExt, act, stderr, stdout};
use crate::terminal::{JOB, Terminal, control_a_job};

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

fn behind_sudo(mut command: Command) -> Command {
    command.envs([
        ("SUDO_UID", "65534"),
        ("SUDO_GID", "65534"),
        ("SUDO_USER", "nobody"),
    ]);
    command
}

/// Lets `nobody` use sudo, for the command that follows and no other process.
fn allow_sudo() {
    act::own_mounts();
    act::mount("tmpfs", "/var/lib", "mode=755");
    act::mount("tmpfs", "/run", "mode=755");
    fs::write(
        "/run/sudoers",
        "Defaults use_pty, !fqdn, !pam_session, !pam_acct_mgmt\nnobody ALL=(ALL) NOPASSWD: ALL\n",
    )
    .unwrap();
    act::bind("/run/sudoers", "/etc/sudoers");
    act::exec_rest();
}

fn sudo_run_drops_to_the_invoking_user(scene: &Scene) {
    let script = "id -u; id -G; echo $USER$SUDO_UID; grep CapEff /proc/self/status
        for trail in $SANDTRAIL_DATA_DIR/trails/*/*.db; do echo x >> $trail; done";
    let output = behind_sudo(scene.run(&["--trail", "copy.db"], script))
        .output()
        .unwrap();
    assert_eq!(
        stdout(&output),
        "65534\n65534\nnobody\nCapEff:\t0000000000000000\n"
    );
    assert!(
        stderr(&output).contains("1 attempt failed"),
        "{}",
        stderr(&output)
    );
    assert_eq!(fs::metadata(scene.path("copy.db")).unwrap().uid(), NOBODY);
    assert_eq!(scene.trail().events[0]["sandbox"]["user"], "nobody");
}

fn a_user_asks_sudo_for_the_collector_alone(scene: &Scene) {
    let sandtrail = scene.public_sandtrail();
    let nobody = AS_NOBODY.join(" ");
    let script = format!(
        "set -e; {nobody} {sandtrail} run --require-kernel -- sh -c 'id -u; echo $KEPT > made'
         stat -c %u /var/lib/sandtrail/trails/65534/*.db
         {nobody} {sandtrail} events --path made | grep -c create
         setpriv --reuid=4242 --regid=4242 --clear-groups {sandtrail} sandboxes --json | wc -l"
    );
    let mut command = scene.command(act::argv(allow_sudo));
    let output = command
        .args(["sh", "-c", &script])
        .env_remove("SANDTRAIL_DATA_DIR")
        .env("KEPT", "kept")
        .succeed();
    assert_eq!(
        (stdout(&output), scene.read("made")),
        ("65534\n0\n1\n0\n".into(), "kept\n".into())
    );
    assert!(scene.run_cgroups().is_empty());
}

fn sudo_leaves_the_terminal_to_the_command(scene: &Scene) {
    let terminal = Terminal::open(scene);
    let prefix: Vec<_> = act::argv(allow_sudo)
        .into_iter()
        .map(|word| word.into_string().unwrap())
        .collect();
    terminal.enter(&format!(
        "{} {} {} run --require-kernel -- {JOB}",
        prefix.join(" "),
        AS_NOBODY.join(" "),
        scene.public_sandtrail()
    ));
    control_a_job(&terminal);
}

fn root_writes_in_a_users_folder_as_that_user(scene: &Scene) {
    behind_sudo(scene.run(&["--data-dir", "mine"], "true")).succeed();
    let trail = fs::read_dir(scene.path("mine/trails/65534"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!(trail.metadata().unwrap().uid(), NOBODY);

    fs::create_dir(scene.path("roots")).unwrap();
    std::os::unix::fs::symlink("roots", scene.path("aimed")).unwrap();
    behind_sudo(scene.run(&["--data-dir", "aimed"], "true")).exit_with(125);
    assert_eq!(fs::read_dir(scene.path("roots")).unwrap().count(), 0);
    assert!(scene.run_cgroups().is_empty());
}

/// `nobody`, with these capabilities alone and a cgroup of its own, as a delegating service manager would give.
fn with_capabilities(scene: &Scene, capabilities: &str) -> Command {
    for file in ["", "cgroup.procs"] {
        chown(scene.cgroup.join(file), Some(NOBODY), None).unwrap();
    }
    fs::create_dir_all(&scene.data).unwrap();
    chown(&scene.data, Some(NOBODY), None).unwrap();
    let mut command = scene.command(AS_NOBODY);
    command.args([
        format!("--inh-caps={capabilities}"),
        format!("--ambient-caps={capabilities}"),
        scene.public_sandtrail(),
    ]);
    command
}

fn three_capabilities_suffice(scene: &Scene) {
    let script = "grep CapEff /proc/self/status; mkdir d; ln -s d l; echo > l/f; rm l/f";
    let output = with_capabilities(scene, "+bpf,+perfmon,+net_admin")
        .args(["run", "--", "sh", "-c", script])
        .succeed();
    assert_eq!(stdout(&output), "CapEff:\t0000000000000000\n");
    let trail = scene.trail();
    assert_eq!(
        trail.events[0]["coverage"],
        serde_json::json!({"mode": "kernel", "missing": []})
    );
    assert_eq!(
        trail.files(),
        [
            "mkdir d 0777",
            "link d l symbolic",
            "open d/f write created",
            "delete d/f"
        ]
    );
}

fn two_capabilities_see_all_but_packets(scene: &Scene) {
    let output = with_capabilities(scene, "+bpf,+perfmon")
        .args(["run", "--", "sh", "-c", "echo > made"])
        .succeed();
    assert!(
        stderr(&output).starts_with("sandtrail: not recording DNS questions")
            && stderr(&output).contains("CAP_NET_ADMIN")
    );
    assert_eq!(scene.trail().files(), ["open made write created"]);
    let advice = stdout(
        &with_capabilities(scene, "+bpf,+perfmon")
            .arg("doctor")
            .succeed(),
    );
    assert!(
        advice.contains("CAP_NET_ADMIN is missing") && advice.contains("sudo setcap"),
        "{advice}"
    );
}
