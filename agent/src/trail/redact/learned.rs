//! Finding a known secret again, however it has been quoted since.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::detect::is_opaque;

#[derive(Default)]
pub struct SecretMatcher {
    all: Option<AhoCorasick>,
    /// Only secrets that cannot be an ordinary word. Paths and host names are searched for these.
    opaque: Option<AhoCorasick>,
}

impl SecretMatcher {
    pub fn of(secrets: &[String]) -> SecretMatcher {
        SecretMatcher {
            all: build(secrets.iter()),
            opaque: build(secrets.iter().filter(|secret| is_unlike_a_name(secret))),
        }
    }

    pub fn in_text(&self, text: &str) -> Vec<Range<usize>> {
        find(self.all.as_ref(), text)
    }

    pub fn in_name(&self, name: &str) -> Vec<Range<usize>> {
        find(self.opaque.as_ref(), name)
    }
}

/// Whether a secret could not be the ordinary name of a file or a host, as `python3` could.
fn is_unlike_a_name(secret: &str) -> bool {
    let is_in_names = |it: char| it.is_lowercase() || it.is_ascii_digit() || "._-/".contains(it);
    let has_digit = secret.contains(|it: char| it.is_ascii_digit());
    is_opaque(secret) || (has_digit && !secret.chars().all(is_in_names))
}

fn build<'a>(secrets: impl Iterator<Item = &'a String>) -> Option<AhoCorasick> {
    let needles: Vec<Vec<u8>> = secrets
        .map(|secret| {
            unquoted_bytes(secret)
                .map(|(byte, _)| byte)
                .collect::<Vec<u8>>()
        })
        .filter(|needle| needle.len() >= super::LEARNED_LEN_MIN)
        .collect();
    if needles.is_empty() {
        return None;
    }
    AhoCorasick::builder()
        .kind(Some(AhoCorasickKind::ContiguousNFA))
        .match_kind(MatchKind::LeftmostLongest)
        .build(&needles)
        .ok()
}

fn find(secrets: Option<&AhoCorasick>, text: &str) -> Vec<Range<usize>> {
    let Some(secrets) = secrets else {
        return Vec::new();
    };
    let (bytes, origins): (Vec<u8>, Vec<Range<usize>>) = unquoted_bytes(text).unzip();
    let original = |found: aho_corasick::Match| {
        text.floor_char_boundary(origins[found.start()].start)
            ..text.ceil_char_boundary(origins[found.end() - 1].end)
    };
    secrets.find_iter(&bytes).map(original).collect()
}

/// The bytes of `text` that survive quoting for a shell, JSON or a URL, each with its position.
fn unquoted_bytes(text: &str) -> impl Iterator<Item = (u8, Range<usize>)> {
    let mut at = 0;
    let decoded = std::iter::from_fn(move || {
        let first = *text.as_bytes().get(at)?;
        let (byte, len) = if first == b'%'
            && let Some(digits) = text.get(at + 1..at + 3)
            && !digits.starts_with('+')
            && let Ok(byte) = u8::from_str_radix(digits, 16)
        {
            (byte, 3)
        } else {
            (first, 1)
        };
        at += len;
        Some((byte, at - len..at))
    });
    decoded.filter_map(|(byte, origin)| match byte {
        b'\'' | b'"' | b'\\' | b'$' => None,
        // What is left of `\n` and its like without the backslash.
        b'\n' => Some((b'n', origin)),
        b'\r' => Some((b'r', origin)),
        b'\t' => Some((b't', origin)),
        b'+' => Some((b' ', origin)),
        // DNS names lose their case.
        _ => Some((byte.to_ascii_lowercase(), origin)),
    })
}
