//! The host's logs, whose records go to the sandboxes that they name.
//!
//! One log can feed many trails. Its batches are stored in order, each with its checkpoint, so
//! the latest checkpoint in any trail says exactly where to resume. The checkpoints of closed
//! trails are kept in a file.
//!
//! A *log-only* sandbox is one that a log names, but that the daemon does not otherwise record.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::registry::{FoundSandbox, LOG_IDENTITY_PREFIX, SandboxRegistry};
use crate::bounded_cache::BoundedCache;
use crate::collector::{Collector, RecordingKey};
use crate::data_dir::DataDir;
use crate::event::{Event, Health};
use crate::sandbox::User;
use crate::source::logs::tailer::{self, TailTask};
use crate::source::logs::{Checkpoint, ClaimBatch, LogSpec, SourceFeed};
use crate::trail::TrailReader;
use crate::view::describe_line;

const CHECKPOINT_KEY_PREFIX: &str = "host:";
const BATCHES_PER_TICK: usize = 32;
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// How long a recording outlives its sandbox. It is longer than an idle tailer's poll interval.
const LINGER: Duration = Duration::from_millis(600);
const LINGER_FOR_PROXIES: Duration = Duration::from_millis(30);
/// A log-only sandbox ends when it has had no record for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// Beyond this many log-only sandboxes, the one that has been idle longest is closed.
const SANDBOXES_MAX: usize = 256;

pub struct HostLogs {
    folder: DataDir,
    specs: Vec<LogSpec>,
    feed: Option<SourceFeed>,
    checkpoints: HashMap<String, Checkpoint>,
    /// The checkpoint of the last batch, until its trail has stored it.
    unstored: Option<(RecordingKey, Checkpoint)>,
    /// When the checkpoints first differed from the saved ones.
    changed: Option<Instant>,
    /// The log-only sandboxes, each with the time of its last record.
    sandboxes: HashMap<RecordingKey, Instant>,
    /// The log-only sandboxes that are being closed.
    closing: HashSet<RecordingKey>,
    /// The names of other sandboxes that have ended.
    ended: BoundedCache<String, ()>,
    error: Option<String>,
}

