//! Which tool call caused each event. There is no I/O and no clock here: events in, causes out.
//!
//! An event gets its cause in three steps. `docs/architecture.md` follows one through them.
//!
//! 1. [`Correlator::learn_call`] and [`Correlator::learn`] take in calls and processes. The
//!    [`engine`] asks the [`matchers`] which calls each process works for, and keeps the answers
//!    as [`bindings`].
//! 2. [`Correlator::explain`] gives an event the cause that its process's bindings, or the path or
//!    host that it touched, point to. If no call fits, [`housekeeping`] says why.
//! 3. A call can be reported seconds after its effects. [`Correlator::revise`] then works out again
//!    what that call can have changed, and the [`history`] makes the `cause.update` events.

mod agent_role;
mod arguments;
mod bindings;
mod calls;
mod engine;
mod facts;
mod history;
mod housekeeping;
mod keys;
mod literals;
mod matchers;
mod origin;
mod own_state;
mod parse_budget;
mod reports;
mod roles;
mod targets;
#[cfg(test)]
mod tests;
mod tree;
mod verdicts;

use std::time::Duration;

use self::calls::CallWindow;
use self::engine::Engine;
use self::facts::EventFacts;
use self::history::History;
pub use self::reports::{CallIdAssigner, Deduplicator, FactStore};
use self::roles::Role;
pub use self::verdicts::VerdictJoiner;
use crate::agents::Profiles;
use crate::event::{Event, Kind, ProcessId, Source, Time};
use crate::model::Overflow;
use crate::source::{Claim, Executor, ServerId};

/// How long events, ended calls and ended processes are kept for evidence that comes late. A bridge
/// waits a minute for its server, and only then writes its record.
const RETENTION: Duration = Duration::from_secs(75);
/// How much one [`Correlator::revise`] does, which comes to a few milliseconds. A step is a look at
/// one process, call or event. The rest waits for the next turn of the collector's loop, so that
/// one sandbox's late calls cannot hold up the recording of another.
const STEPS_PER_REVISION: u64 = 40_000;

const TOO_LATE: &str = "a call was reported too late to be matched with all that it did";

pub struct Correlator {
    engine: Engine,
    history: History,
    pub overflow: Overflow,
}

impl Correlator {
    pub fn new(profiles: Profiles) -> Correlator {
        Correlator {
            engine: Engine::new(profiles),
            history: History::default(),
            overflow: Overflow::default(),
        }
    }

    /// The sandbox's model requests go to sandtrail's proxy, on these ports of this machine.
    pub fn with_proxy_ports(mut self, ports: Vec<u16>) -> Correlator {
        self.engine.proxy_ports = ports;
        self
    }

    /// `tap` stands in front of an MCP server. Its child runs the calls reported for `server`.
    pub fn learn_tap(&mut self, tap: ProcessId, server: ServerId) {
        self.engine
            .declare_role(tap, Role::Tap(server), &mut self.overflow);
    }

    /// A process behind a bridge on the host runs the calls that are reported for `server`.
    pub fn learn_server(&mut self, process: ProcessId, server: ServerId) {
        self.engine
            .declare_role(process, Role::Server(server), &mut self.overflow);
    }

    /// Takes in the start or the end of a call.
    pub fn learn_call(&mut self, claim: &Claim) {
        if claim
            .event
            .detail()
            .tool
            .as_ref()
            .is_some_and(|tool| tool.hosted)
        {
            return;
        }
        if claim.event.kind == Kind::ToolEnd {
            self.engine.end_call(claim);
        } else if let Some(call) = self.engine.start_call(claim, &mut self.overflow)
            && self.has_forgotten_effects_of(&call)
        {
            self.overflow.count(TOO_LATE);
        }
    }

    /// Takes in a kernel event, which has been labeled.
    pub fn learn(&mut self, event: &Event) {
        let Some(process) = &event.process else {
            return;
        };
        match event.kind {
            Kind::ProcessFork | Kind::ProcessJoin => {
                self.engine
                    .add_process(process, event.time, &mut self.overflow);
                if event.kind == Kind::ProcessJoin {
                    self.engine.mark_joined(process);
                }
            }
            Kind::ProcessExec if event.error.is_none() => {
                self.engine
                    .add_exec(process, event.time, &mut self.overflow);
            }
            Kind::ProcessExit | Kind::ProcessLeave => {
                self.engine.tree.processes.end(process.id, event.time);
            }
            _ => {
                if event.kind == Kind::FileMkdir {
                    self.engine.add_made_folder(process.id);
                }
                if let Some(file) = &event.file
                    && let Some(agent) = &file.agent
                {
                    self.engine.add_agent_file(process.id, agent, &file.path);
                }
            }
        }
    }

    /// Gives a kernel event, or a verdict on one, its cause. It will be stored under `seq`.
    pub fn explain(&mut self, seq: u64, event: &mut Event) {
        let is_observed = match event.kind {
            Kind::Finding => return,
            Kind::PolicyDecision => true,
            _ => matches!(event.source, Source::Kernel | Source::Sandtrail),
        };
        match &event.process {
            Some(process) if is_observed => {
                let facts = EventFacts::of(event, process.id);
                event.cause = Some(self.history.explain(seq, facts, &mut self.engine));
            }
            None if event.source == Source::Kernel => {
                event.cause = Some(housekeeping::unexplained());
            }
            _ => {}
        }
    }

    /// The events from `seq` on were never stored, and others will get their numbers.
    pub fn retract(&mut self, seq: u64) {
        self.history.retract(seq);
    }

    /// The `cause.update` events that bring earlier causes into line with what is now known. While
    /// [`Correlator::is_revising`], there are more to come.
    pub fn revise(&mut self, now: Time) -> Vec<Event> {
        let last_step = self.engine.steps() + STEPS_PER_REVISION;
        self.engine.rebind(last_step);
        let mut updates = Vec::new();
        // Until the bindings are up to date, a revision might have to be taken back.
        if !self.engine.is_rebinding() {
            updates = self.history.revise(&mut self.engine, now, last_step);
        }
        // A late call must not be forgotten for its age before it has been matched.
        let before = if self.is_revising() {
            Time(i64::MIN)
        } else {
            now - RETENTION
        };
        self.history.forget(before);
        self.engine.forget(before);
        updates
    }

    pub fn is_revising(&self) -> bool {
        self.engine.is_rebinding() || self.history.is_revising(&self.engine)
    }

    /// Gives back the memory that forgotten events took.
    pub fn shrink(&mut self) {
        self.history.shrink();
    }

    /// Whether something that had no call, and might have been this one's, has been forgotten.
    fn has_forgotten_effects_of(&self, call: &CallWindow) -> bool {
        let can_match_events = call.executor != Executor::Agent || !call.targets.may_be_command;
        call.start < self.engine.tree.discarded_until
            || (can_match_events && call.start < self.history.discarded_until)
    }
}
