//! The repositories, commits and stashes that a run has destroyed.

use super::FoundLoss;
use super::objects::RepositoryEnd;
use super::repository::{self, STASH};
use crate::changes::git_index::blob_id;
use crate::changes::tracked_file::ChangeStamp;
use crate::changes::{ChangeKind, FileChange, path};
use crate::event::{Destruction, LostWork};
use crate::model::Operation;
use crate::trail::TrailReader;
use anyhow::Result;

/// Each takes a few runs of git to judge.
const REFS_JUDGED_MAX: usize = 32;

pub fn losses(end: &RepositoryEnd, changes: &[FileChange]) -> Vec<FoundLoss> {
    let before = end.before;
    let folder = path::from_os(&before.common_folder);
    let change_of = |name: &str| {
        let file = path::join(&folder, name.as_bytes());
        changes
            .iter()
            .find(|it| it.path == file || it.from.as_ref() == Some(&file))
    };
    let last_stamp = |names: &[&str]| {
        names
            .iter()
            .find_map(|name| change_of(name)?.stamps.last().cloned())
    };
    let loss = |name: Option<String>, what, how, stamp: ChangeStamp| FoundLoss {
        path: folder.clone(),
        name,
        what,
        how,
        stamp,
    };
    if before.refs.is_empty() || !changes.iter().any(|it| path::is_within(&it.path, &folder)) {
        return Vec::new();
    }
    if is_destroyed(end) {
        let deleted = |it: &&FileChange| {
            it.kind == ChangeKind::Deleted
                && path::is_within(&it.path, &path::join(&folder, b"objects"))
        };
        let stamp = changes
            .iter()
            .rfind(deleted)
            .and_then(|it| it.stamps.last().cloned());
        return Vec::from_iter(
            stamp.map(|stamp| loss(None, LostWork::Repository, Destruction::Deleted, stamp)),
        );
    }
    let Some(now) = end.now().filter(|it| !it.is_opaque) else {
        return Vec::new();
    };

    let mut losses = Vec::new();
    let is_own = |name: &str| {
        name == "HEAD" || name.starts_with("refs/heads/") || name.starts_with("refs/tags/")
    };
    let moved = before
        .refs
        .iter()
        .filter(|(name, id)| is_own(name) && now.refs.get(*name) != Some(id));
    for (name, id) in moved.take(REFS_JUDGED_MAX) {
        if let Some(stamp) = last_stamp(&[name, "packed-refs"])
            && are_commits_lost(end, id) == Some(true)
        {
            let how = if now.refs.contains_key(name) {
                Destruction::RolledBack
            } else {
                Destruction::Deleted
            };
            let name = name
                .replace("refs/heads/", "the branch ")
                .replace("refs/tags/", "the tag ");
            losses.push(loss(Some(name), LostWork::Commits, how, stamp));
        }
    }
    let dropped = before
        .stashes
        .iter()
        .filter(|(id, _)| !now.tips().any(|it| it == id));
    for (id, message) in dropped.take(REFS_JUDGED_MAX) {
        if let Some(stamp) = last_stamp(&[&format!("logs/{STASH}"), STASH])
            && is_stash_lost(end, id, changes) == Some(true)
        {
            losses.push(loss(
                Some(message.clone()),
                LostWork::Stash,
                Destruction::Deleted,
                stamp,
            ));
        }
    }
    losses
}

/// What one call has stashed is lost only when a later one drops that stash.
pub fn blame_dropped_stashes(losses: &mut [FoundLoss], reader: &mut TrailReader) -> Result<()> {
    if losses.is_empty() {
        return Ok(());
    }
    let log = format!("/logs/{STASH}");
    let mut stamps = Vec::new();
    reader.for_each_on_paths(
        |path| path.ends_with(&log),
        &Default::default(),
        u64::MAX,
        |entry| {
            let event = entry.event;
            if event.error.is_none() && Operation::of(&event).changed_path().is_some() {
                stamps.push(ChangeStamp {
                    seq: entry.seq,
                    first_seq: entry.seq,
                    time: event.time,
                    cause: event.cause,
                });
            }
        },
    )?;
    for loss in losses
        .iter_mut()
        .filter(|it| it.what >= LostWork::Uncommitted)
    {
        if let Some(last) = stamps.last().filter(|last| last.seq > loss.stamp.seq)
            && stamps.iter().any(|it| it.cause == loss.stamp.cause)
        {
            loss.stamp = last.clone();
        }
    }
    Ok(())
}

/// Whether the repository has gone, or a new one has taken its place.
pub fn is_destroyed(end: &RepositoryEnd) -> bool {
    let Some(now) = end.now() else {
        return true;
    };
    let has_kept_a_ref = end
        .before
        .refs
        .values()
        .any(|id| now.tips().any(|it| it == id));
    !has_kept_a_ref
        && !end.before.refs.is_empty()
        && end
            .before
            .refs
            .values()
            .take(REFS_JUDGED_MAX)
            .all(|id| end.has_object(id) == Some(false))
}

/// Commits are not lost if they were rewritten, or if what they ended with is still somewhere. That a
/// stash was made on top of them does not keep them.
fn are_commits_lost(end: &RepositoryEnd, tip: &String) -> Option<bool> {
    let now = end.now()?;
    if !end.has_object(tip)? {
        return Some(true);
    }
    let dropped = end.authorships([tip].into_iter(), now.branch_tips())?;
    let new = end.authorships(now.tips(), end.before.tips())?;
    if dropped.iter().all(|it| new.contains(it)) {
        return Some(false);
    }
    let last = end.tree(tip)?;
    let mut blobs = end.blobs([tip].into_iter(), now.branch_tips())?;
    blobs.retain(|(id, file)| last.get(file) == Some(id) && now.staged(file).as_ref() != Some(id));
    // After `git reset`, the work is in the folder, and may have been worked on since.
    let checked_out = now
        .head
        .as_ref()
        .and_then(|head| end.tree(head))
        .unwrap_or_default();
    let saved = end.saved()?;
    Some(blobs.iter().any(|(_, file)| {
        let content = id_on_disk(file, now.id_len);
        !saved.new_paths.contains(file)
            && (content.is_none() || content.as_ref() == checked_out.get(file))
    }))
}

/// A stash is not lost if it was applied, which writes its files.
fn is_stash_lost(end: &RepositoryEnd, id: &String, changes: &[FileChange]) -> Option<bool> {
    let now = end.now()?;
    if !end.has_object(id)? {
        return Some(true);
    }
    let committed = end.committed()?;
    Some(
        end.blobs([id].into_iter(), now.tips())?
            .iter()
            .any(|(id, file)| {
                let content = id_on_disk(file, now.id_len);
                let was_written = changes.iter().any(|it| it.path == *file)
                    && content.is_some()
                    && content.as_ref() != committed.get(file);
                content.as_ref() != Some(id) && !was_written
            }),
    )
}

pub fn id_on_disk(file: &[u8], id_len: usize) -> Option<String> {
    Some(blob_id(&repository::read(path::to_os(file))?, id_len))
}
