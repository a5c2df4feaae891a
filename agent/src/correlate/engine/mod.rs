//! Runs the matchers, strongest first, and keeps each process's bindings up to date.
//!
//! A process's bindings follow from its parent's, its own execs, and the matches made beneath it.
//! When one of those changes, the process is queued and worked out again. So a call costs work only
//! for the processes that share a key with it and for their subtrees, however large the tree is.

mod event_cause;
mod exec_match;
mod inheritance;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::agent_role::AgentRole;
use super::arguments::CallReport;
use super::bindings::{Basis, BindingSet};
use super::calls::{CallWindow, CallWindows};
use super::keys::{Digest, MatchKey};
use super::matchers::{self, ExecContext, Matcher};
use super::origin::ProcessOrigin;
use super::parse_budget::ParseBudget;
use super::roles::Role;
use super::tree::{Exec, PROCESS_LIMITS, ProcessState, ProcessTree, RootedBindings};
use crate::agents::Profiles;
use crate::event::{Process, ProcessId, Time};
use crate::model::Overflow;
use crate::source::Claim;

const TOO_MANY_PROCESSES: &str = "there were too many processes at once, so some have no cause";
const TOO_MUCH_SCRIPT: &str =
    "there was too much script to parse, so some commands may have no call";
/// Working out one process's bindings costs as much as this many steps of a revision.
const STEPS_PER_PROCESS: u64 = 10;

pub struct Engine {
    pub tree: ProcessTree,
    pub calls: CallWindows,
    /// The processes whose bindings have changed since the history last looked.
    pub rebound: BTreeSet<ProcessId>,
    /// Causes that were given to events from this time on may no longer be right.
    pub stale_since: Option<Time>,
    pub proxy_ports: Vec<u16>,
    matchers: Vec<Box<dyn Matcher>>,
    profiles: Profiles,
    /// The processes that are known to be taps, or the servers of bridges.
    declared_roles: HashMap<ProcessId, Role>,
    root: Option<ProcessId>,
    /// The processes to work out again, each after its serial number, so that parents come first.
    queue: BTreeSet<(u64, ProcessId)>,
    steps: u64,
    parse_budget: ParseBudget,
}

impl Engine {
    pub fn new(profiles: Profiles) -> Engine {
        Engine {
            tree: ProcessTree::new(),
            calls: CallWindows::new(),
            rebound: BTreeSet::new(),
            stale_since: None,
            proxy_ports: Vec::new(),
            matchers: matchers::all(&profiles),
            profiles,
            declared_roles: HashMap::default(),
            root: None,
            queue: BTreeSet::new(),
            steps: 0,
            parse_budget: ParseBudget::new(),
        }
    }

    /// How much work has been done so far.
    pub fn steps(&self) -> u64 {
        self.steps + self.calls.visits.get()
    }

    pub fn count_steps(&mut self, steps: u64) {
        self.steps += steps;
    }

    pub fn declare_role(&mut self, id: ProcessId, role: Role, overflow: &mut Overflow) {
        if self.declared_roles.len() >= PROCESS_LIMITS.total {
            overflow.count(TOO_MANY_PROCESSES);
            return;
        }
        self.declared_roles.insert(id, role);
        self.enqueue(id);
    }

    pub fn start_call(
        &mut self,
        claim: &Claim,
        overflow: &mut Overflow,
    ) -> Option<Arc<CallWindow>> {
        let tool = claim.event.detail().tool.as_ref()?;
        // Without its parsed form, a command still matches by its text.
        let can_parse = self
            .parse_budget
            .take(CallReport::cost(tool), claim.event.time);
        let report = CallReport::new(tool, can_parse);
        if !can_parse && report.commands.iter().any(|command| command.is_declared) {
            overflow.count(TOO_MUCH_SCRIPT);
        }
        let call = self
            .calls
            .start(claim, &report, self.profiles.is_script(tool), overflow);
        let mut keys = Vec::new();
        for (rank, matcher) in self.matchers.iter_mut().enumerate() {
            keys.extend(ranked(rank, matcher.call_keys(&call, &report)));
        }
        self.calls.add_keys(&call, keys);
        self.reconsider(call.id(), call.start);
        Some(call)
    }

    pub fn end_call(&mut self, claim: &Claim) {
        if let Some(report) = &claim.event.detail().tool {
            let changed_since = self.calls.end(claim, report);
            self.reconsider(&report.call, changed_since);
        }
    }

