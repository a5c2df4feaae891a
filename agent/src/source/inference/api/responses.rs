//! OpenAI's Responses, over HTTP or a WebSocket.

use super::{CALLS_MAX, ModelReply, ModelToolCall, ModelToolResult};
use crate::event::Status;
use crate::source::json::LazyObject;
use crate::source::response_items;

/// Returns as many of a request's last results as one reply may have calls. Calls and outputs can
/// alternate, so the last reply's results cannot always be separated from older ones. They are
/// matched by id later.
pub fn parse_results(request: &LazyObject) -> Vec<ModelToolResult> {
    let input = request.objects("input");
    let mut outputs: Vec<_> = input
        .into_iter()
        .filter(response_items::is_result)
        .collect();
    let latest = outputs.split_off(outputs.len().saturating_sub(CALLS_MAX));
    let to_result = |item: &LazyObject| ModelToolResult {
        id: response_items::call_id_of_result(item),
        terminal: item
            .raw("output")
            .and_then(crate::source::tool_result::terminal_id),
        ..ModelToolResult::default()
    };
    latest.iter().map(to_result).collect()
}

pub fn parse_response(event: &LazyObject, reply: &mut ModelReply) {
    let kind = event.text("type").unwrap_or_default();
    let index = event.get("output_index").unwrap_or(0);
    match kind.strip_prefix("response.") {
        // Not streamed.
        None if event.raw("output").is_some() => {
            let texts = event
                .objects("output")
                .into_iter()
                .filter(|item| item.has_string("type", "message"))
                .flat_map(|it| it.objects("content"));
            for part in texts {
                reply.push_text(part.text("text"));
            }
            parse_complete_response(event, reply);
        }
        Some("created") => reply.set_identity(
            event.object("response").text("id"),
            event.object("response").text("model"),
        ),
        Some("output_item.added") if event.object("item").has_string("type", "function_call") => {
            if let Some(call) = parse_call(&event.object("item")) {
                reply.begin_call(index, call);
            }
        }
        Some("function_call_arguments.delta") => reply.push_arguments(index, event.text("delta")),
        Some("output_item.done") => parse_item(&event.object("item"), index, reply),
        Some("output_text.delta") => reply.push_text(event.text("delta")),
        Some("completed" | "incomplete" | "failed") => {
            parse_complete_response(&event.object("response"), reply)
        }
        Some(other) => reply.has_output |= other.ends_with(".delta"),
        None => {}
    }
}

fn parse_complete_response(response: &LazyObject, reply: &mut ModelReply) {
    reply.set_identity(response.text("id"), response.text("model"));
    for (index, item) in (0..).zip(response.objects("output")) {
        parse_item(&item, index, reply);
    }
    let usage = response.object("usage");
    let details = usage.object("input_tokens_details");
    reply.inference.input_tokens = usage.count("input_tokens");
    reply.inference.output_tokens = usage.count("output_tokens");
    reply.inference.cache_read_tokens = details.count("cached_tokens");
    reply.inference.cache_write_tokens = details.count("cache_write_tokens");
    if !reply.read_error(response) && response.has_string("status", "failed") {
        reply.inference.status = Some(Status::Error);
    }
    reply.has_hit_limit = response.has_string("status", "incomplete");
    reply.finish();
    reply.is_complete = true;
}

/// An item is sent in full when it is done, and again in the last event.
fn parse_item(item: &LazyObject, index: u64, reply: &mut ModelReply) {
    let Some(call) = parse_call(item) else {
        return;
    };
    if call.is_hosted && item.has_string("status", "failed") {
        reply.fail_hosted_call(call.id.clone().unwrap_or_default());
    }
    reply.complete_call(index, call);
}

fn parse_call(item: &LazyObject) -> Option<ModelToolCall> {
    let call = response_items::call_in(item)?;
    let server = item
        .text("server_label")
        .map(|name| format!("mcp__{name}__"));
    Some(ModelToolCall {
        id: call.id,
        name: call.name,
        namespace: item.text("namespace").or(server),
        arguments: call.arguments,
        is_hosted: call.is_hosted,
    })
}
