//! Which calls a process's own execs match, and how far up the tree the match reaches.

use std::sync::Arc;

use super::Engine;
use crate::correlate::bindings::{Basis, Binding, BindingSet};
use crate::correlate::calls::{TrackedCall, in_order, prefer};
use crate::correlate::facts::{EventFacts, Subject};
use crate::correlate::keys::MatchKey;
use crate::correlate::matchers::{Candidates, EventContext};
use crate::correlate::tree::{Exec, RootedBindings, TrackedProcess};
use crate::event::{Evidence, ProcessId, Time};
use crate::model::OperationKind;

impl Engine {
    pub(super) fn match_execs(&self, id: ProcessId) -> Option<RootedBindings> {
        let process = self.tree.processes.get(id)?;
        if !process.role.can_be_bound_for_life() {
            return None;
        }
        // A match whose evidence has been forgotten cannot be worked out again, so it stays.
        if let Some(own) = &process.own_match
            && own.bindings.is_final()
            && (self.has_forgotten(&own.bindings) || self.tree.processes.get(own.root).is_none())
        {
            return Some(own.clone());
        }
        // Once an ancestor has matched, nothing moves its descendants to another call.
        let inherited_at = match process.inherited.as_ref().map(|set| set.basis) {
            Some(Basis::Matched(time)) => time,
            _ => Time::MAX,
        };
        let execs = || {
            process
                .execs
                .iter()
                .take_while(|exec| exec.time < inherited_at)
        };
        if let Some(matched) = execs().find_map(|exec| self.match_keys(process, exec)) {
            return Some(matched);
        }
        let overlap = process.overlap.as_ref()?;
        execs().find_map(|exec| self.narrow_overlap(process, exec, overlap))
    }

    /// The match of the strongest matcher that has one.
    fn match_keys(&self, process: &TrackedProcess, exec: &Exec) -> Option<RootedBindings> {
        let mut keys_by_matcher = exec.keys.chunk_by(|a, b| a.rank == b.rank);
        keys_by_matcher.find_map(|keys| self.match_one_matcher(process, exec, keys))
    }

    /// Agents start a command through wrappers such as `bwrap` and `bash -c`. So the root of a
    /// match is the highest ancestor that was forked while a matching call was open.
    fn match_one_matcher(
        &self,
        process: &TrackedProcess,
        exec: &Exec,
        keys: &[MatchKey],
    ) -> Option<RootedBindings> {
        let matcher = &self.matchers[keys.first()?.rank];
        let matching: Vec<_> = keys
            .iter()
            .flat_map(|key| self.calls.with_key(*key))
            .collect();
        if matching.is_empty() {
            return None;
        }
        let mut highest = None;
        for ancestor in self.tree.processes.lineage(process.id) {
            if !ancestor.role.can_be_bound_for_life() {
                break;
            }
            let was_open =
                |call: &&TrackedCall| call.is_open_at(ancestor.role.server(), ancestor.born);
            let open: Vec<_> = matching.iter().copied().filter(was_open).collect();
            if !open.is_empty() {
                highest = Some((ancestor.id, open));
            }
            if !matcher.claims_wrappers() {
                break;
            }
        }
        let (root, open) = highest?;
        Some(RootedBindings {
            root,
            bindings: best_of(open, exec, matcher.evidence())?,
        })
    }

    /// Of the calls that were open when an ancestor was forked, the one that names where the
    /// program works.
    fn narrow_overlap(
        &self,
        process: &TrackedProcess,
        exec: &Exec,
        overlap: &RootedBindings,
    ) -> Option<RootedBindings> {
        let candidates = Candidates::Bound(overlap.bindings.calls().cloned().collect());
        let mut bindings = Vec::new();
        for path in &exec.paths {
            let event = EventFacts {
                process: process.id,
                time: exec.time,
                operation: OperationKind::Exec,
                is_routine: false,
                subject: Subject::File(path.clone(), None),
            };
            let context = EventContext {
                event: &event,
                process,
                candidates: &candidates,
                calls: &self.calls,
            };
            if let Some((calls, evidence)) = self.match_event(&context) {
                bindings.extend(
                    calls
                        .into_iter()
                        .map(|call| Binding::for_life(call, evidence)),
                );
            }
        }
        let bindings =
            BindingSet::new(bindings, Basis::Forked).filter(|set| !set.is_ambiguous())?;
        Some(RootedBindings {
            root: overlap.root,
            bindings,
        })
    }
}

/// Narrows down the calls that match an exec, as far as anything tells them apart.
fn best_of(
    mut calls: Vec<&TrackedCall>,
    exec: &Exec,
    evidence: Evidence,
) -> Option<Arc<BindingSet>> {
    for keys in exec.keys.chunk_by(|a, b| a.rank == b.rank) {
        prefer(&mut calls, |call| {
            keys.iter().any(|key| call.keys.contains(key))
        });
    }
    let mut calls = in_order(calls);
    // A command can be refused after a first try, so a refusal only makes a call give way.
    prefer(&mut calls, |window| !window.call.was_refused());
    let was_ambiguous = calls.len() > 1;
    prefer(&mut calls, |window| window.call.pid == Some(exec.pid));
    prefer(&mut calls, |window| window.call.pid.is_none());
    let evidence = match calls.as_slice() {
        [only] if was_ambiguous && only.call.pid == Some(exec.pid) => Evidence::Pid,
        _ => evidence,
    };
    let bindings = calls
        .into_iter()
        .map(|call| Binding::for_life(call, evidence));
    BindingSet::new(bindings.collect(), Basis::Matched(exec.time))
}
