//! The top of the HTML report: the three answers, then findings, changes and connections.

use maud::{Markup, html};

use super::{ChangeGroup, SandboxReport};
use crate::event::name_of;
use crate::view::changes::ChangeLine;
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
            None if self.blind_spots().is_empty() => "clear".into(),
            None => "low".into(),
        };
        let sections = [("findings", &*tone), ("changes", ""), ("hosts", "")];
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
                                    " " (clip(&self.shorten(&finding.summary), 4 * TEXT_WIDTH))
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
                                            li { code { (clip_middle(&self.shorten(line), TEXT_WIDTH)) } }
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
        let file = |line: &ChangeLine, is_outside: bool| {
            html! {
                li.item {
                    span.verb.(line.verb) { (line.verb) }
                    code.grow { (clip_middle(&escape(&line.text()), TEXT_WIDTH)) }
                    @if is_outside { span.badge.medium { "outside" } }
                    @for call in line.calls.iter().rev().take(2).rev() { (self.link(call)) }
                }
            }
        };
        let folder = |ChangeGroup {
                          name,
                          lines,
                          is_outside,
                          is_fold,
                      }: &ChangeGroup| {
            let unfolded_max = if name.is_empty() {
                3 * UNFOLDED_MAX
            } else {
                UNFOLDED_MAX
            };
            let files = lines.iter().map(|line| line.files as u64).sum();
            html! {
                @if !is_fold && lines.len() <= unfolded_max {
                    (first_items(lines, usize::MAX, |line| file(line, *is_outside)))
                } @else {
                    li.group { details {
                        summary {
                            @if *is_fold {
                                span.grow.quiet { (clip_middle(&escape(name), TEXT_WIDTH)) }
                            } @else {
                                code.grow {
                                    @if name.is_empty() { "./" } @else { (clip_middle(&escape(name), TEXT_WIDTH)) }
                                }
                                @if *is_outside { span.badge.medium { "outside" } }
                                span.quiet { (count(files, "file")) }
                            }
                        }
                        ul.rows { (first_items(lines, limit, |line| file(line, false))) }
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
