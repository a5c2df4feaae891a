//! An agent keeps one shell, and writes each call's command to it through a pipe, a pty or tmux.
//! The shell works for the calls that are open and may have a command.

use std::sync::Arc;

use super::Matcher;
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::bindings::Binding;
use crate::correlate::calls::{CallWindow, CallWindows};
use crate::correlate::keys::Digest;
use crate::correlate::tree::TrackedProcess;
use crate::event::{Evidence, Time};

struct KeptShellMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    KeptShellMatcher
}

impl Matcher for KeptShellMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::SoleCall
    }

    fn call_keys(&mut self, call: &Arc<CallWindow>, _: &CallReport) -> Vec<Digest> {
        if call.targets.may_be_command {
            vec![Digest::of(call.server())]
        } else {
            Vec::new()
        }
    }

    fn fork_keys(&self, parent: &TrackedProcess, time: Time) -> Vec<Digest> {
        if parent.is_kept_shell_at(time) {
            vec![Digest::of(parent.role.server())]
        } else {
            Vec::new()
        }
    }

    fn interval_bindings(
        &self,
        process: &TrackedProcess,
        time: Time,
        calls: &CallWindows,
    ) -> Vec<Binding> {
        if !process.is_kept_shell_at(time) {
            return Vec::new();
        }
        let mut bindings = Vec::new();
        for call in calls.not_ended_by(time) {
            let window = &call.window;
            if window.server() == process.role.server()
                && window.targets.may_be_command
                && !window.call.was_refused()
            {
                bindings.push(Binding {
                    call: window.clone(),
                    interval: call.interval(),
                    evidence: self.evidence(),
                });
            }
        }
        bindings
    }
}
