//! The sandboxes that the daemon is recording, with their cgroups and names.
//!
//! `trails` starts, resumes and seals their trails.

mod trails;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::packets::PacketProbes;
use super::selectors;
use crate::collector::RecordingSettings;
use crate::collector::{Collector, Recording, RecordingKey};
use crate::data_dir::{DataDir, trail_id, trail_owner};
use crate::event::{Container, Event, GapReason, Kind, MissingCoverage, Source, Time, Trust};
use crate::sandbox::User;
use crate::source::logs::container::ContainerLogStream;
use crate::trail::lock::TrailLock;

/// The prefix of the identity of a sandbox that is known only from a log.
pub const LOG_IDENTITY_PREFIX: &str = "log:";

/// What is known of a sandbox when it is found.
pub struct FoundSandbox {
    /// Cgroups with one identity are one sandbox, also across a restart.
    pub identity: String,
    pub name: String,
    /// If `None`, the owner of the cgroup.
    pub user: Option<User>,
    pub image: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// What the probes cannot see in it, for example because it runs under gVisor.
    pub missing: Option<MissingCoverage>,
    /// Its output, if that is a log.
    pub output: Option<ContainerLogStream>,
    /// Its own rules, in place of the daemon's.
    pub settings: Option<RecordingSettings>,
    /// The cgroup is that of a pod's pause container, in which nothing happens.
    pub is_pause: bool,
}

impl FoundSandbox {
    pub fn new(identity: String, name: String) -> FoundSandbox {
        FoundSandbox {
            identity,
            name,
            user: None,
            image: None,
            labels: BTreeMap::new(),
            missing: None,
            output: None,
            settings: None,
            is_pause: false,
        }
    }
}

struct RecordedCgroup {
    key: RecordingKey,
    folder: PathBuf,
    has_ended: bool,
    /// If it is a container's: since when its `container.start` has been owed.
    undescribed_since: Option<Time>,
}

struct SandboxName {
    name: String,
    id: String,
    owner: u32,
}

type SealJob = Box<dyn FnOnce() + Send>;

pub struct SandboxRegistry {
    /// The folder of the root cgroup.
    pub root: PathBuf,
    /// Why the last trail could not be started.
    pub error: Option<String>,
    /// For the sandboxes that are found from now on.
    pub settings: RecordingSettings,
    folder: DataDir,
    readers: u32,
    lock: TrailLock,
    boot: String,
    /// The recorded cgroups, by token.
    cgroups: HashMap<u32, RecordedCgroup>,
    identities: HashMap<String, RecordingKey>,
    names: HashMap<RecordingKey, SandboxName>,
    /// Without probes: the containers that are being recorded, by id.
    containers: HashMap<String, RecordingKey>,
    /// Why there are no probes.
    pub no_probes: Option<MissingCoverage>,
    /// The unfinished trails of an earlier daemon, by identity.
    orphans: HashMap<String, PathBuf>,
    pub packets: PacketProbes,
    /// Sealing waits for the disk and for watchers, so another thread does it.
    sealer: Sender<SealJob>,
}

impl SandboxRegistry {
    pub fn new(
        folder: DataDir,
        root: PathBuf,
        readers: u32,
        no_probes: Option<MissingCoverage>,
    ) -> Result<SandboxRegistry> {
        let lock = TrailLock::acquire(folder.prepare("trails")?.join("daemon.lock"))
            .context("cannot lock the data folder")?;
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .unwrap_or_default()
            .trim()
            .to_owned();
        let (sealer, jobs) = mpsc::channel::<SealJob>();
        std::thread::spawn(move || {
            for job in jobs {
                job();
            }
        });
        let mut registry = SandboxRegistry {
            packets: PacketProbes::new(root.clone()),
            orphans: trails::find_orphans(&folder),
            root,
            error: None,
            settings: RecordingSettings::default(),
            folder,
            readers,
            lock,
            boot,
            cgroups: HashMap::default(),
            identities: HashMap::default(),
            names: HashMap::default(),
            containers: HashMap::default(),
            no_probes,
            sealer,
        };
        registry.set_readers(readers);
        Ok(registry)
    }

