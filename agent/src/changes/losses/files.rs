//! The untracked files and uncommitted edits that a run has destroyed.

use std::cell::OnceCell;

use anyhow::Result;
use foldhash::HashMap;

use super::history::{id_on_disk, is_destroyed};
use super::objects::RepositoryEnd;
use super::{FoundLoss, HASHED_SIZE_MAX, UnsavedWork, is_generated, program_of};
use crate::changes::listing::{Listed, Listing};
use crate::changes::state::FileState;
use crate::changes::{ChangeKind, FileChange, path};
use crate::event::{Destruction, FileKind, LostWork, Time};
use crate::trail::TrailReader;

/// How many files of one size are looked at, in search of a copy.
const CANDIDATES_MAX: usize = 64;
const PACKED_ENDINGS: [&str; 5] = [".bz2", ".gpg", ".gz", ".xz", ".zst"];

type WrittenFile<'a> = (&'a [u8], FileState);

pub struct FileJudge<'a> {
    work: &'a UnsavedWork,
    start: &'a Listing,
    /// Each with whether it has been destroyed.
    ends: Vec<(&'a RepositoryEnd<'a>, OnceCell<bool>)>,
    changes: &'a [FileChange],
    /// The files that the run has left, by their sizes.
    written: OnceCell<HashMap<u64, Vec<WrittenFile<'a>>>>,
}

