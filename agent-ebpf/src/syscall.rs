//! Every system call on the machine returns through here, so the common case must leave quickly.
//!
//! The exit is the one place that sees a call's outcome, and also the calls that seccomp refused or that a broker made
//! on the program's behalf.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use sandtrail_common::kernel::{Kind, Member as M, Op, Operand, Tag, section};

use crate::draft::{Draft, slot};
use crate::frame::{Frame, op_at};
use crate::memory::{get, setting};
use crate::{file, scope, socket, task};

/// Set in the numbers of the x32 ABI, which otherwise shares the native table.
const X32_BIT: u32 = 0x4000_0000;
/// From this error on, the kernel is about to restart the call, or to report that a signal came first.
const ERESTARTSYS: i32 = 512;

#[raw_tracepoint]
pub fn sys_exit(context: RawTracePointContext) -> u32 {
    on_return(context.arg(0), context.arg::<i64>(1) as i32);
    0
}

#[inline(always)]
fn on_return(registers: u64, result: i32) -> Option<()> {
    let number = u64::from(get::<u32>(registers, M::SyscallNumber) & !X32_BIT);
    let (native, compat) = (
        section::NATIVE as u64 + number,
        section::COMPAT as u64 + number,
    );
    if number >= section::SYSCALL_NUMBERS as u64 || op_at(native) | op_at(compat) == 0 {
        return None;
    }
    let sandbox = scope::of_current()?;
    let is_compat =
        get::<u32>(task::current(), M::TaskMode) & setting(|settings| &settings.compat_bit) != 0;
    let index = if is_compat { compat } else { native };
    if op_at(index) == 0 || result <= -ERESTARTSYS {
        return None;
    }

    let frame = Frame::new(index, registers)?;
    if frame.is_on_files() {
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
        let draft = Draft::begin(slot::SYSCALL, task::header(sandbox, Kind::Call))?;
        draft.push(Tag::Act, frame.act());
        draft.send();
    }
    None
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
