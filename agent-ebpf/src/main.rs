//! sandtrail's probes: raw tracepoints and cgroup socket programs.
//!
//! Each checks the cgroup before it reads anything about a process. Kernel addresses are plain
//! integers here, and are only ever read in ways that cannot fault.
//!
//! A function marked `no_mangle` and `inline(never)` is a *global* function: the verifier checks it
//! once, not at each call, which keeps loading quick. Such a function can take only integers and
//! must return one.

#![no_std]
#![no_main]
#![allow(internal_features)]
#![feature(core_intrinsics)]

mod builder;
mod discover;
mod environment;
mod file;
mod memory;
mod name;
mod operands;
mod packet;
mod process;
mod ring;
mod scope;
mod socket;
mod stream;
mod syscall;
mod task;
mod tcp;
mod uring;
mod walk;

/// Only programs under a GPL-compatible licence may call the kernel's memory-reading helpers.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that could panic never loads.
    loop {}
}
