//! A kept shell has started a program that is one part of a call's command, as `tr a b` is of
//! `cat f | tr a b`. That tells apart the calls that were open on the shell.

use std::sync::Arc;

use super::command_keys::words_key;
use super::{ExecContext, ExecRule, Matcher};
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::calls::CallWindow;
use crate::correlate::keys::Digest;
use crate::event::Evidence;
use crate::event::text::file_name;

/// How many parts of one command are kept.
const PARTS_MAX: usize = 256;

struct PartMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    PartMatcher
}

impl Matcher for PartMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Part
    }

    fn exec_rule(&self) -> ExecRule {
        ExecRule::InKeptShell
    }

    fn call_keys(&mut self, _: &Arc<CallWindow>, report: &CallReport) -> Vec<Digest> {
        let scripts = report
            .commands
            .iter()
            .filter_map(|command| command.script.as_ref());
        let parts = scripts.flat_map(|script| &script.commands).take(PARTS_MAX);
        let mut keys = Vec::new();
        for part in parts {
            // With a variable or a wildcard among its words, only the program is known.
            match part.argv() {
                Some(argv) => keys.extend(words_key(&argv)),
                None => keys.extend(part.program().map(Digest::of)),
            }
        }
        keys
    }

    fn exec_keys(&self, exec: &ExecContext) -> Vec<Digest> {
        let program = exec
            .argv
            .first()
            .map(|program| Digest::of(file_name(program)));
        words_key(exec.argv).into_iter().chain(program).collect()
    }
}
