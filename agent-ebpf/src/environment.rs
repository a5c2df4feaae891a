//! Picking the variables that name a tool call out of a new program's environment. The rest stays in the kernel.

use sandtrail_common::kernel::{CALL_VARIABLES, Member as M, Tag};

use crate::draft::{Draft, slot};
use crate::memory::{Space, follow, opaque};

/// How many pieces of an environment are looked at. A variable is one piece, or more if it is longer than this.
const PIECES_MAX: u32 = 512;
const PIECE_LEN: usize = 4096;
const KEPT_LEN_MAX: u64 = 160;
const KEPT_TOTAL_MAX: u64 = 1024;

#[inline(always)]
pub fn push_call_variables(draft: &mut Draft, mm: u64) {
    let (mut at, end) = (follow(mm, M::MmArgEnd), follow(mm, M::MmEnvEnd));
    draft.open_part();
    for _ in 0..PIECES_MAX {
        if opaque(&at) >= opaque(&end) {
            break;
        }
        at = at.wrapping_add(u64::from(consider_variable(at)));
    }
    draft.close_part(Tag::Variables as u8, 0);
}

/// Returns how far on the next piece starts.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn consider_variable(at: u64) -> u32 {
    let Some(draft) = Draft::of(slot::EXEC) else { return u32::MAX };
    let Some(room) = draft.room::<PIECE_LEN>() else { return u32::MAX };
    let Ok(len) = u64::try_from(Space::User.copy_text(room, at)) else { return u32::MAX };
    let is_listed = is_named::<0>(room) || is_named::<1>(room) || is_named::<2>(room);
    if is_listed && len <= KEPT_LEN_MAX && draft.part_len() < KEPT_TOTAL_MAX {
        draft.advance(len);
    }
    // A full piece has had its last byte replaced by a NUL.
    len.min(PIECE_LEN as u64 - 1) as u32
}

#[inline(always)]
fn is_named<const INDEX: usize>(piece: &[u8; PIECE_LEN]) -> bool {
    const { assert!(CALL_VARIABLES.len() == 3) };
    let name = const { CALL_VARIABLES[INDEX].as_bytes() };
    (0..name.len()).fold(0, |difference, at| difference | (opaque(&piece[at]) ^ name[at])) == 0
}
