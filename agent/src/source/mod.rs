//! Where events come from. A source knows its own format, and nothing of what happens to its events.

mod arguments;
pub mod ingest;
#[cfg(feature = "ebpf")]
pub mod kernel;
pub mod mcp;
pub mod socket;
