//! What deserves a look: rules and baselines over events that have their causes. No I/O and no clock.

pub mod baseline;
mod charge;
mod deed;
mod family;
mod judge;
mod patterns;
mod rules;
mod settings;
#[cfg(test)]
mod tests;

pub use judge::Judge;
pub use rules::{BUILT_IN, OF_BASELINES};
pub use settings::{Policy, Settings};
