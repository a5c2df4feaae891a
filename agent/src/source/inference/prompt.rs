//! Extracts what `--capture` keeps of a request's prompt.

use ring::digest::{Context, SHA256};
use sandtrail_common::ingest::Capture;
use serde_json::Value;

use super::api::{CAPTURE_MAX, format_digest};
use crate::source::json::value_or_text;

/// The keys under which the APIs put the text of a conversation.
const TEXT_KEYS: [&str; 7] = [
    "content",
    "input",
    "instructions",
    "output",
    "prompt",
    "system",
    "text",
];

pub struct CapturedPrompt {
    /// The prompt's text, or the digest of the whole request.
    pub text: String,
    pub is_truncated: bool,
}

pub fn capture_prompt(body: &[u8], capture: Capture) -> Option<CapturedPrompt> {
    match capture {
        Capture::Nothing | Capture::Prompts => None,
        Capture::Hashes => {
            let mut hash = Context::new(&SHA256);
            hash.update(body);
            Some(CapturedPrompt {
                text: format_digest(hash),
                is_truncated: false,
            })
        }
        Capture::Text => {
            let request = value_or_text(str::from_utf8(body).ok()?);
            let mut texts = Vec::new();
            collect_texts(&request, "", &mut texts);
            Some(keep_tail(texts.join("\n")))
        }
    }
}

fn collect_texts<'a>(value: &'a Value, key: &str, texts: &mut Vec<&'a str>) {
    match value {
        Value::String(text) if TEXT_KEYS.contains(&key) => texts.push(text),
        Value::Array(items) => {
            for item in items {
                collect_texts(item, key, texts);
            }
        }
        Value::Object(members) if key != "tools" => {
            for (key, member) in members {
                collect_texts(member, key, texts);
            }
        }
        _ => {}
    }
}

/// A request repeats the whole conversation, so only its end is new.
fn keep_tail(text: String) -> CapturedPrompt {
    let Some(excess) = text.len().checked_sub(CAPTURE_MAX + 1) else {
        return CapturedPrompt {
            text,
            is_truncated: false,
        };
    };
    // Cut at the start of a line if possible: redaction finds a secret by the name before it.
    let rest = &text[text.ceil_char_boundary(excess)..];
    let tail = match rest.split_once('\n').or_else(|| rest.split_once(' ')) {
        Some((_, tail)) => tail,
        None => rest.trim_start_matches(|c: char| c.is_ascii()),
    };
    CapturedPrompt {
        text: tail.to_owned(),
        is_truncated: true,
    }
}
