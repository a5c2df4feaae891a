//! `sandtrail findings`: shows a trail's findings.

use anyhow::Result;
use clap::Args;

use super::GlobalArgs;
use crate::event::Severity;
use crate::view::findings::TrailFindings;

#[derive(Args)]
pub struct FindingsArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: the
    /// newest sandbox]
    sandbox: Option<String>,
    /// Exit with status 3 if there is a finding of at least this severity. Exit with status 4 if
    /// there is none, but the recording is incomplete
    #[arg(long, value_enum, value_name = "SEVERITY")]
    fail_on: Option<Severity>,
    /// Apply the current rules and config to the trail, instead of showing the findings that were
    /// raised during recording
    #[arg(long)]
    rerun: bool,
}

impl FindingsArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<u8> {
        let mut reader = global.catalog().find(self.sandbox.as_deref())?;
        let mut printer = global.printer();
        let policy = global.policy()?;
        let trail_findings = if self.rerun {
            TrailFindings::rerun(&mut reader, policy)?
        } else {
            TrailFindings::load(&mut reader, policy)?
        };
        let printed = if global.json {
            printer.print(&trail_findings.entries)
        } else {
            printer.lines(trail_findings.detailed_lines(&mut reader, printer.width())?)
        };
        super::ignore_broken_pipe(printed)?;
        if trail_findings.entries.is_empty() {
            log::info!("{} has no findings", reader.header.sandbox.name);
        }
        if self.fail_on.is_none() && !trail_findings.coverage_problems.is_empty() {
            log::warn!(
                "something could have gone unseen: {}",
                trail_findings.coverage_problems.join("; ")
            );
        }
        Ok(self
            .fail_on
            .map_or(0, |level| trail_findings.exit_status(level)))
    }
}
