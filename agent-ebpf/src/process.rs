//! Processes that start, run a program, end, or move between cgroups.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::{debug, warn};
use sandtrail_common::kernel::{
    ARGV_CHUNK, ARGV_MAX, ExecInfo, ExitStatus, Member as M, RecordKind, Tag,
};

use crate::builder::{RecordBuilder, slot};
use crate::memory::{AddressSpace, read_member, read_pointer};
use crate::name::{name_flags, push_name};
use crate::walk::{AT_FDCWD, path_of_fd, path_of_file, push_path, push_root};
use crate::{environment, scope, task};

const SIGNAL_GROUP_EXIT: u32 = 4;
const PFA_NO_NEW_PRIVS: u64 = 1;

#[raw_tracepoint]
pub fn sched_process_fork(context: RawTracePointContext) -> u32 {
    let (parent, child): (u64, u64) = (context.arg(0), context.arg(1));
    // `clone3` can put the child straight into another cgroup.
    let (from, to) = (scope::of_current(), scope::of_task(child));
    if from.is_none() && to.is_none() {
        return 0;
    }
    let tgid: u32 = read_member(child, M::TaskTgid);
    let is_thread = read_member::<u32>(child, M::TaskTid) != tgid;
    if is_thread {
        return 0;
    }
    if let Some(sandbox) = from {
        report_process(slot::FORK, sandbox, RecordKind::Fork as u32, child, parent);
        if from != to {
            report_process(slot::FORK, sandbox, RecordKind::Leave as u32, child, parent);
        }
    }
    if let Some(sandbox) = to {
        scope::add_member(tgid, sandbox);
        if from != to {
            report_process(slot::FORK, sandbox, RecordKind::Join as u32, child, parent);
        }
    }
    0
}

#[raw_tracepoint]
pub fn cgroup_attach_task(context: RawTracePointContext) -> u32 {
    let moved: u64 = context.arg(2);
    let tgid: u32 = read_member(moved, M::TaskTgid);
    let (from, to) = (scope::of_member(tgid), scope::of_task(moved));
    if from == to {
        return 0;
    }
    let parent = read_pointer(moved, M::TaskParent);
    if let Some(sandbox) = from {
        debug!(&context, "process {} left sandbox {}", tgid, sandbox);
        scope::remove_member(tgid);
        report_process(slot::MOVE, sandbox, RecordKind::Leave as u32, moved, parent);
    }
    if let Some(sandbox) = to {
        debug!(&context, "process {} entered sandbox {}", tgid, sandbox);
        scope::add_member(tgid, sandbox);
        report_process(slot::MOVE, sandbox, RecordKind::Join as u32, moved, parent);
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn report_process(
    slot: u32,
    sandbox: u32,
    kind: u32,
    process: u64,
    parent: u64,
) -> u32 {
    let Some(record) =
        RecordBuilder::begin(slot, task::header_for(process, sandbox, RecordKind::Fork))
    else {
        return 0;
    };
    record.header.kind = kind as u8;
    record.push(Tag::Lineage, task::lineage(process, parent));
    push_exe(slot, process);
    record.send();
    0
}

#[inline(always)]
fn push_exe(slot: u32, process: u64) {
    push_path(
        slot,
        Tag::Path as u32,
        0,
        process,
        path_of_file(read_pointer(read_pointer(process, M::TaskMm), M::MmExe)),
    );
}

#[raw_tracepoint]
pub fn sched_process_exec(context: RawTracePointContext) -> u32 {
    on_exec(&context);
    0
}

/// Reads the arguments from the new program's stack. It has not run yet, so it cannot have changed
/// them.
#[inline(always)]
fn on_exec(context: &RawTracePointContext) {
    let Some(sandbox) = scope::of_current() else {
        return;
    };
    let (process, binprm): (u64, u64) = (task::current(), context.arg(2));
    let mm = read_pointer(process, M::TaskMm);
    let argv = read_pointer(mm, M::MmArgStart);
    let argv_len = read_pointer(mm, M::MmArgEnd).wrapping_sub(argv);
    if argv_len > ARGV_MAX as u64 {
        warn!(
            context,
            "an argv of {} bytes is cut at {}", argv_len, ARGV_MAX
        );
    }

    let header = task::header(sandbox, RecordKind::ArgvChunk);
    for chunk in 0..(ARGV_MAX / ARGV_CHUNK) as u64 {
        let start = chunk * ARGV_CHUNK as u64;
        if start >= argv_len {
            break;
        }
        let Some(record) = RecordBuilder::begin(slot::EXEC, header) else {
            return;
        };
        record.push(Tag::Number, start);
        record.push_bytes::<ARGV_CHUNK>(
            Tag::Argv,
            AddressSpace::User,
            argv + start,
            argv_len - start,
        );
        record.send();
    }

    let Some(record) = RecordBuilder::begin(slot::EXEC, header) else {
        return;
    };
    record.header.kind = RecordKind::Exec as u8;
    let cred = read_pointer(process, M::TaskCred);
    let program = ExecInfo {
        argv_len,
        capabilities: read_member(cred, M::CredCapabilities),
        euid: read_member(cred, M::CredEuid),
        seccomp: read_member(process, M::TaskSeccomp),
        no_new_privs: (read_member::<u64>(process, M::TaskAtomicFlags) & PFA_NO_NEW_PRIVS) as u16,
    };
    record.push(Tag::Exec, program);
    record.push(
        Tag::Lineage,
        task::lineage(process, read_pointer(process, M::TaskParent)),
    );
    environment::push_variables(mm);
    push_exe(slot::EXEC, process);
    push_path(
        slot::EXEC,
        Tag::Cwd as u32,
        0,
        process,
        path_of_fd(AT_FDCWD),
    );
    let filename = read_pointer(binprm, M::BinprmFilename);
    let is_script = read_pointer(binprm, M::BinprmInterpreter) != filename;
    if is_script {
        push_root(slot::EXEC);
        push_name(
            slot::EXEC,
            Tag::Name as u32,
            AT_FDCWD,
            filename,
            name_flags::IN_KERNEL,
        );
    }
    record.send();
}

#[raw_tracepoint]
pub fn sched_process_exit(_context: RawTracePointContext) -> u32 {
    on_exit();
    0
}

/// Runs for each thread. Two threads that exit together can both report the process's exit, and the
/// collector keeps the first report.
#[inline(always)]
fn on_exit() {
    let thread = task::current();
    let Some(sandbox) = scope::of_current() else {
        // It may have been in a cgroup that the collector has stopped recording.
        // SAFETY: the helper takes nothing and returns a number.
        let ids = unsafe { aya_ebpf::helpers::generated::bpf_get_current_pid_tgid() };
        scope::remove_member(ids as u32);
        return;
    };
    let signal = read_pointer(thread, M::TaskSignal);
    if read_member::<u32>(signal, M::SignalLive) != 0 {
        return;
    }
    scope::remove_member(read_member(thread, M::TaskTgid));
    let status = if read_member::<u32>(signal, M::SignalFlags) & SIGNAL_GROUP_EXIT != 0 {
        read_member(signal, M::SignalExitCode)
    } else {
        read_member(read_pointer(thread, M::TaskLeader), M::TaskExitCode)
    };
    let Some(record) = RecordBuilder::for_current(slot::EXIT, sandbox, RecordKind::Exit) else {
        return;
    };
    record.push(Tag::Exit, ExitStatus { status });
    record.send();
}
