//! Builds a record in a per-CPU buffer, because the stack is too small for one.

use core::mem::size_of;

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use sandtrail_common::kernel::{PartHeader, RecordHeader, RecordKind, Tag, part};

use crate::memory::{AddressSpace, opaque};
use crate::{ring, task};

const CAPACITY: usize = 31 * 1024;
const PART_HEADER: usize = size_of::<PartHeader>();

/// The index of each program's buffer. The kernel never runs one tracepoint program twice at once
/// on a CPU, but another program may interrupt it.
pub mod slot {
    pub const SYSCALL: u32 = 0;
    pub const FORK: u32 = 1;
    pub const EXEC: u32 = 2;
    pub const EXIT: u32 = 3;
    pub const MOVE: u32 = 4;
    pub const SUBMIT: u32 = 5;
    pub const COMPLETE: u32 = 6;
    pub const MKDIR: u32 = 7;
    pub const COUNT: u32 = 8;
}

#[map]
static BUILDERS: PerCpuArray<RecordBuilder> = PerCpuArray::with_max_entries(slot::COUNT, 0);

#[repr(C)]
pub struct RecordBuilder {
    /// Where the open part starts in `bytes`.
    start: u64,
    /// Where the next byte goes. Kept here and not in a register so that the verifier sees the same
    /// state on each turn of a loop, and does not explore every length.
    end: u64,
    pub header: RecordHeader,
    bytes: [u8; CAPACITY],
}

impl RecordBuilder {
    #[inline(always)]
    pub fn get(slot: u32) -> Option<&'static mut RecordBuilder> {
        // SAFETY: the slot is this program's alone on this CPU, and lives as long as the program.
        BUILDERS
            .get_ptr_mut(slot)
            .map(|record| unsafe { &mut *record })
    }

    #[inline(always)]
    pub fn begin(slot: u32, header: RecordHeader) -> Option<&'static mut RecordBuilder> {
        let record = RecordBuilder::get(slot)?;
        record.header = header;
        record.end = 0;
        Some(record)
    }

    /// Begins a record about the current task.
    #[inline(always)]
    pub fn for_current(
        slot: u32,
        sandbox: u32,
        kind: RecordKind,
    ) -> Option<&'static mut RecordBuilder> {
        begin_record(slot, sandbox, kind as u32);
        RecordBuilder::get(slot)
    }

    #[inline(always)]
    fn window<const N: usize>(&mut self, at: u64) -> Option<&mut [u8; N]> {
        // SAFETY: `N` bytes from `at` are inside the buffer.
        (at <= (CAPACITY - N) as u64)
            .then(|| unsafe { &mut *self.bytes.as_mut_ptr().add(at as usize).cast() })
    }

    /// The free space after what has been written.
    #[inline(always)]
    pub fn spare<const N: usize>(&mut self) -> Option<&mut [u8; N]> {
        self.window(opaque(&self.end))
    }

    #[inline(always)]
    pub fn advance(&mut self, len: u64) {
        self.end = opaque(&self.end) + len;
    }

    /// The present length, to [`RecordBuilder::rewind`] to.
    #[inline(always)]
    pub fn mark(&self) -> u64 {
        opaque(&self.end)
    }

    #[inline(always)]
    pub fn rewind(&mut self, mark: u64) {
        self.end = mark;
    }

    #[inline(always)]
    pub fn open_part(&mut self) {
        self.start = self.end;
        self.advance(PART_HEADER as u64);
    }

    /// The bytes written to the open part.
    #[inline(always)]
    pub fn part_len(&self) -> u64 {
        opaque(&self.end) - opaque(&self.start) - PART_HEADER as u64
    }

    #[inline(always)]
    pub fn close_part(&mut self, tag: u8, flags: u8) {
        let header = PartHeader {
            len: self.part_len() as u16,
            tag,
            flags,
        };
        if let Some(to) = self.window::<PART_HEADER>(opaque(&self.start)) {
            // SAFETY: the window has the header's size.
            unsafe { to.as_mut_ptr().cast::<PartHeader>().write(header) };
        }
    }

    /// Adds a part that holds one value.
    #[inline(always)]
    pub fn push<T: Copy>(&mut self, tag: Tag, value: T) {
        const LARGEST: usize = 64;
        const { assert!(size_of::<T>() <= LARGEST) };
        self.open_part();
        if let Some(to) = self.spare::<LARGEST>() {
            // SAFETY: the value fits, and both architectures that we support allow unaligned
            // stores.
            unsafe { to.as_mut_ptr().cast::<T>().write(value) };
            self.advance(size_of::<T>() as u64);
        }
        self.close_part(tag as u8, 0);
    }

    /// Adds a part of `len` bytes copied from memory, cut at `MAX`.
    #[inline(always)]
    pub fn push_bytes<const MAX: usize>(
        &mut self,
        tag: Tag,
        space: AddressSpace,
        from: u64,
        len: u64,
    ) {
        self.open_part();
        let len = opaque(&len).min(MAX as u64);
        let copied = self
            .spare::<MAX>()
            .is_some_and(|to| space.copy(&mut to[..len as usize], from));
        self.advance(if copied { len } else { 0 });
        self.close_part(tag as u8, if copied { 0 } else { part::UNREADABLE });
    }

    #[inline(always)]
    pub fn send(&self) {
        let len = opaque(&self.end).min(CAPACITY as u64) as usize + size_of::<RecordHeader>();
        // SAFETY: `bytes` directly follows `header`, and `len` covers no more than the two.
        let bytes =
            unsafe { core::slice::from_raw_parts((&raw const self.header).cast::<u8>(), len) };
        ring::send(&self.header, bytes);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn begin_record(slot: u32, sandbox: u32, kind: u32) -> u32 {
    // A global function can take only integers, so the kind is set afterwards.
    if let Some(record) = RecordBuilder::begin(slot, task::header(sandbox, RecordKind::Syscall)) {
        record.header.kind = kind as u8;
    }
    0
}
