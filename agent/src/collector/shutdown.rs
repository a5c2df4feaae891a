//! Deciding when a run is over, and which processes it leaves running.

use std::time::{Duration, Instant};

use crate::sandbox::process::{self, SurvivingProcess};

/// A command's children often end just after it does, and are not worth reporting as left behind.
const GRACE: Duration = Duration::from_millis(200);
/// The shortest time between two checks of a run's processes.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// How many surviving processes are reported to `run`.
const SURVIVORS_MAX: usize = 1024;

/// The wait for a run's last processes, after its command has ended or its `run` process has gone.
/// The sandbox can kill `run`, which is its parent, and that must not end the recording.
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
    /// How long until the next check. The interval grows as the wait gets longer.
    pub fn check_interval(&self) -> Duration {
        if self.deadline.is_some() {
            CHECK_INTERVAL
        } else {
            (self.began.elapsed() / 20).clamp(CHECK_INTERVAL, Duration::from_secs(1))
        }
    }

    /// The wait for a run's cgroup to be removed, which is given up at the deadline.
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

    /// Returns the surviving processes if the run is over, or `None` if the wait goes on.
    pub fn check(&mut self, members: impl FnOnce() -> Vec<u32>) -> Option<Vec<SurvivingProcess>> {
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
        let mut survivors = others.filter_map(process::if_alive);
        if is_past_deadline {
            Some(survivors.take(SURVIVORS_MAX).collect())
        } else if survivors.next().is_none() {
            Some(Vec::new())
        } else {
            None
        }
    }
}
