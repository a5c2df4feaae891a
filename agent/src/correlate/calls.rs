//! The calls that are open, or were until lately, and the causes that they can be.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::arguments::{Subject, Targets};
use super::command::{self, Digest};
use super::duty::Deed;
use super::terminals::Terminals;
use crate::bounded_cache::BoundedCache;
use crate::event::{Cause, Certainty, Evidence, Status, Time, Tool, Trust};
use crate::source::{Executor, ServerId};

const ENDED_MAX: usize = 8192;
const OPEN_MAX: usize = 4096;
/// How the names of tools that change nothing begin.
const READING_TOOLS: [&str; 5] = ["read", "view", "list", "grep", "glob"];
/// A bridge takes up a call this soon after its client has connected.
const AFTER_CONNECTING: Duration = Duration::from_millis(250);

/// A call as it is seen from one seat. What several sources say from the same seat is merged.
#[derive(Clone, Debug)]
pub struct Call {
    pub id: Arc<str>,
    tool: Arc<str>,
    pub seat: Executor,
    is_bridged: bool,
    pub start: Time,
    pub commands: Vec<Digest>,
    pub targets: Targets,
    /// Its ids, and its trace context.
    pub names: Vec<Digest>,
    pub pattern: Option<Digest>,
    /// It is a program that calls other tools.
    pub is_script: bool,
    /// These two are known once it has ended.
    pub pid: Option<u32>,
    pub is_refused: bool,
}

pub struct Calls {
    pub terminals: Terminals,
    /// When each server first ended a call.
    first_answers: BoundedCache<ServerId, Time>,
    open: Vec<Arc<Call>>,
    /// In the order of their ends.
    ended: VecDeque<(Time, Arc<Call>)>,
}

impl Calls {
    pub fn new() -> Calls {
        Calls {
            terminals: Terminals::new(),
            first_answers: BoundedCache::new(1024),
            open: Vec::new(),
            ended: VecDeque::new(),
        }
    }

    pub fn has_answered(&self, server: ServerId, by: Time) -> bool {
        self.first_answers
            .get(&server)
            .is_some_and(|first| *first <= by)
    }

    /// Every source's start is before the real one, and its end after it. The earliest of each is taken. Returns
    /// the start: one that may be the command of a script counts from the script's, since no source knows better.
    pub fn start(&mut self, tool: &Tool, seat: Executor, start: Time) -> Time {
        let scripts = self
            .not_ended_by(start)
            .filter(|(_, call)| call.is_script && seat == Executor::Agent && !is_script(tool));
        let start = scripts.fold(start, |start, (_, script)| start.min(script.start));
        let names = [
            Some(&*tool.call),
            tool.alias.as_deref(),
            tool.traceparent.as_deref(),
        ];
        let names: Vec<_> = names.into_iter().flatten().map(Digest::of_word).collect();
        let arguments = tool.arguments.as_ref().unwrap_or_default();
        let (commands, targets) = (command::asked_for(arguments), Targets::of(arguments));
        let ended = self
            .ended
            .iter_mut()
            .rev()
            .take_while(|(end, _)| *end >= start)
            .map(|(end, call)| (Some(*end), call));
        let sightings = self
            .open
            .iter_mut()
            .map(|call| (None, call))
            .chain(ended)
            .filter(|(_, call)| call.id == tool.call);
        let (mut name, mut end) = (tool.name.clone(), None);
        for (its_end, known) in sightings {
            if known.seat == seat {
                let known = Arc::make_mut(known);
                known.start = known.start.min(start);
                known.commands.extend(
                    commands
                        .iter()
                        .filter(|new| !known.commands.contains(new))
                        .collect::<Vec<_>>(),
                );
                known.names.extend(
                    names
                        .iter()
                        .filter(|new| !known.names.contains(new))
                        .collect::<Vec<_>>(),
                );
                known.pattern = known.pattern.or(command::pattern(arguments));
                known.targets.add_all(targets);
                return start;
            }
            (name, end) = (known.tool.clone(), end.or(its_end));
        }
        if self.open.len() >= OPEN_MAX {
            self.open.remove(0);
        }
        let call = Arc::new(Call {
            id: tool.call.clone(),
            tool: name,
            seat,
            is_bridged: is_bridged(tool, seat),
            start,
            commands,
            targets,
            names,
            pattern: command::pattern(arguments),
            is_script: is_script(tool),
            pid: None,
            is_refused: false,
        });
        self.terminals.note_call(&call, arguments);
        self.open.push(call);
        if let Some(end) = end.filter(|_| seat == Executor::Agent) {
            self.end(&tool.call, seat, end);
        }
        start
    }

