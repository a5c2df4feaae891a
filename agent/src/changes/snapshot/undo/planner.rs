//! Decides what an undo must do at each path, and whether it may.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};

use anyhow::{Context, Result};
use foldhash::HashMap;
use globset::{Glob, GlobSet};
use rustix::fs::{AtFlags, Dir, statat};

use super::log::UndoLog;
use super::plan::{DRAFT_NAME, UndoAction, UndoStep};
use crate::changes::git_index;
use crate::changes::listing::{Listing, ListingRules};
use crate::changes::path::{self, FilePath};
use crate::changes::root_folder::RootFolder;
use crate::changes::snapshot::history::{PathDifference, SnapshotHistory};
use crate::changes::snapshot::patch::is_in_git;
use crate::changes::state::{FileState, are_alike};
use crate::event::{FileKind, Time};

/// The steps that take back some differences, in the order of their paths.
pub fn steps(
    history: &SnapshotHistory,
    differences: &[PathDifference],
    log: &UndoLog,
) -> Result<Vec<UndoStep>> {
    let root = &history.start.root;
    let folder = match RootFolder::open(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        folder => Some(folder.with_context(|| format!("cannot open {}", path::display(root)))?),
    };
    let planner = UndoPlanner {
        history,
        folder,
        log,
    };
    let mut steps = BTreeMap::new();
    for difference in differences {
        let context = || format!("cannot look at {}", path::display(&difference.path));
        steps.extend(
            planner
                .step(difference)
                .with_context(context)?
                .map(|it| (it.path.clone(), it)),
        );
    }
    pair_moves(&mut steps);
    for step in steps.values_mut() {
        if step.is_only_copy && step.action == UndoAction::Remove && !step.is_folder() {
            step.action =
                UndoAction::Leave("it was moved here from a place that cannot be restored");
        }
    }
    planner.keep_objects_in_use(&mut steps)?;
    planner.add_missing_folders(&mut steps)?;
    planner.keep_folders_in_use(&mut steps)?;
    Ok(steps.into_values().collect())
}

struct UndoPlanner<'a> {
    history: &'a SnapshotHistory,
    /// `None` if the run removed the folder itself.
    folder: Option<RootFolder>,
    log: &'a UndoLog,
}

