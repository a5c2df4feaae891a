//! What is stored of the user's prompts, and of the model's words before a call.

use crate::event::Event;
use crate::event::text::head;

const PROMPT_MAX: usize = 8 * 1024;
const PREAMBLE_MAX: usize = 2 * 1024;

pub fn remove(event: &mut Event) {
    let Some(detail) = &mut event.detail else {
        return;
    };
    if let Some(turn) = &mut detail.turn {
        turn.prompt = None;
        turn.truncated = false;
    }
    if let Some(tool) = &mut detail.tool {
        tool.preamble = None;
    }
}

pub fn truncate(event: &mut Event) {
    let Some(detail) = &mut event.detail else {
        return;
    };
    if let Some(turn) = &mut detail.turn {
        turn.truncated |= cut_between_words(&mut turn.prompt, PROMPT_MAX);
    }
    if let Some(tool) = &mut detail.tool {
        tool.truncated |= cut_between_words(&mut tool.preamble, PREAMBLE_MAX);
    }
}

/// Half of a secret would not be recognised, so no word is split. Returns whether text was lost.
fn cut_between_words(text: &mut Option<String>, limit: usize) -> bool {
    let Some(whole) = text.take() else {
        return false;
    };
    let whole = whole.trim();
    let is_long = whole.len() > limit;
    let mut kept = head(whole, limit);
    if is_long {
        kept = kept
            .trim_end_matches(|c: char| c.is_ascii_graphic())
            .trim_end();
    }
    *text = (!kept.is_empty()).then(|| kept.to_owned());
    is_long
}
