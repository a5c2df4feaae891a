//! What a process gets from its parent: its role, and the bindings that held at the fork.

use std::sync::Arc;

use super::{Engine, ranked};
use crate::correlate::bindings::{Basis, BindingSet};
use crate::correlate::keys::MatchKey;
use crate::correlate::matchers::ExecRule;
use crate::correlate::roles::Role;
use crate::correlate::tree::{RootedBindings, TrackedProcess};
use crate::event::ProcessId;
use crate::source::ServerId;

struct Inheritance {
    role: Role,
    is_under_kept_shell: bool,
    bindings: Option<Arc<BindingSet>>,
    overlap: Option<RootedBindings>,
    fork_keys: Vec<MatchKey>,
}

impl Engine {
    /// Returns whether anything but its bindings has changed that its children inherit.
    pub(super) fn inherit(&mut self, id: ProcessId) -> bool {
        let Some(new) = self
            .tree
            .processes
            .get(id)
            .map(|process| self.inheritance(process))
        else {
            return false;
        };
        self.tree.set_fork_keys(id, new.fork_keys);
        let Some(process) = self.tree.processes.get_mut(id) else {
            return false;
        };
        let has_changed = process.role != new.role
            || process.is_under_kept_shell != new.is_under_kept_shell
            || process.overlap != new.overlap;
        process.role = new.role;
        process.is_under_kept_shell = new.is_under_kept_shell;
        process.inherited = new.bindings;
        process.overlap = new.overlap;
        has_changed
    }

    fn inheritance(&self, process: &TrackedProcess) -> Inheritance {
        let Some(parent) = self.parent_to_inherit_from(process) else {
            // What it has inherited cannot be worked out again, so it stays.
            let role = self.own_role(process.id, process.inherited.is_some());
            return Inheritance {
                role: role.unwrap_or(process.role),
                is_under_kept_shell: process.is_under_kept_shell,
                bindings: process.inherited.clone(),
                overlap: process.overlap.clone(),
                fork_keys: Vec::new(),
            };
        };
        let own_role = self.own_role(process.id, parent.bindings.is_some());
        let role = own_role.unwrap_or_else(|| self.role_under(parent, process));
        let mut fork_keys = Vec::new();
        for (rank, matcher) in self.matchers.iter().enumerate() {
            fork_keys.extend(ranked(rank, matcher.fork_keys(parent, process.born)));
        }
        let mut inheritance = Inheritance {
            role,
            is_under_kept_shell: parent.is_under_kept_shell
                || parent.is_kept_shell_at(process.born),
            bindings: None,
            overlap: None,
            fork_keys,
        };
        if !role.can_be_bound_for_life() {
            return inheritance;
        }
        let Some(at_fork) = self.interval_bindings(parent, process.born) else {
            inheritance.bindings = parent.bindings.clone();
            inheritance.overlap = parent.overlap.clone();
            return inheritance;
        };
        // The child keeps for life the calls that its parent served at that moment.
        let basis = match &parent.bindings {
            Some(own) if own.is_final() => own.basis,
            _ if parent.is_kept_shell_at(process.born) => Basis::Job,
            _ => Basis::Forked,
        };
        inheritance.bindings = BindingSet::union([&*at_fork], basis);
        if let Some(bindings) = inheritance
            .bindings
            .clone()
            .filter(|set| set.is_ambiguous())
        {
            inheritance.overlap = Some(RootedBindings {
                root: process.id,
                bindings,
            });
        }
        inheritance
    }

    /// `None` if the parent has been forgotten, or the call that it was serving at the fork has.
    fn parent_to_inherit_from(&self, process: &TrackedProcess) -> Option<&TrackedProcess> {
        let parent = self.tree.processes.parent_of(process)?;
        if let Some(inherited) = &process.inherited
            && self.has_forgotten(inherited)
        {
            let is_parents_for_life = parent
                .bindings
                .as_ref()
                .is_some_and(|own| own.has_same_calls(inherited));
            if !is_parents_for_life {
                return None;
            }
        }
        Some(parent)
    }

    /// The role that a process has whatever its parent's is.
    fn own_role(&self, id: ProcessId, descends_from_a_call: bool) -> Option<Role> {
        match self.declared_roles.get(&id) {
            // Any process can claim to be a tap, so that claim frees none from its call.
            Some(role) if !descends_from_a_call => Some(*role),
            _ if self.root == Some(id) => Some(Role::Root),
            _ => None,
        }
    }

    fn role_under(&self, parent: &TrackedProcess, child: &TrackedProcess) -> Role {
        match parent.role {
            Role::Tap(server) => Role::Server(server),
            Role::Server(server) if self.is_launched_server(parent, child, server) => {
                Role::Server(server)
            }
            Role::Server(server) | Role::UnderServer(server) => Role::UnderServer(server),
            Role::Root | Role::Other => Role::Other,
        }
    }

    /// A client may call before a launcher such as `npx` has started the real server, which must
    /// not be bound to that call.
    fn is_launched_server(
        &self,
        parent: &TrackedProcess,
        child: &TrackedProcess,
        server: ServerId,
    ) -> bool {
        if !parent.was_launcher_at(child.born) || self.calls.has_answered(server, child.born) {
            return false;
        }
        // If the child runs a call's command, the parent was the server after all.
        let keys = child.execs.iter().flat_map(|exec| &exec.keys);
        let is_of_whole_command =
            |key: &&MatchKey| self.matchers[key.rank].exec_rule() != ExecRule::InKeptShell;
        let mut matching = keys
            .filter(is_of_whole_command)
            .flat_map(|key| self.calls.with_key(*key));
        !matching.any(|call| call.is_open_at(Some(server), child.born))
    }

    pub(super) fn has_forgotten(&self, bindings: &BindingSet) -> bool {
        bindings.calls().any(|call| self.calls.is_forgotten(call))
    }
}
