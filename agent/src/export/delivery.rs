//! The loop that moves a cursor forward as a destination accepts events.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::{Cursors, Destination, Outcome};
use crate::event::Entry;
use crate::trail::Follower;

const BACKOFF_FIRST: Duration = Duration::from_millis(100);
const BACKOFF_MAX: Duration = Duration::from_secs(30);
/// The longest wait that a receiver can ask for.
const RETRY_AFTER_MAX: Duration = Duration::from_secs(300);
/// How often a request that makes the receiver fail is tried: for about a minute.
const TRIES: u32 = 10;
/// At the end of a run, how long a destination may accept nothing before it is given up on.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Progress {
    /// Every event up to here has been dealt with.
    cursor: u64,
    rejected: u64,
    complaint: String,
    is_held: bool,
    /// The run has ended, so backing off for long would only waste its last chance.
    is_urgent: bool,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Progress>>);

impl Shared {
    fn hold(&self, destination: &Destination, why: String) {
        let mut progress = self.get();
        if !std::mem::replace(&mut progress.is_held, true) {
            log::warn!("cannot send to {}: {why}; trying again", destination.name);
        }
        progress.complaint = why;
    }

    fn get(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Delivery {
    pub destination: String,
    progress: Shared,
    thread: JoinHandle<Result<()>>,
}

impl Delivery {
    /// `feed` waits for more events, and gives `None` when there will be no more.
    pub fn start(
        mut destination: Destination,
        mut feed: impl FnMut() -> Result<Option<Vec<Entry>>> + Send + 'static,
    ) -> Delivery {
        let (name, progress) = (destination.name.clone(), Shared::default());
        let shared = progress.clone();
        let thread = thread::spawn(move || {
            let mut limit = usize::MAX;
            while let Some(mut entries) = feed()? {
                let last = entries.last().map(|entry| entry.seq);
                entries.retain(|entry| destination.takes(&entry.event));
                deliver(&mut destination, &entries, &mut limit, &shared);
                last.into_iter().for_each(|last| shared.get().cursor = last);
            }
            Ok(())
        });
        Delivery { destination: name, progress, thread }
    }

    /// Delivers one trail, and notes in `cursors` how far it has got. `show` is told of that too.
    pub fn of_trail(
        destination: Destination,
        mut follower: Follower,
        cursors: Cursors,
        show: impl Fn(u64) + Send + 'static,
    ) -> Delivery {
        let (trail, mut saved) = (PathBuf::from(&follower.reader.about.sandbox.id), follower.reader.cursor);
        follower.reader.with_routine = destination.with_routine;
        Delivery::start(destination, move || {
            // Being asked for more means that the last batch has been dealt with.
            if std::mem::replace(&mut saved, follower.reader.cursor) != saved {
                cursors.save(&trail, saved);
                show(saved);
            }
            follower.next_batch()
        })
    }

    /// Why events are being held just now.
    pub fn complaint(&self) -> Option<String> {
        let progress = self.progress.get();
        progress.is_held.then(|| progress.complaint.clone())
    }

    /// Waits for the rest to be sent, for as long as it keeps going.
    pub fn finish(self) -> Result<()> {
        self.progress.get().is_urgent = true;
        let (mut cursor, mut moved) = (0, Instant::now());
        while !self.thread.is_finished() && moved.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(2));
            if std::mem::replace(&mut cursor, self.progress.get().cursor) != cursor {
                moved = Instant::now();
            }
        }
        let Progress { rejected, complaint, .. } = std::mem::take(&mut *self.progress.get());
        if !self.thread.is_finished() {
            let why = if complaint.is_empty() { "it does not answer" } else { &complaint };
            bail!(
                "events from seq {} on did not reach {}: {why}. They are still in the trail",
                cursor + 1,
                self.destination
            );
        }
        self.thread.join().map_err(|_| anyhow!("the exporter failed"))??;
        if rejected > 0 {
            bail!("{} rejected {rejected} events: {complaint}. They are still in the trail", self.destination);
        }
        Ok(())
    }
}

/// Returns once each event has been accepted or finally rejected. `limit` is the most that the receiver takes at once.
fn deliver(destination: &mut Destination, mut entries: &[Entry], limit: &mut usize, progress: &Shared) {
    let (mut backoff, mut tries) = (BACKOFF_FIRST, 0);
    while !entries.is_empty() {
        let (count, outcome) = destination.sink.send(&entries[..entries.len().min(*limit)]);
        tries += 1;
        let (rejected, complaint) = match outcome {
            Outcome::Accepted => (0, None),
            Outcome::PartlyRejected(rejected, why) => (rejected, Some(why)),
            Outcome::TooLarge if count > 1 => {
                *limit = count / 2;
                continue;
            }
            Outcome::TooLarge => (1, Some("one is too large".into())),
            Outcome::Failed(why) if tries >= TRIES => (count as u64, Some(why)),
            Outcome::Rejected(why) => (count as u64, Some(why)),
            Outcome::Hold(Some(asked), why) => {
                progress.hold(destination, why);
                thread::sleep(asked.clamp(BACKOFF_FIRST, RETRY_AFTER_MAX));
                continue;
            }
            Outcome::Hold(None, why) | Outcome::Failed(why) => {
                progress.hold(destination, why);
                back_off(backoff, progress);
                backoff = (backoff * 2).min(BACKOFF_MAX);
                continue;
            }
        };
        // One large event must not keep the batches small for ever.
        if count == *limit {
            *limit += count.div_ceil(8);
        }
        let mut progress = progress.get();
        progress.cursor = entries[count - 1].seq;
        progress.rejected += rejected;
        progress.is_held = false;
        progress.complaint = complaint.unwrap_or_else(|| std::mem::take(&mut progress.complaint));
        (entries, backoff, tries) = (&entries[count..], BACKOFF_FIRST, 0);
    }
}

fn back_off(wait: Duration, progress: &Shared) {
    const WHEN_URGENT: Duration = Duration::from_millis(500);
    let started = Instant::now();
    while started.elapsed() < if progress.get().is_urgent { wait.min(WHEN_URGENT) } else { wait } {
        thread::sleep(BACKOFF_FIRST);
    }
}
