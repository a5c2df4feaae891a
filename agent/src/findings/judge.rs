//! From a trail's events, in the order in which they are stored, to its findings.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::charge::{Incident, Suspect};
use super::deed::Deed;
use super::family::Family;
use super::rules::{self, Context, Rule, Sight};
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
    context: Context,
    benches: Vec<Bench>,
    next_review: Time,
    told: Recent<u64, ()>,
    raised: HashMap<(String, Severity), u32>,
}

/// A rule, with the suspects that wait for it.
struct Bench {
    rule: Box<dyn Rule>,
    waiting: Vec<Suspect>,
    /// The subjects that wait, by a fingerprint of their rule, process and call.
    crowds: HashMap<u64, Vec<Arc<str>>>,
    turned_away: u64,
}

impl Judge {
    pub fn new(policy: Arc<Policy>) -> Judge {
        let seat = |rule| Bench {
            rule,
            waiting: Vec::new(),
            crowds: HashMap::default(),
            turned_away: 0,
        };
        Judge {
            benches: rules::all(&policy).into_iter().map(seat).collect(),
            context: Context {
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
        let sight = Sight {
            seq,
            event,
            deed,
            actor: actor.as_ref(),
            context: &self.context,
        };
        for bench in &mut self.benches {
            if event.kind == Kind::CauseUpdate {
                for suspect in &mut bench.waiting {
                    suspect.revise(event);
                }
            }
            // What the config silences must not crowd out the rest.
            let suspect = bench.rule.see(&sight).map(|charge| sight.suspect(charge));
            suspect
                .into_iter()
                .filter(|it| !self.policy.silences(it))
                .for_each(|suspect| bench.admit(suspect));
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
            for suspect in bench.rule.expire(now, &self.context) {
                bench.admit(suspect);
            }
            let mut due = bench.take_due(now);
            due.retain_mut(|suspect| {
                bench.rule.confirm(suspect, &self.context) && self.policy.upholds(suspect)
            });
            if let Some(last) = due
                .last()
                .filter(|_| bench.turned_away > 0 && !bench.rule.is_a_sample())
            {
                raised.push(overflow(
                    last,
                    std::mem::take(&mut bench.turned_away).into(),
                    "were too many to weigh",
                ));
            }
            due.retain(|suspect| self.is_news(suspect));
            let mut incidents: Vec<Vec<Suspect>> = Vec::new();
            let mut places = HashMap::default();
            for suspect in due {
                let place = *places
                    .entry((suspect.charge.rule.clone(), scope(&suspect)))
                    .or_insert(incidents.len());
                incidents.resize_with(incidents.len().max(place + 1), Vec::new);
                incidents[place].push(suspect);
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
    fn is_news(&mut self, suspect: &Suspect) -> bool {
        let charge = &suspect.charge;
        let (subject, scope) = match (charge.incident, charge.severity) {
            (Incident::Subject, _) | (Incident::SubjectInScope, Severity::Low) => {
                (&*charge.subject, 0)
            }
            (Incident::SubjectInScope, _) => (&*charge.subject, scope(suspect)),
            _ if self
                .told
                .get(&incident(suspect, "", scope(suspect)))
                .is_some() =>
            {
                return false;
            }
            (Incident::Scope, _) => return true,
            (Incident::Branch, _) => (&*charge.subject, 0),
        };
        let key = incident(suspect, subject, scope);
        let is_new = self.told.get(&key).is_none();
        self.told.insert(key, ());
        is_new
    }

    fn raise(&mut self, mut suspects: Vec<Suspect>) -> Option<Event> {
        suspects.sort_by_key(|suspect| (std::cmp::Reverse(suspect.charge.severity), suspect.seq));
        for suspect in &suspects {
            self.told.insert(incident(suspect, "", scope(suspect)), ());
        }
        let first @ Suspect { event, charge, .. } = suspects.first()?;
        let count = self
            .raised
            .entry((charge.rule.to_string(), charge.severity))
            .or_default();
        *count += 1;
        if *count > FINDINGS_MAX {
            return (*count == FINDINGS_MAX + 1)
                .then(|| overflow(first, None, "are no longer raised, after 500"));
        }
        let mut events: Vec<_> = suspects
            .iter()
            .flat_map(|it| it.charge.earlier.iter().copied().chain([it.seq]))
            .collect();
        events.truncate(EVIDENCE_MAX);
        events.sort_unstable();
        events.dedup();
        let finding = Finding {
            rule: charge.rule.to_string(),
            severity: charge.severity,
            summary: sentence(&suspects),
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

impl Bench {
    fn admit(&mut self, suspect: Suspect) {
        if self.waiting.len() >= WAITING_MAX {
            return self.turned_away += 1;
        }
        let crowd = self.crowds.entry(crowd(&suspect)).or_default();
        if crowd.len() < OF_ONE_PROCESS_MAX && !crowd.contains(&suspect.charge.subject) {
            crowd.push(suspect.charge.subject.clone());
            self.waiting.push(suspect);
        }
    }

    /// Those that have waited long enough, and with them the rest of their incidents.
    fn take_due(&mut self, now: Time) -> Vec<Suspect> {
        // A transcript comes late, and can show that what looked like housekeeping was a call's.
        let is_in_doubt = |suspect: &Suspect| {
            suspect.owner().is_some()
                || suspect
                    .cause()
                    .is_some_and(|cause| cause.reason == Some(Reason::Pending))
        };
        let is_due = |it: &Suspect| {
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
        let goes =
            |it: &mut Suspect| is_due(it) || (!is_in_doubt(it) && scopes.contains(&scope(it)));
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
                .push(it.charge.subject.clone());
        }
        due
    }
}

fn of_process(id: ProcessId) -> u64 {
    u64::from(id.pid) ^ (id.start_ticks << 22)
}

fn crowd(
    Suspect {
        event,
        actor,
        charge,
        ..
    }: &Suspect,
) -> u64 {
    let process = actor
        .as_ref()
        .map_or(0, |actor| of_process(actor.id))
        .to_le_bytes();
    fingerprint(&[
        charge.rule.as_bytes(),
        &[charge.severity as u8],
        &process,
        event.call().map_or(b"", |call| call.as_bytes()),
    ])
}

/// The call, the process tree or the server that a suspect belongs to.
fn scope(
    Suspect {
        event,
        actor,
        charge,
        ..
    }: &Suspect,
) -> u64 {
    match (event.call(), actor, &event.detail().tool) {
        (Some(call), ..) => fingerprint(&[call.as_bytes()]),
        (_, Some(actor), _) => of_process(if charge.incident == Incident::Branch {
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
fn incident(Suspect { charge, .. }: &Suspect, subject: &str, scope: u64) -> u64 {
    fingerprint(&[
        charge.rule.as_bytes(),
        &[charge.severity as u8],
        subject.as_bytes(),
        &scope.to_le_bytes(),
    ])
}

fn sentence(suspects: &[Suspect]) -> String {
    let mut seen = foldhash::HashSet::default();
    let distinct: Vec<_> = suspects
        .iter()
        .filter(|suspect| seen.insert(&suspect.charge.subject))
        .collect();
    let (mut sentence, mut last_lead) = (String::new(), String::new());
    for suspect @ Suspect { charge, .. } in distinct.iter().take(SUBJECTS_NAMED) {
        let lead = format!("{} {} ", suspect.who(), charge.verb);
        sentence += &match (sentence.is_empty(), lead == last_lead) {
            (true, _) => lead.clone(),
            (_, true) => ", ".into(),
            (_, false) => format!("; {lead}"),
        };
        sentence.extend([&*charge.subject, &charge.remark]);
        last_lead = lead;
    }
    let more = if distinct.len() > SUBJECTS_NAMED {
        ", and more"
    } else {
        ""
    };
    format!(
        "{sentence}{more}. {}",
        suspects.first().map_or("", |first| &first.charge.advice)
    )
    .trim_end()
    .to_owned()
}

fn overflow(Suspect { event, charge, .. }: &Suspect, count: Option<u64>, how: &str) -> Event {
    let problem = format!("findings of {} {how}", charge.rule);
    Event::gap(event.time, Source::Sandtrail, GapReason::TableFull, count).because(problem)
}