impl UndoPlanner<'_> {
    /// `None` if the path is as it should be.
    fn step(&self, difference: &PathDifference) -> Result<Option<UndoStep>> {
        let PathDifference {
            path,
            before,
            after,
            ..
        } = difference;
        let current = self.current(path, after.as_ref())?;
        let target = before.filter(|it| it.kind != FileKind::Special);
        // A folder that was not listed is known only by its inode.
        let is_other_folder = target.zip(current).is_some_and(|(target, current)| {
            target.kind == FileKind::UnlistedFolder && target.inode != current.inode
        });
        // An undo never goes forward again from a path that an earlier one has put back altogether.
        let is_fully_undone = difference.is_last
            && self.log.placed.contains_key(path)
            && are_alike(current.as_ref(), self.history.start.get(path));
        let is_done =
            (are_alike(current.as_ref(), target.as_ref()) || is_fully_undone) && !is_other_folder;
        if (is_done && difference.with_later.is_empty())
            || (*before)
                .or(current)
                .is_some_and(|it| it.kind == FileKind::Special)
        {
            return Ok(None);
        }
        let action = if let Some(call) = difference.with_later.first() {
            if is_done {
                return Ok(None);
            }
            UndoAction::Conflict(format!("{call} changed it again before a copy was made"))
        } else if !self.is_as_left(difference, current.as_ref()) {
            UndoAction::Conflict(
                if current.is_some() {
                    "it has changed since"
                } else {
                    "it has been removed since"
                }
                .into(),
            )
        } else {
            match target {
                None => UndoAction::Remove,
                Some(target) if target.kind == FileKind::UnlistedFolder => {
                    UndoAction::Leave("the snapshot does not cover this folder")
                }
                Some(target) if target.kind.has_content() && target.content.is_none() => {
                    UndoAction::Leave("it cannot be restored, since its content was not kept")
                }
                Some(_) => UndoAction::Restore,
            }
        };
        Ok(Some(UndoStep {
            path: path.clone(),
            action,
            current,
            target,
            is_only_copy: difference.is_only_copy,
            with_earlier: difference.with_earlier.clone(),
        }))
    }

    /// The state of a path now, with the hash of its content, which need not be in the store.
    fn current(&self, path: &[u8], expected: Option<&FileState>) -> io::Result<Option<FileState>> {
        let Some(folder) = &self.folder else {
            return Ok(None);
        };
        let Some(state) = folder.state(path)? else {
            return Ok(None);
        };
        let content = match (state.kind, expected) {
            (_, Some(expected)) if expected.is_untouched_in(&state) => expected.content,
            (FileKind::Link, _) => Some(blake3::hash(&folder.read_link(path)?).into()),
            (FileKind::File, _) => Some(
                blake3::Hasher::new()
                    .update_reader(folder.open_file(path)?)?
                    .finalize()
                    .into(),
            ),
            _ => None,
        };
        Ok(Some(FileState { content, ..state }))
    }

    /// Whether a path holds what the run left there, or what an earlier undo made of that.
    fn is_as_left(&self, difference: &PathDifference, current: Option<&FileState>) -> bool {
        let is_like = |state: Option<&FileState>| match (state, current) {
            // A folder's mode is not worth refusing for.
            (Some(state), Some(current)) if state.kind.is_folder() => current.kind.is_folder(),
            _ => are_alike(state, current) || self.is_refreshed_index(&difference.path, state),
        };
        let placed = self.log.placed.get(&difference.path);
        // Turning a file into a folder takes two steps, and an interruption can come between them.
        let is_half_done = self.log.is_interrupted && placed.is_some() && current.is_none();
        is_like(difference.after.as_ref())
            || is_half_done
            || placed.is_some_and(|placed| difference.is_last && is_like(placed.as_ref()))
    }

    /// `git status` rewrites the index, without changing what is staged.
    fn is_refreshed_index(&self, path: &[u8], expected: Option<&FileState>) -> bool {
        let staged = || {
            let mut now = Vec::new();
            self.folder
                .as_ref()?
                .open_file(path)
                .ok()?
                .read_to_end(&mut now)
                .ok()?;
            let then = self.history.content(expected?).ok()??;
            git_index::parse(&now).zip(git_index::parse(&then))
        };
        path::name(path) == b"index"
            && is_in_git(path)
            && staged().is_some_and(|(now, then)| now == then)
    }

    /// git's new objects stay if the repository has a ref or an index that is newer than they are,
    /// and that stays too. That may need them.
    fn keep_objects_in_use(&self, steps: &mut BTreeMap<FilePath, UndoStep>) -> io::Result<()> {
        let mut oldest = BTreeMap::<FilePath, Time>::new();
        for step in steps.values().filter(|it| it.action == UndoAction::Remove) {
            if let (Some(repository), Some(current)) =
                (repository_of_object(&step.path), step.current)
            {
                let made = current.changed.unwrap_or(current.modified);
                oldest
                    .entry(repository.into())
                    .and_modify(|it| *it = made.min(*it))
                    .or_insert(made);
            }
        }
        for (repository, made) in oldest {
            if !self.has_newer_files(&repository, made, steps)? {
                continue;
            }
            for (path, step) in steps.range_mut(path::beneath(&path::join(&repository, b"objects")))
            {
                if step.action == UndoAction::Remove && repository_of_object(path).is_some() {
                    step.action = UndoAction::Leave("newer work in the repository may need it");
                }
            }
        }
        Ok(())
    }

    fn has_newer_files(
        &self,
        repository: &[u8],
        since: Time,
        steps: &BTreeMap<FilePath, UndoStep>,
    ) -> io::Result<bool> {
        let skipped = Glob::new("{objects,lfs,modules}")
            .and_then(|it| GlobSet::new([it]))
            .unwrap_or_default();
        let rules = ListingRules {
            skipped,
            entries_max: usize::MAX,
            ..ListingRules::default()
        };
        let (listing, _) =
            Listing::read(&path::join(&self.history.start.root, repository), &rules)?;
        for entry in listing
            .entries
            .iter()
            .filter(|it| it.state.kind.has_content())
        {
            let path = path::join(repository, &entry.path);
            let is_older = entry.state.changed.is_some_and(|it| it < since);
            if is_older || steps.get(&path).is_some_and(UndoStep::changes_its_path) {
                continue;
            }
            let at_start = self.history.start.get(&path);
            if !are_alike(self.current(&path, at_start)?.as_ref(), at_start)
                && !self.is_refreshed_index(&path, at_start)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A file can only be put into a real folder.
    fn add_missing_folders(&self, steps: &mut BTreeMap<FilePath, UndoStep>) -> io::Result<()> {
        let is_placed = |step: &&UndoStep| step.changes_its_path() && step.target.is_some();
        let placed: Vec<_> = steps
            .values()
            .filter(is_placed)
            .map(|step| step.path.clone())
            .collect();
        let mut checked = foldhash::HashSet::default();
        for folder in placed
            .iter()
            .flat_map(|it| path::ancestors(it))
            .filter(|it| checked.insert(*it))
        {
            if steps
                .get(folder)
                .is_some_and(|step| step.target.is_some_and(|it| it.kind.is_folder()))
            {
                continue;
            }
            let current = self.current(folder, None)?;
            let action = match current {
                Some(state) if state.kind.is_folder() => continue,
                Some(_) => UndoAction::Conflict(
                    "it must be a folder, for the files that go into it".into(),
                ),
                None => UndoAction::Restore,
            };
            let usual = FileState {
                kind: FileKind::Folder,
                mode: 0o755,
                ..FileState::default()
            };
            let listed = self
                .history
                .start
                .get(folder)
                .filter(|it| it.kind == FileKind::Folder);
            let target = Some(listed.copied().unwrap_or(usual));
            steps.insert(
                folder.into(),
                UndoStep {
                    path: folder.into(),
                    action,
                    current,
                    target,
                    is_only_copy: false,
                    with_earlier: Vec::new(),
                },
            );
        }
        Ok(())
    }

    /// A folder stays if anything in it does. The deepest are decided first.
    fn keep_folders_in_use(&self, steps: &mut BTreeMap<FilePath, UndoStep>) -> io::Result<()> {
        let loses_folder = |step: &&UndoStep| {
            matches!(step.action, UndoAction::Remove | UndoAction::Restore)
                && step.current.is_some_and(|it| it.kind.is_folder())
                && !step.target.is_some_and(|it| it.kind.is_folder())
        };
        let folders: Vec<_> = steps
            .values()
            .rev()
            .filter(loses_folder)
            .map(|it| it.path.clone())
            .collect();
        for folder in folders {
            let is_leaving = |path: &FilePath| {
                steps
                    .get(path)
                    .is_some_and(|it| it.changes_its_path() && it.target.is_none())
            };
            let gets_files = steps
                .range(path::beneath(&folder))
                .any(|(_, it)| it.changes_its_path() && it.target.is_some());
            if (gets_files || !self.entries_of(&folder)?.iter().all(is_leaving))
                && let Some(step) = steps.get_mut(&folder)
            {
                step.action = match step.target {
                    Some(_) => {
                        UndoAction::Conflict("it is now a folder that holds other files".into())
                    }
                    None => UndoAction::Leave("this folder holds other files"),
                };
            }
        }
        Ok(())
    }

    fn entries_of(&self, folder: &FilePath) -> io::Result<Vec<FilePath>> {
        let Some(root) = &self.folder else {
            return Ok(Vec::new());
        };
        let open = root.open_folder(folder)?;
        let mut paths = Vec::new();
        for entry in Dir::read_from(&open)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b".." | DRAFT_NAME)
                && statat(&open, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
            {
                paths.push(path::join(folder, name));
            }
        }
        Ok(paths)
    }
}

