//! Where events come from. A source knows its own format, and nothing about later stages.

mod anthropic;
mod arguments;
mod claim;
pub mod feed;
pub mod hook;
#[cfg(feature = "inference")]
pub mod inference;
pub mod ingest;
pub mod json;
#[cfg(probes)]
pub mod kernel;
mod limits;
pub mod logs;
pub mod mcp;
mod preamble;
mod record_id;
mod response_items;
pub mod socket;
mod tool_result;
mod typed_text;

pub use claim::{BridgePort, Claim, ClaimAddress, Executor, ServerId, TurnRequest};
pub use record_id::RecordId;

/// `None` in a build without the feature `inference`.
#[cfg_attr(not(feature = "inference"), expect(unused_variables))]
pub fn listen_to_proxy(
    line: ingest::HookConnection,
    clock: crate::clock::Clock,
    waker: crate::waker::WakerHandle,
) -> Option<feed::SourceFeed> {
    #[cfg(feature = "inference")]
    return Some(inference::listen(line, clock, waker));
    #[cfg(not(feature = "inference"))]
    None
}
