//! `sandtrail undo`: puts files back from a run's snapshot.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use foldhash::HashSet;

use super::GlobalArgs;
use crate::changes::path::{self, FilePath};
use crate::changes::snapshot::history::{PathDifference, SnapshotHistory};
use crate::changes::snapshot::undo::UndoPlan;
use crate::event::Mode;
use crate::model::paths::resolve;
use crate::sandbox::User;
use crate::trail::TrailReader;
use crate::trail::is_unreadable;
use crate::view::calls;
use crate::view::changes::undo::{lasting_effects, plan_lines, step_json};
use crate::view::completeness::ONLY_FOLDER_COMPARED;
use crate::view::summary::next_command;
use crate::view::text::{count, escape};

#[derive(Args)]
pub struct UndoArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: the
    /// newest sandbox]
    sandbox: Option<String>,
    /// Put back only these files or folders
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Undo only what this call changed
    #[arg(long, value_name = "ID", conflicts_with = "from")]
    call: Option<String>,
    /// Undo what this call and every later one changed
    #[arg(long, value_name = "ID")]
    from: Option<String>,
    /// Take back the latest undo
    #[arg(long, conflicts_with_all = ["paths", "call", "from"])]
    redo: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// Show the plan, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
}

impl UndoArgs {
    pub fn execute(mut self, global: &GlobalArgs) -> Result<()> {
        let mut reader = self.find_sandbox(global)?;
        // What a sandbox has left in its folder must not be handled with root's rights.
        let sudoer = User::sudo_caller();
        if let Some(user) = sudoer {
            user.become_permanently()?;
        }
        let name = escape(&reader.header.sandbox.name);
        let history = global.required_snapshot_of(&mut reader, sudoer)?;
        ensure!(
            self.dry_run || !reader.is_live(),
            "{name} is still running; end it first, or see the plan with --dry-run"
        );
        let calls = self.selected_calls(&mut reader)?;
        let plan = if self.redo {
            UndoPlan::redo(&history)?.with_context(|| format!("{name} has no undo to take back"))?
        } else {
            UndoPlan::undo(&history, &self.differences(&history, calls.as_ref())?)?
        };

        let root = &history.start.root;
        let mut printer = global.printer();
        let printed = if global.json {
            plan.steps
                .iter()
                .try_for_each(|step| printer.object(&step_json(step, root)))
        } else {
            printer.lines(plan_lines(&plan.steps, root))
        };
        super::ignore_broken_pipe(printed)?;
        if history.is_guessed && !self.redo {
            log::warn!(
                "the trail may have missed changes, so all that changed in the folder during the run counts as the run's"
            );
        }
        if !self.redo && self.paths.is_empty() {
            if reader.mode() == Some(Mode::Logs) {
                log::warn!("{ONLY_FOLDER_COMPARED}");
            }
            for sentence in lasting_effects(&mut reader, &history.start, calls.as_ref())? {
                log::warn!("{sentence}");
            }
        }
        let conflicts: Vec<_> = plan.conflicts().collect();
        if let Some(first) = conflicts.first() {
            let advice = if self.redo {
                "put those files back as the undo left them, and try again"
            } else if self.call.is_some() {
                "use --from to undo later calls too, or name the other paths"
            } else {
                "name the other paths to put back only those"
            };
            bail!(
                "nothing was changed, because of {}, starting with {}; {advice}",
                count(conflicts.len() as u64, "conflict"),
                escape(&path::display(&first.path))
            );
        }
        if !plan.has_work() {
            log::info!("there is nothing to put back");
        }
        if self.dry_run {
            return Ok(());
        }
        let place = escape(&path::display(root));
        if plan.has_work() && !self.yes {
            confirm(&format!("Do this in {place}?"))?;
        }
        plan.apply()?;
        if plan.has_work() && !self.redo {
            let again = next_command(
                "undo",
                &reader.header.sandbox.id,
                global.data_dir.as_deref(),
            );
            log::info!("done in {place}; to take this back: {again} --redo");
        } else if plan.has_work() {
            log::info!("done in {place}");
        }
        Ok(())
    }

