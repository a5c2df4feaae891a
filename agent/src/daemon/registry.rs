//! The sandboxes that are being recorded: their cgroups, and the beginning, resuming and ending of
//! their trails.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::packets::PacketProbes;
use crate::collector::{Collector, Recording, RecordingKey};
use crate::event::text::head;
use crate::event::{Coverage, Event, GapReason, Kind, Lack, Mode, Source, Time, Trust};
use crate::findings::Policy;
use crate::folder::{DataFolder, id_of, owner_of};
use crate::sandbox::{User, host};
use crate::source::ingest::Ingest;
use crate::source::logs::container::Stream;
use crate::trail::lock::{self, Lock};
use crate::trail::{About, Reader, Writer};

const NAME_MAX: usize = 253;
/// The start of the identity of a sandbox that is only a name in a log.
pub const LOG_IDENTITY_PREFIX: &str = "log:";

/// What is known of a sandbox when it is found.
pub struct FoundSandbox {
    /// Cgroups with one identity are one sandbox, also across a restart.
    pub identity: String,
    pub name: String,
    /// With none, it is whoever owns the cgroup.
    pub user: Option<User>,
    pub image: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub lack: Option<Lack>,
    /// Its output, if that is a log.
    pub output: Option<Stream>,
    /// Its own rules, in place of the daemon's.
    pub policy: Option<Arc<Policy>>,
}

impl FoundSandbox {
    pub fn new(identity: String, name: String) -> FoundSandbox {
        FoundSandbox {
            identity,
            name,
            user: None,
            image: None,
            labels: BTreeMap::new(),
            lack: None,
            output: None,
            policy: None,
        }
    }
}

struct RecordedCgroup {
    key: RecordingKey,
    folder: PathBuf,
    has_ended: bool,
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
    /// Why the last trail could not be begun.
    pub error: Option<String>,
    /// For the sandboxes that are found from now on.
    pub policy: Arc<Policy>,
    folder: DataFolder,
    readers: u32,
    lock: Lock,
    boot: String,
    /// By token.
    cgroups: HashMap<u32, RecordedCgroup>,
    identities: HashMap<String, RecordingKey>,
    names: HashMap<RecordingKey, SandboxName>,
    /// Without probes: the containers that are being recorded, by id.
    containers: HashMap<String, RecordingKey>,
    /// Why there are no probes.
    pub no_probes: Option<Lack>,
    /// The unfinished trails of an earlier daemon, by identity.
    orphans: HashMap<String, PathBuf>,
    pub packets: PacketProbes,
    /// Sealing waits for the disk and for watchers, so another thread does it.
    sealer: Sender<SealJob>,
}

impl SandboxRegistry {
    pub fn new(
        folder: DataFolder,
        root: PathBuf,
        readers: u32,
        no_probes: Option<Lack>,
    ) -> Result<SandboxRegistry> {
        let lock = Lock::take(folder.prepare("trails")?.join("daemon.lock"))
            .context("cannot lock the data folder")?;
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .unwrap_or_default()
            .trim()
            .to_owned();
        let (sealer, jobs) = mpsc::channel::<SealJob>();
        std::thread::spawn(move || jobs.into_iter().for_each(|job| job()));
        let (cgroups, identities, names, containers, orphans) = Default::default();
        let packets = PacketProbes::new(root.clone());
        let mut registry = SandboxRegistry {
            root,
            error: None,
            policy: Arc::default(),
            folder,
            readers,
            lock,
            boot,
            cgroups,
            identities,
            names,
            containers,
            no_probes,
            orphans,
            packets,
            sealer,
        };
        registry.set_readers(readers);

        for trail in registry
            .folder
            .trails()
            .into_iter()
            .filter(|trail| lock::exists(trail) && !lock::is_held(trail))
        {
            let Ok(mut reader) = Reader::open(&trail) else {
                continue;
            };
            let has_stopped = reader
                .last()
                .ok()
                .flatten()
                .is_some_and(|last| last.event.kind == Kind::SandboxStop);
            // One that only lacks its seal must not be resumed.
            let identity = reader.about.identity.map(|identity| {
                if has_stopped {
                    reader.about.sandbox.id
                } else {
                    identity
                }
            });
            registry
                .orphans
                .extend(identity.map(|identity| (identity, trail)));
        }
        Ok(registry)
    }

    pub fn set_readers(&mut self, readers: u32) {
        self.readers = readers;
        for user in self.folder.users() {
            let _ = self
                .folder
                .prepare_trails(&user, Some(readers))
                .inspect_err(|error| log::warn!("{error:#}"));
        }
    }

