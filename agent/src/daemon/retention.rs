//! Keeping trails within their limits of age and size. What is oldest goes, and recording goes on.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::registry::SandboxRegistry;
use crate::collector::{Collector, RecordingKey};
use crate::config::RetentionConfig;
use crate::event::Time;
use crate::folder::DataFolder;
use crate::trail::{self, Writer, lock};

/// A trail is measured after this many events, or after a second if it has had any.
const EVENTS_BETWEEN_CHECKS: u64 = 2000;
/// Removing a segment holds up the loop, so none is larger than this.
const SEGMENT_MAX: u64 = 2 << 20;
/// A trail within its limits has about this many segments.
const SEGMENTS: u32 = 16;
const IDLE_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
struct TrailGrowth {
    /// The trail's next `seq`, the time and its size, when it was last measured.
    seq: u64,
    time: Time,
    size: u64,
    /// How much it has grown since its last segment ended.
    in_segment: u64,
    /// When its segments were last looked at for their age; at first, when it began.
    aged: Option<Time>,
}

pub struct RetentionManager {
    folder: DataFolder,
    pub limits: RetentionConfig,
    /// The bytes of all trails and their logs, and when they were counted.
    used: Option<(u64, Instant)>,
    growth: HashMap<RecordingKey, TrailGrowth>,
    grown_since_sweep: u64,
    swept: Option<Instant>,
}

impl RetentionManager {
    pub fn new(folder: DataFolder, limits: RetentionConfig) -> RetentionManager {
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
        (self.limits, self.swept) = (limits, None);
        self.growth.values_mut().for_each(|growth| growth.seq = 0);
    }

    pub fn forget(&mut self, key: RecordingKey) {
        self.growth.remove(&key);
    }

    pub fn interval(&self) -> Duration {
        (self.limits.max_age / 4).min(IDLE_AFTER)
    }

    pub fn used_bytes(&mut self) -> u64 {
        self.used
            .take_if(|(_, counted)| counted.elapsed() > Duration::from_secs(1));
        self.used
            .get_or_insert_with(|| {
                (
                    self.folder
                        .trails()
                        .iter()
                        .map(|path| trail::size_on_disk(path))
                        .sum(),
                    Instant::now(),
                )
            })
            .0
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
            let new = recording.writer.next_seq() - growth.seq;
            if new >= EVENTS_BETWEEN_CHECKS
                || (new > 0 && now > growth.time + Duration::from_secs(1))
            {
                self.grown_since_sweep += growth
                    .measure(&mut recording.writer, &self.limits, now)
                    .unwrap_or_else(log_trim_error);
            }
        }
        let is_due = self
            .swept
            .is_none_or(|swept| swept.elapsed() >= self.interval());
        if is_due || self.grown_since_sweep >= self.limits.max_total_size / u64::from(SEGMENTS) {
            (self.swept, self.grown_since_sweep) = (Some(Instant::now()), 0);
            self.sweep(collector, registry, now);
        }
    }

    fn sweep(&mut self, collector: &mut Collector, registry: &SandboxRegistry, now: Time) {
        let cutoff = now - self.limits.max_age;
        for (key, recording) in &mut collector.recordings {
            let (growth, was_open) = (
                self.growth.entry(*key).or_default(),
                recording.writer.is_open(),
            );
            if now
                >= *growth.aged.get_or_insert(recording.writer.started())
                    + self.limits.max_age / SEGMENTS
            {
                growth.aged = Some(now);
                let _ = growth
                    .age(&mut recording.writer, cutoff, now)
                    .map_err(log_trim_error);
            }
            if !was_open || now > recording.last_written + IDLE_AFTER {
                recording.release_resources(now > recording.last_written + IDLE_AFTER);
            }
        }

        let ours: HashSet<_> = collector
            .recordings
            .values()
            .map(|recording| recording.writer.path())
            .chain(registry.orphans().map(|(_, trail)| trail))
            .collect();
        let others = self
            .folder
            .trails()
            .into_iter()
            .filter(|path| !ours.contains(&**path));
        let (live, mut finished): (Vec<PathBuf>, Vec<PathBuf>) =
            others.partition(|path| lock::is_held(path));
        let changed = |path: &PathBuf| {
            std::fs::metadata(path).map_or(now, |status| {
                Time(std::os::unix::fs::MetadataExt::mtime(&status).saturating_mul(1_000_000_000))
            })
        };
        finished
            .sort_by_cached_key(|path| (changed(path), path.file_name().map(ToOwned::to_owned)));
        let is_old = |path: &mut PathBuf| changed(path) + Duration::from_secs(1) < cutoff;
        finished
            .extract_if(.., is_old)
            .for_each(|path| delete(&path, "max_age"));

        let hook_logs = std::fs::read_dir(self.folder.hooks())
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        hook_logs
            .filter(|log| changed(log) < cutoff - IDLE_AFTER)
            .for_each(|log| drop(std::fs::remove_file(log)));

        // Each user's trails are in one folder.
        let mut by_user: HashMap<PathBuf, u64> = HashMap::default();
        let growing = collector
            .recordings
            .iter()
            .filter_map(|(key, it)| Some((it.writer.path(), self.growth.get(key)?.size)));
        for (path, size) in growing.chain(
            live.iter()
                .chain(&finished)
                .map(|path| (&**path, trail::size_on_disk(path))),
        ) {
            *by_user.entry(path.with_file_name("")).or_default() += size;
        }
        // Whoever uses most gives way, so that a flood costs no other user's past.
        while by_user.values().sum::<u64>() > self.limits.max_total_size
            && let Some((folder, used)) = by_user.iter_mut().max_by_key(|(_, used)| **used)
            && let freed @ 1.. = self.make_room(folder, &mut finished, collector, now)
        {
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

impl TrailGrowth {
    /// Returns how much the trail has grown.
    fn measure(&mut self, writer: &mut Writer, limits: &RetentionConfig, now: Time) -> Result<u64> {
        let size = writer.size()?;
        let grown = size.saturating_sub(std::mem::replace(&mut self.size, size));
        (self.time, self.in_segment) = (now, self.in_segment + grown);
        if self.in_segment
            >= (limits.max_sandbox_size.min(limits.max_total_size) / u64::from(SEGMENTS))
                .min(SEGMENT_MAX)
        {
            self.end_segment(writer, now)?;
        }
        while self.size > limits.max_sandbox_size && self.cut(writer, now)? > 0 {}
        self.seq = writer.next_seq();
        Ok(grown)
    }

    fn age(&mut self, writer: &mut Writer, cutoff: Time, now: Time) -> Result<()> {
        self.end_segment(writer, now)?;
        while writer.trim(cutoff, now)? {}
        self.size = writer.size()?;
        Ok(())
    }

    fn end_segment(&mut self, writer: &mut Writer, now: Time) -> Result<()> {
        self.in_segment = 0;
        writer.end_segment(now)
    }

    /// Removes segments until that has freed something, and returns how many bytes.
    fn cut(&mut self, writer: &mut Writer, now: Time) -> Result<u64> {
        let before = self.size;
        while self.size >= before && writer.trim(Time::MAX, now)? {
            self.size = writer.size()?;
        }
        Ok(before.saturating_sub(self.size))
    }
}

fn log_trim_error(error: anyhow::Error) -> u64 {
    log::debug!("cannot trim a trail: {error:#}");
    0
}
