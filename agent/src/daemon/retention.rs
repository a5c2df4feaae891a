//! Keeping trails within their limits of age and size, by removing the oldest events first.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::registry::SandboxRegistry;
use crate::collector::{Collector, RecordingKey};
use crate::config::RetentionConfig;
use crate::data_dir::DataDir;
use crate::event::Time;
use crate::trail::{self, TrailGrowth, lock};

const IDLE_AFTER: Duration = Duration::from_secs(60);

pub struct RetentionManager {
    folder: DataDir,
    pub limits: RetentionConfig,
    /// The bytes of all trails and their write-ahead logs, and when they were counted.
    used: Option<(u64, Instant)>,
    growth: HashMap<RecordingKey, TrailGrowth>,
    grown_since_sweep: u64,
    swept: Option<Instant>,
}

impl RetentionManager {
    pub fn new(folder: DataDir, limits: RetentionConfig) -> RetentionManager {
        RetentionManager {
            folder,
            limits,
            used: None,
            growth: HashMap::default(),
            grown_since_sweep: 0,
            swept: None,
        }
    }

    pub fn configure(&mut self, limits: RetentionConfig) {
        self.limits = limits;
        // Have the next tick measure and sweep every trail.
        self.swept = None;
        for growth in self.growth.values_mut() {
            growth.forget_measurement();
        }
    }

    pub fn forget(&mut self, key: RecordingKey) {
        self.growth.remove(&key);
    }

    /// The time between sweeps.
    pub fn interval(&self) -> Duration {
        (self.limits.max_age / 4).min(IDLE_AFTER)
    }

    /// The size of all trails. It is counted at most once a second, since any user can ask.
    pub fn used_bytes(&mut self) -> u64 {
        if let Some((bytes, counted)) = self.used
            && counted.elapsed() <= Duration::from_secs(1)
        {
            return bytes;
        }
        let bytes = self
            .folder
            .trails()
            .iter()
            .map(|path| trail::size_on_disk(path))
            .sum();
        self.used = Some((bytes, Instant::now()));
        bytes
    }

    pub fn free_bytes(&self) -> Option<u64> {
        rustix::fs::statvfs(&self.folder.0)
            .ok()
            .map(|disk| disk.f_bavail * disk.f_frsize)
    }

    pub fn tick(&mut self, collector: &mut Collector, registry: &SandboxRegistry) {
        let now = collector.clock.now();
        for (key, recording) in collector
            .recordings
            .iter_mut()
            .filter(|(_, recording)| recording.writer.is_open())
        {
            let growth = self.growth.entry(*key).or_default();
            let RetentionConfig {
                max_sandbox_size,
                max_total_size,
                ..
            } = self.limits;
            self.grown_since_sweep += growth
                .check(
                    &mut recording.writer,
                    max_sandbox_size,
                    Some(max_total_size),
                    now,
                )
                .unwrap_or_else(log_trim_error);
        }
        let is_due = self
            .swept
            .is_none_or(|swept| swept.elapsed() >= self.interval());
        if is_due
            || self.grown_since_sweep
                >= self.limits.max_total_size / u64::from(TrailGrowth::SEGMENTS)
        {
            self.swept = Some(Instant::now());
            self.grown_since_sweep = 0;
            self.sweep(collector, registry, now);
        }
    }

    fn sweep(&mut self, collector: &mut Collector, registry: &SandboxRegistry, now: Time) {
        let cutoff = now - self.limits.max_age;
        self.sweep_recordings(collector, cutoff, now);

        let mut ours: HashSet<_> = collector
            .recordings
            .values()
            .map(|recording| recording.writer.path())
            .collect();
        ours.extend(registry.orphans().map(|(_, trail)| trail));
        let mut others = self.folder.trails();
        others.retain(|path| !ours.contains(&**path));
        let (live, mut finished): (Vec<PathBuf>, Vec<PathBuf>) =
            others.into_iter().partition(|path| lock::is_held(path));

        let modified = |path: &Path| match std::fs::metadata(path) {
            Ok(status) => Time(status.mtime().saturating_mul(1_000_000_000)),
            Err(_) => now,
        };
        finished
            .sort_by_cached_key(|path| (modified(path), path.file_name().map(ToOwned::to_owned)));
        for path in finished.extract_if(.., |path| modified(path) + Duration::from_secs(1) < cutoff)
        {
            delete(&path, "max_age");
        }
        if let Ok(hook_logs) = std::fs::read_dir(self.folder.hooks()) {
            for log in hook_logs.flatten().map(|entry| entry.path()) {
                if modified(&log) < cutoff - IDLE_AFTER {
                    let _ = std::fs::remove_file(log);
                }
            }
        }
        self.enforce_total_size(&live, finished, collector, now);
    }

