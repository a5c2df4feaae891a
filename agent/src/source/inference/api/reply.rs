//! Accumulates a model's reply as it streams: its text, its usage and its tool calls.

use std::collections::BTreeMap;

use ring::digest::{Context, SHA256};
use sandtrail_common::ingest::Capture;
use serde_json::Value;

use crate::event::text::head;
use crate::event::{Inference, Status};
use crate::source::anthropic::AnthropicUsage;
use crate::source::inference::framing::JsonNesting;
use crate::source::json::{LazyObject, value_or_text};
use crate::source::preamble::Preamble;

pub const CAPTURE_MAX: usize = 64 * 1024;

/// The most tool calls that are recorded for one reply.
pub const CALLS_MAX: usize = 256;

#[derive(Default)]
pub struct ModelToolCall {
    pub id: Option<String>,
    pub name: String,
    pub namespace: Option<String>,
    pub arguments: Option<Value>,
    /// The provider runs it.
    pub is_hosted: bool,
}

/// A call whose arguments come in pieces.
#[derive(Default)]
struct PartialToolCall {
    /// `None` once the call is closed.
    call: Option<ModelToolCall>,
    id: Option<String>,
    text: String,
    nesting: JsonNesting,
}

pub struct ModelReply {
    pub inference: Inference,
    /// At least one token has arrived.
    pub has_output: bool,
    /// The model has finished, though usage may yet follow.
    pub has_finished: bool,
    /// Nothing more will come.
    pub is_complete: bool,
    /// Calls whose arguments are complete, and which have not been reported yet. Each has its
    /// preamble.
    pub ready: Vec<(ModelToolCall, Option<String>)>,
    /// Some calls were left out, because there were more than `CALLS_MAX`.
    pub has_dropped_calls: bool,
    /// How many calls could not be read.
    pub unreadable_calls: u64,
    /// How many calls ended in the middle of their arguments.
    pub cut_off_calls: u64,
    /// The reply stopped at its limit of tokens.
    pub has_hit_limit: bool,
    /// The ids of the provider's own calls that failed.
    pub failed_hosted_calls: Vec<String>,
    pub(super) anthropic_usage: AnthropicUsage,
    pub(super) has_grounding: bool,
    partial: BTreeMap<u64, PartialToolCall>,
    preamble: Preamble,
    capture: Capture,
    hash: Context,
}

impl ModelReply {
    pub fn new(inference: Inference, capture: Capture) -> ModelReply {
        ModelReply {
            inference,
            has_output: false,
            has_finished: false,
            is_complete: false,
            ready: Vec::new(),
            has_dropped_calls: false,
            unreadable_calls: 0,
            cut_off_calls: 0,
            has_hit_limit: false,
            failed_hosted_calls: Vec::new(),
            anthropic_usage: AnthropicUsage::default(),
            has_grounding: false,
            partial: BTreeMap::new(),
            preamble: Preamble::default(),
            capture,
            hash: Context::new(&SHA256),
        }
    }

    /// How many bytes of incomplete arguments are buffered.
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

    /// Records `object` if it is an error, and returns whether it is. All APIs use a similar shape.
    pub fn read_error(&mut self, object: &LazyObject) -> bool {
        let is_error = object.has_string("type", "error")
            || object.raw("error").is_some_and(|error| error != "null");
        if is_error {
            let error = object.get::<LazyObject>("error");
            let code = ["code", "type", "status"]
                .into_iter()
                .find_map(|key| error.as_ref().unwrap_or(object).text(key));
            self.inference.status = Some(Status::Error);
            self.inference.error = code;
            self.is_complete = true;
        }
        is_error
    }

    pub(super) fn set_identity(&mut self, id: Option<String>, model: Option<String>) {
        let is_given = |name: &String| !name.is_empty();
        self.inference.response_id = id.filter(is_given).or(self.inference.response_id.take());
        self.inference.model = model.filter(is_given).or(self.inference.model.take());
    }

