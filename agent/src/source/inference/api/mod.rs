//! The model APIs. Each reads the results in a request, and adds each object of a response to a [`ModelReply`].

mod chat;
mod gemini;
mod messages;
mod ollama;
mod responses;

use std::collections::BTreeMap;

use ring::digest::{Context, SHA256};
use sandtrail_common::inference::wire::Api;
use sandtrail_common::ingest::Capture;
use serde_json::Value;

use super::framing::JsonNesting;
use crate::event::text::head;
use crate::event::{Inference, Status};
use crate::source::json::{Object, value_or_text};

pub const CAPTURE_MAX: usize = 64 * 1024;
const CALLS_MAX: usize = 256;

pub struct ApiParser {
    pub provider: &'static str,
    /// The results that a request gives for the calls of the reply before it.
    pub parse_results: fn(&Object) -> Vec<ModelToolResult>,
    pub parse_response: fn(&Object, &mut ModelReply),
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
            parse_results: responses::results,
            parse_response: responses::parse_response,
        },
        Api::Messages => ApiParser {
            provider: "anthropic",
            parse_results: messages::results,
            parse_response: messages::parse_response,
        },
        Api::Gemini => ApiParser {
            provider: "gemini",
            parse_results: gemini::results,
            parse_response: gemini::parse_response,
        },
        Api::Ollama => ApiParser {
            provider: "ollama",
            parse_results: chat::parse_results,
            parse_response: ollama::parse_response,
        },
    }
}

/// Some APIs give a call no id, and know its result by the tool's name.
#[derive(Default)]
pub struct ModelToolResult {
    pub id: Option<String>,
    pub name: Option<String>,
    pub is_error: bool,
    pub pid: Option<u32>,
    pub terminal: Option<u32>,
}

#[derive(Default)]
pub struct ModelToolCall {
    pub id: Option<String>,
    pub name: String,
    pub namespace: Option<String>,
    pub arguments: Option<Value>,
}

/// A call whose arguments come in pieces.
#[derive(Default)]
struct PartialToolCall {
    /// `None` once it has been given up.
    call: Option<ModelToolCall>,
    id: Option<String>,
    text: String,
    nesting: JsonNesting,
}

pub struct ModelReply {
    pub inference: Inference,
    /// Some token has come.
    pub has_output: bool,
    /// The model has finished, though usage may yet follow.
    pub has_finished: bool,
    /// Nothing more will come.
    pub is_complete: bool,
    /// Calls whose arguments are whole.
    pub ready: Vec<ModelToolCall>,
    partial: BTreeMap<u64, PartialToolCall>,
    capture: Capture,
    hash: Context,
}

impl ModelReply {
    pub fn new(inference: Inference, capture: Capture) -> ModelReply {
        let (has_output, has_finished, is_complete, ready, partial) = Default::default();
        ModelReply {
            inference,
            has_output,
            has_finished,
            is_complete,
            ready,
            partial,
            capture,
            hash: Context::new(&SHA256),
        }
    }

    /// The bytes that wait for more.
    pub fn len(&self) -> usize {
        self.partial
            .values()
            .map(|partial| partial.text.len())
            .sum()
    }

    pub fn take_inference(&mut self) -> Inference {
        if self.capture == Capture::Hashes {
            self.inference.reply = Some(format_digest(self.hash.clone()));
        }
        std::mem::take(&mut self.inference)
    }

    /// Errors have much the same shape everywhere. Returns whether this is one.
    pub fn read_error(&mut self, object: &Object) -> bool {
        let is_error =
            object.is("type", "error") || object.raw("error").is_some_and(|error| error != "null");
        if is_error {
            let error = object.get::<Object>("error");
            let sort = ["code", "type", "status"]
                .into_iter()
                .find_map(|key| error.as_ref().unwrap_or(object).text(key));
            (
                self.inference.status,
                self.inference.error,
                self.is_complete,
            ) = (Some(Status::Error), sort, true);
        }
        is_error
    }

