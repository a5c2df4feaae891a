//! The rule engine: turns a trail's events, in stored order, into findings.
//!
//! A rule's match is not reported at once. It waits in the rule's queue until the event's cause
//! is final, and is then confirmed, grouped with related matches and raised as one finding.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::incident::{self, ReportedIncidents};
use super::policy::FindingsPolicy;
use super::queue::RuleQueue;
use super::rule_match::PendingFinding;
use super::rules::{self, ObservedEvent, RuleContext};
use crate::event::{Event, GapReason, Kind, Severity, Source, Time};
use crate::model::Operation;

/// The queues are scanned no more often than this.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// How many findings one rule may raise at one severity.
const FINDINGS_MAX: u32 = 500;

/// Applies the rules to one sandbox.
pub struct RuleEngine {
    context: RuleContext,
    queues: Vec<RuleQueue>,
    next_flush: Time,

    reported: ReportedIncidents,
    /// How many findings have been raised, by rule and severity.
    counts: HashMap<(String, Severity), u32>,
}

impl RuleEngine {
    pub fn new(policy: Arc<FindingsPolicy>) -> RuleEngine {
        RuleEngine {
            queues: rules::all(&policy)
                .into_iter()
                .map(RuleQueue::new)
                .collect(),
            context: RuleContext::new(policy),
            next_flush: Time::default(),

            reported: ReportedIncidents::new(),
            counts: HashMap::default(),
        }
    }

    /// Passes an event to every rule, and queues their matches.
    pub fn observe(&mut self, seq: u64, event: &Event) {
        let operation = Operation::observed(event);
        let is_irrelevant =
            event.routine && event.file.is_some() && matches!(operation, Operation::Other);
        if event.kind == Kind::Finding || is_irrelevant {
            return;
        }
        let actor = self.context.update(event);
        if event.is_by_runtime() {
            return;
        }
        let observed = ObservedEvent {
            seq,
            event,
            operation,
            actor: actor.as_ref(),
            context: &self.context,
        };
        let is_by_wrapper = event.file.as_ref().is_some_and(|file| file.wrapper);
        for queue in &mut self.queues {
            if event.kind == Kind::CauseUpdate {
                queue.apply_cause_update(event);
            }
            if is_by_wrapper && !queue.rule.checks_wrappers() {
                continue;
            }
            let Some(matched) = queue.rule.check(&observed) else {
                continue;
            };
            let pending = observed.to_pending(matched);
            // Silenced matches must not fill the queue.
            if !self.context.policy.is_silenced(&pending) {
                queue.push(pending, &self.context);
            }
        }
    }

    /// Whether a later flush has work to do even if no more events arrive.
    pub fn has_pending(&self) -> bool {
        self.queues.iter().any(RuleQueue::has_pending)
            || !self.context.overflows.borrow().is_empty()
    }

    /// Returns the findings and gaps that are due, once every event up to `now` has been
    /// observed. With [`Time::MAX`], returns all that remain.
    pub fn flush(&mut self, now: Time) -> Vec<Event> {
        if now < self.next_flush {
            return Vec::new();
        }
        self.next_flush = next_time(now, FLUSH_INTERVAL);
        let mut events = Vec::new();
        for index in 0..self.queues.len() {
            let mut matches = self.queues[index].take_confirmed(now, &self.context);
            matches.retain(|pending| self.reported.insert_subject(pending));
            for incident in incident::group(matches) {
                events.extend(self.raise(incident));
            }
        }
        let overflows = self.context.overflows.get_mut();
        if now == Time::MAX {
            events.extend(overflows.all_gaps(self.context.latest_event));
        } else {
            events.extend(overflows.due_gaps(now));
        }
        events.sort_by_key(|event| event.time);
        events
    }

    /// Makes one finding of an incident's matches. The first past the limit becomes a gap.
    fn raise(&mut self, mut matches: Vec<PendingFinding>) -> Option<Event> {
        // A host says more than the address that was connected to for it, so it leads.
        matches.sort_by_key(|pending| {
            let is_address = pending.event.kind == Kind::NetConnect;
            (Reverse(pending.matched.severity), is_address, pending.seq)
        });
        for pending in &matches {
            self.reported.insert_scope(pending);
        }
        let first = matches.first()?;
        let key = (first.matched.rule.to_string(), first.matched.severity);
        let count = self.counts.entry(key).or_default();
        *count += 1;
        if *count <= FINDINGS_MAX {
            incident::to_finding(&matches)
        } else if *count == FINDINGS_MAX + 1 {
            let rule = &first.matched.rule;
            let gap = Event::gap(
                first.event.time,
                Source::Sandtrail,
                GapReason::TableFull,
                None,
            );
            let problem = format!("{rule} reached its limit of {FINDINGS_MAX} findings");
            Some(gap.with_problem(problem))
        } else {
            None
        }
    }
}

/// Recording can go on after a flush at [`Time::MAX`], which must not block later ones.
fn next_time(now: Time, interval: Duration) -> Time {
    if now == Time::MAX {
        Time::default()
    } else {
        now + interval
    }
}
