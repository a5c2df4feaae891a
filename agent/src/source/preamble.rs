//! Collects the words that a model writes before it asks for a call.

use crate::event::text::head;

/// More than is stored, so that the cut is flagged there.
const TEXT_MAX: usize = 4096;

/// Calls with no words between them share one preamble.
#[derive(Default)]
pub struct Preamble {
    text: String,
    is_used: bool,
}

impl Preamble {
    pub fn push(&mut self, text: &str) {
        if self.is_used && !text.trim().is_empty() {
            *self = Preamble::default();
        }
        self.text.push_str(head(text, TEXT_MAX - self.text.len()));
    }

    /// Adds a whole block of text, which starts on a line of its own.
    pub fn push_block(&mut self, text: &str) {
        self.push(text);
        self.push("\n");
    }

    pub fn for_call(&mut self) -> Option<String> {
        self.is_used = true;
        Some(self.text.trim().to_owned()).filter(|text| !text.is_empty())
    }
}
