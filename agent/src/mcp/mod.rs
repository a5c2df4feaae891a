//! Standing in front of an MCP server: the stdio tap, which passes every byte between a client and its server, and the
//! bridge, which serves a stdio server over HTTP. Both report the calls among those bytes.

pub mod bridge;
mod enforce;
mod relay;
mod reporter;
mod tap;

pub use reporter::Reporter;
pub use tap::tap;
