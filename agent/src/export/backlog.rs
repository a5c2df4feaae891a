//! Exporting many trails as they grow, each from a cursor that is kept on disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::Result;

use super::{Delivery, Otlp, SETTLE};
use crate::event::Entry;
use crate::recent::Recent;
use crate::trail::{DataFolder, Reader};

/// All in `seq`.
#[derive(Clone, Copy, Default)]
struct Progress {
    sent: u64,
    settled: u64,
    written: u64,
    is_complete: bool,
}

#[derive(Default)]
struct Shared {
    trails: Mutex<BTreeMap<PathBuf, Progress>>,
    has_grown: Condvar,
}

impl Shared {
    fn trails(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Progress>> {
        self.trails.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Backlog {
    shared: Arc<Shared>,
    cursors: Cursors,
    delivery: Delivery,
    grown: Instant,
    is_settling: bool,
}

/// One small file for each trail that has not been sent whole.
#[derive(Clone)]
struct Cursors(PathBuf);

impl Cursors {
    fn file_for(&self, trail: &Path) -> PathBuf {
        self.0.join(trail.file_stem().unwrap_or_default())
    }

    fn save(&self, trail: &Path, sent: u64) {
        let (file, draft) = (self.file_for(trail), self.file_for(trail).with_extension("new"));
        // A cursor that could not be moved only causes duplicates.
        let _ = fs::write(&draft, sent.to_string()).and_then(|()| fs::rename(draft, file));
    }

    fn load(&self, trail: &Path) -> Option<u64> {
        fs::read_to_string(self.file_for(trail)).ok().map(|sent| sent.parse().unwrap_or(0))
    }
}

impl Backlog {
    pub fn start(otlp: Otlp, folder: &DataFolder) -> Result<Backlog> {
        log::info!("sending events to {otlp}");
        let (shared, cursors) = (Arc::new(Shared::default()), Cursors(folder.prepare("cursors/otlp")?));
        for trail in folder.trails() {
            if let Some((sent, reader)) = cursors.load(&trail).and_then(|sent| Some((sent, Reader::open(&trail).ok()?)))
            {
                let written = reader.last_seq()?;
                shared
                    .trails()
                    .insert(trail, Progress { sent, settled: written, written, is_complete: !reader.is_unfinished() });
            }
        }
        let mut feed = Feed { shared: shared.clone(), cursors: cursors.clone(), readers: Recent::new(8), last: None };
        let delivery = Delivery::start(otlp, move || Ok(Some(feed.next())));
        Ok(Backlog { shared, cursors, delivery, grown: Instant::now(), is_settling: false })
    }

    /// Takes the last `seq` of each live trail. What was there the time before has now settled.
    pub fn grow<'a>(&mut self, live: impl Iterator<Item = (&'a Path, u64)>) {
        if self.grown.elapsed() < SETTLE {
            self.is_settling = true;
            return;
        }
        (self.grown, self.is_settling) = (Instant::now(), false);
        let mut trails = self.shared.trails();
        for (trail, written) in live {
            let progress = self.entry(&mut trails, trail);
            progress.settled = std::mem::replace(&mut progress.written, written);
            self.is_settling |= progress.settled < written;
        }
        self.shared.has_grown.notify_one();
    }

    pub fn finish(&self, trail: &Path, last: u64) {
        let mut trails = self.shared.trails();
        let progress = self.entry(&mut trails, trail);
        *progress = Progress { settled: last, written: last, is_complete: true, ..*progress };
        self.shared.has_grown.notify_one();
    }

    /// Whether [`Backlog::grow`] needs to be called again soon.
    pub fn is_settling(&self) -> bool {
        self.is_settling
    }

    /// How many stored events have not been dealt with, routine ones included.
    pub fn lag(&self) -> u64 {
        self.shared.trails().values().map(|progress| progress.written.saturating_sub(progress.sent)).sum()
    }

    pub fn destination(&self) -> &str {
        &self.delivery.destination
    }

    pub fn complaint(&self) -> Option<String> {
        self.delivery.complaint()
    }

    fn entry<'a>(&self, trails: &'a mut BTreeMap<PathBuf, Progress>, trail: &Path) -> &'a mut Progress {
        trails.entry(trail.to_owned()).or_insert_with(|| {
            self.cursors.save(trail, 0);
            Progress::default()
        })
    }
}

struct Feed {
    shared: Arc<Shared>,
    cursors: Cursors,
    readers: Recent<PathBuf, Reader>,
    /// The trail of the last batch, and how far that went.
    last: Option<(PathBuf, u64)>,
}

impl Feed {
    /// Being asked for more means that the last batch has been dealt with. The trails take turns.
    fn next(&mut self) -> Vec<Entry> {
        let mut trails = self.shared.trails();
        let (previous, sent) = self.last.take().unwrap_or_default();
        if let Some(progress) = trails.get_mut(&previous) {
            progress.sent = sent;
            self.cursors.save(&previous, sent);
        }
        let (trail, progress) = loop {
            for (trail, _) in
                trails.extract_if(.., |_, progress| progress.is_complete && progress.sent >= progress.written)
            {
                let _ = fs::remove_file(self.cursors.file_for(&trail));
            }
            let (later, earlier) = (trails.iter().filter(|(trail, _)| **trail > previous), trails.iter());
            if let Some((trail, progress)) = later.chain(earlier).find(|(_, progress)| progress.sent < progress.settled)
            {
                break (trail.clone(), *progress);
            }
            trails = self.shared.has_grown.wait(trails).unwrap_or_else(PoisonError::into_inner);
        };
        drop(trails);

        let read = self.readers.take(&trail).map_or_else(|| Reader::open(&trail), Ok).and_then(|mut reader| {
            (reader.cursor, reader.with_routine) = (progress.sent, false);
            let batch = reader.read_up_to(progress.settled)?.map(|entries| (entries, reader.cursor));
            if !progress.is_complete {
                self.readers.insert(trail.clone(), reader);
            }
            Ok(batch)
        });
        let read = read
            .inspect_err(|error| log::warn!("{error:#}; its events up to seq {} are not exported", progress.settled));
        let (entries, cursor) = read.unwrap_or_default().unwrap_or((Vec::new(), progress.settled));
        self.last = Some((trail, cursor));
        entries
    }
}
