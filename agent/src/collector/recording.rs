//! One sandbox's events on their way from the sources to its trail: in order, with their causes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::logs::SandboxLogs;
use crate::bell::Rope;
use crate::clock::STEP_MIN;
use crate::correlate::{Correlator, Ledger, Pairing, Verdicts};
use crate::event::{Coverage, Event, GapReason, Kind, Lack, Mode, Source, Time};
use crate::findings::{Judge, Policy};
use crate::sandbox::process;
use crate::source::ingest::{Ingest, Report};
use crate::source::logs::{Batch, Checkpoint};
use crate::source::{Claim, Seat};
use crate::trail::{Reader, Writer, is_damage, is_locked_out};

/// How long taps that keep talking, and logs that are not read to their ends, can hold up the end of their sandbox.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a verdict waits for the connect that it is about, which can end after it.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(1);
/// No more is taken from logs while this many of their events wait.
const PENDING_LOG_EVENTS_MAX: usize = 4096;
/// After a restart, two logs of the same events may be at most this far apart.
const REPLAYED_EVENTS: u64 = 4096;
/// A trail that had to give up its descriptors is opened again no more often than this, unless much is waiting.
const REOPEN_INTERVAL: Duration = Duration::from_millis(250);
const PARKED_PENDING_MAX: usize = 512;
/// How many events wait for a locked trail, before they are counted as lost.
const BLOCKED_MAX: usize = 32 * 1024;
const FINAL_RETRIES: usize = 4;
const TRAIL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Recording {
    pub writer: Writer,
    pub ingest: Ingest,
    pub logs: SandboxLogs,
    pub coverage: Coverage,
    pub last_written: Time,
    pub stored: u64,
    /// How many events the gaps so far stand for.
    pub lost: u64,
    /// When the sandbox ended.
    pub(super) closing: Option<Time>,
    /// The pids of bridges on the host, each with that of a server that waits to be recorded.
    pub(super) servers: Vec<(u32, u32)>,
    correlator: Correlator,
    pairing: Pairing,
    ledger: Ledger,
    verdicts: Verdicts,
    pub rules: Judge,
    pending: Vec<Event>,
    /// Batches from logs. Each is stored whole, with its checkpoint.
    log_batches: VecDeque<(Vec<Event>, Option<Checkpoint>)>,
    /// Events that have their causes, and wait for a reader to let go of the trail.
    blocked: Vec<Event>,
    checkpoints: Vec<Checkpoint>,
    /// Events that the trail refused, and no gap yet tells of.
    pub unwritten: u64,
    /// When the trail was last looked at for harm; `None` if a write has shown some.
    last_checked: Option<Time>,
}

impl Recording {
    fn new(
        mut writer: Writer,
        ingest: Ingest,
        logs: SandboxLogs,
        coverage: Coverage,
        policy: Arc<Policy>,
    ) -> Recording {
        writer.shift = ingest.clock.shift();
        let (servers, pairing, ledger, pending, log_batches, blocked, checkpoints) =
            Default::default();
        Recording {
            writer,
            logs,
            coverage,
            last_written: Time::default(),
            stored: 0,
            lost: 0,
            closing: None,
            correlator: Correlator::new(),
            servers,
            pairing,
            ledger,
            verdicts: Verdicts::new(),
            rules: Judge::new(policy),
            pending,
            log_batches,
            blocked,
            checkpoints,
            unwritten: 0,
            last_checked: Some(ingest.clock.now()),
            ingest,
        }
    }

    pub fn start(
        writer: Writer,
        ingest: Ingest,
        coverage: Coverage,
        policy: Arc<Policy>,
        waker: Rope,
    ) -> Recording {
        let started = writer.started();
        let mut recording = Recording::new(
            writer,
            ingest,
            SandboxLogs::new(waker, started, Vec::new()),
            coverage,
            policy,
        );
        recording.store_mark(
            Kind::SandboxStart,
            Time(started.0.saturating_sub(recording.writer.shift)),
        );
        recording
    }

