//! Other programs' logs: their formats, reading one, and following many.

pub mod container;
pub mod content;
mod followed;
mod formats;
pub mod found;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod guess;
mod reading;
mod spec;
pub mod tailer;
#[cfg(test)]
mod tests;

pub use formats::{Format, server_of};
pub use guess::Guess;
pub use reading::{BANNER_MAX, Progress, Reading, Tally};
pub use spec::LogSpec;

use super::feed;
pub use super::feed::{Batch, Checkpoint, Feed};
