//! `sandtrail report`: writes a one-page report of a trail.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use super::GlobalArgs;
use crate::view::report;

#[derive(Args)]
pub struct ReportArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: the
    /// newest sandbox]
    sandbox: Option<String>,
    /// Write the result to this file [default: stdout]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the report in this format [default: markdown if FILE ends in .md, otherwise html]
    #[arg(long, value_enum)]
    format: Option<ReportFormat>,
    /// Include each call's diff, with secrets masked. This needs the run's snapshot, and puts parts
    /// of your files in the report
    #[arg(long)]
    diffs: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ReportFormat {
    /// A self-contained web page
    Html,
    /// A summary for a pull request
    #[value(alias = "md")]
    Markdown,
}

impl ReportArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        let is_named_markdown = self
            .output
            .as_ref()
            .and_then(|path| path.extension())
            .is_some_and(|it| it == "md");
        let is_html = self
            .format
            .map_or(!is_named_markdown, |format| format == ReportFormat::Html);
        ensure!(
            !is_html || self.output.is_some() || !std::io::stdout().is_terminal(),
            "an HTML report needs a file, as in `sandtrail report -o report.html`; \
             or use --format markdown"
        );
        let mut reader = global.open_trail(self.sandbox.as_deref())?;
        let mut report = report::SandboxReport::read(&mut reader, global.policy()?)?;
        if self.diffs {
            report.add_diffs(&global.required_snapshot_of(&mut reader, None)?)?;
        }
        let text = if is_html {
            report.html()
        } else {
            report.markdown()
        };
        let facts = if global.json {
            report.json()
        } else {
            serde_json::json!({})
        };
        if let Some(path) = super::write_output(self.output.as_deref(), &text, facts, global)? {
            log::info!("wrote {}", path.display());
        }
        Ok(())
    }
}
