//! OpenAI's Chat Completions, and the many servers that imitate it.

use super::{ModelReply, ModelToolCall, ModelToolResult, since_last_reply};
use crate::source::json::LazyObject;

pub fn parse_results(request: &LazyObject) -> Vec<ModelToolResult> {
    let results = since_last_reply(request.objects("messages"), "assistant")
        .into_iter()
        .filter(|message| {
            message.has_string("role", "tool") || message.has_string("role", "function")
        });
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
            let function = call
                .get("function")
                .unwrap_or_else(|| call.object("custom"));
            parse_call(call.text("id"), &function, index, reply);
        }
        // The API's first form had one call to a reply, and no id.
        if let Some(function) = message.get::<LazyObject>("function_call") {
            parse_call(None, &function, first, reply);
        }
        if let Some(reason) = choice.text("finish_reason").filter(|it| !it.is_empty()) {
            reply.has_hit_limit |= reason == "length";
            reply.finish_calls(first..=first | u64::from(u32::MAX));
        }
        parse_usage(&choice.object("usage"), reply);
    }
    parse_usage(&chunk.object("x_groq").object("usage"), reply);
    parse_usage(&chunk.object("usage"), reply);
}

fn parse_call(id: Option<String>, function: &LazyObject, index: u64, reply: &mut ModelReply) {
    let call = ModelToolCall {
        id: id.filter(|id| !id.is_empty()),
        name: function.text("name").unwrap_or_default(),
        // Some servers send the arguments whole, as an object.
        arguments: function.value("arguments").filter(|it| it.is_object()),
        ..ModelToolCall::default()
    };
    reply.begin_call(index, call);
    reply.push_arguments(index, function.text("arguments").or(function.text("input")));
}

/// Servers and gateways differ in where they put the counts, and in what they call them.
fn parse_usage(usage: &LazyObject, reply: &mut ModelReply) {
    let any_of = |keys: &[&str]| keys.iter().find_map(|key| usage.count(key));
    let details = usage.object("prompt_tokens_details");
    let input = any_of(&["prompt_tokens", "input_tokens"]);
    // Some leave reasoning out of the completion, but not out of the total.
    let rest_of_total = usage
        .count("total_tokens")
        .zip(input)
        .and_then(|(total, input)| total.checked_sub(input));
    let output = any_of(&["completion_tokens", "output_tokens"]).max(rest_of_total);
    let read = any_of(&[
        "prompt_cache_hit_tokens",
        "cache_read_input_tokens",
        "cached_tokens",
    ]);
    let written = usage.count("cache_creation_input_tokens");
    // A later chunk may repeat the counts as 0, or leave some out.
    let counts = &mut reply.inference;
    counts.input_tokens = counts.input_tokens.max(input);
    counts.output_tokens = counts.output_tokens.max(output);
    counts.cache_read_tokens = counts
        .cache_read_tokens
        .max(details.count("cached_tokens").or(read));
    counts.cache_write_tokens = counts
        .cache_write_tokens
        .max(details.count("cache_write_tokens").or(written));
}
