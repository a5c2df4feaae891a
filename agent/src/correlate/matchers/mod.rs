//! The matchers. Each knows one kind of evidence, and has one file here and one line in the list.
//!
//! A matcher works in one of three ways, and implements only the methods of that way:
//!
//! - **By exec.** It gives keys for calls and for execs. An exec that shares a key with an open
//!   call binds its process, its wrappers and its descendants to that call. `pattern.rs` is short.
//! - **By interval.** It binds a process that serves many calls to each in turn. What the process
//!   forks meanwhile keeps that call. `server.rs` is short.
//! - **By event.** It finds the calls that name what one event touched. `host.rs` is short.

use std::sync::Arc;
use std::time::Duration;

use super::bindings::Binding;
use super::calls::{CallWindow, CallWindows};
use super::facts::EventFacts;
use super::keys::Digest;
use super::tree::TrackedProcess;
use crate::agents::Profiles;
use crate::event::{Evidence, Process, Time, Tool};

/// Declares each matcher's module, and lists the matchers.
macro_rules! matchers {
    ($(mod $module:ident;)+) => {
        $(mod $module;)+

        pub fn all(profiles: &Profiles) -> Vec<Box<dyn Matcher>> {
            vec![$(Box::new($module::new(profiles))),+]
        }
    };
}

// Strongest first.
matchers! {
    mod id;
    mod script;
    mod argv;
    mod pattern;
    mod terminal;
    mod server;
    mod bridge;
    mod path;
    mod host;
    mod kept_shell;
}

pub trait Matcher: Send {
    /// What a cause that this matcher finds gives as its `evidence`.
    fn evidence(&self) -> Evidence;

    /// By exec or by interval: the keys of a call. It is asked once for each source that reports
    /// the call's start, and `report` is what that source says.
    fn call_keys(&mut self, _call: &Arc<CallWindow>, _report: &Tool) -> Vec<Digest> {
        Vec::new()
    }

    /// By exec: the keys of a program that has just been started.
    fn exec_keys(&self, _exec: &ExecContext) -> Vec<Digest> {
        Vec::new()
    }

    /// By exec: whether a match also binds the ancestors that were forked during the call.
    fn claims_wrappers(&self) -> bool {
        true
    }

    /// By interval: the bindings of a process at about `time`. The engine uses those whose interval
    /// includes `time`.
    fn interval_bindings(
        &self,
        _process: &TrackedProcess,
        _time: Time,
        _calls: &CallWindows,
    ) -> Vec<Binding> {
        Vec::new()
    }

    /// By interval: the keys of the calls that `parent` can be bound to. When such a call is
    /// reported late, the engine finds by these keys what `parent` has forked during it.
    fn fork_keys(&self, _parent: &TrackedProcess) -> Vec<Digest> {
        Vec::new()
    }

    /// By event: the calls that may have caused one event. If there are several, it is ambiguous.
    fn match_event(&self, _context: &EventContext) -> Vec<Arc<CallWindow>> {
        Vec::new()
    }

    /// By event: how long before a call's start an event can be for it.
    fn lead_time(&self, _call: &CallWindow) -> Duration {
        Duration::ZERO
    }
}

pub struct ExecContext<'a> {
    pub process: &'a Process,
    pub argv: &'a [String],
    /// It is not one of the agent's own helpers.
    pub can_run_commands: bool,
    /// The recorded variables of its environment that it did not inherit, as names and values. An
    /// inherited id may be that of a call which ended long ago.
    pub new_ids: Vec<(&'a str, &'a str)>,
}

impl<'a> ExecContext<'a> {
    pub fn new(
        process: &'a Process,
        inherited_ids: &[Digest],
        can_run_commands: bool,
    ) -> ExecContext<'a> {
        let ids = process
            .env
            .iter()
            .map(|(name, id)| (name.as_str(), id.as_str()));
        ExecContext {
            process,
            argv: process.argv.as_deref().unwrap_or_default(),
            can_run_commands,
            new_ids: ids
                .filter(|(_, id)| !inherited_ids.contains(&Digest::of(id)))
                .collect(),
        }
    }
}

pub struct EventContext<'a> {
    pub event: &'a EventFacts,
    pub process: &'a TrackedProcess,
    pub candidates: &'a Candidates,
    pub calls: &'a CallWindows,
}

/// The calls that an event's process may be working for, oldest first.
pub enum Candidates {
    /// It is bound to these, and at most one of them is the true call.
    Bound(Vec<Arc<CallWindow>>),
    /// It was started for a call that is over, and these are open now.
    Later(Vec<Arc<CallWindow>>),
    /// It is bound to no call, and these are open. The agent is busy with its own affairs during
    /// every call, so here time alone is no evidence.
    Open(Vec<Arc<CallWindow>>),
}

impl Candidates {
    pub fn calls(&self) -> &[Arc<CallWindow>] {
        match self {
            Candidates::Bound(calls) | Candidates::Later(calls) | Candidates::Open(calls) => calls,
        }
    }

    /// The candidates that fit. Among bound calls that is news only if it leaves one.
    pub fn matching(&self, fits: impl Fn(&CallWindow) -> bool) -> Vec<Arc<CallWindow>> {
        let mut fitting: Vec<_> = self
            .calls()
            .iter()
            .filter(|call| fits(call))
            .cloned()
            .collect();
        if matches!(self, Candidates::Bound(_)) && fitting.len() > 1 {
            fitting.clear();
        }
        // A script names all that its commands name, so it gives way to them.
        super::calls::prefer(&mut fitting, |call| !call.is_script);
        fitting
    }
}