impl HostLogs {
    /// Takes over an earlier daemon's checkpoints and log-only sandboxes.
    pub fn resume(
        folder: DataDir,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> HostLogs {
        let checkpoints = load_checkpoints(&folder, registry);
        let mut logs = HostLogs {
            folder,
            specs: Vec::new(),
            feed: None,
            changed: (!checkpoints.is_empty()).then(Instant::now),
            checkpoints,
            unstored: None,
            sandboxes: HashMap::default(),
            closing: HashSet::default(),
            ended: BoundedCache::new(1024),
            error: None,
        };
        logs.save();
        let mut log_only = Vec::new();
        for (identity, trail) in registry.orphans() {
            if let Some(rest) = identity.strip_prefix(LOG_IDENTITY_PREFIX) {
                if let Some((uid, name)) = rest.split_once(':')
                    && let Ok(uid) = uid.parse()
                {
                    log_only.push((name.to_owned(), uid));
                }
            } else if let Ok(reader) = TrailReader::open(trail) {
                logs.ended.insert(reader.header.sandbox.name, ());
            }
        }
        for (name, uid) in log_only {
            logs.open(name, uid, registry, collector);
        }
        logs
    }

    pub fn configure(&mut self, specs: &[LogSpec], collector: &mut Collector) -> Result<()> {
        let hooks = LogSpec::in_folder("sandtrail", &self.folder.hooks(), ".jsonl")?;
        self.checkpoints.extend(
            self.unstored
                .take()
                .map(|(_, checkpoint)| (checkpoint.key.clone(), checkpoint)),
        );
        let checkpoints = self.checkpoints.values().cloned().collect();
        let task = TailTask {
            key_prefix: CHECKPOINT_KEY_PREFIX,
            specs: specs.iter().cloned().chain([hooks]).collect(),
            checkpoints,
            ..TailTask::default()
        };
        self.specs = specs.to_vec();
        self.feed = Some(tailer::start(task, collector.waker_handle()));
        self.error = None;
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
        for turn in 1..=BATCHES_PER_TICK {
            if !self.confirm_stored(collector) {
                break;
            }
            let Some(batch) = self.feed.as_mut().and_then(SourceFeed::try_recv) else {
                break;
            };
            self.deliver(batch, registry, collector);
            if turn == BATCHES_PER_TICK {
                // The feed will not wake the loop again for batches that it has already sent.
                collector.waker_handle().wake();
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

    /// Saves the checkpoints, because the next daemon will not look into a closed trail.
    pub fn trail_closed(&mut self, key: RecordingKey, name: Option<String>, collector: &Collector) {
        let was_log_only = self.closing.remove(&key);
        if !was_log_only && let Some(name) = name {
            self.ended.insert(name, ());
        }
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

    /// Advances past the last batch if its trail has stored it. Returns whether nothing is
    /// unstored.
    fn confirm_stored(&mut self, collector: &Collector) -> bool {
        let is_stored = |(key, _): &mut (RecordingKey, _)| {
            collector
                .recordings
                .get(key)
                .is_none_or(|it| it.has_stored_logs())
        };
        if let Some((_, checkpoint)) = self.unstored.take_if(is_stored) {
            self.advance(checkpoint);
        }
        self.unstored.is_none()
    }

    fn advance(&mut self, checkpoint: Checkpoint) {
        self.checkpoints.insert(checkpoint.key.clone(), checkpoint);
        self.changed.get_or_insert_with(Instant::now);
    }

    fn deliver(
        &mut self,
        batch: ClaimBatch,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        let Some(checkpoint) = batch.checkpoint.clone() else {
            // It reports a problem with a log as a whole, which belongs to no one sandbox.
            self.error = batch
                .claims
                .first()
                .map(|claim| describe_line(&claim.event));
            if let Some(error) = &self.error {
                log::warn!("{error}");
            }
            return;
        };
        let Some(first) = batch.claims.first() else {
            self.advance(checkpoint);
            return;
        };
        let address = &first.address;
        let name = match address.sandbox.as_deref().or(address.session.as_deref()) {
            Some(name) => name.to_owned(),
            None => self.name_from_path(Path::new(&checkpoint.path)),
        };
        let Some(key) = self.sandbox_named(&name, User::current().uid, registry, collector) else {
            return;
        };
        let is_deleted = batch
            .claims
            .last()
            .is_some_and(|last| is_deletion(&last.event));
        collector.store_log_batch(key, batch);
        self.unstored = Some((key, checkpoint));
        if is_deleted {
            self.close(key, registry, collector);
        }
    }

    /// The sandbox's name for records that give none: `FOLDER-FILE`, or `FILE` for a hook's log.
    fn name_from_path(&self, path: &Path) -> String {
        let hooks = self.folder.hooks();
        let folder = path
            .parent()
            .filter(|folder| *folder != hooks)
            .and_then(Path::file_name);
        let parts = [folder, path.file_prefix()].into_iter().flatten();
        parts
            .map(|part| part.to_string_lossy())
            .collect::<Vec<_>>()
            .join("-")
    }

    /// The recording of the sandbox with this name. If the user has none, starts a log-only one.
    pub fn sandbox_named(
        &mut self,
        name: &str,
        uid: u32,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> Option<RecordingKey> {
        // Commands resolve a name to its newest trail, so late records get a name of their own.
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
        if let Some(last_record) = self.sandboxes.get_mut(&key) {
            *last_record = Instant::now();
        }
        Some(key)
    }

    /// Closes a log-only sandbox. Any other is left alone, since logs cannot end it.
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
        if self.sandboxes.len() >= SANDBOXES_MAX
            && let Some(key) = quietest
        {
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
        if self.changed.take().is_none() {
            return;
        }
        let file = checkpoint_file(&self.folder);
        if let Err(error) = self.write_checkpoints(&file) {
            log::warn!(
                "cannot write {}: {error:#}; after a restart, logs may be read twice",
                file.display()
            );
        }
    }

    fn write_checkpoints(&self, file: &Path) -> Result<()> {
        self.folder.prepare("cursors")?;
        let all: Vec<_> = self.checkpoints.values().collect();
        let temporary = file.with_extension("new");
        File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&temporary)?
            .write_all(&serde_json::to_vec(&all)?)?;
        Ok(fs::rename(temporary, file)?)
    }
}

fn checkpoint_file(folder: &DataDir) -> PathBuf {
    folder.0.join("cursors/logs.json")
}

fn is_deletion(event: &Event) -> bool {
    let log = event.detail().log.as_ref();
    log.is_some_and(|log| {
        (log.class.as_deref(), log.message.as_deref())
            == (Some("sandbox_state_change"), Some("deleted"))
    })
}

/// The latest checkpoint of each log, from the saved file and from the unfinished trails.
fn load_checkpoints(folder: &DataDir, registry: &SandboxRegistry) -> HashMap<String, Checkpoint> {
    let saved = fs::read(checkpoint_file(folder)).unwrap_or_default();
    let mut all: Vec<Checkpoint> = serde_json::from_slice(&saved).unwrap_or_default();
    for (_, trail) in registry.orphans() {
        if let Ok(reader) = TrailReader::open(trail) {
            all.extend(reader.checkpoints().unwrap_or_default());
        }
    }
    all.retain(|checkpoint| checkpoint.key.starts_with(CHECKPOINT_KEY_PREFIX));
    all.sort_by_key(|checkpoint| checkpoint.saved_at);
    all.into_iter()
        .map(|checkpoint| (checkpoint.key.clone(), checkpoint))
        .collect()
}
