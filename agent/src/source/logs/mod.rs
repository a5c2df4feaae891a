//! Other programs' logs: their formats, reading one, and following many.

pub mod container;
pub mod content;
mod counts;
pub mod discovered;
mod file;
mod followed;
mod formats;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod launch;
mod locations;
mod reader;
mod spec;
pub mod stores;
pub mod tailer;
#[cfg(test)]
mod tests;
mod transcript_search;

pub use counts::LineCounts;
pub use formats::{LogFormat, mcp_server_of};
pub use launch::MovedAgentHome;
pub use reader::{BANNER_LINES_MAX, LogReader, ReadPosition};
pub use spec::LogSpec;
pub use transcript_search::TranscriptSearch;

use super::feed;
pub use super::feed::{Checkpoint, ClaimBatch, SourceFeed};
