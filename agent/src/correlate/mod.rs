//! Which call caused each event. No I/O and no clock: events in, causes out.
//!
//! Learning and explaining are separate steps, so that the collector can let the correlator look a little ahead. What
//! is learned later still revises what was said before.

#[cfg(test)]
mod agent_tests;
mod arguments;
mod calls;
mod command;
mod duty;
mod exec;
mod ledger;
mod pairing;
pub mod profiles;
mod terminals;
#[cfg(test)]
mod tests;
mod tree;
mod verdicts;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::arguments::Subject;
use self::calls::Calls;
use self::duty::{Deed, Duty};
pub use self::ledger::{Ledger, Memory};
pub use self::pairing::Pairing;
use self::tree::{Role, Tree};
pub use self::verdicts::Verdicts;
use crate::event::{Cause, Event, Evidence, Kind, ProcessId, Source, Status, Time, Update};
use crate::source::{Executor, ServerId};

/// How long events, ended calls and ended processes are kept for evidence that comes late. A bridge waits a
/// minute for its server, and only then writes its record.
const MEMORY: Duration = Duration::from_secs(75);
/// A server need not heed a cancellation, so the call stays a candidate for this long.
const AFTER_CANCELLING: Duration = Duration::from_secs(5);
/// How many events can still be revised one by one. Those of a process that is tied to a call always can.
const HISTORY_MAX: usize = 32 * 1024;

/// An event that has been given a cause.
struct Explained {
    seq: u64,
    process: ProcessId,
    time: Time,
    /// The latest time of this and all earlier events, which are not quite in order.
    horizon: Time,
    subject: Subject,
    deed: Deed,
    cause: Arc<Cause>,
}

pub struct Correlator {
    calls: Calls,
    tree: Tree,
    history: VecDeque<Explained>,
    /// Causes given to events from this time on may no longer be right.
    doubtful_since: Option<Time>,
}

impl Correlator {
    pub fn new() -> Correlator {
        Correlator {
            calls: Calls::new(),
            tree: Tree::default(),
            history: VecDeque::new(),
            doubtful_since: None,
        }
    }

    /// `tap` stands in front of an MCP server: its child runs the calls that are reported for `server`.
    pub fn learn_tap(&mut self, tap: ProcessId, server: ServerId) {
        if let Some(born) = self.tree.add_tap(tap, Role::Tap(server)) {
            self.reconsider(born);
        }
    }

    /// A process behind a bridge on the host runs the calls that are reported for `server`.
    pub fn learn_server(&mut self, process: ProcessId, server: ServerId) {
        if let Some(born) = self.tree.add_tap(process, Role::Server(server)) {
            self.reconsider(born);
        }
    }

    /// Takes note of a kernel event, or of the start or the end of a call, which `seat` runs.
    pub fn learn(&mut self, event: &Event, seat: Executor) {
        match (event.kind, &event.detail().tool, &event.process) {
            (Kind::ToolStart, Some(tool), _) => {
                // A bridge counts whole milliseconds.
                let start = event.time - Duration::from_millis(u64::from(seat == Executor::Bridge));
                let start = self.calls.start(tool, seat, start);
                self.reconsider(start - calls::lead(tool, seat));
            }
            (Kind::ToolEnd, Some(tool), _) => {
                let grace = if tool.status == Some(Status::Cancelled) {
                    AFTER_CANCELLING
                } else {
                    Duration::ZERO
                };
                self.calls.end(&tool.call, seat, event.time + grace);
                let since = self
                    .calls
                    .conclude(tool)
                    .map_or(event.time, |start| start.min(event.time));
                self.reconsider(since - calls::lead(tool, seat));
            }
            (Kind::ProcessFork | Kind::ProcessJoin, _, Some(process)) => {
                self.tree.add(process, event.time, &self.calls)
            }
            (Kind::ProcessExec, _, Some(process)) if event.error.is_none() => {
                if let Some(since) = self.tree.exec(process, event.time, &self.calls) {
                    self.doubt(since);
                }
            }
            (Kind::ProcessExit | Kind::ProcessLeave, _, Some(process)) => {
                self.tree.end(process.id, event.time)
            }
            _ => {}
        }
    }

    /// Gives a kernel event, or a verdict on one, its cause. `seq` is the number that it will have in the trail.
    pub fn explain(&mut self, seq: u64, event: &mut Event) {
        if event.kind == Kind::Finding {
            return;
        }
        let is_observed = matches!(event.source, Source::Kernel | Source::Sandtrail)
            || event.kind == Kind::PolicyDecision;
        let Some(process) = event
            .process
            .as_ref()
            .map(|process| process.id)
            .filter(|_| is_observed)
        else {
            if event.source == Source::Kernel {
                event.cause = Some(duty::unexplained());
            }
            return;
        };
        let (time, subject) = (event.time, Subject::of(event));
        let deed = Deed::of(event);
        let cause = self.cause(process, time, &subject, deed);
        event.cause = Some(cause.clone());
        self.tree.mark_explained(process);

        if self.history.len() >= HISTORY_MAX {
            self.history.pop_front();
        }
        let horizon = self
            .history
            .back()
            .map_or(time, |last| last.horizon.max(time));
        self.history.push_back(Explained {
            seq,
            process,
            time,
            horizon,
            subject,
            deed,
            cause,
        });
    }

    /// The events from `seq` on were never stored, and others will get their numbers.
    pub fn retract(&mut self, seq: u64) {
        self.history.retain(|event| event.seq < seq);
    }

