//! The constants that fit the probes to the running kernel.

use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use sandtrail_common::kernel::{Member, ProbeSettings};

use super::btf::Btf;
use super::syscalls::Architecture;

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

pub fn settings(btf: &Btf, architecture: &Architecture, ring: RingConfig) -> Result<ProbeSettings> {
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
pub fn can_follow_io_uring(btf: &Btf) -> bool {
    btf.offset("io_kiocb.cmd") == Some(0) && btf.offset("io_kiocb.cqe.user_data").is_some()
}
