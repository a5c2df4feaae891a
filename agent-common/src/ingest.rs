//! What taps tell the collector: one JSON object a line, over a Unix socket on which nothing is ever sent back.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Raised when a message changes in a way that an older collector would misread.
pub const PROTOCOL: u32 = 1;
/// The longest line that a collector accepts.
pub const LINE_MAX: usize = 1 << 20;
/// The variable that tells a sandbox's processes where their collector listens.
pub const SOCKET_VARIABLE: &str = "SANDTRAIL_SOCKET";

/// Times are nanoseconds on `CLOCK_BOOTTIME`, the clock of the kernel's events. `key` pairs a start with its end, and
/// is unique on one connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    /// The first message. The sender is a part of sandtrail; if it is an MCP tap, its child is the server that runs its calls.
    Hello {
        protocol: u32,
    },
    CallStart {
        time: u64,
        key: u64,
        /// The id under which the client knows this call, if it said.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        id: Option<String>,
        server: String,
        name: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        arguments: Option<Value>,
        #[serde(default)]
        truncated: bool,
    },
    CallEnd {
        time: u64,
        key: u64,
        outcome: Outcome,
    },
    /// An event of a call or of a model request, as `sandtrail schema` describes it. The collector sets its time and its
    /// trust. Unlike a tap's call, such a call outlives the connection.
    Event {
        time: u64,
        event: Value,
    },
    /// The sender could not report this many messages.
    Dropped {
        time: u64,
        count: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    Error,
    Cancelled,
    /// No answer was seen.
    Lost,
}