    /// Goes on with a trail that has begun. The calls that taps had open are lost.
    pub fn resume(
        writer: Writer,
        ingest: Ingest,
        coverage: Coverage,
        policy: Arc<Policy>,
        waker: Rope,
        mut past: Reader,
        now: Time,
    ) -> anyhow::Result<Recording> {
        let logs = SandboxLogs::new(waker, writer.started(), past.checkpoints()?);
        let mut recording = Recording::new(writer, ingest, logs, coverage, policy);
        past.cursor = past.last_seq()?.saturating_sub(REPLAYED_EVENTS);
        for entry in past.landmarks(0)? {
            recording.ingest.recall(&entry.event);
            recording.ledger.recall(entry.event);
        }
        past.with_routine = false;
        past.for_each(|entry| {
            recording.ledger.recall(entry.event);
            Ok(())
        })?;
        recording.pending = recording.ledger.abandon(Some(Source::Mcp), now);
        Ok(recording)
    }

    /// Stores all that is left, and the `sandbox.stop`.
    pub fn stop(mut self, now: Time) -> Writer {
        self.check_trail(now);
        if !self.logs.finish() {
            self.pending.push(Event::gap(
                now,
                Source::Sandtrail,
                GapReason::LogUnread,
                None,
            ));
        }
        self.pending.extend(self.ledger.abandon(None, now));
        self.store(Time::MAX, now);
        self.pending.extend(self.rules.settle(Time::MAX));
        self.store_mark(Kind::SandboxStop, now);
        self.into_writer(now)
    }

    /// Stores all that is left, for a later daemon to go on from. Its gap will start at `drained_up_to`.
    pub fn interrupt(mut self, drained_up_to: Time, now: Time) -> Writer {
        if self.closing.is_some() {
            return self.stop(now);
        }
        self.store(Time::MAX, now);
        self.pending.extend(self.rules.settle(Time::MAX));
        self.pending.push(Event::health(
            drained_up_to,
            "daemon",
            Some("it has stopped".into()),
        ));
        self.store(Time::MAX, now);
        self.into_writer(now)
    }

    pub fn accept(&mut self, reports: Vec<Report>, observed: Vec<Event>) {
        for report in reports {
            match report {
                Report::Tap(server, process) => self.correlator.learn_tap(process, server),
                Report::Server(server, bridge, pid) => {
                    let own_child =
                        process::id(pid).filter(|_| process::parent(pid) == Some(bridge));
                    if let Some(id) = own_child {
                        self.correlator.learn_server(id, server);
                    }
                    self.servers.extend(own_child.map(|_| (bridge, pid)));
                }
                Report::Inference(line) => {
                    if !self.logs.listen_to_proxy(line, self.ingest.clock) {
                        self.pending.push(Event::gap(
                            self.ingest.clock.now(),
                            Source::Proxy,
                            GapReason::TableFull,
                            None,
                        ));
                    }
                }
                Report::Claim(claim) => {
                    let event = self.merge_claim(*claim);
                    self.pending.extend(event);
                }
            }
        }
        self.pending.reserve(observed.len());
        for event in observed {
            self.accept_observed(event);
        }
    }

    /// Returns whether the logs had anything.
    pub(super) fn read_logs(&mut self, now: Time) -> bool {
        let has_room = self
            .log_batches
            .iter()
            .map(|(events, _)| events.len() + 1)
            .sum::<usize>()
            < PENDING_LOG_EVENTS_MAX;
        let batches = if has_room && self.blocked.is_empty() {
            self.logs.take()
        } else {
            Vec::new()
        };
        let has_any = !batches.is_empty();
        for batch in batches {
            self.accept_log_batch(batch, now);
        }
        has_any
    }

    pub fn accept_log_batch(&mut self, Batch { claims, checkpoint }: Batch, now: Time) {
        self.track_clock_step(now);
        let enter = |mut claim: Claim| {
            if claim.event.source != Source::Proxy || checkpoint.is_some() {
                claim.event.time.0 = claim.event.time.0.saturating_sub(self.writer.shift);
            }
            // A log can say what it likes of the time, and of the process that a verdict is about.
            claim.event.time = claim.event.time.min(now);
            claim
                .event
                .process
                .take_if(|_| claim.event.kind == Kind::PolicyDecision);
            (claim.event.source != Source::Proxy
                || checkpoint.is_some()
                || self.pairing.pair(&mut claim.event))
            .then(|| self.merge_claim(claim))?
        };
        let mut events: Vec<_> = claims.into_iter().filter_map(enter).collect();
        events.append(&mut self.ledger.adoptions);
        self.log_batches.push_back((events, checkpoint));
    }

