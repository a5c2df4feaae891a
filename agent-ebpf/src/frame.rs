//! The operands of a call, wherever it keeps them.

use sandtrail_common::kernel::{Act, Call, CallTable, Op, Operand, section, traits};

use crate::memory::{Space, opaque};
use crate::task;
use crate::walk::AT_FDCWD;

/// Filled in by the collector before loading.
#[unsafe(no_mangle)]
static CALLS: CallTable = [Call::IGNORED; section::END];

/// The operation at `index` in the table, or 0.
#[inline(always)]
pub fn op_at(index: u64) -> u16 {
    CALLS
        .get(opaque(&index) as usize)
        .map_or(0, |call| opaque(&call.op))
}

/// One call being made: its row of the table, and the address of its operands.
#[derive(Clone, Copy)]
pub struct Frame {
    call: &'static Call,
    base: u64,
}

impl Frame {
    #[inline(always)]
    pub fn new(index: u64, base: u64) -> Option<Frame> {
        CALLS
            .get(opaque(&index) as usize)
            .map(|call| Frame { call, base })
    }

    #[inline(always)]
    pub fn is(self, op: Op) -> bool {
        opaque(&self.call.op) == op as u16
    }

    #[inline(always)]
    pub fn is_on_files(self) -> bool {
        opaque(&self.call.op) <= Op::LAST_ON_FILES as u16
    }

    #[inline(always)]
    pub fn has_trait(self, bits: u16) -> bool {
        opaque(&self.call.traits) & bits != 0
    }

    #[inline(always)]
    fn offset(self, operand: Operand) -> u16 {
        opaque(&self.call.offsets[operand as usize])
    }

    #[inline(always)]
    pub fn has(self, operand: Operand) -> bool {
        self.offset(operand) != Call::ABSENT
    }

    /// An operand that is a pointer; 0 if the call has none.
    #[inline(always)]
    pub fn pointer(self, operand: Operand) -> u64 {
        read_operand(
            self.base,
            self.offset(operand).into(),
            opaque(&self.call.traits).into(),
        )
    }

    #[inline(always)]
    pub fn number(self, operand: Operand) -> u32 {
        self.pointer(operand) as u32
    }

    /// A descriptor that a name starts from.
    #[inline(always)]
    pub fn folder(self, operand: Operand) -> i32 {
        if self.has(operand) {
            self.number(operand) as i32
        } else {
            AT_FDCWD
        }
    }

    /// The `struct file` that the call works on.
    #[inline(always)]
    pub fn file(self) -> u64 {
        if self.has_trait(traits::URING) {
            // A request starts with its file, which may be a registered one that has no descriptor.
            Space::Kernel.read(self.base)
        } else {
            task::file_at(self.number(Operand::Fd) as i32)
        }
    }

    #[inline(always)]
    pub fn flags(self) -> u32 {
        let flags = self.pointer(Operand::Flags);
        if self.has_trait(traits::OPEN_HOW) {
            Space::User.read(flags)
        } else {
            flags as u32
        }
    }

    #[inline(always)]
    pub fn act(self) -> Act {
        Act {
            flags: self.flags(),
            value: self.number(Operand::Value),
            second_value: self.number(Operand::SecondValue),
            traits: opaque(&self.call.traits),
            op: opaque(&self.call.op),
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn read_operand(base: u64, offset: u32, call_traits: u32) -> u64 {
    if offset == u32::from(Call::ABSENT) {
        return 0;
    }
    let at = base + u64::from(offset);
    if call_traits & u32::from(traits::USER_FRAME) != 0 {
        Space::User.read::<u32>(at).into()
    } else if call_traits & u32::from(traits::NARROW) != 0 {
        Space::Kernel.read::<u32>(at).into()
    } else {
        Space::Kernel.read(at)
    }
}
