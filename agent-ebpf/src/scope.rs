//! Which cgroups and processes belong to which sandbox.

use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::debug;
use sandtrail_common::kernel::{Loss, Member as M, RecordKind, SandboxCounters, token};

use crate::memory::{read_member, read_pointer};
use crate::{discover, ring, task};

/// From cgroup id to the sandbox's token.
#[map]
static SCOPE: HashMap<u64, u32> = HashMap::with_max_entries(16 * 1024, 0);

/// From pid to the sandbox's token. When a process is moved, the kernel no longer says where it
/// was.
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
    of_cgroup(id_of(read_pointer(
        read_pointer(task, M::TaskCgroups),
        M::CssSetCgroup,
    )))
}

#[inline(always)]
pub fn of_member(tgid: u32) -> Option<u32> {
    // SAFETY: the value is copied out at once.
    unsafe { MEMBERS.get(tgid).copied() }
}

#[inline(always)]
pub fn add_member(tgid: u32, sandbox: u32) {
    if MEMBERS.insert(tgid, sandbox, 0).is_err() {
        ring::count_loss(sandbox, Loss::TableFull);
    }
}

#[inline(always)]
pub fn remove_member(tgid: u32) {
    let _ = MEMBERS.remove(tgid);
}

#[inline(always)]
pub fn id_of(cgroup: u64) -> u64 {
    read_member(read_pointer(cgroup, M::CgroupNode), M::KernfsId)
}

/// Version 1 hierarchies number their cgroups separately, so their ids mean nothing here.
#[inline(always)]
fn is_unified(cgroup: u64) -> bool {
    read_member::<u32>(read_pointer(cgroup, M::CgroupRoot), M::CgroupRootHierarchy) == 0
}

/// Enrols a cgroup made beneath a watched one, or one that may be a new sandbox, before anything
/// can run in it.
#[raw_tracepoint]
pub fn cgroup_mkdir(context: RawTracePointContext) -> u32 {
    let cgroup: u64 = context.arg(0);
    if !is_unified(cgroup) {
        return 0;
    }
    let id = id_of(cgroup);
    if let Some(sandbox) = of_cgroup(id_of(read_pointer(cgroup, M::CgroupParent))) {
        debug!(&context, "cgroup {} is new in sandbox {}", id, sandbox);
        if SCOPE.insert(id, sandbox, 0).is_err() {
            ring::count_loss(sandbox, Loss::TableFull);
        }
    } else if let Some(depth) = discover::depth_if_wanted(cgroup) {
        if ring::COUNTERS
            .insert(token(id), SandboxCounters::default(), 0)
            .is_ok()
            && SCOPE.insert(id, token(id), 0).is_ok()
        {
            discover::report_cgroup(token(id), depth, context.arg(1));
        } else {
            ring::count_loss(token(id), Loss::TableFull);
        }
    }
    0
}

#[raw_tracepoint]
pub fn cgroup_rmdir(context: RawTracePointContext) -> u32 {
    let cgroup: u64 = context.arg(0);
    if is_unified(cgroup) {
        let id = id_of(cgroup);
        if of_cgroup(id) == Some(token(id)) {
            let header = task::header_without_task(token(id), RecordKind::CgroupRemoved);
            ring::send(&header, &header);
        }
        let _ = SCOPE.remove(id);
    }
    0
}
