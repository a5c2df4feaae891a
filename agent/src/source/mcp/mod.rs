//! The MCP protocol: splitting lines, finding calls and tool definitions, and the tool policy.

mod deferred;
mod definitions;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
pub mod header_params;
pub mod lines;
pub mod policy;
pub mod rpc;
pub mod session;

pub use policy::ToolPolicy;
