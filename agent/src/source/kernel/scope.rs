//! The maps that say which cgroups are recorded, and what each sandbox has lost.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use sandtrail_common::kernel::{DiscoveryConfig, LossCounters, NamePrefix, SandboxCounters, token};
use zerocopy::{FromZeros, transmute};

use crate::sandbox::cgroups;

const ONLY_IF_ABSENT: u64 = 1;

pub struct ScopeMaps {
    cgroups: HashMap<MapData, u64, u32>,
    members: HashMap<MapData, u32, u32>,
    counters: HashMap<MapData, u32, [u8; size_of::<SandboxCounters>()]>,
    lost: Array<MapData, u64>,
    discovery: Array<MapData, [u8; size_of::<DiscoveryConfig>()]>,
    /// If not, the collector's pids differ from those that the probes use as keys.
    in_initial_pid_namespace: bool,
}

impl ScopeMaps {
    pub(super) fn take_from(ebpf: &mut Ebpf, in_initial_pid_namespace: bool) -> Result<ScopeMaps> {
        let mut take = |name: &str| {
            ebpf.take_map(name)
                .with_context(|| format!("the probes have no map {name}"))
        };
        Ok(ScopeMaps {
            cgroups: take("SCOPE")?.try_into()?,
            members: take("MEMBERS")?.try_into()?,
            counters: take("COUNTERS")?.try_into()?,
            lost: take("LOST")?.try_into()?,
            discovery: take("DISCOVERY")?.try_into()?,
            in_initial_pid_namespace,
        })
    }

    /// Starts recording a cgroup and its descendants, except other sandboxes. Returns its token,
    /// and how many of the cgroups there was no room for.
    pub fn enrol(&mut self, folder: &Path) -> Result<(u32, u64)> {
        let sandbox = token(std::fs::metadata(folder)?.ino());
        let _ = self
            .counters
            .insert(sandbox, [0; size_of::<SandboxCounters>()], ONLY_IF_ABSENT);
        self.losses(sandbox)
            .context("more sandboxes are running than the probes can keep apart")?;
        let refused = enrol_subtree(folder, sandbox, |id| {
            // One that belongs to a sandbox already keeps it.
            let _ = self.cgroups.insert(id, sandbox, ONLY_IF_ABSENT);
            self.sandbox_of(id)
        });
        Ok((sandbox, refused))
    }

    /// Stops recording a sandbox. Those of its cgroups that have been removed are forgotten
    /// already.
    pub fn remove(&mut self, sandbox: u32, folder: Option<&Path>) {
        if let Some(folder) = folder {
            cgroups::walk(folder, |_, id| {
                self.sandbox_of(id) == Some(sandbox) && self.cgroups.remove(&id).is_ok()
            });
        } else {
            let ids: Vec<u64> = self
                .cgroups
                .iter()
                .flatten()
                .filter(|(_, of)| *of == sandbox)
                .map(|(id, _)| id)
                .collect();
            for id in &ids {
                let _ = self.cgroups.remove(id);
            }
        }
        let _ = self.counters.remove(&sandbox);
    }

    pub fn sandbox_of(&self, cgroup_id: u64) -> Option<u32> {
        self.cgroups.get(&cgroup_id, 0).ok()
    }

    /// The tokens of all enrolled sandboxes.
    pub fn sandboxes(&self) -> Vec<u32> {
        self.counters.keys().flatten().collect()
    }

    /// Registers a process that was running before enrolment, so that the probes notice if it
    /// leaves. Returns false if there was no room for it.
    #[must_use]
    pub fn add_member(&mut self, pid: u32, sandbox: u32) -> bool {
        !self.in_initial_pid_namespace || self.members.insert(pid, sandbox, 0).is_ok()
    }

    /// Everything that a sandbox has lost so far.
    pub fn losses(&self, sandbox: u32) -> Option<LossCounters> {
        let counters: SandboxCounters = transmute!(self.counters.get(&sandbox, 0).ok()?);
        Some(counters.losses)
    }

    /// The losses of all sandboxes that there have ever been.
    pub fn total_losses(&self) -> u64 {
        self.lost.get(&0, 0).unwrap_or_default()
    }

    /// Makes the probes enrol new cgroups beneath `root`: those of containers, and those that match
    /// one of `globs`, each given as the literal prefixes of its components.
    pub fn enable_discovery(
        &mut self,
        root: &Path,
        containers: bool,
        globs: &[Vec<&str>],
    ) -> Result<()> {
        let mut discovery = DiscoveryConfig::new_zeroed();
        discovery.root = std::fs::metadata(root)?.ino();
        discovery.containers = containers.into();
        for (filter, prefixes) in discovery.globs.iter_mut().zip(globs) {
            filter.depth = prefixes.len() as u64;
            for (prefix, text) in filter.prefixes.iter_mut().zip(prefixes.iter().rev()) {
                *prefix = NamePrefix::new(text);
            }
        }
        let bytes: [u8; size_of::<DiscoveryConfig>()] = transmute!(discovery);
        Ok(self.discovery.set(0, bytes, 0)?)
    }
}

/// Passes each cgroup's id to `insert`, which returns the sandbox that the cgroup then belongs to.
/// Returns how many were left without one.
fn enrol_subtree(top: &Path, sandbox: u32, mut insert: impl FnMut(u64) -> Option<u32>) -> u64 {
    let mut refused = 0;
    // Each is enrolled before its children are listed, so the probes catch those that the listing
    // misses.
    cgroups::walk(top, |folder, id| {
        let owner = insert(id);
        // The probes forget a cgroup that is removed meanwhile, which is no loss.
        if owner.is_none() && folder.exists() {
            refused += 1;
        }
        owner == Some(sandbox)
    });
    refused
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroups_that_do_not_fit_are_counted_and_those_of_other_sandboxes_are_not() {
        let top = tempfile::tempdir().unwrap();
        for name in ["a", "b", "c", "d"] {
            std::fs::create_dir(top.path().join(name)).unwrap();
        }
        let mut owners = [Some(1), Some(1), Some(2), None, None].into_iter();
        assert_eq!(enrol_subtree(top.path(), 1, |_| owners.next().unwrap()), 2);
    }
}