    /// Whether all that it has been given of logs is in the trail.
    pub fn has_stored_logs(&self) -> bool {
        self.log_batches.is_empty() && self.checkpoints.is_empty()
    }

    /// Adds the batches that need wait no longer to what is due.
    fn release_log_batches(&mut self, until: Time, due: &mut Vec<Event>) {
        let is_joinable = self.coverage.mode == Mode::Kernel;
        let mut is_ready = |(events, _): &mut (Vec<Event>, _)| {
            let waiting = events
                .iter_mut()
                .filter_map(|it| (is_joinable && !self.verdicts.join(it)).then_some(it.time));
            waiting
                .max()
                .is_none_or(|time| time + VERDICT_TIMEOUT <= until)
        };
        while let Some((events, checkpoint)) = self.log_batches.pop_front_if(&mut is_ready) {
            due.extend(events);
            self.checkpoints.extend(checkpoint);
        }
        due.sort_by_key(|event| event.time);
    }

    /// Stores the events that happened up to `until`.
    pub fn store(&mut self, until: Time, now: Time) {
        let can_wait = until != Time::MAX
            && now < self.last_written + REOPEN_INTERVAL
            && self.pending.len() < PARKED_PENDING_MAX;
        if can_wait && !self.writer.is_open() && self.log_batches.is_empty() {
            return;
        }
        let revisions = self.correlator.revise(now);
        // A suspect's cause must be up to date before it is weighed.
        if revisions.is_empty() && self.blocked.is_empty() && self.rules.is_waiting() {
            let judged_up_to = self
                .pending
                .iter()
                .map(|event| event.time)
                .fold(until.min(now), Time::min);
            self.pending.extend(self.rules.settle(judged_up_to));
        }
        self.pending.sort_by_key(|event| event.time);
        let later = self
            .pending
            .split_off(self.pending.partition_point(|event| event.time <= until));
        let mut due = std::mem::replace(&mut self.pending, later);
        if !self.log_batches.is_empty() {
            self.release_log_batches(until, &mut due);
        }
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
        let (first, explained) = (self.writer.next_seq(), self.blocked.len());
        let mut batch = std::mem::take(&mut self.blocked);
        if self.unwritten > 0 && explained == 0 {
            batch.push(Event::gap(
                now,
                Source::Sandtrail,
                GapReason::WriteFailed,
                Some(self.unwritten),
            ));
        }
        batch.extend(revisions);
        // Nearly always the events that are due are all of it, and need not be copied.
        if batch.is_empty() {
            batch = due
        } else {
            batch.extend(due)
        }
        batch
            .iter_mut()
            .zip(first..)
            .skip(explained)
            .for_each(|(event, seq)| self.correlator.explain(seq, event));

        self.last_written = now;
        let checkpoints = std::mem::take(&mut self.checkpoints);
        match self.writer.append_with(&batch, &checkpoints) {
            Ok(()) => {
                (self.stored, self.unwritten) = (self.stored + batch.len() as u64, 0);
                batch
                    .iter()
                    .zip(first..)
                    .for_each(|(event, seq)| self.rules.see(seq, event));
            }
            Err(error) if is_locked_out(&error) && batch.len() < BLOCKED_MAX => {
                (self.blocked, self.checkpoints) = (batch, checkpoints)
            }
            Err(error) => {
                // The gap for earlier failures is among them, and will be made again.
                let lost = batch.len() as u64 - u64::from(self.unwritten > 0);
                if self.unwritten == 0 {
                    log::warn!("{error:#}; events are counted as lost until it can be written");
                }
                self.last_checked.take_if(|_| is_damage(&error));
                self.correlator.retract(first);
                self.unwritten += lost;
                self.lost = self.lost.saturating_add(lost);
            }
        }
    }

