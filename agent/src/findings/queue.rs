//! Holds one rule's matches until the causes of their events are final.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::rule_match::PendingFinding;
use super::rules::{Rule, RuleContext};
use crate::event::{Event, Reason, Time};

/// How long a match waits for a revised cause, and for the other matches of its incident.
const HOLD_TIME: Duration = Duration::from_secs(1);
/// How many matches may be pending for one rule.
const PENDING_MAX: usize = 2048;
/// How many of them may come from one process in one call.
const PER_PROCESS_MAX: usize = 32;

/// A rule and its pending findings.
pub struct RuleQueue {
    pub rule: Box<dyn Rule>,
    pending: Vec<PendingFinding>,
    /// The pending subjects, by [`PendingFinding::process_key`].
    subjects: HashMap<u64, Vec<Arc<str>>>,
    /// How many matches did not fit.
    pub dropped: u64,
}

impl RuleQueue {
    pub fn new(rule: Box<dyn Rule>) -> RuleQueue {
        RuleQueue {
            rule,
            pending: Vec::new(),
            subjects: HashMap::default(),
            dropped: 0,
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty() || self.rule.has_pending()
    }

    pub fn push(&mut self, pending: PendingFinding) {
        if self.pending.len() >= PENDING_MAX {
            self.dropped += 1;
            return;
        }
        let subjects = self.subjects.entry(pending.process_key()).or_default();
        if subjects.len() < PER_PROCESS_MAX && !subjects.contains(&pending.matched.subject) {
            subjects.push(pending.matched.subject.clone());
            self.pending.push(pending);
        }
    }

    pub fn apply_cause_update(&mut self, update: &Event) {
        for pending in &mut self.pending {
            pending.apply_cause_update(update);
        }
    }

    /// Removes the matches that are due, and returns those that the rule and the config accept.
    pub fn take_confirmed(&mut self, now: Time, context: &RuleContext) -> Vec<PendingFinding> {
        for pending in self.rule.expire(now, context) {
            self.push(pending);
        }
        let mut confirmed = Vec::new();
        for mut pending in self.take_due(now) {
            if self.rule.confirm(&mut pending, context) && context.policy.apply(&mut pending) {
                confirmed.push(pending);
            }
        }
        confirmed
    }

    /// Removes the matches that have waited long enough, with the rest of their incidents.
    fn take_due(&mut self, now: Time) -> Vec<PendingFinding> {
        let due_scopes: HashSet<u64> = self
            .pending
            .iter()
            .filter(|pending| is_due(pending, now))
            .map(PendingFinding::scope)
            .collect();
        if due_scopes.is_empty() {
            return Vec::new();
        }
        let is_ready = |pending: &mut PendingFinding| {
            is_due(pending, now)
                || (!awaits_transcript(pending) && due_scopes.contains(&pending.scope()))
        };
        let mut due: Vec<_> = self.pending.extract_if(.., is_ready).collect();
        for pending in &mut due {
            if let Some(cause) = &mut pending.event.cause
                && cause.reason == Some(Reason::Pending)
            {
                Arc::make_mut(cause).reason = Some(Reason::Unexplained);
            }
        }
        self.rebuild_index();
        due
    }

    fn rebuild_index(&mut self) {
        self.subjects.clear();
        for pending in &self.pending {
            let subjects = self.subjects.entry(pending.process_key()).or_default();
            subjects.push(pending.matched.subject.clone());
        }
    }
}

/// A transcript arrives late, and can show that a call caused what looked like housekeeping.
fn awaits_transcript(pending: &PendingFinding) -> bool {
    let reason = pending.cause().and_then(|cause| cause.reason);
    pending.owner().is_some() || reason == Some(Reason::Pending)
}

fn is_due(pending: &PendingFinding, now: Time) -> bool {
    let hold_time = if awaits_transcript(pending) {
        Reason::PENDING_MAX
    } else {
        HOLD_TIME
    };
    pending.event.time + hold_time <= now
}
