//! Gemini's generateContent.

use super::{ModelReply, ModelToolCall, ModelToolResult, since_last_reply};
use crate::source::json::LazyObject;

pub fn parse_results(request: &LazyObject) -> Vec<ModelToolResult> {
    // Google's Code Assist wraps both request and response.
    let contents = request.get::<LazyObject>("request").map_or_else(
        || request.objects("contents"),
        |inner| inner.objects("contents"),
    );
    let parts = since_last_reply(contents, "model")
        .into_iter()
        .flat_map(|content| content.objects("parts"));
    let results = parts.filter_map(|part| {
        part.get::<LazyObject>("functionResponse")
            .or_else(|| part.get("function_response"))
    });
    results
        .map(|it| ModelToolResult {
            id: it.text("id"),
            name: it.text("name"),
            is_error: it.object("response").raw("error").is_some(),
            pid: it
                .object("response")
                .raw("output")
                .and_then(crate::source::tool_result::process_group),
            terminal: None,
        })
        .collect()
}

pub fn parse_response(chunk: &LazyObject, reply: &mut ModelReply) {
    let inner = chunk.get::<LazyObject>("response");
    let chunk = inner.as_ref().unwrap_or(chunk);
    reply.set_identity(chunk.text("responseId"), chunk.text("modelVersion"));
    for candidate in chunk.objects("candidates") {
        for part in candidate.object("content").objects("parts") {
            reply.has_output = true;
            if part.get("thought") != Some(true) {
                reply.push_text(part.text("text"));
            }
            if let Some(call) = part.get::<LazyObject>("functionCall") {
                reply.push_call(ModelToolCall {
                    id: call.text("id"),
                    name: call.text("name").unwrap_or_default(),
                    namespace: None,
                    arguments: call.value("args"),
                });
            }
        }
        reply.has_finished |= candidate.text("finishReason").is_some();
    }
    reply.has_finished |= chunk.object("promptFeedback").raw("blockReason").is_some();
    if let Some(usage) = chunk
        .get::<LazyObject>("usageMetadata")
        .filter(|usage| usage.raw("promptTokenCount").is_some())
    {
        let output = ["candidatesTokenCount", "thoughtsTokenCount"]
            .into_iter()
            .filter_map(|key| usage.get::<u64>(key));
        reply.inference.input_tokens = usage.get("promptTokenCount");
        reply.inference.output_tokens = output.reduce(u64::saturating_add);
        reply.inference.cache_read_tokens = usage.get("cachedContentTokenCount");
    }
}
