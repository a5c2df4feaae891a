//! The report as one HTML page. Its script adds only search, keys and the theme switch.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::tz::TimeZone;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use ring::digest::{SHA256, digest};

use super::SandboxReport;
use crate::event::Time;
use crate::view::text::{and_more, count, duration, escape, number};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

impl SandboxReport {
    pub fn html(&self) -> String {
        let hash = |text: &str| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes()));
        let policy = format!(
            "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; base-uri 'none'; form-action 'none'",
            hash(STYLE),
            hash(SCRIPT)
        );
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(policy);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (escape(&self.summary.sandbox.name)) " · sandtrail" }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    (self.header())
                    main {
                        (self.answers_in_html())
                        (self.timeline()) div.pair { (self.tokens()) (self.coverage()) }
                    }
                    footer {
                        "Made by sandtrail " (env!("CARGO_PKG_VERSION")) ". Keys: " kbd { "/" }
                        " search, " kbd { "j" } " " kbd { "k" }
                        " next and previous, " kbd { "Enter" } " open, " kbd { "t" } " theme."
                    }
                    script { (PreEscaped(SCRIPT)) }
                }
            }
        };
        page.into_string() + "\n"
    }

    fn header(&self) -> Markup {
        let sandbox = &self.summary.sandbox;
        let place = match &sandbox.user {
            Some(user) => format!("{user}@{}", self.host),
            None => self.host.to_string(),
        };
        let started = self
            .started
            .timestamp()
            .to_zoned_datetime(TimeZone::system())
            .strftime("%F %T %Z")
            .to_string();
        let facts = [started]
            .into_iter()
            .chain(self.totals())
            .chain([place])
            .chain(sandbox.image.clone());
        html! {
            header {
                div {
                    h1 { (escape(&sandbox.name)) " " small { (escape(&sandbox.id)) } }
                    p.quiet { (escape(&facts.collect::<Vec<_>>().join(" · "))) }
                }
                div #tools role="search" hidden {
                    output #matches.quiet aria-live="polite" {}
                    input #search type="search" placeholder="Search" aria-label="Search";
                    button #theme type="button" { "Theme" }
                }
            }
        }
    }

    fn tokens(&self) -> Markup {
        let mut models = std::collections::BTreeMap::<_, [u64; 4]>::new();
        for (_, it) in &self.facts.requests {
            let sums = models
                .entry(it.model.as_deref().unwrap_or("unknown"))
                .or_default();
            let counts = [
                Some(1),
                it.input_tokens,
                it.cache_read_tokens,
                it.output_tokens,
            ];
            for (sum, count) in sums.iter_mut().zip(counts) {
                *sum = sum.saturating_add(count.unwrap_or(0));
            }
        }
        html! {
            section #tokens {
                h2 { "Tokens" }
                @if models.is_empty() {
                    p.empty {
                        "No model requests were seen. " code { "run --inference" } " records them."
                    }
                } @else {
                    table {
                        tr {
                            @for title in ["Model", "Requests", "In", "Of those, cached", "Out"] {
                                th { (title) }
                            }
                        }
                        @for (model, sums) in models.iter().take(100) {
                            tr {
                                td { code { (escape(model)) } }
                                @for sum in sums { td { (number(*sum)) } }
                            }
                        }
                    }
                }
            }
        }
    }

    fn coverage(&self) -> Markup {
        let summary = &self.summary;
        let missing = self
            .facts
            .coverage
            .iter()
            .flat_map(|coverage| &coverage.missing);
        html! {
            section #coverage {
                h2 { "Coverage and gaps" }
                ul.rows {
                    @if self.is_observed() {
                        li { "Processes, files and connections were observed from the kernel." }
                    }
                    @if self.trail_findings.coverage_problems.is_empty() {
                        li { (count(summary.events, "event")) ", and none was lost." }
                    }
                    @if let Some(share) = summary.explained_share() {
                        li { "The activity is " (share) "." }
                    }
                    @for problem in &self.trail_findings.coverage_problems {
                        li.warn { "Something could have gone unseen: " (problem) "." }
                    }
                    @for missing in missing {
                        li {
                            (escape(&format!("Not recorded: {}, since {}.", missing.what, missing.reason)))
                        }
                    }
                    @for (time, problem) in &self.facts.problems {
                        li.item { (self.clock(*time)) span { (problem) } }
                    }
                    @if self.problems_left_out > 0 {
                        li.quiet { (and_more(self.problems_left_out)) }
                    }
                }
            }
        }
    }

    /// The time since the start.
    pub(super) fn clock(&self, time: Time) -> Markup {
        html! {
            time datetime=(format!("{:.3}", time.timestamp())) title={ (duration(time.since(self.started))) " after the start" } {
                (self.elapsed_text(time))
            }
        }
    }

    pub(super) fn elapsed_text(&self, time: Time) -> String {
        let since = time.since(self.started);
        format!(
            "{}:{:02}.{}",
            since.as_secs() / 60,
            since.as_secs() % 60,
            since.subsec_millis() / 100
        )
    }
}
