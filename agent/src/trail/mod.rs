//! The trail: one SQLite file for each sandbox, with one writer and any number of readers.

mod catalog;
mod folder;
mod follower;
mod format;
mod reader;
mod redact;
#[cfg(test)]
mod tests;
mod writer;

pub use catalog::{Catalog, Listing};
pub use folder::DataFolder;
pub use follower::{Follower, POLL};
pub use format::About;
pub use reader::Reader;
pub use writer::Writer;
