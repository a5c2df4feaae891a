//! Every system call on the machine returns through here, so the common case must leave quickly.
//!
//! The exit is the one place that sees a call's outcome, and also the calls that seccomp refused or
//! that a broker made on the program's behalf.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use sandtrail_common::kernel::{Member as M, Op, Operand, RecordKind, Tag, section};

use crate::builder::{RecordBuilder, slot};
use crate::memory::{load_member, setting};
use crate::operands::{SyscallFrame, op_at};
use crate::{file, scope, socket, task};

/// Set in the numbers of the x32 ABI, which otherwise shares the native table.
const X32_BIT: u32 = 0x4000_0000;
/// From this error on, the kernel is about to restart the call, or to report that a signal came
/// first.
const ERESTARTSYS: i32 = 512;

#[raw_tracepoint]
pub fn sys_exit(context: RawTracePointContext) -> u32 {
    on_return(context.arg(0), context.arg::<i64>(1) as i32);
    0
}

#[inline(always)]
fn on_return(registers: u64, result: i32) {
    let number = u64::from(load_member::<u32>(registers, M::SyscallNumber) & !X32_BIT);
    let native = section::NATIVE as u64 + number;
    let compat = section::COMPAT as u64 + number;
    if number >= section::SYSCALL_NUMBERS as u64 || op_at(native) | op_at(compat) == 0 {
        return;
    }
    let Some(sandbox) = scope::of_current() else {
        return;
    };
    let is_compat = load_member::<u32>(task::current(), M::TaskMode)
        & setting(|settings| &settings.compat_bit)
        != 0;
    let index = if is_compat { compat } else { native };
    if op_at(index) == 0 || result <= -ERESTARTSYS {
        return;
    }

    let Some(frame) = SyscallFrame::new(index, registers) else {
        return;
    };
    if frame.is_file_op() {
        file::on_return(sandbox, frame, index, registers, result);
    } else if frame.is(Op::Socketcall) {
        let call = u64::from(frame.number(Operand::Value));
        if call < section::SOCKETCALL_NUMBERS as u64 {
            let index = section::SOCKETCALL as u64 + call;
            socket::on_socket_call(
                slot::SYSCALL,
                sandbox,
                index,
                frame.pointer(Operand::Name),
                result,
            );
        }
    } else if !frame.is(Op::UringSetup) {
        socket::on_socket_call(slot::SYSCALL, sandbox, index, registers, result);
    } else if result >= 0 {
        let Some(record) = RecordBuilder::for_current(slot::SYSCALL, sandbox, RecordKind::Syscall)
        else {
            return;
        };
        record.push(Tag::Syscall, frame.syscall_info());
        record.send();
    }
}

/// The error in a call's result, or 0.
#[inline(always)]
pub fn errno(result: i32) -> u16 {
    if result < 0 {
        result.unsigned_abs() as u16
    } else {
        0
    }
}
