//! The clock that the kernel's events, the taps and the collector share.

use nix::time::{ClockId, clock_gettime};

use crate::event::Time;

/// Nanoseconds since boot, time asleep included.
pub fn since_boot() -> u64 {
    #[cfg(target_os = "linux")]
    const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;
    clock_gettime(CLOCK).map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}

/// Turns times since boot into dates. The offset is taken once, so a trail's order survives a step of the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    boot: Time,
}

impl Clock {
    pub fn new() -> Clock {
        Clock { boot: Time(Time::now().0.saturating_sub_unsigned(since_boot())) }
    }

    pub fn date(self, since_boot: u64) -> Time {
        Time(self.boot.0.saturating_add_unsigned(since_boot))
    }

    pub fn now(self) -> Time {
        self.date(since_boot())
    }
}
