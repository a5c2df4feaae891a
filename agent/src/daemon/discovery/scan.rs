//! Going through all cgroups, for the sandboxes that were there before the daemon, or whose update
//! was lost.

use std::path::Path;
use std::time::Instant;

use foldhash::HashSet;
use sandtrail_common::kernel::token;

use super::decide::CgroupDecision;
use super::{Discovery, SCAN_INTERVAL_MIN};
use crate::collector::Collector;
use crate::daemon::registry::SandboxRegistry;
use crate::daemon::selectors::{self};
use crate::event::{Event, GapReason, Source};
use crate::sandbox::cgroups;

impl Discovery {
    pub(super) fn scan(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        self.has_unrecorded = false;
        self.read_pod_logs();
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
        // By its members, since in a cgroup namespace of its own the daemon cannot tell its path.
        let is_own = |folder: &Path| cgroups::members(folder).contains(&std::process::id());

        let (mut wanted, mut present) = (Vec::new(), HashSet::default());
        cgroups::walk(&registry.root, |folder, id| {
            let token = token(id);
            present.insert(token);
            // The update of a new one may still be in the ring. By the next scan it has come, or it
            // was lost.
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
                // Recording itself, the daemon would never be done.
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
        for (folder, found) in wanted {
            let now = collector.clock.now();
            match collector
                .kernel
                .as_mut()
                .map(|kernel| kernel.enrol(&folder))
            {
                Some(Ok(token)) => {
                    let is_late =
                        self.missed.take(&token).is_some() || self.unannounced.contains(&token);
                    match registry.record_cgroup(token, &folder, found, now, collector) {
                        Some(key) if is_late => collector.add_event(
                            key,
                            Event::gap(now, Source::Sandtrail, GapReason::FoundLate, None),
                        ),
                        Some(_) => {}
                        None => self.retry_later(token),
                    }
                }
                Some(Err(error)) if folder.exists() => {
                    log::warn!("cannot record {}: {error:#}", folder.display());
                    registry.error = Some(format!("a sandbox could not be recorded: {error:#}"));
                    if let Some(id) = cgroups::id(&folder) {
                        self.missed.insert(token(id), ());
                    }
                }
                _ => {}
            }
        }
        let vanished = registry
            .cgroups()
            .filter(|(token, folder)| is_current && !present.contains(token) && !folder.exists());
        vanished
            .map(|(token, _)| token)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|token| registry.end_cgroup(token, collector));
        (self.wants_scan, self.unannounced, self.scanned) =
            (!unknown_tokens.is_empty(), unknown_tokens, Instant::now());
    }
}
