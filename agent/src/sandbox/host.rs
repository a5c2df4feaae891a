//! What recording from the kernel needs, and whether this host and this process have it.

use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{capabilities, cgroups};
use crate::event::MissingCoverage;

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";
/// What is not seen in logs-only mode.
pub const KERNEL_EVENTS: &str = "processes, files and connections";

pub const WRITABLE_CGROUP: &str = "a writable cgroup";

pub struct HostRequirement {
    pub name: &'static str,
    /// Whether running as root would meet it.
    pub is_met_by_root: bool,
    pub missing: Option<MissingCoverage>,
}

/// The requirements, in the order in which to fix them. The run would be beneath the cgroup of the
/// process `cgroup_of`.
pub fn requirements(cgroup_of: u32) -> Vec<HostRequirement> {
    let need = |name, is_privilege, is_met: bool, reason: &str, fix: String| {
        let missing = if is_met {
            None
        } else {
            Some(missing_kernel_events(reason.to_owned(), Some(fix)))
        };
        HostRequirement {
            name,
            is_met_by_root: is_privilege,
            missing,
        }
    };
    if cfg!(not(target_os = "linux")) {
        let fix = "run the agent in a Linux container or VM, with sandtrail there".into();
        return vec![need(
            "Linux",
            false,
            false,
            "the probes are for Linux only",
            fix,
        )];
    }
    let cgroup = cgroups::folder_of(cgroup_of);
    let is_writable =
        |folder: &Path| faccessat(AT_FDCWD, folder, AccessFlags::W_OK, AtFlags::AT_EACCESS).is_ok();
    let is_root = nix::unistd::geteuid().is_root();
    let has_cgroup = cgroup.as_ref().map_or(true, |folder| is_writable(folder));
    let scope = "`systemd-run --user --scope sandtrail run …`";
    let capability_fix = if has_cgroup || is_root {
        capability_fix()
    } else {
        format!("{} and then {scope}", capability_fix())
    };
    let cgroup_fix = if is_root {
        let folder = cgroup.as_deref().unwrap_or(Path::new(""));
        format!("`mount -o remount,rw {}`", folder.display())
    } else if has_sudo() {
        format!("{}, or {scope}", with_sudo("run …"))
    } else {
        scope.to_owned()
    };
    vec![
        need(
            "probes in this build",
            false,
            cfg!(probes),
            "this build has no probes",
            "build it with the default features: `cargo build --release`".into(),
        ),
        need(
            "kernel type information (BTF)",
            false,
            std::fs::metadata(BTF_PATH).is_ok_and(|btf| btf.len() > 0),
            "the kernel has no BTF",
            "boot a kernel built with CONFIG_DEBUG_INFO_BTF, such as Debian's: \
             `sudo apt install linux-image-amd64`"
                .into(),
        ),
        need(
            "cgroup v2",
            false,
            cgroup.is_ok(),
            "cgroup v2 is not mounted",
            "`sudo mkdir -p /run/cgroup2 && sudo mount -t cgroup2 none /run/cgroup2`".into(),
        ),
        need(
            "CAP_BPF and CAP_PERFMON",
            true,
            capabilities::may_trace(),
            "CAP_BPF or CAP_PERFMON is missing",
            capability_fix,
        ),
        need(
            WRITABLE_CGROUP,
            true,
            has_cgroup,
            "the caller's cgroup is not writable",
            cgroup_fix,
        ),
    ]
}

pub fn name() -> String {
    // In a pod, the host's name is the pod's.
    if let Ok(name) = std::env::var("SANDTRAIL_HOST")
        && !name.is_empty()
    {
        return name;
    }
    nix::unistd::gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub fn missing_kernel_events(reason: String, fix: Option<String>) -> MissingCoverage {
    MissingCoverage {
        what: KERNEL_EVENTS.into(),
        reason,
        fix,
    }
}

pub fn capability_fix() -> String {
    if nix::unistd::geteuid().is_root() {
        return "grant them to this container or service: \
                `--cap-add BPF --cap-add PERFMON --cap-add NET_ADMIN`"
            .into();
    }
    let program = std::env::current_exe().unwrap_or_else(|_| "sandtrail".into());
    let setcap = format!(
        "setcap cap_bpf,cap_perfmon,cap_net_admin+ep {}",
        program.display()
    );
    if has_sudo() {
        format!("{}, or `sudo {setcap}`", with_sudo("run …"))
    } else {
        format!("ask an administrator to start sandtrail's daemon, or to run `{setcap}`")
    }
}

pub fn has_sudo() -> bool {
    let folders = std::env::var_os("PATH").unwrap_or("/usr/bin".into());
    std::env::split_paths(&folders).any(|folder| folder.join("sudo").is_file())
}

/// A command to suggest. It gives the full path if sandtrail is not on sudo's own PATH.
pub fn with_sudo(arguments: &str) -> String {
    let is_off_its_path = |program: &PathBuf| {
        !program.starts_with("/usr/bin") && !program.starts_with("/usr/local/bin")
    };
    let program = std::env::current_exe()
        .ok()
        .filter(is_off_its_path)
        .unwrap_or_else(|| "sandtrail".into());
    format!("`sudo {} {arguments}`", program.display())
}

/// Raises the limit on open descriptors as far as is allowed, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    // macOS has no hard limit, and refuses a soft one above this.
    let most = if cfg!(target_os = "macos") {
        Some(10_240)
    } else {
        limit.maximum
    };
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most,
            ..limit
        },
    );
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
