//! Applies what later events say about the causes of earlier ones.
//!
//! A reader loads the `cause.update` and `tool.end` events ahead of its cursor, and prunes what
//! lies behind it. Memory therefore depends on the unread part of a trail, not on its length.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::event::{Cause, Entry, Event, Kind, ProcessId, Reason, Time};

/// How many calls behind the cursor are kept. An older call can still cause events, and its end is
/// then looked up in the trail again.
const PAST_CALLS_KEPT: usize = 1024;

pub struct CauseRevision {
    /// The `seq` of the `cause.update`.
    seq: u64,
    cause: Arc<Cause>,
}

struct CallEnd {
    /// `None` while the call is open.
    time: Option<Time>,
    /// The latest event that is known to involve the call.
    last_seq: u64,
}

#[derive(Default)]
pub struct CauseRevisions {
    /// Every landmark up to this `seq` has been recorded.
    pub(super) read_up_to: u64,
    pub(super) by_process: HashMap<ProcessId, CauseRevision>,
    pub(super) by_event: HashMap<u64, CauseRevision>,
    calls: HashMap<Arc<str>, CallEnd>,
    has_stopped: bool,
    /// Revisions of events up to this `seq` may have been dropped.
    pruned_up_to: u64,
    has_pruned_calls: bool,
}

impl CauseRevisions {
    pub(super) fn record(&mut self, landmark: &Entry) {
        let (seq, event) = (landmark.seq, &landmark.event);
        self.read_up_to = seq;
        self.has_stopped |= event.kind == Kind::SandboxStop;
        if let Some(tool) = event.tool_of(Kind::ToolStart) {
            // Listing open calls keeps them from being mistaken for pruned ones.
            let open = CallEnd {
                time: None,
                last_seq: seq,
            };
            self.calls.entry(tool.call.clone()).or_insert(open);
        } else if let Some(tool) = event.tool_of(Kind::ToolEnd) {
            self.set_call_end(tool.call.clone(), Some(event.time), seq);
        } else if let (Some(update), Some(cause)) = (&event.detail().update, &event.cause) {
            let revision = || CauseRevision {
                seq,
                cause: cause.clone(),
            };
            if let Some(process) = update.process {
                self.by_process.insert(process, revision());
            }
            for revised in &update.events {
                self.by_event.insert(*revised, revision());
            }
        }
    }

    pub(super) fn set_call_end(&mut self, call: Arc<str>, time: Option<Time>, last_seq: u64) {
        self.calls.insert(call, CallEnd { time, last_seq });
    }

    /// Gives an event its latest cause. For a reader that prunes, see `TrailReader::revise` instead.
    pub(super) fn apply(&mut self, entry: &mut Entry) {
        self.apply_updates(entry);
        self.mark_after_return(entry);
    }

    pub(super) fn apply_updates(&self, Entry { seq, event, .. }: &mut Entry) {
        let (Some(cause), Some(process)) = (&mut event.cause, &event.process) else {
            return;
        };
        let revisions = [self.by_process.get(&process.id), self.by_event.get(seq)];
        if let Some(latest) = revisions.into_iter().flatten().max_by_key(|it| it.seq)
            && latest.seq > *seq
        {
            *cause = latest.cause.clone();
        }
        if cause.reason == Some(Reason::Pending)
            && (self.has_stopped || event.time + Reason::PENDING_MAX < Time::now())
        {
            *cause = Arc::new(Cause::none(Reason::Unexplained));
        }
    }

    pub(super) fn mark_after_return(&mut self, Entry { seq, event, .. }: &mut Entry) {
        let Some(end) = causing_call(event).and_then(|call| self.calls.get_mut(call)) else {
            return;
        };
        end.last_seq = end.last_seq.max(*seq);
        if end.time.is_some_and(|time| time < event.time)
            && let Some(cause) = &mut event.cause
        {
            Arc::make_mut(cause).after_return = true;
        }
    }

    /// The calls that caused these events and whose ends may have been pruned.
    pub(super) fn pruned_calls(&self, entries: &[Entry]) -> HashSet<Arc<str>> {
        if !self.has_pruned_calls {
            return HashSet::default();
        }
        entries
            .iter()
            .filter_map(|entry| causing_call(&entry.event))
            .filter(|call| !self.calls.contains_key(*call))
            .cloned()
            .collect()
    }

    /// Starts again if the events after `cursor` need something that has been pruned.
    pub(super) fn rewind(&mut self, cursor: u64) {
        if cursor < self.pruned_up_to {
            *self = CauseRevisions::default();
        }
    }

    /// Drops the revisions that no event after `cursor` needs, and the oldest calls.
    pub(super) fn prune(&mut self, cursor: u64) {
        let position = cursor.min(self.read_up_to);
        // Pruning visits every entry, so it waits until the cursor has moved a comparable distance.
        let distance = position.saturating_sub(self.pruned_up_to);
        if self.entry_count() <= 2 * PAST_CALLS_KEPT || distance < self.entry_count() as u64 / 4 {
            return;
        }
        self.pruned_up_to = position;
        self.by_event.retain(|revised, _| *revised > position);
        self.by_process
            .retain(|_, revision| revision.seq > position);
        self.prune_calls(position);
        self.by_event.shrink_to_fit();
        self.by_process.shrink_to_fit();
        self.calls.shrink_to_fit();
    }

    fn prune_calls(&mut self, position: u64) {
        let mut past: Vec<u64> = self
            .calls
            .values()
            .map(|end| end.last_seq)
            .filter(|seq| *seq <= position)
            .collect();
        if past.len() > PAST_CALLS_KEPT {
            let excess = past.len() - PAST_CALLS_KEPT;
            let (_, oldest_kept, _) = past.select_nth_unstable(excess);
            self.calls.retain(|_, end| end.last_seq >= *oldest_kept);
            self.has_pruned_calls = true;
        }
    }

    pub(super) fn entry_count(&self) -> usize {
        self.by_process.len() + self.by_event.len() + self.calls.len()
    }
}

/// The call that caused an event of a process.
fn causing_call(event: &Event) -> Option<&Arc<str>> {
    match (&event.process, &event.cause) {
        (Some(_), Some(cause)) => cause.call.as_ref(),
        _ => None,
    }
}