    pub fn add_process(&mut self, process: &Process, born: Time, overflow: &mut Overflow) {
        let mut state = ProcessState {
            pid: process.inner_pid.unwrap_or(process.pid),
            ..ProcessState::default()
        };
        if let Some(parent) = process.parent.and_then(|id| self.tree.processes.get(id)) {
            state.agent_role = parent.agent_role.clone();
            state.origin = parent.origin;
            state.first_cwd = parent.cwd_at(born).map(Arc::from);
            state.ids = parent.ids.clone();
        }
        // One that was running before its sandbox was found comes with its argv and its folder.
        if process.argv.is_some() {
            state.agent_role = state.agent_role.after_exec(process, &self.profiles);
        }
        if let Some(cwd) = &process.cwd {
            state.first_cwd = Some(cwd.as_str().into());
        }
        if !self.tree.processes.insert(process, born, state) {
            overflow.count(TOO_MANY_PROCESSES);
            return;
        }
        if !self.declared_roles.contains_key(&process.id) {
            self.root.get_or_insert(process.id);
        }
        self.bind(process.id);
    }

    /// A process that has just been added was not forked in the sandbox.
    pub fn mark_joined(&mut self, process: &Process) {
        let has_parent = process
            .parent
            .is_some_and(|id| self.tree.processes.get(id).is_some());
        if !has_parent && let Some(known) = self.tree.processes.get_mut(process.id) {
            known.origin = ProcessOrigin::of_joined(process);
        }
    }

    pub fn add_made_folder(&mut self, id: ProcessId) {
        if let Some(process) = self.tree.processes.get_mut(id)
            && let ProcessOrigin::Runtime { is_creating } = &mut process.origin
        {
            *is_creating = true;
        }
    }

    pub fn add_exec(&mut self, process: &Process, time: Time, overflow: &mut Overflow) {
        if self.tree.processes.get(process.id).is_none() {
            self.add_process(process, time, overflow);
        }
        let Some(known) = self.tree.processes.get_mut(process.id) else {
            return;
        };
        let origin = known.origin.after_exec(process);
        if known.origin.is_runtime() && !origin.is_runtime() {
            known.handed_over = Some(time);
            if origin == ProcessOrigin::Workload {
                // A tap may be the workload, and may have said so already.
                self.declared_roles.entry(process.id).or_insert(Role::Root);
            }
        }
        known.origin = origin;
        let agent_role = known.agent_role.after_exec(process, &self.profiles);
        let has_new_role =
            std::mem::discriminant(&agent_role) != std::mem::discriminant(&known.agent_role);
        let mut context = ExecContext::new(process, &known.ids, &self.profiles);
        context.can_run_commands = agent_role.can_run_commands();
        // Most programs descend from a command that has matched, and need no parsing.
        if context.can_run_commands && !known.is_matched() {
            context.can_parse = self.parse_budget.take(context.script_bytes(), time);
            if !context.can_parse && self.calls.not_ended_by(time).next().is_some() {
                overflow.count(TOO_MUCH_SCRIPT);
            }
        }
        let mut keys = Vec::new();
        for (rank, matcher) in self.matchers.iter().enumerate() {
            keys.extend(ranked(rank, matcher.exec_keys(&context)));
        }
        let exec = Exec::new(process, time, known.cwd_at(time), keys);
        known.agent_role = agent_role;
        known.ids = process.env.values().map(Digest::of).collect();

        let born = known.born;

        self.tree.add_exec(process.id, exec);
        self.bind(process.id);
        if has_new_role {
            self.mark_stale(born);
        }
    }

    /// A process has touched one of an agent's own files, which may show that it is that agent.
    pub fn add_agent_file(&mut self, id: ProcessId, agent: &str, path: &str) {
        let Some(process) = self.tree.processes.get_mut(id) else {
            return;
        };
        if let AgentRole::Unprofiled(main) = &process.agent_role
            && process.bindings.is_none()
            && let Some(profile) = self.profiles.named(agent)
            && profile.files.markers.is_match(path)
        {
            process.agent_role = AgentRole::recognised_as(profile, main.project.as_deref());
            let born = process.born;
            self.mark_stale(born);
        }
    }

    pub fn is_rebinding(&self) -> bool {
        !self.queue.is_empty() || self.tree.index.is_looking_up()
    }

