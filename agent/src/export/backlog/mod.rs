//! Exporting many trails as they grow, each from a cursor that is kept on disk.

mod feed;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use self::feed::BacklogFeed;
use super::{Delivery, ExportCursors, ExportDestination, Flusher, SETTLE_DELAY, SinkStatus};
use crate::data_dir::{DataDir, trail_id};
use crate::trail::TrailReader;
use crate::view::text::count;

const CURSORS_FOLDER: &str = "cursors";

/// How far one trail has been sent, has settled and has been written, each as a `seq`.
#[derive(Clone, Copy, Default)]
struct TrailProgress {
    sent: u64,
    settled: u64,
    written: u64,
    is_complete: bool,
}

#[derive(Default)]
struct BacklogState {
    trails: Mutex<BTreeMap<PathBuf, TrailProgress>>,
    changed: Condvar,
}

impl BacklogState {
    fn trails(&self) -> MutexGuard<'_, BTreeMap<PathBuf, TrailProgress>> {
        self.trails.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct ExportBacklog {
    shared: Arc<BacklogState>,
    cursors: ExportCursors,
    pub status: SinkStatus,
    last_update: Instant,
    is_settling: bool,
    flusher: Option<Flusher>,
}

impl ExportBacklog {
    pub fn start(destination: ExportDestination, folder: &DataDir) -> Result<ExportBacklog> {
        if destination.is_first {
            log::info!("sending events to {}", destination.name);
        }
        let shared = Arc::new(BacklogState::default());
        let cursors =
            ExportCursors::new(folder.prepare(format!("{CURSORS_FOLDER}/{}", destination.key))?);
        for trail in folder.trails() {
            if let Some(sent) = cursors.load(&trail)
                && let Ok(reader) = TrailReader::open(&trail)
            {
                let written = reader.last_seq()?;
                shared.trails().insert(
                    trail,
                    TrailProgress {
                        sent,
                        settled: written,
                        written,
                        is_complete: !reader.is_unfinished(),
                    },
                );
            }
        }
        let mut feed = BacklogFeed::new(
            shared.clone(),
            cursors.clone(),
            destination.with_routine,
            destination.needs_traces(),
        );
        let flusher = destination.sink.flusher();
        let Delivery { status, .. } = Delivery::start(destination, move || Ok(Some(feed.next())));
        let measured = shared.clone();
        status.set_lag_probe(move |_| {
            measured
                .trails()
                .values()
                .map(|it| it.written.saturating_sub(it.sent))
                .sum()
        });
        Ok(ExportBacklog {
            shared,
            cursors,
            status,
            last_update: Instant::now(),
            is_settling: false,
            flusher,
        })
    }

    /// Warns about unsent events of destinations that are no longer configured.
    pub fn warn_about_abandoned(destinations: &[ExportDestination], folder: &DataDir) {
        let all = std::fs::read_dir(folder.0.join(CURSORS_FOLDER))
            .into_iter()
            .flatten()
            .flatten();
        for old in all.filter(|old| {
            destinations
                .iter()
                .all(|destination| old.file_name() != *destination.key)
        }) {
            let cursors = ExportCursors::new(old.path());
            let is_owed = |trail: &PathBuf| {
                let last = || {
                    TrailReader::open(trail)
                        .and_then(|reader| reader.last_seq())
                        .unwrap_or(0)
                };
                cursors.load(trail).is_some_and(|sent| sent < last())
            };
            let owed: Vec<_> = folder
                .trails()
                .into_iter()
                .filter(is_owed)
                .map(|trail| trail_id(&trail))
                .collect();
            if let Some(first) = owed.first() {
                log::warn!(
                    "an export that is no longer configured has not had all of {}, such as {first}; configure it \
                     again, or send them with `sandtrail export` and remove {}",
                    count(owed.len() as u64, "trail"),
                    old.path().display()
                );
            }
        }
    }

    /// Records the last `seq` of each live trail. The previous call's events have now settled.
    pub fn update_live_trails<'a>(&mut self, live: impl Iterator<Item = (&'a Path, u64)>) {
        if self.last_update.elapsed() < SETTLE_DELAY {
            self.is_settling = true;
            return;
        }
        self.last_update = Instant::now();
        self.is_settling = false;
        let mut trails = self.shared.trails();
        for (trail, written) in live {
            let progress = self.entry(&mut trails, trail);
            progress.settled = std::mem::replace(&mut progress.written, written);
            self.is_settling |= progress.settled < written;
        }
        self.shared.changed.notify_one();
    }

    pub fn finish(&self, trail: &Path, last: u64) {
        let mut trails = self.shared.trails();
        let progress = self.entry(&mut trails, trail);
        *progress = TrailProgress {
            settled: last,
            written: last,
            is_complete: true,
            ..*progress
        };
        self.shared.changed.notify_one();
    }

    /// Sends the last metrics. Events need no flush, since their cursors are saved.
    pub fn flush_all(backlogs: Vec<ExportBacklog>, timeout: Duration) {
        let (busy, done) = std::sync::mpsc::channel::<()>();
        for flush in backlogs.into_iter().filter_map(|backlog| backlog.flusher) {
            let busy = busy.clone();
            std::thread::spawn(move || {
                flush();
                drop(busy);
            });
        }
        drop(busy);
        let _ = done.recv_timeout(timeout);
    }

    /// Whether [`Self::update_live_trails`] needs to be called again soon.
    pub fn is_settling(&self) -> bool {
        self.is_settling
    }

    fn entry<'a>(
        &self,
        trails: &'a mut BTreeMap<PathBuf, TrailProgress>,
        trail: &Path,
    ) -> &'a mut TrailProgress {
        trails.entry(trail.to_owned()).or_insert_with(|| {
            self.cursors.save(trail, 0);
            TrailProgress::default()
        })
    }
}
