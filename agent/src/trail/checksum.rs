//! The checksum of a finished trail. SQLite notices damage to a file's structure, but not to the
//! text and numbers in its rows.
//!
//! The checksum follows the last page, where SQLite does not look. A copy that SQLite makes has
//! none, and so never a stale one.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

const MAGIC: [u8; 8] = *b"sandsum1";
/// The magic, a hash of the sandbox's name, and a hash of the pages.
const TRAILER_LEN: u64 = 24;
/// Every size of a page is a multiple of this.
const PAGE_SIZE_MIN: u64 = 512;

#[derive(Debug, PartialEq)]
pub enum ChecksumVerdict {
    Matches,
    /// The trail is unfinished, or is a copy, or an earlier release wrote it.
    Absent,
    Differs,
}

/// Adds the checksum to a trail whose write-ahead log has been merged.
pub fn append(path: &Path, name: &str) -> io::Result<()> {
    let mut file = File::options().read(true).append(true).open(path)?;
    let len = file.metadata()?.len();
    let trailer = [MAGIC, name_hash(name), pages_hash(&file, len)?].concat();
    file.write_all(&trailer)
        .inspect_err(|_| _ = file.set_len(len))
}

/// Takes the checksum off a trail that is about to be written again.
pub fn remove(path: &Path) -> io::Result<()> {
    let len = path.metadata()?.len();
    if len % PAGE_SIZE_MIN == TRAILER_LEN {
        let file = File::options().write(true).open(path)?;
        file.set_len(len - TRAILER_LEN)?;
    }
    Ok(())
}

pub fn verify(path: &Path) -> io::Result<ChecksumVerdict> {
    let len = path.metadata()?.len();
    if len % PAGE_SIZE_MIN == 0 {
        return Ok(ChecksumVerdict::Absent);
    }
    let file = File::open(path)?;
    Ok(match read_trailer(&file, len) {
        Some([_, _, stored]) if stored == pages_hash(&file, len - TRAILER_LEN)? => {
            ChecksumVerdict::Matches
        }
        _ => ChecksumVerdict::Differs,
    })
}

/// Whether the sandbox had this name when its trail was finished. `None` if there is no checksum.
pub fn is_named(path: &Path, name: &str) -> Option<bool> {
    let len = path.metadata().ok()?.len();
    if len % PAGE_SIZE_MIN != TRAILER_LEN {
        return None;
    }
    let [_, stored, _] = read_trailer(&File::open(path).ok()?, len)?;
    Some(stored == name_hash(name))
}

fn read_trailer(file: &File, len: u64) -> Option<[[u8; 8]; 3]> {
    let mut trailer = [[0; 8]; 3];
    file.read_exact_at(trailer.as_flattened_mut(), len.checked_sub(TRAILER_LEN)?)
        .ok()?;
    (trailer[0] == MAGIC).then_some(trailer)
}

fn name_hash(name: &str) -> [u8; 8] {
    xxh3_64(name.as_bytes()).to_le_bytes()
}

fn pages_hash(file: &File, len: u64) -> io::Result<[u8; 8]> {
    let mut hash = Xxh3::new();
    io::copy(
        &mut BufReader::with_capacity(256 << 10, file.take(len)),
        &mut hash,
    )?;
    Ok(hash.digest().to_le_bytes())
}
