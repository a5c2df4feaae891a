//! Splits, joins and builds JSON-RPC messages, keeping their original text.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::source::json::LazyObject;

pub const PARSE_ERROR: i64 = -32700;
pub const INVALID_REQUEST: i64 = -32600;
pub const METHOD_NOT_FOUND: i64 = -32601;
pub const INTERNAL_ERROR: i64 = -32603;
pub const DENIED: i64 = -32001;
pub const HEADER_MISMATCH: i64 = -32020;

/// Returns the messages in `bytes`, each on one line, and whether they came as a batch. Returns
/// `None` unless all of it is strict JSON, with at least one message.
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
    if parts.is_empty() {
        return None;
    }
    let mut messages = Vec::with_capacity(parts.len());
    for part in parts {
        LazyObject::parse(part.get())?;
        // In JSON, line breaks are only whitespace, but a server would end the message at one.
        messages.push(part.get().replace(['\r', '\n'], " "));
    }
    Some((messages, is_batch))
}

pub fn join(messages: &[String], is_batch: bool) -> String {
    if is_batch {
        format!("[{}]", messages.join(","))
    } else {
        messages.concat()
    }
}

/// Builds an error response. `id` is JSON text.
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
