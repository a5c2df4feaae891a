//! The release files, each installed outside the checkout. Only `cargo xtask dist --test` runs these.

use std::path::Path;

use crate::daemon::containers::podman;
use crate::harness::{Scene, SpawnExt, eventually, given, stdout, text};

tests! {
    the_tarball_records ["E2E_DIST", "man"],
    the_package_installs_records_and_is_removed ["E2E_DIST", "dpkg", "systemd-analyze"],
    the_image_records_with_the_daemonsets_privileges ["E2E_DIST", "podman", "runc"],
}

fn shell(scene: &Scene, script: &str) -> String {
    stdout(
        &scene
            .command(["sh", "-ec", script])
            .env("DIST", given("E2E_DIST"))
            .succeed(),
    )
}

/// A call writes a start-up file, and the installed binary must say which.
fn do_the_main_job(scene: &Scene, binary: &str) {
    let call = r#"{"id":1,"method":"tools/call","params":{"name":"edit"}}"#;
    scene.write(
        "agent",
        &format!("echo '{call}' | {binary} mcp -- sh -c 'read line; touch .bashrc'"),
    );
    scene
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
        .exit_with(3);
    assert!(shell(scene, &format!("{binary} why .bashrc")).contains("mcp-1 edit"));
    assert!(shell(scene, &format!("{binary} report")).contains("persistence-write"));
}

fn the_tarball_records(scene: &Scene) {
    shell(
        scene,
        "mkdir local; tar -C local -xzf $DIST/*.tar.gz; bash local/share/bash-completion/completions/sandtrail",
    );
    assert!(shell(scene, "man -M local/share/man sandtrail-run").contains("--fail-on"));
    // With no library beside it.
    assert!(shell(scene, "chroot local /bin/sandtrail --version").starts_with("sandtrail "));
    do_the_main_job(scene, &scene.path("local/bin/sandtrail"));
}

fn the_package_installs_records_and_is_removed(scene: &Scene) {
    let dpkg = "dpkg --root=$PWD/root --log=/dev/null --force-script-chrootless";
    shell(
        scene,
        &format!("mkdir -p root/var/lib/dpkg; {dpkg} --install $DIST/*.deb"),
    );
    let binary = scene.path("root/usr/bin/sandtrail");
    do_the_main_job(scene, &binary);
    assert!(
        scene
            .command([
                &binary,
                "--config",
                "root/etc/sandtrail/config.toml",
                "sandboxes"
            ])
            .succeed()
            .stderr
            .is_empty()
    );
    assert!(
        scene
            .read("root/usr/lib/systemd/system/sandtrail.service")
            .contains("ExecStart=/usr/bin/sandtrail daemon")
    );
    shell(
        scene,
        &format!(
            "{dpkg} --remove sandtrail; test ! -e {binary}; test -e root/etc/sandtrail/config.toml"
        ),
    );
}

fn the_image_records_with_the_daemonsets_privileges(scene: &Scene) {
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
        scene,
        "mkdir ../p ../data; printf '[engine]\\nlock_type = \"file\"\\n' > ../p/containers.conf",
    );
    let mut build = podman(scene);
    build
        .args(["build", "--quiet", "-t", "sandtrail", "-f"])
        .arg(deploy.join("Containerfile"))
        .arg(given("E2E_DIST").join("tree"))
        .succeed();

    let mut run = podman(scene);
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
        &format!("{}:/data", scene.data.display()),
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
    eventually("the daemon", || {
        assert_eq!(daemon.try_wait().unwrap(), None);
        scene
            .sandtrail(&["status"])
            .output()
            .unwrap()
            .status
            .success()
    });
    scene.boxed("pod", "echo > made").succeed();
    scene.remove_box("pod");
    let trail = scene.finished("pod");
    assert_eq!(
        text(&trail.events[0], "coverage"),
        r#"{"mode":"kernel","missing":[]}"#
    );
    assert!(trail.files() == ["open made write created"] && scene.names() == ["pod"]);
    crate::harness::signal(
        scene.json(&["status"])[0]["pid"].as_i64().unwrap(),
        libc::SIGTERM,
    );
    assert!(daemon.wait().unwrap().success());
}
