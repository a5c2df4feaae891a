//! The report on one sandbox: the data that its HTML and Markdown forms share.

mod answers;
mod facts;
mod html;
mod markdown;
mod questions;
#[cfg(test)]
mod tests;
mod timeline;

use std::sync::Arc;

use anyhow::Result;

use self::facts::ReportFacts;
use super::RunSummary;
use super::calls::{self, CallDetails, EffectCollector};
use super::changes::ChangeKind;
use super::contacts::HostActivity;
use super::finding_lines;
use super::findings::TrailFindings;
use super::text::{count, escape, number};
use crate::event::{Kind, Mode, Time};
use crate::findings::FindingsPolicy;
use crate::trail::TrailReader;

const EVIDENCE_SHOWN: usize = 8;

pub struct SandboxReport {
    host: Arc<str>,
    started: Time,
    summary: RunSummary,
    trail_findings: TrailFindings,
    /// The evidence lines of each finding, highest severity first.
    evidence: Vec<Vec<String>>,
    calls: Vec<CallDetails>,
    /// The index of each call in `calls`.
    index_by_id: foldhash::HashMap<Arc<str>, usize>,
    facts: ReportFacts,
    /// How many gaps and changes of health `facts` had no room for.
    problems_left_out: usize,
}

/// Changed paths that are shown together.
struct ChangedFolder {
    name: String,
    files: Vec<(ChangeKind, String, Option<Arc<str>>)>,
}

impl SandboxReport {
    pub fn read(reader: &mut TrailReader, policy: Arc<FindingsPolicy>) -> Result<SandboxReport> {
        let trail_findings = TrailFindings::load(reader, policy)?;
        let mut facts = ReportFacts::default();
        let mut collector = EffectCollector::new(calls::read(reader)?);
        let mut problems = 0_usize;
        let summary = RunSummary::read(reader, |event| {
            collector.add(event);
            facts.add(event);
            if matches!(event.kind, Kind::Gap | Kind::Health) {
                problems += 1;
            }
        })?;
        let mut evidence = Vec::new();
        for (_, finding) in trail_findings.by_severity() {
            evidence.push(finding_lines::evidence(finding, reader, EVIDENCE_SHOWN)?);
        }
        let header = &reader.header;
        let EffectCollector {
            calls, index_by_id, ..
        } = collector;
        Ok(SandboxReport {
            index_by_id,
            host: header.host.clone(),
            started: Time(header.started),
            summary,
            trail_findings,
            evidence,
            calls,
            problems_left_out: problems.saturating_sub(facts.problems.len()),
            facts,
        })
    }

    fn is_observed(&self) -> bool {
        self.summary.mode != Some(Mode::Logs)
    }

    /// An escaped path, relative to the working folder or the home folder where possible.
    fn short_path(&self, path: &str) -> String {
        escape(
            self.facts
                .paths
                .portable_path(path)
                .trim_start_matches("./"),
        )
    }

    /// The changed paths, grouped by folder, starting with the working folder.
    fn changes(&self) -> Vec<ChangedFolder> {
        let mut files = Vec::new();
        for change in [
            ChangeKind::Created,
            ChangeKind::Changed,
            ChangeKind::Placed,
            ChangeKind::Deleted,
        ] {
            for path in self.summary.effects.changes.paths_with(&[change]) {
                let call = self.facts.last_changed_by.get(&*path).cloned();
                files.push((change, self.short_path(&path), call));
            }
        }
        files.sort_by_cached_key(|(_, path, _)| {
            (is_outside(path), group_folder(path), path.clone())
        });
        let groups = files.chunk_by(|(_, a, _), (_, b, _)| group_folder(a) == group_folder(b));
        groups
            .map(|files| ChangedFolder {
                name: group_folder(&files[0].1),
                files: files.to_vec(),
            })
            .collect()
    }

    /// A sentence to show if later hosts may have been left out.
    fn host_limit_note(&self) -> Option<String> {
        if self.facts.contacts.hosts().count() < facts::HOSTS_MAX {
            return None;
        }
        let kept = number(facts::HOSTS_MAX as u64);
        Some(format!(
            "Only the first {kept} names and addresses are counted"
        ))
    }

    /// Hosts in the order of first contact. A DNS name is listed only if no connection followed.
    fn hosts(&self) -> Vec<(&str, &HostActivity)> {
        let all = || {
            self.facts
                .contacts
                .hosts()
                .filter(|host| !host.is_name_server)
                .take(facts::HOSTS_MAX)
        };
        let reached: foldhash::HashSet<_> = all()
            .filter_map(|host| Some(host.name.rsplit_once(':')?.0))
            .collect();
        let mut hosts: Vec<_> = all().map(|host| (&*host.name, host)).collect();
        hosts.retain(|(name, host)| host.attempts() > 0 || !reached.contains(name));
        hosts.sort_by_key(|(name, host)| (name.starts_with(['/', '@']), host.first));
        hosts
    }

    /// As in "4 tool calls", "7 programs" and "1,776 events".
    fn totals(&self) -> Vec<String> {
        let RunSummary {
            calls,
            programs,
            events,
            requests,
            ..
        } = self.summary;
        let counts = [
            (requests, "model request"),
            (calls, "tool call"),
            (programs, "program"),
            (events, "event"),
        ];
        let mut totals = vec![super::text::duration(self.facts.ended.since(self.started))];
        for (total, noun) in counts {
            if total > 0 {
                totals.push(count(total, noun));
            }
        }
        totals
    }
}

fn verb(change: ChangeKind) -> &'static str {
    match change {
        ChangeKind::Created => "created",
        ChangeKind::Changed => "changed",
        ChangeKind::Placed => "wrote",
        ChangeKind::Deleted => "deleted",
    }
}

/// The folder that a path is listed under: one level deep in the working folder, two outside it.
fn group_folder(path: &str) -> String {
    let depth = if is_outside(path) { 2 } else { 1 };
    let slashes = path.match_indices('/').filter(|(at, _)| *at > 0);
    match slashes.take(depth).last() {
        Some((at, _)) => path[..=at].to_owned(),
        None => String::new(),
    }
}

fn is_outside(short_path: &str) -> bool {
    ["/", "~/", "../"]
        .iter()
        .any(|lead| short_path.starts_with(lead))
}
