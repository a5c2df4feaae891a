//! Ollama's own API. Its requests are those of Chat Completions.

use super::{ModelReply, ModelToolCall};
use crate::source::json::LazyObject;

pub fn parse_response(line: &LazyObject, reply: &mut ModelReply) {
    reply.set_identity(None, line.text("model"));
    let message = line.object("message");
    reply.push_text(message.text("content").or(line.text("response")));
    reply.has_output |= message
        .text("thinking")
        .or(line.text("thinking"))
        .is_some_and(|thought| !thought.is_empty());
    for call in message.objects("tool_calls") {
        let function = call.object("function");
        let name = function.text("name").unwrap_or_default();
        reply.push_call(ModelToolCall {
            id: call.text("id"),
            name,
            arguments: function.value("arguments"),
            ..ModelToolCall::default()
        });
    }
    if line.get("done") == Some(true) {
        reply.inference.input_tokens = line.get("prompt_eval_count");
        reply.inference.output_tokens = line.get("eval_count");
        reply.has_finished = true;
        reply.is_complete = true;
    }
}
