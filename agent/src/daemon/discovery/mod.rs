//! Finding sandboxes. The probes enrol a likely cgroup as it is made; here it is named and kept, or
//! else discarded.

mod decide;
mod scan;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use self::decide::{CgroupDecision, sandbox_of_container};
use super::inbox::Inbox;
use super::kubernetes::{self, PodLog};
use super::registry::SandboxRegistry;
use super::runtime::{self, ContainerInfo, RuntimeUpdate, RuntimeWatcher};
use super::selectors::{self, Selectors};
use crate::collector::Collector;
use crate::event::{Event, Health, Time};
use crate::recent::Recent;
use crate::sandbox::cgroups;

/// How long a container's events are held for its name. A runtime that is away gets longer than its
/// longest backoff.
const NAME_TIMEOUT: Duration = Duration::from_secs(30);
const NAME_TIMEOUT_WHEN_DISCONNECTED: Duration = Duration::from_secs(120);
const SCAN_INTERVAL_MIN: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const SCAN_INTERVAL_MAX: Duration = Duration::from_secs(60);
const POD_LOGS_INTERVAL: Duration = Duration::from_millis(200);
const HELD_TAPS_MAX: usize = 4;

/// A cgroup that is being recorded, but only into memory.
struct PendingCgroup {
    folder: PathBuf,
    made: Time,
    is_removed: bool,
    taps: Vec<(UnixStream, u32)>,
}

struct WatchedRuntime {
    _watcher: RuntimeWatcher,
    /// `None` until the first attempt has ended.
    state: Option<Result<(), String>>,
}

pub struct Discovery {
    selectors: Selectors,
    runtimes: BTreeMap<PathBuf, WatchedRuntime>,
    containers: Recent<String, ContainerInfo>,
    pod_logs: Result<Vec<PodLog>, String>,
    candidates: HashMap<u32, PendingCgroup>,
    /// Tokens that the probes had at the last scan and we had not heard of.
    unannounced: HashSet<u32>,
    /// Cgroups that were made under our eyes and not recorded. If one is wanted after all, its
    /// trail has a gap.
    missed: Recent<u32, ()>,
    started: Time,
    scanned: Instant,
    logs_read: Instant,
    swept: Instant,
    /// The cgroups of stopped containers that were empty at the last sweep.
    empty_cgroups: Vec<u32>,
    wants_scan: bool,
    has_unrecorded: bool,
    has_probes: bool,
}

impl Discovery {
    pub fn new(started: Time, has_probes: bool) -> Discovery {
        let (selectors, runtimes, candidates, unannounced) = Default::default();
        let (containers, logs, now) = (Recent::new(2048), Ok(Vec::new()), Instant::now());
        Discovery {
            selectors,
            runtimes,
            containers,
            pod_logs: logs,
            candidates,
            unannounced,
            missed: Recent::new(1024),
            started,
            scanned: now,
            logs_read: now,
            swept: now,
            empty_cgroups: Vec::new(),
            wants_scan: false,
            has_unrecorded: false,
            has_probes,
        }
    }

