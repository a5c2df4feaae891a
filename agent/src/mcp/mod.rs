//! Sits between MCP clients and a server, and reports their calls. The tap relays stdio, and the
//! bridge serves a stdio server over HTTP.

pub mod bridge;
mod enforce;
mod recorder;
mod relay;
mod reporter;
mod tap;

pub use reporter::TapReporter;
pub use tap::tap;
