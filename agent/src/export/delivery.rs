//! The loop that moves a cursor forward as a destination accepts events.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::parcel::pack;
use super::trace::Tracer;
use super::{Cursors, Destination, Outcome, Parcel, Standing};
use crate::trail::{Follower, Reader};

const BACKOFF_FIRST: Duration = Duration::from_millis(100);
const BACKOFF_MAX: Duration = Duration::from_secs(30);
/// The longest wait that a receiver can ask for.
const RETRY_AFTER_MAX: Duration = Duration::from_secs(300);
/// How long a request that makes the receiver fail is tried.
const FAILING_MAX: Duration = Duration::from_secs(60);
/// At the end of a run, how long a destination may accept nothing before it is given up on.
const PATIENCE: Duration = Duration::from_secs(5);

/// How long the last events are waited for.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// Someone is waiting for a command to end.
    Short,
    /// Sending is the job, so a receiver that is slow, or asks for time, gets it.
    Long,
}

pub struct Delivery {
    pub standing: Standing,
    /// Metrics are never sent later, so there is no advice to give about them.
    can_resume: bool,
    kind: &'static str,
    thread: JoinHandle<Result<()>>,
}

impl Delivery {
    /// `feed` waits for more events, and gives `None` when there will be no more.
    pub(super) fn start(
        mut destination: Destination,
        mut feed: impl FnMut() -> Result<Option<Vec<Parcel>>> + Send + 'static,
    ) -> Delivery {
        let (standing, can_resume, kind) = (
            destination.standing.clone(),
            !destination.is_of_metrics(),
            destination.kind,
        );
        let thread = thread::spawn(move || {
            let mut limit = usize::MAX;
            while let Some(mut parcels) = feed()? {
                let last = parcels.last().map(|parcel| parcel.seq);
                parcels.retain(|parcel| destination.takes(parcel));
                deliver(&mut destination, &parcels, &mut limit);
                destination.standing.get().offered += parcels.len() as u64;
                if let Some(last) = last {
                    destination.standing.get().cursor = last;
                }
            }
            Ok(())
        });
        Delivery {
            standing,
            can_resume,
            kind,
            thread,
        }
    }

    /// Delivers one trail, and notes in `cursors` how far it has got. `show` is told of that too.
    pub fn of_trail(
        destination: Destination,
        mut follower: Follower,
        cursors: Cursors,
        show: impl Fn(u64) + Send + 'static,
    ) -> Delivery {
        let (id, path) = (
            follower.reader.about.sandbox.id.clone(),
            follower.reader.path().to_owned(),
        );
        let (trail, mut saved) = (PathBuf::from(&id), follower.reader.cursor);
        let (standing, cursors) = (
            destination.standing.clone(),
            Some(cursors).filter(|_| !destination.is_of_metrics()),
        );
        let mut tracer = destination.needs_traces().then(|| Tracer::new(id));
        follower.reader.with_routine = destination.with_routine;
        standing.get().cursor = saved;
        standing.measure_lag_by(move |cursor| {
            Reader::open(&path)
                .and_then(|reader| reader.last_seq())
                .map_or(0, |last| last.saturating_sub(cursor))
        });
        Delivery::start(destination, move || {
            // Being asked for more means that the last batch has been dealt with.
            if std::mem::replace(&mut saved, follower.reader.cursor) != saved {
                if let Some(cursors) = &cursors {
                    cursors.save(&trail, saved);
                }
                standing.get().cursor = saved;
                show(saved);
            }
            follower
                .next_batch()?
                .map(|entries| pack(entries, saved, &mut follower.reader, tracer.as_mut()))
                .transpose()
        })
    }

