//! The trail: one SQLite file for each sandbox, with one writer and any number of readers.

mod catalog;
mod failure;
mod follower;
mod format;
mod hindsight;
pub mod lock;
mod outline;
mod parts;
mod reader;
mod redact;
mod rows;
mod sieve;
#[cfg(test)]
mod tests;
mod trim;
mod writer;

pub use catalog::{Catalog, Listing, State};
pub use failure::{is_damage, is_locked_out};
pub use follower::{Follower, POLL};
pub use format::{About, ensure_no_trail, is_trail};
pub use reader::Reader;
pub use redact::{Redactor, redacted};
pub use trim::{delete, size_on_disk};
pub use writer::Writer;
