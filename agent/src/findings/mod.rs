//! Findings: applies rules and baselines to attributed events. It has no I/O and no clock.

mod actors;
pub mod baseline;
mod conditions;
mod connections;
mod engine;

mod bounded_map;
mod credential_copies;
mod incident;
mod patterns;
mod places;
mod policy;
mod queue;
mod rule_match;
mod rules;
mod settings;
#[cfg(test)]
mod tests;
mod verbs;

pub use engine::RuleEngine;
pub use policy::FindingsPolicy;
pub use rules::{BASELINE_RULES, BUILT_IN};
pub use settings::FindingsSettings;
