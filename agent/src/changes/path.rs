//! Paths as bytes, since a file's name need not be text.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use crate::event::text::{Encoding, MASK, unescape};

/// It has no `.` or `..`, and no slash at its end. So the root folder is the empty path.
pub type FilePath = Arc<[u8]>;

/// A path of an event whose object has this `escaped` flag.
pub fn from_text(text: &Arc<str>, is_escaped: bool) -> FilePath {
    if is_escaped {
        unescape(text).into()
    } else {
        text.clone().into()
    }
}

/// The text of a path, and whether that has escapes.
pub fn to_text(path: &[u8]) -> (String, bool) {
    let encoding = Encoding::for_all([path]);
    (encoding.text(path), encoding.escaped)
}

pub fn display(path: &[u8]) -> String {
    to_text(path).0
}

pub fn from_os(path: &Path) -> FilePath {
    let bytes = path.as_os_str().as_bytes();
    bytes.strip_suffix(b"/").unwrap_or(bytes).into()
}

pub fn to_os(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(if path.is_empty() { b"/" } else { path }))
}

/// The rest of a path that lies beneath `folder`.
pub fn relative<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    path.strip_prefix(folder)?.strip_prefix(b"/")
}

/// Whether a path is `folder`, or lies beneath it.
pub fn is_within(path: &[u8], folder: &[u8]) -> bool {
    path == folder || relative(path, folder).is_some()
}

pub fn join(folder: &[u8], rest: &[u8]) -> FilePath {
    [folder, b"/", rest].concat().into()
}

/// Where a path is once the folder `from`, which it is in, has become `to`.
pub fn moved(path: &[u8], from: &[u8], to: &[u8]) -> FilePath {
    [to, &path[from.len()..]].concat().into()
}

/// The folders above a path, the nearest first.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memrchr_iter(b'/', path).map(|slash| &path[..slash])
}

pub fn name(path: &[u8]) -> &[u8] {
    memchr::memrchr(b'/', path).map_or(path, |slash| &path[slash + 1..])
}

/// The paths beneath a folder, in the order of bytes. `0` is the byte after `/`.
pub fn beneath(folder: &[u8]) -> Range<FilePath> {
    [folder, b"/"].concat().into()..[folder, b"0"].concat().into()
}

/// If a secret was masked in a path, the part before that.
pub fn before_mask(path: &[u8]) -> Option<&[u8]> {
    // The test for one byte keeps the common case cheap.
    memchr::memchr(b'[', path)?;
    Some(&path[..memchr::memmem::find(path, MASK.as_bytes())?])
}
