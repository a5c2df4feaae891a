//! What the correlator keeps of each process: its execs, its roles and its bindings.

use std::sync::Arc;

use super::agent_role::AgentRole;
use super::bindings::{Basis, BindingSet};
use super::keys::{Digest, KeyIndex, MatchKey};
use super::origin::ProcessOrigin;
use super::roles::Role;
use crate::event::{Cause, Process, ProcessId, Time};
use crate::model::{ProcessLimits, ProcessRow, ProcessTable, programs};

/// More processes than this means that exits were lost.
pub const PROCESS_LIMITS: ProcessLimits = ProcessLimits {
    total: 96 * 1024,
    ended: 16 * 1024,
};
/// How many of one process's execs are kept for a call that is reported late.
const EXECS_MAX: usize = 16;
/// How many of an exec's arguments are looked at as paths, and how long each may be.
const EXEC_PATHS_MAX: usize = 8;
const EXEC_PATH_LEN_MAX: usize = 512;

pub type TrackedProcess = ProcessRow<ProcessState>;

#[derive(Default)]
pub struct ProcessState {
    pub role: Role,
    pub agent_role: AgentRole,
    pub origin: ProcessOrigin,
    /// When it stopped being a container's runtime, and ran the program that it was asked for.
    pub handed_over: Option<Time>,
    /// As its agent numbers it.
    pub pid: u32,
    /// The working folder that it had at its fork.
    pub first_cwd: Option<Arc<str>>,
    /// The ids in its environment.
    pub ids: Vec<Digest>,
    pub execs: Vec<Exec>,
    /// The keys under which its fork is in the index.
    pub fork_keys: Vec<MatchKey>,
    /// It descends from a kept shell. If it is a shell too, as for the command `nix-shell`, the
    /// later commands go to it.
    pub is_under_kept_shell: bool,

    /// Its bindings for life, which the engine works out from the next four fields.
    pub bindings: Option<Arc<BindingSet>>,
    /// Those that its parent had when it was forked.
    pub inherited: Option<Arc<BindingSet>>,
    /// The ancestor, or itself, that was forked while several calls were open, and those calls.
    pub overlap: Option<RootedBindings>,
    /// What one of its own execs has matched.
    pub own_match: Option<RootedBindings>,
    /// The matches that have it as their root, each with how many processes have made it.
    pub matches_below: Vec<(Arc<BindingSet>, usize)>,

    /// Once it has had an event: what the trail says of it.
    pub stored: Option<StoredCause>,
}

/// Bindings that apply to `root` and to all beneath it.
#[derive(Clone, PartialEq)]
pub struct RootedBindings {
    pub root: ProcessId,
    pub bindings: Arc<BindingSet>,
}

pub struct StoredCause {
    /// That of its bindings for life.
    pub cause: Option<Arc<Cause>>,
    /// The latest `cause.update` of the whole process, and how many there have been.
    pub update: Option<Arc<Cause>>,
    pub update_count: u32,
}

pub struct Exec {
    pub time: Time,
    pub cwd: Option<Arc<str>>,
    /// In the order of their matchers.
    pub keys: Vec<MatchKey>,
    /// The absolute paths among its arguments, and its working folder if it chose one.
    pub paths: Vec<Arc<str>>,
    pub is_launcher: bool,
    /// It is a shell that reads commands from its input.
    pub reads_commands: bool,
}

impl Exec {
    /// `previous_cwd` is the working folder that the process had until now.
    pub fn new(
        process: &Process,
        time: Time,
        previous_cwd: Option<&str>,
        keys: Vec<MatchKey>,
    ) -> Exec {
        let argv = process.argv.as_deref().unwrap_or_default();
        let chosen_cwd = process.cwd.iter().filter(|cwd| previous_cwd != Some(cwd));
        let is_path = |word: &&String| word.starts_with('/') && word.len() <= EXEC_PATH_LEN_MAX;
        let arguments = argv.iter().skip(1).filter(is_path).take(EXEC_PATHS_MAX);
        Exec {
            time,
            cwd: process.cwd.as_deref().map(Arc::from),
            keys,
            paths: chosen_cwd
                .chain(arguments)
                .map(|path| path.as_str().into())
                .collect(),
            is_launcher: programs::is_launcher(argv),
            reads_commands: programs::reads_commands(argv),
        }
    }

    pub fn keys_by_matcher(&self) -> impl Iterator<Item = &[MatchKey]> {
        self.keys.chunk_by(|a, b| a.rank == b.rank)
    }
}

