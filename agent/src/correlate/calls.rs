//! The calls that are open, or were until lately, and the causes that they can be.

use std::collections::VecDeque;
use std::sync::Arc;

use super::arguments::{Subject, Targets};
use super::command::{self, Digest};
use crate::event::{Cause, Certainty, Evidence, Time, Tool};
use crate::recent::Recent;

const ENDED_MAX: usize = 8192;

/// One MCP server, as one tap sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ServerId(pub u64);

#[derive(Debug)]
pub struct Call {
    id: Arc<str>,
    tool: Arc<str>,
    server: Option<ServerId>,
    pub start: Time,
    pub commands: Vec<Digest>,
    pub targets: Targets,
}

/// The sources bound how many calls are open, and end every call that they start.
pub struct Calls {
    /// When each server first ended a call.
    first_answers: Recent<ServerId, Time>,
    open: Vec<Arc<Call>>,
    /// In the order of their ends.
    ended: VecDeque<(Time, Arc<Call>)>,
}

impl Calls {
    pub fn new() -> Calls {
        Calls { first_answers: Recent::new(1024), open: Vec::new(), ended: VecDeque::new() }
    }

    pub fn has_answered(&self, server: ServerId, by: Time) -> bool {
        self.first_answers.get(&server).is_some_and(|first| *first <= by)
    }

    pub fn start(&mut self, tool: &Tool, server: Option<ServerId>, start: Time) {
        let arguments = tool.arguments.as_ref().unwrap_or_default();
        let (commands, targets) = (command::asked_for(arguments), Targets::of(arguments));
        self.open.push(Arc::new(Call {
            id: tool.call.clone(),
            tool: tool.name.clone(),
            server,
            start,
            commands,
            targets,
        }));
    }

    pub fn end(&mut self, id: &str, time: Time) {
        if let Some(index) = self.open.iter().position(|call| *call.id == *id) {
            if let Some(server) = self.open[index].server.filter(|server| !self.has_answered(*server, time)) {
                self.first_answers.insert(server, time);
            }
            let place = self.ended.partition_point(|(end, _)| *end <= time);
            self.ended.insert(place, (time, self.open.remove(index)));
        }
    }

    /// The calls that `server` was running at `time`, oldest first.
    pub fn open_at(&self, server: Option<ServerId>, time: Time) -> Vec<Arc<Call>> {
        let ended_since = self.ended.iter().rev().take_while(|(end, _)| *end >= time).map(|(_, call)| call);
        let candidates = self.open.iter().chain(ended_since);
        let mut open: Vec<_> = candidates.filter(|call| call.server == server && call.start <= time).cloned().collect();
        open.sort_by(|a, b| (a.start, &a.id).cmp(&(b.start, &b.id)));
        open
    }

    pub fn forget(&mut self, before: Time) {
        while self.ended.len() > ENDED_MAX || self.ended.front().is_some_and(|(end, _)| *end < before) {
            self.ended.pop_front();
        }
    }
}

/// The call, if only one fits; or all of them, as candidates.
pub fn one_of(calls: &[Arc<Call>], evidence: Evidence) -> Option<Arc<Cause>> {
    Some(Arc::new(match calls {
        [] => return None,
        [call] => Cause {
            call: Some(call.id.clone()),
            tool: Some(call.tool.clone()),
            certainty: if evidence == Evidence::Argv { Certainty::Exact } else { Certainty::Inferred },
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

pub fn by_time_alone(open: &[Arc<Call>]) -> Option<Arc<Cause>> {
    one_of(open, Evidence::SoleCall)
}

/// The one call among `rivals` whose arguments point at the subject.
pub fn named_among(rivals: &[Arc<Call>], subject: &Subject, cwd: Option<&str>) -> Option<Arc<Cause>> {
    let mut fitting: Vec<_> = rivals.to_vec();
    fitting.retain(|call| call.targets.name_exactly(subject, cwd) || call.targets.contain(subject, cwd));
    let [only] = &fitting[..] else { return None };
    // A folder is weak evidence, and holds only if every rival has said that it works elsewhere.
    let is_clear =
        only.targets.name_exactly(subject, cwd) || rivals.iter().all(|call| call.targets.have_absolute_path());
    one_of(&fitting, subject.evidence()).filter(|_| is_clear)
}
