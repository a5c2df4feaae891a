//! Picking the variables that name a tool call or a proxy out of a new program's environment. The rest stays in the kernel.

use sandtrail_common::kernel::{CALL_VARIABLES, Member as M, PROXY_VARIABLES, Tag};

use crate::draft::{Draft, slot};
use crate::memory::{Space, follow, opaque};

/// How many pieces of an environment are looked at. A variable is one piece, or more if it is longer than this.
const PIECES_MAX: u32 = 512;
const PIECE_LEN: usize = 4096;
const KEPT_LEN_MAX: u64 = 160;
/// A list of the hosts that need no proxy can be long.
const PROXY_LEN_MAX: u64 = 2048;
const KEPT_TOTAL_MAX: u64 = 6144;

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_call_variables(mm: u64) -> u32 {
    let Some(draft) = Draft::of(slot::EXEC) else {
        return 0;
    };
    let (mut at, end) = (follow(mm, M::MmArgEnd), follow(mm, M::MmEnvEnd));
    draft.open_part();
    for _ in 0..PIECES_MAX {
        if opaque(&at) >= opaque(&end) {
            break;
        }
        at = at.wrapping_add(u64::from(consider_variable(at)));
    }
    draft.close_part(Tag::Variables as u8, 0);
    0
}

/// Returns how far on the next piece starts.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn consider_variable(at: u64) -> u32 {
    let Some(draft) = Draft::of(slot::EXEC) else {
        return u32::MAX;
    };
    let Some(room) = draft.room::<PIECE_LEN>() else {
        return u32::MAX;
    };
    let Ok(len) = u64::try_from(Space::User.copy_text(room, at)) else {
        return u32::MAX;
    };
    let is_listed = is_named::<0>(room) || is_named::<1>(room) || is_named::<2>(room);
    let is_proxy = is_of_proxy::<0>(room)
        || is_of_proxy::<1>(room)
        || is_of_proxy::<2>(room)
        || is_of_proxy::<3>(room);
    let is_wanted = (is_listed && len <= KEPT_LEN_MAX) || (is_proxy && len <= PROXY_LEN_MAX);
    if is_wanted && draft.part_len() < KEPT_TOTAL_MAX {
        draft.advance(len);
    }
    // A full piece has had its last byte replaced by a NUL.
    len.min(PIECE_LEN as u64 - 1) as u32
}

#[inline(always)]
fn is_named<const INDEX: usize>(piece: &[u8; PIECE_LEN]) -> bool {
    const { assert!(CALL_VARIABLES.len() == 3) };
    let name = const { CALL_VARIABLES[INDEX].as_bytes() };
    (0..name.len()).fold(0, |difference, at| {
        difference | (opaque(&piece[at]) ^ name[at])
    }) == 0
}

/// In either case of letters.
#[inline(always)]
fn is_of_proxy<const INDEX: usize>(piece: &[u8; PIECE_LEN]) -> bool {
    const { assert!(PROXY_VARIABLES.len() == 4) };
    let name = const { PROXY_VARIABLES[INDEX].as_bytes() };
    (0..name.len()).fold(0, |difference, at| {
        difference | (opaque(&piece[at]) ^ name[at])
    }) & !0x20
        == 0
}
