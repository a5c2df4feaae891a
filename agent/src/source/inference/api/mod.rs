//! One parser for each model API. It finds the tool results in a request, and adds each JSON object
//! of the response to a [`ModelReply`].

mod chat;
mod gemini;
mod interactions;
mod messages;
mod ollama;
mod reply;
mod responses;

use sandtrail_common::inference::wire::Api;

use self::reply::ModelToolCall;
pub use self::reply::{CALLS_MAX, CAPTURE_MAX, ModelReply, format_digest};
use crate::source::json::LazyObject;

pub struct ApiParser {
    pub provider: &'static str,
    /// Finds a request's results for the tool calls of the previous reply.
    pub parse_results: fn(&LazyObject) -> Vec<ModelToolResult>,
    pub parse_response: fn(&LazyObject, &mut ModelReply),
}

pub fn parser_for(api: Api) -> ApiParser {
    match api {
        Api::Chat => ApiParser {
            provider: "openai",
            parse_results: chat::parse_results,
            parse_response: chat::parse_response,
        },
        Api::Responses => ApiParser {
            provider: "openai",
            parse_results: responses::parse_results,
            parse_response: responses::parse_response,
        },
        Api::Messages => ApiParser {
            provider: "anthropic",
            parse_results: messages::parse_results,
            parse_response: messages::parse_response,
        },
        Api::Gemini => ApiParser {
            provider: "gemini",
            parse_results: gemini::parse_results,
            parse_response: gemini::parse_response,
        },
        Api::Interactions => ApiParser {
            provider: "gemini",
            parse_results: interactions::parse_results,
            parse_response: interactions::parse_response,
        },
        Api::Ollama => ApiParser {
            provider: "ollama",
            parse_results: chat::parse_results,
            parse_response: ollama::parse_response,
        },
    }
}

/// A tool's result in a request. Some APIs give a call no id, and match it by the tool's name.
#[derive(Default)]
pub struct ModelToolResult {
    pub id: Option<String>,
    pub name: Option<String>,
    pub is_error: bool,
    pub pid: Option<u32>,
    pub terminal: Option<u32>,
}

/// The messages that follow the model's last one.
fn since_last_reply<'a>(
    mut messages: Vec<LazyObject<'a>>,
    model_role: &str,
) -> Vec<LazyObject<'a>> {
    let last_reply = messages
        .iter()
        .rposition(|message| message.has_string("role", model_role));
    messages.split_off(last_reply.map_or(0, |index| index + 1))
}
