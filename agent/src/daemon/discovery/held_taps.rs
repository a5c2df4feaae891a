//! The taps that connect from a cgroup before it is known whether the cgroup is wanted.

use std::os::unix::net::UnixStream;

use crate::collector::{Collector, RecordingKey};
use crate::event::{Event, GapReason, Source, Time, Trust};

const HELD_TAPS_MAX: usize = 4;

#[derive(Default)]
pub struct HeldTaps {
    /// Each tap's connection and pid.
    held: Vec<(UnixStream, u32)>,
    refused: u64,
}

impl HeldTaps {
    pub fn add(&mut self, stream: UnixStream, pid: u32) {
        if self.held.len() < HELD_TAPS_MAX {
            self.held.push((stream, pid));
        } else {
            self.refused += 1;
        }
    }

    /// Gives the taps to their sandbox's recording, with a gap for any that were refused.
    pub fn hand_over(self, key: RecordingKey, collector: &mut Collector) {
        if let Some(gap) = self.gap(collector.clock.now()) {
            collector.add_event(key, gap);
        }
        for (stream, pid) in self.held {
            collector.add_tap(key, stream, pid, Trust::Sandbox, None);
        }
    }

    fn gap(&self, now: Time) -> Option<Event> {
        if self.refused == 0 {
            return None;
        }
        let gap = Event::gap(now, Source::Mcp, GapReason::TableFull, Some(self.refused));
        Some(gap.with_problem(format!(
            "more than {HELD_TAPS_MAX} taps connected before the sandbox's name was known"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_tap_leaves_a_gap() {
        let mut taps = HeldTaps::default();
        for _ in 0..=HELD_TAPS_MAX {
            assert!(taps.gap(Time(0)).is_none());
            taps.add(UnixStream::pair().unwrap().0, 1);
        }
        let event = taps.gap(Time(0)).unwrap();
        let gap = event.detail().gap.as_ref().unwrap();
        assert_eq!((gap.reason, gap.count), (GapReason::TableFull, Some(1)));
    }
}
