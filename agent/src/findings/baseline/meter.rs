//! Counts programs, connections, writes and reads in a sliding window of ten seconds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::event::{Event, Kind};
use crate::model::Operation;

const SECONDS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rate {
    Programs,
    Connections,
    Writes,
    Reads,
}

impl Rate {
    pub const ALL: [Rate; 4] = [Rate::Programs, Rate::Connections, Rate::Writes, Rate::Reads];

    pub fn name(self) -> &'static str {
        ["programs", "connections", "writes", "reads"][self as usize]
    }
}

#[derive(Default)]
pub struct RateMeter {
    /// For each rate, the last few seconds with their counts.
    recent: [[(i64, u64); SECONDS]; Rate::ALL.len()],
    pub peaks: BTreeMap<Rate, u64>,
}

impl RateMeter {
    /// Ten times the usual rate, and at least 100 more, so that a small baseline has some slack.
    pub fn alert_threshold(usual: u64) -> u64 {
        usual.saturating_mul(10).max(usual.saturating_add(100))
    }

    /// Counts an event, and returns the rate that it belongs to with its current value.
    pub fn count(&mut self, event: &Event) -> Option<(Rate, u64)> {
        let rate = match Operation::observed(event) {
            Operation::Exec(_) => Rate::Programs,
            Operation::Connect(_) if event.kind == Kind::NetConnect => Rate::Connections,
            Operation::Write(_) | Operation::Alter(_) | Operation::MakeFolder(_) => Rate::Writes,
            Operation::Read(_) if !event.routine => Rate::Reads,
            _ => return None,
        };
        let second = event.time.0.div_euclid(1_000_000_000);
        let recent = &mut self.recent[rate as usize];
        let (slot_second, slot_count) = &mut recent[second.rem_euclid(SECONDS as i64) as usize];
        if *slot_second != second {
            *slot_second = second;
            *slot_count = 0;
        }
        *slot_count += 1;
        let count: u64 = recent
            .iter()
            .filter(|(at, _)| at.abs_diff(second) < SECONDS as u64)
            .map(|(_, count)| count)
            .sum();
        self.peaks
            .entry(rate)
            .and_modify(|peak| *peak = count.max(*peak))
            .or_insert(count);
        Some((rate, count))
    }
}
