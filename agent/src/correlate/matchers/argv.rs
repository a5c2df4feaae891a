//! A program's command line is a call's whole command, or gives it to a shell as a script.

use std::sync::Arc;

use super::command_keys::{call_command_keys, script_key, script_key_in, words_key};
use super::{ExecContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::calls::CallWindow;
use crate::correlate::keys::Digest;
use crate::event::Evidence;
use crate::model::programs;

struct ArgvMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    ArgvMatcher
}

impl Matcher for ArgvMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Argv
    }

    fn call_keys(&mut self, _: &Arc<CallWindow>, report: &CallReport) -> Vec<Digest> {
        let declared = report.commands.iter().filter(|command| command.is_declared);
        declared.flat_map(call_command_keys).collect()
    }

    fn exec_keys(&self, exec: &ExecContext) -> Vec<Digest> {
        if !exec.can_run_commands || exec.process.truncated {
            return Vec::new();
        }
        let mut keys = Vec::from_iter(words_key(exec.argv));
        let unwrapped = exec.process.command.as_deref();
        for script in [unwrapped, programs::inline_script(exec.argv)]
            .into_iter()
            .flatten()
        {
            keys.push(script_key(script));
            keys.extend(
                exec.process
                    .cwd
                    .as_ref()
                    .map(|cwd| script_key_in(cwd, script)),
            );
        }
        keys
    }
}
