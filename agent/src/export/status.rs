//! The status of one destination, shared between its delivery thread and those who report on it.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::event::Health;

/// A destination is degraded once a request has been retried for this long.
const DEGRADED_AFTER: Duration = Duration::from_secs(2);
/// It stays degraded for this long after a rejection. Recovering at once could loop, since the
/// receiver may also reject the `health` event that announces the recovery.
const DEGRADED_AFTER_REJECTION: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct SinkProgress {
    /// Every event up to this `seq` has been accepted or rejected.
    pub cursor: u64,
    /// How many events have passed its filter.
    pub offered: u64,
    pub rejected: u64,
    pub last_error: String,
    /// The run has ended, so retries do not back off for long.
    pub is_urgent: bool,
    /// The last request failed, and the receiver did not say when to retry.
    pub is_unreachable: bool,
    retrying_since: Option<Instant>,
    last_rejection: Option<Instant>,
    is_degraded: bool,
}

struct SinkState {
    name: String,
    progress: Mutex<SinkProgress>,
    lag_probe: OnceLock<Box<dyn Fn(u64) -> u64 + Send + Sync>>,
    on_change: OnceLock<Box<dyn Fn(Health) + Send + Sync>>,
}

#[derive(Clone)]
pub struct SinkStatus(Arc<SinkState>);

impl SinkStatus {
    pub(super) fn new(name: String) -> SinkStatus {
        SinkStatus(Arc::new(SinkState {
            name,
            progress: Mutex::default(),
            lag_probe: OnceLock::new(),
            on_change: OnceLock::new(),
        }))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Calls `on_change` whenever the destination becomes degraded or recovers.
    pub fn on_health_change(&self, on_change: impl Fn(Health) + Send + Sync + 'static) {
        let _ = self.0.on_change.set(Box::new(on_change));
    }

    /// `measure` is given the cursor.
    pub(super) fn set_lag_probe(&self, measure: impl Fn(u64) -> u64 + Send + Sync + 'static) {
        let _ = self.0.lag_probe.set(Box::new(measure));
    }

    /// How many stored events have not been dealt with, routine ones included.
    pub fn lag(&self) -> u64 {
        let cursor = self.get().cursor;
        self.0.lag_probe.get().map_or(0, |measure| measure(cursor))
    }

    pub(super) fn is_retrying(&self) -> bool {
        self.get().retrying_since.is_some()
    }

    /// Degraded while a request is being retried, or if events were rejected recently.
    pub fn health(&self) -> Health {
        let progress = self.get();
        let last_error = match (progress.retrying_since, progress.has_recent_rejection()) {
            (Some(_), _) => Some(progress.last_error.clone()),
            (None, true) => Some(format!(
                "it has rejected {} events: {}",
                progress.rejected, progress.last_error
            )),
            (None, false) => None,
        };
        Health::new(format!("export {}", self.name()), last_error)
    }

    pub(super) fn record_retry(&self, error: String) {
        if !self.is_retrying() {
            log::warn!("cannot send to {}: {error}; trying again", self.name());
        }
        self.update(|progress| {
            progress.retrying_since.get_or_insert_with(Instant::now);
            progress.last_error = error;
        });
    }

    /// Moves the cursor. `rejection` says how many of those events were rejected, and why.
    pub(super) fn advance(&self, cursor: u64, rejection: Option<(u64, String)>) {
        self.update(|progress| {
            progress.cursor = cursor;
            progress.retrying_since = None;
            if let Some((count, error)) = rejection {
                progress.rejected = progress.rejected.saturating_add(count);
                progress.last_error = error;
                progress.last_rejection = Some(Instant::now());
            }
        });
    }

    pub fn offered(&self) -> u64 {
        self.get().offered
    }

    pub(super) fn get(&self) -> MutexGuard<'_, SinkProgress> {
        self.0
            .progress
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, update: impl FnOnce(&mut SinkProgress)) {
        let mut progress = self.get();
        update(&mut progress);
        let is_stuck = progress
            .retrying_since
            .is_some_and(|since| progress.is_degraded || since.elapsed() >= DEGRADED_AFTER);
        let is_degraded = is_stuck || progress.has_recent_rejection();
        let has_changed = std::mem::replace(&mut progress.is_degraded, is_degraded) != is_degraded;
        drop(progress);
        if has_changed && let Some(on_change) = self.0.on_change.get() {
            on_change(self.health());
        }
    }
}

impl SinkProgress {
    fn has_recent_rejection(&self) -> bool {
        self.last_rejection
            .is_some_and(|last| last.elapsed() < DEGRADED_AFTER_REJECTION)
    }
}
