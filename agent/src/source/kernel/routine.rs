//! Which events are too ordinary to show unless asked for. They are stored all the same.

use std::sync::LazyLock;

use regex::Regex;

use crate::event::{Event, text};
use crate::source::socket;

/// Where systems keep their programs, libraries and settings.
const SYSTEM_FOLDERS: &[&str] = &[
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/opt",
    "/proc",
    "/run/systemd",
    "/sbin",
    "/snap",
    "/sys",
    "/usr",
    "/var/cache",
    "/var/lib/dpkg",
];

/// Where toolchains and package managers keep theirs, in any folder.
const TOOLCHAIN_PARTS: &[&str] = &[
    "/.bun/",
    "/.cargo/bin/",
    "/.cargo/registry/",
    "/.m2/repository/",
    "/.nvm/",
    "/.pyenv/",
    "/.rustup/",
    "/__pycache__/",
    "/go/pkg/mod/",
    "/lib/python",
    "/node_modules/",
    "/pyvenv.cfg",
    "/site-packages/",
];

/// Even a failed look-up of one of these deserves to be seen.
const SENSITIVE_PARTS: &[&str] = &[
    "/.aws",
    "/.azure",
    "/.docker/config.json",
    "/.git-credentials",
    "/.gnupg",
    "/.kube",
    "/.netrc",
    "/.npmrc",
    "/.pgpass",
    "/.pypirc",
    "/.ssh",
    "/.config/gcloud",
    "/.config/gh/",
    "/etc/gshadow",
    "/etc/kubernetes",
    "/etc/shadow",
    "/etc/ssh/ssh_host",
    "/etc/ssl/private",
    "/etc/sudoers",
    "/run/secrets",
];
const SENSITIVE_NAMES: &[&str] = &[
    ".env",
    "credentials",
    "credentials.json",
    "credentials.toml",
    "environ",
    "kcore",
    "mem",
];

/// Devices that keep nothing, so that writing to them changes nothing.
const SINKS: &[&str] = &["/dev/null", "/dev/ptmx", "/dev/tty", "/dev/zero", "/pipe:"];
/// Disks, where reading the device reads every file on it.
const DISKS: &[&str] = &[
    "/dev/dm-",
    "/dev/loop",
    "/dev/mmcblk",
    "/dev/nvme",
    "/dev/sd",
    "/dev/vd",
    "/dev/xvd",
];

static SENSITIVE: LazyLock<Option<Regex>> = LazyLock::new(|| any_of(SENSITIVE_PARTS));
static TOOLCHAIN: LazyLock<Option<Regex>> = LazyLock::new(|| any_of(TOOLCHAIN_PARTS));

/// One pass over a path, where a search for each part would be a tenth of the collector's work.
fn any_of(parts: &[&str]) -> Option<Regex> {
    Regex::new(
        &parts
            .iter()
            .map(|part| regex::escape(part))
            .collect::<Vec<_>>()
            .join("|"),
    )
    .ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    Sink,
    System,
    Ordinary,
    Sensitive,
}

impl Interest {
    pub fn of(path: &str) -> Interest {
        let (_, name) = text::split_path(path);
        let is_under = |folder: &&str| {
            path.strip_prefix(folder)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        if SINKS.contains(&path) || path.starts_with("/dev/pts/") {
            Interest::Sink
        } else if SENSITIVE.as_ref().is_none_or(|parts| parts.is_match(path))
            || SENSITIVE_NAMES.contains(&name)
            || name.starts_with(".env.")
            || name.ends_with(".key")
            || DISKS.iter().any(|disk| path.starts_with(disk))
        {
            Interest::Sensitive
        } else if path.starts_with("/dev/shm/") {
            Interest::Ordinary
        } else if SYSTEM_FOLDERS.iter().any(is_under)
            || TOOLCHAIN.as_ref().is_some_and(|parts| parts.is_match(path))
        {
            Interest::System
        } else {
            Interest::Ordinary
        }
    }

    pub fn is_routine(self, writes: bool, errno: i32) -> bool {
        let is_absent = matches!(errno, libc::ENOENT | libc::ENOTDIR);
        match self {
            Interest::Sink => true,
            Interest::System => !writes && (errno == 0 || is_absent),
            Interest::Ordinary => !writes && is_absent,
            Interest::Sensitive => false,
        }
    }
}

pub fn is_routine_socket(path: &str, connect: &Event) -> bool {
    // The C library tries its cache daemon before each look-up, and few systems run one.
    let is_absent_cache =
        connect.error.as_deref() == Some("ENOENT") && path.ends_with("/nscd/socket");
    let is_by_a_tap = connect
        .process
        .as_ref()
        .is_some_and(|process| process.name() == Some("sandtrail"));
    is_absent_cache || (is_by_a_tap && socket::is_collector_socket(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_routine_and_the_rest_is_not() {
        let cases = [
            ("/usr/lib/libc.so.6", false, 0, true),
            ("/usr/lib/libc.so.6", true, 0, false),
            ("/etc/hosts", false, libc::EACCES, false),
            ("/etc/shadow", false, 0, false),
            ("/etcetera/notes", false, 0, false),
            ("/proc/1/environ", false, 0, false),
            ("/dev/null", true, 0, true),
            ("/dev/vda", false, 0, false),
            ("/home/u/project/a.h", false, libc::ENOENT, true),
            ("/home/u/project/a.h", false, 0, false),
            ("/home/u/.aws/credentials", false, libc::ENOENT, false),
            ("/home/u/project/node_modules/x/index.js", false, 0, true),
            ("/opt/app/.env", false, 0, false),
        ];
        for (path, writes, errno, routine) in cases {
            assert_eq!(
                Interest::of(path).is_routine(writes, errno),
                routine,
                "{path} {writes} {errno}"
            );
        }
    }
}
