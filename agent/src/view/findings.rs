//! Loads a trail's findings, or runs the rules again, and decides the status of `--fail-on`.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::Result;

use super::completeness::{COVERAGE_KINDS, coverage_problems};
use super::text::number;
use crate::event::{self, Entry, Event, Finding, Kind, Severity, Time, name_of};
use crate::findings::{BASELINE_RULES, FindingsPolicy, RuleEngine};
use crate::trail::TrailReader;

/// The exit status when something was found.
pub const EXIT_FOUND: u8 = 3;
/// The exit status when nothing was found, but the trail is incomplete.
pub const EXIT_INCOMPLETE: u8 = 4;

/// A trail's findings, and the reasons why there could be more.
pub struct TrailFindings {
    /// In the order in which they were raised.
    pub entries: Vec<Entry>,
    /// Why the trail may be incomplete.
    pub coverage_problems: Vec<String>,
}

impl TrailFindings {
    /// The findings that were raised while the trail was recorded.
    pub fn stored(reader: &mut TrailReader) -> Result<TrailFindings> {
        Ok(TrailFindings {
            coverage_problems: read_coverage_problems(reader)?,
            entries: reader.landmarks_of(&[Kind::Finding])?,
        })
    }

    /// The stored findings or, if the trail was made without rules, those of running them now.
    pub fn load(reader: &mut TrailReader, policy: Arc<FindingsPolicy>) -> Result<TrailFindings> {
        if reader.header.has_findings {
            TrailFindings::stored(reader)
        } else {
            TrailFindings::rerun(reader, policy)
        }
    }

    /// Runs the rules over a trail. The trail is not changed; the findings are numbered from its
    /// end.
    pub fn rerun(reader: &mut TrailReader, policy: Arc<FindingsPolicy>) -> Result<TrailFindings> {
        let mut engine = RuleEngine::new(policy);
        let mut raised = Vec::new();
        let mut now = Time::default();
        let mut last = 0;
        reader.for_each_as_stored(|Entry { seq, event, .. }| {
            now = now.max(event.time);
            last = seq;
            raised.extend(engine.flush(now));
            engine.observe(seq, &event);
            // The baseline is not available here, so its stored findings are kept.
            if let Some(finding) = &event.detail().finding
                && BASELINE_RULES.contains(&&*finding.rule)
            {
                raised.push(event);
            }
        })?;
        raised.extend(engine.flush(Time::MAX));
        let host = reader.header.host.clone();
        let sandbox = Arc::new(reader.header.sandbox.clone());
        let entry = |(event, seq)| Entry {
            v: event::VERSION,
            seq,
            host: host.clone(),
            sandbox: sandbox.clone(),
            event,
        };
        let (entries, gaps): (Vec<_>, Vec<_>) = raised
            .into_iter()
            .zip(last + 1..)
            .map(entry)
            .partition(|entry| entry.event.kind == Kind::Finding);
        Ok(TrailFindings {
            entries,
            coverage_problems: coverage_problems(
                &[reader.landmarks_of(&COVERAGE_KINDS)?, gaps].concat(),
                reader.is_live(),
            ),
        })
    }

    /// The findings, highest severity first.
    pub fn by_severity(&self) -> Vec<(&Event, &Finding)> {
        let each = self
            .entries
            .iter()
            .filter_map(|entry| Some((&entry.event, entry.event.detail().finding.as_ref()?)));
        let mut all: Vec<_> = each.collect();
        all.sort_by_key(|(event, finding)| (Reverse(finding.severity), event.time));
        all
    }

    pub fn has_at_least(&self, level: Severity) -> bool {
        self.by_severity()
            .first()
            .is_some_and(|(_, highest)| highest.severity >= level)
    }

    /// As in "1 high, 2 low".
    pub fn severity_counts(&self) -> String {
        let all = self.by_severity();
        let groups = all.chunk_by(|(_, a), (_, b)| a.severity == b.severity);
        groups
            .map(|it| format!("{} {}", number(it.len() as u64), name_of(&it[0].1.severity)))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Returns the exit status for `--fail-on`, and explains a failure on stderr.
    pub fn exit_status(&self, level: Severity) -> u8 {
        if self.has_at_least(level) {
            log::error!(
                "failing, since there are findings of {} severity or above: {}",
                name_of(&level),
                self.severity_counts()
            );
            return EXIT_FOUND;
        }
        fail_if_incomplete(&self.coverage_problems)
    }
}

/// The exit status of a check that found nothing.
pub fn fail_if_incomplete(problems: &[String]) -> u8 {
    if problems.is_empty() {
        return 0;
    }
    log::error!(
        "failing, since something could have gone unseen: {}",
        problems.join("; ")
    );
    EXIT_INCOMPLETE
}

/// The reasons why a trail may be incomplete.
pub fn read_coverage_problems(reader: &mut TrailReader) -> Result<Vec<String>> {
    let is_live = reader.is_live();
    Ok(coverage_problems(
        &reader.landmarks_of(&COVERAGE_KINDS)?,
        is_live,
    ))
}
