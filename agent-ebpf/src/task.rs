//! Reads a task's identity and its open files.

use aya_ebpf::helpers::generated as helper;
use sandtrail_common::kernel::{Lineage, Member as M, RecordHeader, RecordKind};

use crate::memory::{load, load_member, offset, opaque, read_member, read_pointer, setting};

/// PID namespaces nest at most this deep.
const PID_LEVELS: u64 = 33;

#[inline(always)]
pub fn current() -> u64 {
    // SAFETY: the helper takes nothing and returns a number.
    unsafe { helper::bpf_get_current_task() }
}

/// A header for something that the kernel did outside process context.
#[inline(always)]
pub fn header_without_task(sandbox: u32, kind: RecordKind) -> RecordHeader {
    // SAFETY: the helper takes nothing and returns a number.
    let time = unsafe { helper::bpf_ktime_get_boot_ns() };
    RecordHeader {
        time,
        start_time: 0,
        pid: 0,
        uid: 0,
        sandbox,
        errno: 0,
        kind: kind as u8,
        open_flags: 0,
    }
}

#[inline(always)]
pub fn header_for(task: u64, sandbox: u32, kind: RecordKind) -> RecordHeader {
    let leader = read_pointer(task, M::TaskLeader);
    let uid = read_member(read_pointer(task, M::TaskCred), M::CredUid);
    RecordHeader {
        start_time: read_member(leader, M::TaskStartTime),
        pid: pid_of(leader),
        uid,
        ..header_without_task(sandbox, kind)
    }
}

/// The same as [`header_for`] the current task, with fewer reads.
#[inline(always)]
pub fn header(sandbox: u32, kind: RecordKind) -> RecordHeader {
    let leader = load_member(current(), M::TaskLeader);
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
    RecordHeader {
        start_time: load_member(leader, M::TaskStartTime),
        pid,
        uid,
        ..header_without_task(sandbox, kind)
    }
}

#[inline(always)]
pub fn lineage(task: u64, parent: u64) -> Lineage {
    let parent = read_pointer(parent, M::TaskLeader);
    Lineage {
        parent_start_time: read_member(parent, M::TaskStartTime),
        parent_pid: pid_of(parent),
        inner_pid: inner_pid(task),
    }
}

#[inline(always)]
pub fn inner_pid(task: u64) -> u32 {
    let pid = read_pointer(read_pointer(task, M::TaskLeader), M::TaskPid);
    read_member(
        numbers(pid, read_member::<u32>(pid, M::PidLevel).into()),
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
        read_member(leader, M::TaskTgid)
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
    let pid = read_pointer(leader, M::TaskPid);
    let deepest = u64::from(read_member::<u32>(pid, M::PidLevel));
    for level in 1..PID_LEVELS {
        if level > opaque(&deepest) {
            break;
        }
        let namespace: u32 = read_member(
            read_pointer(numbers(pid, level), M::UpidNamespace),
            M::PidNamespaceInode,
        );
        if namespace == setting(|settings| &settings.pid_namespace) {
            return read_member(numbers(pid, level), M::UpidNumber);
        }
    }
    read_member(leader, M::TaskTgid)
}

/// The `struct file` behind one of the current task's descriptors, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn file_at(fd: i32) -> u64 {
    let table = load_member(load_member(current(), M::TaskFiles), M::FilesTable);
    if fd as u32 >= load_member(table, M::TableSize) {
        return 0;
    }
    load(load_member::<u64>(table, M::TableFiles) + u64::from(fd as u32) * 8)
}
