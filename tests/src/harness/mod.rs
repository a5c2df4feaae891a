//! The test harness: registering tests, isolating the suite, and helpers that all tests share.

#[macro_use]
pub mod syscall;

pub mod action;
pub mod agent;
mod command;
pub mod daemon;
mod fixture;
pub mod guards;
pub mod http;
pub mod linux;
pub mod mcp;
pub mod podman;
pub mod rotel;
mod trail;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use command::{RunExt, stderr, stdout};
pub use fixture::{Fixture, NOBODY};
use libtest_mimic::Trial;
pub use trail::{Trail, field_text};

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The names that the suite's own `/etc/hosts` gives to 127.0.0.2.
pub const TEST_HOSTS: &str =
    "curl.test python.test node.test git.test pip.test one.test two.test denied.test";

/// The variable that names a folder of other projects' real logs, which cannot be committed here.
pub const SAMPLES: &str = "SANDTRAIL_SAMPLES";

/// Lists a module's tests. Each takes a [`Fixture`], and may name in brackets the programs that it
/// needs.
macro_rules! tests {
    ($($(#[$attribute:meta])* $test:ident $([$($need:literal),*])?,)+) => {
        #[allow(clippy::vec_init_then_push)]
        pub fn tests() -> Vec<libtest_mimic::Trial> {
            let mut trials = Vec::new();
            $(
                $(#[$attribute])*
                trials.push($crate::harness::trial(
                    module_path!(),
                    stringify!($test),
                    &[$($($need),*)?],
                    $test,
                ));
            )+
            trials
        }
    };
}

/// A test that cannot run here is reported as ignored, with the reason; in CI it fails.
pub fn trial(module: &str, name: &str, needs: &[&str], test: fn(&Fixture)) -> Trial {
    let name = format!("{}::{name}", module.trim_start_matches("e2e::"));
    let Some(missing) = missing_requirement(needs) else {
        return Trial::test(name, move || {
            test(&Fixture::new());
            Ok(())
        });
    };
    let is_required = std::env::var_os("CI").is_some() && missing != SAMPLES;
    let reason = format!("needs {missing}");
    Trial::test(format!("{name} ({reason})"), move || Err(reason.into()))
        .with_ignored_flag(!is_required)
}

/// The first thing that a test needs and this machine does not have. Each of `needs` is the name
/// of an environment variable or of a program.
fn missing_requirement<'a>(needs: &[&'a str]) -> Option<&'a str> {
    if !is_root() {
        return Some("root");
    }
    if !Path::new("/sys/kernel/btf/vmlinux").exists() {
        return Some("BTF");
    }
    if fixture::own_cgroup().is_none() {
        return Some("cgroup v2");
    }
    let is_installed = |name: &str| {
        PATH.split(':')
            .any(|folder| Path::new(folder).join(name).exists())
    };
    needs
        .iter()
        .copied()
        .find(|need| std::env::var_os(need).is_none() && !is_installed(need))
}

fn is_root() -> bool {
    // SAFETY: takes nothing.
    unsafe { libc::geteuid() == 0 }
}

/// Gives the suite a network with only loopback, and empty folders over sandtrail's default ones.
pub fn isolate() {
    // A suite that was started in the background inherits these as ignored.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    if is_root() {
        linux::unshare_network();
        linux::unshare_mounts();
        for folder in [
            "/var/lib",
            "/run/podman",
            "/run/sandtrail",
            "/etc/sandtrail",
        ]
        .into_iter()
        .filter(|folder| Path::new(folder).exists())
        {
            linux::mount("tmpfs", folder, "mode=755");
        }
        // No test may reach this machine's own Docker.
        if Path::new("/run/docker.sock").exists() {
            linux::bind_mount("/dev/null", "/run/docker.sock");
        }
        add_test_hosts();
    }
}

fn add_test_hosts() {
    // The guests have no such file, and their tests need none.
    let Ok(hosts) = std::fs::read_to_string("/etc/hosts") else {
        return;
    };
    let copy = "/var/lib/hosts";
    std::fs::write(copy, format!("{hosts}\n127.0.0.2 {TEST_HOSTS}\n")).unwrap();
    linux::bind_mount(copy, "/etc/hosts");
}

/// A path that `cargo xtask` passed in an environment variable.
pub fn env_path(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set; run `cargo xtask test`"))
        .into()
}

/// A file of `tests/programs`.
pub fn test_program(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("programs")
        .join(name)
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn send_signal(pid: i64, signal: i32) {
    assert!(pid.abs() > 1);
    sys!(SYS_kill, pid, signal);
}
