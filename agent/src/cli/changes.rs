//! `sandtrail changes`: shows the net change to files, of a run or of one call.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Result, bail};
use clap::Args;
use foldhash::HashSet;

use super::GlobalArgs;
use super::calls::find_sandbox_or_call;
use crate::changes::fold::FoldFinder;
use crate::changes::snapshot::history::SnapshotHistory;
use crate::changes::snapshot::patch::{self, PatchBody};
use crate::changes::{ChangeCollector, FileChange, WorkspaceFacts, path};
use crate::event::Mode;
use crate::trail::TrailReader;
use crate::view::calls;
use crate::view::changes::{ChangeList, change_rows, diff_lines, remark_on};
use crate::view::completeness::ONLY_FOLDER_COMPARED;
use crate::view::findings::read_coverage_problems;
use crate::view::text::{count, escape};

#[derive(Args)]
pub struct ChangesArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: the
    /// newest sandbox]
    sandbox: Option<String>,
    /// Show only what the call with this id changed
    call: Option<String>,
    /// Print a diff that `git apply` takes. This needs the snapshot of `run --snapshot`. Secrets are
    /// masked on a terminal, but not in a pipe or a file
    #[arg(long, short)]
    patch: bool,
    /// List every file, also those of git, of dependencies and of the agent itself
    #[arg(long, visible_alias = "all")]
    unfold: bool,
}

impl ChangesArgs {
    pub fn execute(mut self, global: &GlobalArgs) -> Result<()> {
        let mut reader = find_sandbox_or_call(global, self.sandbox.take(), &mut self.call)?;
        let name = reader.header.sandbox.name.clone();
        let mut selected = None;
        if let Some(wanted) = &self.call {
            let all = calls::read(&mut reader)?.into_vec();
            selected = Some(calls::with_parts(&all, calls::find(&all, wanted, &name)?));
        }
        let facts = WorkspaceFacts::read(&mut reader)?;
        if reader.mode() == Some(Mode::Logs) && (!facts.had_snapshot || selected.is_some()) {
            let advice = if facts.had_snapshot {
                "leave out the call to see what differs from the snapshot"
            } else {
                "`sandtrail run --snapshot` finds changes even so"
            };
            bail!(
                "{name} was recorded without the probes, so its files were not observed; {advice}"
            );
        }
        if reader.mode() == Some(Mode::Logs) {
            log::warn!("{ONLY_FOLDER_COMPARED}");
        }
        let problems = read_coverage_problems(&mut reader)?;
        if !problems.is_empty() {
            log::warn!("this may not be exact: {}", problems.join("; "));
        }
        let collector = match &selected {
            Some(calls) => ChangeCollector::for_some_calls(facts, calls.clone()),
            None => ChangeCollector::for_run(facts),
        };
        let collector = collector.read(&mut reader)?;
        if collector.is_truncated() {
            log::warn!(
                "there were too many files to follow them all, so later changes are missing"
            );
        }
        let (mut changes, facts) = (collector.of_selection(), &collector.facts);
        if self.patch {
            let history = global.required_snapshot_of(&mut reader, None)?;
            return self.print_patch(&history, selected.as_ref(), (&changes, facts), global);
        }
        if let Some(calls) = &selected {
            drop_unchanged(&mut changes, calls, &mut reader, global);
        }

        let mut printer = global.printer();
        if global.json {
            return Ok(change_rows(&changes, facts).try_for_each(|row| printer.object(&row))?);
        }
        let list = ChangeList::new(&changes, facts, self.unfold);
        if list.is_empty() {
            log::info!("{} changed no files", escape(&self.call.unwrap_or(name)));
        }
        Ok(printer.lines(list.lines(printer.width(), self.unfold))?)
    }

    fn print_patch(
        &self,
        history: &SnapshotHistory,
        calls: Option<&HashSet<Arc<str>>>,
        (changes, facts): (&[FileChange], &WorkspaceFacts),
        global: &GlobalArgs,
    ) -> Result<()> {
        let root = &history.start.root;
        let mut differences =
            calls.map_or_else(|| history.of_run(), |calls| history.of_calls(calls));
        differences.retain(|it| !patch::is_in_git(&it.path));
        let is_for_people = io::stdout().is_terminal() && !global.json;
        let mut folded = differences.len();
        if is_for_people && !self.unfold {
            let folds = FoldFinder::new(changes, facts);
            let hidden: HashSet<_> = changes
                .iter()
                .filter(|it| folds.fold_of(it).is_some())
                .map(|it| &it.path)
                .collect();
            differences.retain(|it| !hidden.contains(&path::join(root, &it.path)));
        }
        folded -= differences.len();

        let mut printer = global.printer();
        let mut not_kept = 0;
        patch::for_each(history, &differences, |patch| {
            if is_for_people {
                return Ok(
                    printer.lines(diff_lines(&patch, root).iter().map(|line| line.painted()))?
                );
            }
            not_kept += usize::from(matches!(patch.body, PatchBody::NotKept));
            if let Some(remark) = remark_on(&patch).filter(|_| not_kept <= REMARKS_MAX) {
                log::warn!(
                    "{}: {}",
                    escape(&path::display(&patch.difference.path)),
                    escape(&remark)
                );
            }
            let (PatchBody::Text(body) | PatchBody::Binary(body)) = &patch.body else {
                return Ok(());
            };
            let bytes = [&patch.header[..], body].concat();
            if global.json {
                let (text, escaped) = path::to_text(&bytes);
                let file = path::display(&path::join(root, &patch.difference.path));
                return Ok(printer.object(
                    &serde_json::json!({"path": file, "patch": text, "escaped": escaped}),
                )?);
            }
            Ok(io::stdout().write_all(&bytes)?)
        })?;
        if not_kept > REMARKS_MAX {
            log::warn!("in all, {} left out", count(not_kept as u64, "file"));
        }
        let is_top = |folder: &&[u8]| path::to_os(&path::join(folder, b".git")).exists();
        let top = std::iter::once(&**root)
            .chain(path::ancestors(root))
            .find(is_top);
        if let Some(inner) = top
            .and_then(|top| path::relative(root, top))
            .filter(|_| !is_for_people)
        {
            log::info!(
                "the folder is within a repository, so apply this with `git apply --directory={}`",
                escape(&path::display(inner))
            );
        }
        if folded > 0 {
            log::info!(
                "{} of dependencies, builds or the agent left out; --unfold shows them",
                count(folded as u64, "path")
            );
        }
        let outside = ChangeList::new(changes, facts, true).outside.len();
        if outside > 0 {
            log::warn!(
                "the patch lacks {} outside the snapshot's folder",
                count(outside as u64, "change")
            );
        }
        Ok(())
    }
}

const REMARKS_MAX: usize = 10;

/// With a snapshot, a file that the calls left as they found it is no change.
fn drop_unchanged(
    changes: &mut Vec<FileChange>,
    calls: &HashSet<Arc<str>>,
    reader: &mut TrailReader,
    global: &GlobalArgs,
) {
    let snapshot = global
        .snapshot_of(reader, None)
        .inspect_err(|error| log::warn!("{error:#}"));
    if let Ok(Some(history)) = snapshot {
        let unchanged = history.unchanged_by(calls);
        changes.retain(|it| it.from.is_some() || !unchanged.contains(&it.path));
    }
}
