//! The folder that holds a store's files, and how to open those.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::event::Time;
use crate::source::logs::file::{self, FileVersion};

/// A file's times advance in steps, so a second change this soon may leave them as they are.
const CLOCK_STEP_NANOSECONDS: u64 = 20_000_000;

pub enum StoreFolder {
    /// The user named it.
    Named(PathBuf),
    /// It was opened inside a sandbox's root, and `writer` is the user that wrote to it.
    Discovered { handle: File, writer: Option<u32> },
}

impl StoreFolder {
    pub fn holding(store: &Path) -> StoreFolder {
        StoreFolder::Named(store.parent().unwrap_or(store).to_owned())
    }

    /// Opens a regular file beneath the folder, unless it is a link.
    pub fn open(&self, name: &Path) -> io::Result<File> {
        match self {
            StoreFolder::Named(folder) => file::open_unless_link(&folder.join(name)),
            StoreFolder::Discovered { handle, writer } => file::open_inside(handle, name, *writer),
        }
    }

    /// The version and the entries of a folder beneath this one.
    pub fn list(&self, name: &Path) -> io::Result<(Option<FileVersion>, fs::ReadDir)> {
        let list = |path: PathBuf| Ok((settled_version(&path.metadata()?), path.read_dir()?));
        match self {
            StoreFolder::Named(folder) => list(folder.join(name)),
            StoreFolder::Discovered { handle, .. } => {
                let located = file::locate_inside(handle, name)?;
                list(format!("/proc/self/fd/{}", located.as_raw_fd()).into())
            }
        }
    }
}

/// A file's version, unless it changed so recently that the next change might not show.
pub fn settled_version(status: &Metadata) -> Option<FileVersion> {
    let changed = nanoseconds(status.ctime(), status.ctime_nsec());
    (Time::now().0.abs_diff(changed) > CLOCK_STEP_NANOSECONDS).then(|| file::version(status))
}

pub fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds
        .saturating_mul(1_000_000_000)
        .saturating_add(fraction)
}
