//! Secrets that have a fixed place in some format: a PEM block, a URL, a cookie, SQL, Terraform or
//! `.netrc`.

use std::ops::Range;
use std::sync::LazyLock;

use regex::{Regex, RegexSet};

use super::compile;
use super::look::{ValueAppearance, is_opaque, is_placeholder};

/// A pattern whose capture group is the value, and the test that the value must pass.
type PlacePattern = (&'static str, fn(&str) -> bool);

const PLACES: &[PlacePattern] = &[
    // A whole key, and one that was cut short. A command may also hold the first line alone.
    (
        r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----([^|&]+?)-----END",
        has_base64,
    ),
    (
        r#"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----((?:(?:[ \t\r\n"',+]|\\+[nr])*(?:[A-Za-z0-9+/=]{16,}|[A-Z][A-Za-z-]+: [^\n\\]+))+(?:\s+[A-Za-z0-9+/=]*$)?)"#,
        |_| true,
    ),
    (
        r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(\r?\n[A-Za-z0-9+/= ]+)$",
        |_| true,
    ),
    // In a URL's authority. The second has a slash that is not escaped, and the fourth was cut short.
    (r#"://[^/ \t\n:@'"]*:([^/ \t\n'"]+)@"#, is_given),
    (
        r"://[A-Za-z0-9._-]*:([A-Za-z0-9+=_-]*/[A-Za-z0-9+/=_-]*)@[A-Za-z0-9]",
        |value| {
            let is_port = value
                .split('/')
                .next()
                .is_some_and(|it| it.parse::<u16>().is_ok());
            !is_port && value.len() >= 8
        },
    ),
    (r"://([A-Za-z0-9_-]{12,})@", is_generated),
    (
        r"^[^ ]*https?://[A-Za-z0-9._-]+:([A-Za-z][A-Za-z0-9._~%+-]{5,})$",
        is_given,
    ),
    // The same without a scheme, as database drivers write it.
    (r#"[A-Za-z0-9]:([^/ \t\n:@'"]+)@(?:tcp|unix)\("#, is_given),
    (
        r#"(?:^|[ ="'])[A-Za-z0-9_]+[:/]([A-Za-z0-9_!#%*+-]{8,})@[A-Za-z0-9/]"#,
        |value| ValueAppearance::of(value) == ValueAppearance::Random,
    ),
    // In a URL's path: a webhook's, a bot's, or that of sandtrail's own proxy.
    (
        r"://[A-Za-z0-9./:_-]*?(?i-u:hook|/bot)[A-Za-z0-9./:@_-]*[/:]([A-Za-z0-9_-]{12,})",
        is_generated,
    ),
    (
        r"://[A-Za-z0-9./:_\[\]-]*/(?:token|key)/([A-Za-z0-9._~%-]+)",
        is_opaque,
    ),
    (r#"(?:Cookie|-cookie): *([A-Za-z0-9_.-]+=[^\n'"]+)"#, |it| {
        !it.contains("=$")
    }),
    (
        r"(?i-u:identified(?: with [a-z0-9_]+)? by|(?:with|encrypted|login) password) +\\*'([^'\n]+)'",
        is_given,
    ),
    // The default of one of Terraform's variables.
    (
        r#"variable +\\*"[A-Za-z0-9_-]*(?:password|secret|token|(?:access|api|secret)_key)\\*" *\{(?:[^{}]*?[ \t\n])?default *= *\\*"([^"\\\n]+)"#,
        is_given,
    ),
    (
        r#"login[ \t]+[^ \t\n]+[ \t\r\n]+password[ \t]+([^ \t\r\n'"\\]+)[ \t]*(?:[\r\n'"\\]|$)"#,
        is_given,
    ),
];

static ANY_PLACE: LazyLock<RegexSet> =
    LazyLock::new(|| RegexSet::new(PLACES.iter().map(|(pattern, _)| pattern)).unwrap_or_default());

pub fn find(text: &str) -> Vec<Range<usize>> {
    static PATTERNS: LazyLock<Vec<Regex>> =
        LazyLock::new(|| PLACES.iter().map(|(pattern, _)| compile(pattern)).collect());
    let mut found = Vec::new();
    if !ANY_PLACE.is_match(text) {
        return found;
    }
    for (pattern, (_, is_secret)) in PATTERNS.iter().zip(PLACES) {
        let values = pattern
            .captures_iter(text)
            .filter_map(|groups| groups.get(1));
        found.extend(
            values
                .filter(|it| is_secret(it.as_str()))
                .map(|it| it.range()),
        );
    }
    found
}

fn has_base64(body: &str) -> bool {
    let mut runs = body.split(|c: char| !c.is_ascii_alphanumeric() && !"+/=".contains(c));
    !body.contains("; ") || runs.any(|run| run.len() >= 32)
}

fn is_given(value: &str) -> bool {
    !is_placeholder(value)
}

fn is_generated(value: &str) -> bool {
    matches!(
        ValueAppearance::of(value),
        ValueAppearance::Random | ValueAppearance::Hexadecimal
    )
}