    pub fn set_readers(&mut self, readers: u32) {
        self.readers = readers;
        for user in self.folder.users() {
            if let Err(error) = self.folder.prepare_trails(&user, Some(readers)) {
                log::warn!("{error:#}");
            }
        }
    }

    /// The identity of a sandbox that is one cgroup.
    pub fn cgroup_identity(&self, token: u32) -> String {
        format!("cgroup:{}:{token}", self.boot)
    }

    pub fn is_recording(&self, identity: &str) -> bool {
        self.identities.contains_key(identity)
    }

    pub fn has_cgroup(&self, token: u32) -> bool {
        self.cgroups.contains_key(&token)
    }

    pub fn cgroups(&self) -> impl Iterator<Item = (u32, &Path)> {
        self.cgroups
            .iter()
            .filter(|(_, cgroup)| !cgroup.has_ended)
            .map(|(token, cgroup)| (*token, &*cgroup.folder))
    }

    pub fn orphans(&self) -> impl Iterator<Item = (&str, &Path)> {
        self.orphans
            .iter()
            .map(|(identity, trail)| (&**identity, &**trail))
    }

    /// Records an enrolled cgroup, as a new sandbox or as part of one. If no trail can be started,
    /// the cgroup is discarded.
    pub fn record_cgroup(
        &mut self,
        token: u32,
        folder: &Path,
        found: FoundSandbox,
        since: Time,
        collector: &mut Collector,
    ) -> Option<RecordingKey> {
        let packets = self.packets.attach_for_sandbox(folder, collector);
        // A short-lived sandbox's cgroup may be gone already. Then its parent's owner is used.
        let owner = || {
            folder
                .ancestors()
                .find_map(|folder| std::fs::metadata(folder).ok())
                .map_or(0, |it| it.uid())
        };
        let user = Some(found.user.unwrap_or_else(|| User::with_uid(owner())));
        let key = self.open(FoundSandbox { user, ..found }, packets, since, collector);
        let kernel = collector.kernel.as_mut()?;
        let Some(key) = key else {
            kernel.discard(token);
            return None;
        };
        kernel.assign(token, key, None);
        self.cgroups.insert(
            token,
            RecordedCgroup {
                key,
                folder: folder.to_owned(),
                has_ended: false,
                undescribed_since: selectors::container_id(folder).map(|_| since),
            },
        );
        Some(key)
    }

    /// Adds a `container.start` for each recorded container that `describe` has come to know by its
    /// id. Returns whether any that was found after `oldest` is still unknown.
    pub fn describe_containers(
        &mut self,
        describe: impl Fn(&str) -> Option<Container>,
        oldest: Time,
        collector: &mut Collector,
    ) -> bool {
        let mut is_waiting = false;
        for cgroup in self.cgroups.values_mut() {
            let Some(since) = cgroup.undescribed_since else {
                continue;
            };
            match selectors::container_id(&cgroup.folder).and_then(&describe) {
                Some(container) => {
                    let event = Event::new(since, Kind::ContainerStart, Source::Sandtrail);
                    collector.add_event(
                        cgroup.key,
                        event.with(|detail| detail.container = Some(container)),
                    );
                    cgroup.undescribed_since = None;
                }
                None if since > oldest => is_waiting = true,
                None => cgroup.undescribed_since = None,
            }
        }
        is_waiting
    }

    /// Returns a sandbox's recording, and starts it if there is none.
    pub fn open(
        &mut self,
        found: FoundSandbox,
        packets: Option<MissingCoverage>,
        since: Time,
        collector: &mut Collector,
    ) -> Option<RecordingKey> {
        let key = match self.identities.get(&found.identity) {
            Some(key) => Ok(*key),
            None => self.start_trail(&found, packets, since, collector),
        };
        let key = match key {
            Ok(key) => key,
            Err(error) => {
                let error = format!("a sandbox could not be recorded: {error:#}");
                if self.error.is_none() {
                    log::warn!("{error}; trying again");
                }
                self.error = Some(error);
                return None;
            }
        };
        self.error = None;
        let Recording { logs, writer, .. } = collector.recordings.get_mut(&key)?;
        let id = trail_id(writer.path());
        let owner = trail_owner(writer.path()).unwrap_or(0);
        logs.is_on_host &= found.image.is_none() && found.labels.is_empty();
        if let Some(stream) = found.output {
            logs.follow_container(ContainerLogStream { since, ..stream });
        }
        self.identities.insert(found.identity, key);
        self.names.insert(
            key,
            SandboxName {
                name: found.name,
                id,
                owner,
            },
        );
        Some(key)
    }