    fn track_clock_step(&mut self, now: Time) {
        let step = self.ingest.clock.shift().saturating_sub(self.writer.shift);
        if step.abs() > STEP_MIN {
            self.writer.shift += step;
            let told = format!(
                "it was set {} by {:.1} s",
                if step < 0 { "back" } else { "forward" },
                step.abs() as f64 / 1e9
            );
            self.pending.extend([
                Event::health(now, "clock", Some(told)),
                Event::health(now, "clock", None),
            ]);
        }
    }

    /// Begins the trail again if it has been deleted or damaged, with a gap for all that it held.
    fn check_trail(&mut self, now: Time) {
        let is_known_damaged = self.last_checked.replace(now).is_none();
        let Some(harm) = self.writer.harm().or(is_known_damaged.then_some("damaged")) else {
            return;
        };
        let (lost, problem) = (self.writer.next_seq() - 1, format!("the trail was {harm}"));
        let gap = Event::gap(now, Source::Sandtrail, GapReason::WriteFailed, Some(lost))
            .because(problem.clone());
        let start = Event::mark(now, Kind::SandboxStart, &self.coverage);
        // Those that wait have been promised their numbers.
        self.unwritten += std::mem::take(&mut self.blocked).len() as u64;
        self.correlator.retract(0);
        match self
            .writer
            .replace()
            .and_then(|()| self.writer.append(&[start, gap]))
        {
            Ok(()) => {
                log::warn!(
                    "{} was {harm}, with its {lost} events; recording goes on in a new one",
                    self.writer.path().display()
                );
                self.lost = self.lost.saturating_add(lost);
            }
            Err(error) => log::debug!("{problem}, and cannot be begun again: {error:#}"),
        }
    }

    /// Tries a little longer to store the last events.
    fn into_writer(mut self, now: Time) -> Writer {
        for _ in 0..FINAL_RETRIES {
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
    pub fn release_resources(&mut self, is_quiet: bool) {
        self.writer.park();
        if is_quiet {
            self.writer.shed();
            self.correlator.shrink();
            self.pending.shrink_to_fit();
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.pending.is_empty()
            || !self.blocked.is_empty()
            || !self.has_stored_logs()
            || self.closing.is_some()
            || self.ingest.is_throttled()
    }

    /// Whether the sandbox has ended, and its sources have nothing more.
    pub(super) fn is_finished(&mut self, drained_up_to: Time, has_reports: bool) -> bool {
        let Some(ended) = self.closing.filter(|ended| drained_up_to >= *ended) else {
            return false;
        };
        let is_tap_busy = has_reports || self.ingest.is_throttled() || self.ingest.is_readable();
        (self.logs.finish() && self.blocked.is_empty() && !is_tap_busy)
            || drained_up_to >= ended + CLOSE_TIMEOUT
    }

    fn store_mark(&mut self, kind: Kind, time: Time) {
        self.pending.push(Event::mark(time, kind, &self.coverage));
        self.store(Time::MAX, time);
    }

    fn merge_claim(&mut self, claim: Claim) -> Option<Event> {
        self.writer.foresee(&claim.event);
        let mut event = self
            .ledger
            .enter(claim, |event, seat| self.correlator.learn(event, seat))?;
        self.track_verdicts_and_losses(&mut event);
        Some(event)
    }

    fn track_verdicts_and_losses(&mut self, event: &mut Event) {
        self.verdicts.learn(event);
        if let Some(gap) = &event.detail().gap {
            self.lost = self.lost.saturating_add(gap.lost());
        }
    }

    fn accept_observed(&mut self, mut event: Event) {
        self.writer.foresee(&event);
        self.correlator.learn(&event, Seat::Agent);
        self.logs.discover(&event);
        self.track_verdicts_and_losses(&mut event);
        let guest = Lack::shown_by(&event).filter(|lack| {
            !self
                .coverage
                .missing
                .iter()
                .any(|known| known.what == lack.what)
        });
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
