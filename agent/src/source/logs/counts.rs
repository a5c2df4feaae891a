//! Counts of what a log's lines turned out to be. They are stored in checkpoints.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::event::text::head;

/// Unknown types beyond this many are counted together as "others".
const TYPES_MAX: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LineCounts {
    pub lines: u64,
    pub records: u64,
    /// Records of unknown types, by type.
    pub unknown: BTreeMap<String, u64>,
    pub broken: u64,
    /// Logs that end in the middle of a record.
    pub cut_short: u64,
}

impl LineCounts {
    pub fn add(&mut self, other: &LineCounts) {
        self.lines += other.lines;
        self.records += other.records;
        self.broken += other.broken;
        self.cut_short += other.cut_short;
        for (kind, count) in &other.unknown {
            self.count_unknown(kind, *count);
        }
    }

    pub(super) fn count_unknown(&mut self, kind: &str, count: u64) {
        let kind = if kind.is_empty() {
            "no type"
        } else {
            head(kind, 40)
        };
        let is_listed = self.unknown.len() < TYPES_MAX || self.unknown.contains_key(kind);
        *self
            .unknown
            .entry(if is_listed { kind } else { "others" }.to_owned())
            .or_default() += count;
    }

    /// A sentence about the records of unknown types, if there were any.
    pub fn describe_unknown(&self) -> Option<String> {
        let count: u64 = self.unknown.values().sum();
        if count == 0 {
            return None;
        }
        let kinds: Vec<&str> = self.unknown.keys().map(String::as_str).collect();
        Some(format!(
            "records of unknown types were passed over: {count} ({})",
            kinds.join(", ")
        ))
    }
}
