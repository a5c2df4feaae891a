//! Each call's diff, in a report that was asked to have them.

use anyhow::Result;
use foldhash::HashSet;
use maud::{Markup, html};

use super::SandboxReport;
use super::markdown::code;
use crate::changes::snapshot::history::SnapshotHistory;
use crate::changes::snapshot::patch;
use crate::view::changes::{DiffLine, DiffLineKind, diff_lines};
use crate::view::text::clip;

const LINES_PER_CALL_MAX: usize = 500;
const LINES_MAX: usize = 20_000;
const LINE_WIDTH: usize = 400;

impl SandboxReport {
    pub fn add_diffs(&mut self, history: &SnapshotHistory) -> Result<()> {
        let mut room = LINES_MAX;
        for call in self
            .calls
            .iter()
            .filter(|call| !call.effects.change_list.own.is_empty())
        {
            let limit = room.min(LINES_PER_CALL_MAX);
            let mut differences = history.of_calls(&HashSet::from_iter([call.id.clone()]));
            // Each file takes a line at least.
            differences.retain(|it| !patch::is_in_git(&it.path));
            differences.truncate(limit + 1);
            let mut lines = Vec::new();
            patch::for_each(history, &differences, |patch| {
                if lines.len() <= limit {
                    lines.extend(diff_lines(&patch, &history.start.root));
                }
                Ok(())
            })?;
            if lines.len() > limit {
                lines.truncate(limit);
                lines.push(DiffLine::remark(
                    "the rest is left out; `sandtrail changes --patch` prints it",
                ));
            }
            room = room.saturating_sub(lines.len());
            if !lines.is_empty() {
                self.diffs.insert(call.id.clone(), lines);
            }
        }
        Ok(())
    }

    pub(super) fn diff_in_html(&self, call: &str) -> Markup {
        html! {
            @if let Some(lines) = self.diffs.get(call) {
                dt { "diff" }
                dd { pre {
                    @for DiffLine { kind, text } in lines {
                        @let text = clip(text, LINE_WIDTH);
                        @match kind {
                            DiffLineKind::Header => b { (text) },
                            DiffLineKind::Added => ins { (text) },
                            DiffLineKind::Removed => del { (text) },
                            DiffLineKind::Hunk | DiffLineKind::Remark => span.quiet { (text) },
                            DiffLineKind::Context => (text),
                        }
                        "\n"
                    }
                } }
            }
        }
    }

    pub(super) fn diffs_in_markdown(&self) -> Vec<String> {
        let mut paragraphs = Vec::new();
        for call in &self.calls {
            let Some(lines) = self.diffs.get(&call.id) else {
                continue;
            };
            let text =
                Vec::from_iter(lines.iter().map(|line| clip(&line.text, LINE_WIDTH))).join("\n");
            let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
            let fence = "`".repeat(longest.max(2) + 1);
            paragraphs.push(code(&call.one_line()));
            paragraphs.push(format!("{fence}diff\n{text}\n{fence}"));
        }
        paragraphs
    }
}