    /// The first argument may be a path of the newest sandbox.
    fn find_sandbox(&mut self, global: &GlobalArgs) -> Result<TrailReader> {
        let catalog = global.catalog();
        let found = global.open_trail(self.sandbox.as_deref());
        if found.as_ref().is_err_and(|error| !is_unreadable(error))
            && !self.redo
            && let Some(first) = &self.sandbox
            && let Ok(newest) = catalog.find(None)
        {
            self.paths.insert(0, first.into());
            self.sandbox = None;
            return Ok(newest);
        }
        found
    }

    fn selected_calls(&self, reader: &mut TrailReader) -> Result<Option<HashSet<Arc<str>>>> {
        let Some(wanted) = self.call.as_ref().or(self.from.as_ref()) else {
            return Ok(None);
        };
        let all = calls::read(reader)?.into_vec();
        let first = calls::find(&all, wanted, &reader.header.sandbox.name)?;
        ensure!(
            reader.mode() != Some(crate::event::Mode::Logs),
            "without the probes, it is not known which call changed which file; undo the whole run, or name paths"
        );
        let mut selected = calls::with_parts(&all, first);
        if self.from.is_some() {
            selected.extend(
                all.iter()
                    .skip_while(|call| call.id != first.id)
                    .map(|call| call.id.clone()),
            );
        }
        Ok(Some(selected))
    }

    /// A renamed file is put back under both of its names, whichever of them is given.
    fn differences(
        &self,
        history: &SnapshotHistory,
        calls: Option<&HashSet<Arc<str>>>,
    ) -> Result<Vec<PathDifference>> {
        let mut differences = match calls {
            Some(calls) => history.of_calls(calls),
            None => UndoPlan::differences_of_run(history)?,
        };
        if self.paths.is_empty() {
            return Ok(differences);
        }
        let mut wanted = HashSet::default();
        for given in &self.paths {
            let relative = relative_to(&history.start.root, given)?;
            let within = differences
                .iter()
                .filter(|it| relative.is_empty() || path::is_within(&it.path, &relative));
            let within: Vec<_> = within.map(|it| it.path.clone()).collect();
            ensure!(
                !within.is_empty(),
                "the snapshot has no change at {}, and no sandbox has that name; `sandtrail changes` lists the changes",
                given.display()
            );
            wanted.extend(within.iter().flat_map(|it| history.other_names(it)));
            wanted.extend(within);
        }
        differences.retain(|it| wanted.contains(&it.path));
        Ok(differences)
    }
}

/// A relative path starts from the current folder if that is in the snapshot's, and else from that.
fn relative_to(root: &[u8], given: &Path) -> Result<FilePath> {
    let current = std::env::current_dir()
        .ok()
        .filter(|it| path::is_within(&path::from_os(it), root));
    let whole = current.as_deref().unwrap_or(path::to_os(root)).join(given);
    let whole = whole
        .to_str()
        .map_or(whole.clone(), |text| resolve("/", text));
    // The way to the snapshot's folder may lead through a link.
    for folder in whole.ancestors() {
        if [Some(folder.to_owned()), folder.canonicalize().ok()]
            .contains(&Some(path::to_os(root).to_owned()))
        {
            return Ok(path::from_os(whole.strip_prefix(folder)?));
        }
    }
    bail!(
        "{} is outside {}, which is all that the snapshot holds",
        given.display(),
        path::display(root)
    )
}

fn confirm(question: &str) -> Result<()> {
    if io::stdin().is_terminal() {
        write!(io::stderr(), "{question} [y/N] ")?;
    } else {
        bail!("nothing was changed, since there is no terminal to ask on; add --yes to go ahead");
    }
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(
        matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"),
        "nothing was changed"
    );
    Ok(())
}