    pub(super) fn push_text(&mut self, text: Option<String>) {
        let Some(text) = text.filter(|text| !text.is_empty()) else {
            return;
        };
        self.has_output = true;
        self.preamble.push(&text);
        match self.capture {
            Capture::Nothing | Capture::Prompts => {}
            Capture::Hashes => self.hash.update(text.as_bytes()),
            Capture::Text => {
                let kept = self.inference.reply.get_or_insert_default();
                let fitting = head(&text, CAPTURE_MAX - kept.len());
                self.inference.truncated |= fitting.len() < text.len();
                kept.push_str(fitting);
            }
        }
    }

    pub(super) fn push_call(&mut self, call: ModelToolCall) {
        self.has_output = true;
        if call.name.is_empty() {
            self.unreadable_calls += 1;
        } else if self.inference.calls.len() + self.ready.len() < CALLS_MAX {
            self.ready.push((call, self.preamble.for_call()));
        } else {
            self.has_dropped_calls = true;
        }
    }

    pub(super) fn fail_hosted_call(&mut self, id: String) {
        if self.failed_hosted_calls.len() < CALLS_MAX {
            self.failed_hosted_calls.push(id);
        }
    }

    /// Starts a call whose arguments will follow. Some servers repeat a call's id with every
    /// piece, and some give every call the same index, so only a new id makes a new call.
    pub(super) fn begin_call(&mut self, index: u64, call: ModelToolCall) {
        self.has_output = true;
        let is_new = self
            .partial
            .get(&index)
            .is_none_or(|known| call.id.is_some() && call.id != known.id);
        if is_new && self.partial.len() >= CALLS_MAX {
            self.has_dropped_calls = true;
        } else if is_new {
            self.close_call(index);
            let partial = PartialToolCall {
                id: call.id.clone(),
                call: Some(call),
                ..PartialToolCall::default()
            };
            self.partial.insert(index, partial);
        } else if let Some(partial) = self.partial.get_mut(&index)
            && let Some(known) = &mut partial.call
        {
            if known.name.is_empty() {
                known.name = call.name;
            }
            known.arguments = call.arguments.or(known.arguments.take());
        }
    }

    /// Adds to a call's arguments, and closes the call as soon as they are a complete object.
    pub(super) fn push_arguments(&mut self, index: u64, piece: Option<String>) {
        let (Some(partial), Some(piece)) = (self.partial.get_mut(&index), piece) else {
            return;
        };
        let Some(call) = &partial.call else {
            return;
        };
        partial.text.push_str(&piece);
        let is_complete = partial.nesting.feed(piece.as_bytes()).is_some();
        if is_complete && !call.name.is_empty() {
            self.close_call(index);
        }
    }

    pub(super) fn close_call(&mut self, index: u64) {
        let Some(partial) = self.partial.get_mut(&index) else {
            return;
        };
        let Some(mut call) = partial.call.take() else {
            return;
        };
        let text = std::mem::take(&mut partial.text);

        let is_cut_off = text.trim_start().starts_with("{\"")
            && serde_json::from_str::<serde::de::IgnoredAny>(&text)
                .is_err_and(|error| error.is_eof());
        if is_cut_off {
            self.cut_off_calls += 1;
            return;
        }
        if !text.trim().is_empty() {
            call.arguments = Some(value_or_text(&text));
        }
        self.push_call(call);
    }

    /// Replaces any pieces of a call with its complete form, and closes it.
    pub(super) fn complete_call(&mut self, mut index: u64, call: ModelToolCall) {
        let known = self
            .partial
            .iter_mut()
            .find(|(_, partial)| partial.id == call.id);
        if let Some((known_index, partial)) = known {
            index = *known_index;
            partial.text.clear();
            if let Some(known) = &mut partial.call {
                known.arguments = call.arguments.clone();
                known.is_hosted = call.is_hosted;
            }
        }
        self.begin_call(index, call);
        self.close_call(index);
    }

    pub fn finish(&mut self) {
        self.finish_calls(0..=u64::MAX);
    }

    pub(super) fn finish_calls(&mut self, indices: std::ops::RangeInclusive<u64>) {
        let open: Vec<u64> = self
            .partial
            .range(indices)
            .map(|(index, _)| *index)
            .collect();
        for index in open {
            self.close_call(index);
        }
        self.has_finished = true;
    }
}

pub fn format_digest(hash: Context) -> String {
    hash.finish()
        .as_ref()
        .iter()
        .fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}
