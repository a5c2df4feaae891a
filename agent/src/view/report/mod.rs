//! What a person wants to know of a sandbox in one minute, gathered in one pass.

mod answers;
mod facts;
mod html;
mod markdown;
mod timeline;

use std::sync::Arc;

use anyhow::Result;

use self::facts::{HostActivity, ReportFacts};
use super::Summary;
use super::calls::{self, CallDetails, EffectCollector};
use super::changes::ChangeKind;
use super::findings::{self, Verdict};
use super::text::{count, inert, number};
use crate::event::{Mode, Time};
use crate::findings::Policy;
use crate::trail::Reader;

const EVIDENCE_SHOWN: usize = 8;

pub struct Report {
    host: Arc<str>,
    started: Time,
    summary: Summary,
    verdict: Verdict,
    /// For each finding, by severity.
    evidence: Vec<Vec<String>>,
    calls: Vec<CallDetails>,
    /// Where each is among those.
    index_by_id: foldhash::HashMap<Arc<str>, usize>,
    facts: ReportFacts,
}

/// Changed paths that are shown together.
struct ChangedFolder {
    name: String,
    files: Vec<(ChangeKind, String, Option<Arc<str>>)>,
}

impl Report {
    pub fn of(reader: &mut Reader, policy: Arc<Policy>) -> Result<Report> {
        let (verdict, mut facts) = (Verdict::of(reader, policy)?, ReportFacts::default());
        let mut collector = EffectCollector::new(calls::list(reader)?);
        let summary = Summary::of(reader, |event| {
            collector.add(event);
            facts.add(event);
        })?;
        let evidence = verdict
            .by_severity()
            .into_iter()
            .map(|(_, it)| findings::evidence(it, reader, EVIDENCE_SHOWN));
        let (evidence, about) = (evidence.collect::<Result<_>>()?, &reader.about);
        let EffectCollector {
            calls, index_by_id, ..
        } = collector;
        Ok(Report {
            index_by_id,
            host: about.host.clone(),
            started: Time(about.started),
            summary,
            verdict,
            evidence,
            calls,
            facts,
        })
    }

    fn is_observed(&self) -> bool {
        self.summary.mode != Some(Mode::Logs)
    }

    /// A path from the sandbox's working folder or its home, and safe to show.
    fn short(&self, path: &str) -> String {
        inert(
            self.facts
                .paths
                .portable_path(path)
                .trim_start_matches("./"),
        )
    }

    /// By the folder that they are in, the working folder's own first.
    fn changes(&self) -> Vec<ChangedFolder> {
        let mut files = Vec::new();
        for change in [
            ChangeKind::Created,
            ChangeKind::Changed,
            ChangeKind::Placed,
            ChangeKind::Deleted,
        ] {
            let paths = self
                .summary
                .effects
                .changes
                .paths_with(&[change])
                .into_iter();
            files.extend(paths.map(|path| {
                (
                    change,
                    self.short(&path),
                    self.facts.last_changed_by.get(&*path).cloned(),
                )
            }));
        }
        let folder = |path: &str| {
            let depth = if is_outside(path) { 2 } else { 1 };
            path.match_indices('/')
                .filter(|(at, _)| *at > 0)
                .take(depth)
                .last()
                .map_or("", |(at, _)| &path[..=at])
                .to_owned()
        };
        files.sort_by_cached_key(|(_, path, _)| (is_outside(path), folder(path), path.clone()));
        let groups = files.chunk_by(|(_, a, _), (_, b, _)| folder(a) == folder(b));
        groups
            .map(|files| ChangedFolder {
                name: folder(&files[0].1),
                files: files.to_vec(),
            })
            .collect()
    }

    /// In the order in which they were first tried. A name that was looked up counts only if it led nowhere.
    fn hosts(&self) -> Vec<(&str, &HostActivity)> {
        let reached: foldhash::HashSet<_> = self
            .facts
            .hosts
            .keys()
            .filter_map(|it| Some(it.rsplit_once(':')?.0))
            .collect();
        let mut hosts: Vec<_> = self
            .facts
            .hosts
            .iter()
            .map(|(name, host)| (&**name, host))
            .collect();
        hosts
            .retain(|(name, host)| host.connections + host.failures > 0 || !reached.contains(name));
        hosts.sort_by_key(|(name, host)| (name.starts_with(['/', '@']), host.first));
        hosts
    }

    /// Each question, with its answer and a line more.
    fn answers(&self) -> [[String; 3]; 3] {
        let unseen = || {
            (
                "Not observed".to_owned(),
                "only logs and tool calls were recorded".to_owned(),
            )
        };
        let or_nothing = |len: usize, noun: &str, nothing: &str| {
            if len == 0 {
                nothing.to_owned()
            } else {
                count(len as u64, noun)
            }
        };
        let listed = |parts: &[(usize, &str)]| {
            let words = parts
                .iter()
                .filter(|(len, _)| *len > 0)
                .map(|(len, word)| format!("{} {word}", number(*len as u64)));
            words.collect::<Vec<_>>().join(", ")
        };
        let (effects, hosts) = (&self.summary.effects, self.hosts());
        let with = |kinds: &[ChangeKind]| effects.changes.paths_with(kinds).len();
        let kinds = [
            (with(&[ChangeKind::Created]), "created"),
            (with(&[ChangeKind::Changed, ChangeKind::Placed]), "written"),
            (with(&[ChangeKind::Deleted]), "deleted"),
        ];
        let at_least = if effects.truncated { "At least " } else { "" };
        let changed = (
            at_least.to_owned() + &or_nothing(effects.changes.len(), "file", "Nothing"),
            listed(&kinds),
        );
        let reached = hosts
            .iter()
            .filter(|(_, host)| host.connections > 0)
            .count();
        let connected = (
            or_nothing(hosts.len(), "address", "Nowhere"),
            listed(&[(reached, "reached"), (hosts.len() - reached, "only tried")]),
        );
        let doubt = self
            .verdict
            .doubts
            .first()
            .map(|doubt| format!("but {doubt}"));
        let remarks: Vec<_> = Some(self.verdict.tally())
            .filter(|tally| !tally.is_empty())
            .into_iter()
            .chain(doubt)
            .collect();
        let found = (
            or_nothing(self.verdict.entries.len(), "finding", "Nothing was found"),
            remarks.join("; "),
        );
        [
            (
                "What did it change?",
                if self.is_observed() {
                    changed
                } else {
                    unseen()
                },
            ),
            (
                "Where did it connect?",
                if self.is_observed() || !hosts.is_empty() {
                    connected
                } else {
                    unseen()
                },
            ),
            ("Did it do anything it should not have?", found),
        ]
        .map(|(question, (answer, more))| [question.to_owned(), answer, more])
    }

    /// As in "4 tool calls", "7 programs" and "1,776 events".
    fn totals(&self) -> Vec<String> {
        let Summary {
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
        let took = super::text::duration(self.facts.ended.since(self.started));
        [took]
            .into_iter()
            .chain(
                counts
                    .into_iter()
                    .filter(|(len, _)| *len > 0)
                    .map(|(len, noun)| count(len, noun)),
            )
            .collect()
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

fn is_outside(short_path: &str) -> bool {
    ["/", "~/", "../"]
        .iter()
        .any(|lead| short_path.starts_with(lead))
}
