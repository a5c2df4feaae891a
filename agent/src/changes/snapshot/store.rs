//! Where one user's snapshots are.
//!
//! | path | what it holds |
//! | --- | --- |
//! | `objects/` | contents, by their hashes |
//! | `runs/ID/start` | the state of each path before the run |
//! | `runs/ID/changes` | the states that paths had later |
//! | `runs/ID/undo` | what each undo replaced |
//! | `latest/` | for each folder, the id of its latest run |
//! | `usage` | numbers of bytes, which add up to the size of the store |

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access, geteuid};

use super::objects::ObjectStore;
use crate::data_dir::DataDir;
use crate::hash::fingerprint;

#[derive(Clone)]
pub struct SnapshotStore(PathBuf);

/// The files of one run's snapshot.
pub struct SnapshotFiles(pub PathBuf);

impl SnapshotStore {
    /// The store in the first of these data folders that this user may write to.
    pub fn locate(folders: &[DataDir]) -> Result<SnapshotStore> {
        let is_writable = |store: &PathBuf| {
            let nearest = store.ancestors().find(|it| it.exists());
            store.exists() || nearest.is_some_and(|it| access(it, AccessFlags::W_OK).is_ok())
        };
        let store = folders
            .iter()
            .map(|it| SnapshotStore::in_folder(it).0)
            .find(is_writable);
        store
            .map(SnapshotStore)
            .context("there is no folder to keep snapshots in; pass --data-dir")
    }

    pub fn in_folder(folder: &DataDir) -> SnapshotStore {
        SnapshotStore(folder.0.join("snapshots").join(geteuid().to_string()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the store, which only its user may enter.
    pub(super) fn prepare(&self) -> Result<()> {
        if let Some(data) = self.0.ancestors().nth(2) {
            DataDir(data.to_owned()).prepare("snapshots")?;
        }
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.0)?;
        let status = fs::symlink_metadata(&self.0)?;
        ensure!(
            status.is_dir() && status.uid() == geteuid().as_raw() && status.mode() & 0o077 == 0,
            "{} must be a folder of your own, with the mode 700",
            self.0.display()
        );
        for name in ["objects", "runs", "latest"] {
            builder.create(self.0.join(name))?;
        }
        Ok(())
    }

    pub(super) fn objects(&self) -> ObjectStore {
        ObjectStore::new(self.0.join("objects"))
    }

    pub(super) fn run(&self, id: &str) -> Option<SnapshotFiles> {
        // An id can come from a trail that somebody else made.
        let is_plain = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_plain.then(|| SnapshotFiles(self.0.join("runs").join(id)))
    }

    /// Oldest first, since ids sort by age.
    pub(super) fn runs(&self) -> io::Result<Vec<SnapshotFiles>> {
        let mut folders = Vec::new();
        for entry in fs::read_dir(self.0.join("runs"))? {
            folders.push(entry?.path());
        }
        folders.sort();
        Ok(folders.into_iter().map(SnapshotFiles).collect())
    }

    pub(super) fn latest_run_of(&self, root: &[u8]) -> Option<SnapshotFiles> {
        self.run(&fs::read_to_string(self.latest_file(root)).ok()?)
    }

    pub(super) fn set_latest_run(&self, root: &[u8], id: &str) -> io::Result<()> {
        fs::write(self.latest_file(root), id)
    }

    fn latest_file(&self, root: &[u8]) -> PathBuf {
        self.0.join(format!("latest/{:016x}", fingerprint(&[root])))
    }

    /// Keeps retention away, for as long as an object may be stored that no journal names yet.
    pub(super) fn lock_shared(&self) -> io::Result<File> {
        let lock = File::open(&self.0)?;
        lock.lock_shared()?;
        Ok(lock)
    }

    pub(super) fn try_lock_exclusive(&self) -> Option<File> {
        let lock = File::open(&self.0).ok()?;
        lock.try_lock().ok()?;
        Some(lock)
    }

    /// A count that fails to be added only delays retention.
    pub(super) fn add_usage(&self, bytes: u64) {
        let file = File::options()
            .create(true)
            .append(true)
            .open(self.0.join("usage"));
        let _ = file.and_then(|mut file| file.write_all(format!("{bytes}\n").as_bytes()));
    }

    pub(super) fn set_usage(&self, bytes: u64) -> io::Result<()> {
        fs::write(self.0.join("usage"), format!("{bytes}\n"))
    }

    pub(super) fn usage(&self) -> u64 {
        let text = fs::read_to_string(self.0.join("usage")).unwrap_or_default();
        text.lines()
            .filter_map(|line| line.parse().ok())
            .fold(0, u64::saturating_add)
    }
}

impl SnapshotFiles {
    pub fn start(&self) -> PathBuf {
        self.0.join("start")
    }

    pub fn changes(&self) -> PathBuf {
        self.0.join("changes")
    }

    pub fn undo(&self) -> PathBuf {
        self.0.join("undo")
    }

    /// A run holds this until it ends, and so does an undo. `None` if another does.
    pub fn try_lock(&self) -> io::Result<Option<File>> {
        let lock = File::open(&self.0)?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(lock)),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }
}
