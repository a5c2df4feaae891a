//! Gemini's generateContent.

use serde_json::{Value, json};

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
            parse_call(&part, reply);
        }
        let searches = candidate
            .object("groundingMetadata")
            .value("webSearchQueries");
        if let Some(queries) = searches.filter(|it| it.get(0).is_some())
            && !std::mem::replace(&mut reply.has_grounding, true)
        {
            reply.push_call(hosted_call("google_search", json!({"queries": queries})));
        }
        reply.has_finished |= candidate.text("finishReason").is_some();
    }
    reply.has_finished |= chunk.object("promptFeedback").raw("blockReason").is_some();
    if let Some(usage) = chunk
        .get::<LazyObject>("usageMetadata")
        .filter(|usage| usage.raw("promptTokenCount").is_some())
    {
        reply.inference.input_tokens =
            usage.sum_of_counts(&["promptTokenCount", "toolUsePromptTokenCount"]);
        reply.inference.output_tokens =
            usage.sum_of_counts(&["candidatesTokenCount", "thoughtsTokenCount"]);
        reply.inference.cache_read_tokens = usage.count("cachedContentTokenCount");
    }
}

fn parse_call(part: &LazyObject, reply: &mut ModelReply) {
    if let Some(code) = part.value("executableCode") {
        reply.push_call(hosted_call("code_execution", code));
    }
    let call = part.get::<LazyObject>("functionCall");
    let Some(call) = call.or_else(|| part.get("function_call")) else {
        return;
    };
    // Vertex can stream arguments in pieces. The call is kept, and its arguments are a gap.
    let is_in_pieces = call.get("willContinue") == Some(true);
    let Some(name) = call.text("name") else {
        reply.unreadable_calls += u64::from(call.raw("args").is_some());
        return;
    };
    reply.unreadable_calls += u64::from(is_in_pieces);
    reply.push_call(ModelToolCall {
        id: call.text("id"),
        name,
        arguments: call.value("args"),
        ..ModelToolCall::default()
    });
}

fn hosted_call(name: &str, arguments: Value) -> ModelToolCall {
    ModelToolCall {
        name: name.to_owned(),
        arguments: Some(arguments),
        is_hosted: true,
        ..ModelToolCall::default()
    }
}
