//! The net change that a run or a call made to files, and the snapshots that can put it back.
//!
//! [`file_table`] follows each file through a trail's events, and says at each what became of which
//! path. [`net`] sums those transitions up for the run and for each call. Events cannot tell all:
//! whether a rename replaced something, or what was in a folder that moved. So `run` makes a
//! [`listing`] of its folder first, and its [`conclusion`] stores what that adds in the trail.

pub mod conclusion;
mod facts;
mod file_table;
pub mod fold;
mod git_index;
pub mod listing;
pub mod losses;
mod net;
mod parallel;
pub mod path;
pub mod root_folder;
pub mod snapshot;
pub mod state;
#[cfg(test)]
mod tests;
mod tracked_file;

pub use self::facts::WorkspaceFacts;
pub use self::net::{ChangeCollector, ChangeKind, FileChange, events_of_files};
