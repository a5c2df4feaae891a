//! From a trail's events, in the order in which they are stored, to its findings.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::deed::Deed;
use super::family::Family;
use super::rule_match::{Grouping, PendingFinding};
use super::rules::{self, ObservedEvent, Rule, RuleContext};
use super::settings::Policy;
use crate::event::{
    Event, Finding, GapReason, Kind, ProcessId, Reason, Severity, Source, Time, Tool,
};
use crate::hash::fingerprint;
use crate::recent::Recent;

/// How long a suspect waits for its cause to be revised, and for the rest of its incident.
const PATIENCE: Duration = Duration::from_secs(1);
/// The waiting suspects are gone through no more often than this.
const REVIEW_PAUSE: Duration = Duration::from_millis(100);
/// How many suspects may wait for one rule, and how many of them may be of one process in one call.
const WAITING_MAX: usize = 2048;
const OF_ONE_PROCESS_MAX: usize = 32;
/// Of one rule at one severity.
const FINDINGS_MAX: u32 = 500;
const INCIDENTS_KEPT: usize = 8192;
const SUBJECTS_NAMED: usize = 3;
const EVIDENCE_MAX: usize = 64;

pub struct Judge {
    policy: Arc<Policy>,
    context: RuleContext,
    benches: Vec<RuleQueue>,
    next_review: Time,
    told: Recent<u64, ()>,
    raised: HashMap<(String, Severity), u32>,
}

/// A rule, with the suspects that wait for it.
struct RuleQueue {
    rule: Box<dyn Rule>,
    waiting: Vec<PendingFinding>,
    /// The subjects that wait, by a fingerprint of their rule, process and call.
    crowds: HashMap<u64, Vec<Arc<str>>>,
    turned_away: u64,
}

impl Judge {
    pub fn new(policy: Arc<Policy>) -> Judge {
        let seat = |rule| RuleQueue {
            rule,
            waiting: Vec::new(),
            crowds: HashMap::default(),
            turned_away: 0,
        };
        Judge {
            benches: rules::all(&policy).into_iter().map(seat).collect(),
            context: RuleContext {
                family: Family::new(),
                listening: Recent::new(256),
                policy: policy.clone(),
            },
            policy,
            next_review: Time::default(),
            told: Recent::new(INCIDENTS_KEPT),
            raised: HashMap::default(),
        }
    }

    pub fn see(&mut self, seq: u64, event: &Event) {
        let deed = Deed::of(event);
        if event.kind == Kind::Finding
            || (event.routine && event.file.is_some() && matches!(deed, Deed::Nothing))
        {
            return;
        }
        let actor = self.context.learn(event);
        let observed = ObservedEvent {
            seq,
            event,
            deed,
            actor: actor.as_ref(),
            context: &self.context,
        };
        for bench in &mut self.benches {
            if event.kind == Kind::CauseUpdate {
                for pending in &mut bench.waiting {
                    pending.revise(event);
                }
            }
            // What the config silences must not crowd out the rest.
            let pending = bench
                .rule
                .check(&observed)
                .map(|matched| observed.to_pending(matched));
            pending
                .into_iter()
                .filter(|it| !self.policy.is_silenced(it))
                .for_each(|pending| bench.admit(pending));
        }
    }

    /// Whether [`Judge::settle`] will have something to do, even if no event comes.
    pub fn is_waiting(&self) -> bool {
        self.benches
            .iter()
            .any(|bench| !bench.waiting.is_empty() || bench.rule.is_waiting())
    }