    /// Removes old events from the daemon's own trails, and frees the resources of idle ones.
    fn sweep_recordings(&mut self, collector: &mut Collector, cutoff: Time, now: Time) {
        for (key, recording) in &mut collector.recordings {
            let growth = self.growth.entry(*key).or_default();
            let was_open = recording.writer.is_open();
            let aged = *growth.aged.get_or_insert(recording.writer.started());
            if now >= aged + self.limits.max_age / TrailGrowth::SEGMENTS {
                growth.aged = Some(now);
                if let Err(error) = growth.age(&mut recording.writer, cutoff, now) {
                    log_trim_error(error);
                }
            }
            let is_idle = now > recording.last_written + IDLE_AFTER;
            if !was_open || is_idle {
                recording.release_resources(is_idle);
            }
        }
        crate::allocator::trim();
    }

    /// Frees space until all trails fit. `live` are other collectors' trails, which are only
    /// counted. `finished` is sorted oldest first.
    fn enforce_total_size(
        &mut self,
        live: &[PathBuf],
        mut finished: Vec<PathBuf>,
        collector: &mut Collector,
        now: Time,
    ) {
        // Each user's trails are in one folder.
        let mut by_user: HashMap<PathBuf, u64> = HashMap::default();
        for (key, recording) in &collector.recordings {
            if let Some(growth) = self.growth.get(key) {
                let folder = recording.writer.path().with_file_name("");
                *by_user.entry(folder).or_default() += growth.size;
            }
        }
        for path in live.iter().chain(&finished) {
            *by_user.entry(path.with_file_name("")).or_default() += trail::size_on_disk(path);
        }
        // Take from the user who uses most, so that one user's flood deletes nobody else's trails.
        while by_user.values().sum::<u64>() > self.limits.max_total_size
            && let Some((folder, used)) = by_user.iter_mut().max_by_key(|(_, used)| **used)
        {
            let freed = self.make_room(folder, &mut finished, collector, now);
            if freed == 0 {
                break;
            }
            *used = used.saturating_sub(freed);
        }
    }

    /// Deletes the oldest finished trail in `folder`, or else trims the largest live one. Returns
    /// the bytes freed.
    fn make_room(
        &mut self,
        folder: &Path,
        finished: &mut Vec<PathBuf>,
        collector: &mut Collector,
        now: Time,
    ) -> u64 {
        if let Some(oldest) = finished
            .extract_if(.., |path| path.starts_with(folder))
            .next()
        {
            let size = trail::size_on_disk(&oldest);
            delete(&oldest, "max_total_size");
            return size.max(1);
        }
        let theirs = collector
            .recordings
            .iter_mut()
            .filter(|(_, recording)| recording.writer.path().starts_with(folder));
        let largest = theirs.max_by_key(|(key, _)| self.growth.get(key).map(|growth| growth.size));
        largest.map_or(0, |(key, it)| {
            self.growth
                .entry(*key)
                .or_default()
                .cut(&mut it.writer, now)
                .unwrap_or_else(log_trim_error)
        })
    }
}

fn delete(path: &Path, limit: &str) {
    trail::delete(path);
    log::info!(
        "deleted the trail {}, to keep within {limit}",
        path.display()
    );
}

/// Returns the number of bytes that were freed, which is none.
fn log_trim_error(error: anyhow::Error) -> u64 {
    log::debug!("cannot trim a trail: {error:#}");
    0
}