impl<'a> FileJudge<'a> {
    pub fn new(
        work: &'a UnsavedWork,
        start: &'a Listing,
        ends: &'a [RepositoryEnd<'a>],
        changes: &'a [FileChange],
    ) -> FileJudge<'a> {
        FileJudge {
            work,
            start,
            ends: ends.iter().map(|it| (it, OnceCell::new())).collect(),
            changes,
            written: OnceCell::new(),
        }
    }

    pub fn losses(&self, reader: &mut TrailReader) -> Result<Vec<FoundLoss>> {
        let mut losses = Vec::new();
        let deleted = self
            .changes
            .iter()
            .filter(|it| it.kind == ChangeKind::Deleted && !it.is_folder);
        let gone: HashMap<_, _> = deleted
            .filter_map(|it| self.before(&it.path))
            .map(|it| (it.inode, it))
            .collect();
        for change in self.changes {
            let is_candidate = matches!(change.kind, ChangeKind::Deleted | ChangeKind::Modified)
                && !change.is_folder;
            if !is_candidate || change.owner().is_some() || change.is_by_wrapper() {
                continue;
            }
            let Some(relative) = path::relative(&change.path, &self.start.root) else {
                continue;
            };
            let end = self
                .ends
                .iter()
                .find(|(it, _)| path::is_within(&change.path, &it.before.work_tree));
            let is_tracked = end.is_some_and(|(it, _)| it.before.staged(&change.path).is_some());
            if is_generated(relative, is_tracked)
                || self.work.programs.contains(&change.path)
                || self.is_in_cache(relative)
            {
                continue;
            }
            let (stamp, verdict) = match self.start.at(&change.path) {
                Listed::Present(before) if before.kind == FileKind::File && before.size > 0 => {
                    let Some((how, stamp)) =
                        self.destruction(change, end.map(|it| it.0), &gone, reader)?
                    else {
                        continue;
                    };
                    (
                        stamp,
                        self.what_is_lost(&change.path, before, end)
                            .map(|what| (what, how)),
                    )
                }
                Listed::Unknown if change.kind == ChangeKind::Deleted => (
                    change.stamps.len() - 1,
                    Some((LostWork::Unknown, Destruction::Deleted)),
                ),
                _ => continue,
            };
            if let Some((what, how)) = verdict {
                losses.push(FoundLoss {
                    path: change.path.clone(),
                    name: None,
                    what,
                    how,
                    stamp: change.stamps[stamp].clone(),
                });
            }
        }
        Ok(losses)
    }

    fn before(&self, file: &[u8]) -> Option<&'a FileState> {
        self.start.get(path::relative(file, &self.start.root)?)
    }

    /// A folder that was not listed is nearly always one of dependencies, or a cache.
    fn is_in_cache(&self, relative: &[u8]) -> bool {
        let Some(folder) = self.start.unlisted_folder_above(relative) else {
            return false;
        };
        let tag = path::join(
            &path::join(&self.start.root, folder),
            crate::model::paths::folders::CACHE_TAG.as_bytes(),
        );
        path::to_os(&tag).exists()
            || self
                .changes
                .binary_search_by(|it| it.path.cmp(&tag))
                .is_ok()
    }

    /// How a file's content went, and the index of the stamp that did it. `None` for an edit.
    fn destruction(
        &self,
        change: &FileChange,
        end: Option<&RepositoryEnd>,
        gone: &HashMap<u64, &FileState>,
        reader: &mut TrailReader,
    ) -> Result<Option<(Destruction, usize)>> {
        let last = change.stamps.len() - 1;
        let Some(now) = state_on_disk(&change.path).filter(|_| change.kind == ChangeKind::Modified)
        else {
            return Ok(Some((Destruction::Deleted, last)));
        };
        if now.size == 0 {
            return Ok(Some((Destruction::Emptied, last)));
        }
        if gone
            .get(&now.inode)
            .is_some_and(|it| it.is_same_inode(&now))
        {
            return Ok(Some((Destruction::Replaced, last)));
        }
        let Some((end, content)) =
            end.and_then(|it| Some((it, self.content_of(&change.path, it)?)))
        else {
            return Ok(None);
        };
        let mut by_git = Vec::new();
        for (index, stamp) in change.stamps.iter().enumerate() {
            if program_of(stamp.seq, reader)?.as_deref() == Some("git") {
                by_git.push(index);
            }
        }
        let is_git_first =
            program_of(change.stamps[0].first_seq, reader)?.as_deref() == Some("git");
        // Most edits are to files that were as staged, and then only git can roll anything back.
        let staged = end.before.staged(&change.path);
        if by_git.is_empty() && !is_git_first && staged.as_ref().is_none_or(|it| *it == content) {
            return Ok(None);
        }
        let content_now = id_on_disk(&change.path, end.before.id_len);
        let committed = end.committed().and_then(|it| it.get(&change.path));
        let checked_out = end
            .now()
            .filter(|_| by_git.last() == Some(&last))
            .and_then(|it| it.staged(&change.path));
        if [committed, staged.as_ref(), checked_out.as_ref()].contains(&content_now.as_ref()) {
            return Ok(Some((
                Destruction::RolledBack,
                by_git.last().copied().unwrap_or(last),
            )));
        }
        // It was rolled back, and then edited anew. A stash would have left its content behind.
        let was_rolled_back = is_git_first && end.has_object(&content) == Some(false);
        Ok(was_rolled_back.then_some((Destruction::RolledBack, 0)))
    }

    /// git's id for what a file held before the run.
    fn content_of(&self, file: &[u8], end: &RepositoryEnd) -> Option<String> {
        let staged = || {
            end.before.staged(file).filter(|_| {
                self.before(file)
                    .is_some_and(|it| end.before.is_as_staged(file, it))
            })
        };
        self.work.contents.get(file).cloned().or_else(staged)
    }

    /// `None` if git, or another file, still has the content.
    fn what_is_lost(
        &self,
        file: &[u8],
        before: &FileState,
        end: Option<&(&RepositoryEnd, OnceCell<bool>)>,
    ) -> Option<LostWork> {
        let Some((end, destroyed)) = end else {
            return (!self.has_copy(file, before, None)).then_some(LostWork::Untracked);
        };
        let content = self.content_of(file, end);
        let staged = end.before.staged(file);
        let what = if staged.is_some() {
            LostWork::Uncommitted
        } else {
            LostWork::Untracked
        };
        let verdict = if *destroyed.get_or_init(|| is_destroyed(end)) {
            // The loss of the repository stands for all that it held.
            (staged.is_none() || content != staged).then_some(what)?
        } else {
            match end.saved().filter(|_| !end.before.is_opaque) {
                Some(saved)
                    if content.as_ref().is_some_and(|it| saved.ids.contains(it))
                        || saved.new_paths.contains(file) =>
                {
                    return None;
                }
                Some(_) if content.is_some() || staged.is_none() => what,
                None if content.is_some() && content == staged => return None,
                None if staged.is_none() && !end.before.is_opaque => what,
                _ => LostWork::Unknown,
            }
        };
        let content = content.as_deref().map(|id| (id, end.before.id_len));
        (!self.has_copy(file, before, content)).then_some(verdict)
    }

    /// Without the content's id, a new file of the same size and with a like name is taken for a copy.
    fn has_copy(&self, file: &[u8], before: &FileState, content: Option<(&str, usize)>) -> bool {
        let written = self.written.get_or_init(|| {
            let mut by_size = HashMap::<u64, Vec<_>>::default();
            for change in self
                .changes
                .iter()
                .filter(|it| it.kind != ChangeKind::Deleted && !it.is_folder)
            {
                if let Some(state) = state_on_disk(&change.path) {
                    by_size
                        .entry(state.size)
                        .or_default()
                        .push((&*change.path, state));
                }
            }
            by_size
        });
        let same_size = || written.get(&before.size).into_iter().flatten();
        let has_like_name =
            |other: &[u8]| other != file && path::name(other).starts_with(path::name(file));
        let is_copy = |(other, state): &(&[u8], FileState)| match content {
            _ if state.is_same_inode(before) => true,
            Some((id, id_len)) => {
                state.size <= HASHED_SIZE_MAX && id_on_disk(other, id_len).as_deref() == Some(id)
            }
            None => has_like_name(other) || state.modified == before.modified,
        };
        let is_packed = |ending: &&str| {
            self.changes
                .binary_search_by(|it| (*it.path).cmp(&[file, ending.as_bytes()].concat()))
                .is_ok()
        };
        same_size()
            .filter(|(other, _)| has_like_name(other))
            .take(CANDIDATES_MAX)
            .any(is_copy)
            || same_size().take(CANDIDATES_MAX).any(is_copy)
            || PACKED_ENDINGS.iter().any(is_packed)
    }
}

fn state_on_disk(file: &[u8]) -> Option<FileState> {
    let state = FileState::of(&rustix::fs::lstat(path::to_os(file)).ok()?, Time::now());
    (state.kind == FileKind::File).then_some(state)
}
