//! `sandtrail import`: makes trails from existing logs.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::GlobalArgs;
use crate::data_dir::DataDir;
use crate::event::Mode;
use crate::import::{self, ImportDestination, ImportInputs, ImportSummary, ImportTotals};
use crate::source::logs::LogFormat;
use crate::view::summary::{describe_requests, next_command, suggested_command};
use crate::view::text::{bytes, count, escape, number};

#[derive(Args)]
pub struct ImportArgs {
    /// Put all records into one trail with this name [default: the sandbox that each record names,
    /// or else the name of the first file]
    #[arg(long, value_parser = super::run::parse_name)]
    name: Option<String>,
    /// Read the logs in this format: claude-code, codex, gemini, opencode, qwen, pi, copilot,
    /// openhands, openshell, darkshell or sandtrail [default: detected from each file]
    #[arg(long, value_parser = LogFormat::named)]
    format: Option<LogFormat>,
    /// Also store what the user asked, and the model's words before each call, with secrets masked
    #[arg(long)]
    prompts: bool,
    #[command(flatten)]
    file_bodies: super::FileBodiesArgs,
    /// The log files to import, or folders to search for them. If you give - or nothing, stdin is
    /// read
    #[arg(value_name = "FILE")]
    paths: Vec<PathBuf>,
}

/// What `--json` prints for each trail.
#[derive(Serialize)]
struct ImportJson<'a> {
    #[serde(flatten)]
    added: &'a ImportSummary,
    /// The totals of the whole import.
    read: &'a ImportTotals,
}

impl ImportArgs {
    pub fn execute(mut self, global: &GlobalArgs) -> Result<u8> {
        if self.paths.is_empty() {
            ensure!(
                !io::stdin().is_terminal(),
                "name the logs, as in `sandtrail import ~/.claude/projects`, or pipe one in"
            );
            self.paths.push("-".into());
        }
        // Each trail takes five descriptors.
        crate::sandbox::host::raise_descriptor_limit();
        let inputs = ImportInputs::find(&self.paths, self.format)?;
        let named = self
            .paths
            .iter()
            .filter(|path| *path != Path::new("-"))
            .filter_map(|path| path.canonicalize().ok());
        let origins = named
            .filter(|path| path.is_file() || path.is_dir())
            .collect();
        let destination = ImportDestination {
            folder: DataDir::chosen_or_default(global.data_dir.clone())?,
            name: self.name,
            origins,
            keeps_prompts: self.prompts,
            file_bodies: self.file_bodies.or(global.file_bodies),
        };

        let (bar, template) = match inputs.size {
            Some(size) => (
                ProgressBar::new(size),
                "importing {wide_bar} {bytes} of {total_bytes}, {eta} left",
            ),
            None => (ProgressBar::no_length(), "importing: {bytes} read"),
        };
        let bar = bar.with_style(ProgressStyle::with_template(template)?);
        let imported = import::import(inputs, &destination, &bar);
        bar.finish_and_clear();
        let (outcomes, totals) = imported?;

        let mut printer = global.printer();
        if global.json {
            outcomes.iter().try_for_each(|added| {
                printer.object(&ImportJson {
                    added,
                    read: &totals,
                })
            })?;
        } else {
            printer.lines(describe_reading(&totals))?;
            printer.lines(
                outcomes
                    .iter()
                    .flat_map(|outcome| describe(outcome, global.data_dir.as_deref())),
            )?;
        }
        if outcomes.is_empty() {
            log::info!("the logs contain no call, request or decision, so no trail was made");
        }
        for failure in &totals.failures {
            log::error!("cannot read {failure}");
        }
        Ok((!totals.failures.is_empty()).into())
    }
}

fn describe_reading(totals: &ImportTotals) -> Vec<String> {
    let ImportTotals {
        counts,
        passed_over,
        ..
    } = totals;
    let logs: Vec<_> = totals
        .formats
        .iter()
        .map(|(format, logs)| count(*logs, &format!("{format} log")))
        .collect();
    let mut notes = Vec::from_iter(counts.describe_unknown());
    if *passed_over > 0 {
        notes.push(format!(
            "files in no known log format were passed over: {}",
            number(*passed_over)
        ));
    }
    if counts.broken > 0 {
        notes.push(format!(
            "lines that could not be read, each now a gap: {}",
            number(counts.broken)
        ));
    }
    if counts.cut_short > 0 {
        notes.push("a half-written last line was left for the next import".into());
    }
    let mut lines = vec![format!(
        "read {}: {}, {}",
        logs.join(" and "),
        count(counts.lines, "line"),
        bytes(totals.bytes)
    )];
    lines.extend(notes.iter().map(|note| escape(&format!("  {note}"))));
    lines
}

fn describe(outcome: &ImportSummary, data_folder: Option<&Path>) -> Vec<String> {
    let mut parts = vec![count(outcome.calls, "tool call")];
    if outcome.requests > 0 {
        parts.push(describe_requests(
            outcome.requests,
            [outcome.input_tokens, outcome.output_tokens],
        ));
    }
    if outcome.decisions > 0 {
        parts.push(count(outcome.decisions, "policy decision"));
    }
    if outcome.gaps > 0 {
        parts.push(count(outcome.gaps, "gap"));
    }
    let mut heading = format!(
        "{}: {} added",
        escape(&outcome.name),
        count(outcome.events, "event")
    );
    if outcome.repeats > 0 {
        heading += &format!("; it had {} already", number(outcome.repeats));
    }
    let mut lines = vec![heading];
    if outcome.events > 0 {
        lines.push(format!("  {}", parts.join(", ")));
    }
    if outcome.mode == Some(Mode::Logs) {
        let caveat =
            "this is what the logs claim; processes, files and connections were not observed";
        lines.push(format!("  {caveat}"));
    }
    let next = next_command(suggested_command(outcome.calls), &outcome.id, data_folder);
    lines.push(format!("  more: {next}"));
    lines
}
