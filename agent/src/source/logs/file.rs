//! Opening a log file safely, and noticing when it changes.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::content;
use super::reader::HEAD_LEN;

/// A device and an inode number.
pub type Inode = (u64, u64);
/// Changes whenever the file does.
pub type FileVersion = (u64, i64, i64);

pub fn inode(status: &Metadata) -> Inode {
    (status.dev(), status.ino())
}

pub fn version(status: &Metadata) -> FileVersion {
    (status.len(), status.ctime(), status.ctime_nsec())
}

/// The first bytes of a file's text.
pub fn read_head(file: &File) -> Vec<u8> {
    let mut start = Vec::new();
    let _ = content::text_from(file, 0)
        .and_then(|text| text.take(HEAD_LEN as u64).read_to_end(&mut start));
    start
}

/// Opens only a regular file: opening a FIFO could block, and opening a device has side effects.
pub fn open(path: &Path) -> io::Result<File> {
    ensure_regular(&fs::metadata(path)?)?;
    open_with_flags(path, 0)
}

pub fn open_unless_link(path: &Path) -> io::Result<File> {
    ensure_regular(&fs::symlink_metadata(path)?)?;
    open_with_flags(path, libc::O_NOFOLLOW)
}

fn open_with_flags(path: &Path, flags: i32) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY | flags)
        .open(path)?;
    ensure_regular(&file.metadata()?)?;
    Ok(file)
}

/// A handle to `path` as if `root` were the root, reached without following any link.
#[cfg(target_os = "linux")]
pub fn locate_inside(root: &File, path: &Path) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags, ResolveFlags};

    let handle = OFlags::PATH | OFlags::CLOEXEC;
    let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(root, path, handle, Mode::empty(), inside)?.into())
}

#[cfg(not(target_os = "linux"))]
pub fn locate_inside(_root: &File, _path: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Opens a regular file that [`locate_inside`] finds, if it belongs to the user `writer`.
pub fn open_inside(root: &File, path: &Path, writer: Option<u32>) -> io::Result<File> {
    let located = locate_inside(root, path)?;
    let status = located.metadata()?;
    ensure_regular(&status)?;
    // Otherwise a hard link could make us read, for one user, a file that only another may read.
    if ![Some(0), Some(status.uid())].contains(&writer) {
        return Err(io::Error::other(
            "it belongs to another user than its writer",
        ));
    }
    open(Path::new(&format!("/proc/self/fd/{}", located.as_raw_fd())))
}

fn ensure_regular(status: &Metadata) -> io::Result<()> {
    if !status.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(())
}
