//! The items of OpenAI's Responses API that are calls or results. Codex's transcripts hold the same.

use serde_json::{Value, json};

use super::json::{LazyObject, value_or_text};

/// Where each kind of call has its arguments, if not under `arguments` or `input`.
const ARGUMENT_KEYS: [&str; 4] = ["action", "actions", "operation", "queries"];

pub struct CallItem {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Option<Value>,
    /// The provider runs it, and no result will come from the agent.
    pub is_hosted: bool,
}

/// `None` if the item is no call.
pub fn call_in(item: &LazyObject) -> Option<CallItem> {
    let kind = item.text("type")?;
    let tool = kind.strip_suffix("_call")?;
    let is_always_local = matches!(tool, "function" | "custom_tool" | "local_shell");
    let environment = item.object("environment").text("type");
    let is_hosted = (item.text("call_id").is_none() && !is_always_local)
        || item.has_string("execution", "server")
        || environment.is_some_and(|it| it.starts_with("container"));
    Some(CallItem {
        id: item.text("call_id").or(item.text("id")),
        name: item.text("name").unwrap_or_else(|| tool.to_owned()),
        arguments: arguments_of(item),
        is_hosted,
    })
}

fn arguments_of(item: &LazyObject) -> Option<Value> {
    match item.value("arguments") {
        Some(Value::String(text)) if text.is_empty() => return None,
        Some(Value::String(text)) => return Some(value_or_text(&text)),
        Some(object @ Value::Object(_)) => return Some(object),
        _ => {}
    }
    let as_text = |key: &str| Some(json!({key: item.text(key)?}));
    let structured = ARGUMENT_KEYS.iter().find_map(|key| item.value(key));
    as_text("input").or(as_text("code")).or(structured)
}

pub fn is_result(item: &LazyObject) -> bool {
    item.text("type")
        .is_some_and(|kind| kind.ends_with("_call_output") || kind == "tool_search_output")
}

/// A local shell's result has its call's id under `id`.
pub fn call_id_of_result(item: &LazyObject) -> Option<String> {
    item.text("call_id").or(item.text("id"))
}
