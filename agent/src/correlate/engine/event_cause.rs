//! The cause of one event.

use std::sync::Arc;

use super::Engine;
use crate::correlate::agent_role::AgentRole;
use crate::correlate::bindings::{Basis, BindingSet, cause_of};
use crate::correlate::calls::CallWindow;
use crate::correlate::facts::EventFacts;
use crate::correlate::housekeeping;
use crate::correlate::matchers::{Candidates, EventContext};
use crate::correlate::roles::Role;
use crate::correlate::tree::TrackedProcess;
use crate::event::{Cause, Evidence, Time};
use crate::model::OperationKind;
use crate::source::Executor;

impl Engine {
    pub fn cause(&self, event: &EventFacts) -> Arc<Cause> {
        let Some(process) = self.tree.processes.get(event.process) else {
            return housekeeping::unexplained();
        };
        if process.was_runtime_at(event.time) {
            return housekeeping::of_runtime();
        }
        // An agent ends its shells when it likes, so the calls that are open then are no evidence.
        let ends_a_kept_shell =
            event.operation == OperationKind::Exit && process.is_kept_shell_at(event.time);
        let for_now = if ends_a_kept_shell {
            None
        } else {
            self.interval_bindings(process, event.time)
        };
        let bindings = for_now.as_ref().or(process.bindings.as_ref());

        if bindings.is_none()
            && let Some(agent) = process.agent_role.agent()
            && event.is_to_local_port(&self.proxy_ports)
        {
            return agent.housekeeping.clone();
        }

        // What the event itself shows can choose among the bindings, or point to a later call.
        let candidates = match bindings {
            Some(bindings) => self.candidates_of_bound(process, bindings, event.time),
            None => Candidates::Open(self.calls_in_agent(process, event)),
        };
        if let Some((calls, evidence)) = self.match_event(event, process, &candidates)
            && let Some(cause) = cause_of(&calls, evidence)
        {
            return cause;
        }
        match bindings {
            Some(bindings) => bindings.cause.clone(),

            None => housekeeping::cause_without_call(process, event, &self.profiles),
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
            if bindings.is_empty() {
                continue;
            }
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
        event: &EventFacts,
        process: &TrackedProcess,
        candidates: &Candidates,
    ) -> Option<(Vec<Arc<CallWindow>>, Evidence)> {
        // A connection to a bridge comes before its call is open.
        let may_precede_a_call =
            matches!(candidates, Candidates::Open(_)) && !self.calls.is_empty();
        if candidates.calls().is_empty() && !may_precede_a_call {
            return None;
        }
        let paths: usize = candidates
            .calls()
            .iter()
            .map(|call| call.targets.path_count())
            .sum();
        self.calls.count_visits(paths);
        for (rank, matcher) in self.matchers.iter().enumerate() {
            let calls = matcher.match_event(&EventContext {
                event,
                process,
                candidates,
                calls: &self.calls,
                rank,
            });
            if !calls.is_empty() {
                return Some((calls, matcher.evidence()));
            }
        }
        None
    }

    fn candidates_of_bound(
        &self,
        process: &TrackedProcess,
        bindings: &BindingSet,
        time: Time,
    ) -> Candidates {
        if matches!(bindings.basis, Basis::Wrapper | Basis::Forked) {
            let mut open = self.calls.open_at(process.role.server(), time);
            if !open.iter().any(|call| bindings.has_call(call)) {
                open.retain(|call| bindings.calls().all(|own| own.start < call.start));
                if !open.is_empty() {
                    return Candidates::Later(open);
                }
            }
        }
        if bindings.is_ambiguous() || bindings.basis == Basis::Interval {
            return Candidates::Bound(bindings.calls().cloned().collect());
        }
        Candidates::Bound(Vec::new())
    }

    /// The open calls whose work an unbound process of the agent could be doing itself.
    fn calls_in_agent(&self, process: &TrackedProcess, event: &EventFacts) -> Vec<Arc<CallWindow>> {
        if !matches!(process.role, Role::Root | Role::Other) || self.calls.is_empty() {
            return Vec::new();
        }
        let mut open = self.calls.open_at(None, event.time);
        open.retain(|window| {
            let can_serve = match process.agent_role {
                AgentRole::FileHelper(_) => true,
                AgentRole::Helper(_) | AgentRole::Hook(_) | AgentRole::OwnHook => false,
                // A new process that only reads the file may be taking a snapshot for the agent.
                _ => {
                    process.born < window.start
                        || event.changes_a_file()
                        || window.executor == Executor::Bridge
                }
            };
            can_serve && !window.call.was_refused()
        });
        open
    }
}
