//! Finding a known secret again, however it has been quoted since.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::patterns::is_opaque;

#[derive(Default)]
pub struct SecretMatcher {
    all: Option<AhoCorasick>,
    /// Those that cannot be an ordinary word. Only these are looked for in paths and host names.
    opaque: Option<AhoCorasick>,
}

impl SecretMatcher {
    pub fn of(secrets: &[String]) -> SecretMatcher {
        let search = |secrets: &mut dyn Iterator<Item = &String>| {
            let needles = secrets.map(|secret| {
                unquoted_bytes(secret)
                    .map(|(byte, _)| byte)
                    .collect::<Vec<u8>>()
            });
            let needles: Vec<_> = needles
                .filter(|unquoted_bytes| unquoted_bytes.len() >= super::LEARNED_LEN_MIN)
                .collect();
            let mut builder = AhoCorasick::builder();
            builder
                .kind(Some(AhoCorasickKind::ContiguousNFA))
                .match_kind(MatchKind::LeftmostLongest);
            builder.build(&needles).ok().filter(|_| !needles.is_empty())
        };
        SecretMatcher {
            all: search(&mut secrets.iter()),
            opaque: search(&mut secrets.iter().filter(|secret| is_opaque(secret))),
        }
    }

    pub fn in_text(&self, text: &str) -> Vec<Range<usize>> {
        find(self.all.as_ref(), text)
    }

    pub fn in_name(&self, name: &str) -> Vec<Range<usize>> {
        find(self.opaque.as_ref(), name)
    }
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

/// The bytes that quoting for a shell, for JSON or for a URL leaves as they are, each with its place in `text`.
fn unquoted_bytes(text: &str) -> impl Iterator<Item = (u8, Range<usize>)> {
    let mut at = 0;
    let decoded = std::iter::from_fn(move || {
        let first = *text.as_bytes().get(at)?;
        let digits = text
            .get(at + 1..at + 3)
            .filter(|digits| first == b'%' && !digits.starts_with('+'));
        let (byte, len) = digits
            .and_then(|digits| u8::from_str_radix(digits, 16).ok())
            .map_or((first, 1), |byte| (byte, 3));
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
