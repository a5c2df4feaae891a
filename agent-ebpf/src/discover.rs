//! Recognises new cgroups that may be sandboxes. This runs in the kernel because a sandbox can
//! start and end before the collector could react.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use sandtrail_common::kernel::{
    DiscoveryConfig, GLOB_DEPTH_MAX, GLOBS_MAX, Member as M, RecordKind, Tag,
};

use crate::builder::{RecordBuilder, slot};
use crate::memory::{AddressSpace, opaque, read_pointer};
use crate::name::{name_flags, push_name};
use crate::{scope, task};

const DEPTH_MAX: u64 = 32;
const NAME_MAX: usize = 256;
const CONTAINER_ID_LEN: u32 = 64;

#[map]
static DISCOVERY: Array<DiscoveryConfig> = Array::with_max_entries(1, 0);

/// How far beneath the root a cgroup is, if it is to be enrolled.
#[inline(always)]
pub fn depth_if_wanted(cgroup: u64) -> Option<u64> {
    let discovery = DISCOVERY.get(0).filter(|discovery| discovery.root != 0)?;
    let depth = depth_beneath(cgroup, discovery.root);
    let is_wanted = depth != 0
        && ((discovery.containers != 0 && has_container_id(cgroup) != 0)
            || (0..GLOBS_MAX as u64).any(|glob| matches_glob(cgroup, depth, glob) != 0));
    is_wanted.then_some(depth)
}

/// `path` is from the machine's root cgroup, which may be above the collector's.
#[inline(always)]
pub fn report_cgroup(sandbox: u32, depth: u64, path: u64) {
    if let Some(record) = RecordBuilder::begin(
        slot::MKDIR,
        task::header_without_task(sandbox, RecordKind::CgroupCreated),
    ) {
        record.push(Tag::Number, depth);
        push_name(
            slot::MKDIR,
            Tag::Name as u32,
            0,
            path,
            name_flags::IN_KERNEL | name_flags::TEXT_ONLY,
        );
        record.send();
    }
}

/// How many levels the cgroup is beneath `root`, or 0 if it is not beneath it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn depth_beneath(mut cgroup: u64, root: u64) -> u64 {
    for depth in 1..=DEPTH_MAX {
        cgroup = read_pointer(cgroup, M::CgroupParent);
        if scope::id_of(cgroup) == root {
            return depth;
        }
    }
    0
}

#[inline(always)]
fn name_of(cgroup: u64) -> u64 {
    read_pointer(read_pointer(cgroup, M::CgroupNode), M::KernfsName)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn has_container_id(cgroup: u64) -> u32 {
    let Some(record) = RecordBuilder::get(slot::MKDIR) else {
        return 0;
    };
    record.rewind(0);
    let Some(name) = record.spare::<NAME_MAX>() else {
        return 0;
    };
    if AddressSpace::Kernel.copy_string(name, name_of(cgroup)) <= CONTAINER_ID_LEN.into() {
        return 0;
    }
    let mut digits = 0;
    for byte in name {
        // Arithmetic, not branches, which the verifier would have to follow in every combination.
        let below = |first: u8, len: u32| {
            opaque(&(u32::from(byte.wrapping_sub(first)).wrapping_sub(len) >> 31))
        };
        digits = (digits + 1) * (below(b'0', 10) | below(b'a', 6));
        if digits == CONTAINER_ID_LEN || *byte == 0 {
            break;
        }
    }
    (digits == CONTAINER_ID_LEN).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn matches_glob(mut cgroup: u64, depth: u64, glob: u64) -> u32 {
    let filter = DISCOVERY
        .get(0)
        .and_then(|discovery| discovery.globs.get(glob as usize));
    let Some(filter) = filter.filter(|filter| filter.depth == depth) else {
        return 0;
    };
    let mut difference = 0;
    // Levels above the glob's depth have an empty mask.
    for level in 0..GLOB_DEPTH_MAX {
        let mut name = [0_u64; 5];
        let prefix = &filter.prefixes[level];
        // SAFETY: any bytes are valid integers, and the sizes are equal.
        let bytes = unsafe { &mut *(&raw mut name).cast::<[u8; 40]>() };
        AddressSpace::Kernel.copy_string(bytes, name_of(cgroup));
        for ((word, expected), mask) in name.iter().zip(prefix.bytes).zip(prefix.mask) {
            difference |= (word ^ expected) & mask;
        }
        cgroup = read_pointer(cgroup, M::CgroupParent);
    }
    (difference == 0).into()
}
