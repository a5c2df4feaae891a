//! The top of the HTML report: the three answers, then findings, changes and connections.

use std::sync::Arc;

use maud::{Markup, html};

use super::{ChangedFolder, SandboxReport, verb};
use crate::event::name_of;
use crate::view::changes::ChangeKind;
use crate::view::text::{and_more, clip, clip_middle, count, escape};

const FINDINGS_MAX: usize = 500;
const FOLDERS_MAX: usize = 200;
/// For all folders together.
const FILES_MAX: usize = 10_000;
/// A folder with no more files than this is not folded away.
const UNFOLDED_MAX: usize = 5;
const TEXT_WIDTH: usize = 400;

impl SandboxReport {
    pub(super) fn answers_in_html(&self) -> Markup {
        let highest = self
            .trail_findings
            .by_severity()
            .first()
            .map(|(_, finding)| name_of(&finding.severity));
        let tone = match highest {
            Some(severity) => severity,
            None if self.trail_findings.coverage_problems.is_empty() => "clear".into(),
            None => "low".into(),
        };
        let sections = [("changes", ""), ("hosts", ""), ("findings", &tone)];
        let answers = self.answers();
        html! {
            nav.answers aria-label="The three answers" {
                @for ([question, answer, more], (id, tone)) in answers.iter().zip(sections) {
                    a.(tone) href={ "#" (id) }
                    { span { (question) } strong { (answer) } span { (more) } }
                }
            }
            (self.findings())
            div.pair { (self.changed_files()) (self.connections()) }
        }
    }

    fn findings(&self) -> Markup {
        let findings: Vec<_> = self
            .trail_findings
            .by_severity()
            .into_iter()
            .zip(&self.evidence)
            .collect();
        html! {
            section #findings hidden[findings.is_empty()] {
                h2 { "Findings" }
                ul.rows {
                    (first_items(&findings, FINDINGS_MAX, |((event, finding), evidence)| html! {
                        li.item { details {
                            summary {
                                span.badge.(name_of(&finding.severity)) {
                                    (name_of(&finding.severity))
                                }
                                span.grow {
                                    b { (escape(&finding.rule)) }
                                    " " (clip(&escape(&finding.summary), 4 * TEXT_WIDTH))
                                }
                                (self.clock(event.time))
                            }
                            dl {
                                @if let Some(call) = event.call() {
                                    dt { "call" } dd { (self.link(call)) }
                                }
                                dt { "evidence" }
                                dd {
                                    ul {
                                        @for line in *evidence {
                                            li { code { (clip_middle(line, TEXT_WIDTH)) } }
                                        }
                                    }
                                }
                            }
                        } }
                    }))
                }
            }
        }
    }

    fn changed_files(&self) -> Markup {
        let folders = self.changes();
        let limit = FILES_MAX / folders.len().clamp(1, FOLDERS_MAX);
        let file = |(change, path, call): &(ChangeKind, String, Option<Arc<str>>)| {
            html! {
                li.item {
                    span.verb.(verb(*change)) { (verb(*change)) }
                    code.grow { (clip_middle(path, TEXT_WIDTH)) }
                    @if let Some(call) = call { (self.link(call)) }
                }
            }
        };
        let folder = |ChangedFolder { name, files }: &ChangedFolder| {
            html! {
                @if files.len() <= UNFOLDED_MAX || (name.is_empty() && files.len() <= 3 * UNFOLDED_MAX) {
                    (first_items(files, usize::MAX, file))
                } @else {
                    li.group { details {
                        summary {
                            code.grow {
                                @if name.is_empty() {
                                    "./"
                                } @else {
                                    (clip_middle(name, TEXT_WIDTH))
                                }
                            }
                            span.quiet { (count(files.len() as u64, "file")) }
                        }
                        ul.rows { (first_items(files, limit, file)) }
                    } }
                }
            }
        };
        html! {
            section #changes {
                h2 { "Changes" }
                @if folders.is_empty() {
                    p.empty {
                        @if self.is_observed() {
                            "It changed no files."
                        } @else {
                            "Files were not observed."
                        }
                    }
                }
                ul.rows.scrolls { (first_items(&folders, FOLDERS_MAX, folder)) }
            }
        }
    }

    fn connections(&self) -> Markup {
        let hosts = self.hosts();
        html! {
            section #hosts {
                h2 { "Connections" }
                @if hosts.is_empty() {
                    p.empty {
                        @if self.is_observed() {
                            "It made no connections."
                        } @else {
                            "Connections were not observed."
                        }
                    }
                }
                @if let Some(note) = self.host_limit_note() { p.quiet { (note) "." } }
                ul.rows.scrolls {
                    @for (name, host) in hosts {
                        li.item {
                            span.grow {
                                code { (clip_middle(&escape(name), TEXT_WIDTH)) }
                                br; span.quiet.warn[host.failures + host.denials() > 0] { (host.outcome()) }
                            }
                            @if let Some(owner) = &host.owner {
                                span.quiet { (escape(owner)) " itself" }
                            }
                            @for call in &host.calls { (self.link(call)) }
                        }
                    }
                }
            }
        }
    }
}

/// Renders the first `limit` items, and says how many more there are.
fn first_items<T>(items: &[T], limit: usize, each: impl Fn(&T) -> Markup) -> Markup {
    html! {
        @for item in items.iter().take(limit) { (each(item)) }
        @if items.len() > limit { li.quiet { (and_more(items.len() - limit)) } }
    }
}
