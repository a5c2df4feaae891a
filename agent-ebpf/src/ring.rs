//! The way out of the kernel, who may take it, and the count of what did not get out.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::mem::{size_of, size_of_val};

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_PROD_POS};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use sandtrail_common::kernel::{Account, Header, Kind, Loss, PartHeader, Tag, Worth, opened};

use crate::memory::setting;

const ENOENT: u16 = 2;

/// The collector sets the size.
#[map]
pub static RECORDS: RingBuf = RingBuf::with_byte_size(4096, 0);

/// By token.
#[map]
pub static ACCOUNTS: HashMap<u32, Account> = HashMap::with_max_entries(4096, 0);

/// The losses of all sandboxes together, so that the collector need look at the accounts only when this has moved.
#[map]
static LOST: Array<u64> = Array::with_max_entries(1, 0);

#[inline(always)]
fn add(counter: *mut u64, amount: u64) {
    // SAFETY: the counter is in a map's value, which outlives the program's run, and other CPUs add atomically too.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, amount) };
}

#[inline(always)]
fn account(sandbox: u32) -> Option<&'static mut Account> {
    // SAFETY: the map's values are allocated in advance, and a race on `lap` only blurs an estimate.
    ACCOUNTS
        .get_ptr_mut(sandbox)
        .map(|account| unsafe { &mut *account })
}

#[inline(always)]
pub fn count(sandbox: u32, loss: Loss) {
    if let Some(account) = account(sandbox) {
        add(&raw mut account.losses[loss as usize], 1);
    }
    if let Some(lost) = LOST.get_ptr_mut(0) {
        add(lost, 1);
    }
}

/// Whether a record may enter the ring. As it fills, the sandboxes that fill it lose their file reads, then all but
/// their process records, then those; one that has taken less than half of what is still free loses nothing.
#[inline(always)]
pub fn admits(header: &Header, len: usize) -> bool {
    let held = RECORDS.query(BPF_RB_AVAIL_DATA.into());
    let order = setting(|settings| &settings.ring_order);
    if held < 1 << (order - 2) {
        return true;
    }
    let is_read = header.kind == Kind::Opened as u8 && header.opened == opened::READ;
    let high_water = if header.kind <= Kind::Exit as u8 {
        setting(|settings| &settings.high_water[Worth::Process as usize])
    } else if is_read || header.errno == ENOENT {
        setting(|settings| &settings.high_water[Worth::FileRead as usize])
    } else {
        setting(|settings| &settings.high_water[Worth::Ordinary as usize])
    };
    take_share(header.sandbox, len as u64, held, high_water.into()) != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_share(sandbox: u32, len: u64, held: u64, high_water: u64) -> u32 {
    let Some(account) = account(sandbox) else {
        return (held < high_water).into();
    };
    let order = setting(|settings| &settings.ring_order);
    let lap = RECORDS.query(BPF_RB_PROD_POS.into()) >> order;
    if account.lap != lap {
        // Some of the last lap's records are still in the ring.
        account.taken = if account.lap + 1 == lap {
            account.taken / 2
        } else {
            0
        };
        account.lap = lap;
    }
    let is_admitted =
        held < high_water || account.taken < (1_u64 << order).saturating_sub(held) / 2;
    if is_admitted {
        add(&raw mut account.taken, len);
    }
    is_admitted.into()
}

/// Sends a record that starts with `header`, or counts its loss.
///
/// The kernel wakes the collector only when the ring was empty, and the collector pauses between batches, so a busy
/// sandbox causes few wake-ups.
#[inline(always)]
pub fn send<T: ?Sized>(header: &Header, record: &T) {
    let sent = admits(header, size_of_val(record)) && RECORDS.output::<T>(record, 0).is_ok();
    // A lost chunk is not a lost event: its exec arrives marked as truncated.
    if !sent && header.kind != Kind::ArgvChunk as u8 {
        count(header.sandbox, Loss::RingFull);
    }
}

/// Starts a part that holds one `T`.
#[inline(always)]
pub const fn part_of<T>(tag: Tag) -> PartHeader {
    PartHeader {
        len: size_of::<T>() as u16,
        tag: tag as u8,
        flags: 0,
    }
}
