//! One call has left a terminal open, and its processes work for the last call that typed into it.

use std::sync::Arc;

use super::Matcher;
use crate::agents::Profiles;
use crate::bounded_cache::BoundedCache;
use crate::correlate::arguments::CallReport;
use crate::correlate::bindings::Binding;
use crate::correlate::calls::{CallWindow, CallWindows};
use crate::correlate::keys::Digest;
use crate::correlate::tree::TrackedProcess;
use crate::event::{Evidence, Time};

/// How many terminals are remembered. One that has been idle for longest goes back to the call
/// that opened it.
const TERMINALS_MAX: usize = 64;
/// How many of the latest calls are remembered for each.
const INPUTS_MAX: usize = 1024;

struct TerminalMatcher {
    profiles: Profiles,
    /// The calls that have typed into each terminal, oldest first.
    inputs: BoundedCache<u32, Vec<Arc<CallWindow>>>,
}

pub fn new(profiles: &Profiles) -> impl Matcher + use<> {
    TerminalMatcher {
        profiles: profiles.clone(),
        inputs: BoundedCache::new(TERMINALS_MAX),
    }
}

impl Matcher for TerminalMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Terminal
    }

    fn call_keys(&mut self, call: &Arc<CallWindow>, report: &CallReport) -> Vec<Digest> {
        let Some(terminal) = self.profiles.terminal_typed_into(report.tool) else {
            return Vec::new();
        };
        let inputs = self.inputs.touch_or_insert_with(&terminal, Vec::new);
        inputs.retain(|earlier| earlier.id() != call.id());
        inputs.push(call.clone());
        inputs.sort_by_key(|input| input.start);
        if inputs.len() > INPUTS_MAX {
            inputs.remove(0);
        }
        vec![Digest::of(terminal)]
    }

    fn fork_keys(&self, parent: &TrackedProcess, _: Time) -> Vec<Digest> {
        Vec::from_iter(terminal_of(parent).map(Digest::of))
    }

    fn interval_bindings(
        &self,
        process: &TrackedProcess,
        time: Time,
        _: &CallWindows,
    ) -> Vec<Binding> {
        let Some(inputs) = terminal_of(process).and_then(|terminal| self.inputs.get(&terminal))
        else {
            return Vec::new();
        };
        let (earlier, later) = inputs.split_at(inputs.partition_point(|input| input.start <= time));
        let Some(last) = earlier.last() else {
            return Vec::new();
        };
        let until = later.first().map_or(Time::MAX, |next| next.start);
        vec![Binding {
            call: last.clone(),
            interval: last.start..=until,
            evidence: self.evidence(),
        }]
    }
}

/// The terminal that the process's call has left open.
fn terminal_of(process: &TrackedProcess) -> Option<u32> {
    let binding = process.bindings.as_ref()?.sole()?;
    // The result of a call that typed names the terminal too, but what it started stays its own.
    if binding.evidence == Evidence::Terminal {
        return None;
    }
    binding.call.call.terminal
}
