//! Podman, confined to the test's own cgroup and folder.

use std::process::{Child, Command};

use super::daemon::Daemon;
use super::{Fixture, RunExt, wait_until};

pub struct Podman<'a> {
    fixture: &'a Fixture,
    pub service: Child,
}

/// Each call has mounts of its own, so only the one that ran a container can unmount it. They share
/// all their files.
pub fn podman(fixture: &Fixture) -> Command {
    let top = fixture.work_dir.with_file_name("p").display().to_string();
    let mut podman = fixture.in_cgroup_namespace([
        "podman",
        "--cgroup-manager=cgroupfs",
        "--events-backend=file",
        "--runtime=runc",
        "--storage-driver=overlay",
    ]);
    podman.args(
        ["root", "runroot", "tmpdir", "network-config-dir"]
            .map(|folder| format!("--{folder}={top}/{folder}")),
    );
    podman
        .args([format!("--runtime-flag=root={top}/runc")])
        .env("CONTAINERS_CONF", format!("{top}/containers.conf"));
    podman
}

impl<'a> Podman<'a> {
    /// With an image, `tools`, that holds busybox alone.
    pub fn start(fixture: &'a Fixture) -> Podman<'a> {
        let setup = "mkdir -p ../p ../image/bin ../image/tmp; cd ..; \
            printf '[engine]\\nlock_type = \"file\"\\n' > p/containers.conf
            cp $(command -v busybox) image/bin; for name in sh cat rm mkdir sleep; \
            do ln -s busybox image/bin/$name; done
            echo old > image/old; tar -C image -cf image.tar .";
        fixture.command(["sh", "-ec", setup]).assert_success();
        podman(fixture)
            .args(["import", "--quiet", "../image.tar", "tools"])
            .assert_success();
        Podman {
            fixture,
            service: Podman::serve(fixture),
        }
    }

    pub fn serve(fixture: &Fixture) -> Child {
        let service = podman(fixture)
            .args([
                "system",
                "service",
                "--time=0",
                &format!("unix://{}", fixture.path("api")),
            ])
            .spawn()
            .unwrap();
        wait_until("Podman to listen", || {
            std::os::unix::net::UnixStream::connect(fixture.path("api")).is_ok()
        });
        service
    }

    pub fn start_daemon(&self, more: &[&str]) -> Daemon<'a> {
        let daemon = self
            .fixture
            .start_daemon(&[&["--runtime-socket", "api"], more].concat());
        wait_until("the daemon to connect", || daemon.status()["ready"] == true);
        daemon
    }

    pub fn run(&self, name: &str, options: &[&str], script: &str) -> Command {
        let mut run = podman(self.fixture);
        run.args([
            "run",
            "--network=none",
            "--pids-limit=-1",
            "--ulimit=nofile=1024:1024",
            "--ulimit=nproc=1024:1024",
            "--rm",
        ]);
        run.args([
            "--name",
            name,
            "-v",
            &format!("{}:/work", self.fixture.work_dir.display()),
        ])
        .args(options)
        .args(["tools", "sh", "-c", script]);
        run
    }
}