    /// Takes note of what the result of an ended call says. Returns its start, if its processes may be others now.
    pub fn conclude(&mut self, tool: &Tool) -> Option<Time> {
        self.terminals.note_result(tool);
        let is_refused = tool.status == Some(Status::Denied);
        let mut calls = self
            .ended
            .iter_mut()
            .rev()
            .take_while(|_| is_refused || tool.pid.is_some());
        let call = Arc::make_mut(&mut calls.find(|(_, call)| call.id == tool.call)?.1);
        (call.pid, call.is_refused) = (call.pid.or(tool.pid), call.is_refused || is_refused);
        Some(call.start)
    }

    /// When its server has answered, a call is over for the agent too.
    pub fn end(&mut self, id: &str, seat: Executor, time: Time) {
        let is_it =
            |call: &Call| *call.id == *id && (call.seat == seat || call.seat == Executor::Agent);
        let mut calls: Vec<_> = self.open.extract_if(.., |call| is_it(call)).collect();
        while let Some(index) = self
            .ended
            .iter()
            .rev()
            .take_while(|(end, _)| *end > time)
            .position(|(_, call)| is_it(call))
        {
            calls.extend(
                self.ended
                    .remove(self.ended.len() - 1 - index)
                    .map(|(_, call)| call),
            );
        }
        for call in calls {
            if let Some(server) = call
                .server()
                .filter(|server| !self.has_answered(*server, time))
            {
                self.first_answers.insert(server, time);
            }
            self.ended.insert(
                self.ended.partition_point(|(end, _)| *end <= time),
                (time, call),
            );
        }
    }

    /// The calls that `server`, or with none the agent, was running at `time`, oldest first.
    pub fn open_at(&self, server: Option<ServerId>, time: Time) -> Vec<Arc<Call>> {
        self.open_among(server, time, |_| true)
    }

    pub fn open_among(
        &self,
        server: Option<ServerId>,
        time: Time,
        fits: impl Fn(&Call) -> bool,
    ) -> Vec<Arc<Call>> {
        let calls = self.not_ended_by(time).map(|(_, call)| call);
        in_order(calls.filter(|call| call.server() == server && call.start <= time && fits(call)))
    }

    /// The calls that a connection to a bridge at `time` may have carried: the next, and any that overlap with it.
    pub fn carried_at(&self, time: Time) -> Vec<Arc<Call>> {
        let near = || {
            self.not_ended_by(time)
                .filter(|(_, call)| call.is_bridged && call.start <= time + AFTER_CONNECTING)
        };
        // One that was under way for long had a connection of its own.
        let is_fresh = |(_, call): &(Time, &Arc<Call>)| call.start >= time - AFTER_CONNECTING;
        let Some((end, _)) = near()
            .filter(is_fresh)
            .min_by_key(|(_, call)| call.start)
            .or(near().max_by_key(|(end, _)| *end))
        else {
            return Vec::new();
        };
        let has_fresh = near().any(|call| is_fresh(&call));
        in_order(
            near()
                .filter(|near| near.1.start <= end && (is_fresh(near) || !has_fresh))
                .map(|(_, call)| call),
        )
    }

    fn not_ended_by(&self, time: Time) -> impl Iterator<Item = (Time, &Arc<Call>)> {
        let ended_since = self
            .ended
            .iter()
            .rev()
            .take_while(move |(end, _)| *end >= time)
            .map(|(end, call)| (*end, call));
        self.open
            .iter()
            .map(|call| (Time::MAX, call))
            .chain(ended_since)
    }

    pub fn forget(&mut self, before: Time) {
        while self.ended.len() > ENDED_MAX
            || self.ended.front().is_some_and(|(end, _)| *end < before)
        {
            self.ended.pop_front();
        }
    }
}

