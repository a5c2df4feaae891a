//! Scanning all cgroups, for sandboxes that are older than the daemon or whose creation it missed.

use std::path::Path;
use std::time::Instant;

use foldhash::HashSet;
use sandtrail_common::kernel::token;

use super::decide::CgroupDecision;
use super::{Discovery, SCAN_INTERVAL_MIN};
use crate::collector::Collector;
use crate::daemon::registry::{FoundSandbox, SandboxRegistry};
use crate::daemon::selectors;
use crate::event::{Event, GapReason, Source};
use crate::sandbox::cgroups;

impl Discovery {
    pub(super) fn scan(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        self.has_unrecorded = false;
        self.read_pods();
        registry.packets.prune();
        let is_current = collector.drained_up_to >= collector.clock.now() - SCAN_INTERVAL_MIN;
        let Some(kernel) = &mut collector.kernel else {
            return;
        };
        let unknown_tokens: HashSet<u32> = kernel
            .scope()
            .sandboxes()
            .into_iter()
            .filter(|token| !kernel.has_token(*token))
            .collect();
        // Go by its members: in a cgroup namespace, the daemon cannot tell its own path.
        let is_own = |folder: &Path| cgroups::members(folder).contains(&std::process::id());

        let mut wanted = Vec::new();
        let mut present = HashSet::default();
        cgroups::walk(&registry.root, |folder, id| {
            let token = token(id);
            present.insert(token);
            // The record of a new cgroup may still be in the ring. By the next scan it has either
            // arrived or been lost.
            if kernel.has_token(token)
                || (unknown_tokens.contains(&token) && !self.unannounced.contains(&token))
            {
                return false;
            }
            let has_stopped = || {
                selectors::container_id(folder)
                    .and_then(|id| self.containers.get(id))
                    .is_some_and(|it| !it.is_running)
            };
            match self.decide(folder, token, registry) {
                // A daemon that recorded itself would make events without end.
                CgroupDecision::Keep(found) if !is_own(folder) && !has_stopped() => {
                    wanted.push((folder.to_owned(), *found))
                }
                _ => return true,
            }
            false
        });

        for stray in unknown_tokens.intersection(&self.unannounced) {
            if !wanted
                .iter()
                .any(|(folder, _)| cgroups::id(folder).map(token) == Some(*stray))
            {
                kernel.discard(*stray);
            }
        }
        // A pause container is wanted only once its pod is being recorded.
        let has_new_pod = wanted.iter().any(|(_, found)| {
            found.identity.starts_with("pod:") && !registry.is_recording(&found.identity)
        });
        for (folder, found) in wanted {
            self.record_existing(&folder, found, registry, collector);
        }
        self.describe_containers(registry, collector);
        // While the ring has a backlog, the last records of a removed cgroup may still be in it.
        if is_current {
            let vanished: Vec<_> = registry
                .cgroups()
                .filter(|(token, folder)| !present.contains(token) && !folder.exists())
                .map(|(token, _)| token)
                .collect();
            for token in vanished {
                registry.end_cgroup(token, collector);
            }
        }
        self.early_taps
            .retain(|token, _| unknown_tokens.contains(token));
        self.wants_scan = has_new_pod || !unknown_tokens.is_empty();
        self.unannounced = unknown_tokens;
        self.scanned = Instant::now();
    }

    /// Enrols and records a cgroup that a scan has found, with a gap if its start was missed.
    fn record_existing(
        &mut self,
        folder: &Path,
        found: FoundSandbox,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        let now = collector.clock.now();
        let Some(kernel) = &mut collector.kernel else {
            return;
        };
        match kernel.enrol(folder) {
            Ok(token) => {
                let is_late =
                    self.missed.remove(&token).is_some() || self.unannounced.contains(&token);
                let is_late = is_late && !found.is_pause;
                let Some(key) = registry.record_cgroup(token, folder, found, now, collector) else {
                    self.retry_later(token);
                    return;
                };
                if is_late {
                    let gap = Event::gap(now, Source::Sandtrail, GapReason::FoundLate, None);
                    collector.add_event(key, gap);
                }
                if let Some(taps) = self.early_taps.remove(&token) {
                    taps.hand_over(key, collector);
                }
            }
            Err(error) if folder.exists() => {
                log::warn!("cannot record {}: {error:#}", folder.display());
                registry.error = Some(format!("a sandbox could not be recorded: {error:#}"));
                if let Some(id) = cgroups::id(folder) {
                    self.missed.insert(token(id), ());
                }
            }
            // It was removed during the scan.
            Err(_) => {}
        }
    }
}
