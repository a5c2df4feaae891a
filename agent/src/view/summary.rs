//! The summary that is printed at the end of a run.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::call_sources::CallSources;
use super::changes::label_style;
use super::describe::describe_line;
use super::effects::Effects;
use super::filter::is_hidden_by_default;
use super::findings::TrailFindings;
use super::style::{CHANGE, ERROR, QUIET, STRONG, labelled_line, paint};
use super::text::{self, command_line, count, escape};
use crate::changes::{ChangeCollector, WorkspaceFacts};

use crate::event::{
    Cause, Entry, Event, GapReason, Kind, Mode, Reason, Sandbox, Severity, Source, name_of,
};
use crate::sandbox::process::SurvivingProcess;
use crate::supervise::CommandExit;
use crate::trail::TrailReader;

const LABEL_WIDTH: usize = 9;
const NAMES_SHOWN: usize = 3;
const NAME_WIDTH: usize = 48;
const SURVIVORS_SHOWN: usize = 5;
const LOG_PROBLEMS_SHOWN: usize = 5;

#[derive(Default)]
pub struct RunSummary {
    pub(super) sandbox: Sandbox,
    pub(super) mode: Option<Mode>,
    pub(super) has_stopped: bool,
    pub(super) workspace: WorkspaceFacts,
    pub(super) events: u64,
    pub(super) calls: u64,
    pub(super) programs: u64,
    attribution: AttributionCounts,
    call_sources: CallSources,
    pub(super) gaps: u64,
    reasons: BTreeSet<String>,
    lost: u64,
    pub(super) effects: Effects,
    pub(super) requests: u64,
    /// Input and output tokens.
    pub(super) tokens: [u64; 2],
    /// The first few problems with reading logs.
    log_problems: Vec<String>,
}

/// The kernel's non-routine events, counted by their cause.
#[derive(Default)]
struct AttributionCounts {
    by_calls: u64,
    housekeeping: u64,
    outside: u64,
    unexplained: u64,
}

impl AttributionCounts {
    fn add(&mut self, cause: &Cause, count: u64) {
        match cause.reason {
            None => self.by_calls += count,
            Some(Reason::Harness) if cause.outside => self.outside += count,
            Some(Reason::Harness) => self.housekeeping += count,
            Some(_) => self.unexplained += count,
        }
    }
}

impl RunSummary {
    /// Passes every event to `also` too, which saves the caller a second pass.
    pub fn read(reader: &mut TrailReader, mut also: impl FnMut(&Entry)) -> Result<RunSummary> {
        let mut summary = RunSummary {
            sandbox: reader.header.sandbox.clone(),
            events: reader.last_seq()?,
            ..RunSummary::default()
        };
        let mut changes = ChangeCollector::for_run(WorkspaceFacts::read(reader)?);
        let repeats = reader.for_each_distinct(|entry| {
            summary.add(&entry.event);
            changes.add(&entry);
            also(&entry);
        })?;
        summary
            .effects
            .set_changes(changes.of_run(), &changes.facts);
        summary.effects.truncated |= changes.is_truncated();
        summary.workspace = changes.facts;
        for (cause, count) in &repeats {
            if let Some(cause) = cause {
                summary.attribution.add(cause, *count);
            }
        }
        Ok(summary)
    }

