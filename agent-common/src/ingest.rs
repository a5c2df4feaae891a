//! The messages that taps send to the collector: one JSON object per line, over a one-way Unix
//! socket.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Raised when a message changes in a way that an older collector would misread.
pub const PROTOCOL: u32 = 1;
/// The longest line that a collector accepts.
pub const LINE_MAX: usize = 1 << 20;
/// The variable that tells a sandbox's processes where their collector listens.
pub const SOCKET_VARIABLE: &str = "SANDTRAIL_SOCKET";
pub const DAEMON_SOCKET: &str = "/run/sandtrail/ingest/ingest.sock";

/// Times are nanoseconds on `CLOCK_BOOTTIME`, the clock of the kernel's events. `key` pairs a start
/// with its end, and is unique on one connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum IngestMessage {
    /// The first message. The sender is a part of sandtrail; if it is an MCP tap, its child is the
    /// server that runs its calls.
    Hello {
        protocol: u32,
        /// The id of the sandbox that a sender on the host reports for.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sandbox: Option<String>,
        /// The port on which the sender listens, if it is a bridge.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        bridge_port: Option<u16>,
    },
    /// The first message of the inference hook. All that follows is its frames.
    Inference { protocol: u32, capture: Capture },
    /// From a bridge on the host: record this child process, which is about to run its server.
    Server { pid: u32 },
    /// A policy refused this call, which has started.
    CallDenied {
        time: u64,
        key: u64,
        rule: String,
        reason: String,
    },
    /// A server's health. `complaint` is the error, if it is not working.
    Health {
        time: u64,
        server: String,
        complaint: Option<String>,
    },
    CallStart {
        time: u64,
        key: u64,
        /// The client's own id for this call, if it sent one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        id: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        traceparent: Option<String>,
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
        outcome: ToolCallOutcome,
    },
    /// An event of a call, as `sandtrail schema` describes it. The collector sets its time and its
    /// trust. Unlike a tap's call, such a call outlives the connection.
    Event { time: u64, event: Value },
    /// The sender could not report this many messages.
    Dropped { time: u64, count: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolCallOutcome {
    Ok,
    Error,
    Cancelled,
    /// No answer was seen.
    Lost,
}

/// What is kept of prompts and replies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Capture {
    #[default]
    Nothing,
    Hashes,
    Text,
    /// Only what the user typed, and the model's words before each call.
    Prompts,
}

/// Writes one byte, even if the socket is full.
///
/// A sender calls this with the first byte of a message that it may be unable to finish. If it then
/// exits, the collector finds half a message, and so knows that something was lost.
pub fn begin_message(
    mut stream: &std::os::unix::net::UnixStream,
    first: u8,
) -> std::io::Result<()> {
    use std::io::Write;

    use rustix::net::sockopt::{set_socket_send_buffer_size, socket_send_buffer_size};

    let size = socket_send_buffer_size(stream)?;
    let _ = set_socket_send_buffer_size(stream, size * 2);
    let written = stream.write_all(&[first]);
    // Linux doubles the size that it is given.
    let _ = set_socket_send_buffer_size(
        stream,
        if cfg!(target_os = "linux") {
            size / 2
        } else {
            size
        },
    );
    written
}
