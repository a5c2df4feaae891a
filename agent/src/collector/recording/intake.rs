//! Accepting a recording's events from the probes, taps and logs, and queueing them to be stored.

use super::Recording;
use crate::event::{Event, GapReason, Kind, MissingCoverage, Source, Time};
use crate::model::paths::links;
use crate::sandbox::process;
use crate::source::Claim;
use crate::source::ingest::IngestReport;
use crate::source::logs::ClaimBatch;

/// No more is taken from logs while this many of their events wait.
const PENDING_LOG_EVENTS_MAX: usize = 4096;

impl Recording {
    /// Accepts reports from taps, and events that the probes or sandtrail itself observed.
    pub fn accept(&mut self, reports: Vec<IngestReport>, mut observed: Vec<Event>) {
        for report in reports {
            match report {
                IngestReport::Tap(server, process) => self.correlator.learn_tap(process, server),
                IngestReport::Server(server, bridge, pid) => {
                    // A bridge may have only its own child recorded.
                    if let Some(id) = process::id(pid)
                        && process::parent(pid) == Some(bridge)
                    {
                        self.correlator.learn_server(id, server);
                        self.servers.push((bridge, pid));
                    }
                }
                IngestReport::Inference(line) => {
                    if !self.logs.listen_to_proxy(line, self.ingest.clock) {
                        self.pending.push(Event::gap(
                            self.ingest.clock.now(),
                            Source::Proxy,
                            GapReason::TableFull,
                            None,
                        ));
                    }
                }
                IngestReport::Claim(claim) => {
                    let event = self.accept_claim(*claim);
                    self.pending.extend(event);
                }
            }
        }
        // Events are large, so they are worked on where they lie and then moved together.
        let mut notices = Vec::new();
        for event in &mut observed {
            self.accept_observed(event, &mut notices);
        }
        self.pending.append(&mut observed);
        self.pending.append(&mut notices);
    }

    /// Takes a batch from each log, if there is room. Returns whether there was any.
    pub(in crate::collector) fn read_logs(&mut self, now: Time) -> bool {
        let queued: usize = self
            .log_batches
            .iter()
            .map(|(events, _)| events.len() + 1)
            .sum();
        if queued >= PENDING_LOG_EVENTS_MAX || !self.blocked.is_empty() {
            return false;
        }
        let batches = self.logs.take();
        let has_any = !batches.is_empty();
        for batch in batches {
            self.accept_log_batch(batch, now);
        }
        has_any
    }

    /// Accepts a batch from a log, or from a live proxy, whose batches have no checkpoint.
    pub fn accept_log_batch(&mut self, ClaimBatch { claims, checkpoint }: ClaimBatch, now: Time) {
        self.track_clock_step(now);
        let mut events = Vec::new();
        for mut claim in claims {
            let event = &mut claim.event;
            let is_from_live_proxy = event.source == Source::Proxy && checkpoint.is_none();
            if !is_from_live_proxy {
                // Logs use the wall clock, and the writer will add the shift back.
                event.time.0 = event.time.0.saturating_sub(self.writer.clock_offset);
            }
            // A log is not trusted with the time, nor with the process that a verdict is about.
            event.time = event.time.min(now);
            if event.kind == Kind::PolicyDecision {
                event.process = None;
            }
            if is_from_live_proxy && !self.call_ids.assign(event) {
                continue;
            }
            events.extend(self.accept_claim(claim));
        }
        events.extend(self.deduplicator.take_parent_links());
        self.log_batches.push_back((events, checkpoint));
    }

    /// Returns the event to store, unless it is a duplicate.
    fn accept_claim(&mut self, mut claim: Claim) -> Option<Event> {
        // Sources read these as the built-in profiles tell them to.
        if self.lacks_built_in_profiles
            && let Some(tool) = claim.event.detail.as_mut().and_then(|it| it.tool.as_mut())
        {
            tool.pid = None;
            tool.terminal = None;
        }
        self.writer.learn_secrets(&claim.event);
        let mut event = self.deduplicator.admit(claim, |call| {
            // Short secrets are kept by the call's id, which may have changed.
            if call
                .event
                .detail()
                .tool
                .as_ref()
                .is_some_and(|tool| tool.alias.is_some())
            {
                self.writer.learn_secrets(&call.event);
            }
            self.correlator.learn_call(call)
        })?;
        self.track_verdicts_and_losses(&mut event);
        Some(event)
    }

    /// Any gap or change of health that the event brings about is added to `notices`.
    fn accept_observed(&mut self, event: &mut Event, notices: &mut Vec<Event>) {
        self.labeler.label(event);
        if let Some(workspace) = &self.workspace {
            links::add_alias(event, &workspace.links);
        }
        self.writer.learn_secrets(event);
        self.correlator.learn(event);
        if let Some(mut gap) = self.logs.discover(event) {
            self.track_verdicts_and_losses(&mut gap);
            notices.push(gap);
        }
        self.track_verdicts_and_losses(event);
        // An event can show that part of the sandbox is out of the probes' sight, as a VM is.
        if let Some(missing) = MissingCoverage::from_event(event)
            && !self
                .coverage
                .missing
                .iter()
                .any(|known| known.what == missing.what)
        {
            let reason = format!("not recording {}: {}", missing.what, missing.reason);
            notices.push(Event::health(event.time, "coverage", Some(reason)));
            self.coverage.missing.push(missing);
        }
    }

    pub(super) fn track_verdicts_and_losses(&mut self, event: &mut Event) {
        self.verdicts.learn(event);
        if let Some(gap) = &event.detail().gap {
            self.lost = self.lost.saturating_add(gap.lost());
        }
    }
}
