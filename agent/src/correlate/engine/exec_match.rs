//! Which calls a process's own execs match, and how far up the tree the match reaches.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use crate::correlate::bindings::{Basis, Binding, BindingSet};
use crate::correlate::calls::{TrackedCall, in_order, prefer};
use crate::correlate::facts::{EventFacts, Subject};
use crate::correlate::keys::MatchKey;
use crate::correlate::matchers::{Candidates, ExecRule};
use crate::correlate::tree::{Exec, RootedBindings, TrackedProcess};
use crate::event::{Evidence, ProcessId, Time};
use crate::model::OperationKind;

/// A call that runs in the background can return this long before its wrappers start its command.
const START_AFTER_RETURN_MAX: Duration = Duration::from_secs(10);

impl Engine {
    pub(super) fn match_execs(&self, id: ProcessId) -> Option<RootedBindings> {
        let process = self.tree.processes.get(id)?;
        if !process.role.can_be_bound_for_life() {
            return None;
        }
        // A match whose evidence has been forgotten cannot be worked out again, so it stays.
        if let Some(own) = &process.own_match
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
        let mut matches = execs().filter_map(|exec| self.match_keys(process, exec));
        if let Some(first) = matches.next() {
            let by_id = matches.find(|later| chooses_by_id(&later.bindings, &first.bindings));
            return Some(by_id.unwrap_or(first));
        }
        let overlap = process.overlap.as_ref()?;
        let narrow = |exec: &Exec| {
            let by_part = self.narrow_by_part(exec, &overlap.bindings);
            by_part.or_else(|| self.narrow_by_path(process, exec, &overlap.bindings))
        };
        Some(RootedBindings {
            root: overlap.root,
            bindings: execs().find_map(narrow)?,
        })
    }

    /// The match of the strongest matcher that has one.
    fn match_keys(&self, process: &TrackedProcess, exec: &Exec) -> Option<RootedBindings> {
        exec.keys_by_matcher()
            .find_map(|keys| match self.matchers[keys[0].rank].exec_rule() {
                ExecRule::AnyKey | ExecRule::WithoutWrappers => {
                    self.match_calls_with(keys, process, exec)
                }
                ExecRule::FirstKey => keys
                    .chunks(1)
                    .find_map(|key| self.match_calls_with(key, process, exec)),
                ExecRule::InKeptShell => None,
            })
    }

    fn match_calls_with(
        &self,
        keys: &[MatchKey],
        process: &TrackedProcess,
        exec: &Exec,
    ) -> Option<RootedBindings> {
        let matcher = &self.matchers[keys[0].rank];
        let mut calls: Vec<_> = keys
            .iter()
            .flat_map(|key| self.calls.with_key(*key))
            .collect();
        calls.retain(|call| {
            let grace = if call.window.call.was_refused() {
                Duration::ZERO
            } else {
                START_AFTER_RETURN_MAX
            };
            exec.time <= call.end + grace
        });
        if let Some(job) = process
            .inherited
            .as_ref()
            .filter(|set| set.basis == Basis::Job)
        {
            // A kept shell's job is for a call that was open when it was forked. If another of
            // those has this program as a part of its command, the whole command proves nothing.
            let open_at_fork = process
                .overlap
                .as_ref()
                .map_or(job, |overlap| &overlap.bindings);
            calls.retain(|call| open_at_fork.has_call(&call.window));
            let is_rival =
                |rival: &&TrackedCall| calls.iter().all(|it| it.window.id() != rival.window.id());
            if matcher.evidence() == Evidence::Argv
                && self
                    .calls_with_part(exec, open_at_fork)
                    .iter()
                    .any(is_rival)
            {
                return None;
            }
        }
        if calls.is_empty() {
            return None;
        }
        let has_wrappers = matcher.exec_rule() != ExecRule::WithoutWrappers;
        let (chain, calls) = self.find_wrappers(process, calls, has_wrappers)?;
        Some(RootedBindings {
            root: chain.last()?.id,
            bindings: best_of(calls, exec, &chain, matcher.evidence())?,
        })
    }