impl ProcessState {
    /// Whether the program that it was running at `time` is one that only starts a server.
    pub fn was_launcher_at(&self, time: Time) -> bool {
        self.exec_at(time).is_some_and(|exec| exec.is_launcher)
    }

    pub fn was_runtime_at(&self, time: Time) -> bool {
        self.origin.is_runtime() || self.handed_over.is_some_and(|until| time < until)
    }

    /// Whether it was then a shell that the agent keeps, and writes one command after another to.
    pub fn is_kept_shell_at(&self, time: Time) -> bool {
        self.exec_at(time).is_some_and(|exec| exec.reads_commands)
            && self.agent_role.can_be_kept_shell()
            && (self.is_under_kept_shell || !self.is_matched())
    }

    /// Whether it, or an ancestor, has run a call's command.
    pub fn is_matched(&self) -> bool {
        self.bindings.as_ref().is_some_and(|set| set.is_final())
    }

    /// A change of folder is seen only at the next exec.
    pub fn cwd_at(&self, time: Time) -> Option<&str> {
        self.exec_at(time)
            .map_or(&self.first_cwd, |exec| &exec.cwd)
            .as_deref()
    }

    fn exec_at(&self, time: Time) -> Option<&Exec> {
        self.execs.iter().rfind(|exec| exec.time <= time)
    }

    pub fn add_match_below(&mut self, bindings: &Arc<BindingSet>) {
        match self.position_of_match(bindings) {
            Some(position) => self.matches_below[position].1 += 1,
            None => self.matches_below.push((bindings.clone(), 1)),
        }
    }

    pub fn remove_match_below(&mut self, bindings: &BindingSet) {
        if let Some(position) = self.position_of_match(bindings) {
            self.matches_below[position].1 -= 1;
            self.matches_below.retain(|(_, count)| *count > 0);
        }
    }

    fn position_of_match(&self, bindings: &BindingSet) -> Option<usize> {
        self.matches_below.iter().position(|(known, _)| {
            known.is_final() == bindings.is_final() && known.has_same_calls(bindings)
        })
    }

    /// Whether a call that is reported late could still be the first to explain it.
    fn awaits_call(&self) -> bool {
        self.bindings.is_none()
            && self.role.can_be_bound_for_life()
            && self.agent_role.can_run_commands()
    }
}

/// The processes, and the index of their keys.
pub struct ProcessTree {
    pub processes: ProcessTable<ProcessState>,
    pub index: KeyIndex,
    /// The time of the latest exec that had no call and can no longer be matched with one.
    pub discarded_until: Time,
}

impl ProcessTree {
    pub fn new() -> ProcessTree {
        ProcessTree {
            processes: ProcessTable::new(PROCESS_LIMITS),
            index: KeyIndex::default(),
            discarded_until: Time(i64::MIN),
        }
    }

    /// When a process has too many execs, the new one takes the place of the one before it.
    pub fn add_exec(&mut self, id: ProcessId, exec: Exec) {
        let Some(process) = self.processes.get_mut(id) else {
            return;
        };
        if process.execs.len() >= EXECS_MAX {
            let basis = process.own_match.as_ref().map(|own| own.bindings.basis);
            if matches!(basis, Some(Basis::Matched(_))) {
                return;
            }
            if let Some(replaced) = process.execs.pop() {
                self.index.remove(&replaced.keys, replaced.time, id);
                if process.awaits_call() {
                    self.discarded_until = self.discarded_until.max(replaced.time);
                }
            }
        }
        if !self.index.insert(&exec.keys, exec.time, id) && process.awaits_call() {
            self.discarded_until = self.discarded_until.max(exec.time);
        }
        process.execs.push(exec);
    }

    pub fn set_fork_keys(&mut self, id: ProcessId, keys: Vec<MatchKey>) {
        let Some(process) = self
            .processes
            .get_mut(id)
            .filter(|known| known.fork_keys != keys)
        else {
            return;
        };
        self.index.remove(&process.fork_keys, process.born, id);
        if !self.index.insert(&keys, process.born, id) {
            self.discarded_until = self.discarded_until.max(process.born);
        }
        process.fork_keys = keys;
    }

    /// Forgets one process that ended before `before`, or the oldest if too many have ended.
    pub fn pop_expired(&mut self, before: Time) -> Option<ProcessId> {
        let process = self.processes.pop_expired(before)?;
        self.index
            .remove(&process.fork_keys, process.born, process.id);
        for exec in &process.execs {
            self.index.remove(&exec.keys, exec.time, process.id);
            if process.awaits_call() {
                self.discarded_until = self.discarded_until.max(process.born);
            }
        }
        Some(process.id)
    }
}
