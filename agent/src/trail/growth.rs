//! Measures a trail as it grows, and removes its oldest events to keep it within a size.

use std::time::Duration;

use anyhow::Result;

use super::TrailWriter;
use crate::event::Time;

/// A trail is measured after this many events, or after a second if it has had any.
const EVENTS_BETWEEN_CHECKS: u64 = 2000;
/// Removing a segment holds up the loop, so where other sandboxes would wait, none is larger than
/// this. Elsewhere they are larger, because each segment stores its paths anew.
const SHARED_SEGMENT_MAX: u64 = 8 << 20;

#[derive(Default)]
pub struct TrailGrowth {
    /// The trail's next `seq` when it was last measured. `time` and `size` are from then too.
    seq: u64,
    time: Time,
    pub size: u64,
    /// How much it has grown since its last segment ended.
    in_segment: u64,
    /// When its old segments were last removed, or at first when the trail started.
    pub aged: Option<Time>,
}

impl TrailGrowth {
    /// A trail within its limits has about this many segments.
    pub const SEGMENTS: u32 = 16;

    /// Measures the trail if that is due, and trims it to `limit`. Returns how much it has grown.
    /// `shared_limit` is for all of a daemon's trails together, and only makes the segments smaller.
    pub fn check(
        &mut self,
        writer: &mut TrailWriter,
        limit: u64,
        shared_limit: Option<u64>,
        now: Time,
    ) -> Result<u64> {
        let new = writer.next_seq() - self.seq;
        let is_due =
            new >= EVENTS_BETWEEN_CHECKS || (new > 0 && now > self.time + Duration::from_secs(1));
        if !is_due {
            return Ok(0);
        }
        let size = writer.size()?;
        let grown = size.saturating_sub(std::mem::replace(&mut self.size, size));
        self.time = now;
        self.in_segment += grown;
        let share_of = |limit: u64| limit / u64::from(Self::SEGMENTS);
        let segment_max = match shared_limit {
            Some(shared) => share_of(limit.min(shared)).min(SHARED_SEGMENT_MAX),
            None => share_of(limit),
        };
        if self.in_segment >= segment_max {
            self.end_segment(writer, now)?;
        }
        while self.size > limit && self.cut(writer, now)? > 0 {}
        self.seq = writer.next_seq();
        Ok(grown)
    }

    /// Makes the next check measure the trail.
    pub fn forget_measurement(&mut self) {
        self.seq = 0;
    }

    /// Removes the segments that ended before `cutoff`.
    pub fn age(&mut self, writer: &mut TrailWriter, cutoff: Time, now: Time) -> Result<()> {
        self.end_segment(writer, now)?;
        while writer.trim(cutoff, now)? {}
        self.size = writer.size()?;
        Ok(())
    }

    fn end_segment(&mut self, writer: &mut TrailWriter, now: Time) -> Result<()> {
        self.in_segment = 0;
        writer.end_segment(now)
    }

    /// Removes segments until that has freed something, and returns how many bytes.
    pub fn cut(&mut self, writer: &mut TrailWriter, now: Time) -> Result<u64> {
        let before = self.size;
        while self.size >= before && writer.trim(Time::MAX, now)? {
            self.size = writer.size()?;
        }
        Ok(before.saturating_sub(self.size))
    }
}
