//! What the user and the model say in a Codex transcript.

use super::{CodexParser, ParseOutput};
use crate::event::{Source, Time};
use crate::source::Claim;
use crate::source::json::LazyObject;
use crate::source::preamble::Preamble;
use crate::source::typed_text::typed_text;

impl CodexParser {
    /// Emits a turn if the event is the user's message. The items that go to the model are no
    /// guide, because Codex adds its own in the user's name.
    pub(super) fn turn(&self, event: &LazyObject, time: Time, out: &mut ParseOutput) {
        let texts = match event.get("type") {
            _ if self.is_subagent => return,
            Some("user_message") => Vec::from_iter(event.text("message")),
            Some("UserMessage") => texts_of(event),
            _ => return,
        };
        out.claims
            .extend(typed_text(&texts).map(|prompt| Claim::turn(time, Source::Codex, prompt)));
    }

    pub(super) fn message(&mut self, item: &LazyObject) {
        if !item.has_string("role", "assistant") {
            self.preamble = Preamble::default();
            return;
        }
        for text in texts_of(item) {
            self.preamble.push_block(&text);
        }
    }
}

pub(super) fn is_subagent(header: &LazyObject) -> bool {
    header.text("parent_thread_id").is_some() || header.object("source").raw("subagent").is_some()
}

fn texts_of(message: &LazyObject) -> Vec<String> {
    message
        .objects("content")
        .iter()
        .filter_map(|part| part.text("text"))
        .collect()
}
