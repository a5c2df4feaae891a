//! Groups confirmed matches into incidents, and builds one finding for each.

use foldhash::{HashMap, HashSet};

use super::rule_match::{Grouping, PendingFinding};
use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Finding, Kind, Severity, Source, Tool};
use crate::hash::fingerprint;

/// An incident that is forgotten is only reported again.
const INCIDENTS_KEPT: usize = 8192;
const SUBJECTS_NAMED: usize = 3;
/// How many events a finding cites. The others are still in the trail.
const EVIDENCE_MAX: usize = 64;

const ANY_SUBJECT: &str = "";
const ANY_SCOPE: u64 = 0;

/// The incidents already reported, so that repeating one raises no second finding.
pub struct ReportedIncidents(BoundedCache<u64, ()>);

impl ReportedIncidents {
    pub fn new() -> ReportedIncidents {
        ReportedIncidents(BoundedCache::new(INCIDENTS_KEPT))
    }

    /// Records a match's subject, and returns whether the match is new.
    pub fn insert_subject(&mut self, pending: &PendingFinding) -> bool {
        let scope = match (pending.matched.grouping, pending.matched.severity) {
            (Grouping::Subject, _) | (Grouping::SubjectInScope, Severity::Low) => ANY_SCOPE,
            (Grouping::SubjectInScope, _) => pending.scope(),
            (Grouping::Scope, _) => return !self.contains_scope(pending),
            (Grouping::Branch, _) if self.contains_scope(pending) => return false,
            (Grouping::Branch, _) => ANY_SCOPE,
        };
        let key = incident_key(pending, &pending.matched.subject, scope);
        let is_new = self.0.get(&key).is_none();
        self.0.insert(key, ());
        is_new
    }

    /// Records that a finding was raised for a match's call or process tree.
    pub fn insert_scope(&mut self, pending: &PendingFinding) {
        self.0
            .insert(incident_key(pending, ANY_SUBJECT, pending.scope()), ());
    }

    fn contains_scope(&self, pending: &PendingFinding) -> bool {
        let key = incident_key(pending, ANY_SUBJECT, pending.scope());
        self.0.get(&key).is_some()
    }
}

/// The key includes the severity, so that a low finding cannot suppress a high one.
fn incident_key(pending: &PendingFinding, subject: &str, scope: u64) -> u64 {
    fingerprint(&[
        pending.matched.rule.as_bytes(),
        &[pending.matched.severity as u8],
        subject.as_bytes(),
        &scope.to_le_bytes(),
    ])
}

/// Groups matches by rule and scope, in order of first appearance.
pub fn group(matches: Vec<PendingFinding>) -> Vec<Vec<PendingFinding>> {
    let mut incidents: Vec<Vec<PendingFinding>> = Vec::new();
    let mut indexes = HashMap::default();
    for pending in matches {
        let key = (pending.matched.rule.clone(), pending.scope());
        let index = *indexes.entry(key).or_insert(incidents.len());
        match incidents.get_mut(index) {
            Some(incident) => incident.push(pending),
            None => incidents.push(vec![pending]),
        }
    }
    incidents
}

/// Builds an incident's finding. The first match gives it its time, severity and cause.
pub fn to_finding(matches: &[PendingFinding]) -> Option<Event> {
    let PendingFinding { event, matched, .. } = matches.first()?;
    let finding = Finding {
        rule: matched.rule.to_string(),
        severity: matched.severity,
        summary: summary(matches, &matched.advice),
        events: evidence(matches),
    };
    let tool = event.detail().tool.as_ref().map(|tool| Tool {
        call: tool.call.clone(),
        name: tool.name.clone(),
        server: tool.server.clone(),
        trust: tool.trust,
        ..Tool::default()
    });
    let base = Event {
        process: event.process.clone(),
        file: event.file.clone(),
        cause: event.cause.clone(),
        ..Event::new(event.time, Kind::Finding, Source::Sandtrail)
    };
    Some(base.with(|detail| {
        detail.net = event.detail().net.clone();
        detail.dns = event.detail().dns.clone();
        detail.tool = tool;
        detail.finding = Some(finding);
    }))
}

fn evidence(matches: &[PendingFinding]) -> Vec<u64> {
    let mut events = Vec::new();
    for pending in matches {
        events.extend(&pending.matched.earlier_events);
        events.push(pending.seq);
    }
    events.truncate(EVIDENCE_MAX);
    events.sort_unstable();
    events.dedup();
    events
}

/// For example: "cat read /a, /b; sh wrote /c, and more. Advice."
fn summary(matches: &[PendingFinding], advice: &str) -> String {
    let mut seen = HashSet::default();
    let distinct: Vec<_> = matches
        .iter()
        .filter(|pending| seen.insert(&pending.matched.subject))
        .collect();
    let mut text = String::new();
    let mut last_prefix = String::new();
    for pending in distinct.iter().take(SUBJECTS_NAMED) {
        let prefix = format!("{} {} ", pending.actor_name(), pending.matched.verb);
        if text.is_empty() {
            text += &prefix;
        } else if prefix == last_prefix {
            text += ", ";
        } else {
            text += &format!("; {prefix}");
        }
        text += &pending.matched.subject;
        text += &pending.route();
        text += &pending.matched.remark;
        last_prefix = prefix;
    }
    if distinct.len() > SUBJECTS_NAMED {
        text += ", and more";
    }
    format!("{text}. {advice}").trim_end().to_owned()
}
