//! Finding sandboxes. The probes enrol a likely cgroup as it is made; here it is named and kept, or else discarded.

mod decide;
mod scan;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use self::decide::{Decision, found_as};
use super::inbox::Inbox;
use super::kubernetes::{self, Log};
use super::registry::Registry;
use super::runtime::{self, Container, Follower, News};
use super::selectors::{self, Selectors};
use crate::collector::Collector;
use crate::event::{Event, Health, Time};
use crate::recent::Recent;
use crate::sandbox::cgroups;

/// How long a container's events are held for its name. A runtime that is away gets longer than its longest backoff.
const NAME_PATIENCE: Duration = Duration::from_secs(30);
const NAME_PATIENCE_WHEN_AWAY: Duration = Duration::from_secs(120);
const SCAN_PAUSE_MIN: Duration = Duration::from_millis(500);
const SWEEP_PAUSE: Duration = Duration::from_secs(1);
const SCAN_PAUSE_MAX: Duration = Duration::from_secs(60);
const LOGS_PAUSE: Duration = Duration::from_millis(200);
const HELD_TAPS_MAX: usize = 4;

/// A cgroup that is being recorded, but only into memory.
struct Candidate {
    folder: PathBuf,
    made: Time,
    is_removed: bool,
    taps: Vec<(UnixStream, u32)>,
}

struct Runtime {
    _follower: Follower,
    /// `None` until the first attempt has ended.
    state: Option<Result<(), String>>,
}

pub struct Discovery {
    selectors: Selectors,
    runtimes: BTreeMap<PathBuf, Runtime>,
    containers: Recent<String, Container>,
    logs: Result<Vec<Log>, String>,
    candidates: HashMap<u32, Candidate>,
    /// Tokens that the probes had at the last scan and we had not heard of.
    strays: HashSet<u32>,
    /// Cgroups that were made under our eyes and not recorded. If one is wanted after all, its trail has a gap.
    missed: Recent<u32, ()>,
    started: Time,
    scanned: Instant,
    logs_read: Instant,
    swept: Instant,
    /// The cgroups of stopped containers that were empty at the last sweep.
    deserted: Vec<u32>,
    wants_scan: bool,
    has_unrecorded: bool,
    has_probes: bool,
}

