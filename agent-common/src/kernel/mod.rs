//! The types that the probes and the collector share.

mod layout;
mod record;
mod scope;
mod syscalls;

pub use layout::*;
pub use record::*;
pub use scope::*;
pub use syscalls::*;
