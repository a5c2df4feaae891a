//! The host's logs, whose records go to the sandboxes that they name.
//!
//! One log can feed many trails. Its batches are stored in order, each with its checkpoint, so the
//! latest checkpoint in any trail is exactly where to go on from. A file keeps those of trails that
//! have been closed.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::registry::{FoundSandbox, LOG_IDENTITY_PREFIX, SandboxRegistry};
use crate::collector::{Collector, RecordingKey};
use crate::event::{Event, Health};
use crate::folder::DataFolder;
use crate::recent::Recent;
use crate::sandbox::User;
use crate::source::logs::tailer::{self, Task};
use crate::source::logs::{Batch, Checkpoint, Feed, LogSpec};
use crate::trail::Reader;
use crate::view::sentence;

const CHECKPOINT_KEY_PREFIX: &str = "host:";
const BATCHES_PER_TICK: usize = 32;
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// Longer than a quiet tailer's pause.
const LINGER: Duration = Duration::from_millis(600);
const LINGER_FOR_PROXIES: Duration = Duration::from_millis(30);
/// A sandbox that is only a name has ended when its logs have been quiet for this long, or when
/// there are too many.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
const SANDBOXES_MAX: usize = 256;

pub struct HostLogs {
    folder: DataFolder,
    specs: Vec<LogSpec>,
    feed: Option<Feed>,
    checkpoints: HashMap<String, Checkpoint>,
    /// The checkpoint of the last batch, until its trail has stored it.
    unstored: Option<(RecordingKey, Checkpoint)>,
    changed: Option<Instant>,
    /// The sandboxes that are only names, with when each last had a record.
    sandboxes: HashMap<RecordingKey, Instant>,
    closing: HashSet<RecordingKey>,
    /// The names of other sandboxes that have ended.
    ended: Recent<String, ()>,
    error: Option<String>,
}

