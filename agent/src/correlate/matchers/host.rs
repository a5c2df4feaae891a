//! A call's arguments name the host that an event contacted or looked up.

use std::sync::Arc;

use super::{EventContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::calls::CallWindow;
use crate::correlate::facts::Subject;
use crate::event::Evidence;

struct HostMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    HostMatcher
}

impl Matcher for HostMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Host
    }

    fn match_event(&self, context: &EventContext) -> Vec<Arc<CallWindow>> {
        let Subject::Host(host) = &context.event.subject else {
            return Vec::new();
        };
        let names_it =
            |call: &CallWindow| host.names.iter().any(|it| call.targets.hosts.contains(it));
        context.candidates.matching(names_it)
    }
}
