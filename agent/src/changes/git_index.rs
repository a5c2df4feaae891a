//! Reads what git's index says is staged, without running git.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

pub const SHA1_LEN: usize = 20;
const SIGNATURE: &[u8] = b"DIRC";
const HEADER_LEN: usize = 12;
/// An entry starts with ten numbers of four bytes.
const STATUS_LEN: usize = 40;
const MODIFIED_AT: usize = 8;
const MODE_AT: usize = 24;
const SIZE_AT: usize = 36;
const EXTENDED_FLAG: u16 = 0x4000;
const STAGE_BITS: u16 = 0x3000;
/// The lengths of a SHA-1 and of a SHA-256 object id.
const ID_LENS: [usize; 2] = [SHA1_LEN, 32];

#[derive(Debug, PartialEq)]
pub struct StagedFile {
    pub path: Vec<u8>,
    pub id: Vec<u8>,
    pub mode: u32,
    /// Not 0 in a conflict.
    pub stage: u16,
}

/// The size and the time that a file had when git last found it equal to what is staged.
#[derive(Clone, Copy, PartialEq)]
pub struct CheckedStatus {
    pub size: u32,
    pub seconds: u32,
    pub nanoseconds: u32,
}

/// `None` unless the bytes are an index of version 2, 3 or 4.
pub fn parse(bytes: &[u8]) -> Option<Vec<StagedFile>> {
    Some(
        parse_with_status(bytes)?
            .into_iter()
            .map(|(file, _)| file)
            .collect(),
    )
}

pub fn parse_with_status(bytes: &[u8]) -> Option<Vec<(StagedFile, CheckedStatus)>> {
    // The index does not say which hash its repository uses.
    ID_LENS
        .into_iter()
        .find_map(|id_len| parse_with(bytes, id_len))
}

fn parse_with(bytes: &[u8], id_len: usize) -> Option<Vec<(StagedFile, CheckedStatus)>> {
    let version = number(bytes.strip_prefix(SIGNATURE)?, 0).filter(|it| (2..=4).contains(it))?;
    let count = number(bytes, 8)?;
    let mut rest = bytes.get(HEADER_LEN..)?;
    let mut files: Vec<(StagedFile, CheckedStatus)> = Vec::new();
    for _ in 0..count {
        let (fixed, after) = rest.split_at_checked(STATUS_LEN + id_len)?;
        let (flags, after) = after.split_first_chunk()?;
        let flags = u16::from_be_bytes(*flags);
        let mut after = after.get(if flags & EXTENDED_FLAG == 0 { 0 } else { 2 }..)?;
        // Version 4 gives each path as an edit of the one before it.
        let mut path = Vec::new();
        if version == 4 {
            let previous = files.last().map_or(&[][..], |(it, _)| &it.path);
            let dropped = take_offset(&mut after)?;
            path.extend(&previous[..previous.len().checked_sub(dropped)?]);
        }
        let end = memchr::memchr(0, after)?;
        path.extend(&after[..end]);
        if usize::from(flags & 0xfff) != path.len().min(0xfff) {
            return None;
        }
        let len = rest.len() - after.len() + end + 1;
        rest = rest.get(
            if version == 4 {
                len
            } else {
                len.next_multiple_of(8)
            }..,
        )?;
        let status = CheckedStatus {
            size: number(fixed, SIZE_AT)?,
            seconds: number(fixed, MODIFIED_AT)?,
            nanoseconds: number(fixed, MODIFIED_AT + 4)?,
        };
        let file = StagedFile {
            path,
            id: fixed[STATUS_LEN..].to_vec(),
            mode: number(fixed, MODE_AT)?,
            stage: flags & STAGE_BITS,
        };
        files.push((file, status));
    }
    Some(files)
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// git's own encoding of a number in a variable count of bytes.
fn take_offset(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *bytes.split_off_first()?;
        value += usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}

/// The id that git gives a content, in hexadecimal. `id_len` tells which hash its repository uses.
pub fn blob_id(content: &[u8], id_len: usize) -> String {
    let mut digest = Context::new(if id_len == SHA256.output_len() {
        &SHA256
    } else {
        &SHA1_FOR_LEGACY_USE_ONLY
    });
    digest.update(format!("blob {}\0", content.len()).as_bytes());
    digest.update(content);
    to_hex(digest.finish().as_ref())
}

pub fn to_hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}
