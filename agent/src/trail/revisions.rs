//! What later events say of earlier ones.

use std::sync::Arc;

use foldhash::HashMap;

use crate::event::{Cause, Entry, Kind, ProcessId, Reason, Time};

#[derive(Default)]
pub struct CauseRevisions {
    pub read_up_to: u64,
    /// Each with the `seq` of its `cause.update`.
    pub by_process: HashMap<ProcessId, (u64, Arc<Cause>)>,
    pub by_event: HashMap<u64, (u64, Arc<Cause>)>,
    returned: HashMap<Arc<str>, Time>,
    has_stopped: bool,
}

impl CauseRevisions {
    pub fn learn(&mut self, Entry { seq, event, .. }: &Entry) {
        self.read_up_to = *seq;
        self.has_stopped |= event.kind == Kind::SandboxStop;
        if let (Kind::ToolEnd, Some(tool)) = (event.kind, &event.detail().tool) {
            self.returned.insert(tool.call.clone(), event.time);
        } else if let (Some(update), Some(cause)) = (&event.detail().update, &event.cause) {
            self.by_process.extend(
                update
                    .process
                    .map(|process| (process, (*seq, cause.clone()))),
            );
            self.by_event.extend(
                update
                    .events
                    .iter()
                    .map(|revised| (*revised, (*seq, cause.clone()))),
            );
        }
    }

    pub fn apply(&self, Entry { seq, event, .. }: &mut Entry) {
        let (Some(cause), Some(process)) = (&mut event.cause, &event.process) else {
            return;
        };
        let revisions = self
            .by_process
            .get(&process.id)
            .into_iter()
            .chain(self.by_event.get(seq));
        if let Some((_, revised)) = revisions
            .filter(|(at, _)| at > seq)
            .max_by_key(|(at, _)| *at)
        {
            *cause = revised.clone();
        }
        if cause.reason == Some(Reason::Pending)
            && (self.has_stopped || event.time + Reason::PENDING_MAX < Time::now())
        {
            *cause = Arc::new(Cause::none(Reason::Unexplained));
        }
        if cause
            .call
            .as_ref()
            .and_then(|call| self.returned.get(call))
            .is_some_and(|end| *end < event.time)
        {
            Arc::make_mut(cause).after_return = true;
        }
    }
}
