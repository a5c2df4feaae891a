//! Where events come from. A source knows its own format, and nothing of what happens to its events.

mod arguments;
mod claim;
pub mod hook;
pub mod ingest;
mod json;
#[cfg(probes)]
pub mod kernel;
pub mod logs;
pub mod mcp;
pub mod socket;

pub use claim::{Address, Claim, RecordId, Seat, ServerId, fingerprint};
