//! `sandtrail policy`: drafts a sandbox's policy from trails, or tries an existing one against them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use super::GlobalArgs;
use crate::event::Mode;
use crate::event::Severity;
use crate::policy::check::CheckResult;
use crate::policy::display;
use crate::policy::draft::PolicyDraft;
use crate::policy::formats::PolicyFormat;
use crate::policy::need_reader::NeedReader;
use crate::policy::needs::{NeededAccess, PolicyScope};
use crate::policy::reasons::CallNames;
use crate::trail::TrailReader;
use crate::view::calls;
use crate::view::findings::{
    EXIT_FOUND, TrailFindings, fail_if_incomplete, read_coverage_problems,
};
use crate::view::text::clip;

const FILE_MAX: u64 = 1 << 20;
const NAME_WIDTH: usize = 100;

#[derive(Args)]
pub struct PolicyArgs {
    /// The sandboxes whose work the policy is for. Each is a name, an id or a prefix of one, or the
    /// path of a trail file [default: the newest sandbox]
    sandboxes: Vec<String>,
    /// The sandbox that the policy is for. With --check, it is told from the file by default
    #[arg(long, value_enum, required_unless_present = "check")]
    format: Option<PolicyFormat>,
    /// Write the draft to this file [default: stdout]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print each rule with the calls that needed it, in place of the draft
    #[arg(long)]
    explain: bool,
    /// Draft nothing, and show what this policy would have denied
    #[arg(long, value_name = "FILE", conflicts_with_all = ["output", "explain"])]
    check: Option<PathBuf>,
    /// List everything. By default, only the first ten things of each kind or call are listed
    #[arg(long)]
    no_limit: bool,
}

impl PolicyArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<u8> {
        let mut wanted: Vec<_> = self.sandboxes.iter().map(|it| Some(it.as_str())).collect();
        if wanted.is_empty() {
            wanted.push(None);
        }
        let open = |wanted: Option<&str>| global.catalog().find(wanted);
        let mut readers = wanted.into_iter().map(open).collect::<Result<Vec<_>>>()?;
        if let Some(file) = &self.check {
            return self.check(file, &mut readers, global);
        }
        let format = self.format.context("give --format")?;
        self.draft(format, &mut readers, global)?;
        Ok(0)
    }

    fn draft(
        &self,
        format: PolicyFormat,
        readers: &mut [TrailReader],
        global: &GlobalArgs,
    ) -> Result<()> {
        let mut draft = PolicyDraft::default();
        for reader in readers.iter_mut() {
            withhold_findings(&mut draft, reader, global)?;
        }
        let mut places = Default::default();
        for (trail, reader) in readers.iter_mut().enumerate() {
            let name = reader.header.sandbox.name.clone();
            let mut needs = start_reading(reader, format)?;
            needs
                .for_each(reader, |found, places| draft.add(trail, &found, places))
                .with_context(|| format!("cannot draft from {name}"))?;
            if needs.had_inspected_requests {
                log::warn!(
                    "the sandbox of {name} judged methods and paths, but the draft allows whole hosts"
                );
            }
            places = needs.places;
        }
        draft.finish(places);
        let names = call_names(readers)?;
        let text = format.write(&mut draft, &names)?;

        if self.explain && global.json {
            let mut printer = global.printer();
            display::explanation_rows(&draft)
                .iter()
                .try_for_each(|row| printer.object(row))?;
        } else if self.explain {
            global
                .printer()
                .lines(display::explanation(&draft, &names))?;
        }
        if (!self.explain || self.output.is_some())
            && let Some(path) =
                super::write_output(self.output.as_deref(), &text, json!({}), global)?
        {
            log::info!("wrote {}; review it before you rely on it", path.display());
        }
        for line in display::omissions(&draft, self.no_limit) {
            log::warn!("{line}");
        }
        for note in &draft.notes {
            log::info!("{note}");
        }
        Ok(())
    }

    fn check(&self, file: &Path, readers: &mut [TrailReader], global: &GlobalArgs) -> Result<u8> {
        let unreadable = || format!("cannot use the policy {}", file.display());
        let text = crate::config::read_text(file, FILE_MAX).with_context(unreadable)?;
        let text = text.trim_start_matches('\u{feff}');
        let format = self.format.unwrap_or(PolicyFormat::of_file(file, text));
        let mut result = CheckResult::default();
        let mut problems = Vec::new();
        let mut enforcer = format.read(text).with_context(unreadable)?;
        for (trail, reader) in readers.iter_mut().enumerate() {
            // A policy's relative paths start at each sandbox's own folders.
            enforcer = format.read(text)?;
            problems.extend(read_coverage_problems(reader)?);
            start_reading(reader, format)?.for_each(reader, |found, places| {
                result.add(trail, &found, enforcer.judge(&found, places));
                Ok(())
            })?;
        }
        let unused = result.unused(&*enforcer);
        let mut printer = global.printer();
        let printed = if global.json {
            display::check_rows(&result, &unused)
                .iter()
                .try_for_each(|row| printer.object(row))
        } else {
            printer.lines(display::check_lines(
                &result,
                &unused,
                &call_names(readers)?,
                self.no_limit,
            ))
        };
        super::ignore_broken_pipe(printed)?;
        for caveat in enforcer.caveats() {
            log::warn!("not judged: {caveat}");
        }
        if result.is_cut {
            log::warn!("there were too many results to list them all");
        }
        Ok(if result.denied.is_empty() {
            fail_if_incomplete(&problems)
        } else {
            EXIT_FOUND
        })
    }
}

fn start_reading(reader: &mut TrailReader, format: PolicyFormat) -> Result<NeedReader> {
    let needs = NeedReader::new(reader, format.scope())?;
    if needs.lacks_calls && format.scope() != PolicyScope::Agent {
        log::info!(
            "{} has no tool calls, so all its work is taken for commands",
            reader.header.sandbox.name
        );
    }
    Ok(needs)
}

/// Keeps out of the draft all that is evidence for a finding of medium severity or above.
fn withhold_findings(
    draft: &mut PolicyDraft,
    reader: &mut TrailReader,
    global: &GlobalArgs,
) -> Result<()> {
    let findings = TrailFindings::load(reader, global.policy()?)?;
    reader.cursor = 0;
    if reader.mode() == Some(Mode::Logs) {
        log::warn!(
            "{} was recorded without the probes, so the draft has none of its files, and only the hosts that a log names",
            reader.header.sandbox.name
        );
    }
    for problem in &findings.coverage_problems {
        log::warn!(
            "the draft may miss some of what {} needed: {problem}",
            reader.header.sandbox.name
        );
    }
    for (event, finding) in findings.by_severity() {
        if finding.severity < Severity::Medium {
            break;
        }
        let mut needs = NeededAccess::of(event);
        for seq in &finding.events {
            needs.extend(
                reader
                    .entry_at(*seq)?
                    .iter()
                    .flat_map(|entry| NeededAccess::of(&entry.event)),
            );
        }
        needs
            .into_iter()
            .for_each(|need| draft.withhold(need, &finding.rule));
    }
    Ok(())
}

fn call_names(readers: &mut [TrailReader]) -> Result<CallNames> {
    let mut names = CallNames::new();
    for (trail, reader) in readers.iter_mut().enumerate() {
        for call in calls::read(reader)?.into_vec() {
            let name = clip(
                format!("{} {}", call.tool, call.main_argument()).trim_end(),
                NAME_WIDTH,
            );
            names.insert((trail, call.id), name);
        }
    }
    Ok(names)
}
