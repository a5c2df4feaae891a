//! The HTTP rules of the stateless revision of MCP.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::{HeaderMap, StatusCode};
use serde_json::Value;

use crate::http::header;
use crate::source::json::LazyObject;
use crate::source::mcp::header_params::HeaderParams;
use crate::source::mcp::rpc;

const FIRST_REVISION: &str = "2026-07-28";
const VERSION: &str = "io.modelcontextprotocol/protocolVersion";

pub fn is_stateless(headers: &HeaderMap, message: &LazyObject) -> bool {
    let in_body = message.object("params").object("_meta").text(VERSION);
    header(headers, "mcp-protocol-version").or(in_body.as_deref()) >= Some(FIRST_REVISION)
}

/// Returns an error response if a request's headers disagree with its body. A gateway in front
/// of the bridge may have checked only the headers.
pub fn mismatch(headers: &HeaderMap, message: &LazyObject, known: &HeaderParams) -> Option<String> {
    let id = message.raw("id")?;
    let method = message.text("method")?;
    let params = message.object("params");
    let name = match &*method {
        "tools/call" | "prompts/get" => params.text("name"),
        "resources/read" => params.text("uri"),
        _ => None,
    };
    let arguments = if method == "tools/call" {
        known.expected(&params)
    } else {
        Vec::new()
    };
    let expected = [
        ("MCP-Protocol-Version", params.object("_meta").text(VERSION)),
        ("Mcp-Method", Some(method)),
        ("Mcp-Name", name),
    ];
    let differs = |(name, in_body): &(&str, Option<String>)| {
        in_body.is_some() && header(headers, name).and_then(decode) != *in_body
    };
    let wrong_argument = arguments
        .iter()
        .find(|(name, argument)| !repeats(headers, name, argument));
    let name = match expected.into_iter().find(differs) {
        Some((name, _)) => name,
        None => &wrong_argument?.0,
    };
    Some(rpc::error(
        Some(id),
        rpc::HEADER_MISMATCH,
        &format!("the header {name} is missing, or differs from the body"),
        ().into(),
    ))
}

/// Whether a header and an argument are both absent, or say the same.
fn repeats(headers: &HeaderMap, name: &str, argument: &Value) -> bool {
    let given = header(headers, name);
    if headers.get_all(name).iter().count() > 1 {
        return false;
    }
    match (given.and_then(decode), argument) {
        (Some(given), Value::String(text)) => given == *text,
        (Some(given), Value::Number(number)) => given.parse().ok() == number.as_f64(),
        (Some(given), Value::Bool(flag)) => given == flag.to_string(),
        (_, Value::Null | Value::Array(_) | Value::Object(_)) => given.is_none(),
        (None, _) => false,
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_annotated_argument_must_equal_its_header() {
        let mut known = HeaderParams::new();
        let tools = r#"{"tools":[{"name":"q","inputSchema":{"properties":{"at":{"properties":{"zone":{"x-mcp-header":"Zone"}}}}}}]}"#;
        known.learn(&LazyObject::parse(tools).unwrap());
        let is_refused = |zone: Option<&str>, arguments: &str| {
            let mut headers = HeaderMap::new();
            for (name, value) in [
                ("mcp-method", Some("tools/call")),
                ("mcp-name", Some("q")),
                ("mcp-param-zone", zone),
            ] {
                headers.extend(value.map(|value| {
                    (
                        hyper::header::HeaderName::from_static(name),
                        value.parse().unwrap(),
                    )
                }));
            }
            let call = format!(
                r#"{{"id":1,"method":"tools/call","params":{{"name":"q","arguments":{arguments}}}}}"#
            );
            mismatch(&headers, &LazyObject::parse(&call).unwrap(), &known).is_some()
        };
        let in_eu = r#"{"at":{"zone":"eu"}}"#;
        assert!(!is_refused(Some("eu"), in_eu) && !is_refused(None, "{}"));
        assert!(
            is_refused(Some("us"), in_eu)
                && is_refused(None, in_eu)
                && is_refused(Some("eu"), "{}")
        );
    }
}
