//! MCP: the stdio tap, which passes every byte between a client and its server, and the bridge, which serves a stdio
//! server over HTTP. Both report the calls among those bytes.

pub mod bridge;
mod definitions;
mod enforce;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod lines;
mod policy;
mod reporter;
mod rpc;
mod session;
mod tap;

pub use policy::Policy;
pub use reporter::Reporter;
pub use tap::tap;
