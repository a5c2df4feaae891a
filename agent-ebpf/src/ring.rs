//! The ring buffer to the collector: shares it fairly among sandboxes, and counts lost records.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::mem::{size_of, size_of_val};

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_PROD_POS};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use sandtrail_common::kernel::{
    Loss, PartHeader, Priority, RecordHeader, RecordKind, SandboxCounters, Tag, open_flags,
};

use crate::memory::setting;

const ENOENT: u16 = 2;

/// The collector sets the size.
#[map]
pub static RECORDS: RingBuf = RingBuf::with_byte_size(4096, 0);

/// Keyed by the sandbox's token.
#[map]
pub static COUNTERS: HashMap<u32, SandboxCounters> = HashMap::with_max_entries(4096, 0);

/// The sum of all losses, so that the collector reads `COUNTERS` only when this has changed.
#[map]
static LOST: Array<u64> = Array::with_max_entries(1, 0);

#[inline(always)]
fn add(counter: *mut u64, amount: u64) {
    // SAFETY: the counter is in a map's value, which outlives the program's run, and other CPUs add
    // atomically too.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, amount) };
}

#[inline(always)]
fn counters_of(sandbox: u32) -> Option<&'static mut SandboxCounters> {
    // SAFETY: the map's values are allocated in advance, and a race on `lap` only blurs an
    // estimate.
    COUNTERS
        .get_ptr_mut(sandbox)
        .map(|counters| unsafe { &mut *counters })
}

#[inline(always)]
pub fn count_loss(sandbox: u32, loss: Loss) {
    add_loss(sandbox, loss as usize);
}

/// `loss` is a whole register. A narrower index would be widened twice, and Linux 6.1 does not see
/// that the copy which is used is the one that was checked.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn add_loss(sandbox: u32, loss: usize) -> u32 {
    if let Some(count) = counters_of(sandbox).and_then(|it| it.losses.get_mut(loss)) {
        add(count, 1);
    }
    if let Some(lost) = LOST.get_ptr_mut(0) {
        add(lost, 1);
    }
    0
}

/// Whether a record may enter the ring. As it fills, busy sandboxes lose first their file reads,
/// then their other events, and last their process records. A sandbox that has used less than half
/// of the free space loses nothing.
#[inline(always)]
pub fn has_room_for(header: &RecordHeader, len: usize) -> bool {
    let used = RECORDS.query(BPF_RB_AVAIL_DATA.into());
    let order = setting(|settings| &settings.ring_order);
    if used < 1 << (order - 2) {
        return true;
    }
    let is_read = header.kind == RecordKind::Opened as u8 && header.open_flags == open_flags::READ;
    let high_water = if header.kind <= RecordKind::Exit as u8 {
        setting(|settings| &settings.high_water[Priority::Process as usize])
    } else if is_read || header.errno == ENOENT {
        setting(|settings| &settings.high_water[Priority::FileRead as usize])
    } else {
        setting(|settings| &settings.high_water[Priority::Ordinary as usize])
    };
    charge_sandbox(header.sandbox, len as u64, used, high_water.into()) != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn charge_sandbox(sandbox: u32, len: u64, used: u64, high_water: u64) -> u32 {
    let Some(counters) = counters_of(sandbox) else {
        return (used < high_water).into();
    };
    let order = setting(|settings| &settings.ring_order);
    let lap = RECORDS.query(BPF_RB_PROD_POS.into()) >> order;
    if counters.lap != lap {
        // Some of the last lap's records are still in the ring.
        counters.bytes_used = if counters.lap + 1 == lap {
            counters.bytes_used / 2
        } else {
            0
        };
        counters.lap = lap;
    }
    let is_admitted =
        used < high_water || counters.bytes_used < (1_u64 << order).saturating_sub(used) / 2;
    if is_admitted {
        add(&raw mut counters.bytes_used, len);
    }
    is_admitted.into()
}

/// Sends a record that starts with `header`, or counts its loss.
///
/// The kernel wakes the collector only when the ring was empty, and the collector pauses between
/// batches, so a busy sandbox causes few wake-ups.
#[inline(always)]
pub fn send<T: ?Sized>(header: &RecordHeader, record: &T) {
    let sent = has_room_for(header, size_of_val(record)) && RECORDS.output::<T>(record, 0).is_ok();
    // A lost chunk is not a lost event: its exec arrives marked as truncated.
    if !sent && header.kind != RecordKind::ArgvChunk as u8 {
        count_loss(header.sandbox, Loss::RingFull);
    }
}

/// Starts a part that holds one `T`.
#[inline(always)]
pub const fn part_header<T>(tag: Tag) -> PartHeader {
    PartHeader {
        len: size_of::<T>() as u16,
        tag: tag as u8,
        flags: 0,
    }
}
