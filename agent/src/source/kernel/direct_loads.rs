//! Lets the probes load kernel memory directly, which Linux allows from 6.2.
//!
//! They cast an address with the kernel function `bpf_rdonly_cast`. aya cannot link such functions,
//! so the object calls a placeholder, which is replaced here.

use sandtrail_common::kernel::CAST_PLACEHOLDER;
use zerocopy::IntoBytes;

use super::btf::Btf;

const CALL: u8 = 0x85;
const MOVE_CONSTANT: u8 = 0xb7;
/// In the place of a call's registers, this says that it calls a kernel function.
const KERNEL_FUNCTION: u8 = 0x20;

/// The ids that the kernel has for the cast, and for the type to cast to.
#[derive(Clone, Copy)]
pub struct DirectLoads {
    function_id: u32,
    pub type_id: u32,
}

impl DirectLoads {
    pub fn find(btf: &Btf) -> Option<DirectLoads> {
        Some(DirectLoads {
            function_id: btf.function_id("bpf_rdonly_cast")?,
            type_id: btf.struct_id("timespec64")?,
        })
    }
}

/// A copy of the object with its placeholders replaced. It is made of words to keep it aligned.
pub fn link(object: &[u8], direct_loads: Option<DirectLoads>) -> Vec<u64> {
    let placeholder = instruction(CALL, 0, CAST_PLACEHOLDER);
    let replacement = match direct_loads {
        Some(ids) => instruction(CALL, KERNEL_FUNCTION, ids.function_id),
        // It is never reached, but must be valid.
        None => instruction(MOVE_CONSTANT, 0, 0),
    };
    let mut words = vec![0; object.len().div_ceil(8)];
    words.as_mut_bytes()[..object.len()].copy_from_slice(object);
    for word in words.iter_mut().filter(|word| **word == placeholder) {
        *word = replacement;
    }
    words
}

fn instruction(opcode: u8, registers: u8, constant: u32) -> u64 {
    u64::from(opcode) | u64::from(registers) << 8 | u64::from(constant) << 32
}
