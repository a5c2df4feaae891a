//! The trail: one SQLite file for each sandbox, with one writer and any number of readers.

mod block;
mod catalog;
mod checksum;
mod decoder;
mod encoder;
mod errors;
mod follower;
mod format;
mod growth;
pub mod lock;
mod query;
mod reader;
mod redact;
mod retention;
mod revisions;
mod rows;
#[cfg(test)]
mod tests;
mod writer;

pub use catalog::{Catalog, TrailListing, TrailState};
#[cfg(test)]
pub use decoder::ROWS_DECODED;
pub use errors::{is_busy, is_corrupt, is_unreadable};
pub use follower::{POLL_INTERVAL, TrailFollower};
pub use format::{TrailHeader, ensure_not_a_trail, is_trail};
pub use growth::TrailGrowth;
pub use reader::TrailReader;
pub use redact::{FileBodies, Redactor, mask_lines, omit_file_bodies, redacted};
pub use retention::{delete, size_on_disk};
pub use revisions::CauseRevisions;
pub use writer::TrailWriter;
