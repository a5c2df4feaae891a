//! A process that goes on after the call that started it has returned.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::{
    Cause, Certainty, Event, Kind, Process, ProcessId, Severity, Source, Status, Time, Tool,
};
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::recent::Recent;

pub const NAME: &str = "outlived-call";

const GRACE: Duration = Duration::from_secs(1);
const BACKGROUND_OPTIONS: [&str; 4] = [
    "run_in_background",
    "is_background",
    "isBackground",
    "background",
];
const CALLS_KEPT: usize = 1024;
const RUNNING_MAX: usize = 32 * 1024;

/// A process, by its fork or its latest exec.
struct TrackedProcess {
    seq: u64,
    born: Time,
    process: Arc<Process>,
    cause: Option<Arc<Cause>>,
}

pub struct OutlivedCallRule {
    running: HashMap<ProcessId, TrackedProcess>,
    /// A transcript can tell of a call's end after those that outlived it have ended too.
    ended: VecDeque<(Time, TrackedProcess)>,
    in_background: Recent<Arc<str>, ()>,
    /// Each call that has just returned, with the time and the `seq` of that.
    returned: Vec<(Arc<str>, Time, u64)>,
    latest: Time,
}

impl OutlivedCallRule {
    pub fn new() -> OutlivedCallRule {
        let (running, ended, returned, latest) = Default::default();
        OutlivedCallRule {
            running,
            ended,
            in_background: Recent::new(CALLS_KEPT),
            returned,
            latest,
        }
    }

    fn record_call(&mut self, tool: &Tool, ObservedEvent { seq, event, .. }: &ObservedEvent) {
        let is_set = |option: &&str| {
            tool.arguments
                .as_ref()
                .is_some_and(|arguments| arguments[*option] == true)
        };
        if BACKGROUND_OPTIONS.iter().any(is_set) || tool.terminal.is_some() {
            self.in_background.insert(tool.call.clone(), ());
        }
        if event.kind == Kind::ToolEnd
            && tool.status != Some(Status::Lost)
            && self.returned.len() < RUNNING_MAX
        {
            self.returned.push((tool.call.clone(), event.time, *seq));
        }
    }

    fn record_process(
        &mut self,
        process: &Arc<Process>,
        ObservedEvent { seq, event, .. }: &ObservedEvent,
    ) {
        match event.kind {
            Kind::ProcessFork | Kind::ProcessExec
                if event.error.is_none() && self.running.len() < RUNNING_MAX =>
            {
                let born = self
                    .running
                    .get(&process.id)
                    .map_or(event.time, |life| life.born);
                // An argv can be large, and the evidence has it.
                let plain = || {
                    Arc::new(Process {
                        argv: None,
                        ..Process::clone(process)
                    })
                };
                let process = if process.argv.is_some() {
                    plain()
                } else {
                    process.clone()
                };
                self.running.insert(
                    process.id,
                    TrackedProcess {
                        seq: *seq,
                        born,
                        process,
                        cause: event.cause.clone(),
                    },
                );
            }
            Kind::ProcessExit | Kind::ProcessLeave => {
                let life = self
                    .running
                    .remove(&process.id)
                    .filter(|life| event.time.since(life.born) > GRACE / 2);
                self.ended
                    .drain(..self.ended.len().saturating_sub(CALLS_KEPT));
                self.ended.extend(life.map(|life| (event.time, life)));
            }
            _ => {}
        }
    }

    fn lives(&mut self) -> impl Iterator<Item = (Time, &mut TrackedProcess)> {
        let ended = self.ended.iter_mut().map(|(end, life)| (*end, life));
        self.running
            .values_mut()
            .map(|life| (Time::MAX, life))
            .chain(ended)
    }
}

impl Rule for OutlivedCallRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        self.latest = self.latest.max(event.time);
        if event.file.is_some() {
            return None;
        }
        if let Some(tool) = event.told_call() {
            self.record_call(tool, observed);
        } else if let Some(process) = event
            .process
            .as_ref()
            .filter(|_| event.source == Source::Kernel)
        {
            self.record_process(process, observed);
        } else if let Some(process) = event.detail().update.as_ref()?.process {
            let mut ended = self.ended.iter_mut().map(|(_, life)| life);
            self.running
                .get_mut(&process)
                .or_else(|| ended.rfind(|life| life.process.id == process))?
                .cause
                .clone_from(&event.cause);
        }
        None
    }

    fn expire(&mut self, now: Time, context: &RuleContext) -> Vec<PendingFinding> {
        let due = self
            .returned
            .extract_if(.., |(_, end, _)| *end + GRACE < now);
        let due = due.filter(|(call, ..)| self.in_background.get(call).is_none());
        let due: HashMap<_, _> = due.map(|(call, end, seq)| (call, (end, seq))).collect();
        if due.is_empty() {
            return Vec::new();
        }
        let watched_until = if now == Time::MAX { self.latest } else { now };
        let pending = |(until, life): (Time, &mut TrackedProcess)| {
            let cause = life
                .cause
                .as_deref()
                .filter(|cause| cause.certainty == Certainty::Exact)?;
            let (call, (end, seq)) = due
                .get_key_value(cause.call.as_ref()?)
                .filter(|(_, (end, _))| until > *end + GRACE)?;
            let (severity, verb) = match watched_until > *end + GRACE {
                true => (Severity::Medium, "kept running after the return of"),
                false => (
                    Severity::Low,
                    "was still running when recording ended, just after the return of",
                ),
            };
            let advice = "If it was not meant to, end it; what it does later is still credited to that call.";
            let matched = RuleMatch::new(NAME, severity, verb, call.clone())
                .grouped_by(Grouping::Scope)
                .with_advice(advice);
            let event = Event {
                process: Some(life.process.clone()),
                cause: Some(Arc::new(Cause {
                    after_return: true,
                    ..cause.clone()
                })),
                ..Event::new(*end, Kind::ProcessExec, Source::Kernel)
            };
            let actor = context.family.get(life.process.id).cloned();
            let remark = format!(", as process {}", life.process.pid);
            Some(PendingFinding {
                seq: life.seq,
                event,
                actor,
                matched: RuleMatch {
                    earlier_events: vec![*seq],
                    remark,
                    ..matched
                },
            })
        };
        self.lives().filter_map(pending).collect()
    }

    fn is_waiting(&self) -> bool {
        !self.returned.is_empty()
    }
}
