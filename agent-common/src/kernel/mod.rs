//! Everything that crosses between the probes and the collector, defined once for both.

mod layout;
mod record;
mod scope;
mod syscalls;

pub use layout::*;
pub use record::*;
pub use scope::*;
pub use syscalls::*;
