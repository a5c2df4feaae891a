//! Anthropic's Messages.

use super::{ModelReply, ModelToolCall, ModelToolResult, since_last_reply};
use crate::source::json::LazyObject;

pub fn parse_results(request: &LazyObject) -> Vec<ModelToolResult> {
    let blocks = since_last_reply(request.objects("messages"), "assistant")
        .into_iter()
        .flat_map(|message| message.objects("content"));
    let result = |block: LazyObject| ModelToolResult {
        id: block.text("tool_use_id"),
        name: None,
        is_error: block.get("is_error") == Some(true),
        ..ModelToolResult::default()
    };
    blocks
        .filter(|block| block.has_string("type", "tool_result"))
        .map(result)
        .collect()
}

pub fn parse_response(event: &LazyObject, reply: &mut ModelReply) {
    let index = event.get("index").unwrap_or(0);
    let delta = event.object("delta");
    match &*event.text("type").unwrap_or_default() {
        // Not streamed.
        "message" => {
            reply.set_identity(event.text("id"), event.text("model"));
            for (index, block) in (0..).zip(event.objects("content")) {
                parse_block(&block, index, reply);
            }
            parse_usage(&event.object("usage"), reply);
            reply.finish();
        }
        "message_start" => {
            let message = event.object("message");
            reply.set_identity(message.text("id"), message.text("model"));
            parse_usage(&message.object("usage"), reply);
            // The count in the first event is only a placeholder.
            reply.inference.output_tokens = None;
        }
        "content_block_start" => parse_block(&event.object("content_block"), index, reply),
        "content_block_delta" => {
            reply.has_output = true;
            reply.push_text(delta.text("text"));
            reply.push_arguments(index, delta.text("partial_json"));
        }
        "content_block_stop" => reply.close_call(index),
        "message_delta" => {
            parse_usage(&event.object("usage"), reply);
            reply.has_finished |= delta.text("stop_reason").is_some();
        }
        "message_stop" => {
            reply.has_finished = true;
            reply.is_complete = true;
        }
        _ => {}
    }
}

/// Ignores `server_tool_use` blocks, because those tools do not run in the sandbox.
fn parse_block(block: &LazyObject, index: u64, reply: &mut ModelReply) {
    reply.push_text(block.text("text"));
    if block.has_string("type", "tool_use") {
        let name = block.text("name").unwrap_or_default();
        reply.begin_call(
            index,
            ModelToolCall {
                id: block.text("id"),
                name,
                namespace: None,
                arguments: block.value("input"),
            },
        );
    }
}

/// Each count is a running total. The API's `input_tokens` excludes cached tokens, whereas ours
/// includes them.
fn parse_usage(usage: &LazyObject, reply: &mut ModelReply) {
    let counts = &mut reply.inference;
    let cached = |read: Option<u64>, written: Option<u64>| {
        read.unwrap_or(0).saturating_add(written.unwrap_or(0))
    };
    let uncached = counts
        .input_tokens
        .map(|all| all.saturating_sub(cached(counts.cache_read_tokens, counts.cache_write_tokens)));
    counts.cache_read_tokens = usage
        .get("cache_read_input_tokens")
        .or(counts.cache_read_tokens);
    counts.cache_write_tokens = usage
        .get("cache_creation_input_tokens")
        .or(counts.cache_write_tokens);
    let cached = cached(counts.cache_read_tokens, counts.cache_write_tokens);
    counts.input_tokens = usage
        .get("input_tokens")
        .or(uncached)
        .map(|uncached: u64| uncached.saturating_add(cached));
    counts.output_tokens = usage.get("output_tokens").or(counts.output_tokens);
}
