//! The few lines at the end of a run.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::changes::ChangeKind;
use super::describe::sentence;
use super::effects::Effects;
use super::filter::is_folded;
use super::findings::Verdict;
use super::style::{CHANGE, ERROR, QUIET, STRONG, paint};
use super::text::{self, command_line, count, inert};
use crate::correlate::profiles;
use crate::event::{
    Cause, Event, GapReason, Kind, Mode, Reason, Sandbox, Severity, Source, name_of,
};
use crate::sandbox::process::Survivor;
use crate::supervise::Ending;
use crate::trail::Reader;

const NAMES_SHOWN: usize = 3;
const NAME_WIDTH: usize = 32;
const SURVIVORS_SHOWN: usize = 5;
const LOG_PROBLEMS_SHOWN: usize = 5;

#[derive(Default)]
pub struct Summary {
    pub(super) sandbox: Sandbox,
    pub(super) mode: Option<Mode>,
    pub(super) has_stopped: bool,
    pub(super) events: u64,
    pub(super) calls: u64,
    pub(super) programs: u64,
    /// Of the kernel's events that are not routine: those of calls, the housekeeping, and the rest.
    pub(super) explained: [u64; 3],
    pub(super) gaps: u64,
    reasons: BTreeSet<String>,
    lost: u64,
    pub(super) effects: Effects,
    pub(super) requests: u64,
    /// In, and out.
    pub(super) tokens: [u64; 2],
    /// What was wrong with logs.
    log_problems: Vec<String>,
}

impl Summary {
    /// `also` is shown the same events, to save a second pass.
    pub fn of(reader: &mut Reader, mut also: impl FnMut(&Event)) -> Result<Summary> {
        let mut summary = Summary {
            sandbox: reader.about.sandbox.clone(),
            events: reader.last_seq()?,
            ..Summary::default()
        };
        let repeats = reader.for_each_once(|entry| {
            summary.add(&entry.event);
            also(&entry.event);
        })?;
        for (cause, count) in &repeats {
            cause
                .iter()
                .for_each(|cause| summary.explain(cause, *count));
        }
        Ok(summary)
    }

    fn explain(&mut self, cause: &Cause, count: u64) {
        self.explained[cause
            .reason
            .map_or(0, |reason| if reason == Reason::Harness { 1 } else { 2 })] += count;
    }

    fn add(&mut self, event: &Event) {
        let detail = event.detail();
        self.mode = self
            .mode
            .or(detail.coverage.as_ref().map(|coverage| coverage.mode));
        self.has_stopped |= event.kind == Kind::SandboxStop;
        self.calls += u64::from(event.kind == Kind::ToolStart);
        if let Some(inference) = detail
            .inference
            .as_ref()
            .filter(|_| event.kind == Kind::InferenceEnd)
        {
            self.requests += 1;
            for (sum, tokens) in self
                .tokens
                .iter_mut()
                .zip([inference.input_tokens, inference.output_tokens])
            {
                *sum = sum.saturating_add(tokens.unwrap_or(0));
            }
        }
        let of_logs = detail
            .health
            .iter()
            .filter(|health| health.part == "logs")
            .filter_map(|it| it.reason.clone());
        let unread = detail
            .gap
            .iter()
            .filter(|gap| gap.reason == GapReason::LogUnread)
            .map(|_| sentence(event));
        self.log_problems.extend(
            of_logs
                .chain(unread)
                .take(LOG_PROBLEMS_SHOWN - self.log_problems.len()),
        );
        if let Some(gap) = &detail.gap {
            self.gaps += 1;
            self.reasons.insert(name_of(&gap.reason));
            self.lost = self.lost.saturating_add(gap.lost());
            return;
        }
        event
            .cause
            .iter()
            .filter(|_| event.source == Source::Kernel)
            .for_each(|cause| self.explain(cause, 1));
        if is_folded(event) {
            return;
        }
        if event.kind == Kind::ProcessExec
            && event.error.is_none()
            && event.source == Source::Kernel
        {
            let argv = event
                .process
                .as_ref()
                .and_then(|process| process.argv.as_deref());
            self.programs += u64::from(argv.and_then(profiles::without_wrapper).is_some());
        } else {
            self.effects.add(event);
        }
    }

    /// As in "87% explained: 18 by calls, 10 as housekeeping, 4 not".
    pub(super) fn explained_share(&self) -> Option<String> {
        let [by_calls, housekeeping, rest] = self.explained;
        // Rounded down, so that 100% means all.
        let share = ((by_calls + housekeeping) * 100)
            .checked_div(by_calls + housekeeping + rest)
            .filter(|_| self.calls > 0)?;
        let [by_calls, housekeeping, rest] = self.explained.map(text::number);
        Some(format!(
            "{share}% explained: {by_calls} by calls, {housekeeping} as housekeeping, {rest} not"
        ))
    }