impl Discovery {
    pub fn new(started: Time, has_probes: bool) -> Discovery {
        let (selectors, runtimes, candidates, strays) = Default::default();
        let (containers, logs, now) = (Recent::new(2048), Ok(Vec::new()), Instant::now());
        Discovery {
            selectors,
            runtimes,
            containers,
            logs,
            candidates,
            strays,
            missed: Recent::new(1024),
            started,
            scanned: now,
            logs_read: now,
            swept: now,
            deserted: Vec::new(),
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
        registry: &mut Registry,
        collector: &mut Collector,
    ) -> Result<()> {
        for socket in selectors
            .sockets
            .iter()
            .filter(|socket| !self.runtimes.contains_key(*socket))
            .cloned()
            .collect::<Vec<_>>()
        {
            let follower = runtime::follow(&socket, collector.clock.now(), inbox.post())?;
            self.runtimes.insert(
                socket,
                Runtime {
                    _follower: follower,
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
                &selectors.outlines(),
            )?;
        }
        for parent in selectors
            .fixed_parents()
            .map(|parent| registry.root.join(parent))
            .filter(|parent| parent.exists())
            .collect::<Vec<_>>()
        {
            registry.packets.watch_in(&parent, collector);
        }
        for what in &selectors.describe() {
            log::info!("recording {what}");
        }
        self.selectors = selectors;
        self.scan(registry, collector);
        Ok(())
    }

    pub fn appeared(
        &mut self,
        token: u32,
        path: &Path,
        made: Time,
        registry: &mut Registry,
        collector: &mut Collector,
    ) {
        let folder = registry.root.join(path);
        if let Some(kernel) = &mut collector.kernel {
            kernel.set_folder(token, &folder);
        }
        self.candidates.insert(
            token,
            Candidate {
                folder: folder.clone(),
                made,
                is_removed: false,
                taps: Vec::new(),
            },
        );
        self.review(token, registry, collector);
        if self.candidates.contains_key(&token) {
            registry.packets.watch_sandbox(&folder, collector);
        }
    }

    pub fn removed(&mut self, token: u32, registry: &mut Registry, collector: &mut Collector) {
        match self.candidates.get_mut(&token) {
            Some(candidate) => candidate.is_removed = true,
            None => registry.remove_cgroup(token, collector),
        }
    }

    pub fn hear(
        &mut self,
        socket: &Path,
        news: News,
        registry: &mut Registry,
        collector: &mut Collector,
    ) {
        let Some(runtime) = self.runtimes.get_mut(socket) else {
            return;
        };
        let state = match news {
            News::Container(container) => return self.learn(*container, registry, collector),
            News::Connected => Ok(()),
            News::Disconnected(reason) => Err(reason),
        };
        let earlier = runtime.state.replace(state.clone());
        let is_absent = earlier.is_none() && self.selectors.are_sockets_guessed && !socket.exists();
        if earlier
            .as_ref()
            .is_none_or(|earlier| earlier.is_ok() != state.is_ok())
            && !is_absent
        {
            let (part, complaint) = (runtime_part(socket), state.err());
            log::info!(
                "{part}: {}",
                complaint.as_ref().map_or("connected".into(), |why| format!(
                    "{why}; trying again, for ever"
                ))
            );
            if earlier.is_some() || complaint.is_some() {
                registry.tell_all(
                    &Event::health(collector.clock.now(), &part, complaint),
                    collector,
                );
            }
        }
        if self.wants_scan {
            self.scan(registry, collector);
        }
    }

    pub fn place_tap(
        &mut self,
        token: u32,
        stream: UnixStream,
        pid: u32,
        registry: &Registry,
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
    pub fn has_settled(&self) -> bool {
        let is_heard = |(socket, runtime): (&PathBuf, &Runtime)| {
            matches!(runtime.state, Some(Ok(()))) || self.is_absent(socket, runtime)
        };
        (!self.wants_scan && self.runtimes.iter().all(is_heard))
            || Time::now() > self.started + NAME_PATIENCE_WHEN_AWAY
    }

    pub fn tend(&mut self, registry: &mut Registry, collector: &mut Collector) {
        if self.scanned.elapsed()
            >= if self.wants_scan || self.has_unrecorded {
                SCAN_PAUSE_MIN
            } else {
                SCAN_PAUSE_MAX
            }
        {
            self.scan(registry, collector);
        }
        if !self.candidates.is_empty() && self.logs_read.elapsed() >= LOGS_PAUSE {
            self.read_logs();
            self.review_all(registry, collector);
        }
        if self.swept.elapsed() >= SWEEP_PAUSE {
            self.sweep(registry, collector);
        }
    }

    /// Ends the cgroups that a runtime has left behind, of containers that were over before it said that they ran.
    /// One that is about to start is empty too, but not twice.
    fn sweep(&mut self, registry: &mut Registry, collector: &mut Collector) {
        let is_deserted = |folder: &Path| {
            let container = selectors::container_id(folder).and_then(|id| self.containers.get(id));
            container.is_some_and(|container| !container.is_running)
                && cgroups::members(folder).is_empty()
        };
        let deserted: Vec<_> = registry
            .cgroups()
            .filter(|(_, folder)| is_deserted(folder))
            .map(|(token, _)| token)
            .collect();
        for token in deserted
            .iter()
            .filter(|token| self.deserted.contains(token))
        {
            registry.end_cgroup(*token, collector);
            self.missed.insert(*token, ());
        }
        (self.swept, self.deserted) = (Instant::now(), deserted);
    }

    /// Each source of sandboxes, and what is wrong with it.
    pub fn parts(&self) -> Vec<Health> {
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
                blind().or(self.logs.as_ref().err().cloned()),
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

    fn is_absent(&self, socket: &Path, runtime: &Runtime) -> bool {
        self.selectors.are_sockets_guessed
            && matches!(runtime.state, Some(Err(_)))
            && !socket.exists()
    }

    fn learn(&mut self, container: Container, registry: &mut Registry, collector: &mut Collector) {
        if !self.has_probes {
            if let Some(since) = container
                .started
                .filter(|_| self.selectors.matches_labels(&container.labels))
            {
                let found = found_as(&container, format!("container:{}", container.id), false);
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

    fn review_all(&mut self, registry: &mut Registry, collector: &mut Collector) {
        self.candidates
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|token| self.review(token, registry, collector));
    }

    fn review(&mut self, token: u32, registry: &mut Registry, collector: &mut Collector) {
        let Some(candidate) = self.candidates.get(&token) else {
            return;
        };
        let is_any_away = self.runtimes.iter().any(|(socket, runtime)| {
            runtime.state != Some(Ok(())) && !self.is_absent(socket, runtime)
        });
        let is_overdue = collector.clock.now()
            > candidate.made
                + if is_any_away {
                    NAME_PATIENCE_WHEN_AWAY
                } else {
                    NAME_PATIENCE
                };
        let decision = self.decide(&candidate.folder, token, registry);
        if matches!(decision, Decision::Wait) && !is_overdue {
            return;
        }
        let Some(Candidate {
            folder,
            made,
            is_removed,
            taps,
        }) = self.candidates.remove(&token)
        else {
            return;
        };
        if let Decision::Keep(found) = decision {
            let is_a_new_pod = found.identity.starts_with("pod:") && !registry.has(&found.identity);
            if registry
                .record(token, &folder, *found, made, collector)
                .is_none()
            {
                self.try_again(token);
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
            if matches!(decision, Decision::Wait) {
                self.missed.insert(token, ());
            }
            // A sandbox may have been made beneath it meanwhile.
            self.wants_scan |= !is_removed && cgroups::subtree(&folder).len() > 1;
        }
    }

    /// A sandbox could not be given a trail.
    fn try_again(&mut self, token: u32) {
        self.missed.insert(token, ());
        self.has_unrecorded = true;
    }

    fn read_logs(&mut self) {
        let logs = self
            .selectors
            .kubernetes_logs
            .as_deref()
            .map_or(Ok(Vec::new()), kubernetes::logs);
        (self.logs, self.logs_read) = (logs.map_err(|error| error.to_string()), Instant::now());
    }
}

fn runtime_part(socket: &Path) -> String {
    format!("runtime {}", socket.display())
}
