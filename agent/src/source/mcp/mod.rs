//! MCP as a format: its lines and messages, the calls and definitions among them, and which of them may pass.

mod definitions;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
pub mod lines;
pub mod policy;
pub mod rpc;
pub mod session;

pub use policy::Policy;
