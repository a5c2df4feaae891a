//! A call's arguments name the host that an event contacted or looked up.

use std::sync::Arc;

use super::{EventContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::calls::CallWindow;
use crate::correlate::facts::Subject;
use crate::correlate::keys::Digest;
use crate::event::Evidence;

struct HostMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    HostMatcher
}

impl Matcher for HostMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Host
    }

    fn call_keys(&mut self, _: &Arc<CallWindow>, report: &CallReport) -> Vec<Digest> {
        report.targets.hosts.iter().map(Digest::of).collect()
    }

    fn match_event(&self, context: &EventContext) -> Vec<Arc<CallWindow>> {
        let Subject::Host(host) = &context.event.subject else {
            return Vec::new();
        };
        let names_it = |call: &CallWindow| {
            host.names
                .iter()
                .any(|it| context.has_key(call, Digest::of(it)))
        };
        context.candidates.matching(names_it)
    }
}