impl Call {
    /// Whether its arguments name what a process did without running its command.
    pub fn asks_for(&self, deed: Deed, subject: &Subject, cwd: Option<&str>) -> bool {
        let only_reads = || {
            READING_TOOLS.iter().any(|verb| {
                self.tool
                    .get(..verb.len())
                    .is_some_and(|it| it.eq_ignore_ascii_case(verb))
            })
        };
        let may_be_in_process =
            self.commands.is_empty() || self.targets.has_patch || self.seat == Executor::Bridge;
        may_be_in_process
            && !self.is_refused
            && match deed {
                Deed::MakeFolder => self.targets.lie_below(subject, cwd) && !only_reads(),
                Deed::Change => self.targets.name_exactly(subject, cwd) && !only_reads(),
                _ => self.targets.name_exactly(subject, cwd),
            }
    }

    fn server(&self) -> Option<ServerId> {
        if let Executor::McpServer(server) = self.seat {
            Some(server)
        } else {
            None
        }
    }
}

/// Each call once, though it is seen from two seats.
fn in_order<'a>(calls: impl Iterator<Item = &'a Arc<Call>>) -> Vec<Arc<Call>> {
    let mut calls: Vec<_> = calls.cloned().collect();
    calls.sort_by(|a, b| {
        (&a.id, a.seat == Executor::Agent).cmp(&(&b.id, b.seat == Executor::Agent))
    });
    calls.dedup_by(|a, b| a.id == b.id);
    calls.sort_by_key(|call| call.start);
    calls
}

/// How long before a call's start its seat can have acted for it.
pub fn lead(tool: &Tool, seat: Executor) -> Duration {
    if is_bridged(tool, seat) {
        AFTER_CONNECTING
    } else {
        Duration::ZERO
    }
}

fn is_script(tool: &Tool) -> bool {
    &*tool.name == "exec"
        && tool
            .arguments
            .as_ref()
            .is_some_and(|arguments| arguments.get("input").is_some())
}

/// A tap on the host is sandtrail's own bridge.
fn is_bridged(tool: &Tool, seat: Executor) -> bool {
    seat == Executor::Bridge || (seat != Executor::Agent && tool.trust == Trust::Host)
}

/// The call, if only one fits; or all of them, as candidates.
pub fn one_of(calls: &[Arc<Call>], evidence: Evidence) -> Option<Arc<Cause>> {
    Some(Arc::new(match calls {
        [] => return None,
        [call] => Cause {
            call: Some(call.id.clone()),
            tool: Some(call.tool.clone()),
            certainty: if matches!(evidence, Evidence::Id | Evidence::Pid | Evidence::Argv) {
                Certainty::Exact
            } else {
                Certainty::Inferred
            },
            evidence: Some(evidence),
            ..Cause::default()
        },
        several => Cause {
            certainty: Certainty::Ambiguous,
            candidates: several.iter().map(|call| call.id.clone()).collect(),
            ..Cause::default()
        },
    }))
}

/// Keeps the calls that fit, unless none does.
pub fn prefer(calls: &mut Vec<Arc<Call>>, fits: impl Fn(&Call) -> bool) {
    if calls.iter().any(|call| fits(call)) {
        calls.retain(|call| fits(call));
    }
}

pub fn by_time_alone(open: &[Arc<Call>]) -> Option<Arc<Cause>> {
    one_of(open, Evidence::SoleCall)
}

/// The one call among `rivals` whose arguments point at the subject.
pub fn named_among(
    rivals: &[Arc<Call>],
    subject: &Subject,
    cwd: Option<&str>,
) -> Option<Arc<Cause>> {
    let mut fitting: Vec<_> = rivals.to_vec();
    fitting.retain(|call| {
        call.targets.name_exactly(subject, cwd) || call.targets.contain(subject, cwd)
    });
    let [only] = &fitting[..] else { return None };
    // A folder is weak evidence, and holds only if every rival has said that it works elsewhere.
    let is_clear = only.targets.name_exactly(subject, cwd)
        || rivals.iter().all(|call| call.targets.have_absolute_path());
    one_of(&fitting, subject.evidence()).filter(|_| is_clear)
}