    /// The `cause.update` events that bring what was said into line with what is now known.
    pub fn revise(&mut self, now: Time) -> Vec<Event> {
        let mut updates: Vec<(Update, Arc<Cause>)> = Vec::new();
        if let Some(since) = self.doubtful_since.take() {
            let retied = self.tree.take_retied(since);
            let whole = |(process, cause): &(ProcessId, Arc<Cause>)| {
                (
                    Update {
                        process: Some(*process),
                        events: Vec::new(),
                    },
                    cause.clone(),
                )
            };
            updates.extend(retied.iter().map(whole));
            let retied: foldhash::HashMap<_, _> = retied.into_iter().collect();

            let first = self.history.partition_point(|event| event.horizon < since);
            for index in first..self.history.len() {
                let event = &self.history[index];
                let cause = self.cause(event.process, event.time, &event.subject, event.deed);
                if *retied.get(&event.process).unwrap_or(&event.cause) != cause {
                    match updates
                        .iter_mut()
                        .rfind(|(update, new)| update.process.is_none() && *new == cause)
                    {
                        Some((update, _)) => update.events.push(event.seq),
                        None => updates.push((
                            Update {
                                process: None,
                                events: vec![event.seq],
                            },
                            cause.clone(),
                        )),
                    }
                }
                self.history[index].cause = cause;
            }
        }
        self.forget(now - MEMORY);
        let event = |(update, cause): (Update, Arc<Cause>)| {
            let event = Event {
                cause: Some(cause),
                ..Event::new(now, Kind::CauseUpdate, Source::Sandtrail)
            };
            event.with(|detail| detail.update = Some(update))
        };
        updates.into_iter().map(event).collect()
    }

    /// Gives back the memory that forgotten events took.
    pub fn shrink(&mut self) {
        self.history.shrink_to_fit();
    }

    fn cause(&self, process: ProcessId, time: Time, subject: &Subject, deed: Deed) -> Arc<Cause> {
        let Some(node) = self.tree.get(process) else {
            return duty::unexplained();
        };
        let cwd = node.cwd.as_deref();
        if let Some(tie) = &node.tie {
            // A worker that was started in one call may serve later ones, but only a later call's very words show that.
            let for_a_later_call = || {
                let mut open =
                    (!tie.is_final).then(|| self.calls.open_at(node.role.server(), time))?;
                let is_own_over = !open.iter().any(|call| call.start <= node.born);
                open.retain(|call| is_own_over && call.targets.name_exactly(subject, cwd));
                calls::one_of(&open, subject.evidence())
            };
            // What seemed to be a wrapper and outlives its call may be a shell that is kept for the next ones.
            let in_doubt = || {
                let open = (!tie.is_final && !tie.wraps.is_empty())
                    .then(|| self.calls.open_at(node.role.server(), time))?;
                let is_over = !open
                    .iter()
                    .any(|call| tie.wraps.iter().any(|own| own.id == call.id));
                (is_over && !open.is_empty())
                    .then(|| calls::one_of(&[&tie.wraps[..], &open].concat(), Evidence::Argv))?
            };
            let typist = self.calls.terminals.typist(tie.cause.call.as_deref(), time);
            return calls::one_of(typist.as_slice(), Evidence::Terminal)
                .or_else(for_a_later_call)
                .or_else(in_doubt)
                .or_else(|| calls::named_among(&tie.rivals, subject, cwd))
                .unwrap_or_else(|| tie.cause.clone());
        }
        match node.role {
            Role::Tap(_) if deed == Deed::Upkeep || matches!(subject, Subject::Nothing) => {
                duty::ours()
            }
            Role::Tap(_) => duty::unexplained(),
            Role::Server(server) | Role::UnderServer(server) => {
                let open = self.calls.open_at(Some(server), time);
                let cause =
                    calls::named_among(&open, subject, cwd).or_else(|| calls::by_time_alone(&open));
                cause.unwrap_or_else(duty::harness)
            }
            // The agent is busy with its own affairs during every call, so here time alone is no evidence.
            Role::Command | Role::Other => {
                let can_serve = |call: &calls::Call| match node.duty {
                    Duty::FileHelper(_) => true,
                    Duty::Chore(_) | Duty::OwnHook => false,
                    _ => node.born < call.start || call.seat == Executor::Bridge,
                };
                let mut open = self.calls.open_among(None, time, |call| {
                    can_serve(call) && call.asks_for(deed, subject, cwd)
                });
                calls::prefer(&mut open, |call| !call.is_script);
                let carried = matches!(subject, Subject::Bridge)
                    .then(|| self.calls.carried_at(time))
                    .unwrap_or_default();
                let is_upkeep = node.role == Role::Command && deed == Deed::Upkeep;
                calls::one_of(&carried, Evidence::Bridge)
                    .or_else(|| calls::one_of(&open, subject.evidence()))
                    .or_else(|| node.duty.account_for(deed, subject))
                    .unwrap_or_else(if is_upkeep {
                        duty::harness
                    } else {
                        duty::unexplained
                    })
            }
        }
    }

    fn reconsider(&mut self, since: Time) {
        self.tree.retie(since, &self.calls);
        self.doubt(since);
    }

    fn doubt(&mut self, since: Time) {
        self.doubtful_since = Some(
            self.doubtful_since
                .map_or(since, |earlier| earlier.min(since)),
        );
    }

    fn forget(&mut self, before: Time) {
        while self
            .history
            .pop_front_if(|event| event.horizon < before)
            .is_some()
        {}
        self.calls.forget(before);
        self.tree.forget(before);
    }
}
