//! Exporting many trails as they grow, each from a cursor that is kept on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::record::to_records;
use super::trace::SpanBuilder;
use super::{Cursors, Delivery, Destination, ExportRecord, Flusher, SETTLE, SinkStatus};
use crate::event::Time;
use crate::folder::{DataFolder, id_of};
use crate::recent::Recent;
use crate::trail::{About, Reader};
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

pub struct Backlog {
    shared: Arc<BacklogState>,
    cursors: Cursors,
    pub standing: SinkStatus,
    last_update: Instant,
    is_settling: bool,
    flusher: Option<Flusher>,
}

impl Backlog {
    pub fn start(destination: Destination, folder: &DataFolder) -> Result<Backlog> {
        if destination.is_first {
            log::info!("sending events to {}", destination.name);
        }
        let shared = Arc::new(BacklogState::default());
        let cursors =
            Cursors::new(folder.prepare(format!("{CURSORS_FOLDER}/{}", destination.key))?);
        for trail in folder.trails() {
            if let Some(sent) = cursors.load(&trail)
                && let Ok(reader) = Reader::open(&trail)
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
        let mut feed = BacklogFeed {
            shared: shared.clone(),
            cursors: cursors.clone(),
            readers: Recent::new(8),
            last: None,
            span_builders: destination.needs_traces().then(BTreeMap::new),
            with_routine: destination.with_routine,
        };
        let flusher = destination.sink.flusher();
        let Delivery {
            standing: status, ..
        } = Delivery::start(destination, move || Ok(Some(feed.next())));
        let measured = shared.clone();
        status.set_lag_probe(move |_| {
            measured
                .trails()
                .values()
                .map(|it| it.written.saturating_sub(it.sent))
                .sum()
        });
        Ok(Backlog {
            shared,
            cursors,
            standing: status,
            last_update: Instant::now(),
            is_settling: false,
            flusher,
        })
    }

    /// Warns about unsent events of destinations that are no longer configured.
    pub fn warn_of_abandoned(destinations: &[Destination], folder: &DataFolder) {
        let all = std::fs::read_dir(folder.0.join(CURSORS_FOLDER))
            .into_iter()
            .flatten()
            .flatten();
        for old in all.filter(|old| {
            destinations
                .iter()
                .all(|destination| old.file_name() != *destination.key)
        }) {
            let cursors = Cursors::new(old.path());
            let is_owed = |trail: &PathBuf| {
                let last = || {
                    Reader::open(trail)
                        .and_then(|reader| reader.last_seq())
                        .unwrap_or(0)
                };
                cursors.load(trail).is_some_and(|sent| sent < last())
            };
            let owed: Vec<_> = folder
                .trails()
                .into_iter()
                .filter(is_owed)
                .map(|trail| id_of(&trail))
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
    pub fn grow<'a>(&mut self, live: impl Iterator<Item = (&'a Path, u64)>) {
        if self.last_update.elapsed() < SETTLE {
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
    pub fn flush_all(backlogs: Vec<Backlog>, timeout: Duration) {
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

    /// Whether [`Backlog::grow`] needs to be called again soon.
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

struct BacklogFeed {
    shared: Arc<BacklogState>,
    cursors: Cursors,
    readers: Recent<PathBuf, Reader>,
    with_routine: bool,
    span_builders: Option<BTreeMap<PathBuf, SpanBuilder>>,
    /// The trail of the last batch, and how far that went.
    last: Option<(PathBuf, u64)>,
}

impl BacklogFeed {
    /// Waits for the next batch, which acknowledges the previous one. Trails take turns.
    fn next(&mut self) -> Vec<ExportRecord> {
        let previous = self.commit_last_batch();
        let (trail, progress) = self.wait_for_trail(&previous);

        let (records, cursor) = self.read(&trail, progress).unwrap_or_else(|error| {
            log::warn!(
                "{error:#}; its events up to seq {} are not exported",
                progress.settled
            );
            // The trail cannot be read, so only its id is known.
            let id = id_of(&trail);
            let mut about = About::new(id.clone(), None, Time::now());
            about.sandbox.id = id;
            (
                vec![ExportRecord::retention_gap(
                    &about,
                    progress.sent,
                    progress.settled,
                )],
                progress.settled,
            )
        });
        self.last = Some((trail, cursor));
        records
    }

    /// Moves the cursor past the last batch, and returns that batch's trail.
    fn commit_last_batch(&mut self) -> PathBuf {
        let (trail, sent) = self.last.take().unwrap_or_default();
        if let Some(progress) = self.shared.trails().get_mut(&trail) {
            progress.sent = sent;
            self.cursors.save(&trail, sent);
        }
        trail
    }

    /// Waits until a trail has settled events to send. Prefers the first one after `previous`.
    fn wait_for_trail(&mut self, previous: &PathBuf) -> (PathBuf, TrailProgress) {
        let mut trails = self.shared.trails();
        loop {
            for (trail, _) in trails.extract_if(.., |_, progress| {
                progress.is_complete && progress.sent >= progress.written
            }) {
                self.cursors.remove(&trail);
                if let Some(span_builders) = &mut self.span_builders {
                    span_builders.remove(&trail);
                }
            }
            let later = trails.iter().filter(|(trail, _)| *trail > previous);
            let mut in_turn = later.chain(trails.iter());
            if let Some((trail, progress)) = in_turn.find(|(_, it)| it.sent < it.settled) {
                return (trail.clone(), *progress);
            }
            trails = self
                .shared
                .changed
                .wait(trails)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Reads one batch. Also returns the `seq` that it reaches.
    fn read(
        &mut self,
        trail: &PathBuf,
        progress: TrailProgress,
    ) -> Result<(Vec<ExportRecord>, u64)> {
        let mut reader = self
            .readers
            .take(trail)
            .map_or_else(|| Reader::open(trail), Ok)?;
        reader.cursor = progress.sent;
        reader.with_routine = self.with_routine;
        reader.awaits_pending = true;
        let entries = reader.read_up_to(progress.settled)?.unwrap_or_else(|| {
            reader.cursor = progress.settled;
            Vec::new()
        });
        let begin = || SpanBuilder::new(reader.about.sandbox.id.clone());
        let span_builder = self
            .span_builders
            .as_mut()
            .map(|span_builders| span_builders.entry(trail.clone()).or_insert_with(begin));
        let records = to_records(entries, progress.sent, &mut reader, span_builder)?;
        let cursor = reader.cursor;
        if !progress.is_complete {
            self.readers.insert(trail.clone(), reader);
        }
        Ok((records, cursor))
    }
}