    fn add(&mut self, event: &Event) {
        let detail = event.detail();
        self.call_sources.add(event);
        if let Some(coverage) = &detail.coverage {
            self.mode.get_or_insert(coverage.mode);
        }
        match (event.kind, &detail.inference) {
            (Kind::SandboxStop, _) => self.has_stopped = true,
            (Kind::ToolStart, _) => self.calls += 1,
            (Kind::InferenceEnd, Some(inference)) => {
                self.requests += 1;
                let [input, output] = &mut self.tokens;
                *input = input.saturating_add(inference.input_tokens.unwrap_or(0));
                *output = output.saturating_add(inference.output_tokens.unwrap_or(0));
            }
            _ => {}
        }
        if self.log_problems.len() < LOG_PROBLEMS_SHOWN {
            self.log_problems.extend(log_problem(event));
        }
        if let Some(gap) = &detail.gap {
            self.gaps += 1;
            self.reasons.insert(name_of(&gap.reason));
            self.lost = self.lost.saturating_add(gap.lost());
            return;
        }
        let is_from_kernel = event.source == Source::Kernel;
        if is_from_kernel
            && !event.is_by_runtime()
            && let Some(cause) = &event.cause
        {
            self.attribution.add(cause, 1);
        }
        if is_hidden_by_default(event) {
            return;
        }
        if is_from_kernel && event.kind == Kind::ProcessExec && event.error.is_none() {
            if event
                .process
                .as_ref()
                .is_some_and(|process| !process.wrapper)
            {
                self.programs += 1;
            }
        } else {
            self.effects.add(event);
        }
    }

    /// As in "87% explained: 18 events came from tool calls, 10 from the agent's own upkeep, 4 from
    /// no known cause".
    pub(super) fn explained_share(&self) -> Option<String> {
        if self.calls == 0 {
            return None;
        }
        let AttributionCounts {
            by_calls,
            housekeeping,
            outside,
            unexplained,
        } = self.attribution;
        let explained = by_calls + housekeeping + outside;
        // Rounded down, so that 100% means all.
        let share = (explained * 100).checked_div(explained + unexplained)?;
        let mut text = format!(
            "{share}% explained: {} came from tool calls",
            count(by_calls, "event")
        );
        for (total, origin) in [
            (housekeeping, "the agent's own upkeep"),
            (outside, "outside the container"),
            (unexplained, "no known cause"),
        ] {
            if total > 0 {
                text += &format!(", {} from {origin}", text::number(total));
            }
        }
        Some(text)
    }

    pub fn print(
        &self,
        ending: CommandExit,
        took: Duration,
        survivors: &[SurvivingProcess],
        trail_findings: &TrailFindings,
        data_folder: Option<&Path>,
    ) {
        let mut lines = vec![self.title(ending, took)];
        lines.extend(
            trail_findings
                .summary_lines()
                .iter()
                .map(|line| format!("  {line}")),
        );
        lines.push(self.activity_line());
        let has_compared = self.mode != Some(Mode::Kernel) && !self.effects.change_list.is_empty();
        if has_compared {
            lines.push("  the working folder differs from its snapshot:".into());
        }
        lines.extend(self.effect_lines());
        if self.requests > 0 {
            lines.push(format!(
                "  {}",
                describe_requests(self.requests, self.tokens)
            ));
        }
        lines.push(self.events_line());
        if let Some(share) = self.explained_share() {
            lines.push(format!("  {share}"));
        }

        if !survivors.is_empty() {
            lines.push(survivors_line(survivors));
        }
        for problem in &self.log_problems {
            lines.push(format!("  {}", paint(CHANGE, escape(problem))));
        }
        if let Some(hint) = self.call_sources.hint() {
            lines.push(paint(QUIET, format!("  {hint}")));
        }
        let command = if trail_findings.has_at_least(Severity::Medium) {
            "findings"
        } else if has_compared {
            "changes"
        } else {
            suggested_command(self.calls)
        };
        let next = next_command(command, &self.sandbox.id, data_folder);
        lines.push(paint(QUIET, format!("  more: {next}")));
        if self.workspace.had_snapshot && !self.effects.change_list.is_empty() {
            let undo = next_command("undo", &self.sandbox.id, data_folder);
            lines.push(paint(QUIET, format!("  undo: {undo}")));
        }
        let _ = writeln!(anstream::stderr(), "{}", lines.join("\n"));
    }

    fn title(&self, ending: CommandExit, took: Duration) -> String {
        let name = paint(STRONG, escape(&self.sandbox.name));
        let how = match ending {
            CommandExit::Exited(code) => format!("exited with {code}"),
            CommandExit::Killed(signal) => format!("was killed by signal {signal}"),
        };
        format!("sandtrail: {name} {how} after {}", text::duration(took))
    }

