//! Reads the operands of a system call or io_uring request, wherever they are stored.

use sandtrail_common::kernel::{
    Op, Operand, SyscallInfo, SyscallSpec, SyscallTable, quirks, section,
};

use crate::memory::{AddressSpace, load, opaque};
use crate::task;
use crate::walk::AT_FDCWD;

/// Filled in by the collector before loading.
#[unsafe(no_mangle)]
static SYSCALLS: SyscallTable = [SyscallSpec::IGNORED; section::END];

/// The operation at `index` in the table, or 0.
#[inline(always)]
pub fn op_at(index: u64) -> u16 {
    SYSCALLS
        .get(opaque(&index) as usize)
        .map_or(0, |call| opaque(&call.op))
}

/// A system call in progress: its row of the table, and the address of its operands.
#[derive(Clone, Copy)]
pub struct SyscallFrame {
    call: &'static SyscallSpec,
    base: u64,
}

impl SyscallFrame {
    #[inline(always)]
    pub fn new(index: u64, base: u64) -> Option<SyscallFrame> {
        SYSCALLS
            .get(opaque(&index) as usize)
            .map(|call| SyscallFrame { call, base })
    }

    #[inline(always)]
    pub fn is(self, op: Op) -> bool {
        opaque(&self.call.op) == op as u16
    }

    #[inline(always)]
    pub fn is_file_op(self) -> bool {
        opaque(&self.call.op) <= Op::LAST_FILE_OP as u16
    }

    #[inline(always)]
    pub fn has_quirk(self, bits: u16) -> bool {
        opaque(&self.call.quirks) & bits != 0
    }

    #[inline(always)]
    fn offset(self, operand: Operand) -> u16 {
        opaque(&self.call.offsets[operand as usize])
    }

    #[inline(always)]
    pub fn has(self, operand: Operand) -> bool {
        self.offset(operand) != SyscallSpec::ABSENT
    }

    /// An operand that is a pointer; 0 if the call has none.
    #[inline(always)]
    pub fn pointer(self, operand: Operand) -> u64 {
        read_operand(
            self.base,
            self.offset(operand).into(),
            opaque(&self.call.quirks).into(),
        )
    }

    #[inline(always)]
    pub fn number(self, operand: Operand) -> u32 {
        self.pointer(operand) as u32
    }

    /// A descriptor that a name starts from.
    #[inline(always)]
    pub fn dir_fd(self, operand: Operand) -> i32 {
        if self.has(operand) {
            self.number(operand) as i32
        } else {
            AT_FDCWD
        }
    }

    /// The `struct file` that the call works on.
    #[inline(always)]
    pub fn file(self) -> u64 {
        if self.has_quirk(quirks::URING) {
            // A request starts with its file, which may be a registered one that has no descriptor.
            AddressSpace::Kernel.read(self.base)
        } else {
            task::file_at(self.number(Operand::Fd) as i32)
        }
    }

    #[inline(always)]
    pub fn flags(self) -> u32 {
        let flags = self.pointer(Operand::Flags);
        if self.has_quirk(quirks::OPEN_HOW) {
            AddressSpace::User.read(flags)
        } else {
            flags as u32
        }
    }

    #[inline(always)]
    pub fn syscall_info(self) -> SyscallInfo {
        SyscallInfo {
            flags: self.flags(),
            value: self.number(Operand::Value),
            second_value: self.number(Operand::SecondValue),
            quirks: opaque(&self.call.quirks),
            op: opaque(&self.call.op),
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn read_operand(base: u64, offset: u32, call_quirks: u32) -> u64 {
    if offset == u32::from(SyscallSpec::ABSENT) {
        return 0;
    }
    let at = base + u64::from(offset);
    if call_quirks & u32::from(quirks::USER_FRAME) != 0 {
        AddressSpace::User.read::<u32>(at).into()
    } else if call_quirks & u32::from(quirks::POINTERS_32) != 0 {
        AddressSpace::Kernel.read::<u32>(at).into()
    } else {
        load(at)
    }
}
