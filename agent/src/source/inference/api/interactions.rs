//! Gemini's Interactions. A reply is a list of steps, which the API's first version called content.

use super::{CALLS_MAX, ModelReply, ModelToolCall, ModelToolResult};
use crate::event::Status;
use crate::source::json::LazyObject;

/// A request may repeat the whole conversation, so old results are sorted out by id later.
pub fn parse_results(request: &LazyObject) -> Vec<ModelToolResult> {
    let mut results = Vec::new();
    let mut steps = request.objects("input");
    steps.extend(request.get::<LazyObject>("input"));
    for step in steps {
        let parts = step.objects("content").into_iter().chain([step]);
        for part in parts.filter(|part| part.has_string("type", "function_result")) {
            results.push(ModelToolResult {
                id: part.text("call_id"),
                name: part.text("name"),
                is_error: part.get("is_error") == Some(true),
                ..ModelToolResult::default()
            });
        }
    }
    results.split_off(results.len().saturating_sub(CALLS_MAX))
}

pub fn parse_response(event: &LazyObject, reply: &mut ModelReply) {
    let index = event.get("index").unwrap_or(0);
    let interaction = event.object("interaction");
    match event.text("event_type").as_deref() {
        // Not streamed.
        None => parse_whole(event, reply),
        Some("interaction.created" | "interaction.start") => {
            reply.set_identity(interaction.text("id"), interaction.text("model"))
        }
        Some("step.start") => parse_step(&event.object("step"), index, reply),
        Some("step.delta" | "content.delta") => {
            let delta = event.object("delta");
            reply.has_output = true;
            parse_step(&delta, index, reply);
            reply.push_arguments(index, delta.text("arguments"));
        }
        Some("step.stop" | "content.stop") => reply.close_call(index),
        Some("interaction.completed" | "interaction.complete") => parse_whole(&interaction, reply),
        Some(_) => {}
    }
}

fn parse_whole(interaction: &LazyObject, reply: &mut ModelReply) {
    reply.set_identity(interaction.text("id"), interaction.text("model"));
    if !reply.has_output {
        let steps = ["steps", "outputs"]
            .into_iter()
            .flat_map(|key| interaction.objects(key));
        for (index, step) in (0..).zip(steps) {
            parse_step(&step, index, reply);
        }
    }
    let usage = interaction.object("usage");
    reply.inference.input_tokens =
        usage.sum_of_counts(&["total_input_tokens", "total_tool_use_tokens"]);
    reply.inference.output_tokens =
        usage.sum_of_counts(&["total_output_tokens", "total_thought_tokens"]);
    reply.inference.cache_read_tokens = usage.count("total_cached_tokens");
    if interaction.has_string("status", "failed") {
        reply.inference.status = Some(Status::Error);
    }
    reply.has_hit_limit = interaction.has_string("status", "incomplete");
    reply.finish();
    reply.is_complete = true;
}

fn parse_step(step: &LazyObject, index: u64, reply: &mut ModelReply) {
    let kind = step.text("type").unwrap_or_default();
    if let Some(tool) = kind.strip_suffix("_call") {
        let arguments = step.value("arguments").filter(|it| it.is_object());
        let call = ModelToolCall {
            id: step.text("id"),
            name: step.text("name").unwrap_or_else(|| tool.to_owned()),
            namespace: None,
            arguments,
            is_hosted: tool != "function",
        };
        reply.begin_call(index, call);
    } else if kind == "text" {
        reply.push_text(step.text("text"));
    } else if kind == "model_output" {
        for part in step.objects("content") {
            reply.push_text(part.text("text"));
        }
    } else if kind.ends_with("_result") && step.get("is_error") == Some(true) {
        reply.fail_hosted_call(step.text("call_id").unwrap_or_default());
    }
}