    /// The findings that are due, now that every event up to `now` has been seen; with [`Time::MAX`], all of them.
    pub fn settle(&mut self, now: Time) -> Vec<Event> {
        if now < self.next_review {
            return Vec::new();
        }
        self.next_review = if now == Time::MAX {
            Time::default()
        } else {
            now + REVIEW_PAUSE
        };
        let mut raised = Vec::new();
        for index in 0..self.benches.len() {
            let bench = &mut self.benches[index];
            for pending in bench.rule.expire(now, &self.context) {
                bench.admit(pending);
            }
            let mut due = bench.take_due(now);
            due.retain_mut(|pending| {
                bench.rule.confirm(pending, &self.context) && self.policy.upholds(pending)
            });
            if let Some(last) = due
                .last()
                .filter(|_| bench.turned_away > 0 && !bench.rule.is_sampled())
            {
                raised.push(overflow(
                    last,
                    std::mem::take(&mut bench.turned_away).into(),
                    "were too many to weigh",
                ));
            }
            due.retain(|pending| self.is_news(pending));
            let mut incidents: Vec<Vec<PendingFinding>> = Vec::new();
            let mut places = HashMap::default();
            for pending in due {
                let place = *places
                    .entry((pending.matched.rule.clone(), scope(&pending)))
                    .or_insert(incidents.len());
                incidents.resize_with(incidents.len().max(place + 1), Vec::new);
                incidents[place].push(pending);
            }
            raised.extend(
                incidents
                    .into_iter()
                    .filter_map(|incident| self.raise(incident)),
            );
        }
        raised.sort_by_key(|event| event.time);
        raised
    }

    /// What one call or tree does over and over is one incident until it has been told of, and then it is old news.
    fn is_news(&mut self, pending: &PendingFinding) -> bool {
        let matched = &pending.matched;
        let (subject, scope) = match (matched.grouping, matched.severity) {
            (Grouping::Subject, _) | (Grouping::SubjectInScope, Severity::Low) => {
                (&*matched.subject, 0)
            }
            (Grouping::SubjectInScope, _) => (&*matched.subject, scope(pending)),
            _ if self
                .told
                .get(&incident(pending, "", scope(pending)))
                .is_some() =>
            {
                return false;
            }
            (Grouping::Scope, _) => return true,
            (Grouping::Branch, _) => (&*matched.subject, 0),
        };
        let key = incident(pending, subject, scope);
        let is_new = self.told.get(&key).is_none();
        self.told.insert(key, ());
        is_new
    }

    fn raise(&mut self, mut matches: Vec<PendingFinding>) -> Option<Event> {
        matches.sort_by_key(|pending| (std::cmp::Reverse(pending.matched.severity), pending.seq));
        for pending in &matches {
            self.told.insert(incident(pending, "", scope(pending)), ());
        }
        let first @ PendingFinding { event, matched, .. } = matches.first()?;
        let count = self
            .raised
            .entry((matched.rule.to_string(), matched.severity))
            .or_default();
        *count += 1;
        if *count > FINDINGS_MAX {
            return (*count == FINDINGS_MAX + 1)
                .then(|| overflow(first, None, "are no longer raised, after 500"));
        }
        let mut events: Vec<_> = matches
            .iter()
            .flat_map(|it| it.matched.earlier_events.iter().copied().chain([it.seq]))
            .collect();
        events.truncate(EVIDENCE_MAX);
        events.sort_unstable();
        events.dedup();
        let finding = Finding {
            rule: matched.rule.to_string(),
            severity: matched.severity,
            summary: sentence(&matches),
            events,
        };
        let named = |tool: &Tool| Tool {
            call: tool.call.clone(),
            name: tool.name.clone(),
            server: tool.server.clone(),
            trust: tool.trust,
            ..Tool::default()
        };
        let (process, file, cause) = (
            event.process.clone(),
            event.file.clone(),
            event.cause.clone(),
        );
        let heart = Event {
            process,
            file,
            cause,
            ..Event::new(event.time, Kind::Finding, Source::Sandtrail)
        };
        Some(heart.with(|detail| {
            (detail.net, detail.dns) = (event.detail().net.clone(), event.detail().dns.clone());
            (detail.tool, detail.finding) =
                (event.detail().tool.as_ref().map(named), Some(finding));
        }))
    }
}

impl RuleQueue {
    fn admit(&mut self, pending: PendingFinding) {
        if self.waiting.len() >= WAITING_MAX {
            return self.turned_away += 1;
        }
        let crowd = self.crowds.entry(crowd(&pending)).or_default();
        if crowd.len() < OF_ONE_PROCESS_MAX && !crowd.contains(&pending.matched.subject) {
            crowd.push(pending.matched.subject.clone());
            self.waiting.push(pending);
        }
    }

