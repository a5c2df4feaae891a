//! The HTTP rules of the stateless revision of MCP.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::{HeaderMap, StatusCode};

use crate::http::header;
use crate::source::json::LazyObject;
use crate::source::mcp::rpc;

const FIRST_REVISION: &str = "2026-07-28";
const VERSION: &str = "io.modelcontextprotocol/protocolVersion";

pub fn is_stateless(headers: &HeaderMap, message: &LazyObject) -> bool {
    let in_body = message.object("params").object("_meta").text(VERSION);
    header(headers, "mcp-protocol-version").or(in_body.as_deref()) >= Some(FIRST_REVISION)
}

/// Returns an error response if a request's headers disagree with its body. A gateway in front
/// of the bridge may have checked only the headers.
pub fn mismatch(headers: &HeaderMap, message: &LazyObject) -> Option<String> {
    let id = message.raw("id")?;
    let method = message.text("method")?;
    let params = message.object("params");
    let name = match &*method {
        "tools/call" | "prompts/get" => params.text("name"),
        "resources/read" => params.text("uri"),
        _ => None,
    };
    let expected = [
        ("MCP-Protocol-Version", params.object("_meta").text(VERSION)),
        ("Mcp-Method", Some(method)),
        ("Mcp-Name", name),
    ];
    let differs = |(name, in_body): &(&str, Option<String>)| {
        in_body.is_some() && header(headers, name).and_then(decode) != *in_body
    };
    let (name, _) = expected.into_iter().find(differs)?;
    Some(rpc::error(
        Some(id),
        rpc::HEADER_MISMATCH,
        &format!("the header {name} is missing, or differs from the body"),
        ().into(),
    ))
}

pub fn status_of(answer: &str) -> StatusCode {
    match LazyObject::parse(answer).and_then(|answer| answer.object("error").get("code")) {
        Some(rpc::METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
        Some(-32022..=rpc::HEADER_MISMATCH) => StatusCode::BAD_REQUEST,
        _ => StatusCode::OK,
    }
}

fn decode(value: &str) -> Option<String> {
    match value
        .strip_prefix("=?base64?")
        .and_then(|rest| rest.strip_suffix("?="))
    {
        Some(encoded) => String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok(),
        None => Some(value.to_owned()),
    }
}
