//! Attaching the packet probes to cgroups, so that each packet is seen once.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::collector::Collector;
use crate::collector::kernel::PacketLinks;
use crate::event::MissingCoverage;
use crate::sandbox::cgroups;

pub struct PacketProbes {
    /// The folder of the root cgroup.
    root: PathBuf,
    /// By cgroup folder, with the cgroup's id. None is beneath another, which would see packets
    /// twice.
    links: BTreeMap<PathBuf, (Option<u64>, PacketLinks)>,
}

impl PacketProbes {
    pub fn new(root: PathBuf) -> PacketProbes {
        PacketProbes {
            root,
            links: BTreeMap::new(),
        }
    }

    pub fn are_attached_to(&self, folder: &Path) -> bool {
        folder.ancestors().any(|above| {
            self.links
                .get(above)
                .is_some_and(|(id, _)| cgroups::id(above) == *id)
        })
    }

    /// Attaches to the sandbox's parent, so that one pair of links serves all its children,
    /// including future ones. It never attaches to the root cgroup.
    pub fn attach_for_sandbox(
        &mut self,
        sandbox: &Path,
        collector: &mut Collector,
    ) -> Option<MissingCoverage> {
        self.attach(
            sandbox
                .parent()
                .filter(|parent| *parent != self.root)
                .unwrap_or(sandbox),
            collector,
        )
    }

    /// Attaches to a cgroup, unless it is covered already. On failure, returns the missing
    /// coverage.
    pub fn attach(&mut self, folder: &Path, collector: &mut Collector) -> Option<MissingCoverage> {
        if self.are_attached_to(folder) {
            return None;
        }
        self.prune();
        match collector.kernel.as_mut()?.watch_packets(folder) {
            Ok(links) => {
                self.links.retain(|other, _| !other.starts_with(folder));
                self.links
                    .insert(folder.to_owned(), (cgroups::id(folder), links));
                None
            }
            Err(missing) => Some(missing),
        }
    }

    /// Drops the links to cgroups that have been removed.
    pub fn prune(&mut self) {
        self.links
            .retain(|folder, (id, _)| cgroups::id(folder) == *id);
    }
}