impl HostLogs {
    pub fn resume(
        folder: DataFolder,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> HostLogs {
        let saved = fs::read(checkpoint_file(&folder))
            .ok()
            .and_then(|json| serde_json::from_slice::<Vec<Checkpoint>>(&json).ok());
        let stored = registry
            .orphans()
            .filter_map(|(_, trail)| Reader::open(trail).ok()?.checkpoints().ok());
        let mut all: Vec<_> = saved
            .into_iter()
            .chain(stored)
            .flatten()
            .filter(|at| at.key.starts_with(CHECKPOINT_KEY_PREFIX))
            .collect();
        all.sort_by_key(|at| at.made);
        let checkpoints: HashMap<_, _> = all.into_iter().map(|at| (at.key.clone(), at)).collect();
        let (specs, feed, unstored, sandboxes, closing, error) = Default::default();
        let (changed, ended) = (
            (!checkpoints.is_empty()).then(Instant::now),
            Recent::new(1024),
        );
        let mut logs = HostLogs {
            folder,
            specs,
            feed,
            checkpoints,
            unstored,
            changed,
            sandboxes,
            closing,
            ended,
            error,
        };
        logs.save();
        let observed = registry
            .orphans()
            .filter(|(identity, _)| !identity.starts_with(LOG_IDENTITY_PREFIX));
        observed
            .flat_map(|(_, trail)| Reader::open(trail))
            .for_each(|trail| logs.ended.insert(trail.about.sandbox.name, ()));
        let parts = registry.orphans().filter_map(|(identity, _)| {
            identity.strip_prefix(LOG_IDENTITY_PREFIX)?.split_once(':')
        });
        let names: Vec<_> = parts
            .filter_map(|(uid, name)| Some((name.to_owned(), uid.parse().ok()?)))
            .collect();
        for (name, uid) in names {
            logs.open(name, uid, registry, collector);
        }
        logs
    }

    pub fn configure(&mut self, specs: &[LogSpec], collector: &mut Collector) -> Result<()> {
        let hooks = LogSpec::in_folder("sandtrail", &self.folder.hooks(), ".jsonl")?;
        self.checkpoints
            .extend(self.unstored.take().map(|(_, at)| (at.key.clone(), at)));
        let checkpoints = self.checkpoints.values().cloned().collect();
        let task = Task {
            owner: CHECKPOINT_KEY_PREFIX,
            specs: specs.iter().cloned().chain([hooks]).collect(),
            checkpoints,
            ..Task::default()
        };
        (self.specs, self.feed, self.error) = (
            specs.to_vec(),
            Some(tailer::start(task, collector.waker_handle())),
            None,
        );
        collector.linger = if specs.is_empty() {
            LINGER_FOR_PROXIES
        } else {
            LINGER
        };
        for spec in specs {
            let so_far = if spec.paths().next().is_some() {
                ""
            } else {
                "; no file matches yet"
            };
            log::info!("reading {} as {}{so_far}", spec.glob, spec.format.name);
        }
        Ok(())
    }

    pub fn tick(&mut self, registry: &mut SandboxRegistry, collector: &mut Collector) {
        // Whatever is left after these has no ring of its own.
        for turn in 1..=BATCHES_PER_TICK {
            let Some(batch) = self
                .confirm_stored(collector)
                .then(|| self.feed.as_mut()?.take())
                .flatten()
            else {
                break;
            };
            self.deliver(batch, registry, collector);
            if turn == BATCHES_PER_TICK {
                collector.waker_handle().ring();
            }
        }
        let quiet: Vec<_> = self
            .sandboxes
            .iter()
            .filter(|(_, last_record)| last_record.elapsed() > IDLE_TIMEOUT)
            .map(|(key, _)| *key)
            .collect();
        for key in quiet {
            self.close(key, registry, collector);
        }
        if self
            .changed
            .is_some_and(|changed| changed.elapsed() > SAVE_INTERVAL)
        {
            self.save();
        }
    }

    /// A trail has been closed, and the next daemon will not look into it.
    pub fn trail_closed(&mut self, key: RecordingKey, name: Option<String>, collector: &Collector) {
        let was_only_a_name = self.closing.remove(&key);
        name.filter(|_| !was_only_a_name)
            .into_iter()
            .for_each(|name| self.ended.insert(name, ()));
        self.save_all(collector);
    }

    pub fn save_all(&mut self, collector: &Collector) {
        self.confirm_stored(collector);
        self.save();
    }

    pub fn health(&self) -> Vec<Health> {
        let of_spec = |spec: &LogSpec| Health::new(format!("logs {}", spec.glob), None);
        self.specs
            .iter()
            .map(of_spec)
            .chain(
                self.error
                    .clone()
                    .map(|why| Health::new("logs".into(), Some(why))),
            )
            .collect()
    }

    /// Returns whether the last batch has been stored.
    fn confirm_stored(&mut self, collector: &Collector) -> bool {
        let is_stored = |(key, _): &mut (RecordingKey, _)| {
            collector
                .recordings
                .get(key)
                .is_none_or(|it| it.has_stored_logs())
        };
        if let Some((_, at)) = self.unstored.take_if(is_stored) {
            self.advance(at);
        }
        self.unstored.is_none()
    }

    fn advance(&mut self, at: Checkpoint) {
        self.checkpoints.insert(at.key.clone(), at);
        self.changed.get_or_insert_with(Instant::now);
    }

    fn deliver(&mut self, batch: Batch, registry: &mut SandboxRegistry, collector: &mut Collector) {
        let (at, address) = match (batch.checkpoint.clone(), batch.claims.first()) {
            (Some(at), Some(first)) => (at, &first.address),
            (Some(at), None) => return self.advance(at),
            // It is about a log as a whole, and so about no one sandbox.
            (None, first) => {
                self.error = first.map(|claim| sentence(&claim.event));
                return self.error.iter().for_each(|error| log::warn!("{error}"));
            }
        };
        let (path, hooks) = (Path::new(&at.path), self.folder.hooks());
        let folder = path
            .parent()
            .filter(|folder| *folder != hooks)
            .and_then(Path::file_name);
        let of_file = || {
            folder
                .into_iter()
                .chain(path.file_prefix())
                .map(|part| part.to_string_lossy())
                .collect::<Vec<_>>()
                .join("-")
        };
        let name = address
            .sandbox
            .as_deref()
            .or(address.session.as_deref())
            .map_or_else(of_file, str::to_owned);
        let Some(key) = self.sandbox_named(&name, User::current().uid, registry, collector) else {
            return;
        };
        let is_deleted = batch
            .claims
            .last()
            .is_some_and(|last| is_deletion(&last.event));
        collector.store_log_batch(key, batch);
        self.unstored = Some((key, at));
        if is_deleted {
            self.close(key, registry, collector);
        }
    }

    /// The sandbox that a user's record names, or else a logs-only one of that user's.
    pub fn sandbox_named(
        &mut self,
        name: &str,
        uid: u32,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> Option<RecordingKey> {
        // A name leads to its newest trail, which must not be one that has only the last records.
        let has_ended =
            registry.find_by_name(name, uid).is_none() && self.ended.get(name).is_some();
        let name = if has_ended {
            format!("{name}.late")
        } else {
            name.to_owned()
        };
        let key = registry
            .find_by_name(&name, uid)
            .or_else(|| self.open(name, uid, registry, collector))?;
        self.sandboxes
            .entry(key)
            .and_modify(|last_record| *last_record = Instant::now());
        Some(key)
    }

    /// Only a sandbox that is only a name is ended by its logs.
    fn close(
        &mut self,
        key: RecordingKey,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        if self.sandboxes.remove(&key).is_some() {
            self.closing.insert(key);
            registry.close(key, collector);
        }
    }

    fn open(
        &mut self,
        name: String,
        uid: u32,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> Option<RecordingKey> {
        let quietest = self
            .sandboxes
            .iter()
            .min_by_key(|(_, last_record)| **last_record)
            .map(|(key, _)| *key);
        if let Some(key) = quietest.filter(|_| self.sandboxes.len() >= SANDBOXES_MAX) {
            self.close(key, registry, collector);
        }
        let found = FoundSandbox {
            user: Some(User::with_uid(uid)),
            ..FoundSandbox::new(format!("{LOG_IDENTITY_PREFIX}{uid}:{name}"), name)
        };
        let key = registry.open(found, None, collector.clock.now(), collector)?;
        self.sandboxes.insert(key, Instant::now());
        Some(key)
    }

    fn save(&mut self) {
        let (file, all): (_, Vec<_>) = (
            checkpoint_file(&self.folder),
            self.checkpoints.values().collect(),
        );
        let write = || -> Result<()> {
            self.folder.prepare("cursors")?;
            let unfinished = file.with_extension("new");
            File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&unfinished)?
                .write_all(&serde_json::to_vec(&all)?)?;
            Ok(fs::rename(unfinished, &file)?)
        };
        if let Some(Err(error)) = self.changed.take().map(|_| write()) {
            log::warn!(
                "cannot write {}: {error:#}; after a restart, logs may be read twice",
                file.display()
            );
        }
    }
}

fn checkpoint_file(folder: &DataFolder) -> PathBuf {
    folder.0.join("cursors/logs.json")
}

fn is_deletion(event: &Event) -> bool {
    let log = event.detail().log.as_ref();
    log.is_some_and(|log| {
        (log.class.as_deref(), log.message.as_deref())
            == (Some("sandbox_state_change"), Some("deleted"))
    })
}
