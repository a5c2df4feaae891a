//! The report on one sandbox: the data that its HTML and Markdown forms share.

mod answers;
mod diffs;
mod facts;
mod html;
mod json;
mod markdown;
mod questions;
#[cfg(test)]
mod tests;
mod timeline;

use std::sync::Arc;

use anyhow::Result;

use self::facts::ReportFacts;
use super::RunSummary;
use super::calls::{CallDetails, EffectCollector};
use super::changes::{ChangeLine, DiffLine};
use super::contacts::HostActivity;
use super::finding_lines;
use super::findings::TrailFindings;
use super::text::{count, escape, number};
use crate::changes::{WorkspaceFacts, path};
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
    /// `run` looked at the folder, without which lost work cannot be told.
    was_listed: bool,
    /// By call, if they were asked for.
    diffs: foldhash::HashMap<Arc<str>, Vec<DiffLine>>,
    /// How many gaps and changes of health `facts` had no room for.
    problems_left_out: usize,
}

/// Changes that are shown together.
struct ChangeGroup<'a> {
    name: String,
    lines: Vec<&'a ChangeLine>,
    is_outside: bool,
    /// It is one line, however few files it has.
    is_fold: bool,
}

impl SandboxReport {
    pub fn read(reader: &mut TrailReader, policy: Arc<FindingsPolicy>) -> Result<SandboxReport> {
        let trail_findings = TrailFindings::load(reader, policy)?;
        let mut facts = ReportFacts::default();
        let mut collector = EffectCollector::new(reader)?;
        let mut problems = 0_usize;
        let summary = RunSummary::read(reader, |entry| {
            collector.add(entry);
            facts.add(&entry.event);
            if matches!(entry.event.kind, Kind::Gap | Kind::Health) {
                problems += 1;
            }
        })?;
        let mut evidence = Vec::new();
        for (_, finding) in trail_findings.by_severity() {
            evidence.push(finding_lines::evidence(finding, reader, EVIDENCE_SHOWN)?);
        }
        let was_listed = reader.workspace_at_start()?.is_some();
        let header = &reader.header;
        let calls = collector.finish();
        Ok(SandboxReport {
            index_by_id: calls
                .iter()
                .enumerate()
                .map(|(index, call)| (call.id.clone(), index))
                .collect(),
            diffs: foldhash::HashMap::default(),
            was_listed,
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

    /// Why there may be harm that no finding shows.
    fn blind_spots(&self) -> Vec<String> {
        let mut problems = self.trail_findings.coverage_problems.clone();
        if self.is_observed() && !self.was_listed && !self.summary.effects.change_list.is_empty() {
            problems.push("it is not known whether git has what was changed".into());
        }
        problems
    }

    /// An escaped text, in which paths are relative to the working folder or the home folder.
    fn shorten(&self, text: &str) -> String {
        let WorkspaceFacts { root, home, .. } = &self.summary.workspace;
        let mut text = format!(" {text}");
        for (folder, short) in [(root, ""), (home, "~/")] {
            if let Some(folder) = folder.as_ref().filter(|it| !it.is_empty()) {
                text = text.replace(
                    &format!(" {}/", path::display(folder)),
                    &format!(" {short}"),
                );
            }
        }
        escape(&text[1..])
    }

    /// What is outside the working folder, then the user's files by folder, and then the folds.
    fn changes(&self) -> Vec<ChangeGroup<'_>> {
        let list = &self.summary.effects.change_list;
        let mut groups = Vec::new();
        for (lines, is_outside) in [(&list.outside, true), (&list.own, false)] {
            let folder_of =
                |line: &ChangeLine| group_folder(&line.name, if is_outside { 2 } else { 1 });
            let mut lines = Vec::from_iter(lines);
            lines.sort_by_cached_key(|line| folder_of(line));
            for lines in lines.chunk_by(|a, b| folder_of(a) == folder_of(b)) {
                groups.push(ChangeGroup {
                    name: folder_of(lines[0]),
                    lines: lines.to_vec(),
                    is_outside,
                    is_fold: false,
                });
            }
        }
        for fold in &list.folds {
            groups.push(ChangeGroup {
                name: fold.text.clone(),
                lines: fold.lines.iter().collect(),
                is_outside: false,
                is_fold: true,
            });
        }
        groups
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

/// The folder that a path is listed under, at most `depth` levels deep.
fn group_folder(path: &str, depth: usize) -> String {
    let slashes = path.match_indices('/').filter(|(at, _)| *at > 0);
    match slashes.take(depth).last() {
        Some((at, _)) => path[..=at].to_owned(),
        None => String::new(),
    }
}