/// The `.git` folder, or a submodule's, whose objects a path is among.
fn repository_of_object(path: &[u8]) -> Option<&[u8]> {
    let objects = path::ancestors(path).find(|it| path::name(it) == b"objects")?;
    path::ancestors(objects).next().filter(|it| is_in_git(it))
}

/// What was not kept can still be put back if the run only moved it.
fn pair_moves(steps: &mut BTreeMap<FilePath, UndoStep>) {
    let removed = steps
        .values()
        .filter(|step| step.action == UndoAction::Remove);
    let mut by_inode: HashMap<_, _> = removed
        .filter_map(|it| Some((it.current?.inode, (it.path.clone(), it.current?))))
        .collect();
    let mut moved_away = Vec::new();
    for step in steps.values_mut() {
        if let (UndoAction::Leave(_), Some(target)) = (&step.action, step.target)
            && step
                .current
                .is_none_or(|it| it.kind.has_content() && target.kind.has_content())
            && let Some((source, state)) = by_inode.remove(&target.inode)
            && target.is_same_inode(&state)
        {
            step.action = UndoAction::MoveBack(source.clone());
            moved_away.push(source);
        }
    }
    for source in moved_away {
        // What the run made in a folder that moves back goes with it.
        steps
            .extract_if(path::beneath(&source), |_, _| true)
            .for_each(drop);
        if let Some(step) = steps.get_mut(&source) {
            step.action = UndoAction::MoveAway;
        }
    }
}
