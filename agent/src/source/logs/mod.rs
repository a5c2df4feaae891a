//! Other programs' logs: their formats, reading one, and following many.

pub mod container;
pub mod content;
mod followed;
mod formats;
pub mod found;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod guess;
mod reader;
mod spec;
pub mod tailer;
#[cfg(test)]
mod tests;

pub use formats::{Format, server_of};
pub use guess::Guess;
pub use reader::{BANNER_LINES_MAX, LineCounts, LogReader, ReadPosition};
pub use spec::LogSpec;

use super::feed;
pub use super::feed::{Batch, Checkpoint, Feed};