    /// Sandboxes that are being recorded go on being so, whether or not they are still selected.
    pub fn configure(
        &mut self,
        selectors: Selectors,
        inbox: &Inbox,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> Result<()> {
        for socket in selectors
            .sockets
            .iter()
            .filter(|socket| !self.runtimes.contains_key(*socket))
            .cloned()
            .collect::<Vec<_>>()
        {
            let watcher = runtime::follow(&socket, collector.clock.now(), inbox.sender())?;
            self.runtimes.insert(
                socket,
                WatchedRuntime {
                    _watcher: watcher,
                    state: None,
                },
            );
        }
        self.runtimes
            .retain(|socket, _| selectors.sockets.contains(socket));
        if let Some(kernel) = &mut collector.kernel {
            kernel.scope().discover(
                &registry.root,
                selectors.wants_containers(),
                &selectors.literal_prefixes(),
            )?;
        }
        for parent in selectors
            .fixed_parents()
            .map(|parent| registry.root.join(parent))
            .filter(|parent| parent.exists())
            .collect::<Vec<_>>()
        {
            registry.packets.attach(&parent, collector);
        }
        for what in &selectors.describe() {
            log::info!("recording {what}");
        }
        self.selectors = selectors;
        self.scan(registry, collector);
        Ok(())
    }

    pub fn cgroup_created(
        &mut self,
        token: u32,
        path: &Path,
        made: Time,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        let folder = registry.root.join(path);
        if let Some(kernel) = &mut collector.kernel {
            kernel.set_folder(token, &folder);
        }
        self.candidates.insert(
            token,
            PendingCgroup {
                folder: folder.clone(),
                made,
                is_removed: false,
                taps: Vec::new(),
            },
        );
        self.review(token, registry, collector);
        if self.candidates.contains_key(&token) {
            registry.packets.attach_for_sandbox(&folder, collector);
        }
    }

    pub fn cgroup_removed(
        &mut self,
        token: u32,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        match self.candidates.get_mut(&token) {
            Some(candidate) => candidate.is_removed = true,
            None => registry.remove_cgroup(token, collector),
        }
    }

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
        let is_absent = earlier.is_none() && self.selectors.are_sockets_default && !socket.exists();
        if earlier
            .as_ref()
            .is_none_or(|earlier| earlier.is_ok() != state.is_ok())
            && !is_absent
        {
            let (part, error) = (runtime_part(socket), state.err());
            log::info!(
                "{part}: {}",
                error.as_ref().map_or("connected".into(), |why| format!(
                    "{why}; trying again, for ever"
                ))
            );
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

    pub fn assign_tap(
        &mut self,
        token: u32,
        stream: UnixStream,
        pid: u32,
        registry: &SandboxRegistry,
        collector: &mut Collector,
    ) {
        match self.candidates.get_mut(&token) {
            Some(candidate) => candidate
                .taps
                .extend((candidate.taps.len() < HELD_TAPS_MAX).then_some((stream, pid))),
            None => registry.add_tap(token, stream, pid, collector),
        }
    }

    pub fn scan_soon(&mut self) {
        self.wants_scan = true;
    }

    pub fn is_busy(&self) -> bool {
        self.wants_scan || self.has_unrecorded || !self.candidates.is_empty()
    }

    /// Whether every sandbox that was running at the start has been found, or has had its chance.
    pub fn is_initial_scan_done(&self) -> bool {
        let is_listed = |(socket, runtime): (&PathBuf, &WatchedRuntime)| {
            matches!(runtime.state, Some(Ok(()))) || self.is_absent(socket, runtime)
        };
        (!self.wants_scan && self.runtimes.iter().all(is_listed))
            || Time::now() > self.started + NAME_TIMEOUT_WHEN_DISCONNECTED
    }

    pub fn tick(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        if self.scanned.elapsed()
            >= if self.wants_scan || self.has_unrecorded {
                SCAN_INTERVAL_MIN
            } else {
                SCAN_INTERVAL_MAX
            }
        {
            self.scan(registry, collector);
        }
        if !self.candidates.is_empty() && self.logs_read.elapsed() >= POD_LOGS_INTERVAL {
            self.read_pod_logs();
            self.review_all(registry, collector);
        }
        if self.swept.elapsed() >= SWEEP_INTERVAL {
            self.sweep(registry, collector);
        }
    }

    /// Ends the cgroups that a runtime has left behind, of containers that were over before it said
    /// that they ran. One that is about to start is empty too, but not twice.
    fn sweep(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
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
        (self.swept, self.empty_cgroups) = (Instant::now(), empty_cgroups);
    }

    /// Each source of sandboxes, and what is wrong with it.
    pub fn health(&self) -> Vec<Health> {
        let blind =
            || (!self.has_probes).then(|| "there are no probes to record them with".to_owned());
        let mut parts: Vec<_> = self
            .selectors
            .globs()
            .map(|glob| Health::new(format!("cgroups {glob}"), blind()))
            .collect();
        let logs = self.selectors.kubernetes_logs.iter();
        parts.extend(logs.map(|logs| {
            Health::new(
                format!("pods {}", logs.display()),
                blind().or(self.pod_logs.as_ref().err().cloned()),
            )
        }));
        for (socket, runtime) in self
            .runtimes
            .iter()
            .filter(|(socket, runtime)| !self.is_absent(socket, runtime))
        {
            parts.push(Health::new(
                runtime_part(socket),
                runtime
                    .state
                    .clone()
                    .unwrap_or(Err("connecting".into()))
                    .err(),
            ));
        }
        parts
    }

    fn is_absent(&self, socket: &Path, runtime: &WatchedRuntime) -> bool {
        self.selectors.are_sockets_default
            && matches!(runtime.state, Some(Err(_)))
            && !socket.exists()
    }

    fn update_container(
        &mut self,
        container: ContainerInfo,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        if !self.has_probes {
            if let Some(since) = container
                .started
                .filter(|_| self.selectors.matches_labels(&container.labels))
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
        let is_its = |folder: &Path| selectors::container_id(folder) == Some(&container.id);
        let candidates: Vec<u32> = self
            .candidates
            .iter()
            .filter(|(_, held)| is_its(&held.folder))
            .map(|(token, _)| *token)
            .collect();
        let recorded = registry
            .cgroups()
            .find(|(_, folder)| is_its(folder))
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

    fn review_all(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        self.candidates
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|token| self.review(token, registry, collector));
    }

    fn review(&mut self, token: u32, registry: &mut SandboxRegistry, collector: &mut Collector) {
        let Some(candidate) = self.candidates.get(&token) else {
            return;
        };
        let is_any_disconnected = self.runtimes.iter().any(|(socket, runtime)| {
            runtime.state != Some(Ok(())) && !self.is_absent(socket, runtime)
        });
        let is_overdue = collector.clock.now()
            > candidate.made
                + if is_any_disconnected {
                    NAME_TIMEOUT_WHEN_DISCONNECTED
                } else {
                    NAME_TIMEOUT
                };
        let decision = self.decide(&candidate.folder, token, registry);
        if matches!(decision, CgroupDecision::Wait) && !is_overdue {
            return;
        }
        let Some(PendingCgroup {
            folder,
            made,
            is_removed,
            taps,
        }) = self.candidates.remove(&token)
        else {
            return;
        };
        if let CgroupDecision::Keep(found) = decision {
            let is_a_new_pod =
                found.identity.starts_with("pod:") && !registry.is_recording(&found.identity);
            if registry
                .record_cgroup(token, &folder, *found, made, collector)
                .is_none()
            {
                self.retry_later(token);
            }
            if is_a_new_pod {
                self.review_all(registry, collector);
                self.wants_scan = true;
            }
            for (stream, pid) in taps {
                registry.add_tap(token, stream, pid, collector);
            }
            if is_removed {
                registry.remove_cgroup(token, collector);
            }
        } else {
            if let Some(kernel) = &mut collector.kernel {
                kernel.discard(token);
            }
            registry.packets.prune();
            if matches!(decision, CgroupDecision::Wait) {
                self.missed.insert(token, ());
            }
            // A sandbox may have been made beneath it meanwhile.
            self.wants_scan |= !is_removed && cgroups::subtree(&folder).len() > 1;
        }
    }

    /// A sandbox could not be given a trail.
    fn retry_later(&mut self, token: u32) {
        self.missed.insert(token, ());
        self.has_unrecorded = true;
    }

    fn read_pod_logs(&mut self) {
        let logs = self
            .selectors
            .kubernetes_logs
            .as_deref()
            .map_or(Ok(Vec::new()), kubernetes::logs);
        (self.pod_logs, self.logs_read) = (logs.map_err(|error| error.to_string()), Instant::now());
    }
}

fn runtime_part(socket: &Path) -> String {
    format!("runtime {}", socket.display())
}
