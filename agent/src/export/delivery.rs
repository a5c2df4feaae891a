//! The loop that moves a cursor forward as a destination accepts events.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::record::to_records;
use super::trace::SpanBuilder;
use super::{ExportCursors, ExportDestination, ExportRecord, SendOutcome, SinkStatus};
use crate::trail::{FileBodies, TrailFollower, TrailReader};

const BACKOFF_FIRST: Duration = Duration::from_millis(100);
const BACKOFF_MAX: Duration = Duration::from_secs(30);
/// The longest wait that a receiver can ask for.
const RETRY_AFTER_MAX: Duration = Duration::from_secs(300);
/// How long a request that makes the receiver fail is retried before it counts as rejected.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(60);
/// At the end of a run, how long a destination may accept nothing before it is given up on.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

/// How long the last events are waited for.
#[derive(Clone, Copy, PartialEq)]
pub enum FinishTimeout {
    /// Someone is waiting for a command to end.
    Short,
    /// Sending is the job, so a receiver that is slow, or asks for time, gets it.
    Long,
}

pub struct Delivery {
    pub status: SinkStatus,
    /// Metrics are never sent later, so there is no advice to give about them.
    can_resume: bool,
    kind: &'static str,
    thread: JoinHandle<Result<()>>,
}

impl Delivery {
    /// `feed` waits for more events, and gives `None` when there will be no more.
    pub(super) fn start(
        mut destination: ExportDestination,
        mut feed: impl FnMut() -> Result<Option<Vec<ExportRecord>>> + Send + 'static,
    ) -> Delivery {
        let status = destination.status.clone();
        let can_resume = !destination.is_metrics();
        let kind = destination.kind;
        let thread = thread::spawn(move || {
            let mut limit = usize::MAX;
            while let Some(mut records) = feed()? {
                let last = records.last().map(|record| record.seq);
                records.retain(|record| destination.accepts(record));
                if destination.file_bodies != FileBodies::Keep {
                    records.iter_mut().for_each(ExportRecord::omit_file_bodies);
                }
                deliver(&mut destination, &records, &mut limit);
                destination.status.get().offered += records.len() as u64;
                if let Some(last) = last {
                    destination.status.get().cursor = last;
                }
            }
            Ok(())
        });
        Delivery {
            status,
            can_resume,
            kind,
            thread,
        }
    }

    /// Delivers one trail. Its progress is saved in `cursors`, and passed to `show`.
    pub fn start_for_trail(
        destination: ExportDestination,
        mut follower: TrailFollower,
        cursors: ExportCursors,
        show: impl Fn(u64) + Send + 'static,
    ) -> Delivery {
        let id = follower.reader.header.sandbox.id.clone();
        let path = follower.reader.path().to_owned();
        let trail = PathBuf::from(&id);
        let mut saved = follower.reader.cursor;
        let status = destination.status.clone();
        let can_resume = !destination.is_metrics();
        let mut span_builder = destination.needs_traces().then(|| SpanBuilder::new(id));
        follower.reader.with_routine = destination.with_routine;
        status.get().cursor = saved;
        status.set_lag_probe(move |cursor| {
            TrailReader::open(&path)
                .and_then(|reader| reader.last_seq())
                .map_or(0, |last| last.saturating_sub(cursor))
        });
        Delivery::start(destination, move || {
            // A request for the next batch acknowledges the previous one.
            if follower.reader.cursor != saved {
                saved = follower.reader.cursor;
                if can_resume {
                    cursors.save(&trail, saved);
                }
                status.get().cursor = saved;
                show(saved);
            }
            follower
                .next_batch()?
                .map(|entries| {
                    to_records(entries, saved, &mut follower.reader, span_builder.as_mut())
                })
                .transpose()
        })
    }

