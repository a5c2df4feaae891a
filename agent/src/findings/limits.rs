//! How the limits of the engine and the rules leave a `gap` in the trail.
//!
//! Code that drops something which could have led to a finding calls
//! [`RuleContext::report_overflow`](super::rules::RuleContext::report_overflow).

use std::collections::BTreeMap;
use std::hash::Hash;

use lru::LruCache;

use crate::event::{Event, GapReason, Source, Time};

/// How much has been dropped since the last gaps, by rule and by what it was.
#[derive(Default)]
pub struct OverflowCounts(BTreeMap<(String, &'static str), u64>);

impl OverflowCounts {
    pub fn add(&mut self, rule: &str, what: &'static str, count: u64) {
        *self.0.entry((rule.to_owned(), what)).or_default() += count;
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take_gaps(&mut self, time: Time) -> Vec<Event> {
        let mut gaps = Vec::new();
        for ((rule, what), count) in std::mem::take(&mut self.0) {
            let gap = Event::gap(time, Source::Sandtrail, GapReason::TableFull, Some(count));
            let problem = format!("{rule} may have missed findings: too many {what}");
            gaps.push(gap.with_problem(problem));
        }
        gaps
    }
}

/// A map of limited size that hands back what it evicts, so that the loss can be reported.
pub struct BoundedMap<K, V> {
    entries: LruCache<K, V>,
    capacity: usize,
}

impl<K: Eq + Hash, V> BoundedMap<K, V> {
    pub fn new(capacity: usize) -> Self {
        // `LruCache::new` would allocate the whole capacity for every sandbox.
        BoundedMap {
            entries: LruCache::unbounded(),
            capacity,
        }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.peek(key)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.entries.peek_mut(key)
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.entries.pop(key)
    }

    /// Returns the oldest value if it had to make room.
    #[must_use]
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        self.entries.put(key, value);
        if self.entries.len() <= self.capacity {
            return None;
        }
        self.entries.pop_lru().map(|(_, evicted)| evicted)
    }
}
