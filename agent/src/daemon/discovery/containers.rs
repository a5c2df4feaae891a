//! Acting on what container runtimes report: their connections, and containers' starts and stops.

use std::path::Path;
use std::time::Instant;

use super::decide::sandbox_of_container;
use super::{Discovery, runtime_part};
use crate::collector::Collector;
use crate::daemon::registry::SandboxRegistry;
use crate::daemon::runtime::{self, ContainerInfo, RuntimeUpdate};
use crate::daemon::selectors;
use crate::event::Event;
use crate::sandbox::cgroups;

impl Discovery {
    pub fn handle_runtime_update(
        &mut self,
        socket: &Path,
        update: RuntimeUpdate,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        let Some(runtime) = self.runtimes.get_mut(socket) else {
            return;
        };
        let state = match update {
            RuntimeUpdate::Container(container) => {
                return self.update_container(*container, registry, collector);
            }
            RuntimeUpdate::Connected => Ok(()),
            RuntimeUpdate::Disconnected(reason) => Err(reason),
        };
        let earlier = runtime.state.replace(state.clone());
        let is_stopped = state
            .as_ref()
            .is_err_and(|reason| reason == runtime::STOPPED);
        let is_absent = earlier.is_none()
            && self.selectors.are_sockets_default
            && (is_stopped || !socket.exists());
        if earlier
            .as_ref()
            .is_none_or(|earlier| earlier.is_ok() != state.is_ok())
            && !is_absent
        {
            let part = runtime_part(socket);
            let error = state.err();
            match &error {
                Some(error) => log::warn!("{part}: {error}; trying again until it answers"),
                None => log::info!("{part}: connected"),
            }
            if earlier.is_some() || error.is_some() {
                registry.broadcast(
                    &Event::health(collector.clock.now(), &part, error),
                    collector,
                );
            }
        }
        if self.wants_scan {
            self.scan(registry, collector);
        }
    }

    fn update_container(
        &mut self,
        container: ContainerInfo,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        if !self.has_probes {
            if let Some(since) = container.started
                && self.selectors.matches_labels(&container.labels)
            {
                let found =
                    sandbox_of_container(&container, format!("container:{}", container.id), false);
                registry.record_container(&container.id, found, since, collector);
            }
            if !container.is_running {
                registry.end_container(&container.id, collector);
            }
            return;
        }
        if self.selectors.wants_defaults() && self.pods.update_cluster(&container) {
            log::info!("recording the sandboxes in {}", container.name);
            self.wants_scan = true;
        }
        let is_its_cgroup = |folder: &Path| selectors::container_id(folder) == Some(&container.id);
        let candidates: Vec<u32> = self
            .candidates
            .iter()
            .filter(|(_, held)| is_its_cgroup(&held.folder))
            .map(|(token, _)| *token)
            .collect();
        let recorded = registry
            .cgroups()
            .find(|(_, folder)| is_its_cgroup(folder))
            .map(|(token, folder)| (token, folder.to_owned()));
        let was_running = self
            .containers
            .get(&container.id)
            .is_some_and(|known| known.is_running);
        match recorded {
            // A runtime can leave the cgroup of a dead container behind.
            Some((token, folder))
                if was_running && !container.is_running && cgroups::members(&folder).is_empty() =>
            {
                registry.end_cgroup(token, collector);
                self.missed.insert(token, ());
            }
            None if container.is_running && candidates.is_empty() => {
                self.wants_scan |= self.selectors.matches_labels(&container.labels)
            }
            _ => {}
        }
        self.containers.insert(container.id.clone(), container);
        for token in candidates {
            self.review(token, registry, collector);
        }
    }

    /// Ends the cgroups that a runtime left behind, of containers that stopped before it reported
    /// their start. A container that is about to start is empty too, so it must be empty in two
    /// sweeps.
    pub(super) fn sweep(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        let is_left_empty = |folder: &Path| {
            let container = selectors::container_id(folder).and_then(|id| self.containers.get(id));
            container.is_some_and(|container| !container.is_running)
                && cgroups::members(folder).is_empty()
        };
        let empty_cgroups: Vec<_> = registry
            .cgroups()
            .filter(|(_, folder)| is_left_empty(folder))
            .map(|(token, _)| token)
            .collect();
        for token in empty_cgroups
            .iter()
            .filter(|token| self.empty_cgroups.contains(token))
        {
            registry.end_cgroup(*token, collector);
            self.missed.insert(*token, ());
        }
        self.swept = Instant::now();
        self.empty_cgroups = empty_cgroups;
    }
}
