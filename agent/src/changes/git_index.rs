//! Reads what git's index says is staged, without running git.

const SIGNATURE: &[u8] = b"DIRC";
const HEADER_LEN: usize = 12;
/// An entry starts with ten numbers of four bytes, of which the mode is the seventh.
const STATUS_LEN: usize = 40;
const MODE_AT: usize = 24;
const EXTENDED_FLAG: u16 = 0x4000;
const STAGE_BITS: u16 = 0x3000;
/// The lengths of a SHA-1 and of a SHA-256 object id.
const ID_LENS: [usize; 2] = [20, 32];

#[derive(Debug, PartialEq)]
pub struct StagedFile {
    pub path: Vec<u8>,
    pub id: Vec<u8>,
    pub mode: u32,
    /// Not 0 in a conflict.
    pub stage: u16,
}

/// `None` unless the bytes are an index of version 2, 3 or 4.
pub fn parse(bytes: &[u8]) -> Option<Vec<StagedFile>> {
    // The index does not say which hash its repository uses.
    ID_LENS
        .into_iter()
        .find_map(|id_len| parse_with(bytes, id_len))
}

fn parse_with(bytes: &[u8], id_len: usize) -> Option<Vec<StagedFile>> {
    let version = number(bytes.strip_prefix(SIGNATURE)?, 0).filter(|it| (2..=4).contains(it))?;
    let count = number(bytes, 8)?;
    let mut rest = bytes.get(HEADER_LEN..)?;
    let mut files: Vec<StagedFile> = Vec::new();
    for _ in 0..count {
        let (fixed, after) = rest.split_at_checked(STATUS_LEN + id_len)?;
        let (flags, after) = after.split_first_chunk()?;
        let flags = u16::from_be_bytes(*flags);
        let mut after = after.get(if flags & EXTENDED_FLAG == 0 { 0 } else { 2 }..)?;
        // Version 4 gives each path as an edit of the one before it.
        let mut path = Vec::new();
        if version == 4 {
            let previous = files.last().map_or(&[][..], |it| &it.path);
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
        files.push(StagedFile {
            path,
            id: fixed[STATUS_LEN..].to_vec(),
            mode: number(fixed, MODE_AT)?,
            stage: flags & STAGE_BITS,
        });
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
