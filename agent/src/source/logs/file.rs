//! Opening a log file safely, and noticing when it changes.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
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
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    ensure_regular(&file.metadata()?)?;
    Ok(file)
}

pub fn ensure_regular(status: &Metadata) -> io::Result<()> {
    if !status.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(())
}
