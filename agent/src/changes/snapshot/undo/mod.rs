//! Puts files back as a snapshot has them.
//!
//! The [`planner`] compares each path with what the run left there, and [`apply`] carries its
//! [`plan`] out. All that will be replaced is kept first, and noted in the snapshot's [`log`]. Each
//! path then changes in one step, so an undo that is interrupted loses nothing, and can be run again.

mod apply;
mod log;
mod plan;
mod planner;

pub use self::plan::{UndoAction, UndoPlan, UndoStep};
