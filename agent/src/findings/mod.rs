//! What deserves a look: rules and baselines over events that have their causes. No I/O and no clock.

pub mod baseline;
mod deed;
mod family;
mod judge;
mod patterns;
mod rule_match;
mod rules;
mod settings;
#[cfg(test)]
mod tests;
mod verbs;

pub use judge::Judge;
pub use rules::{BASELINE_RULES, BUILT_IN};
pub use settings::{Policy, Settings};
