//! A flight recorder for AI-agent sandboxes.
//!
//! The stable interfaces are the command line and the events' JSON. `docs/architecture.md` maps this crate.

// Without probes or the proxy, the parts that only they use are unused.
#![cfg_attr(not(all(probes, feature = "inference")), allow(dead_code))]

mod agents;
mod allocator;
mod bounded_cache;
mod changes;
mod cli;
mod clock;
mod collector;
mod config;
mod config_in_force;
mod correlate;
mod daemon;
mod data_dir;
mod event;
mod export;
mod findings;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod hash;
mod http;
mod import;
mod mcp;
mod model;
mod policy;
#[cfg(feature = "inference")]
mod proxy;
mod run;
mod sandbox;
mod source;
#[cfg(test)]
mod structure;
mod supervise;
mod trail;
mod view;
mod waker;

pub use cli::main;

/// Property tests take the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
