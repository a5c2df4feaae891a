//! What seemed to be one call's wrapper is still at work during later calls. It may be a worker
//! that the agent keeps, so its events list all of those calls.

use std::sync::Arc;

use super::{Candidates, EventContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::bindings::Basis;
use crate::correlate::calls::CallWindow;
use crate::event::Evidence;

struct OldWrapperMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    OldWrapperMatcher
}

impl Matcher for OldWrapperMatcher {
    /// It always finds several calls, and an ambiguous cause gives no evidence.
    fn evidence(&self) -> Evidence {
        Evidence::Argv
    }

    fn match_event(&self, context: &EventContext) -> Vec<Arc<CallWindow>> {
        match (context.candidates, &context.process.bindings) {
            (Candidates::Later(later), Some(own)) if own.basis == Basis::Wrapper => {
                own.calls().chain(later).cloned().collect()
            }
            _ => Vec::new(),
        }
    }
}
