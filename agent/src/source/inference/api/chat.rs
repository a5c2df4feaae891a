//! OpenAI's Chat Completions, and the many servers that imitate it.

use super::{ModelReply, ModelToolCall, ModelToolResult, since_last_reply};
use crate::source::json::LazyObject;

pub fn parse_results(request: &LazyObject) -> Vec<ModelToolResult> {
    let results = since_last_reply(request.objects("messages"), "assistant")
        .into_iter()
        .filter(|message| message.has_string("role", "tool"));
    results
        .map(|it| ModelToolResult {
            id: it.text("tool_call_id"),
            name: it.text("tool_name").or(it.text("name")),
            ..ModelToolResult::default()
        })
        .collect()
}

pub fn parse_response(chunk: &LazyObject, reply: &mut ModelReply) {
    reply.set_identity(chunk.text("id"), chunk.text("model"));
    for choice in chunk.objects("choices") {
        let message = choice
            .get("delta")
            .unwrap_or_else(|| choice.object("message"));
        // Each choice numbers its calls from zero, so the index also holds the choice.
        let first = u64::from(choice.get::<u32>("index").unwrap_or(0)) << 32;
        reply.push_text(message.text("content").or(choice.text("text")));
        reply.has_output |= ["reasoning", "reasoning_content"]
            .iter()
            .any(|key| message.text(key).is_some_and(|it| !it.is_empty()));
        for (position, call) in (0..).zip(message.objects("tool_calls")) {
            let index = first | u64::from(call.get::<u32>("index").unwrap_or(position));
            let function = call.object("function");
            let custom = call.object("custom");
            let name = function
                .text("name")
                .or(custom.text("name"))
                .unwrap_or_default();
            // Some servers send the arguments whole, as an object.
            let arguments = function
                .value("arguments")
                .filter(|arguments| arguments.is_object());
            reply.begin_call(
                index,
                ModelToolCall {
                    id: call.text("id").filter(|id| !id.is_empty()),
                    name,
                    namespace: None,
                    arguments,
                },
            );
            reply.push_arguments(index, function.text("arguments"));
        }
        if choice
            .text("finish_reason")
            .is_some_and(|reason| !reason.is_empty())
        {
            reply.finish_calls(first..=first | u64::from(u32::MAX));
        }
    }
    if let Some(usage) = chunk.get::<LazyObject>("usage") {
        let details = usage.object("prompt_tokens_details");
        reply.inference.input_tokens = usage.get("prompt_tokens");
        reply.inference.output_tokens = usage.get("completion_tokens");
        reply.inference.cache_read_tokens = details.get("cached_tokens");
        reply.inference.cache_write_tokens = details.get("cache_write_tokens");
    }
}