    fn set_identity(&mut self, id: Option<String>, model: Option<String>) {
        let is_given = |name: &String| !name.is_empty();
        self.inference.response_id = id.filter(is_given).or(self.inference.response_id.take());
        self.inference.model = model.filter(is_given).or(self.inference.model.take());
    }

    fn push_text(&mut self, text: Option<String>) {
        let Some(text) = text.filter(|text| !text.is_empty()) else {
            return;
        };
        self.has_output = true;
        match self.capture {
            Capture::Nothing => {}
            Capture::Hashes => self.hash.update(text.as_bytes()),
            Capture::Text => {
                let kept = self.inference.reply.get_or_insert_default();
                let fitting = head(&text, CAPTURE_MAX - kept.len());
                self.inference.truncated |= fitting.len() < text.len();
                kept.push_str(fitting);
            }
        }
    }

    fn push_call(&mut self, call: ModelToolCall) {
        self.has_output = true;
        if self.inference.calls.len() + self.ready.len() < CALLS_MAX {
            self.ready.push(call);
        }
    }

    /// Some servers repeat a call's id with every piece, and some give every call the same index.
    fn begin_call(&mut self, index: u64, call: ModelToolCall) {
        self.has_output = true;
        let is_new = self
            .partial
            .get(&index)
            .is_none_or(|known| call.id.is_some() && call.id != known.id);
        if is_new && self.partial.len() < CALLS_MAX {
            self.close_call(index);
            self.partial.insert(
                index,
                PartialToolCall {
                    id: call.id.clone(),
                    call: Some(call),
                    ..PartialToolCall::default()
                },
            );
        } else if let Some(known) = self
            .partial
            .get_mut(&index)
            .and_then(|it| it.call.as_mut())
            .filter(|it| it.name.is_empty())
        {
            known.name = call.name;
        }
    }

    fn push_arguments(&mut self, index: u64, piece: Option<String>) {
        let Some((partial, piece)) = self
            .partial
            .get_mut(&index)
            .filter(|it| it.call.is_some())
            .zip(piece)
        else {
            return;
        };
        partial.text.push_str(&piece);
        if partial.nesting.feed(piece.as_bytes()).is_some()
            && partial.call.as_ref().is_some_and(|it| !it.name.is_empty())
        {
            self.close_call(index);
        }
    }

    /// Returns whether there was such a call.
    fn close_call(&mut self, index: u64) -> bool {
        let Some(partial) = self.partial.get_mut(&index) else {
            return false;
        };
        if let Some(call) = partial.call.take() {
            let text = std::mem::take(&mut partial.text);
            let arguments = if text.trim().is_empty() {
                call.arguments
            } else {
                Some(value_or_text(&text))
            };
            // A reply that hit its limit ends in half a call, which no agent can run.
            let is_cut_off = text.trim_start().starts_with("{\"")
                && serde_json::from_str::<serde::de::IgnoredAny>(&text)
                    .is_err_and(|it| it.is_eof());
            if !is_cut_off {
                self.push_call(ModelToolCall { arguments, ..call });
            }
        }
        true
    }

    pub fn finish(&mut self) {
        self.finish_calls(0..=u64::MAX);
    }

    fn finish_calls(&mut self, indices: std::ops::RangeInclusive<u64>) {
        self.partial
            .range(indices)
            .map(|(index, _)| *index)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|index| _ = self.close_call(index));
        self.has_finished = true;
    }
}

pub fn format_digest(hash: Context) -> String {
    hash.finish()
        .as_ref()
        .iter()
        .fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

/// Those after the model's last.
fn since_last_reply<'a>(mut messages: Vec<Object<'a>>, model_role: &str) -> Vec<Object<'a>> {
    messages.split_off(
        messages
            .iter()
            .rposition(|message| message.is("role", model_role))
            .map_or(0, |last| last + 1),
    )
}
