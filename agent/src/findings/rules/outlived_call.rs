//! `outlived-call`: a process that keeps running after the call that started it has returned.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use serde_json::Value;

use super::{ObservedEvent, Rule, RuleContext};
use crate::bounded_cache::BoundedCache;
use crate::event::{
    Cause, Certainty, Event, Kind, Process, ProcessId, Severity, Source, Status, Time, Tool,
};
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};

pub const NAME: &str = "outlived-call";

const GRACE: Duration = Duration::from_secs(1);
const BACKGROUND_OPTIONS: [&str; 4] = [
    "run_in_background",
    "is_background",
    "isBackground",
    "background",
];
const CALLS_KEPT: usize = 1024;
const ENDED_KEPT: usize = 1024;
const RETURNED_MAX: usize = 32 * 1024;
const RUNNING_MAX: usize = 32 * 1024;

/// A process, as of its fork or its latest exec.
struct StartedProcess {
    seq: u64,
    started: Time,
    process: Arc<Process>,
    cause: Option<Arc<Cause>>,
}

/// A call's `tool.end` event.
struct CallReturn {
    time: Time,
    seq: u64,
}

pub struct OutlivedCallRule {
    running: HashMap<ProcessId, StartedProcess>,
    /// Processes with their exit times. A transcript can report a call's end after a process that
    /// outlived the call has exited too.
    ended: VecDeque<(Time, StartedProcess)>,
    /// The exit time of the last process that was evicted from `ended`.
    last_evicted_exit: Time,
    /// Calls that are meant to leave a process running. Forgetting one can only add a finding.
    background_calls: BoundedCache<Arc<str>, ()>,
    /// Calls that have returned, until their grace period is over.
    returned: Vec<(Arc<str>, CallReturn)>,
}

impl OutlivedCallRule {
    pub fn new() -> OutlivedCallRule {
        OutlivedCallRule {
            running: HashMap::default(),
            ended: VecDeque::new(),
            background_calls: BoundedCache::new(CALLS_KEPT),
            returned: Vec::new(),
            last_evicted_exit: Time::default(),
        }
    }

    fn record_call(&mut self, tool: &Tool, observed: &ObservedEvent) {
        if is_background(tool) {
            self.background_calls.insert(tool.call.clone(), ());
        }
        if observed.event.kind != Kind::ToolEnd || tool.status == Some(Status::Lost) {
            return;
        }
        if self.returned.len() >= RETURNED_MAX {
            observed.context.report_overflow(NAME, "returned calls", 1);
            return;
        }
        let end = CallReturn {
            time: observed.event.time,
            seq: observed.seq,
        };
        self.returned.push((tool.call.clone(), end));
    }

    fn record_start(&mut self, process: &Arc<Process>, observed: &ObservedEvent) {
        let started = self.running.get(&process.id).map(|known| known.started);
        if started.is_none() && self.running.len() >= RUNNING_MAX {
            observed
                .context
                .report_overflow(NAME, "running processes", 1);
            return;
        }
        // An argv can be large, and the finding cites the event that has it.
        let process = if process.argv.is_some() {
            Arc::new(Process {
                argv: None,
                ..Process::clone(process)
            })
        } else {
            process.clone()
        };
        let tracked = StartedProcess {
            seq: observed.seq,
            started: started.unwrap_or(observed.event.time),
            process,
            cause: observed.event.cause.clone(),
        };
        self.running.insert(tracked.process.id, tracked);
    }

    fn record_exit(&mut self, id: ProcessId, time: Time) {
        if self.ended.len() > ENDED_KEPT
            && let Some((exited, _)) = self.ended.pop_front()
        {
            self.last_evicted_exit = exited;
        }
        if let Some(tracked) = self.running.remove(&id)
            && time.since(tracked.started) > GRACE / 2
        {
            self.ended.push_back((time, tracked));
        }
    }

