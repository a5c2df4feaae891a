//! Revisions and findings refer to events by their `seq` in the trail that they were exported
//! from. This translates those to the events' `seq` in the imported trail.

use crate::bounded_cache::BoundedCache;
use crate::event::{Event, GapReason, Source, Time};

const EVENTS_MAX: usize = 32 * 1024;

pub struct Renumbering {
    /// By `log.id`, which is `SANDBOX-SEQ` for sandtrail's own events.
    new_seqs: BoundedCache<String, u64>,
    recorded: usize,
    /// References that could not be translated after the table had begun to forget events.
    lost: u64,
}

impl Renumbering {
    pub fn new() -> Renumbering {
        Renumbering {
            new_seqs: BoundedCache::new(EVENTS_MAX),
            recorded: 0,
            lost: 0,
        }
    }

    /// Records that `event` gets `seq`, and translates its references. Unknown ones are removed.
    pub fn apply(&mut self, event: &mut Event, seq: u64) {
        let Some(detail) = event.detail.as_deref_mut() else {
            return;
        };
        if event.cause.is_none() && detail.finding.is_none() {
            return;
        }
        let Some(log) = &detail.log else {
            return;
        };
        let Some((sandbox, _)) = log.id.rsplit_once('-') else {
            return;
        };
        self.new_seqs.insert(log.id.clone(), seq);
        self.recorded += 1;
        if let Some(update) = &mut detail.update {
            self.translate(sandbox, &mut update.events);
        }
        if let Some(finding) = &mut detail.finding {
            self.translate(sandbox, &mut finding.events);
        }
    }

    /// A gap for the references that were lost, if any were.
    pub fn gap(&self, time: Time) -> Option<Event> {
        if self.lost == 0 {
            return None;
        }
        let gap = Event::gap(
            time,
            Source::Sandtrail,
            GapReason::TableFull,
            Some(self.lost),
        );
        Some(gap.with_problem("revisions or findings name events that are too far back".into()))
    }

    fn translate(&mut self, sandbox: &str, seqs: &mut Vec<u64>) {
        let count = seqs.len();
        *seqs = seqs
            .iter()
            .filter_map(|old| self.new_seqs.get(&format!("{sandbox}-{old}")).copied())
            .collect();
        if self.recorded > 2 * EVENTS_MAX {
            self.lost += (count - seqs.len()) as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn revision(seq: usize, of: usize) -> Event {
        let event = json!({
            "time": "2026-01-01T00:00:00Z", "type": "cause.update", "source": "sandtrail",
            "cause": {"certainty": "exact"}, "log": {"id": format!("s-{seq}")},
            "update": {"events": [of]},
        });
        serde_json::from_value(event).unwrap()
    }

    #[test]
    fn a_reference_to_a_forgotten_event_is_a_gap() {
        let mut renumbering = Renumbering::new();
        let last = 2 * EVENTS_MAX + 1;
        for seq in 1..=last {
            renumbering.apply(&mut revision(seq, seq - 1), seq as u64);
        }
        assert!(renumbering.gap(Time(0)).is_none());
        renumbering.apply(&mut revision(last + 1, 1), 0);
        assert!(renumbering.gap(Time(0)).is_some());
    }
}
