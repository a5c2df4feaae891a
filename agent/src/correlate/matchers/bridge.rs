//! A connection to an MCP bridge on the host is for the call that the bridge takes up next.

use std::sync::Arc;
use std::time::Duration;

use super::{Candidates, EventContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::calls::{CallWindow, TrackedCall, in_order};
use crate::correlate::facts::Subject;
use crate::event::Evidence;
use crate::model::OperationKind;
use crate::source::BridgePort;

/// A bridge takes up a call this soon after its client has connected.
const CONNECT_TO_CALL_MAX: Duration = Duration::from_millis(250);

/// A log gives the end of a call and its duration, from which its start is worked out.
const CLOCK_ERROR_MAX: Duration = Duration::from_millis(20);

struct BridgeMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    BridgeMatcher
}

impl Matcher for BridgeMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Bridge
    }

    fn lead_time(&self, call: &CallWindow) -> Duration {
        if call.bridge_port.is_some() {
            CONNECT_TO_CALL_MAX
        } else {
            Duration::ZERO
        }
    }

    fn match_event(&self, context: &EventContext) -> Vec<Arc<CallWindow>> {
        let Some(port) = local_port(context) else {
            return Vec::new();
        };
        let time = context.event.time;
        let is_near = |call: &&TrackedCall| {
            let is_its_port = match call.window.bridge_port {
                Some(BridgePort::Known(its_port)) => its_port == port,
                // Only the time speaks for this connection, so the call must be a new one.
                Some(BridgePort::Unknown) => call.window.start >= time - CLOCK_ERROR_MAX,
                None => false,
            };
            is_its_port && call.window.start <= time + CONNECT_TO_CALL_MAX
        };
        let (mut fresh, old): (Vec<_>, Vec<_>) = context
            .calls
            .not_ended_by(time)
            .filter(is_near)
            .partition(|call| call.window.start >= time - CONNECT_TO_CALL_MAX);
        // A call that has been under way for long had a connection of its own.
        let Some(next) = fresh.iter().copied().min_by_key(|call| call.window.start) else {
            return in_order(old);
        };
        fresh.retain(|call| call.window.start <= next.end);
        in_order(fresh)
    }
}

/// The port, if an unbound process of the agent connects to the machine that it runs on.
fn local_port(context: &EventContext) -> Option<u16> {
    let (Subject::Host(host), Candidates::Open(_)) = (&context.event.subject, context.candidates)
    else {
        return None;
    };
    let is_agents = context.process.role.server().is_none();
    if context.event.operation != OperationKind::Connect || !host.is_local || !is_agents {
        return None;
    }
    host.port
}
