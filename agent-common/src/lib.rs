//! What sandtrail shares with whatever feeds it.
//!
//! Nothing here is a stable Rust API: these types change together with the probes and the collector.

#![cfg_attr(not(feature = "std"), no_std)]

#[cfg(feature = "std")]
#[doc(hidden)]
pub mod ingest;
#[doc(hidden)]
pub mod kernel;
