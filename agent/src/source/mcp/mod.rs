//! The stdio tap: it passes every byte between an MCP client and its server, and reports the calls among them.

mod lines;
mod reporter;
mod session;
mod tap;

pub use reporter::Reporter;
pub use tap::tap;
