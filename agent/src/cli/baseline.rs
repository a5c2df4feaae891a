//! `sandtrail baseline`: learns what a workload usually does from its trails.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::GlobalArgs;
use crate::config::BASELINE_MAX;
use crate::event::{Mode, Severity};
use crate::findings::baseline::BaselineLearner;
use crate::view::findings::TrailFindings;
use crate::view::text::count;

#[derive(Args)]
pub struct BaselineArgs {
    /// The sandboxes to learn from. Each is a name, an id or a prefix of one, or the path of a
    /// trail file [default: the newest sandbox]
    sandboxes: Vec<String>,
    /// Write the result to this file [default: stdout]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl BaselineArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        let mut learner = BaselineLearner::default();
        let mut sandboxes: Vec<_> = self.sandboxes.iter().map(|it| Some(it.as_str())).collect();
        if sandboxes.is_empty() {
            // The newest sandbox.
            sandboxes.push(None);
        }
        for wanted in sandboxes {
            let mut reader = global.catalog().find(wanted)?;
            let name = reader.header.sandbox.name.clone();
            ensure!(
                reader.mode() != Some(Mode::Logs),
                "{name} was recorded without the probes, so what it did is not known; \
                 `sandtrail doctor` says how to get them"
            );
            let verdict = TrailFindings::stored(&mut reader)?;
            if verdict.has_at_least(Severity::Medium) {
                log::warn!(
                    "{name} has findings ({}), and the activity behind them is learned too",
                    verdict.severity_counts()
                );
            }
            for problem in &verdict.coverage_problems {
                log::warn!("the baseline may miss some of what {name} did: {problem}");
            }
            reader.with_routine = false;
            reader
                .for_each(|entry| learner.observe(&entry.event))
                .with_context(|| format!("cannot learn from {name}"))?;
            learner.end_trail();
        }
        let baseline = learner.finish()?;
        let text = baseline.to_text()?;
        if text.len() as u64 > BASELINE_MAX {
            log::warn!(
                "the baseline is over the limit of {} KiB; \
                 join some of its lines with wildcards",
                BASELINE_MAX >> 10
            );
        }
        if let Some(path) =
            super::write_output(self.output.as_deref(), &text, serde_json::json!({}), global)?
        {
            let sizes = [
                (baseline.programs.len(), "program"),
                (baseline.hosts.len(), "host"),
                (baseline.reads.len() + baseline.writes.len(), "path"),
            ];
            let [programs, hosts, paths] = sizes.map(|(len, noun)| count(len as u64, noun));
            log::info!(
                "wrote {programs}, {hosts} and {paths} to {}; review it before you rely on it",
                path.display()
            );
        }
        Ok(())
    }
}
