//! Revisions and findings refer to events by their `seq` in the trail that they were exported
//! from. This translates those to the events' `seq` in the imported trail.

use crate::event::Event;
use crate::recent::Recent;

const EVENTS_MAX: usize = 32 * 1024;

pub struct Renumbering {
    /// By `log.id`, which is `SANDBOX-SEQ` for sandtrail's own events.
    new_seqs: Recent<String, u64>,
}

impl Renumbering {
    pub fn new() -> Renumbering {
        Renumbering {
            new_seqs: Recent::new(EVENTS_MAX),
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
        if let Some(update) = &mut detail.update {
            self.translate(sandbox, &mut update.events);
        }
        if let Some(finding) = &mut detail.finding {
            self.translate(sandbox, &mut finding.events);
        }
    }

    fn translate(&mut self, sandbox: &str, seqs: &mut Vec<u64>) {
        *seqs = seqs
            .iter()
            .filter_map(|old| self.new_seqs.get(&format!("{sandbox}-{old}")).copied())
            .collect();
    }
}
