//! Counting what a limit has dropped, so that it becomes a `gap` in the trail.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::event::{Event, GapReason, Source, Time};

/// A limit that keeps overflowing leaves one gap in this time, and not one for each loss.
const GAP_INTERVAL: Duration = Duration::from_secs(1);

/// The losses that no gap reports yet, by the sentence that describes them.
#[derive(Debug, Default)]
pub struct Overflow {
    counts: BTreeMap<Cow<'static, str>, u64>,
    next_gap: Time,
}

impl Overflow {
    pub fn count(&mut self, problem: &'static str) {
        self.add(problem, 1);
    }

    pub fn add(&mut self, problem: impl Into<Cow<'static, str>>, count: u64) {
        *self.counts.entry(problem.into()).or_default() += count;
    }

    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// Takes over the losses of another part of the same recording.
    pub fn absorb(&mut self, other: &mut Overflow) {
        for (problem, count) in std::mem::take(&mut other.counts) {
            self.add(problem, count);
        }
    }

    /// The gaps that are due at `now`.
    pub fn due_gaps(&mut self, now: Time) -> Vec<Event> {
        if self.is_empty() || now < self.next_gap {
            return Vec::new();
        }
        self.next_gap = now + GAP_INTERVAL;
        self.all_gaps(now)
    }

    /// The gaps for every loss so far, for when the recording ends.
    pub fn all_gaps(&mut self, now: Time) -> Vec<Event> {
        let gap = |(problem, count): (Cow<str>, u64)| {
            Event::gap(now, Source::Sandtrail, GapReason::TableFull, Some(count))
                .with_problem(problem.into_owned())
        };
        std::mem::take(&mut self.counts)
            .into_iter()
            .map(gap)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(gaps: Vec<Event>) -> Vec<u64> {
        gaps.iter()
            .map(|gap| gap.detail().gap.as_ref().unwrap().lost())
            .collect()
    }

    #[test]
    fn losses_in_quick_succession_share_a_gap_and_none_is_forgotten() {
        let mut overflow = Overflow::default();
        overflow.count("full");
        assert_eq!(counts(overflow.due_gaps(Time(0))), [1]);
        overflow.count("full");
        overflow.count("full");
        assert!(overflow.due_gaps(Time(1)).is_empty());
        assert_eq!(counts(overflow.all_gaps(Time(2))), [2]);
        assert!(overflow.is_empty());
    }
}
