//! Other programs' logs: their formats, reading one, and following many.

pub mod container;
pub mod content;
mod feed;
mod followed;
mod formats;
pub mod found;
mod guess;
mod reading;
mod spec;
pub mod tailer;
#[cfg(test)]
mod tests;

pub use feed::{Batch, Checkpoint, Feed};
pub use formats::{Format, server_of};
pub use guess::Guess;
pub use reading::{BANNER_MAX, Reading, Tally};
pub use spec::LogSpec;