    fn activity_line(&self) -> String {
        let calls = count(self.calls, "tool call");
        if self.mode != Some(Mode::Kernel) {
            return format!("  {calls}; processes, files and connections were not observed");
        }
        let effects = &self.effects;
        let mut line = format!(
            "  {calls}, {} run, {}{} changed, {} contacted, {} refused",
            count(self.programs, "program"),
            if effects.truncated { "at least " } else { "" },
            count(effects.change_list.total() as u64, "file"),
            count(effects.contacts.contacted().len() as u64, "address"),
            count(effects.refused.list.len() as u64, "attempt"),
        );
        if !effects.failed.list.is_empty() {
            line += &format!(
                ", {} failed",
                text::number(effects.failed.list.len() as u64)
            );
        }
        line
    }

    /// The first few changes of each kind, and the first few hosts contacted and denied.
    fn effect_lines(&self) -> Vec<String> {
        let mut groups = self.effects.change_list.by_label();
        groups.push(("contacted", self.effects.contacts.contacted()));
        groups.push(("denied", self.effects.contacts.denied()));

        let mut lines = Vec::new();
        for (label, items) in groups.iter().filter(|(_, items)| !items.is_empty()) {
            let shorten = |item: &String| text::clip_middle(&escape(item), NAME_WIDTH);
            let mut list = Vec::from_iter(items.iter().take(NAMES_SHOWN).map(shorten)).join(", ");
            if items.len() > NAMES_SHOWN {
                list += &format!(" {}", text::and_more(items.len() - NAMES_SHOWN));
            }
            lines.push(format!(
                "  {}",
                labelled_line(label, LABEL_WIDTH, paint(label_style(label), list))
            ));
        }
        lines
    }

    fn events_line(&self) -> String {
        let loss = if !self.has_stopped {
            paint(
                ERROR,
                "but the trail is incomplete, so these counts may be too low",
            )
        } else if self.gaps == 0 {
            "none lost".into()
        } else {
            let lost = text::number(self.lost);
            let gaps = count(self.gaps, "gap");
            let reasons = Vec::from_iter(self.reasons.clone()).join(", ");
            paint(ERROR, format!("{lost} lost in {gaps} ({reasons})"))
        };
        format!("  {}, {loss}", count(self.events, "event"))
    }
}

fn log_problem(event: &Event) -> Option<String> {
    match (&event.detail().health, &event.detail().gap) {
        (Some(health), _) if health.part == "logs" => health.reason.clone(),
        (_, Some(gap)) if gap.reason == GapReason::LogUnread => Some(describe_line(event)),
        _ => None,
    }
}

fn survivors_line(survivors: &[SurvivingProcess]) -> String {
    let mut names = Vec::new();
    for process in survivors.iter().take(SURVIVORS_SHOWN) {
        names.push(format!("{} {}", process.pid, escape(&process.name)));
    }
    if survivors.len() > SURVIVORS_SHOWN {
        names.push("…".into());
    }
    let processes = count(survivors.len() as u64, "process");
    let label = format!("{processes} still running, no longer recorded (see --wait):");
    format!("  {} {}", paint(CHANGE, label), names.join(", "))
}

/// The command that best shows a trail with this many calls.
pub fn suggested_command(calls: u64) -> &'static str {
    if calls > 0 { "calls" } else { "events" }
}

/// The command line that shows a trail.
pub fn next_command(command: &str, id: &str, data_folder: Option<&Path>) -> String {
    let mut next: Vec<String> = ["sandtrail", command, id].map(str::to_owned).into();
    if let Some(folder) = data_folder {
        next.push("--data-dir".into());
        next.push(folder.display().to_string());
    }
    escape(&command_line(&next))
}

/// As in "2 model requests (80 tokens in, 15 out)".
pub fn describe_requests(requests: u64, tokens: [u64; 2]) -> String {
    let requests = count(requests, "model request");
    if tokens == [0, 0] {
        return requests;
    }
    let [input, output] = tokens.map(text::number);
    format!("{requests} ({input} tokens in, {output} out)")
}