    /// Waits for the remaining events for as long as they make progress. `id` is the sandbox id.
    fn finish(self, wait: FinishTimeout, id: &str) -> Result<()> {
        let Delivery {
            status,
            can_resume,
            kind,
            thread,
        } = self;
        status.get().is_urgent = true;
        let mut cursor = 0;
        let mut moved = Instant::now();
        let allowed = || {
            if wait == FinishTimeout::Long && !status.get().is_unreachable {
                RETRY_AFTER_MAX
            } else {
                FINISH_TIMEOUT
            }
        };
        while !thread.is_finished() && moved.elapsed() < allowed() {
            thread::sleep(Duration::from_millis(2));
            let latest = status.get().cursor;
            if latest != cursor {
                cursor = latest;
                moved = Instant::now();
            }
        }
        let name = status.name();
        let rejected = status.get().rejected;
        let last_error = status.get().last_error.clone();
        if !thread.is_finished() {
            if !can_resume {
                return Ok(());
            }
            let error = if status.is_retrying() {
                &last_error
            } else {
                "it does not answer"
            };
            let first = cursor + 1;
            bail!(
                "events from seq {first} on did not reach {name}: {error}. They are still in the \
                 trail; `sandtrail export {id} --resume --to {kind}=…` sends them"
            );
        }
        thread
            .join()
            .map_err(|_| anyhow!("the exporter failed"))??;
        if rejected > 0 {
            bail!(
                "{name} rejected {rejected} events: {last_error}. They are still in the \
                 trail; `sandtrail export {id} --to {kind}=…` sends it all again"
            );
        }
        Ok(())
    }

    /// Finishes several at once, so that a dead one delays no other.
    pub fn finish_all(deliveries: Vec<Delivery>, wait: FinishTimeout, id: &str) -> Vec<Result<()>> {
        let finish = |delivery: Delivery| {
            let id = id.to_owned();
            thread::spawn(move || delivery.finish(wait, &id))
        };
        let waiting: Vec<_> = deliveries.into_iter().map(finish).collect();
        waiting.into_iter().flat_map(JoinHandle::join).collect()
    }
}

/// Returns once each event has been accepted or finally rejected. `limit` is the largest batch
/// that the receiver is known to take.
fn deliver(
    ExportDestination { sink, status, .. }: &mut ExportDestination,
    mut records: &[ExportRecord],
    limit: &mut usize,
) {
    let mut backoff = BACKOFF_FIRST;
    let mut failing_since = None;
    while !records.is_empty() {
        let (count, outcome) = sink.send(&records[..records.len().min(*limit)]);
        status.get().is_unreachable = matches!(outcome, SendOutcome::Retry(None, _));
        if matches!(outcome, SendOutcome::Throttled(_)) {
            *limit = count.div_ceil(2);
        }
        let rejection = match outcome {
            SendOutcome::Accepted => None,
            SendOutcome::PartlyRejected(rejected, error) => Some((rejected, error)),
            SendOutcome::TooLarge if count > 1 => {
                *limit = count / 2;
                continue;
            }
            SendOutcome::TooLarge => Some((1, "a single event is larger than it accepts".into())),
            SendOutcome::Failed(error)
                if failing_since.get_or_insert_with(Instant::now).elapsed() >= FAILURE_TIMEOUT =>
            {
                Some((count as u64, error))
            }
            SendOutcome::Rejected(error) => Some((count as u64, error)),
            SendOutcome::Retry(Some(asked), error) => {
                status.record_retry(error);
                thread::sleep(asked.clamp(BACKOFF_FIRST, RETRY_AFTER_MAX));
                continue;
            }
            SendOutcome::Retry(None, error)
            | SendOutcome::Throttled(error)
            | SendOutcome::Failed(error) => {
                status.record_retry(error);
                back_off(backoff, status);
                backoff = (backoff * 2).min(BACKOFF_MAX);
                continue;
            }
        };
        // One large event must not keep the batches small for ever.
        if count == *limit {
            *limit += count.div_ceil(8);
        }
        status.advance(records[count - 1].seq, rejection);
        records = &records[count..];
        backoff = BACKOFF_FIRST;
        failing_since = None;
    }
}

/// Waits for 75% to 100% of `wait`, so that many hosts do not all retry at the same moment.
fn back_off(wait: Duration, status: &SinkStatus) {
    const WHEN_URGENT: Duration = Duration::from_millis(500);
    let wait = wait - wait / 4 * (ulid::Ulid::generate().random() % 100) as u32 / 100;
    let started = Instant::now();
    while started.elapsed() < wait {
        if status.get().is_urgent && started.elapsed() >= WHEN_URGENT {
            return;
        }
        thread::sleep(BACKOFF_FIRST);
    }
}
