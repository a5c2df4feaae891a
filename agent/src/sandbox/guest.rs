//! Guests that have a kernel of their own, and are opaque to the host's probes.

use crate::event::{Event, Kind, MissingCoverage};

/// Parts of the names of such runtimes, and of the programs that they run.
const VM_RUNTIME_MARKERS: &[&str] = &[
    "cloud-hypervisor",
    "firecracker",
    "gvisor",
    "kata-",
    ".kata",
    "krun",
    "qemu-kvm",
    "qemu-system",
    "runsc",
];

impl MissingCoverage {
    /// What is not seen of a sandbox that `runtime` runs.
    pub fn for_runtime(runtime: &str) -> Option<MissingCoverage> {
        let has_own_kernel = runtime == "kata"
            || VM_RUNTIME_MARKERS
                .iter()
                .any(|marker| runtime.contains(marker));
        if has_own_kernel {
            Some(opaque(runtime))
        } else {
            None
        }
    }

    /// What is not seen of a sandbox in which this happens.
    pub fn from_event(event: &Event) -> Option<MissingCoverage> {
        let is_kvm = || {
            event
                .file
                .as_ref()
                .is_some_and(|file| &*file.path == "/dev/kvm" && event.error.is_none())
        };
        match event.kind {
            Kind::ProcessExec | Kind::ProcessJoin if event.error.is_none() => {
                MissingCoverage::for_runtime(event.process.as_ref()?.name()?)
            }
            Kind::FileOpen if is_kvm() => Some(opaque("KVM")),
            _ => None,
        }
    }
}

fn opaque(runtime: &str) -> MissingCoverage {
    MissingCoverage {
        what: "what happens inside its guest".into(),
        reason: format!("it is opaque: {runtime} gives it a kernel of its own"),
        fix: Some("run sandtrail inside the guest".into()),
    }
}
