//! Finding sandboxes.
//!
//! The probes enrol a likely cgroup as it is created. Here it is named and recorded, or discarded.

mod containers;
mod decide;
mod held_taps;
mod pods;
mod scan;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use self::decide::CgroupDecision;
use self::held_taps::HeldTaps;
use self::pods::PodDirectory;
use super::inbox::Inbox;
use super::kubernetes::PodContainer;
use super::registry::{FoundSandbox, SandboxRegistry};
use super::runtime::{self, ContainerInfo, RuntimeWatcher};
use super::selectors::Selectors;
use crate::bounded_cache::BoundedCache;
use crate::collector::Collector;
use crate::event::{Health, Time};
use crate::sandbox::cgroups;

/// How long a container's records are buffered while its name is unknown.
const NAME_TIMEOUT: Duration = Duration::from_secs(30);
/// The same while a runtime is disconnected. It is longer than the longest wait to reconnect.
const NAME_TIMEOUT_WHEN_DISCONNECTED: Duration = Duration::from_secs(120);
/// How long a container that is being recorded waits for its description. A pause container has none.
const DESCRIPTION_TIMEOUT: Duration = Duration::from_secs(10);
const SCAN_INTERVAL_MIN: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const SCAN_INTERVAL_MAX: Duration = Duration::from_secs(60);
const PODS_INTERVAL: Duration = Duration::from_millis(200);

/// A cgroup whose records are buffered until it is known whether it is wanted.
struct PendingCgroup {
    folder: PathBuf,
    made: Time,
    is_removed: bool,
    taps: HeldTaps,
}

struct WatchedRuntime {
    _watcher: RuntimeWatcher,
    /// `None` until the first attempt has ended.
    state: Option<Result<(), String>>,
}

pub struct Discovery {
    selectors: Selectors,
    runtimes: BTreeMap<PathBuf, WatchedRuntime>,
    containers: BoundedCache<String, ContainerInfo>,
    pods: PodDirectory,
    /// A recorded container has yet to be described in its trail.
    awaits_description: bool,
    candidates: HashMap<u32, PendingCgroup>,
    /// Taps from cgroups that the probes have enrolled, but whose creation is still in the ring.
    early_taps: HashMap<u32, HeldTaps>,

    /// Tokens that the probes had at the last scan, but whose creation had not been reported.
    unannounced: HashSet<u32>,
    /// Cgroups that were created while the daemon ran, but not recorded. If one is wanted after
    /// all, its trail starts with a gap.
    missed: BoundedCache<u32, ()>,
    started: Time,
    scanned: Instant,
    pods_read: Instant,
    swept: Instant,
    /// The cgroups of stopped containers that were empty at the last sweep.
    empty_cgroups: Vec<u32>,
    wants_scan: bool,
    /// A wanted sandbox could not be given a trail, so the next scan must try again.
    has_unrecorded: bool,
    has_probes: bool,
}

impl Discovery {
    pub fn new(started: Time, has_probes: bool) -> Discovery {
        let now = Instant::now();
        Discovery {
            selectors: Selectors::default(),
            runtimes: BTreeMap::new(),
            containers: BoundedCache::new(2048),
            pods: PodDirectory::default(),
            awaits_description: false,
            candidates: HashMap::default(),
            early_taps: HashMap::default(),
            unannounced: HashSet::default(),
            missed: BoundedCache::new(1024),
            started,
            scanned: now,
            pods_read: now,
            swept: now,
            empty_cgroups: Vec::new(),
            wants_scan: false,
            has_unrecorded: false,
            has_probes,
        }
    }

