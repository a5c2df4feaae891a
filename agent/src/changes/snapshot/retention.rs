//! Removes the oldest snapshots, and the objects that only they used.

use std::fs;
use std::io;
use std::time::Duration;

use anyhow::Result;
use foldhash::HashSet;

use super::SnapshotLimits;
use super::journal::JournalReader;
use super::objects::room_for;
use super::store::{SnapshotFiles, SnapshotStore};
use crate::changes::state::ContentHash;

/// Collecting reads every snapshot, so it waits until one is this much over its age, as a share.
const AGE_SLACK_DIVISOR: u32 = 10;

/// Collects if the store is over a limit.
pub fn apply(store: &SnapshotStore, limits: SnapshotLimits) -> Result<()> {
    let age_max = limits.age + limits.age / AGE_SLACK_DIVISOR;
    let has_expired = store
        .runs()?
        .first()
        .is_some_and(|run| age_of(run) > age_max);
    if has_expired || store.usage() > limits.total_size {
        collect(store, limits)?;
    }
    Ok(())
}

/// Keeps the newest snapshots that fit, and those that are in use. If another process is storing
/// something, this is left for a later run.
pub fn collect(store: &SnapshotStore, limits: SnapshotLimits) -> io::Result<()> {
    let Some(_lock) = store.try_lock_exclusive() else {
        return Ok(());
    };
    let mut kept = HashSet::default();
    let mut total = 0;
    let mut is_full = false;
    for run in store.runs()?.iter().rev() {
        let lock = run.try_lock()?;
        let (contents, size) = contents_of(run, &kept)?;
        is_full |= total + size > limits.total_size;
        if lock.is_some() && (is_full || age_of(run) > limits.age) {
            // Without this file, what is left of the snapshot is never used.
            let _ = fs::remove_file(run.start());
            fs::remove_dir_all(&run.0)?;
        } else {
            kept.extend(contents);
            total += size;
        }
    }
    remove_objects_but(store, &kept)?;
    store.set_usage(total)
}

/// The objects of a snapshot that are not among `known`, and the room that they and it take.
fn contents_of(
    run: &SnapshotFiles,
    known: &HashSet<ContentHash>,
) -> io::Result<(HashSet<ContentHash>, u64)> {
    let mut contents = HashSet::default();
    let mut size = 0;
    for journal in [run.start(), run.changes(), run.undo()] {
        let Ok(status) = fs::metadata(&journal) else {
            continue;
        };
        size += status.len();
        // A journal that cannot be read may be a later release's, whose objects must stay.
        for record in JournalReader::open(&journal)? {
            for state in record.state().into_iter().chain(record.target()) {
                if let Some(content) = state.content
                    && !known.contains(&content)
                    && contents.insert(content)
                {
                    size += room_for(state.size);
                }
            }
        }
    }
    Ok((contents, size))
}

/// Drafts go too, since nobody is writing one.
fn remove_objects_but(store: &SnapshotStore, kept: &HashSet<ContentHash>) -> io::Result<()> {
    for folder in fs::read_dir(store.objects().folder())? {
        let folder = folder?;
        for object in fs::read_dir(folder.path())? {
            let object = object?;
            let name = [folder.file_name(), object.file_name()]
                .map(|it| it.into_encoded_bytes())
                .concat();
            if !blake3::Hash::from_hex(name).is_ok_and(|hash| kept.contains(hash.as_bytes())) {
                fs::remove_file(object.path())?;
            }
        }
    }
    Ok(())
}

/// The time since the run ended, or since its last undo.
fn age_of(run: &SnapshotFiles) -> Duration {
    let ages = [run.changes(), run.undo()].map(|it| {
        Some(
            fs::metadata(it)
                .ok()?
                .modified()
                .ok()?
                .elapsed()
                .unwrap_or_default(),
        )
    });
    ages.into_iter().flatten().min().unwrap_or(Duration::MAX)
}
