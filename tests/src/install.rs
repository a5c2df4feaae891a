//! The release files, each installed outside the checkout. Only `cargo xtask dist --test` runs
//! these.

use std::path::Path;

use crate::harness::podman::podman;
use crate::harness::{Fixture, RunExt, env_path, field_text, stdout, wait_until};

tests! {
    the_tarball_records ["E2E_DIST", "man"],
    the_package_installs_records_and_is_removed ["E2E_DIST", "dpkg", "systemd-analyze"],
    the_image_records_with_the_daemonsets_privileges ["E2E_DIST", "podman", "runc"],
}

fn shell(fixture: &Fixture, script: &str) -> String {
    stdout(
        &fixture
            .command(["sh", "-ec", script])
            .env("DIST", env_path("E2E_DIST"))
            .assert_success(),
    )
}

/// A call writes a start-up file, and the installed binary must say which.
fn check_records_a_call(fixture: &Fixture, binary: &str) {
    let call = r#"{"id":1,"method":"tools/call","params":{"name":"edit"}}"#;
    fixture.write(
        "agent",
        &format!("echo '{call}' | {binary} mcp -- sh -c 'read line; touch .bashrc'"),
    );
    fixture
        .command([
            binary,
            "run",
            "--require-kernel",
            "--fail-on",
            "medium",
            "--",
            "sh",
            "agent",
        ])
        .assert_exit_code(3);
    assert!(shell(fixture, &format!("{binary} why .bashrc")).contains("mcp-1 edit"));
    assert!(shell(fixture, &format!("{binary} report")).contains("persistence-write"));
}

fn the_tarball_records(fixture: &Fixture) {
    shell(
        fixture,
        "mkdir local; tar -C local -xzf $DIST/*.tar.gz; bash \
         local/share/bash-completion/completions/sandtrail",
    );
    assert!(shell(fixture, "man -M local/share/man sandtrail-run").contains("--fail-on"));
    // With no library beside it.
    assert!(shell(fixture, "chroot local /bin/sandtrail --version").starts_with("sandtrail "));
    check_records_a_call(fixture, &fixture.path("local/bin/sandtrail"));
}

fn the_package_installs_records_and_is_removed(fixture: &Fixture) {
    let dpkg = "dpkg --root=$PWD/root --log=/dev/null --force-script-chrootless";
    shell(
        fixture,
        &format!("mkdir -p root/var/lib/dpkg; {dpkg} --install $DIST/*.deb"),
    );
    let binary = fixture.path("root/usr/bin/sandtrail");
    check_records_a_call(fixture, &binary);
    assert!(
        fixture
            .command([
                &binary,
                "--config",
                "root/etc/sandtrail/config.toml",
                "sandboxes"
            ])
            .assert_success()
            .stderr
            .is_empty()
    );
    assert!(
        fixture
            .read("root/usr/lib/systemd/system/sandtrail.service")
            .contains("ExecStart=/usr/bin/sandtrail daemon")
    );
    shell(
        fixture,
        &format!(
            "{dpkg} --remove sandtrail; test ! -e {binary}; test -e root/etc/sandtrail/config.toml"
        ),
    );
}

fn the_image_records_with_the_daemonsets_privileges(fixture: &Fixture) {
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("deploy");
    let manifest = std::fs::read_to_string(deploy.join("daemonset.yaml")).unwrap();
    let capabilities = manifest
        .split("add: [")
        .nth(1)
        .unwrap()
        .split(']')
        .next()
        .unwrap()
        .replace(' ', "");
    shell(
        fixture,
        "mkdir ../p ../data; printf '[engine]\\nlock_type = \"file\"\\n' > ../p/containers.conf",
    );
    let mut build = podman(fixture);
    build
        .args(["build", "--quiet", "-t", "sandtrail", "-f"])
        .arg(deploy.join("Containerfile"))
        .arg(env_path("E2E_DIST").join("tree"))
        .assert_success();

    let mut run = podman(fixture);
    run.args([
        "run",
        "--rm",
        "--network=none",
        "--pids-limit=-1",
        "--ulimit=nofile=1024:1024",
        "--ulimit=nproc=1024:1024",
    ]);
    run.args([
        "--pid=host",
        "--cgroupns=private",
        "--read-only",
        "--cap-drop=all",
        &format!("--cap-add={capabilities}"),
    ]);
    run.args([
        "--security-opt=no-new-privileges",
        "--security-opt=seccomp=unconfined",
        "-v",
        "/sys/fs/cgroup:/sys/fs/cgroup:ro",
    ]);
    run.args([
        "-v",
        &format!("{}:/data", fixture.data_dir.display()),
        "sandtrail",
        "daemon",
        "--require-kernel",
        "--data-dir=/data",
    ]);
    // The second glob fits its own container.
    let mut daemon = run
        .args(["--cgroup=boxes/*", "--cgroup=libpod_parent/libpod-*"])
        .spawn()
        .unwrap();
    wait_until("the daemon", || {
        assert_eq!(daemon.try_wait().unwrap(), None);
        fixture
            .sandtrail(&["status"])
            .output()
            .unwrap()
            .status
            .success()
    });
    fixture.sandbox_shell("pod", "echo > made").assert_success();
    fixture.remove_sandbox("pod");
    let trail = fixture.stopped_trail("pod");
    assert_eq!(
        field_text(&trail.events[0], "coverage"),
        r#"{"mode":"kernel","missing":[]}"#
    );
    assert!(
        trail.file_summaries() == ["open made write created"] && fixture.sandbox_names() == ["pod"]
    );
    crate::harness::send_signal(
        fixture.query(&["status"])[0]["pid"].as_i64().unwrap(),
        libc::SIGTERM,
    );
    assert!(daemon.wait().unwrap().success());
}