    /// Waits for the rest to be sent, for as long as it keeps going. `id` is the sandbox's.
    fn finish(self, patience: Patience, id: &str) -> Result<()> {
        let Delivery {
            standing,
            can_resume,
            kind,
            thread,
        } = self;
        standing.get().is_urgent = true;
        let (mut cursor, mut moved) = (0, Instant::now());
        let allowed = || {
            if patience == Patience::Long && !standing.get().is_hopeless {
                RETRY_AFTER_MAX
            } else {
                PATIENCE
            }
        };
        while !thread.is_finished() && moved.elapsed() < allowed() {
            thread::sleep(Duration::from_millis(2));
            if std::mem::replace(&mut cursor, standing.get().cursor) != cursor {
                moved = Instant::now();
            }
        }
        let (name, rejected) = (standing.name(), standing.get().rejected);
        let complaint = standing.get().complaint.clone();
        if !thread.is_finished() {
            if !can_resume {
                return Ok(());
            }
            let why = if standing.is_held() {
                &complaint
            } else {
                "it does not answer"
            };
            let first = cursor + 1;
            bail!(
                "events from seq {first} on did not reach {name}: {why}. They are still in the trail; `sandtrail export {id} --resume --to {kind}=…` sends them"
            );
        }
        thread
            .join()
            .map_err(|_| anyhow!("the exporter failed"))??;
        if rejected > 0 {
            bail!(
                "{name} rejected {rejected} events: {complaint}. They are still in the trail; `sandtrail export {id} --to {kind}=…` sends it all again"
            );
        }
        Ok(())
    }

    /// Finishes several at once, so that a dead one delays no other.
    pub fn finish_all(deliveries: Vec<Delivery>, patience: Patience, id: &str) -> Vec<Result<()>> {
        let finish = |delivery: Delivery| {
            let id = id.to_owned();
            thread::spawn(move || delivery.finish(patience, &id))
        };
        let waiting: Vec<_> = deliveries.into_iter().map(finish).collect();
        waiting.into_iter().flat_map(JoinHandle::join).collect()
    }
}

/// Returns once each event has been accepted or finally rejected. `limit` is the most that the receiver takes at once.
fn deliver(
    Destination { sink, standing, .. }: &mut Destination,
    mut parcels: &[Parcel],
    limit: &mut usize,
) {
    let (mut backoff, mut failing_since) = (BACKOFF_FIRST, None);
    while !parcels.is_empty() {
        let (count, outcome) = sink.send(&parcels[..parcels.len().min(*limit)]);
        standing.get().is_hopeless = matches!(outcome, Outcome::Hold(None, _));
        let rejection = match outcome {
            Outcome::Accepted => None,
            Outcome::PartlyRejected(rejected, why) => Some((rejected, why)),
            Outcome::TooLarge if count > 1 => {
                *limit = count / 2;
                continue;
            }
            Outcome::TooLarge => Some((1, "one is too large".into())),
            Outcome::Failed(why)
                if failing_since.get_or_insert_with(Instant::now).elapsed() >= FAILING_MAX =>
            {
                Some((count as u64, why))
            }
            Outcome::Rejected(why) => Some((count as u64, why)),
            Outcome::Hold(Some(asked), why) => {
                standing.hold(why);
                thread::sleep(asked.clamp(BACKOFF_FIRST, RETRY_AFTER_MAX));
                continue;
            }
            Outcome::Hold(None, why) | Outcome::Failed(why) => {
                standing.hold(why);
                back_off(backoff, standing);
                backoff = (backoff * 2).min(BACKOFF_MAX);
                continue;
            }
        };
        // One large event must not keep the batches small for ever.
        if count == *limit {
            *limit += count.div_ceil(8);
        }
        standing.advance(parcels[count - 1].seq, rejection);
        (parcels, backoff, failing_since) = (&parcels[count..], BACKOFF_FIRST, None);
    }
}

/// Waits for between three quarters of `wait` and all of it, so that a fleet does not come back in step.
fn back_off(wait: Duration, standing: &Standing) {
    const WHEN_URGENT: Duration = Duration::from_millis(500);
    let wait = wait - wait / 4 * (ulid::Ulid::generate().random() % 100) as u32 / 100;
    let started = Instant::now();
    while started.elapsed()
        < if standing.get().is_urgent {
            wait.min(WHEN_URGENT)
        } else {
            wait
        }
    {
        thread::sleep(BACKOFF_FIRST);
    }
}
