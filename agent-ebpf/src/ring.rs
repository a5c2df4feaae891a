//! The way out of the kernel, and the count of what did not get out.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::mem::size_of;

use aya_ebpf::bindings::BPF_RB_AVAIL_DATA;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use sandtrail_common::kernel::{Kind, Loss, LossCounters, PartHeader, SANDBOX_SLOTS, Tag};

use crate::memory::setting;

/// The collector sets the size.
#[map]
pub static RECORDS: RingBuf = RingBuf::with_byte_size(4096, 0);

#[map]
static LOSSES: Array<LossCounters> = Array::with_max_entries(SANDBOX_SLOTS, 0);

#[inline(always)]
pub fn count(sandbox: u32, loss: Loss) {
    if let Some(counters) = LOSSES.get_ptr_mut(sandbox % SANDBOX_SLOTS) {
        // SAFETY: the map's value lives as long as the program, and other CPUs add to it atomically too.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(&raw mut (*counters)[loss as usize], 1) };
    }
}

/// The end of the ring is kept for process records: without them, no later event can be placed.
#[inline(always)]
pub fn admits(kind: u8) -> bool {
    kind <= Kind::Exit as u8
        || RECORDS.query(BPF_RB_AVAIL_DATA.into()) < u64::from(setting(|settings| &settings.ring_high_water))
}

/// Sends a record, or counts its loss.
///
/// The kernel wakes the collector only when the ring was empty, and the collector pauses between batches, so a busy
/// sandbox causes few wake-ups.
#[inline(always)]
pub fn send<T: ?Sized>(sandbox: u32, kind: u8, record: &T) {
    let sent = admits(kind) && RECORDS.output::<T>(record, 0).is_ok();
    // A lost chunk is not a lost event: its exec arrives marked as truncated.
    if !sent && kind != Kind::ArgvChunk as u8 {
        count(sandbox, Loss::RingFull);
    }
}

/// Starts a part that holds one `T`.
#[inline(always)]
pub const fn part_of<T>(tag: Tag) -> PartHeader {
    PartHeader { len: size_of::<T>() as u16, tag: tag as u8, flags: 0 }
}
