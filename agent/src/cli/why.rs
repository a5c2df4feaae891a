//! `sandtrail why`: explains which tool call caused an event.

use anyhow::{Result, bail, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::GlobalArgs;
use crate::event::Mode;
use crate::trail::TrailReader;
use crate::view::text::{count, number};
use crate::view::why::{MATCHES_MAX, WhyMatch, WhyQuery, WhyResult, is_change};

const EXPLANATIONS_SHOWN: usize = 5;

#[derive(Args)]
pub struct WhyArgs {
    /// The file, program, host, address or process id to explain. A relative path matches in any
    /// folder. A host or address may include a port
    #[arg(value_name = "PATH|HOST|PID", value_parser = NonEmptyStringValueParser::new())]
    wanted: String,
    /// Search only this sandbox [default: all sandboxes]
    #[arg(long, value_name = "S")]
    sandbox: Option<String>,
    /// Show every explanation. By default, only five are shown, the latest changes first
    #[arg(long, alias = "all")]
    no_limit: bool,
}

impl WhyArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        let catalog = global.catalog();
        let mut printer = global.printer();
        let wanted = WhyQuery::parse(&self.wanted);
        let mut answers = Vec::new();
        let mut unreadable = 0;
        if let Some(sandbox) = &self.sandbox {
            answers.push(WhyResult::find(
                &mut global.open_trail(Some(sandbox))?,
                &wanted,
            )?);
        } else {
            let trails = catalog.trails();
            ensure!(!trails.is_empty(), "{}", catalog.no_trails_message());
            for path in trails.iter().rev() {
                let search = || -> Result<WhyResult> {
                    let mut reader = TrailReader::open_verified(path)?;
                    super::warn_if_cut_short(&reader)?;
                    WhyResult::find(&mut reader, &wanted)
                };
                match search() {
                    Ok(answer) => answers.push(answer),
                    Err(error) => {
                        log::warn!("{error:#}");
                        unreadable += 1;
                    }
                }
            }
        }
        if answers.iter().all(|answer| answer.matches.is_empty()) {
            bail!(
                "no event in {} is about {:?}{}",
                count(answers.len() as u64, "sandbox"),
                self.wanted,
                doubts(&answers, unreadable)
            );
        }
        if answers.iter().any(|answer| answer.dropped > 0) {
            log::warn!(
                "only the latest {} events of each sandbox are explained",
                number(MATCHES_MAX as u64)
            );
        }
        if global.json {
            let mut objects = answers
                .iter()
                .flat_map(|answer| answer.matches.iter().map(|found| answer.json(found)));
            return Ok(objects.try_for_each(|object| printer.object(&object))?);
        }
        let mut groups: Vec<_> = answers
            .iter()
            .flat_map(|answer| {
                answer
                    .groups()
                    .into_iter()
                    .map(move |group| (answer, group))
            })
            .collect();
        // Changes are told first, and only older changes can crowd one out.
        let has_change =
            |group: &[&WhyMatch]| group.iter().any(|found| is_change(&found.entry.event));
        let last_time = |group: &[&WhyMatch]| group.last().map(|last| last.entry.event.time);
        groups.sort_by_key(|(_, group)| (has_change(group), last_time(group)));
        let hidden = if self.no_limit {
            0
        } else {
            groups.len().saturating_sub(EXPLANATIONS_SHOWN)
        };
        groups.drain(..hidden);
        groups.sort_by_key(|(_, group)| !has_change(group));
        for (index, (answer, group)) in groups.iter().enumerate() {
            if index > 0 {
                printer.lines([String::new()])?;
            }
            printer.lines(answer.explain(group, printer.width()))?;
        }
        if hidden > 0 {
            log::info!(
                "{} left out; --no-limit shows them",
                count(hidden as u64, "other explanation")
            );
        }
        Ok(())
    }
}

/// Why finding no event does not show that there was none.
fn doubts(answers: &[WhyResult], unreadable: usize) -> String {
    let how_many =
        |has_problem: fn(&WhyResult) -> bool| answers.iter().filter(|it| has_problem(it)).count();
    let problems = [
        (
            how_many(|it| it.mode != Some(Mode::Kernel) || it.gaps > 0),
            "had gaps or no probes",
        ),
        (how_many(|it| it.is_cut_short), "ended early"),
        (unreadable, "more could not be read"),
    ];
    let problems: Vec<String> = problems
        .iter()
        .filter(|(sandboxes, _)| *sandboxes > 0)
        .map(|(sandboxes, problem)| format!("{sandboxes} {problem}"))
        .collect();
    if problems.is_empty() {
        return String::new();
    }
    let mut doubts = format!("; {}, so it may have gone unseen", problems.join(" and "));
    if how_many(|it| it.mode == Some(Mode::Logs)) > 0 {
        doubts += ". Without the probes, `sandtrail changes` can show that a file changed, but not which call did it";
    }
    doubts
}
