//! A program was started with a call's id, or its trace context, in its environment.

use std::sync::Arc;

use super::{ExecContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::calls::CallWindow;
use crate::correlate::keys::Digest;
use crate::event::Evidence;

struct IdMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    IdMatcher
}

impl Matcher for IdMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Id
    }

    fn call_keys(&mut self, _: &Arc<CallWindow>, report: &CallReport) -> Vec<Digest> {
        let ids = [
            Some(&*report.tool.call),
            report.tool.alias.as_deref(),
            report.tool.traceparent.as_deref(),
        ];
        ids.into_iter().flatten().map(Digest::of).collect()
    }

    fn exec_keys(&self, exec: &ExecContext) -> Vec<Digest> {
        if !exec.can_run_commands {
            return Vec::new();
        }
        exec.new_ids.iter().map(|(_, id)| Digest::of(id)).collect()
    }
}