    pub fn close(&mut self, key: RecordingKey, collector: &mut Collector) {
        self.identities.retain(|_, other| *other != key);
        collector.close(key);
    }

    /// The newest sandbox with this name or id that the user may report to. It may be closing.
    pub fn find_by_name(&self, name: &str, uid: u32) -> Option<RecordingKey> {
        let fitting = self
            .names
            .iter()
            .filter(|(_, sandbox)| sandbox.name == name || sandbox.id == name)
            .map(|(key, _)| *key);
        fitting.filter(|key| self.may_report_to(*key, uid)).max()
    }

    /// Root, the daemon's user and the sandbox's owner may report to a sandbox.
    pub fn may_report_to(&self, key: RecordingKey, uid: u32) -> bool {
        self.names
            .get(&key)
            .is_some_and(|sandbox| [0, User::current().uid, sandbox.owner].contains(&uid))
    }

    /// Without probes, a container is a sandbox from when its runtime says that it runs.
    pub fn record_container(
        &mut self,
        id: &str,
        found: FoundSandbox,
        since: Time,
        collector: &mut Collector,
    ) {
        if !self.containers.contains_key(id)
            && let Some(key) = self.open(found, None, since, collector)
        {
            self.containers.insert(id.to_owned(), key);
        }
    }

    pub fn end_container(&mut self, id: &str, collector: &mut Collector) {
        if let Some(key) = self
            .containers
            .remove(id)
            .filter(|key| !self.containers.values().any(|other| other == key))
        {
            self.close(key, collector);
        }
    }

    /// The cgroup has been removed, and all sandbox records taken.
    pub fn remove_cgroup(&mut self, token: u32, collector: &mut Collector) {
        self.end_cgroup(token, collector);
        self.cgroups.remove(&token);
        if let Some(kernel) = &mut collector.kernel {
            kernel.discard(token);
        }
    }

    /// Marks a cgroup as ended. A sandbox is closed when its last cgroup has ended.
    pub fn end_cgroup(&mut self, token: u32, collector: &mut Collector) {
        let Some(cgroup) = self.cgroups.get_mut(&token) else {
            return;
        };
        cgroup.has_ended = true;
        let key = cgroup.key;
        if self
            .cgroups
            .values()
            .all(|cgroup| cgroup.key != key || cgroup.has_ended)
        {
            self.close(key, collector);
        }
    }

    /// Removes a sandbox whose trail has been closed. Returns its name.
    pub fn forget(&mut self, key: RecordingKey) -> Option<String> {
        self.cgroups.retain(|_, cgroup| cgroup.key != key);
        self.identities.retain(|_, other| *other != key);
        self.packets.prune();
        self.names.remove(&key).map(|sandbox| sandbox.name)
    }

    pub fn broadcast(&self, event: &Event, collector: &mut Collector) {
        for key in self.identities.values() {
            collector.add_event(*key, event.clone());
        }
    }

    pub fn add_tap(&self, token: u32, stream: UnixStream, pid: u32, collector: &mut Collector) {
        if let Some(cgroup) = self.cgroups.get(&token) {
            collector.add_tap(cgroup.key, stream, pid, Trust::Sandbox, None);
        }
    }

    pub fn refuse_tap(&self, token: u32, collector: &mut Collector) {
        if let Some(cgroup) = self.cgroups.get(&token) {
            collector.add_event(
                cgroup.key,
                Event::gap(
                    collector.clock.now(),
                    Source::Mcp,
                    GapReason::TableFull,
                    None,
                ),
            );
        }
    }
}
