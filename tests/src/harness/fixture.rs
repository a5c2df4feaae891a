//! The fixture that each test gets: a temporary folder, a cgroup, and commands that run in them.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{PATH, RunExt, Trail, action, env_path, stdout, wait_until};

pub const NOBODY: u32 = 65534;

pub struct Fixture {
    root: TempDir,
    /// The working folder of every command.
    pub work_dir: PathBuf,
    pub data_dir: PathBuf,
    /// Every command starts in here.
    pub cgroup: PathBuf,
}

pub fn own_cgroup() -> Option<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
    let mount = mounts
        .lines()
        .find(|line| line.contains(" cgroup2 "))?
        .split(' ')
        .nth(1)?;
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    Some(
        Path::new(mount).join(
            memberships
                .lines()
                .find_map(|line| line.strip_prefix("0::/"))?,
        ),
    )
}

impl Fixture {
    pub fn new() -> Fixture {
        let root = tempfile::Builder::new()
            .prefix("e2e-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        let work_dir = root.path().join("work");
        let data_dir = root.path().join("data");
        fs::create_dir(&work_dir).unwrap();
        fs::set_permissions(&work_dir, Permissions::from_mode(0o777)).unwrap();
        let cgroup = own_cgroup().unwrap().join(root.path().file_name().unwrap());
        fs::create_dir(&cgroup).unwrap();
        Fixture {
            root,
            work_dir,
            data_dir,
            cgroup,
        }
    }

    pub fn path(&self, name: &str) -> String {
        self.work_dir.join(name).display().to_string()
    }

    /// A file in the working folder. One that is absent reads as empty.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.work_dir.join(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.work_dir.join(name), text).unwrap();
    }

    pub fn append(&self, name: &str, text: &str) {
        File::options()
            .create(true)
            .append(true)
            .open(self.work_dir.join(name))
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    /// Waits until a file ends with a newline, and returns its trimmed text.
    pub fn wait_for_file(&self, name: &str) -> String {
        wait_until(name, || self.read(name).ends_with('\n'));
        self.read(name).trim().to_owned()
    }

    /// A copy of the binary that any user can run.
    pub fn public_sandtrail(&self) -> String {
        let copy = self.root.path().join("sandtrail");
        if !copy.exists() {
            // `cp` writes the copy. If this process did, a fork by another test could inherit the
            // open file, and running it would fail with ETXTBSY.
            Command::new("cp")
                .arg(env_path("E2E_SANDTRAIL"))
                .arg(&copy)
                .assert_success();
        }
        copy.display().to_string()
    }

    /// A command with a clean environment, which starts in the test's cgroup and working folder.
    pub fn command(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut argv = argv.into_iter();
        let mut command = Command::new(argv.next().unwrap());
        command
            .args(argv)
            .current_dir(&self.work_dir)
            .stdin(Stdio::null())
            .env_clear();
        command
            .env("PATH", PATH)
            .env("HOME", &self.work_dir)
            .env("SANDTRAIL", env_path("E2E_SANDTRAIL"));
        command
            .env("SANDTRAIL_DATA_DIR", &self.data_dir)
            .env("CGROUP", &self.cgroup);
        let cgroup_procs = File::options()
            .write(true)
            .open(self.cgroup.join("cgroup.procs"))
            .unwrap();
        // SAFETY: one write, which is async-signal-safe.
        unsafe { command.pre_exec(move || (&cgroup_procs).write_all(b"0")) };
        command
    }

    pub fn sandtrail(&self, arguments: &[&str]) -> Command {
        let mut command = self.command([env_path("E2E_SANDTRAIL")]);
        command.args(arguments);
        command
    }

    /// `sandtrail run OPTIONS -- sh -c SCRIPT`.
    pub fn run_script(&self, options: &[&str], script: &str) -> Command {
        self.sandtrail(&[&["run"], options, &["--", "sh", "-c", script]].concat())
    }

    /// Records an action, which must succeed.
    #[track_caller]
    pub fn record(&self, action: fn()) -> Trail {
        self.sandtrail(&["run", "--require-kernel", "--wait", "--"])
            .args(action::argv(action))
            .assert_success();
        self.latest_trail()
    }

    /// Every event of the newest sandbox.
    #[track_caller]
    pub fn latest_trail(&self) -> Trail {
        Trail::new(self.query(&["events", "--all"]), &self.work_dir)
    }

    /// Runs a sandtrail command with `--json`, and parses each line that it prints.
    #[track_caller]
    pub fn query(&self, arguments: &[&str]) -> Vec<Value> {
        let output = self.sandtrail(arguments).arg("--json").assert_success();
        stdout(&output)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The cgroups that runs have made, and not removed.
    pub fn run_cgroups(&self) -> Vec<PathBuf> {
        subdirectories(&self.cgroup)
            .into_iter()
            .filter(|path| {
                path.file_name()
                    .unwrap()
                    .to_string_lossy()
                    .starts_with("sandtrail-")
            })
            .collect()
    }

    /// The pid of the only run's collector, which its cgroup is named after.
    pub fn collector_pid(&self) -> i64 {
        self.run_cgroups()[0]
            .to_string_lossy()
            .rsplit('-')
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    }
}

fn subdirectories(parent: &Path) -> Vec<PathBuf> {
    fs::read_dir(parent)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
        .collect()
}

impl Drop for Fixture {
    fn drop(&mut self) {
        fn remove(cgroup: &Path) -> bool {
            subdirectories(cgroup).iter().all(|child| remove(child))
                && fs::remove_dir(cgroup).is_ok()
        }
        let _ = fs::write(self.cgroup.join("cgroup.kill"), "1");
        wait_until("the test's cgroup to empty", || remove(&self.cgroup));
    }
}
