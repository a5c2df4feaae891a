//! Kinds of path: the system's own files, credentials, and files that are run later.

mod credentials;
pub mod folders;
pub mod links;
mod startup;

use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

pub use self::credentials::Credential;
pub use self::startup::StartupFile;
use crate::event::text::{file_name, split_path};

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
/// Where package managers unpack other people's code, in any folder.
const PACKAGE_PARTS: &[&str] = &[
    "/.cargo/registry/",
    "/dist-packages/",
    "/go/pkg/mod/",
    "/node_modules/",
    "/site-packages/",
];
/// Where toolchains keep their own files, in any folder.
const TOOLCHAIN_PARTS: &[&str] = &[
    "/.bun/",
    "/.cargo/bin/",
    "/.m2/repository/",
    "/.nvm/",
    "/.pyenv/",
    "/.rustup/",
    "/__pycache__/",
    "/lib/python",
    "/pyvenv.cfg",
];
/// Files that give away the memory or the environment of a process.
const MEMORY_NAMES: &[&str] = &["environ", "kcore", "mem"];
/// Devices that keep nothing, so that writing to them changes nothing.
const SINKS: &[&str] = &["/dev/null", "/dev/ptmx", "/dev/tty", "/dev/zero", "/pipe:"];
/// Reading a disk's device reads every file on it.
const DISKS: &[&str] = &[
    "/dev/dm-",
    "/dev/loop",
    "/dev/mmcblk",
    "/dev/nvme",
    "/dev/sd",
    "/dev/vd",
    "/dev/xvd",
];

static PACKAGES: LazyLock<Regex> = LazyLock::new(|| any_of(&[PACKAGE_PARTS]));
static TOOLCHAINS: LazyLock<Regex> = LazyLock::new(|| any_of(&[PACKAGE_PARTS, TOOLCHAIN_PARTS]));

/// One pass over a path. A search for each part would be a tenth of the collector's work.
fn any_of(lists: &[&[&str]]) -> Regex {
    let parts: Vec<_> = lists.concat().into_iter().map(regex::escape).collect();
    Regex::new(&parts.join("|")).expect("a few escaped constants make a valid pattern")
}

/// How much attention a path deserves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathClass {
    /// A device that keeps nothing.
    Sink,
    /// A file of the system or of a toolchain.
    System,
    Ordinary,
    /// It may hold a secret, so even a failed look-up of it is shown.
    Sensitive,
}

impl PathClass {
    pub fn of(path: &str) -> PathClass {
        if SINKS.contains(&path) || path.starts_with("/dev/pts/") {
            PathClass::Sink
        } else if is_sensitive(path) {
            PathClass::Sensitive
        } else if is_system(path) {
            PathClass::System
        } else {
            PathClass::Ordinary
        }
    }

    /// Whether an open is too ordinary to show unless asked for. It is stored all the same.
    pub fn is_routine(self, writes: bool, errno: i32) -> bool {
        let is_absent = matches!(errno, libc::ENOENT | libc::ENOTDIR);
        match self {
            PathClass::Sink => true,
            PathClass::System => !writes && (errno == 0 || is_absent),
            PathClass::Ordinary => !writes && is_absent,
            PathClass::Sensitive => false,
        }
    }
}

/// The outermost folder of packages or of a toolchain that a path is in.
pub fn toolchain_folder(path: &str) -> Option<&str> {
    let found = TOOLCHAINS.find(path)?;
    let rest = path[found.end() - 1..].find('/')?;
    Some(&path[..found.end() - 1 + rest])
}

/// The folder of the system's own files that a path is in.
pub fn system_folder(path: &str) -> Option<&'static str> {
    SYSTEM_FOLDERS
        .iter()
        .copied()
        .find(|folder| is_within(path, folder))
}

/// A path, and then each folder above it but the root.
pub fn with_folders(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |it| Some(split_path(it).0)).take_while(|it| !it.is_empty())
}

fn is_sensitive(path: &str) -> bool {
    credentials::may_hold_secrets(path)
        || MEMORY_NAMES.contains(&file_name(path))
        || (path.starts_with("/dev/") && DISKS.iter().any(|disk| path.starts_with(disk)))
}

fn is_system(path: &str) -> bool {
    if path.starts_with("/dev/shm/") {
        return false;
    }
    SYSTEM_FOLDERS.iter().any(|folder| is_within(path, folder)) || TOOLCHAINS.is_match(path)
}

/// Whether a path is `folder`, or lies beneath it.
pub fn is_within(path: &str, folder: &str) -> bool {
    // This one byte rules out most folders, and saves comparing them.
    matches!(path.as_bytes().get(folder.len()), None | Some(b'/')) && path.starts_with(folder)
}

/// Whether a path is in somebody else's package, where test keys and sample settings are common.
pub fn is_vendored(path: &str) -> bool {
    PACKAGES.is_match(path) || path.starts_with("/usr/share/")
}

/// The path that `path` means to a process in `folder`, if no symbolic link is on the way.
pub fn resolve(folder: &str, path: &str) -> PathBuf {
    let mut resolved = PathBuf::from("/");
    for part in Path::new(folder).join(path).components() {
        match part {
            Component::Normal(name) => resolved.push(name),
            Component::ParentDir => _ = resolved.pop(),
            _ => {}
        }
    }
    resolved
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
            let found = PathClass::of(path).is_routine(writes, errno);
            assert_eq!(found, routine, "{path} {writes} {errno}");
        }
    }

    #[test]
    fn no_read_of_a_credential_is_routine_wherever_it_lies() {
        let names = [
            ".vault-token",
            "service-account.json",
            "id_rsa",
            ".my.cnf",
            "tls/server.p12",
        ];
        for folder in ["/root", "/usr/src/app", "/opt/app", "/etc"] {
            for name in names {
                let path = format!("{folder}/{name}");
                assert!(Credential::at(&path).is_some(), "{path}");
                assert!(!PathClass::of(&path).is_routine(false, 0), "{path}");
                assert!(
                    !PathClass::of(&path).is_routine(false, libc::ENOENT),
                    "{path}"
                );
            }
        }
    }
}
