//! Reading kernel and user memory without faulting.

use core::mem::{MaybeUninit, size_of};

use aya_ebpf::helpers::generated as helper;
use sandtrail_common::kernel::{CAST_PLACEHOLDER, Member, ProbeSettings};

/// Filled in by the collector before loading.
#[unsafe(no_mangle)]
static SETTINGS: ProbeSettings = ProbeSettings::UNSET;

/// Reads a value that the compiler must not assume it knows.
///
/// A loop needs a constant bound, with any earlier end read through this. Otherwise the compiler
/// merges the two into one test for inequality, from which the verifier of Linux 6.1 cannot tell
/// that the loop ends.
#[inline(always)]
pub fn opaque<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid for reading.
    unsafe { core::ptr::read_volatile(value) }
}

#[inline(always)]
pub fn setting(pick: impl FnOnce(&ProbeSettings) -> &u32) -> u32 {
    opaque(pick(&SETTINGS))
}

#[inline(always)]
pub fn offset(member: Member) -> u64 {
    u64::from(setting(|settings| &settings.offsets[member as usize]))
}

/// An integer or an array of them: any bit pattern is a value.
pub trait Pod: Copy {}
impl Pod for u8 {}
impl Pod for u16 {}
impl Pod for u32 {}
impl Pod for i32 {}
impl Pod for u64 {}
impl<T: Pod, const N: usize> Pod for [T; N] {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AddressSpace {
    Kernel,
    User,
}

impl AddressSpace {
    /// Fills `to`, with zeros if `from` cannot be read. Returns whether it could.
    #[inline(always)]
    pub fn copy(self, to: &mut [u8], from: u64) -> bool {
        let (to, len) = (to.as_mut_ptr().cast(), to.len() as u32);
        // SAFETY: the helpers write `len` bytes to `to`, and check `from` themselves.
        let status = unsafe {
            match self {
                AddressSpace::Kernel => helper::bpf_probe_read_kernel(to, len, from as *const _),
                AddressSpace::User => helper::bpf_probe_read_user(to, len, from as *const _),
            }
        };
        status == 0
    }

    /// Copies a C string, and returns its length with the NUL, or a negative errno.
    #[inline(always)]
    pub fn copy_string(self, to: &mut [u8], from: u64) -> i64 {
        let (to, len) = (to.as_mut_ptr().cast(), to.len() as u32);
        // SAFETY: the helpers write at most `len` bytes to `to`, and check `from` themselves.
        let copied = unsafe {
            match self {
                AddressSpace::Kernel => {
                    helper::bpf_probe_read_kernel_str(to, len, from as *const _)
                }
                AddressSpace::User => helper::bpf_probe_read_user_str(to, len, from as *const _),
            }
        };
        // Older kernels, 6.12 among them, do not count the NUL of an empty string in user memory.
        if copied == 0 { 1 } else { copied }
    }

    /// The value at `from`, or zero if it cannot be read.
    #[inline(always)]
    pub fn read<T: Pod>(self, from: u64) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        let (to, len) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
        // SAFETY: the helpers fill the whole value, with zeros on failure, and any bit pattern is a
        // `T`.
        unsafe {
            match self {
                AddressSpace::Kernel => helper::bpf_probe_read_kernel(to, len, from as *const _),
                AddressSpace::User => helper::bpf_probe_read_user(to, len, from as *const _),
            };
            value.assume_init()
        }
    }
}

/// A member of the kernel structure at `base`. A null `base` gives zero, so that reads can be
/// chained.
#[inline(always)]
pub fn read_member<T: Pod>(base: u64, member: Member) -> T {
    AddressSpace::Kernel.read(base.wrapping_add(offset(member)))
}

/// A member that is a pointer.
#[inline(always)]
pub fn read_pointer(base: u64, member: Member) -> u64 {
    read_member(base, member)
}

/// The same as reading kernel memory with the helper, and from Linux 6.2 several times as fast. It
/// takes more instructions, which slow the verifier, so it is for what runs on every open.
#[inline(always)]
pub fn load<T: Pod>(from: u64) -> T {
    const { assert!(size_of::<T>() <= 16) };
    let type_id = setting(|settings| &settings.direct_load_type);
    if type_id == 0 {
        return AddressSpace::Kernel.read(from);
    }
    // SAFETY: the collector has put `bpf_rdonly_cast` in the placeholder's place. The kernel guards
    // each load through its result, which gives zero if the memory cannot be read.
    unsafe {
        let cast: unsafe extern "C" fn(u64, u32) -> *const T =
            core::mem::transmute(CAST_PLACEHOLDER as usize);
        cast(from, type_id).read()
    }
}

/// The same as [`read_member`], by way of [`load`].
#[inline(always)]
pub fn load_member<T: Pod>(base: u64, member: Member) -> T {
    load(base.wrapping_add(offset(member)))
}

/// A pointer in the program's memory.
#[inline(always)]
pub fn user_pointer(from: u64, is_32_bit: bool) -> u64 {
    if is_32_bit {
        u64::from(AddressSpace::User.read::<u32>(from))
    } else {
        AddressSpace::User.read(from)
    }
}

/// The bits in which the text at `at` differs from `expected`. It compares whole words, which takes
/// an eighth of the instructions. `text` must go on for a word after `expected` would end.
#[inline(always)]
pub fn difference(text: &[u8], at: usize, expected: &[u8]) -> u64 {
    let mut difference = 0;
    for (index, chunk) in expected.chunks(8).enumerate() {
        let (mut word, mut mask) = ([0; 8], [0; 8]);
        word[..chunk.len()].copy_from_slice(chunk);
        mask[..chunk.len()].fill(u8::MAX);
        let found = word_at(text, at + index * 8);
        difference |= (found ^ u64::from_ne_bytes(word)) & u64::from_ne_bytes(mask);
    }
    difference
}

/// Eight bytes of a map's value, in one load.
#[inline(always)]
pub fn word_at(text: &[u8], at: usize) -> u64 {
    // SAFETY: the slice has eight bytes, and both architectures that we support allow unaligned
    // access.
    unsafe { text[at..][..8].as_ptr().cast::<u64>().read_volatile() }
}
