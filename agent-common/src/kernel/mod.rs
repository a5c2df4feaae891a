//! Everything that crosses between the probes and the collector, defined once for both.

mod calls;
mod layout;
mod record;
mod scope;

pub use calls::*;
pub use layout::*;
pub use record::*;
pub use scope::*;
