//! The cause of one event.

use std::sync::Arc;

use super::Engine;
use crate::correlate::bindings::{Basis, BindingSet, cause_of};
use crate::correlate::calls::CallWindow;
use crate::correlate::facts::EventFacts;
use crate::correlate::housekeeping::{self, AgentRole};
use crate::correlate::matchers::{Candidates, EventContext};
use crate::correlate::roles::Role;
use crate::correlate::tree::TrackedProcess;
use crate::event::{Cause, Evidence, Time};
use crate::source::Executor;

impl Engine {
    pub fn cause(&self, event: &EventFacts) -> Arc<Cause> {
        let Some(process) = self.tree.processes.get(event.process) else {
            return housekeeping::unexplained();
        };
        let for_now = self.interval_bindings(process, event.time);
        let bindings = for_now.as_ref().or(process.bindings.as_ref());

        // What the event itself shows can choose among the bindings, or point to a later call.
        let candidates = self.candidates(process, bindings.map(Arc::as_ref), event.time);
        if !candidates.calls().is_empty() || bindings.is_none() {
            let context = EventContext {
                event,
                process,
                candidates: &candidates,
                calls: &self.calls,
            };
            let matched = self.match_event(&context);
            if let Some(cause) = matched.and_then(|(calls, evidence)| cause_of(&calls, evidence)) {
                return cause;
            }
        }
        match bindings {
            Some(bindings) => bindings.cause.clone(),
            None => housekeeping::cause_without_call(process.role, &process.agent_role, event),
        }
    }

    /// The bindings that hold at `time` for a process that serves one call after another. While
    /// they hold, they override its bindings for life.
    pub(super) fn interval_bindings(
        &self,
        process: &TrackedProcess,
        time: Time,
    ) -> Option<Arc<BindingSet>> {
        for matcher in &self.matchers {
            let mut bindings = matcher.interval_bindings(process, time, &self.calls);
            bindings.retain(|binding| binding.interval.contains(&time));
            if !bindings.is_empty() {
                return BindingSet::new(bindings, Basis::Interval);
            }
        }
        None
    }

    /// The calls of the strongest matcher that finds any.
    pub(super) fn match_event(
        &self,
        context: &EventContext,
    ) -> Option<(Vec<Arc<CallWindow>>, Evidence)> {
        if self.calls.is_empty() && context.candidates.calls().is_empty() {
            return None;
        }
        for matcher in &self.matchers {
            let calls = matcher.match_event(context);
            if !calls.is_empty() {
                return Some((calls, matcher.evidence()));
            }
        }
        None
    }

    fn candidates(
        &self,
        process: &TrackedProcess,
        bindings: Option<&BindingSet>,
        time: Time,
    ) -> Candidates {
        let Some(bindings) = bindings else {
            return Candidates::Open(self.calls_in_agent(process, time));
        };
        if matches!(bindings.basis, Basis::Wrapper | Basis::Forked) {
            let open = self.calls.open_at(process.role.server(), time);
            if !open.is_empty() && open.iter().all(|call| call.start > process.born) {
                return Candidates::Later(open);
            }
        }
        if bindings.is_ambiguous() || bindings.basis == Basis::Interval {
            return Candidates::Bound(bindings.calls().cloned().collect());
        }
        Candidates::Bound(Vec::new())
    }

    /// The open calls whose work an unbound process of the agent could be doing itself.
    fn calls_in_agent(&self, process: &TrackedProcess, time: Time) -> Vec<Arc<CallWindow>> {
        if !matches!(process.role, Role::Root | Role::Other) || self.calls.is_empty() {
            return Vec::new();
        }
        let mut open = self.calls.open_at(None, time);
        open.retain(|window| {
            let is_bridged = window.executor == Executor::Bridge;
            let can_serve = match process.agent_role {
                AgentRole::FileHelper(_) => true,
                AgentRole::Helper(_) | AgentRole::OwnHook => false,
                _ => is_bridged || process.born < window.start,
            };
            can_serve
                && !window.call.was_refused()
                && (is_bridged || window.targets.may_run_in_agent())
        });
        open
    }
}
