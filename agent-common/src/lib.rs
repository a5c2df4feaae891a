//! Types that sandtrail shares with its probes, its taps and proxies that embed its hook.
//!
//! Only [`inference`] is a stable API. The rest changes together with the probes and the collector.

#![cfg_attr(not(feature = "std"), no_std)]

pub mod inference;
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod ingest;
#[cfg(feature = "kernel")]
#[doc(hidden)]
pub mod kernel;
