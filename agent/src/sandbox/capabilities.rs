//! Linux's capabilities, as far as recording needs them.

use rustix::thread::{CapabilitySet, capabilities, configure_capability_in_ambient_set};

pub fn may_trace() -> bool {
    has(CapabilitySet::BPF | CapabilitySet::PERFMON)
}

pub fn may_watch_packets() -> bool {
    has(CapabilitySet::NET_ADMIN)
}

/// Keeps the command from inheriting the capabilities that were granted for recording.
pub fn clear_ambient() {
    for capability in [
        CapabilitySet::BPF,
        CapabilitySet::PERFMON,
        CapabilitySet::NET_ADMIN,
    ] {
        let _ = configure_capability_in_ambient_set(capability, false);
    }
}

fn has(wanted: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|held| {
        held.effective.contains(wanted) || held.effective.contains(CapabilitySet::SYS_ADMIN)
    })
}
