//! What is at a path at one moment.

use std::time::Duration;

use rustix::fs::{FileType, Stat};

use crate::event::{FileKind, Time};

/// The BLAKE3 hash of a file's bytes, or of a link's target.
pub type ContentHash = [u8; 32];

/// The clock that stamps files advances in ticks. A second change within one leaves no trace.
pub const CLOCK_TICK: Duration = Duration::from_millis(10);
/// The same for a file system that keeps whole seconds, or only even ones.
const COARSE_CLOCK_TICK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FileState {
    pub kind: FileKind,
    /// It has other names too.
    pub is_linked: bool,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub inode: u64,
    pub modified: Time,
    /// When its inode last changed. `None` if that was too recent to tell it from a later change.
    pub changed: Option<Time>,
    /// `None` unless its content is in the store.
    pub content: Option<ContentHash>,
}

impl FileState {
    /// `now` is a time from before the status was read.
    #[allow(
        clippy::useless_conversion,
        clippy::unnecessary_cast,
        reason = "the types differ between systems"
    )]
    pub fn of(status: &Stat, now: Time) -> FileState {
        let time = |seconds: i64, nanoseconds: i64| {
            Time(
                seconds
                    .saturating_mul(1_000_000_000)
                    .saturating_add(nanoseconds),
            )
        };
        let kind = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => FileKind::File,
            FileType::Symlink => FileKind::Link,
            FileType::Directory => FileKind::Folder,
            _ => FileKind::Special,
        };
        let changed = time(status.st_ctime as i64, status.st_ctime_nsec as i64);
        let tick = if status.st_ctime_nsec == 0 {
            COARSE_CLOCK_TICK
        } else {
            CLOCK_TICK
        };
        FileState {
            kind,
            is_linked: kind.has_content() && status.st_nlink > 1,
            mode: u32::from(status.st_mode) & 0o7777,
            uid: status.st_uid,
            gid: status.st_gid,
            size: if kind.has_content() {
                status.st_size as u64
            } else {
                0
            },
            inode: status.st_ino as u64,
            modified: time(status.st_mtime as i64, status.st_mtime_nsec as i64),
            changed: (changed + tick < now).then_some(changed),
            content: None,
        }
    }

    /// Whether nothing at all has happened to the file between two looks at it.
    pub fn is_untouched_in(&self, later: &FileState) -> bool {
        self.changed.is_some() && self.changed == later.changed && self.is_same_inode(later)
    }

    /// Whether it is the same file with the same size and time, although it may have been renamed.
    pub fn is_same_inode(&self, other: &FileState) -> bool {
        self.inode == other.inode
            && self.kind.is_folder() == other.kind.is_folder()
            && (self.kind.is_folder() || (self.size, self.modified) == (other.size, other.modified))
    }

    /// Whether a user would find the two alike: in type, mode, owner and content.
    pub fn is_alike(&self, other: &FileState) -> bool {
        let has_same_attributes = (self.mode, self.uid) == (other.mode, other.uid);
        match (self.content, other.content) {
            _ if self.kind.is_folder() => other.kind.is_folder() && has_same_attributes,
            _ if self.kind != other.kind || !has_same_attributes => false,
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.is_same_inode(other),
        }
    }
}

/// [`FileState::is_alike`], where either may be absent.
pub fn are_alike(a: Option<&FileState>, b: Option<&FileState>) -> bool {
    match (a, b) {
        (Some(a), Some(b)) => a.is_alike(b),
        (a, b) => a.is_none() && b.is_none(),
    }
}
