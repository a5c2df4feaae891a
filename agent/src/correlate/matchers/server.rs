//! An MCP server works for the calls that are open on it.

use std::sync::Arc;

use super::Matcher;
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::bindings::Binding;
use crate::correlate::calls::{CallWindow, CallWindows};
use crate::correlate::keys::Digest;
use crate::correlate::roles::Role;
use crate::correlate::tree::TrackedProcess;
use crate::event::{Evidence, Time};
use crate::source::ServerId;

struct ServerMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    ServerMatcher
}

impl Matcher for ServerMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::SoleCall
    }

    fn call_keys(&mut self, call: &Arc<CallWindow>, _: &CallReport) -> Vec<Digest> {
        Vec::from_iter(call.server().map(Digest::of))
    }

    fn fork_keys(&self, parent: &TrackedProcess, _: Time) -> Vec<Digest> {
        Vec::from_iter(server_of(parent).map(Digest::of))
    }

    fn interval_bindings(
        &self,
        process: &TrackedProcess,
        time: Time,
        calls: &CallWindows,
    ) -> Vec<Binding> {
        let Some(server) = server_of(process) else {
            return Vec::new();
        };
        let its_calls = calls
            .not_ended_by(time)
            .filter(|call| call.window.server() == Some(server));
        let bindings = its_calls.map(|call| Binding {
            call: call.window.clone(),
            interval: call.interval(),
            evidence: self.evidence(),
        });
        bindings.collect()
    }
}

/// A process that a server has started between calls is a part of that server.
fn server_of(process: &TrackedProcess) -> Option<ServerId> {
    match process.role {
        Role::Server(server) | Role::UnderServer(server) if process.bindings.is_none() => {
            Some(server)
        }
        _ => None,
    }
}
