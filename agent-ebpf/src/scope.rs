//! Which cgroups and processes belong to which sandbox.

use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::debug;
use sandtrail_common::kernel::{Loss, Member as M};

use crate::memory::{follow, get};
use crate::ring;

/// From cgroup id to the sandbox's token.
#[map]
static SCOPE: HashMap<u64, u32> = HashMap::with_max_entries(16 * 1024, 0);

/// From pid to the sandbox's token. When a process is moved, the kernel no longer says where it was.
#[map]
static MEMBERS: HashMap<u32, u32> = HashMap::with_max_entries(32 * 1024, 0);

#[inline(always)]
pub fn of_cgroup(id: u64) -> Option<u32> {
    // SAFETY: the value is copied out at once.
    unsafe { SCOPE.get(id).copied() }
}

#[inline(always)]
pub fn of_current() -> Option<u32> {
    // SAFETY: the helper takes nothing and returns a number.
    of_cgroup(unsafe { helper::bpf_get_current_cgroup_id() })
}

#[inline(always)]
pub fn of_task(task: u64) -> Option<u32> {
    of_cgroup(id_of(follow(follow(task, M::TaskCgroups), M::CssSetCgroup)))
}

#[inline(always)]
pub fn of_member(tgid: u32) -> Option<u32> {
    // SAFETY: the value is copied out at once.
    unsafe { MEMBERS.get(tgid).copied() }
}

#[inline(always)]
pub fn add_member(tgid: u32, sandbox: u32) {
    if MEMBERS.insert(tgid, sandbox, 0).is_err() {
        ring::count(sandbox, Loss::TableFull);
    }
}

#[inline(always)]
pub fn remove_member(tgid: u32) {
    let _ = MEMBERS.remove(tgid);
}

#[inline(always)]
fn id_of(cgroup: u64) -> u64 {
    get(follow(cgroup, M::CgroupNode), M::KernfsId)
}

/// Version 1 hierarchies number their cgroups separately, so their ids mean nothing here.
#[inline(always)]
fn is_unified(cgroup: u64) -> bool {
    get::<u32>(follow(cgroup, M::CgroupRoot), M::CgroupRootHierarchy) == 0
}

/// Enrols a cgroup made beneath a watched one, before anything can run in it.
#[raw_tracepoint]
pub fn cgroup_mkdir(context: RawTracePointContext) -> u32 {
    let cgroup: u64 = context.arg(0);
    if is_unified(cgroup)
        && let Some(sandbox) = of_cgroup(id_of(follow(cgroup, M::CgroupParent)))
    {
        let id = id_of(cgroup);
        debug!(&context, "cgroup {} is new in sandbox {}", id, sandbox);
        if SCOPE.insert(id, sandbox, 0).is_err() {
            ring::count(sandbox, Loss::TableFull);
        }
    }
    0
}

#[raw_tracepoint]
pub fn cgroup_rmdir(context: RawTracePointContext) -> u32 {
    let cgroup: u64 = context.arg(0);
    if is_unified(cgroup) {
        let _ = SCOPE.remove(id_of(cgroup));
    }
    0
}
