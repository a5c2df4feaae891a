//! The table through which the probes read calls, filled in for the running kernel.

use anyhow::{Context, Result};
use sandtrail_common::kernel::Operand::{self, *};
use sandtrail_common::kernel::{Op, SyscallSpec, SyscallTable, quirks, section};

use super::btf::Btf;
use super::syscalls::{Abi, Architecture, NO, Numbering, SYSCALLS};

/// An io_uring opcode, what it does, the struct that holds its operands, and their members.
type UringOpcode = (usize, Op, &'static str, &'static [(Operand, &'static str)]);

const OPEN: &[(Operand, &str)] = &[
    (Fd, "dfd"),
    (Name, "filename"),
    (Flags, "how.flags"),
    (SecondValue, "file_slot"),
];
const TWO_NAMES: &[(Operand, &str)] = &[
    (Fd, "old_dfd"),
    (Name, "oldpath"),
    (ToFd, "new_dfd"),
    (ToName, "newpath"),
    (Flags, "flags"),
];

const URING_OPCODES: &[UringOpcode] = &[
    (
        9,
        Op::SendMsg,
        "io_sr_msg",
        &[(Name, "umsg"), (Flags, "msg_flags")],
    ),
    (13, Op::Accept, "io_accept", &[(SecondValue, "file_slot")]),
    (
        16,
        Op::Connect,
        "io_connect",
        &[(Name, "addr"), (Value, "addr_len")],
    ),
    (18, Op::Open, "io_open", OPEN),
    (28, Op::Open, "io_open", OPEN),
    (35, Op::Rename, "io_rename", TWO_NAMES),
    (
        36,
        Op::Delete,
        "io_unlink",
        &[(Fd, "dfd"), (Name, "filename"), (Flags, "flags")],
    ),
    (
        37,
        Op::Mkdir,
        "io_mkdir",
        &[(Fd, "dfd"), (Name, "filename"), (Value, "mode")],
    ),
    (
        38,
        Op::Symlink,
        "io_link",
        &[(Name, "oldpath"), (ToFd, "new_dfd"), (ToName, "newpath")],
    ),
    (39, Op::Link, "io_link", TWO_NAMES),
    (
        45,
        Op::Socket,
        "io_socket",
        &[
            (Flags, "domain"),
            (Value, "type"),
            (SecondValue, "protocol"),
        ],
    ),
    (55, Op::Truncate, "io_ftrunc", &[]),
    (56, Op::Bind, "io_bind", &[]),
    (57, Op::Listen, "io_listen", &[]),
];

pub fn build(
    btf: &Btf,
    architecture: &Architecture,
    follows_io_uring: bool,
) -> Result<Box<SyscallTable>> {
    let mut table = Box::new([SyscallSpec::IGNORED; section::END]);
    let native = &architecture.native;
    let compat = &architecture.compat;
    let sections = [
        (
            section::NATIVE,
            native.numbering,
            registers(btf, native)?,
            0,
        ),
        (
            section::COMPAT,
            compat.numbering,
            registers(btf, compat)?,
            quirks::POINTERS_32,
        ),
        (
            section::SOCKETCALL,
            Numbering::Socketcall,
            [0, 4, 8, 12, 16, 20],
            quirks::POINTERS_32 | quirks::USER_FRAME,
        ),
    ];
    for (start, numbering, offsets, abi_quirks) in sections {
        for syscall in SYSCALLS {
            if syscall.op == Op::UringSetup && follows_io_uring {
                continue;
            }
            let number = syscall.numbers[numbering as usize];
            if number != NO {
                let operands = syscall
                    .arguments
                    .iter()
                    .zip(offsets)
                    .filter_map(|(role, at)| Some(((*role)?, at)));
                table[start + usize::from(number)] =
                    call(syscall.op, syscall.quirks | abi_quirks, operands);
            }
        }
    }
    for (alias, native) in architecture.x32_aliases {
        let original = table[section::NATIVE + usize::from(*native)];
        table[section::NATIVE + usize::from(*alias)] = SyscallSpec {
            quirks: original.quirks | quirks::POINTERS_32,
            ..original
        };
    }
    for (opcode, op, struct_name, members) in URING_OPCODES {
        let offset_of = |(role, member): &(Operand, &str)| {
            Some((*role, btf.offset(&format!("{struct_name}.{member}"))?))
        };
        // A kernel without the struct has no such request.
        if btf.offset(struct_name).is_none() {
            continue;
        }
        if let Some(operands) = members.iter().map(offset_of).collect::<Option<Vec<_>>>() {
            table[section::URING + opcode] = call(*op, quirks::URING, operands);
        }
    }
    Ok(table)
}

fn call(op: Op, quirks: u16, operands: impl IntoIterator<Item = (Operand, u32)>) -> SyscallSpec {
    let mut call = SyscallSpec {
        op: op as u16,
        quirks,
        ..SyscallSpec::IGNORED
    };
    for (role, offset) in operands {
        call.offsets[role as usize] = offset as u16;
    }
    call
}

fn registers(btf: &Btf, abi: &Abi) -> Result<[u32; 6]> {
    let mut offsets = [0; 6];
    for (offset, (member, extra)) in offsets.iter_mut().zip(abi.arguments) {
        let path = format!("pt_regs.{member}");
        *offset = btf
            .offset(&path)
            .with_context(|| format!("this kernel's structures have no {path}"))?
            + extra;
    }
    Ok(offsets)
}
