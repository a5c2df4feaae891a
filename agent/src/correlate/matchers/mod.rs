//! The matchers. Each knows one kind of evidence, and has one file here and one line in the list.
//!
//! A matcher works in one of three ways, and implements only the methods of that way:
//!
//! - **By exec.** It gives keys for calls and for execs. An exec that shares a key with an open
//!   call binds its process, its wrappers and its descendants to that call. `pattern.rs` is short.
//! - **By interval.** It binds a process that serves many calls to each in turn. What the process
//!   forks meanwhile keeps that call. `server.rs` is short.
//! - **By event.** It chooses among the candidates for one event, by what the event touched. What
//!   it needs of a call's arguments, it keeps as keys. `host.rs` is short.

mod command_keys;

use std::sync::Arc;
use std::time::Duration;

use super::arguments::CallReport;
use super::bindings::Binding;
use super::calls::{CallWindow, CallWindows};
use super::facts::EventFacts;
use super::keys::{Digest, MatchKey};
use super::tree::TrackedProcess;
use crate::agents::Profiles;
use crate::event::{Evidence, Process, Time};
use crate::model::programs;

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
    mod nested;
    mod part;
    mod terminal;
    mod kept_shell;
    mod server;
    mod bridge;
    mod path;
    mod host;
    mod old_wrapper;
}

pub trait Matcher: Send {
    /// What a cause that this matcher finds gives as its `evidence`.
    fn evidence(&self) -> Evidence;

    /// The keys of a call. It is asked once for each source that reports the call's start. Only
    /// `report` has the arguments, which are not kept.
    fn call_keys(&mut self, _call: &Arc<CallWindow>, _report: &CallReport) -> Vec<Digest> {
        Vec::new()
    }

    /// By exec: the keys of a program that has just been started.
    fn exec_keys(&self, _exec: &ExecContext) -> Vec<Digest> {
        Vec::new()
    }

    /// By exec: what a shared key means.
    fn exec_rule(&self) -> ExecRule {
        ExecRule::AnyKey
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
    fn fork_keys(&self, _parent: &TrackedProcess, _time: Time) -> Vec<Digest> {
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

#[derive(Clone, Copy, PartialEq)]
pub enum ExecRule {
    /// Each call that shares a key matches, and gets the process's wrappers too.
    AnyKey,
    /// The same, but only for the first of the exec's keys that an open call shares.
    FirstKey,
    /// Each call that shares a key matches, but gets no wrappers.
    WithoutWrappers,
    /// A shared key only chooses among the calls that were open on a kept shell.
    InKeptShell,
}

pub struct ExecContext<'a> {
    pub process: &'a Process,
    pub argv: &'a [String],
    /// It is not one of the agent's own helpers.
    pub can_run_commands: bool,
    /// Its scripts are worth parsing, and the sandbox has not used up its share of that.
    pub can_parse: bool,
    /// The recorded variables of its environment that it did not inherit, as names and values. An
    /// inherited id may be that of a call which ended long ago.
    pub new_ids: Vec<(&'a str, &'a str)>,
}

impl<'a> ExecContext<'a> {
    pub fn new(
        process: &'a Process,
        inherited_ids: &[Digest],
        profiles: &Profiles,
    ) -> ExecContext<'a> {
        let ids = process
            .env
            .iter()
            .map(|(name, id)| (name.as_str(), id.as_str()));
        ExecContext {
            process,
            argv: process.argv.as_deref().unwrap_or_default(),
            can_run_commands: true,
            can_parse: false,
            new_ids: ids
                .filter(|(name, id)| {
                    profiles.has_call_variable(name) && !inherited_ids.contains(&Digest::of(id))
                })
                .collect(),
        }
    }

    /// The arguments that may be scripts, last first.
    pub fn scripts(&self) -> impl Iterator<Item = &'a str> {
        let inline = programs::inline_script(self.argv);
        let arguments = self.argv.iter().skip(1).rev().map(String::as_str);
        arguments.filter(move |word| Some(*word) == inline || has_several_words(word))
    }

    pub fn script_bytes(&self) -> usize {
        self.scripts().map(str::len).sum()
    }
}

pub struct EventContext<'a> {
    pub event: &'a EventFacts,
    pub process: &'a TrackedProcess,
    pub candidates: &'a Candidates,
    pub calls: &'a CallWindows,
    /// The position of the matcher that is being asked.
    pub rank: usize,
}

impl EventContext<'_> {
    /// Whether this matcher has given the call this key.
    pub fn has_key(&self, call: &CallWindow, digest: Digest) -> bool {
        self.calls.has_key(
            call,
            MatchKey {
                rank: self.rank,
                digest,
            },
        )
    }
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

fn has_several_words(text: &str) -> bool {
    text.trim().contains([' ', '\t', '\n', ';', '|', '>'])
}
