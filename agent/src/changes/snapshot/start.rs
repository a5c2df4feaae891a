//! Takes a snapshot of a folder before its run starts, and reads that back.

use std::fs;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};

use super::journal::{JournalReader, JournalRecord, JournalWriter, RecordRole};
use super::objects::{KeepError, ObjectStore};
use super::recorder::SnapshotRecorder;
use super::store::{SnapshotFiles, SnapshotStore};
use super::{SnapshotLimits, retention};
use crate::changes::listing::{Listing, ListingEntry, ListingRules, SkipReason};
use crate::changes::parallel;
use crate::changes::path::{self, FilePath};
use crate::changes::root_folder::RootFolder;

/// How many files one thread takes at a time.
const FILES_PER_TASK: usize = 64;

/// What a snapshot holds, and what it does not. Paths are relative.
#[derive(Default)]
pub struct SnapshotCoverage {
    pub files: u64,
    pub bytes: u64,
    pub skipped_folders: Vec<(FilePath, SkipReason)>,
    pub too_large: Vec<FilePath>,
    /// Those that did not fit within the limit for a run.
    pub left_over: Vec<FilePath>,
    pub unreadable: Vec<FilePath>,
}

/// Keeps the contents of `root`. On an error, what it had stored is removed again.
pub fn take(
    store: &SnapshotStore,
    root: &FilePath,
    rules: &ListingRules,
    limits: SnapshotLimits,
) -> Result<(SnapshotRecorder, SnapshotCoverage)> {
    let shown = |path: &[u8]| path::to_os(path).display().to_string();
    let (listing, skipped_folders) =
        Listing::read(root, rules).with_context(|| format!("cannot read {}", shown(root)))?;
    if !listing.is_complete {
        bail!(
            "cannot list {} for its snapshot: it is unreadable, or holds over {} entries",
            shown(root),
            rules.entries_max
        );
    }
    let mut coverage = SnapshotCoverage {
        skipped_folders,
        ..SnapshotCoverage::default()
    };
    let taken = store
        .prepare()
        .and_then(|()| keep_all(store, listing, rules, limits, &mut coverage));
    match taken {
        Ok(recorder) => Ok((recorder, coverage)),
        Err(error) => {
            let _ = retention::collect(store, limits);
            let place = store.path().display();
            Err(anyhow!(
                "cannot keep a snapshot in {place}: {error:#}; make room there, or choose another folder with --data-dir"
            ))
        }
    }
}

fn keep_all(
    store: &SnapshotStore,
    mut listing: Listing,
    rules: &ListingRules,
    limits: SnapshotLimits,
    coverage: &mut SnapshotCoverage,
) -> Result<SnapshotRecorder> {
    let _lock = store.lock_shared()?;
    let objects = store.objects();
    if let Some(previous) = store.latest_run_of(&listing.root) {
        reuse_contents(&previous, &mut listing);
    }
    let size_max = largest_that_fits(&listing, limits);
    let folder = RootFolder::open(&listing.root)?;
    let copied = parallel::try_for_each(listing.entries.chunks_mut(FILES_PER_TASK), |entries| {
        entries
            .iter_mut()
            .try_for_each(|entry| keep(entry, size_max, &objects, &folder))
    });
    store.add_usage(objects.take_added_bytes());
    copied?;
    coverage.count(&listing, size_max, limits);

    // It gets the sandbox's id once there is one.
    let files = store
        .run(&ulid::Ulid::generate().to_string())
        .context("it has no name")?;
    fs::create_dir(&files.0)?;
    let lock = files.try_lock()?;
    if let Err(error) = write(&files, &listing) {
        let _ = fs::remove_dir_all(&files.0);
        return Err(error.into());
    }
    store.add_usage(fs::metadata(files.start())?.len());
    SnapshotRecorder::new(
        store.clone(),
        (files, lock),
        Arc::new(listing),
        rules.clone(),
        limits,
    )
}

fn keep(
    entry: &mut ListingEntry,
    size_max: u64,
    objects: &ObjectStore,
    folder: &RootFolder,
) -> io::Result<()> {
    if entry.state.size > size_max {
        entry.state.content = None;
    } else if entry.state.kind.has_content() && entry.state.content.is_none() {
        match objects.keep(folder, &entry.path, entry.state) {
            Ok(state) => entry.state = state,
            Err(KeepError::Source(_)) => {}
            Err(KeepError::Store(error)) => return Err(error),
        }
    }
    Ok(())
}

/// A file that nothing has touched since the folder's last snapshot is not read again.
fn reuse_contents(previous: &SnapshotFiles, listing: &mut Listing) {
    let Ok(records) = JournalReader::open(&previous.start()) else {
        return;
    };
    let mut records = records.skip(1).peekable();
    for entry in &mut listing.entries {
        while records
            .next_if(|record| *record.path < *entry.path)
            .is_some()
        {}
        if let Some(record) = records.next_if(|record| *record.path == *entry.path)
            && let Some(earlier) = record.state()
            && earlier.is_untouched_in(&entry.state)
        {
            entry.state.content = earlier.content;
        }
    }
}

/// If not all files fit within the limit for a run, the largest are left out.
fn largest_that_fits(listing: &Listing, limits: SnapshotLimits) -> u64 {
    let mut sizes: Vec<_> = listing
        .entries
        .iter()
        .map(|entry| entry.state.size)
        .collect();
    sizes.retain(|size| *size <= limits.file_size);
    sizes.sort_unstable();
    let mut total = 0_u64;
    for size in sizes {
        total += size;
        if total > limits.run_size.min(limits.total_size) {
            return size - 1;
        }
    }
    limits.file_size
}

impl SnapshotCoverage {
    fn count(&mut self, listing: &Listing, size_max: u64, limits: SnapshotLimits) {
        for ListingEntry { path, state } in listing
            .entries
            .iter()
            .filter(|it| it.state.kind.has_content())
        {
            let list = match state.size {
                _ if state.content.is_some() => {
                    self.files += 1;
                    self.bytes += state.size;
                    continue;
                }
                size if size > limits.file_size => &mut self.too_large,
                size if size > size_max => &mut self.left_over,
                _ => &mut self.unreadable,
            };
            list.push((**path).into());
        }
    }
}

fn write(files: &SnapshotFiles, listing: &Listing) -> io::Result<()> {
    let mut journal = JournalWriter::append_to(&files.start())?;
    journal.add(&JournalRecord::mark(RecordRole::Root, &listing.root))?;
    for entry in &listing.entries {
        journal.add(&JournalRecord::of_state(&entry.path, Some(&entry.state)))?;
    }
    journal.add(&JournalRecord::mark(RecordRole::End, b""))?;
    journal.flush()
}

pub fn read(files: &SnapshotFiles) -> Result<Listing> {
    let mut root = None;
    let mut entries = Vec::new();
    for record in JournalReader::open(&files.start())? {
        match (record.role(), record.state(), &root) {
            (RecordRole::Root, ..) => root = Some(FilePath::from(record.path)),
            (RecordRole::State, Some(state), _) => entries.push(ListingEntry {
                path: record.path.into(),
                state,
            }),
            (RecordRole::End, _, Some(root)) => {
                return Ok(Listing::new(root.clone(), entries, true));
            }
            _ => break,
        }
    }
    bail!("its list of files is damaged")
}
