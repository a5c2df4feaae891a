//! Everything that crosses between the probes and the collector, defined once for both.

mod calls;
mod layout;
mod record;

pub use calls::*;
pub use layout::*;
pub use record::*;
