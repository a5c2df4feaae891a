//! A daemon that can see nothing but the test's own cgroup.

use std::ffi::OsString;
use std::fs::{self, File};
use std::process::{Child, Command};

use serde_json::Value;

use super::{Fixture, Trail, action, env_path, linux, send_signal, stdout, wait_until};

/// Makes the cgroup that it is started in the root of a private hierarchy at `/sys/fs/cgroup`. A
/// container runtime started from the real root would move every process on the machine.
fn enter_cgroup_namespace() {
    linux::unshare_mounts();
    sys!(SYS_unshare, libc::CLONE_NEWCGROUP);
    sys!(SYS_umount2, "/sys/fs/cgroup", libc::MNT_DETACH);
    linux::mount("cgroup2", "/sys/fs/cgroup", "");
    linux::mount("tmpfs", "/dev/shm", "");
    if let Ok(limit) = std::env::var("DESCRIPTORS") {
        sys!(
            SYS_prlimit64,
            0,
            libc::RLIMIT_NOFILE,
            [limit.parse::<u64>().unwrap(); 2].as_ptr(),
            0
        );
    }
    action::exec_remaining_args();
}

pub struct Daemon<'a> {
    fixture: &'a Fixture,
    pub process: Child,
}

impl Fixture {
    /// A command to which the test's cgroup is the root, and the only one.
    pub fn in_cgroup_namespace(
        &self,
        argv: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Command {
        self.command(
            action::argv(enter_cgroup_namespace)
                .into_iter()
                .chain(argv.into_iter().map(Into::into)),
        )
    }

    /// Selects the cgroups in `boxes`, unless the arguments select something.
    pub fn daemon_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.in_cgroup_namespace([env_path("E2E_SANDTRAIL")]);
        command.arg("daemon").args(if arguments.is_empty() {
            &["--cgroup", "boxes/*"]
        } else {
            arguments
        });
        command
    }

    pub fn start_daemon(&self, arguments: &[&str]) -> Daemon<'_> {
        Daemon::start(self, self.daemon_command(arguments))
    }

    /// A shell in the cgroup `boxes/NAME`, which is made for it.
    pub fn sandbox_shell(&self, name: &str, script: &str) -> Command {
        let cgroup = self.cgroup.join("boxes").join(name);
        fs::create_dir_all(&cgroup).unwrap();
        self.command([
            "sh",
            "-c",
            &format!(
                "echo 0 > {}/cgroup.procs; exec sh -c \"$0\"",
                cgroup.display()
            ),
            script,
        ])
    }

    pub fn remove_sandbox(&self, name: &str) {
        let cgroup = self.cgroup.join("boxes").join(name);
        fs::write(cgroup.join("cgroup.kill"), "1").unwrap();
        wait_until("the cgroup to empty", || fs::remove_dir(&cgroup).is_ok());
    }

    #[track_caller]
    pub fn wait_for_state(&self, name: &str, state: &str) {
        let is_wanted = |sandbox: &Value| sandbox["name"] == name && sandbox["state"] == state;
        wait_until(&format!("{name} to be {state}"), || {
            self.query(&["sandboxes"]).iter().any(is_wanted)
        });
    }

    /// Every event of a sandbox, once it has stopped.
    #[track_caller]
    pub fn stopped_trail(&self, name: &str) -> Trail {
        self.wait_for_state(name, "stopped");
        Trail::new(self.query(&["events", "--all", name]), &self.work_dir)
    }

    pub fn sandbox_names(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .query(&["sandboxes"])
            .iter()
            .map(|sandbox| super::field_text(sandbox, "name"))
            .collect();
        names.sort();
        names
    }
}

impl<'a> Daemon<'a> {
    /// Returns once the daemon answers `status`, whether or not it is ready.
    pub fn start(fixture: &'a Fixture, mut command: Command) -> Daemon<'a> {
        let log = File::options()
            .create(true)
            .append(true)
            .open(fixture.work_dir.with_file_name("daemon.log"))
            .unwrap();
        let mut daemon = Daemon {
            fixture,
            process: command.stderr(log).spawn().unwrap(),
        };
        wait_until("the daemon to answer", || {
            assert_eq!(daemon.process.try_wait().unwrap(), None);
            daemon.status()["pid"].is_u64()
        });
        daemon
    }

    pub fn status(&self) -> Value {
        let output = self
            .fixture
            .sandtrail(&["status", "--json"])
            .output()
            .unwrap();
        let status: Value = serde_json::from_str(&stdout(&output)).unwrap();
        assert_eq!(status["ready"], output.status.success());
        status
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.fixture.work_dir.with_file_name("daemon.log")).unwrap()
    }

    pub fn signal(&self, number: i32) {
        send_signal(self.process.id().into(), number);
    }

    /// Pauses the daemon until half a second after `start` has returned. The control socket is
    /// removed, as it is absent in a container, so that a sender cannot wait on that.
    pub fn pause_during<T>(&self, start: impl FnOnce() -> T) -> T {
        fs::remove_file(self.fixture.data_dir.join("sockets/control.sock")).unwrap();
        self.signal(libc::SIGSTOP);
        let started = start();
        std::thread::sleep(std::time::Duration::from_millis(500));
        self.signal(libc::SIGCONT);
        started
    }

    pub fn stop(mut self) {
        self.signal(libc::SIGTERM);
        assert!(self.process.wait().unwrap().success());
    }

    pub fn descriptor_count(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.process.id()))
            .unwrap()
            .count()
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemon said:\n{}", self.log());
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