    /// Applies new selectors. Sandboxes that are being recorded stay so, even if no longer
    /// selected.
    pub fn configure(
        &mut self,
        selectors: Selectors,
        inbox: &Inbox,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> Result<()> {
        for socket in &selectors.sockets {
            if !self.runtimes.contains_key(socket) {
                let watcher = runtime::follow(socket, collector.clock.now(), inbox.sender())?;
                self.runtimes.insert(
                    socket.clone(),
                    WatchedRuntime {
                        _watcher: watcher,
                        state: None,
                    },
                );
            }
        }
        self.runtimes
            .retain(|socket, _| selectors.sockets.contains(socket));
        if let Some(kernel) = &mut collector.kernel {
            kernel.scope().enable_discovery(
                &registry.root,
                selectors.wants_containers(),
                &selectors.literal_prefixes(),
            )?;
        }
        for parent in selectors.fixed_parents() {
            let parent = registry.root.join(parent);
            if parent.exists() {
                registry.packets.attach(&parent, collector);
            }
        }
        for what in &selectors.describe() {
            log::info!("recording {what}");
        }
        self.pods.configure(selectors.pods.clone(), inbox)?;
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
                taps: self.early_taps.remove(&token).unwrap_or_default(),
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

    pub fn assign_tap(
        &mut self,
        token: u32,
        stream: UnixStream,
        pid: u32,
        registry: &SandboxRegistry,
        collector: &mut Collector,
    ) {
        if let Some(candidate) = self.candidates.get_mut(&token) {
            candidate.taps.add(stream, pid);
        } else if registry.has_cgroup(token) {
            registry.add_tap(token, stream, pid, collector);
        } else {
            self.early_taps.entry(token).or_default().add(stream, pid);
        }
    }

    pub fn scan_soon(&mut self) {
        self.wants_scan = true;
    }

    pub fn is_busy(&self) -> bool {
        self.wants_scan
            || self.has_unrecorded
            || self.awaits_description
            || !self.candidates.is_empty()
    }

    /// Whether every sandbox that was running at the start has been found, or the wait has timed
    /// out.
    pub fn is_initial_scan_done(&self) -> bool {
        let is_listed = |(socket, runtime): (&PathBuf, &WatchedRuntime)| {
            matches!(runtime.state, Some(Ok(()))) || self.is_absent(socket, runtime)
        };
        (!self.wants_scan
            && !self.pods.awaits_first_listing()
            && self.runtimes.iter().all(is_listed))
            || Time::now() > self.started + NAME_TIMEOUT_WHEN_DISCONNECTED
    }

    pub fn tick(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        let scan_interval = if self.wants_scan || self.has_unrecorded {
            SCAN_INTERVAL_MIN
        } else {
            SCAN_INTERVAL_MAX
        };
        if self.scanned.elapsed() >= scan_interval {
            self.scan(registry, collector);
        }
        let awaits_names = self.awaits_description || !self.candidates.is_empty();
        if awaits_names && self.pods_read.elapsed() >= PODS_INTERVAL {
            self.read_pods();
            self.review_all(registry, collector);
            self.describe_containers(registry, collector);
        }
        if self.swept.elapsed() >= SWEEP_INTERVAL {
            self.sweep(registry, collector);
        }
    }

    /// Each source of sandboxes, and what is wrong with it.
    pub fn health(&self) -> Vec<Health> {
        let no_probes =
            || (!self.has_probes).then(|| "there are no probes to record them with".to_owned());
        let mut parts: Vec<_> = self
            .selectors
            .globs()
            .map(|glob| Health::new(format!("cgroups {glob}"), no_probes()))
            .collect();
        for Health { part, reason, .. } in self.pods.health() {
            parts.push(Health::new(part, no_probes().or(reason)));
        }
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

    /// The sources that sandboxes can be found without.
    pub fn optional_health(&self) -> Option<Health> {
        self.pods.optional_health()
    }

    pub fn handle_pod_listing(
        &mut self,
        listing: Result<Vec<PodContainer>, String>,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        if self.pods.set_listing(listing) {
            self.review_all(registry, collector);
            self.wants_scan = true;
        }
    }

    fn describe_containers(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        let describe = |id: &str| {
            let container = self.containers.get(id).map(ContainerInfo::description);
            container.or_else(|| self.pods.description(id))
        };
        let oldest = collector.clock.now() - DESCRIPTION_TIMEOUT;
        self.awaits_description = registry.describe_containers(describe, oldest, collector);
    }

    /// Whether this is a default socket of a runtime that is not installed or not started.
    fn is_absent(&self, socket: &Path, runtime: &WatchedRuntime) -> bool {
        let Some(Err(reason)) = &runtime.state else {
            return false;
        };
        self.selectors.are_sockets_default && (reason == runtime::STOPPED || !socket.exists())
    }

    fn review_all(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        for token in self.candidates.keys().copied().collect::<Vec<_>>() {
            self.review(token, registry, collector);
        }
    }

    /// Records or discards a pending cgroup, if that can be decided yet.
    fn review(&mut self, token: u32, registry: &mut SandboxRegistry, collector: &mut Collector) {
        let Some(candidate) = self.candidates.get(&token) else {
            return;
        };
        let is_any_disconnected = self.runtimes.iter().any(|(socket, runtime)| {
            runtime.state != Some(Ok(())) && !self.is_absent(socket, runtime)
        });
        let timeout = if is_any_disconnected {
            NAME_TIMEOUT_WHEN_DISCONNECTED
        } else {
            NAME_TIMEOUT
        };
        let is_overdue = collector.clock.now() > candidate.made + timeout;
        let decision = self.decide(&candidate.folder, token, registry);
        if matches!(decision, CgroupDecision::Wait) && !is_overdue {
            return;
        }
        let Some(candidate) = self.candidates.remove(&token) else {
            return;
        };
        if let CgroupDecision::Keep(found) = decision {
            self.record_candidate(token, candidate, *found, registry, collector);
            return;
        }
        if let Some(kernel) = &mut collector.kernel {
            kernel.discard(token);
        }
        registry.packets.prune();
        if matches!(decision, CgroupDecision::Wait) {
            self.missed.insert(token, ());
        }
        // A sandbox may have been created beneath it meanwhile.
        self.wants_scan |= !candidate.is_removed && cgroups::subtree(&candidate.folder).len() > 1;
    }

    fn record_candidate(
        &mut self,
        token: u32,
        candidate: PendingCgroup,
        found: FoundSandbox,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        let is_new_pod =
            found.identity.starts_with("pod:") && !registry.is_recording(&found.identity);
        match registry.record_cgroup(token, &candidate.folder, found, candidate.made, collector) {
            Some(key) => candidate.taps.hand_over(key, collector),
            None => self.retry_later(token),
        }
        self.describe_containers(registry, collector);
        // The pod's pause container has been waiting for the pod to get a name.
        if is_new_pod {
            self.review_all(registry, collector);
            self.wants_scan = true;
        }
        if candidate.is_removed {
            registry.remove_cgroup(token, collector);
        }
    }

    /// Has the next scan try again for a sandbox that could not be given a trail.
    fn retry_later(&mut self, token: u32) {
        self.missed.insert(token, ());
        self.has_unrecorded = true;
    }

    fn read_pods(&mut self) {
        self.pods.refresh();
        self.pods_read = Instant::now();
    }
}

fn runtime_part(socket: &Path) -> String {
    format!("runtime {}", socket.display())
}