    /// Agents start a command through wrappers such as `bwrap` and `bash -c`. So a match reaches
    /// up to the highest ancestor that was forked while its call was open. Returns the process and
    /// its ancestors up to that one, and the calls that were open at their forks.
    fn find_wrappers<'a>(
        &'a self,
        process: &'a TrackedProcess,
        mut calls: Vec<&'a TrackedCall>,
        has_wrappers: bool,
    ) -> Option<(Vec<&'a TrackedProcess>, Vec<&'a TrackedCall>)> {
        let mut chain: Vec<&TrackedProcess> = Vec::new();
        let mut matched_length = 0;
        for ancestor in self.tree.processes.lineage(process.id) {
            let is_above_a_job = chain
                .last()
                .is_some_and(|child| ancestor.is_kept_shell_at(child.born));
            if !ancestor.role.can_be_bound_for_life()
                || is_above_a_job
                || (!has_wrappers && !chain.is_empty())
            {
                break;
            }
            chain.push(ancestor);
            let was_open =
                |call: &&TrackedCall| call.is_open_at(ancestor.role.server(), ancestor.born);
            if calls.iter().any(was_open) {
                calls.retain(was_open);
                matched_length = chain.len();
            } else if matched_length > 0 {
                break;
            }
        }
        chain.truncate(matched_length);
        if chain.is_empty() {
            None
        } else {
            Some((chain, calls))
        }
    }

    /// The calls among `open` whose commands have this program as a part.
    fn calls_with_part(&self, exec: &Exec, open: &BindingSet) -> Vec<&TrackedCall> {
        let is_of_a_part =
            |key: &&MatchKey| self.matchers[key.rank].exec_rule() == ExecRule::InKeptShell;
        let calls = exec
            .keys
            .iter()
            .filter(is_of_a_part)
            .flat_map(|key| self.calls.with_key(*key));
        calls.filter(|call| open.has_call(&call.window)).collect()
    }

    fn narrow_by_part(&self, exec: &Exec, open: &BindingSet) -> Option<Arc<BindingSet>> {
        if open.basis != Basis::Job {
            return None;
        }
        let [only] = <[_; 1]>::try_from(in_order(self.calls_with_part(exec, open))).ok()?;
        BindingSet::new(vec![Binding::for_life(only, Evidence::Part)], open.basis)
    }

    /// The one call among `open` that names where the program works.
    fn narrow_by_path(
        &self,
        process: &TrackedProcess,
        exec: &Exec,
        open: &BindingSet,
    ) -> Option<Arc<BindingSet>> {
        let candidates = Candidates::Bound(open.calls().cloned().collect());
        let mut bindings = Vec::new();
        for path in &exec.paths {
            // The matchers are asked as if the process had opened the path.
            let event = EventFacts {
                process: process.id,
                time: exec.time,
                operation: OperationKind::Read,
                is_routine: false,
                is_set_up: false,
                subject: Subject::File(path.clone(), None),
            };
            if let Some((calls, evidence)) = self.match_event(&event, process, &candidates) {
                bindings.extend(
                    calls
                        .into_iter()
                        .map(|call| Binding::for_life(call, evidence)),
                );
            }
        }
        BindingSet::new(bindings, open.basis).filter(|set| !set.is_ambiguous())
    }
}

/// A wrapper can show its command first, and pass on the call's id only at its next exec. That id
/// can choose among the calls that matched, or their parts. It cannot name any other call.
fn chooses_by_id(later: &BindingSet, first: &BindingSet) -> bool {
    let Some(only) = later.sole().filter(|it| it.evidence == Evidence::Id) else {
        return false;
    };
    let parent = only.call.call.parent.as_ref();
    first.has_call(&only.call) || first.calls().any(|call| Some(call.id()) == parent)
}

/// Narrows down the calls that match an exec, as far as anything tells them apart. `chain` is the
/// process and its wrappers.
fn best_of(
    mut calls: Vec<&TrackedCall>,
    exec: &Exec,
    chain: &[&TrackedProcess],
    evidence: Evidence,
) -> Option<Arc<BindingSet>> {
    for keys in exec.keys_by_matcher() {
        prefer(&mut calls, |call| {
            keys.iter().any(|key| call.keys.contains(key))
        });
    }
    let mut calls = in_order(calls);
    // A script holds the commands of its parts, so it gives way to them.
    let parents: Vec<_> = calls
        .iter()
        .filter_map(|it| it.call.parent.clone())
        .collect();
    prefer(&mut calls, |window| !parents.contains(window.id()));
    // A command can be refused after a first try, so a refusal only makes a call give way.
    prefer(&mut calls, |window| !window.call.was_refused());
    let was_ambiguous = calls.len() > 1;
    let is_in_chain = |pid: Option<u32>| chain.iter().any(|process| Some(process.pid) == pid);
    prefer(&mut calls, |window| is_in_chain(window.call.pid));
    prefer(&mut calls, |window| window.call.pid.is_none());
    let evidence = match calls.as_slice() {
        [only] if was_ambiguous && is_in_chain(only.call.pid) => Evidence::Pid,
        _ => evidence,
    };
    let bindings = calls
        .into_iter()
        .map(|call| Binding::for_life(call, evidence));
    BindingSet::new(bindings.collect(), Basis::Matched(exec.time))
}