    /// The identity of a sandbox that is one cgroup.
    pub fn cgroup_identity(&self, token: u32) -> String {
        format!("cgroup:{}:{token}", self.boot)
    }

    pub fn is_recording(&self, identity: &str) -> bool {
        self.identities.contains_key(identity)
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

    /// Records an enrolled cgroup, as a new sandbox or as part of one. If no trail can be had, it
    /// is let go.
    pub fn record_cgroup(
        &mut self,
        token: u32,
        folder: &Path,
        found: FoundSandbox,
        since: Time,
        collector: &mut Collector,
    ) -> Option<RecordingKey> {
        let packets = self.packets.attach_for_sandbox(folder, collector);
        // A sandbox that lived for a moment has left only sandbox parent to ask.
        let owner = || {
            folder
                .ancestors()
                .find_map(|folder| std::fs::metadata(folder).ok())
                .map_or(0, |it| it.uid())
        };
        let user = Some(found.user.unwrap_or_else(|| User::with_uid(owner())));
        let (Some(key), Some(kernel)) = (
            self.open(FoundSandbox { user, ..found }, packets, since, collector),
            &mut collector.kernel,
        ) else {
            if let Some(kernel) = &mut collector.kernel {
                kernel.discard(token);
            }
            return None;
        };
        kernel.assign(token, key, None);
        self.cgroups.insert(
            token,
            RecordedCgroup {
                key,
                folder: folder.to_owned(),
                has_ended: false,
            },
        );
        Some(key)
    }

    /// The recording of a sandbox, which is begun if need be.
    pub fn open(
        &mut self,
        found: FoundSandbox,
        packets: Option<Lack>,
        since: Time,
        collector: &mut Collector,
    ) -> Option<RecordingKey> {
        let key = match self.identities.get(&found.identity) {
            Some(key) => Ok(*key),
            None => self.start_trail(&found, packets, since, collector),
        };
        let error = key
            .as_ref()
            .err()
            .map(|error| format!("a sandbox could not be recorded: {error:#}"));
        error
            .iter()
            .filter(|_| self.error.is_none())
            .for_each(|error| log::warn!("{error}; trying again"));
        self.error = error;
        let (key, Recording { logs, writer, .. }) = key
            .ok()
            .and_then(|key| Some((key, collector.recordings.get_mut(&key)?)))?;
        let (id, owner) = (id_of(writer.path()), owner_of(writer.path()).unwrap_or(0));
        logs.is_on_host &= found.image.is_none() && found.labels.is_empty();
        if let Some(stream) = found.output {
            logs.follow_container(Stream { since, ..stream });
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

    /// The newest of that name or id that a user may speak for, though it may be closing.
    pub fn find_by_name(&self, name: &str, uid: u32) -> Option<RecordingKey> {
        let fitting = self
            .names
            .iter()
            .filter(|(_, sandbox)| sandbox.name == name || sandbox.id == name)
            .map(|(key, _)| *key);
        fitting.filter(|key| self.may_report_to(*key, uid)).max()
    }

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
        if !self.containers.contains_key(id) {
            let key = self.open(found, None, since, collector);
            self.containers.extend(key.map(|key| (id.to_owned(), key)));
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

    /// Nothing more will run in the cgroup. The sandbox ends with its last.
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

    /// The sandbox's trail has been closed. Returns sandbox name.
    pub fn forget(&mut self, key: RecordingKey) -> Option<String> {
        self.cgroups.retain(|_, cgroup| cgroup.key != key);
        self.identities.retain(|_, other| *other != key);
        self.packets.prune();
        self.names.remove(&key).map(|sandbox| sandbox.name)
    }

    /// `kept` is dropped once that is done.
    pub fn seal(&self, writer: Writer, kept: impl Send + 'static) {
        let _ = self.sealer.send(Box::new(move || {
            let _ = writer
                .seal()
                .inspect_err(|error| log::warn!("cannot seal a trail: {error:#}"));
            drop(kept);
        }));
    }

    pub fn wait_for_sealing(&self, timeout: Duration) {
        let (done, sealed) = mpsc::channel::<()>();
        let _ = self.sealer.send(Box::new(move || drop(done)));
        let _ = sealed.recv_timeout(timeout);
    }

    /// Ends the trails whose sandboxes went while no daemon was running. Returns each with its last
    /// `seq`.
    pub fn close_orphans(&mut self, collector: &Collector) -> Vec<(PathBuf, u64)> {
        let mut closed = Vec::new();
        for (identity, trail) in std::mem::take(&mut self.orphans) {
            match self.resume(
                &trail,
                self.coverage(&identity, Vec::new(), collector),
                collector.clock.now(),
                collector,
            ) {
                Ok((recording, has_stopped)) => {
                    let mut writer = if has_stopped {
                        recording.writer
                    } else {
                        recording.stop(collector.clock.now())
                    };
                    closed.push((trail, writer.next_seq() - 1));
                    writer.park();
                    self.seal(writer, ());
                }
                Err(error) => log::warn!("{error:#}"),
            }
        }
        closed
    }

    pub fn broadcast(&self, event: &Event, collector: &mut Collector) {
        self.identities
            .values()
            .for_each(|key| collector.add_event(*key, event.clone()));
    }

    pub fn add_tap(&self, token: u32, stream: UnixStream, pid: u32, collector: &mut Collector) {
        if let Some(cgroup) = self.cgroups.get(&token) {
            collector.add_tap(cgroup.key, stream, pid, Trust::Sandbox);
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

    fn start_trail(
        &mut self,
        found: &FoundSandbox,
        packets: Option<Lack>,
        since: Time,
        collector: &mut Collector,
    ) -> Result<RecordingKey> {
        let coverage = self.coverage(
            &found.identity,
            found.lack.iter().cloned().chain(packets).collect(),
            collector,
        );
        if let Some(trail) = self.orphans.remove(&found.identity) {
            match self.resume(&trail, coverage.clone(), since, collector) {
                Ok((recording, _)) => return Ok(collector.open(recording)),
                Err(error) => log::warn!("{error:#}; beginning a new trail"),
            }
        }
        let user = found.user.unwrap_or_else(User::current);
        let started = Time(since.0.saturating_add(collector.clock.shift()));
        let mut about = About::new(
            head(&found.name, NAME_MAX).to_owned(),
            Some(user.name()),
            started,
        );
        (about.sandbox.image, about.sandbox.labels) = (found.image.clone(), found.labels.clone());
        about.identity = Some(found.identity.clone());
        let writer = Writer::create(
            &self.folder.prepare_trails(&user, Some(self.readers))?,
            &about,
            Some(&self.lock),
        )?;
        log::debug!("recording {} as {}", about.sandbox.name, about.sandbox.id);
        let policy = found.policy.as_ref().unwrap_or(&self.policy).clone();
        Ok(collector.open(Recording::start(
            writer,
            Ingest::new(collector.clock, since),
            coverage,
            policy,
            collector.waker_handle(),
        )))
    }

    /// Also says whether the trail has its `sandbox.stop` already.
    fn resume(
        &self,
        trail: &Path,
        coverage: Coverage,
        now: Time,
        collector: &Collector,
    ) -> Result<(Recording, bool)> {
        let mut reader = Reader::open(trail)?;
        let last = reader.last()?.map(|last| last.event);
        // A log has kept what was written meanwhile.
        let has_missed = !reader
            .about
            .identity
            .as_ref()
            .is_some_and(|identity| identity.starts_with(LOG_IDENTITY_PREFIX));
        let gap = Event::gap(now, Source::Sandtrail, GapReason::Restart, None).with(|detail| {
            detail
                .gap
                .iter_mut()
                .for_each(|gap| gap.since = last.as_ref().map(|last| last.time))
        });
        let (writer, ingest) = (
            Writer::resume(trail, &reader.about, Some(&self.lock))?,
            Ingest::new(collector.clock, now),
        );
        let mut recording = Recording::resume(
            writer,
            ingest,
            coverage,
            self.policy.clone(),
            collector.waker_handle(),
            reader,
            now,
        )?;
        recording.accept(
            Vec::new(),
            has_missed
                .then_some(gap)
                .into_iter()
                .chain([Event::health(now, "daemon", None)])
                .collect(),
        );
        Ok((
            recording,
            last.is_some_and(|last| last.kind == Kind::SandboxStop),
        ))
    }

    fn coverage(&self, identity: &str, lacks: Vec<Lack>, collector: &Collector) -> Coverage {
        match collector
            .kernel
            .as_ref()
            .filter(|_| !identity.starts_with(LOG_IDENTITY_PREFIX))
        {
            Some(kernel) => Coverage {
                mode: Mode::Kernel,
                missing: kernel.missing_coverage().into_iter().chain(lacks).collect(),
            },
            None => {
                let fix = Some("select sandbox container or its cgroup too".into());
                let unselected = || host::no_kernel("only a log tells of this sandbox".into(), fix);
                Coverage {
                    mode: Mode::Logs,
                    missing: vec![self.no_probes.clone().unwrap_or_else(unselected)],
                }
            }
        }
    }
}
