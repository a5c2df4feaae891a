//! The causes that the trail has been given, and the `cause.update` events that revise them.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::engine::Engine;
use super::facts::EventFacts;
use super::tree::StoredCause;
use crate::event::{Cause, Event, Kind, Source, Time, Update};

/// How many events can still be revised one by one. A process that is bound to a call can be
/// revised as a whole for as long as it is known.
const EVENTS_MAX: usize = 32 * 1024;
/// Storing an update costs as much as this many steps of a revision.
const STEPS_PER_UPDATE: u64 = 20;

struct ExplainedEvent {
    seq: u64,
    facts: EventFacts,
    /// The latest time of this and all earlier events, which are not quite in order.
    latest_time: Time,
    cause: Arc<Cause>,
    /// How many updates of its whole process there had been when it got `cause`.
    update_count: u32,
}

pub struct History {
    events: VecDeque<ExplainedEvent>,
    /// The causes of the events from this `seq` on are yet to be worked out again.
    review_from: Option<u64>,
    /// The time of the latest forgotten event that a call's path or host might have explained.
    pub discarded_until: Time,
}

impl Default for History {
    fn default() -> History {
        History {
            events: VecDeque::new(),
            review_from: None,
            discarded_until: Time(i64::MIN),
        }
    }
}

impl History {
    /// Works out an event's cause, and remembers it.
    pub fn explain(&mut self, seq: u64, facts: EventFacts, engine: &mut Engine) -> Arc<Cause> {
        let cause = engine.cause(&facts);
        let mut update_count = 0;
        if let Some(process) = engine.tree.processes.get_mut(facts.process) {
            let state = &mut process.data;
            let stored = state.stored.get_or_insert_with(|| StoredCause {
                cause: state
                    .bindings
                    .as_ref()
                    .map(|bindings| bindings.cause.clone()),
                update: None,
                update_count: 0,
            });
            update_count = stored.update_count;
        }
        if self.events.len() >= EVENTS_MAX {
            self.forget_oldest();
        }
        let latest_time = self
            .events
            .back()
            .map_or(facts.time, |last| last.latest_time.max(facts.time));
        self.events.push_back(ExplainedEvent {
            seq,
            facts,
            latest_time,
            cause: cause.clone(),
            update_count,
        });
        cause
    }

    pub fn retract(&mut self, seq: u64) {
        self.events.retain(|event| event.seq < seq);
    }

    pub fn is_revising(&self, engine: &Engine) -> bool {
        self.review_from.is_some() || engine.stale_since.is_some() || !engine.rebound.is_empty()
    }

    /// Works until there is nothing left to revise, or the engine has reached `last_step`.
    pub fn revise(&mut self, engine: &mut Engine, now: Time, last_step: u64) -> Vec<Event> {
        let mut updates = update_processes(engine, last_step);
        // An update of a whole process overrides earlier ones of its events, so those come second.
        if engine.rebound.is_empty() {
            if let Some(since) = engine.stale_since.take() {
                self.review_since(since);
            }
            updates.extend(self.update_events(engine, last_step));
        }
        let to_event = |(update, cause): (Update, Arc<Cause>)| {
            let mut event = Event::new(now, Kind::CauseUpdate, Source::Sandtrail);
            event.cause = Some(cause);
            event.with(|detail| detail.update = Some(update))
        };
        updates.into_iter().map(to_event).collect()
    }

    pub fn forget(&mut self, before: Time) {
        while self
            .events
            .front()
            .is_some_and(|event| event.latest_time < before)
        {
            self.forget_oldest();
        }
    }

    pub fn shrink(&mut self) {
        self.events.shrink_to_fit();
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.events.len()
    }

    fn forget_oldest(&mut self) {
        let Some(ExplainedEvent { facts, cause, .. }) = self.events.pop_front() else {
            return;
        };
        let has_no_cause = cause.reason.is_some() && cause.owner.is_none();
        if has_no_cause && !facts.is_routine && facts.subject.is_file_or_host() {
            self.discarded_until = self.discarded_until.max(facts.time);
        }
    }

    fn review_since(&mut self, since: Time) {
        let first = self
            .events
            .partition_point(|event| event.latest_time < since);
        if let Some(event) = self.events.get(first) {
            self.review_from = Some(self.review_from.map_or(event.seq, |seq| seq.min(event.seq)));
        }
    }

    /// One update for each new cause, with the events that get it.
    fn update_events(&mut self, engine: &mut Engine, last_step: u64) -> Vec<(Update, Arc<Cause>)> {
        let Some(from) = self.review_from.take() else {
            return Vec::new();
        };
        let mut revised: HashMap<Arc<Cause>, Vec<u64>> = HashMap::default();
        let first = self.events.partition_point(|event| event.seq < from);
        for event in self.events.range_mut(first..) {
            if engine.steps() >= last_step {
                self.review_from = Some(event.seq);
                break;
            }
            engine.count_steps(1);
            if event.review(engine) {
                let seqs = revised.entry(event.cause.clone()).or_default();
                if seqs.is_empty() {
                    engine.count_steps(STEPS_PER_UPDATE);
                }
                seqs.push(event.seq);
            }
        }
        let to_update = |(cause, events)| {
            (
                Update {
                    process: None,
                    events,
                },
                cause,
            )
        };
        let mut updates: Vec<_> = revised.into_iter().map(to_update).collect();
        updates.sort_by_key(|(update, _)| update.events.first().copied());
        updates
    }
}

impl ExplainedEvent {
    /// Works out its cause again. Returns whether the trail has another.
    fn review(&mut self, engine: &Engine) -> bool {
        let Some(process) = engine.tree.processes.get(self.facts.process) else {
            return false;
        };
        // Its call may have been forgotten, which must not erase a right cause.
        let has_call = self.cause.reason.is_none();
        let is_kept = has_call && self.facts.time <= engine.calls.forgotten_until;
        let cause = if is_kept {
            self.cause.clone()
        } else {
            engine.cause(&self.facts)
        };

        if let Some(StoredCause {
            update: Some(update),
            update_count,
            ..
        }) = &process.stored
            && *update_count != self.update_count
        {
            self.cause = update.clone();
            self.update_count = *update_count;
        }
        let is_revised = self.cause != cause;
        self.cause = cause;
        is_revised
    }
}

/// An update for each process that has events in the trail, and has since been bound anew.
fn update_processes(engine: &mut Engine, last_step: u64) -> Vec<(Update, Arc<Cause>)> {
    let mut updates = Vec::new();
    while engine.steps() < last_step
        && let Some(id) = engine.rebound.pop_first()
    {
        engine.count_steps(STEPS_PER_UPDATE);
        let Some(process) = engine.tree.processes.get_mut(id) else {
            continue;
        };
        let cause = process
            .bindings
            .as_ref()
            .map(|bindings| bindings.cause.clone());
        let Some(stored) = process
            .stored
            .as_mut()
            .filter(|stored| stored.cause != cause)
        else {
            continue;
        };
        stored.cause = cause.clone();
        // The events of a process that has lost its bindings get different causes, one by one.
        if let Some(cause) = cause {
            stored.update = Some(cause.clone());
            stored.update_count += 1;
            updates.push((
                Update {
                    process: Some(id),
                    events: Vec::new(),
                },
                cause,
            ));
        }
    }
    updates
}
