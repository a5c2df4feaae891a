//! Work done through io_uring, which makes no system call of its own.
//!
//! A request's names are freed before it completes, so they are reported when it is submitted, and
//! the collector pairs that record with the outcome. Requests on sockets still have all they need
//! at completion.

use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::RawTracePointContext;
use sandtrail_common::kernel::{Member as M, Op, Operand, RecordKind, Tag, section};

use crate::builder::{RecordBuilder, slot};
use crate::file::{open_flags_of, push_operands};
use crate::memory::{AddressSpace, read_member, setting};
use crate::operands::{SyscallFrame, op_at};
use crate::socket::on_socket_call;
use crate::syscall::errno;
use crate::walk::{path_of_file, push_path};
use crate::{scope, task};

const IOSQE_CQE_SKIP_SUCCESS: u32 = 1 << 6;

/// A multishot accept completes many times, without its request. From ring and user data to the
/// request.
#[map]
static ACCEPTS: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(1024, 0);

/// The table's row for a request, if it is one that we record.
#[inline(always)]
fn index_of(request: u64) -> Option<u64> {
    let index = section::URING as u64 + u64::from(read_member::<u8>(request, M::RequestOpcode));
    (op_at(index) != 0).then_some(index)
}

/// Whether the completion has all the information, so that the submission needs no record.
#[inline(always)]
fn is_reported_at_completion(frame: SyscallFrame) -> bool {
    !frame.is_file_op() || frame.is(Op::Truncate)
}

#[raw_tracepoint]
pub fn io_uring_submit_req(context: RawTracePointContext) -> u32 {
    on_submit(context.arg(0));
    0
}

#[inline(always)]
fn on_submit(request: u64) {
    let Some(sandbox) = scope::of_current() else {
        return;
    };
    let Some(index) = index_of(request) else {
        return;
    };
    let Some(frame) = SyscallFrame::new(index, request) else {
        return;
    };
    if frame.is(Op::Accept) {
        let _ = ACCEPTS.insert(
            [
                read_member(request, M::RequestRing),
                read_member(request, M::RequestUserData),
            ],
            request,
            0,
        );
    }
    let skips_completion =
        read_member::<u32>(request, M::RequestFlags) & IOSQE_CQE_SKIP_SUCCESS != 0;
    let is_recorded = !frame.is(Op::Socket) && !frame.is(Op::SendTo) && !frame.is(Op::SendMsg);
    if is_reported_at_completion(frame) && !(skips_completion && is_recorded) {
        return;
    }
    let Some(record) =
        RecordBuilder::for_current(slot::SUBMIT, sandbox, RecordKind::UringSubmitted)
    else {
        return;
    };
    record.push(Tag::Number, request);
    if is_reported_at_completion(frame) {
        // No completion will come, so the collector will record a gap.
        record.push(Tag::Syscall, frame.syscall_info());
    } else {
        push_operands(slot::SUBMIT, index, request);
    }
    record.send();
}

#[raw_tracepoint]
pub fn io_uring_complete(context: RawTracePointContext) -> u32 {
    on_complete(&context);
    0
}

#[inline(always)]
fn on_complete(context: &RawTracePointContext) {
    let Some(sandbox) = scope::of_current() else {
        return;
    };
    let (ring, request, third): (u64, u64, u64) = (context.arg(0), context.arg(1), context.arg(2));
    let (user_data, result) = if setting(|settings| &settings.completion_by_pointer) != 0 {
        (
            AddressSpace::Kernel.read(third),
            AddressSpace::Kernel.read(third + 8),
        )
    } else {
        (third, context.arg::<u64>(3) as i32)
    };
    let is_repeat = request == 0;
    let request = if is_repeat {
        // SAFETY: the value is copied out at once.
        let Some(first) = (unsafe { ACCEPTS.get([ring, user_data]).copied() }) else {
            return;
        };
        first
    } else {
        request
    };
    let Some(index) = index_of(request) else {
        return;
    };
    let Some(frame) = SyscallFrame::new(index, request) else {
        return;
    };
    // A direct descriptor is a slot in the ring's own table, and the result is then no descriptor
    // of the process.
    let is_direct = frame.number(Operand::SecondValue) != 0;

    if frame.is(Op::Accept) {
        if !is_repeat {
            let _ = ACCEPTS.remove([ring, user_data]);
        }
        on_socket_call(
            slot::COMPLETE,
            sandbox,
            index,
            request,
            if is_direct && result >= 0 {
                i32::MAX
            } else {
                result
            },
        );
        return;
    } else if is_repeat {
        return;
    } else if !frame.is_file_op() {
        on_socket_call(slot::COMPLETE, sandbox, index, request, result);
        return;
    }

    let Some(record) =
        RecordBuilder::for_current(slot::COMPLETE, sandbox, RecordKind::UringCompleted)
    else {
        return;
    };
    record.header.errno = errno(result);
    record.push(Tag::Number, request);
    if frame.is(Op::Truncate) {
        record.header.kind = RecordKind::Syscall as u8;
        push_operands(slot::COMPLETE, index, request);
    } else if frame.is(Op::Open) && result >= 0 && !is_direct {
        let file = task::file_at(result);
        if file != 0 {
            record.header.open_flags = open_flags_of(file);
            push_path(
                slot::COMPLETE,
                Tag::Path as u32,
                0,
                task::current(),
                path_of_file(file),
            );
        }
    }
    record.send();
}
