//! What one exec can tell of the call that it is for.

use std::sync::Arc;

use super::arguments::Subject;
use super::calls::{self, Call};
use super::command::{self, Digest};
use super::duty::Duty;
use crate::event::{Evidence, Process, Time};

/// How many of an exec's arguments are looked at for paths, and how long each may be.
const PLACES_MAX: usize = 8;
const PLACE_LEN_MAX: usize = 512;

pub struct Exec {
    pub time: Time,
    pub is_launcher: bool,
    /// Absolute paths among its arguments, and its working folder if it chose one.
    pub places: Vec<Subject>,
    /// As its agent numbers it.
    pid: u32,
    commands: Vec<Digest>,
    patterns: Vec<Digest>,
    /// The ids in its environment that it did not inherit.
    ids: Vec<Digest>,
    /// One of those is a call's, and not a trace's.
    has_call_id: bool,
}

impl Exec {
    /// `cwd` and `inherited` are the working folder and the ids that its process had until now.
    pub fn new(
        process: &Process,
        time: Time,
        cwd: Option<&str>,
        inherited: &[Digest],
        duty: Duty,
    ) -> Exec {
        let argv = process.argv.as_deref().unwrap_or_default();
        let chosen_cwd = process.cwd.iter().filter(|chosen| cwd != Some(chosen));
        let paths = argv
            .iter()
            .skip(1)
            .filter(|argument| argument.starts_with('/') && argument.len() <= PLACE_LEN_MAX);
        let places = chosen_cwd
            .chain(paths.take(PLACES_MAX))
            .map(|path| Subject::Paths(path.as_str().into(), None));
        let fresh = || {
            let ids = process
                .env
                .iter()
                .map(|(name, id)| (name, Digest::of_word(id)));
            ids.filter(|(_, id)| duty.is_open_to_calls() && !inherited.contains(id))
        };
        let can_match = duty.is_open_to_calls() && !process.truncated;
        Exec {
            time,
            is_launcher: command::is_launcher(argv),
            places: places.collect(),
            pid: process.inner_pid.unwrap_or(process.pid),
            commands: if can_match {
                command::run_by(argv, process.cwd.as_deref())
            } else {
                Vec::new()
            },
            patterns: command::searched_by(argv),
            ids: fresh().map(|(_, id)| id).collect(),
            has_call_id: fresh().any(|(name, _)| name != "TRACEPARENT"),
        }
    }

    pub fn runs(&self, call: &Call) -> bool {
        call.commands
            .iter()
            .any(|command| self.commands.contains(command))
    }

    /// The sorts of evidence that it holds, strongest first.
    pub fn evidence(&self) -> impl Iterator<Item = Evidence> {
        let held = [
            (Evidence::Id, !self.ids.is_empty()),
            (Evidence::Script, self.has_call_id),
            (Evidence::Argv, !self.commands.is_empty()),
            (Evidence::Pattern, !self.patterns.is_empty()),
        ];
        held.into_iter()
            .filter_map(|(evidence, is_held)| is_held.then_some(evidence))
    }

    /// Narrows the open calls down to those that this evidence points at. Returns the evidence that decided.
    pub fn choose(&self, open: &mut Vec<Arc<Call>>, evidence: Evidence) -> Evidence {
        open.retain(|call| match evidence {
            Evidence::Id => call.names.iter().any(|name| self.ids.contains(name)),
            Evidence::Script => call.is_script,
            Evidence::Pattern => call
                .pattern
                .is_some_and(|pattern| self.patterns.contains(&pattern)),
            _ => self.runs(call),
        });
        calls::prefer(open, |call| self.runs(call));
        // A command can be refused after a first try, so a refusal only makes a call give way.
        calls::prefer(open, |call| !call.is_refused);
        let is_contested = open.len() > 1;
        calls::prefer(open, |call| call.pid == Some(self.pid));
        calls::prefer(open, |call| call.pid.is_none());
        if is_contested && matches!(&open[..], [only] if only.pid == Some(self.pid)) {
            Evidence::Pid
        } else {
            evidence
        }
    }
}
