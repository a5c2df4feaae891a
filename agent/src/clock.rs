//! The clock that the kernel's events, the taps and the collector share.

use nix::time::{ClockId, clock_gettime};

use crate::event::Time;

/// The least change of the wall clock that counts as a step, in nanoseconds.
pub const STEP_MIN: i64 = 500_000_000;

/// Nanoseconds since boot, time asleep included.
pub fn since_boot() -> u64 {
    #[cfg(target_os = "linux")]
    const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;
    clock_gettime(CLOCK).map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}

/// Turns times since boot into dates. The offset is taken once, so time never jumps within a
/// collector. The trail's writer corrects for later changes of the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    boot: Time,
}

impl Clock {
    pub fn new() -> Clock {
        Clock {
            boot: Time(Time::now().0.saturating_sub_unsigned(since_boot())),
        }
    }

    pub fn to_wall_time(self, since_boot: u64) -> Time {
        Time(self.boot.0.saturating_add_unsigned(since_boot))
    }

    /// How many nanoseconds the wall clock is ahead of this one, or 0 if they are within
    /// `STEP_MIN`.
    pub fn shift(self) -> i64 {
        // A thread that is preempted between the two clock reads gets too small a value. That is
        // unlikely to happen twice, so take the larger.
        let shift = [Clock::new(), Clock::new()].map(|now| now.boot.0.saturating_sub(self.boot.0));
        let shift = shift[0].max(shift[1]);
        if shift.abs() > STEP_MIN { shift } else { 0 }
    }

    pub fn now(self) -> Time {
        self.to_wall_time(since_boot())
    }
}
