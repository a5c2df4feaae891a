//! A program was started with the id of some call that is not known yet, while a script was open.
//! The commands of a script get ids of their own, which the model never sees.

use std::sync::Arc;

use super::{ExecContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::calls::CallWindow;
use crate::correlate::keys::Digest;
use crate::event::Evidence;

struct ScriptMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    ScriptMatcher
}

impl Matcher for ScriptMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Script
    }

    fn call_keys(&mut self, call: &Arc<CallWindow>, _: &CallReport) -> Vec<Digest> {
        if call.is_script {
            vec![any_script()]
        } else {
            Vec::new()
        }
    }

    fn exec_keys(&self, exec: &ExecContext) -> Vec<Digest> {
        let has_call_id = exec.new_ids.iter().any(|(name, _)| *name != "TRACEPARENT");
        if exec.can_run_commands && has_call_id {
            vec![any_script()]
        } else {
            Vec::new()
        }
    }
}

fn any_script() -> Digest {
    Digest::of(())
}
