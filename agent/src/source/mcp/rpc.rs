//! JSON-RPC messages that are passed on as they were written.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::source::json::Object;

pub const PARSE_ERROR: i64 = -32700;
pub const INVALID_REQUEST: i64 = -32600;
pub const METHOD_NOT_FOUND: i64 = -32601;
pub const INTERNAL_ERROR: i64 = -32603;
pub const DENIED: i64 = -32001;
pub const HEADER_MISMATCH: i64 = -32020;

/// The objects in a body or a line, each on one line, and whether they came as a batch. `None` unless it is all strict JSON.
pub fn split(bytes: &[u8]) -> Option<(Vec<String>, bool)> {
    let text = str::from_utf8(bytes)
        .ok()?
        .trim_start_matches('\u{feff}')
        .trim();
    let is_batch = text.starts_with('[');
    let parts: Vec<&RawValue> = if is_batch {
        serde_json::from_str(text).ok()?
    } else {
        vec![serde_json::from_str(text).ok()?]
    };
    // In JSON these can only be spaces, but a server would take either for the end of a message.
    let one_line =
        |part: &&RawValue| Object::parse(part.get()).map(|_| part.get().replace(['\r', '\n'], " "));
    Some((parts.iter().map(one_line).collect::<Option<_>>()?, is_batch))
        .filter(|_| !parts.is_empty())
}

pub fn join(messages: &[String], is_batch: bool) -> String {
    if is_batch {
        format!("[{}]", messages.join(","))
    } else {
        messages.concat()
    }
}

/// `id` is JSON.
pub fn error(id: Option<&str>, code: i64, message: &str, data: Value) -> String {
    let mut error = json!({"code": code, "message": message});
    if !data.is_null() {
        error["data"] = data;
    }
    format!(
        r#"{{"jsonrpc":"2.0","id":{},"error":{error}}}"#,
        id.unwrap_or("null")
    )
}
