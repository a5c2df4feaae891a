//! One sandbox's events on their way from the sources to its trail: in order, with their causes.

use std::time::Duration;

use crate::correlate::{Correlator, ServerId};
use crate::event::{Coverage, Event, GapReason, Kind, Lack, Source, Time};
use crate::source::ingest::{Ingest, Report};
use crate::trail::Writer;

/// How long taps that keep talking can hold up the end of their sandbox.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// A trail that had to give up its descriptors is opened again no more often than this, unless much is waiting.
const PARKED_PAUSE: Duration = Duration::from_millis(250);
const PARKED_PENDING_MAX: usize = 512;
/// How many events wait for a locked trail, before they are counted as lost.
const BLOCKED_MAX: usize = 32 * 1024;
const LAST_TRIES: usize = 4;

pub struct Recording {
    pub writer: Writer,
    pub ingest: Ingest,
    pub coverage: Coverage,
    pub last_written: Time,
    pub stored: u64,
    /// How many events the gaps so far stand for.
    pub lost: u64,
    /// When the sandbox ended.
    pub(super) closing: Option<Time>,
    correlator: Correlator,
    pending: Vec<Event>,
    /// Events that have their causes, and wait for a reader to let go of the trail.
    blocked: Vec<Event>,
    /// Events that the trail refused, and no gap yet tells of.
    pub unwritten: u64,
}

impl Recording {
    /// Goes on with a trail that has begun.
    pub fn resume(writer: Writer, ingest: Ingest, coverage: Coverage) -> Recording {
        let (correlator, pending, last_written) = (Correlator::new(), Vec::new(), Time::default());
        Recording {
            writer,
            ingest,
            coverage,
            last_written,
            stored: 0,
            lost: 0,
            closing: None,
            correlator,
            pending,
            blocked: Vec::new(),
            unwritten: 0,
        }
    }

    pub fn start(writer: Writer, ingest: Ingest, coverage: Coverage, started: Time) -> Recording {
        let mut recording = Recording::resume(writer, ingest, coverage);
        recording.mark(Kind::SandboxStart, started);
        recording
    }

    /// Stores all that is left, and the `sandbox.stop`.
    pub fn stop(mut self, now: Time) -> Writer {
        self.store(Time::MAX, now);
        self.mark(Kind::SandboxStop, now);
        self.into_writer(now)
    }

    /// Stores all that is left, for a later daemon to go on from. Its gap will start at `seen_up_to`.
    pub fn interrupt(mut self, seen_up_to: Time, now: Time) -> Writer {
        if self.closing.is_some() {
            return self.stop(now);
        }
        self.store(Time::MAX, now);
        self.pending.push(Event::health(seen_up_to, "daemon", Some("it has stopped".into())));
        self.store(Time::MAX, now);
        self.into_writer(now)
    }

    pub fn learn(&mut self, reports: Vec<Report>, observed: Vec<Event>) {
        for report in reports {
            match report {
                Report::Tap(server, process) => self.correlator.learn_tap(process, ServerId(server)),
                Report::Event(server, event) => self.hold(event, Some(ServerId(server))),
            }
        }
        observed.into_iter().for_each(|event| self.hold(event, None));
    }

    /// Stores the events that happened up to `until`.
    pub fn store(&mut self, until: Time, now: Time) {
        let can_wait =
            until != Time::MAX && now < self.last_written + PARKED_PAUSE && self.pending.len() < PARKED_PENDING_MAX;
        if can_wait && !self.writer.is_open() {
            return;
        }
        let revisions = self.correlator.revise(now);
        self.pending.sort_by_key(|event| event.time);
        let due = self.pending.partition_point(|event| event.time <= until);
        if due == 0 && revisions.is_empty() && self.blocked.is_empty() {
            return;
        }
        let (first, explained) = (self.writer.next_seq(), self.blocked.len());
        let mut batch = std::mem::take(&mut self.blocked);
        if self.unwritten > 0 && explained == 0 {
            batch.push(Event::gap(now, Source::Sandtrail, GapReason::WriteFailed, Some(self.unwritten)));
        }
        batch.extend(revisions.into_iter().chain(self.pending.drain(..due)));
        batch.iter_mut().zip(first..).skip(explained).for_each(|(event, seq)| self.correlator.explain(seq, event));

        self.last_written = now;
        match self.writer.append(&batch) {
            Ok(()) => (self.stored, self.unwritten) = (self.stored + batch.len() as u64, 0),
            Err(error) if Writer::is_locked_out(&error) && batch.len() < BLOCKED_MAX => self.blocked = batch,
            Err(error) => {
                // The gap for earlier failures is among them, and will be made again.
                let lost = batch.len() as u64 - u64::from(self.unwritten > 0);
                if self.unwritten == 0 {
                    log::warn!("{error:#}; events are counted as lost until it can be written");
                }
                self.correlator.retract(first);
                self.unwritten += lost;
                self.lost = self.lost.saturating_add(lost);
            }
        }
    }

    /// Tries a little longer to store the last events.
    fn into_writer(mut self, now: Time) -> Writer {
        for _ in 0..LAST_TRIES {
            if !self.blocked.is_empty() {
                std::thread::sleep(Duration::from_millis(5));
                self.store(Time::MAX, now);
            }
        }
        if !self.blocked.is_empty() {
            log::warn!(
                "a reader has {} locked, so its last {} events are lost",
                self.writer.path().display(),
                self.blocked.len()
            );
        }
        self.writer
    }

    /// Gives back the trail's descriptors and, if the sandbox has gone quiet, the memory that it does not need.
    pub fn rest(&mut self, is_quiet: bool) {
        self.writer.park();
        if is_quiet {
            self.writer.shed();
            self.correlator.shrink();
            self.pending.shrink_to_fit();
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.pending.is_empty() || !self.blocked.is_empty() || self.closing.is_some() || self.ingest.is_throttled()
    }

    /// Whether the sandbox has ended, and its sources have nothing more.
    pub(super) fn is_over(&self, seen_up_to: Time, has_reports: bool) -> bool {
        let has_more =
            || has_reports || !self.blocked.is_empty() || self.ingest.is_throttled() || self.ingest.is_readable();
        self.closing.is_some_and(|ended| seen_up_to >= if has_more() { ended + LAST_WORDS } else { ended })
    }

    fn mark(&mut self, kind: Kind, time: Time) {
        self.pending.push(
            Event::new(time, kind, Source::Sandtrail).with(|detail| detail.coverage = Some(self.coverage.clone())),
        );
        self.store(Time::MAX, time);
    }

    fn hold(&mut self, event: Event, server: Option<ServerId>) {
        self.writer.foresee(&event);
        self.correlator.learn(&event, server);
        if let Some(gap) = &event.detail().gap {
            self.lost = self.lost.saturating_add(gap.count.unwrap_or(1));
        }
        let guest =
            Lack::shown_by(&event).filter(|lack| !self.coverage.missing.iter().any(|known| known.what == lack.what));
        let time = event.time;
        self.pending.push(event);
        if let Some(lack) = guest {
            self.pending.push(Event::health(
                time,
                "coverage",
                Some(format!("not recording {}: {}", lack.what, lack.reason)),
            ));
            self.coverage.missing.push(lack);
        }
    }
}