    /// The first few of each sort of thing that the run left changed or contacted.
    fn net_effect(&self) -> impl Iterator<Item = String> {
        let here = std::env::current_dir().unwrap_or_default();
        let short = move |item: &String| {
            let inside = Path::new(item)
                .strip_prefix(&here)
                .ok()
                .and_then(Path::to_str)
                .filter(|rest| !rest.is_empty());
            text::clip_middle(&inert(inside.unwrap_or(item)), NAME_WIDTH)
        };
        let files = |kinds: &[ChangeKind]| {
            let mut files = self.effects.changes.paths_with(kinds);
            // A commit changes dozens of files that nobody wants named.
            files.sort_by_key(|path| path.contains("/.git/"));
            files
        };
        let sorts = [
            ("created", files(&[ChangeKind::Created])),
            ("changed", files(&[ChangeKind::Changed, ChangeKind::Placed])),
            ("deleted", files(&[ChangeKind::Deleted])),
            ("contacted", self.effects.contacted.list.clone()),
        ];
        sorts
            .into_iter()
            .filter(|(_, items)| !items.is_empty())
            .map(move |(label, items)| {
                let named: Vec<_> = items.iter().take(NAMES_SHOWN).map(&short).collect();
                let more = (items.len() > NAMES_SHOWN).then(|| {
                    format!(
                        " and {} more",
                        text::number((items.len() - NAMES_SHOWN) as u64)
                    )
                });
                format!(
                    "    {} {}{}",
                    paint(QUIET, text::cell(label, 9)),
                    named.join(", "),
                    more.unwrap_or_default()
                )
            })
    }

    pub fn print(
        &self,
        ending: Ending,
        took: Duration,
        survivors: &[Survivor],
        verdict: &Verdict,
        data_folder: Option<&Path>,
    ) {
        let Sandbox { id, name, .. } = &self.sandbox;
        let how = match ending {
            Ending::Exited(code) => format!("exited with {code}"),
            Ending::Killed(signal) => format!("was killed by signal {signal}"),
        };
        let mut lines = vec![format!(
            "sandtrail: {} {how} after {}",
            paint(STRONG, inert(name)),
            text::duration(took)
        )];

        let Effects {
            changes,
            contacted,
            refused,
            truncated,
            ..
        } = &self.effects;
        lines.push(match self.mode {
            Some(Mode::Kernel) => format!(
                "  {}, {} run, {}{} changed, {} contacted, {} failed",
                count(self.calls, "tool call"),
                count(self.programs, "program"),
                if *truncated { "at least " } else { "" },
                count(changes.len() as u64, "file"),
                count(contacted.list.len() as u64, "address"),
                count(refused.list.len() as u64, "attempt"),
            ),
            _ => format!(
                "  {}; processes, files and connections were not observed",
                count(self.calls, "tool call")
            ),
        });
        lines.extend(self.net_effect());
        lines.extend(
            (self.requests > 0).then(|| format!("  {}", requests(self.requests, self.tokens))),
        );
        let lost = format!(
            "{} lost in {} ({})",
            text::number(self.lost),
            count(self.gaps, "gap"),
            Vec::from_iter(self.reasons.clone()).join(", ")
        );
        lines.push(format!(
            "  {}, {}",
            count(self.events, "event"),
            match (self.has_stopped, self.gaps) {
                (false, _) => paint(
                    ERROR,
                    "but the trail has no end, so all these counts may be too low"
                ),
                (true, 0) => "none lost".into(),
                (true, _) => paint(ERROR, lost),
            }
        ));

        lines.extend(
            self.explained_share()
                .map(|share| format!("  routine ones aside, {share}")),
        );
        lines.extend(
            verdict
                .summary_lines()
                .into_iter()
                .map(|line| format!("  {line}")),
        );

        if !survivors.is_empty() {
            let named = survivors
                .iter()
                .take(SURVIVORS_SHOWN)
                .map(|process| format!("{} {}", process.pid, inert(&process.name)));
            let named: Vec<_> = named
                .chain((survivors.len() > SURVIVORS_SHOWN).then(|| "…".into()))
                .collect();
            let lead = format!(
                "{} still running, no longer recorded (see --wait):",
                count(survivors.len() as u64, "process")
            );
            lines.push(format!("  {} {}", paint(CHANGE, lead), named.join(", ")));
        }
        lines.extend(
            self.log_problems
                .iter()
                .map(|problem| format!("  {}", paint(CHANGE, inert(problem)))),
        );
        let next = if verdict.reaches(Severity::Medium) {
            "findings"
        } else {
            reader_for(self.calls)
        };
        lines.push(paint(
            QUIET,
            format!("  more: {}", next_command(next, id, data_folder)),
        ));
        let _ = writeln!(anstream::stderr(), "{}", lines.join("\n"));
    }
}

/// The command that best shows a trail with this many calls.
pub fn reader_for(calls: u64) -> &'static str {
    if calls > 0 { "calls" } else { "events" }
}

/// What to type to see a trail.
pub fn next_command(command: &str, id: &str, data_folder: Option<&Path>) -> String {
    let mut next: Vec<String> = ["sandtrail", command, id].map(str::to_owned).into();
    next.extend(
        data_folder
            .into_iter()
            .flat_map(|folder| ["--data-dir".into(), folder.display().to_string()]),
    );
    inert(&command_line(&next))
}

/// As in "2 model requests (80 tokens in, 15 out)".
pub fn requests(requests: u64, tokens: [u64; 2]) -> String {
    let [input, output] = tokens.map(text::number);
    let known = (tokens != [0, 0]).then(|| format!(" ({input} tokens in, {output} out)"));
    count(requests, "model request") + &known.unwrap_or_default()
}
