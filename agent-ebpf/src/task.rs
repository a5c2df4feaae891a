//! Who a task is, and what it holds.

use aya_ebpf::helpers::generated as helper;
use sandtrail_common::kernel::{Header, Kind, Lineage, Member as M};

use crate::memory::{Space, follow, get, offset, opaque, setting};

/// PID namespaces nest at most this deep.
const PID_LEVELS: u64 = 33;

#[inline(always)]
pub fn current() -> u64 {
    // SAFETY: the helper takes nothing and returns a number.
    unsafe { helper::bpf_get_current_task() }
}

/// A header for something that the kernel did on no process's time.
#[inline(always)]
pub fn header_for_none(sandbox: u32, kind: Kind) -> Header {
    // SAFETY: the helper takes nothing and returns a number.
    let time = unsafe { helper::bpf_ktime_get_boot_ns() };
    Header {
        time,
        born: 0,
        pid: 0,
        uid: 0,
        sandbox,
        errno: 0,
        kind: kind as u8,
        opened: 0,
    }
}

#[inline(always)]
pub fn header_for(task: u64, sandbox: u32, kind: Kind) -> Header {
    let leader = follow(task, M::TaskLeader);
    let uid = get(follow(task, M::TaskCred), M::CredUid);
    Header {
        born: get(leader, M::TaskBorn),
        pid: pid_of(leader),
        uid,
        ..header_for_none(sandbox, kind)
    }
}

/// The same as [`header_for`] the current task, with fewer reads.
#[inline(always)]
pub fn header(sandbox: u32, kind: Kind) -> Header {
    let leader = follow(current(), M::TaskLeader);
    // SAFETY: the helpers take nothing and return numbers.
    let (ids, uid) = unsafe {
        (
            helper::bpf_get_current_pid_tgid(),
            helper::bpf_get_current_uid_gid() as u32,
        )
    };
    let pid = if in_initial_namespace() {
        (ids >> 32) as u32
    } else {
        pid_in_our_namespace(leader)
    };
    Header {
        born: get(leader, M::TaskBorn),
        pid,
        uid,
        ..header_for_none(sandbox, kind)
    }
}

#[inline(always)]
pub fn lineage(task: u64, parent: u64) -> Lineage {
    let parent = follow(parent, M::TaskLeader);
    Lineage {
        parent_born: get(parent, M::TaskBorn),
        parent_pid: pid_of(parent),
        inner_pid: inner_pid(task),
    }
}

#[inline(always)]
pub fn inner_pid(task: u64) -> u32 {
    let pid = follow(follow(task, M::TaskLeader), M::TaskPid);
    get(
        numbers(pid, get::<u32>(pid, M::PidLevel).into()),
        M::UpidNumber,
    )
}

#[inline(always)]
fn in_initial_namespace() -> bool {
    setting(|settings| &settings.pid_namespace) == 0
}

#[inline(always)]
fn pid_of(leader: u64) -> u32 {
    if in_initial_namespace() {
        get(leader, M::TaskTgid)
    } else {
        pid_in_our_namespace(leader)
    }
}

#[inline(always)]
fn numbers(pid: u64, level: u64) -> u64 {
    pid + offset(M::PidNumbers) + level * offset(M::UpidSize)
}

/// A process that the collector's namespace cannot see keeps its number in the initial one.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn pid_in_our_namespace(leader: u64) -> u32 {
    let pid = follow(leader, M::TaskPid);
    let deepest = u64::from(get::<u32>(pid, M::PidLevel));
    for level in 1..PID_LEVELS {
        if level > opaque(&deepest) {
            break;
        }
        let namespace: u32 = get(
            follow(numbers(pid, level), M::UpidNamespace),
            M::PidNamespaceInode,
        );
        if namespace == setting(|settings| &settings.pid_namespace) {
            return get(numbers(pid, level), M::UpidNumber);
        }
    }
    get(leader, M::TaskTgid)
}

/// The `struct file` behind one of the current task's descriptors, or 0.
#[inline(always)]
pub fn file_at(fd: i32) -> u64 {
    let table = follow(follow(current(), M::TaskFiles), M::FilesTable);
    if fd as u32 >= get(table, M::TableSize) {
        return 0;
    }
    Space::Kernel.read(follow(table, M::TableFiles) + u64::from(fd as u32) * 8)
}
