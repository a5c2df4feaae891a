use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Something that deserves a look. The event's `process`, `file`, `net`, `tool` and `cause` are those at its heart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub rule: String,
    pub severity: Severity,
    /// What happened, and what to do about it.
    pub summary: String,
    /// The evidence, by `seq`.
    pub events: Vec<u64>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Low,
    Medium,
    High,
}
