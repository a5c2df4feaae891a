//! Events from the eBPF probes: loading them, and turning their records into events.

mod address;
mod btf;
mod calls;
mod dns;
mod files;
mod network;
mod path;
mod probes;
mod processes;
mod record;
mod routine;
mod settings;
mod symlinks;
mod syscalls;
mod tcp;
mod translate;
mod uring;

pub use probes::{Probes, SMALLEST_RING, Verdict};
pub use translate::Translator;
