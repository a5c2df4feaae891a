//! Numbers the user's turns, merges the reports of one turn, and gives each call its turn.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::FactStore;
use super::reused_ids::{differ, text_fingerprint};
use crate::event::text::head;
use crate::event::{Event, Kind, Source, Status, Time, Tool};
use crate::source::{Claim, TurnRequest};

/// How many of the latest turns are compared with a report, and can be given to a call.
const TURNS_MAX: usize = 1024;
/// How far apart two sources may put one turn, if they word it differently and if they do not.
const REWORDED_DELAY_MAX: Duration = Duration::from_secs(10);
const DELAY_MAX: Duration = Duration::from_secs(120);

/// The arguments in which a call gives a subagent its task.
const TASK_ARGUMENTS: [&str; 7] = [
    "instructions",
    "message",
    "objective",
    "prompt",
    "query",
    "request",
    "task",
];
const TASKS_MAX: usize = 32;
/// How much of a task is kept, and how much it takes to recognise one inside a longer text.
const TASK_LEN_MAX: usize = 256;
const TASK_LEN_MIN: usize = 16;

struct NumberedTurn {
    number: u32,
    time: Time,
    /// Fingerprints. Neither is stored, so neither is known after a restart.
    prompt: Option<u64>,
    session: Option<u64>,
    /// The sources that have reported it, each with the times that its report may have.
    reports: Vec<(Source, RangeInclusive<Time>)>,
}

#[derive(Default)]
pub struct TurnCounter {
    turns: VecDeque<NumberedTurn>,
    last_number: u32,
    /// How the latest tasks for subagents begin.
    tasks: VecDeque<String>,
    /// The prompt and the id of a request that has had no good reply, and so may be sent again.
    unanswered: Option<(Option<u64>, String)>,
}

impl TurnCounter {
    /// Numbers a turn, or gives a call its turn. Returns `false` for a turn that is not a new one.
    pub fn admit(&mut self, claim: &mut Claim, facts: &mut dyn FactStore) -> bool {
        let (kind, source, time) = (claim.event.kind, claim.event.source, claim.event.time);
        let session = claim.address.session.as_deref().map(text_fingerprint);
        let Some(detail) = &mut claim.event.detail else {
            return true;
        };
        if let (Kind::TurnStart, Some(turn)) = (kind, &mut detail.turn) {
            let text = turn.prompt.as_deref().map(str::trim);
            if let Some(request) = &claim.turn_request
                && !self.is_from_user(text.unwrap_or_default(), request)
            {
                return false;
            }
            let reported = NumberedTurn {
                number: self.last_number.saturating_add(1),
                time,
                prompt: text.map(text_fingerprint),
                session,
                reports: vec![(source, time..=time)],
            };
            turn.number = reported.number;
            return self.add_if_new(reported, source, facts);
        }
        match (kind, &mut detail.tool, &detail.inference) {
            (Kind::ToolStart, Some(tool), _) => {
                tool.turn = self.turn_at(time, session);
                self.remember_tasks(tool);
            }
            // An imported trail's turns are numbered anew.
            (_, Some(tool), _) if tool.turn.is_some() => tool.turn = self.turn_at(time, session),
            (Kind::InferenceEnd, _, Some(reply)) if reply.status == Some(Status::Ok) => {
                self.unanswered.take_if(|(_, request)| *request == reply.id);
            }
            _ => {}
        }
        true
    }

    /// Takes in an event that an earlier collector or import has stored.
    pub fn restore(&mut self, event: &Event, facts: &mut dyn FactStore) {
        let (source, time) = (event.source, event.time);
        if let Some(turn) = &event.detail().turn
            && turn.number > self.last_number
        {
            facts.add(&report_fact(source, time));
            self.add(NumberedTurn {
                number: turn.number,
                time,
                prompt: None,
                session: None,
                reports: vec![(source, time..=time)],
            });
        }
        // Only a turn's first report is stored. A source that saw its calls saw the turn too.
        if let Some(number) = event.detail().tool.as_ref().and_then(|tool| tool.turn)
            && let Some(turn) = self.turns.iter_mut().rfind(|turn| turn.number == number)
            && !turn.is_reported_by(source)
        {
            turn.reports
                .push((source, turn.time - REWORDED_DELAY_MAX..=time));
        }
    }

