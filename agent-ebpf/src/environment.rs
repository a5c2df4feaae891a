//! Copies the variables that name a tool call or a proxy from a new program's environment. No other
//! variable leaves the kernel.

use sandtrail_common::kernel::{
    CALL_VARIABLES_MAX, CallVariables, Member as M, NamePrefix, PROXY_VARIABLES, Tag,
};

use crate::builder::{RecordBuilder, slot};
use crate::memory::{AddressSpace, difference, opaque, read_pointer, word_at};

/// Filled in by the collector before loading.
#[unsafe(no_mangle)]
static CALL_VARIABLES: CallVariables = [NamePrefix::EMPTY; CALL_VARIABLES_MAX];

/// How many chunks of an environment are read. A variable is one chunk, or several if it is longer
/// than `CHUNK_LEN`.
const CHUNKS_MAX: u32 = 512;
const CHUNK_LEN: usize = 4096;
const CALL_VARIABLE_LEN_MAX: u64 = 160;
/// A list of the hosts that need no proxy can be long.
const PROXY_LEN_MAX: u64 = 2048;
const TOTAL_LEN_MAX: u64 = 6144;

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_variables(mm: u64) -> u32 {
    let Some(record) = RecordBuilder::get(slot::EXEC) else {
        return 0;
    };
    let (mut at, end) = (read_pointer(mm, M::MmArgEnd), read_pointer(mm, M::MmEnvEnd));
    record.open_part();
    for _ in 0..CHUNKS_MAX {
        if opaque(&at) >= opaque(&end) {
            break;
        }
        at = at.wrapping_add(u64::from(filter_variable(at)));
    }
    record.close_part(Tag::Variables as u8, 0);
    0
}

/// Keeps the variable at `at` if it is wanted. Returns the distance to the next chunk.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn filter_variable(at: u64) -> u32 {
    let Some(record) = RecordBuilder::get(slot::EXEC) else {
        return u32::MAX;
    };
    let Some(buffer) = record.spare::<CHUNK_LEN>() else {
        return u32::MAX;
    };
    let Ok(len) = u64::try_from(AddressSpace::User.copy_string(buffer, at)) else {
        return u32::MAX;
    };
    let is_listed = is_call_variable(buffer);
    let is_proxy = is_proxy_variable::<0>(buffer)
        || is_proxy_variable::<1>(buffer)
        || is_proxy_variable::<2>(buffer)
        || is_proxy_variable::<3>(buffer);
    let is_wanted =
        (is_listed && len <= CALL_VARIABLE_LEN_MAX) || (is_proxy && len <= PROXY_LEN_MAX);
    if is_wanted && record.part_len() < TOTAL_LEN_MAX {
        record.advance(len);
    }
    // The last byte of a full chunk was replaced by a NUL, so it is read again.
    len.min(CHUNK_LEN as u64 - 1) as u32
}

/// Stale bytes after the variable's end cannot match, because no name contains a NUL.
#[inline(always)]
fn is_call_variable(chunk: &[u8; CHUNK_LEN]) -> bool {
    let first_word = word_at(chunk, 0);
    for (index, name) in CALL_VARIABLES.iter().enumerate() {
        let first_mask = opaque(&name.mask[0]);
        if first_mask == 0 {
            break;
        }
        // Nearly every variable is ruled out by its first word.
        if first_word & first_mask == opaque(&name.bytes[0]) && has_whole_name(index) != 0 {
            return true;
        }
    }
    false
}

/// Whether the variable just copied has the name at `index` in [`CALL_VARIABLES`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn has_whole_name(index: usize) -> u32 {
    let text = RecordBuilder::get(slot::EXEC).and_then(|it| it.spare::<{ NamePrefix::LEN_MAX }>());
    let (Some(text), Some(name)) = (text, CALL_VARIABLES.get(index)) else {
        return 0;
    };
    let is_equal =
        |at: usize| word_at(text, at * 8) & opaque(&name.mask[at]) == opaque(&name.bytes[at]);
    (0..name.bytes.len()).all(is_equal).into()
}

/// Ignores the case of letters.
#[inline(always)]
fn is_proxy_variable<const INDEX: usize>(chunk: &[u8; CHUNK_LEN]) -> bool {
    const { assert!(PROXY_VARIABLES.len() == 4) };
    let name = const { PROXY_VARIABLES[INDEX].as_bytes() };
    difference(chunk, 0, name) & !u64::from_ne_bytes([0x20; 8]) == 0
}
