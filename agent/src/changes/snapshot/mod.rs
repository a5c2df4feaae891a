//! Snapshots: the contents of a run's folder, kept apart from its trail.
//!
//! [`start`] keeps the whole folder before the command runs. From then on, [`follower`] keeps only
//! the files that the trail says were changed. [`history`] works out from both what each call did,
//! for a [`patch`] or an [`undo`]. All of it runs with the user's own rights.

mod follower;
pub mod history;
mod journal;
mod objects;
pub mod patch;
mod recorder;
mod retention;
mod start;
mod store;
#[cfg(test)]
mod tests;
pub mod undo;

use std::time::Duration;

pub use self::follower::SnapshotFollower;
pub use self::recorder::SnapshotRecorder;
pub use self::start::{SnapshotCoverage, take};
pub use self::store::SnapshotStore;

#[derive(Clone, Copy, Debug)]
pub struct SnapshotLimits {
    pub file_size: u64,
    /// For the folder at the start, and again for all that is kept of its changes.
    pub run_size: u64,
    pub total_size: u64,
    pub age: Duration,
}
