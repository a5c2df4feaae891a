//! The constants that fit the probes to the running kernel.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use sandtrail_common::kernel::{Member, ProbeSettings, SyscallTable};

use super::btf::Btf;
use super::direct_loads::DirectLoads;
use super::syscall_table;
use super::syscalls::Architecture;
use crate::sandbox::host;

/// The inode that Linux gives its initial PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

#[derive(Clone, Copy)]
pub struct RingConfig {
    /// A power of two.
    pub bytes: u32,
    /// Whether several sandboxes write to it.
    pub is_shared: bool,
}

impl RingConfig {
    pub const SMALLEST: RingConfig = RingConfig {
        bytes: 4096,
        is_shared: false,
    };
}

/// What the probes must be told about the running kernel.
pub struct KernelDescription {
    pub settings: ProbeSettings,
    pub syscalls: Box<SyscallTable>,
    pub direct_loads: Option<DirectLoads>,
    pub has_io_uring: bool,
    pub follows_io_uring: bool,
}

impl KernelDescription {
    pub fn read(ring: RingConfig, wants_direct_loads: bool) -> Result<KernelDescription> {
        let architecture =
            Architecture::of_this_machine().context("the probes run only on x86-64 and arm64")?;
        let types = std::fs::read(host::BTF_PATH)
            .with_context(|| format!("cannot read {}", host::BTF_PATH))?;
        let btf = Btf::parse(&types).with_context(|| format!("cannot use {}", host::BTF_PATH))?;
        let follows_io_uring = can_follow_io_uring(&btf);
        let direct_loads = DirectLoads::find(&btf).filter(|_| wants_direct_loads);
        Ok(KernelDescription {
            settings: ProbeSettings {
                direct_load_type: direct_loads.map_or(0, |ids| ids.type_id),
                ..settings(&btf, architecture, ring)?
            },
            syscalls: syscall_table::build(&btf, architecture, follows_io_uring)?,
            direct_loads,
            has_io_uring: btf.offset("io_kiocb").is_some(),
            follows_io_uring,
        })
    }
}

fn settings(btf: &Btf, architecture: &Architecture, ring: RingConfig) -> Result<ProbeSettings> {
    let mut settings = ProbeSettings::UNSET;
    let mut missing = Vec::new();
    for member in Member::ALL {
        match member.paths().iter().find_map(|path| btf.offset(path)) {
            Some(offset) => settings.offsets[*member as usize] = offset,
            None if is_optional(*member) => {}
            None => missing.push(member.paths()[0]),
        }
    }
    ensure!(
        missing.is_empty(),
        "this kernel's structures have no {}",
        missing.join(", ")
    );

    let namespace =
        std::fs::metadata("/proc/self/ns/pid").map_or(INITIAL_PID_NAMESPACE, |link| link.ino());
    settings.pid_namespace = if namespace == INITIAL_PID_NAMESPACE {
        0
    } else {
        namespace as u32
    };
    settings.compat_bit = architecture.compat_bit;
    // A shared ring keeps its last quarter for the sandboxes that are not flooding it.
    settings.high_water =
        if ring.is_shared { [4, 5, 6] } else { [6, 7, 8] }.map(|eighths| ring.bytes / 8 * eighths);
    settings.ring_order = ring.bytes.ilog2();
    settings.completion_by_pointer =
        (btf.tracepoint_arguments("io_uring_complete") == Some(3)).into();
    Ok(settings)
}

/// Members of features that a kernel can be built without. Reading an absent one gives zero.
fn is_optional(member: Member) -> bool {
    let path = member.paths()[0];
    [
        "io_kiocb.",
        "unix_",
        "sock_common.skc_v6_",
        "task_struct.seccomp",
    ]
    .iter()
    .any(|start| path.starts_with(start))
}

/// Whether requests are laid out as the io_uring probes expect, which they are from Linux 6.0.
fn can_follow_io_uring(btf: &Btf) -> bool {
    btf.offset("io_kiocb.cmd") == Some(0) && btf.offset("io_kiocb.cqe.user_data").is_some()
}
