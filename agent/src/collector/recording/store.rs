//! Writing a recording's queued events to its trail, and recovering when a write fails.

use std::time::Duration;

use super::Recording;
use crate::clock::STEP_MIN;
use crate::event::{Event, GapReason, Kind, Mode, Source, Time};
use crate::trail::{is_busy, is_corrupt};
/// How long a verdict waits for the connect that it is about, which can end after it.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(1);
/// A trail that had to give up its descriptors is opened again no more often than this, unless much
/// is waiting.
const REOPEN_INTERVAL: Duration = Duration::from_millis(250);
const PARKED_PENDING_MAX: usize = 512;
/// How many events wait for a locked trail, before they are counted as lost.
const BLOCKED_MAX: usize = 32 * 1024;
/// How many more turns of revising causes are taken at once when a recording ends.
const FINAL_REVISIONS: usize = 16;
const UNFINISHED_REVISIONS: &str =
    "the recording ended before late calls were matched with their events";
const TRAIL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Recording {
    /// Stores the events that happened up to `until`.
    pub fn store(&mut self, until: Time, now: Time) {
        if self.can_stay_parked(until, now) {
            return;
        }
        let revisions = self.correlator.revise(now);
        // A pending finding is decided only once its event's cause is up to date.
        let is_up_to_date = revisions.is_empty() && !self.correlator.is_revising();
        if is_up_to_date && self.blocked.is_empty() && self.rules.has_pending() {
            self.settle_findings(until.min(now));
        }
        self.collect_overflow();
        let gaps = self.overflow.due_gaps(now);
        self.queue_gaps(gaps);
        let due = self.take_due(until);
        if due.is_empty()
            && revisions.is_empty()
            && self.blocked.is_empty()
            && self.checkpoints.is_empty()
        {
            return;
        }
        self.track_clock_step(now);
        if self
            .last_checked
            .is_none_or(|last| now > last + TRAIL_CHECK_INTERVAL)
        {
            self.check_trail(now);
        }
        let batch = self.build_batch(revisions, due, now);
        self.write_batch(batch, now);
        // Trimming stores a gap, which would take the place of a blocked event or follow the stop.
        if let Some(limit) = self
            .size_limit
            .filter(|_| self.blocked.is_empty() && until != Time::MAX)
            && let Err(error) = self.growth.check(&mut self.writer, limit, None, now)
        {
            log::debug!("cannot trim the trail: {error:#}");
        }
    }

    /// Stores all that is waiting, and queues the last findings and gaps.
    pub(super) fn store_all(&mut self, now: Time) {
        self.store(Time::MAX, now);
        for _ in 0..FINAL_REVISIONS {
            if self.correlator.is_revising() {
                self.store(Time::MAX, now);
            }
        }
        if self.correlator.is_revising() {
            self.overflow.count(UNFINISHED_REVISIONS);
        }
        self.collect_overflow();
        let gaps = self.overflow.all_gaps(now);
        self.queue_gaps(gaps);
        self.pending.extend(self.rules.flush(Time::MAX));
    }

    fn collect_overflow(&mut self) {
        self.overflow.absorb(&mut self.call_ids.overflow);
        self.overflow.absorb(&mut self.deduplicator.overflow);
        self.overflow.absorb(&mut self.correlator.overflow);
        self.overflow.absorb(&mut self.verdicts.overflow);
    }

    fn queue_gaps(&mut self, gaps: Vec<Event>) {
        for mut gap in gaps {
            self.track_verdicts_and_losses(&mut gap);
            self.pending.push(gap);
        }
    }

    /// Whether the trail's files are closed, and too little is waiting to open them yet.
    fn can_stay_parked(&self, until: Time, now: Time) -> bool {
        !self.writer.is_open()
            && until != Time::MAX
            && now < self.last_written + REOPEN_INTERVAL
            && self.pending.len() < PARKED_PENDING_MAX
            && self.log_batches.is_empty()
    }

    /// Decides the pending findings up to `until`, but not past an event that the rules have not
    /// seen.
    fn settle_findings(&mut self, until: Time) {
        let until = self
            .pending
            .iter()
            .map(|event| event.time)
            .fold(until, Time::min);
        self.pending.extend(self.rules.flush(until));
    }

    /// Removes the events up to `until` from the queues, and returns them sorted by time.
    fn take_due(&mut self, until: Time) -> Vec<Event> {
        // Events are large, so their keys are sorted and each is moved only once.
        if !self.pending.is_sorted_by_key(|event| event.time) {
            self.pending.sort_by_cached_key(|event| event.time);
        }
        let due_count = self.pending.partition_point(|event| event.time <= until);
        if due_count == 0 && self.log_batches.is_empty() {
            return Vec::new();
        }
        // The next batch is likely to be as large as this one, and the later events should not be
        // moved again to make room for it.
        let mut later = Vec::with_capacity(self.pending.len());
        later.extend(self.pending.drain(due_count..));
        let mut due = std::mem::replace(&mut self.pending, later);
        if !self.log_batches.is_empty() {
            self.release_log_batches(until, &mut due);
        }
        due
    }

    /// Moves log batches to `due`, in order, up to the first with a verdict that must still wait.
    fn release_log_batches(&mut self, until: Time, due: &mut Vec<Event>) {
        while let Some((events, _)) = self.log_batches.front_mut() {
            let mut must_wait = false;
            if self.coverage.mode == Mode::Kernel {
                for event in events {
                    if !self.verdicts.join(event) && event.time + VERDICT_TIMEOUT > until {
                        must_wait = true;
                    }
                }
            }
            if must_wait {
                break;
            }
            if let Some((events, checkpoint)) = self.log_batches.pop_front() {
                for event in &events {
                    self.verdicts.stop_waiting_for(event);
                }
                due.extend(events);
                self.checkpoints.extend(checkpoint);
            }
        }
        due.sort_by_key(|event| event.time);
    }

    /// Puts together the next write, blocked events first, and gives each new event its cause.
    fn build_batch(&mut self, revisions: Vec<Event>, due: Vec<Event>, now: Time) -> Vec<Event> {
        let mut batch = std::mem::take(&mut self.blocked);
        let already_explained = batch.len();
        if self.unwritten > 0 && batch.is_empty() {
            let gap = Event::gap(
                now,
                Source::Sandtrail,
                GapReason::WriteFailed,
                Some(self.unwritten),
            );
            batch.push(gap.with_problem(self.write_error.clone()));
        }
        batch.extend(revisions);
        // Nearly always there is nothing but `due`, which then need not be copied.
        if batch.is_empty() {
            batch = due;
        } else {
            batch.extend(due);
        }
        let numbered = batch.iter_mut().zip(self.writer.next_seq()..);
        for (event, seq) in numbered.skip(already_explained) {
            self.correlator.explain(seq, event);
        }
        batch
    }

    /// Appends a batch to the trail. If that fails, the batch is kept for a retry or counted as
    /// lost.
    fn write_batch(&mut self, batch: Vec<Event>, now: Time) {
        let first = self.writer.next_seq();
        self.last_written = now;
        let checkpoints = std::mem::take(&mut self.checkpoints);
        match self.writer.append_with_checkpoints(&batch, &checkpoints) {
            Ok(()) => {
                self.stored += batch.len() as u64;
                self.unwritten = 0;
                for (event, seq) in batch.iter().zip(first..) {
                    self.rules.observe(seq, event);
                }
            }
            Err(error) if is_busy(&error) && batch.len() < BLOCKED_MAX => {
                self.blocked = batch;
                self.checkpoints = checkpoints;
            }
            Err(error) => {
                // The gap for earlier failures is in the batch. It is made again, so it is not
                // lost.
                let lost = batch.len() as u64 - u64::from(self.unwritten > 0);
                if self.unwritten == 0 {
                    log::warn!("{error:#}; events are counted as lost until it can be written");
                }
                if is_corrupt(&error) {
                    self.last_checked = None;
                }
                self.write_error = error.root_cause().to_string();
                self.correlator.retract(first);
                self.unwritten += lost;
                self.lost = self.lost.saturating_add(lost);
            }
        }
    }

    /// If the wall clock has been set, shifts the times of later events and records the change.
    pub(super) fn track_clock_step(&mut self, now: Time) {
        let step = self
            .ingest
            .clock
            .shift()
            .saturating_sub(self.writer.clock_offset);
        if step.abs() > STEP_MIN {
            self.writer.clock_offset += step;
            let reason = format!(
                "it was set {} by {:.1} s",
                if step < 0 { "back" } else { "forward" },
                step.abs() as f64 / 1e9
            );
            self.pending.extend([
                Event::health(now, "clock", Some(reason)),
                Event::health(now, "clock", None),
            ]);
        }
    }

    /// Starts the trail again if it has been deleted or damaged, with a gap for all that it held.
    pub(super) fn check_trail(&mut self, now: Time) {
        let is_known_damaged = self.last_checked.replace(now).is_none();
        let damage = match self.writer.check_damage() {
            Some(damage) => damage,
            None if is_known_damaged => "damaged",
            None => return,
        };
        let lost = self.writer.next_seq() - 1;
        let problem = format!("the trail was {damage}");
        let gap = Event::gap(now, Source::Sandtrail, GapReason::WriteFailed, Some(lost))
            .with_problem(problem.clone());
        let start = Event::lifecycle(now, Kind::SandboxStart, &self.coverage);
        // Blocked events were numbered for the old trail, so they cannot go into the new one.
        self.write_error.clone_from(&problem);
        self.unwritten += std::mem::take(&mut self.blocked).len() as u64;
        self.correlator.retract(0);
        match self
            .writer
            .replace()
            .and_then(|()| self.writer.append(&[start, gap]))
        {
            Ok(()) => {
                log::warn!(
                    "{} was {damage}, with its {lost} events; recording goes on in a new one",
                    self.writer.path().display()
                );
                self.lost = self.lost.saturating_add(lost);
            }
            Err(error) => log::debug!("{problem}, and cannot be begun again: {error:#}"),
        }
    }
}
