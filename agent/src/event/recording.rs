//! What the recording says of itself: what it covers, what it has lost, and how its parts are.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Time;

/// What is and is not being observed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Coverage {
    pub mode: Mode,
    pub missing: Vec<MissingCoverage>,
    /// `run` pointed the command at a proxy for its model requests.
    #[serde(default, skip_serializing_if = "super::is_false")]
    pub inference: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Kernel,
    Logs,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Lack")]
pub struct MissingCoverage {
    /// What cannot be seen.
    pub what: String,
    pub reason: String,
    /// How to get it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

/// Something happened that the trail does not hold.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    pub reason: GapReason,
    pub count: Option<u64>,
    /// With `restart`: the time of the last event before it.
    pub since: Option<Time>,
    /// The log that could not be read.
    pub log: Option<String>,
    /// Where in that log, in bytes of its text.
    pub offset: Option<u64>,
    /// What is wrong there.
    pub problem: Option<String>,
}

impl Gap {
    /// How many events it stands for, at the least.
    pub fn lost(&self) -> u64 {
        self.count.unwrap_or(1)
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    /// The kernel made records faster than the collector took them.
    RingFull,
    /// There were more cgroups, processes, connections or calls at once than can be tracked.
    TableFull,
    /// The kernel skipped a probe in the last few seconds, perhaps for an event of this sandbox.
    ProbeSkipped,
    /// Work done through io_uring could not be resolved.
    IoUring,
    /// A name in a program's memory, or a descriptor, was gone before it could be read.
    Unreadable,
    /// A line of a log, or a message from a tap, was malformed or too long.
    BadLine,
    /// A log, or the rest of one, could not be read.
    LogUnread,
    /// A tap could not report some messages.
    TapDropped,
    /// The trail could not be written for a time.
    WriteFailed,
    /// The daemon was not running, from `gap.since` until now.
    Restart,
    /// The sandbox had been running for a while when the daemon learned that it was wanted.
    FoundLate,
    /// The oldest events were removed, to keep within the limits of age and size.
    Retention,
    /// `run` was killed before it could check what its command had destroyed.
    Unchecked,
}

/// A part of the recording changed its state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub part: String,
    pub state: HealthState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Health {
    /// With a `complaint`, the part is degraded; with none, it is well.
    pub fn new(part: String, complaint: Option<String>) -> Health {
        Health {
            part,
            state: if complaint.is_some() {
                HealthState::Degraded
            } else {
                HealthState::Ok
            },
            reason: complaint,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Condition")]
pub enum HealthState {
    Ok,
    Degraded,
}
