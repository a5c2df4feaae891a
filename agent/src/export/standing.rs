//! How one destination is doing, shared between its delivery and those who report on it.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::event::Health;

/// A destination is degraded once events have been held for this long.
const HELD_MAX: Duration = Duration::from_secs(2);
/// It is well again only this long after it last rejected events, which may have been the news of its recovery.
const REJECTION_MEMORY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Progress {
    /// Every event up to here has been dealt with.
    pub cursor: u64,
    /// How many events have passed its filter.
    pub offered: u64,
    pub rejected: u64,
    pub complaint: String,
    /// The run has ended, so backing off for long would only waste its last chance.
    pub is_urgent: bool,
    /// Its last answer gave no reason to think that waiting will help.
    pub is_hopeless: bool,
    held_since: Option<Instant>,
    last_rejection: Option<Instant>,
    is_degraded: bool,
}

struct Shared {
    name: String,
    progress: Mutex<Progress>,
    measure_lag: OnceLock<Box<dyn Fn(u64) -> u64 + Send + Sync>>,
    tell: OnceLock<Box<dyn Fn(Health) + Send + Sync>>,
}

#[derive(Clone)]
pub struct Standing(Arc<Shared>);

impl Standing {
    pub(super) fn new(name: String) -> Standing {
        Standing(Arc::new(Shared {
            name,
            progress: Mutex::default(),
            measure_lag: OnceLock::new(),
            tell: OnceLock::new(),
        }))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// `tell` is told whenever it becomes degraded, or well again.
    pub fn report_to(&self, tell: impl Fn(Health) + Send + Sync + 'static) {
        let _ = self.0.tell.set(Box::new(tell));
    }

    /// `measure` is given the cursor.
    pub(super) fn measure_lag_by(&self, measure: impl Fn(u64) -> u64 + Send + Sync + 'static) {
        let _ = self.0.measure_lag.set(Box::new(measure));
    }

    /// How many stored events have not been dealt with, routine ones included.
    pub fn lag(&self) -> u64 {
        let cursor = self.get().cursor;
        self.0
            .measure_lag
            .get()
            .map_or(0, |measure| measure(cursor))
    }

    pub(super) fn is_held(&self) -> bool {
        self.get().held_since.is_some()
    }

    /// Why events are being held just now, or have lately been rejected.
    pub fn health(&self) -> Health {
        let progress = self.get();
        let complaint = match (progress.held_since, progress.has_rejected_lately()) {
            (Some(_), _) => Some(progress.complaint.clone()),
            (None, true) => Some(format!(
                "it has rejected {} events: {}",
                progress.rejected, progress.complaint
            )),
            (None, false) => None,
        };
        Health::new(format!("export {}", self.name()), complaint)
    }

    pub(super) fn hold(&self, why: String) {
        if !self.is_held() {
            log::warn!("cannot send to {}: {why}; trying again", self.name());
        }
        self.change(|progress| {
            progress.held_since.get_or_insert_with(Instant::now);
            progress.complaint = why;
        });
    }

    /// With how many of the events up to `cursor` were rejected, and why.
    pub(super) fn advance(&self, cursor: u64, rejection: Option<(u64, String)>) {
        self.change(|progress| {
            (progress.cursor, progress.held_since) = (cursor, None);
            if let Some((count, why)) = rejection {
                progress.rejected = progress.rejected.saturating_add(count);
                (progress.complaint, progress.last_rejection) = (why, Some(Instant::now()));
            }
        });
    }

    pub fn offered(&self) -> u64 {
        self.get().offered
    }

    pub(super) fn get(&self) -> MutexGuard<'_, Progress> {
        self.0
            .progress
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = self.get();
        change(&mut progress);
        let is_stuck = progress
            .held_since
            .is_some_and(|since| progress.is_degraded || since.elapsed() >= HELD_MAX);
        let is_degraded = is_stuck || progress.has_rejected_lately();
        let is_news = std::mem::replace(&mut progress.is_degraded, is_degraded) != is_degraded;
        drop(progress);
        self.0
            .tell
            .get()
            .filter(|_| is_news)
            .into_iter()
            .for_each(|tell| tell(self.health()));
    }
}

impl Progress {
    fn has_rejected_lately(&self) -> bool {
        self.last_rejection
            .is_some_and(|last| last.elapsed() < REJECTION_MEMORY)
    }
}