    /// Those that have waited long enough, and with them the rest of their incidents.
    fn take_due(&mut self, now: Time) -> Vec<PendingFinding> {
        // A transcript comes late, and can show that what looked like housekeeping was a call's.
        let is_in_doubt = |pending: &PendingFinding| {
            pending.owner().is_some()
                || pending
                    .cause()
                    .is_some_and(|cause| cause.reason == Some(Reason::Pending))
        };
        let is_due = |it: &PendingFinding| {
            it.event.time
                + if is_in_doubt(it) {
                    Reason::PENDING_MAX
                } else {
                    PATIENCE
                }
                <= now
        };
        let scopes: foldhash::HashSet<u64> = self
            .waiting
            .iter()
            .filter(|it| is_due(it))
            .map(scope)
            .collect();
        if scopes.is_empty() {
            return Vec::new();
        }
        let goes = |it: &mut PendingFinding| {
            is_due(it) || (!is_in_doubt(it) && scopes.contains(&scope(it)))
        };
        let mut due: Vec<_> = self.waiting.extract_if(.., goes).collect();
        for cause in due
            .iter_mut()
            .filter_map(|it| it.event.cause.as_mut())
            .filter(|it| it.reason == Some(Reason::Pending))
        {
            Arc::make_mut(cause).reason = Some(Reason::Unexplained);
        }
        self.crowds.clear();
        for it in &self.waiting {
            self.crowds
                .entry(crowd(it))
                .or_default()
                .push(it.matched.subject.clone());
        }
        due
    }
}

fn of_process(id: ProcessId) -> u64 {
    u64::from(id.pid) ^ (id.start_ticks << 22)
}

fn crowd(
    PendingFinding {
        event,
        actor,
        matched,
        ..
    }: &PendingFinding,
) -> u64 {
    let process = actor
        .as_ref()
        .map_or(0, |actor| of_process(actor.id))
        .to_le_bytes();
    fingerprint(&[
        matched.rule.as_bytes(),
        &[matched.severity as u8],
        &process,
        event.call().map_or(b"", |call| call.as_bytes()),
    ])
}

/// The call, the process tree or the server that a suspect belongs to.
fn scope(
    PendingFinding {
        event,
        actor,
        matched,
        ..
    }: &PendingFinding,
) -> u64 {
    match (event.call(), actor, &event.detail().tool) {
        (Some(call), ..) => fingerprint(&[call.as_bytes()]),
        (_, Some(actor), _) => of_process(if matched.grouping == Grouping::Branch {
            actor.branch
        } else {
            actor.tree
        }),
        (_, _, tool) => fingerprint(&[tool
            .as_ref()
            .and_then(|it| it.server.as_deref())
            .unwrap_or_default()
            .as_bytes()]),
    }
}

/// The severity is part of it, so that a small matter cannot hide a greater.
fn incident(PendingFinding { matched, .. }: &PendingFinding, subject: &str, scope: u64) -> u64 {
    fingerprint(&[
        matched.rule.as_bytes(),
        &[matched.severity as u8],
        subject.as_bytes(),
        &scope.to_le_bytes(),
    ])
}

fn sentence(matches: &[PendingFinding]) -> String {
    let mut seen = foldhash::HashSet::default();
    let distinct: Vec<_> = matches
        .iter()
        .filter(|pending| seen.insert(&pending.matched.subject))
        .collect();
    let (mut sentence, mut last_lead) = (String::new(), String::new());
    for pending @ PendingFinding { matched, .. } in distinct.iter().take(SUBJECTS_NAMED) {
        let lead = format!("{} {} ", pending.actor_name(), matched.verb);
        sentence += &match (sentence.is_empty(), lead == last_lead) {
            (true, _) => lead.clone(),
            (_, true) => ", ".into(),
            (_, false) => format!("; {lead}"),
        };
        sentence.extend([&*matched.subject, &matched.remark]);
        last_lead = lead;
    }
    let more = if distinct.len() > SUBJECTS_NAMED {
        ", and more"
    } else {
        ""
    };
    format!(
        "{sentence}{more}. {}",
        matches.first().map_or("", |first| &first.matched.advice)
    )
    .trim_end()
    .to_owned()
}

fn overflow(
    PendingFinding { event, matched, .. }: &PendingFinding,
    count: Option<u64>,
    how: &str,
) -> Event {
    let problem = format!("findings of {} {how}", matched.rule);
    Event::gap(event.time, Source::Sandtrail, GapReason::TableFull, count).because(problem)
}
