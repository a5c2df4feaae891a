//! Events from the eBPF probes: loading them, and turning their records into events.

mod address;
mod btf;
mod chunk;
mod destinations;
mod direct_loads;
mod dns;
mod files;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod handshake;
mod network;
mod path;
mod probes;
mod processes;
mod programs;
mod record;
mod routine;
mod scope;
mod settings;
mod symlinks;
mod syscall_table;
mod syscalls;
mod tcp;
mod translate;
mod uring;
mod variables;

pub use probes::{PacketLinks, ProbeLoadResult, Probes};
pub use record::{RecordRouting, routing};
pub use scope::ScopeMaps;
pub use settings::RingConfig;
pub use translate::RecordTranslator;
