//! Holds one rule's matches until the causes of their events are final.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::connections::DESTINATION_DELAY_MAX;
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
    entries: Vec<QueueEntry>,
    /// Indexes into `entries`, by [`PendingFinding::process_key`].
    by_process: HashMap<u64, Vec<usize>>,
}

struct QueueEntry {
    pending: PendingFinding,
    /// How many later matches of the same process were over [`PER_PROCESS_MAX`]. If this one
    /// becomes a finding, it stands for them. Otherwise they are a gap.
    dropped_after: u64,
}

impl RuleQueue {
    pub fn new(rule: Box<dyn Rule>) -> RuleQueue {
        RuleQueue {
            rule,
            entries: Vec::new(),
            by_process: HashMap::default(),
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.entries.is_empty() || self.rule.has_pending()
    }

    pub fn push(&mut self, mut pending: PendingFinding, context: &RuleContext) {
        let key = pending.process_key();
        let same_process = self.by_process.get(&key).map_or(&[][..], Vec::as_slice);
        let has_subject = |index: &&usize| {
            self.entries[**index].pending.matched.subject == pending.matched.subject
        };
        if let Some(index) = same_process.iter().find(has_subject) {
            // A connection can be harmless at first, and matter after a credential has been read.
            let earlier = &mut self.entries[*index].pending;
            if pending.event.detail().net.is_some()
                && !self.rule.confirm(&mut earlier.clone(), context)
                && self.rule.confirm(&mut pending.clone(), context)
            {
                *earlier = pending;
            }
            return;
        }
        let last_allowed = same_process.get(PER_PROCESS_MAX - 1).copied();
        if last_allowed.is_none() && self.entries.len() < PENDING_MAX {
            self.by_process
                .entry(key)
                .or_default()
                .push(self.entries.len());
            self.entries.push(QueueEntry {
                pending,
                dropped_after: 0,
            });
            return;
        }
        if self.rule.is_sampled() && !self.rule.confirm(&mut pending, context) {
            return;
        }
        match last_allowed {
            Some(index) => self.entries[index].dropped_after += 1,
            None => context.report_overflow(&pending.matched.rule, "matches at once", 1),
        }
    }

    pub fn apply_cause_update(&mut self, update: &Event) {
        for entry in &mut self.entries {
            let is_revised = entry.pending.apply_cause_update(update);
            // The dropped matches would have been revised too, and then judged like this one.
            if is_revised && (update.call().is_some() || self.rule.is_sampled()) {
                entry.dropped_after = 0;
            }
        }
    }

    /// Removes the matches that are due, and returns those that the rule and the config accept.
    pub fn take_confirmed(&mut self, now: Time, context: &RuleContext) -> Vec<PendingFinding> {
        for pending in self.rule.expire(now, context) {
            self.push(pending, context);
        }
        let mut confirmed = Vec::new();
        for QueueEntry {
            mut pending,
            dropped_after,
        } in self.take_due(now, context)
        {
            if !self.rule.checks_proxies() && context.connections.is_replaced(&pending.event) {
                continue;
            }
            if let Some(cause) = &mut pending.event.cause
                && cause.reason == Some(Reason::Pending)
            {
                Arc::make_mut(cause).reason = Some(Reason::Unexplained);
            }
            if self.rule.confirm(&mut pending, context) && context.policy.apply(&mut pending) {
                confirmed.push(pending);
            } else {
                let rule = &pending.matched.rule;
                context.report_overflow(rule, "matches by one process", dropped_after);
            }
        }
        confirmed
    }

    /// Removes the matches that have waited long enough, with the rest of their incidents.
    fn take_due(&mut self, now: Time, context: &RuleContext) -> Vec<QueueEntry> {
        let awaits_destination = |PendingFinding { event, .. }: &PendingFinding| {
            !self.rule.checks_proxies()
                && context.connections.awaits_destination(event)
                && now < event.time + DESTINATION_DELAY_MAX
        };
        let mut due_scopes = HashSet::default();
        for QueueEntry { pending, .. } in &self.entries {
            if is_due(pending, now) && !awaits_destination(pending) {
                due_scopes.insert(pending.scope());
            }
        }
        if due_scopes.is_empty() {
            return Vec::new();
        }
        let is_ready = |QueueEntry { pending, .. }: &mut QueueEntry| {
            let is_with_due = !awaits_transcript(pending) && due_scopes.contains(&pending.scope());
            (is_due(pending, now) || is_with_due) && !awaits_destination(pending)
        };
        let due = self.entries.extract_if(.., is_ready).collect();
        self.by_process.clear();
        for (index, entry) in self.entries.iter().enumerate() {
            let key = entry.pending.process_key();
            self.by_process.entry(key).or_default().push(index);
        }
        due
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
