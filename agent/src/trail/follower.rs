//! Reading a trail as it grows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::TrailReader;
use crate::event::Entry;

/// How often a reader that has caught up looks again.
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct TrailFollower {
    pub reader: TrailReader,
    /// How long to wait before reading an event, so that its cause has time to be revised.
    settle: Duration,
    is_complete: Arc<AtomicBool>,
    /// Every event up to here has settled.
    settled: u64,
    /// The newest `seq` at some instant. Events up to it have settled once `settle` has passed.
    settling: Option<(u64, Instant)>,
}

impl TrailFollower {
    /// `is_complete` is set once the last event is in the trail.
    pub fn new(
        mut reader: TrailReader,
        settle: Duration,
        is_complete: Arc<AtomicBool>,
    ) -> TrailFollower {
        reader.awaits_pending = !settle.is_zero();
        TrailFollower {
            reader,
            settle,
            is_complete,
            settled: 0,
            settling: None,
        }
    }

    /// Waits for more events. `None` at the end of the trail.
    pub fn next_batch(&mut self) -> Result<Option<Vec<Entry>>> {
        loop {
            let is_complete = self.is_complete.load(Ordering::Acquire);
            if is_complete || self.settle.is_zero() {
                self.settled = u64::MAX;
            } else if self
                .settling
                .is_none_or(|(_, seen)| seen.elapsed() >= self.settle)
            {
                self.reader.reopen_if_replaced();
                self.settled = self.settling.map_or(0, |(seq, _)| seq);
                self.settling = Some((self.reader.last_seq()?, Instant::now()));
            }
            let batch = if self.reader.cursor < self.settled {
                self.reader.read_up_to(self.settled)?
            } else {
                None
            };
            if batch.is_some() || is_complete {
                return Ok(batch);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
