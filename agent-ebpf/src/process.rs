//! Processes that start, run a program, end, or move between cgroups.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::{debug, warn};
use sandtrail_common::kernel::{ARGV_CHUNK, ARGV_MAX, Exit, Kind, Member as M, Program, Tag};

use crate::draft::{Draft, slot};
use crate::memory::{Space, follow, get};
use crate::name::{how, push_name};
use crate::walk::{AT_FDCWD, path_of_fd, path_of_file, push_root, push_walk};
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
    let tgid: u32 = get(child, M::TaskTgid);
    let is_thread = get::<u32>(child, M::TaskTid) != tgid;
    if is_thread {
        return 0;
    }
    if let Some(sandbox) = from {
        announce(slot::FORK, sandbox, Kind::Fork as u32, child, parent);
        if from != to {
            announce(slot::FORK, sandbox, Kind::Leave as u32, child, parent);
        }
    }
    if let Some(sandbox) = to {
        scope::add_member(tgid, sandbox);
        if from != to {
            announce(slot::FORK, sandbox, Kind::Join as u32, child, parent);
        }
    }
    0
}

#[raw_tracepoint]
pub fn cgroup_attach_task(context: RawTracePointContext) -> u32 {
    let moved: u64 = context.arg(2);
    let tgid: u32 = get(moved, M::TaskTgid);
    let (from, to) = (scope::of_member(tgid), scope::of_task(moved));
    if from == to {
        return 0;
    }
    let parent = follow(moved, M::TaskParent);
    if let Some(sandbox) = from {
        debug!(&context, "process {} left sandbox {}", tgid, sandbox);
        scope::remove_member(tgid);
        announce(slot::MOVE, sandbox, Kind::Leave as u32, moved, parent);
    }
    if let Some(sandbox) = to {
        debug!(&context, "process {} entered sandbox {}", tgid, sandbox);
        scope::add_member(tgid, sandbox);
        announce(slot::MOVE, sandbox, Kind::Join as u32, moved, parent);
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn announce(slot: u32, sandbox: u32, kind: u32, process: u64, parent: u64) -> u32 {
    let Some(draft) = Draft::begin(slot, task::header_for(process, sandbox, Kind::Fork)) else {
        return 0;
    };
    draft.header.kind = kind as u8;
    draft.push(Tag::Lineage, task::lineage(process, parent));
    push_exe(slot, process);
    draft.send();
    0
}

#[inline(always)]
fn push_exe(slot: u32, process: u64) {
    push_walk(
        slot,
        Tag::Path as u32,
        0,
        process,
        path_of_file(follow(follow(process, M::TaskMm), M::MmExe)),
    );
}

#[raw_tracepoint]
pub fn sched_process_exec(context: RawTracePointContext) -> u32 {
    on_exec(&context);
    0
}

/// The arguments are on the new program's stack, and it has not run yet: nothing has had the chance to change them.
#[inline(always)]
fn on_exec(context: &RawTracePointContext) -> Option<()> {
    let sandbox = scope::of_current()?;
    let (process, binprm): (u64, u64) = (task::current(), context.arg(2));
    let mm = follow(process, M::TaskMm);
    let argv = follow(mm, M::MmArgStart);
    let argv_len = follow(mm, M::MmArgEnd).wrapping_sub(argv);
    if argv_len > ARGV_MAX as u64 {
        warn!(
            context,
            "an argv of {} bytes is cut at {}", argv_len, ARGV_MAX
        );
    }

    let header = task::header(sandbox, Kind::ArgvChunk);
    for chunk in 0..(ARGV_MAX / ARGV_CHUNK) as u64 {
        let start = chunk * ARGV_CHUNK as u64;
        if start >= argv_len {
            break;
        }
        let draft = Draft::begin(slot::EXEC, header)?;
        draft.push(Tag::Number, start);
        draft.push_bytes::<ARGV_CHUNK>(Tag::Argv, Space::User, argv + start, argv_len - start);
        draft.send();
    }

    let draft = Draft::begin(slot::EXEC, header)?;
    draft.header.kind = Kind::Exec as u8;
    let cred = follow(process, M::TaskCred);
    let program = Program {
        argv_len,
        capabilities: get(cred, M::CredCapabilities),
        euid: get(cred, M::CredEuid),
        seccomp: get(process, M::TaskSeccomp),
        no_new_privs: (get::<u64>(process, M::TaskAtomicFlags) & PFA_NO_NEW_PRIVS) as u16,
    };
    draft.push(Tag::Program, program);
    draft.push(
        Tag::Lineage,
        task::lineage(process, follow(process, M::TaskParent)),
    );
    environment::push_call_variables(mm);
    push_exe(slot::EXEC, process);
    push_walk(
        slot::EXEC,
        Tag::Cwd as u32,
        0,
        process,
        path_of_fd(AT_FDCWD),
    );
    let asked_for = follow(binprm, M::BinprmFilename);
    let is_script = follow(binprm, M::BinprmInterpreter) != asked_for;
    if is_script {
        push_root(draft);
        push_name(
            slot::EXEC,
            Tag::Name as u32,
            AT_FDCWD,
            asked_for,
            how::IN_KERNEL,
        );
    }
    draft.send();
    None
}

#[raw_tracepoint]
pub fn sched_process_exit(_context: RawTracePointContext) -> u32 {
    on_exit();
    0
}

/// Runs for each thread. Two that end together can both find themselves last; the collector keeps the first.
#[inline(always)]
fn on_exit() -> Option<()> {
    let thread = task::current();
    let Some(sandbox) = scope::of_current() else {
        // It may have been in a cgroup that the collector has since let go.
        // SAFETY: the helper takes nothing and returns a number.
        scope::remove_member(
            unsafe { aya_ebpf::helpers::generated::bpf_get_current_pid_tgid() } as u32,
        );
        return None;
    };
    let signal = follow(thread, M::TaskSignal);
    if get::<u32>(signal, M::SignalLive) != 0 {
        return None;
    }
    scope::remove_member(get(thread, M::TaskTgid));
    let status = if get::<u32>(signal, M::SignalFlags) & SIGNAL_GROUP_EXIT != 0 {
        get(signal, M::SignalExitCode)
    } else {
        get(follow(thread, M::TaskLeader), M::TaskExitCode)
    };
    let draft = Draft::begin(slot::EXIT, task::header(sandbox, Kind::Exit))?;
    draft.push(Tag::Exit, Exit { status });
    draft.send();
    None
}