    /// Whether a request is neither a retry nor the start of a subagent.
    fn is_from_user(&mut self, text: &str, request: &TurnRequest) -> bool {
        let is_its_task =
            |task: &String| text == task || (task.len() >= TASK_LEN_MIN && text.contains(task));
        if request.opens_conversation && self.tasks.iter().any(is_its_task) {
            return false;
        }
        let prompt = Some(text_fingerprint(text));
        let earlier = self.unanswered.replace((prompt, request.id.clone()));
        earlier.is_none_or(|(earlier, _)| earlier != prompt)
    }

    fn remember_tasks(&mut self, tool: &Tool) {
        let tasks = TASK_ARGUMENTS
            .iter()
            .filter_map(|key| tool.arguments.as_ref()?.get(key)?.as_str());
        for task in tasks {
            self.tasks
                .push_front(head(task.trim(), TASK_LEN_MAX).to_owned());
        }
        self.tasks.truncate(TASKS_MAX);
    }

    fn add_if_new(
        &mut self,
        reported: NumberedTurn,
        source: Source,
        facts: &mut dyn FactStore,
    ) -> bool {
        let time = reported.time;
        let is_new_time = facts.add(&report_fact(source, time));
        let simultaneous = Vec::from_iter(
            self.turns
                .iter_mut()
                .filter(|turn| turn.is_reported_at(source, time)),
        );
        if simultaneous.is_empty() && !is_new_time {
            return false;
        }
        // In a log without times, only their words tell turns apart.
        if let Some(known) = simultaneous
            .into_iter()
            .find(|turn| !turn.differs_in_log(&reported))
        {
            known.session = known.session.or(reported.session);
            return false;
        }
        let unreported = self
            .turns
            .iter_mut()
            .filter(|turn| !turn.is_reported_by(source));
        let ranked = unreported.filter_map(|turn| Some((turn.distance_from(&reported)?, turn)));
        let Some((_, known)) = ranked.min_by_key(|(distance, _)| *distance) else {
            self.add(reported);
            return true;
        };
        known.time = known.time.min(time);
        known.session = known.session.or(reported.session);
        known.reports.extend(reported.reports);
        false
    }

    fn add(&mut self, turn: NumberedTurn) {
        self.last_number = turn.number;
        if self.turns.len() >= TURNS_MAX {
            self.turns.pop_front();
        }
        self.turns.push_back(turn);
    }

    /// The turn that a conversation was in at some time.
    fn turn_at(&self, time: Time, session: Option<u64>) -> Option<u32> {
        let earlier = self
            .turns
            .iter()
            .filter(|turn| turn.time <= time && !differ(turn.session, session));
        earlier.max_by_key(|turn| turn.time).map(|turn| turn.number)
    }
}

impl NumberedTurn {
    fn is_reported_by(&self, source: Source) -> bool {
        self.reports.iter().any(|(known, _)| *known == source)
    }

    fn is_reported_at(&self, source: Source, time: Time) -> bool {
        self.reports
            .iter()
            .any(|(known, times)| *known == source && times.contains(&time))
    }

    /// Its fingerprint is of its first source's words, so it counts only if there is no other.
    fn differs_in_log(&self, other: &NumberedTurn) -> bool {
        self.reports.len() == 1 && differ(self.prompt, other.prompt)
    }

    /// How badly another source's turn fits this one. `None` if it cannot be the same turn.
    fn distance_from(&self, other: &NumberedTurn) -> Option<Duration> {
        let apart = Duration::from_nanos(self.time.0.abs_diff(other.time.0));
        if differ(self.session, other.session) {
            return None;
        }
        if self.prompt.is_some() && self.prompt == other.prompt {
            return (apart <= DELAY_MAX).then_some(Duration::ZERO);
        }
        (apart <= REWORDED_DELAY_MAX).then_some(apart + Duration::from_nanos(1))
    }
}

fn report_fact(source: Source, time: Time) -> String {
    format!("turn at {} by {source:?}", time.0)
}
