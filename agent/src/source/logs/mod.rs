//! Other programs' logs: their formats, reading one, and following many.

pub mod container;
pub mod content;
mod counts;
mod file;
mod followed;
mod formats;
pub mod found;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod guess;
mod launch;
mod locations;
mod reader;
mod spec;
pub mod tailer;
#[cfg(test)]
mod tests;

pub use counts::LineCounts;
pub use formats::{Format, server_of};
pub use guess::Guess;
pub use reader::{BANNER_LINES_MAX, LogReader, ReadPosition};
pub use spec::LogSpec;

use super::feed;
pub use super::feed::{Batch, Checkpoint, Feed};
