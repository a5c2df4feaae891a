//! When a run is over.

use std::time::{Duration, Instant};

use crate::sandbox::process::{self, Survivor};

/// A command's children often end just after it does, and are not worth reporting as left behind.
const GRACE: Duration = Duration::from_millis(200);
/// How often a shutdown run is looked at.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// How many survivors are named to `run`.
const SURVIVORS_MAX: usize = 1024;

/// A run whose command has ended, or whose `run` has gone: the sandbox can kill that, its own parent, and must not
/// end the recording by doing so.
pub struct RunShutdown {
    began: Instant,
    /// `None` waits for the last process.
    deadline: Option<Instant>,
    checked: Option<Instant>,
}

impl Default for RunShutdown {
    fn default() -> RunShutdown {
        RunShutdown {
            began: Instant::now(),
            deadline: None,
            checked: None,
        }
    }
}

impl RunShutdown {
    /// How long until it is next worth a look. A run that has been waited for long can wait a little longer.
    pub fn check_interval(&self) -> Duration {
        if self.deadline.is_some() {
            CHECK_INTERVAL
        } else {
            (self.began.elapsed() / 20).clamp(CHECK_INTERVAL, Duration::from_secs(1))
        }
    }

    /// A run whose cgroup is being removed. If that has not worked by the deadline, it never will.
    pub fn released() -> RunShutdown {
        RunShutdown {
            deadline: Some(Instant::now() + Duration::from_secs(3)),
            ..RunShutdown::default()
        }
    }

    pub fn is_past_deadline(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| Instant::now() >= deadline)
    }

    pub fn stop_waiting(&mut self) {
        self.deadline.get_or_insert(Instant::now() + GRACE);
    }

    /// Once the run is over, what it leaves running.
    pub fn check(&mut self, members: impl FnOnce() -> Vec<u32>) -> Option<Vec<Survivor>> {
        if self
            .checked
            .is_some_and(|checked| checked.elapsed() < CHECK_INTERVAL)
        {
            return None;
        }
        self.checked = Some(Instant::now());
        let is_past_deadline = self.is_past_deadline();
        let others = members()
            .into_iter()
            .filter(|pid| *pid != std::process::id());
        let survivors: Vec<_> = others
            .filter_map(process::survivor)
            .take(if is_past_deadline { SURVIVORS_MAX } else { 1 })
            .collect();
        (survivors.is_empty() || is_past_deadline).then_some(survivors)
    }
}
