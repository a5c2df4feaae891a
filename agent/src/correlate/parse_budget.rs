//! Limits how much script one sandbox can have parsed, since all sandboxes share one thread.

use crate::event::Time;

/// The parser reads a few megabytes a second, so these come to a tenth of a core at the most.
const BURST_BYTES: f64 = 1024.0 * 1024.0;
const BYTES_PER_SECOND: f64 = 256.0 * 1024.0;

pub struct ParseBudget {
    bytes_left: f64,
    refilled: Time,
}

impl ParseBudget {
    pub fn new() -> ParseBudget {
        ParseBudget {
            bytes_left: BURST_BYTES,
            refilled: Time(i64::MIN),
        }
    }

    /// Returns whether there is enough left for `bytes`, and if so takes them.
    pub fn take(&mut self, bytes: usize, now: Time) -> bool {
        let earned = now.since(self.refilled).as_secs_f64() * BYTES_PER_SECOND;
        self.refilled = self.refilled.max(now);
        self.bytes_left = (self.bytes_left + earned).min(BURST_BYTES);
        if self.bytes_left < bytes as f64 {
            return false;
        }
        self.bytes_left -= bytes as f64;
        true
    }
}