    /// Works out the bindings that may have changed, until all are done or `last_step` is reached.
    pub fn rebind(&mut self, last_step: u64) {
        while self.steps() < last_step {
            if let Some(found) = self.tree.index.next_found() {
                self.enqueue(found);
            } else if let Some((_, id)) = self.queue.pop_first() {
                self.bind(id);
            } else {
                return;
            }
        }
    }

    pub fn forget(&mut self, before: Time) {
        self.calls.forget(before);
        while let Some(id) = self.tree.pop_expired(before) {
            self.declared_roles.remove(&id);
        }
    }

    /// Has the processes that share a key with a call worked out again, and the events since.
    fn reconsider(&mut self, call_id: &str, since: Time) {
        let mut stale_since = since;
        for call in self.calls.with_id(call_id) {
            for key in &call.keys {
                self.tree.index.look_up(*key, since);
            }
            for matcher in &self.matchers {
                stale_since = stale_since.min(since - matcher.lead_time(&call.window));
            }
        }
        self.mark_stale(stale_since);
    }

    fn mark_stale(&mut self, since: Time) {
        self.stale_since = Some(self.stale_since.map_or(since, |earlier| earlier.min(since)));
    }

    fn enqueue(&mut self, id: ProcessId) {
        self.steps += 1;
        if let Some(process) = self.tree.processes.get(id) {
            self.queue.insert((process.serial, id));
        }
    }

    /// Works out one process's role and bindings, and queues the processes that depend on them.
    fn bind(&mut self, id: ProcessId) {
        self.steps += STEPS_PER_PROCESS;
        let has_moved = self.inherit(id);
        self.set_own_match(id, self.match_execs(id));
        let Some(process) = self.tree.processes.get_mut(id) else {
            return;
        };
        let bindings = strongest_bindings(process);
        if !has_moved && bindings == process.bindings {
            return;
        }
        process.bindings = bindings;
        if process.stored.is_some() {
            let born = process.born;
            self.rebound.insert(id);
            self.mark_stale(born);
        }
        for child in self.tree.processes.children(id) {
            self.steps += 1;
            self.queue.insert((child.serial, child.id));
        }
    }

    /// Also tells the root of the old match, and of the new one.
    fn set_own_match(&mut self, id: ProcessId, new: Option<RootedBindings>) {
        let Some(process) = self
            .tree
            .processes
            .get_mut(id)
            .filter(|known| known.own_match != new)
        else {
            return;
        };
        let old = std::mem::replace(&mut process.own_match, new.clone());
        if let Some(old) = old
            && let Some(root) = self.tree.processes.get_mut(old.root)
        {
            root.remove_match_below(&old.bindings);
            self.enqueue(old.root);
        }
        if let Some(new) = new
            && let Some(root) = self.tree.processes.get_mut(new.root)
        {
            root.add_match_below(&new.bindings);
            self.enqueue(new.root);
        }
    }
}

/// A process's bindings for life: the first of these five that it has.
fn strongest_bindings(process: &ProcessState) -> Option<Arc<BindingSet>> {
    if !process.role.can_be_bound_for_life() {
        return None;
    }
    // 1. It has run a call's command, or descends from a process that has.
    let own = process.own_match.as_ref().map(|own| &own.bindings);
    if let Some(matched) = own
        .into_iter()
        .chain(&process.inherited)
        .find(|set| set.is_final())
    {
        return Some(matched.clone());
    }
    // 2. It leads up to a call's command. If it leads up to several, it is ambiguous.
    let below = || process.matches_below.iter().map(|(set, _)| &**set);
    let is_job = process
        .inherited
        .as_ref()
        .is_some_and(|set| set.basis == Basis::Job);
    let basis = if is_job { Basis::Job } else { Basis::Wrapper };
    if let Some(wrapped) = BindingSet::union(below().filter(|set| set.is_final()), basis) {
        return Some(wrapped);
    }
    // 3. Its parent does.
    if process
        .inherited
        .as_ref()
        .is_some_and(|set| set.basis == Basis::Wrapper)
    {
        return process.inherited.clone();
    }
    // 4. It was forked during several calls, and a program beneath it points to one of them.
    if let Some(overlap) = &process.overlap
        && let Some(narrowed) = BindingSet::union(below(), overlap.bindings.basis)
    {
        return Some(narrowed);
    }
    // 5. Its parent was working for a call when it was forked.
    process.inherited.clone()
}

fn ranked(rank: usize, digests: Vec<Digest>) -> impl Iterator<Item = MatchKey> {
    digests
        .into_iter()
        .map(move |digest| MatchKey { rank, digest })
}