    fn find_process(&mut self, id: ProcessId) -> Option<&mut StartedProcess> {
        if let Some(tracked) = self.running.get_mut(&id) {
            return Some(tracked);
        }
        let mut ended = self.ended.iter_mut().map(|(_, tracked)| tracked);
        ended.rfind(|tracked| tracked.process.id == id)
    }

    /// Removes the calls whose grace period is over, and returns the foreground ones.
    fn take_due_calls(&mut self, now: Time) -> HashMap<Arc<str>, CallReturn> {
        self.returned
            .extract_if(.., |(_, end)| end.time + GRACE < now)
            .filter(|(call, _)| self.background_calls.get(call).is_none())
            .collect()
    }
}

fn is_background(tool: &Tool) -> bool {
    let has_option = |arguments: &Value| {
        BACKGROUND_OPTIONS
            .iter()
            .any(|name| arguments[*name] == true)
    };
    tool.terminal.is_some() || tool.arguments.as_ref().is_some_and(has_option)
}

/// Matches a process that belongs to one of `calls` and did not exit within the grace period.
fn check_process(
    tracked: &StartedProcess,
    exited: Time,
    calls: &HashMap<Arc<str>, CallReturn>,
    recorded_until: Time,
    context: &RuleContext,
) -> Option<PendingFinding> {
    let cause = tracked.cause.as_deref()?;
    let (call, end) = calls.get_key_value(cause.call.as_ref()?)?;
    let deadline = end.time + GRACE;
    if cause.certainty != Certainty::Exact || exited <= deadline {
        return None;
    }
    let (severity, verb) = if recorded_until > deadline {
        (Severity::Medium, "kept running after the return of")
    } else {
        (
            Severity::Low,
            "was still running when recording ended, just after the return of",
        )
    };
    let advice = "Stop it if that was not intended; its later events are \
            still attributed to that call.";
    let mut matched = RuleMatch::new(NAME, severity, verb, call.clone())
        .grouped_by(Grouping::Scope)
        .with_remark(format!(", as process {}", tracked.process.pid))
        .with_advice(advice);
    matched.earlier_events.push(end.seq);
    let event = Event {
        process: Some(tracked.process.clone()),
        cause: Some(Arc::new(Cause {
            after_return: true,
            ..cause.clone()
        })),
        ..Event::new(end.time, Kind::ProcessExec, Source::Kernel)
    };
    Some(PendingFinding {
        seq: tracked.seq,
        event,
        actor: context.actors.get(tracked.process.id).cloned(),
        matched,
    })
}

impl Rule for OutlivedCallRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;

        if event.file.is_some() {
            return None;
        }
        if let Some(tool) = event.reported_call() {
            self.record_call(tool, observed);
        } else if event.source == Source::Kernel
            && let Some(process) = &event.process
        {
            match event.kind {
                Kind::ProcessFork | Kind::ProcessExec if event.error.is_none() => {
                    self.record_start(process, observed)
                }
                Kind::ProcessExit | Kind::ProcessLeave => self.record_exit(process.id, event.time),
                _ => {}
            }
        } else if let Some(update) = &event.detail().update
            && let Some(id) = update.process
            && let Some(tracked) = self.find_process(id)
        {
            tracked.cause.clone_from(&event.cause);
        }
        None
    }

    fn expire(&mut self, now: Time, context: &RuleContext) -> Vec<PendingFinding> {
        let calls = self.take_due_calls(now);
        if calls.is_empty() {
            return Vec::new();
        }
        for end in calls.values() {
            if end.time + GRACE < self.last_evicted_exit {
                context.report_overflow(NAME, "exited processes", 1);
            }
        }
        let recorded_until = if now == Time::MAX {
            context.latest_event
        } else {
            now
        };
        let running = self.running.values().map(|tracked| (Time::MAX, tracked));
        let ended = self
            .ended
            .iter()
            .map(|(exited, tracked)| (*exited, tracked));
        running
            .chain(ended)
            .filter_map(|(exited, tracked)| {
                check_process(tracked, exited, &calls, recorded_until, context)
            })
            .collect()
    }

    fn has_pending(&self) -> bool {
        !self.returned.is_empty()
    }
}
