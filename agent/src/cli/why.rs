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
    #[arg(long)]
    all: bool,
}

impl WhyArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        let catalog = global.catalog();
        let mut printer = global.printer();
        let wanted = WhyQuery::parse(&self.wanted);
        let answers = match &self.sandbox {
            Some(sandbox) => vec![WhyResult::find(&mut catalog.find(Some(sandbox))?, &wanted)?],
            None => {
                let trails = catalog.trails();
                ensure!(!trails.is_empty(), "{}", catalog.no_trails_message());
                let answers = trails
                    .iter()
                    .rev()
                    .map(|path| WhyResult::find(&mut TrailReader::open(path)?, &wanted));
                answers
                    .filter_map(|answer| answer.inspect_err(|error| log::warn!("{error:#}")).ok())
                    .collect()
            }
        };
        if answers.iter().all(|answer| answer.matches.is_empty()) {
            let incomplete = answers
                .iter()
                .filter(|answer| answer.mode != Some(Mode::Kernel) || answer.gaps > 0)
                .count();
            let problem = (incomplete > 0).then(|| {
                format!("; {incomplete} had gaps or no probes, so it may have gone unseen")
            });
            bail!(
                "no event in {} is about {:?}{}",
                count(answers.len() as u64, "sandbox"),
                self.wanted,
                problem.unwrap_or_default()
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
        let hidden = if self.all {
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
                "{} left out; --all shows them",
                count(hidden as u64, "other explanation")
            );
        }
        Ok(())
    }
}
