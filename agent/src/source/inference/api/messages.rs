//! Anthropic's Messages.

use super::{ModelReply, ModelToolCall, ModelToolResult, since_last_reply};
use crate::source::anthropic;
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
            parse_message(event, reply);
            reply.finish();
        }
        "message_start" => {
            parse_message(&event.object("message"), reply);
            if !reply.has_finished {
                reply.anthropic_usage.forget_output();
                reply.inference.output_tokens = None;
            }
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
            parse_stop_reason(&delta, reply);
        }
        "message_stop" => {
            // Some gateways leave out the end of a block.
            reply.finish();
            reply.is_complete = true;
        }
        _ => {}
    }
}

/// A stream's first event usually has no content yet, but it can have whole blocks.
fn parse_message(message: &LazyObject, reply: &mut ModelReply) {
    reply.set_identity(message.text("id"), message.text("model"));
    for (index, block) in (0..).zip(message.objects("content")) {
        parse_block(&block, index, reply);
        if block.object("input").keys().next().is_some() {
            reply.close_call(index);
        }
    }
    parse_usage(&message.object("usage"), reply);
    parse_stop_reason(message, reply);
}

fn parse_block(block: &LazyObject, index: u64, reply: &mut ModelReply) {
    reply.push_text(block.text("text"));
    if let Some(is_hosted) = anthropic::is_hosted_call(block) {
        let call = ModelToolCall {
            id: block.text("id"),
            name: block.text("name").unwrap_or_default(),
            namespace: block
                .text("server_name")
                .map(|name| format!("mcp__{name}__")),
            arguments: block.value("input"),
            is_hosted,
        };
        reply.begin_call(index, call);
    } else if let Some((id, true)) = anthropic::hosted_result(block) {
        reply.fail_hosted_call(id);
    }
}

fn parse_stop_reason(object: &LazyObject, reply: &mut ModelReply) {
    if let Some(reason) = object.text("stop_reason") {
        reply.has_finished = true;
        reply.has_hit_limit = matches!(&*reason, "max_tokens" | "model_context_window_exceeded");
    }
}

fn parse_usage(usage: &LazyObject, reply: &mut ModelReply) {
    reply.anthropic_usage.update(usage);
    reply.anthropic_usage.write_to(&mut reply.inference);
}
