//! Tokens that are known by their shape alone: whole, in base64, or split in two.

use std::ops::Range;
use std::sync::LazyLock;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::DecodePaddingMode::RequireNone;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use regex::Regex;

use super::compile;

/// Tokens that their issuers made recognisable.
const TOKEN_SHAPES: &[&str] = &[
    r"A[KS]IA[0-9A-Z]{16}",
    r"gh[pousr]_[A-Za-z0-9]{20,}",
    r"github_pat_[A-Za-z0-9_]{20,}",
    r"gl(?:pat|rt|dt)-[A-Za-z0-9_.-]{20,}",
    r"sk-(?:ant|proj|or|svcacct|admin)-[A-Za-z0-9_-]{16,}",
    r"sk-[A-Za-z0-9]{20,}[A-Za-z0-9_-]*",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"x(?:ox[abeprs]|app)-[A-Za-z0-9-]{10,}",
    r"AIza[A-Za-z0-9_-]{30,}",
    r"ya29\.[A-Za-z0-9_.-]{20,}",
    r"(?:hf|npm|gsk|dop_v1)_[A-Za-z0-9]{30,}",
    r"(?:pypi|nvapi|xai)-[A-Za-z0-9_-]{40,}",
    r"whsec_[A-Za-z0-9+/=]{24,}",
    r"SG\.[A-Za-z0-9_-]{20,}\.[A-Za-z0-9_-]{20,}",
    r"(?:dckr_pat|lin_api|sbp|shp(?:at|ss|ca)|ntn|glsa|tvly|pplx)[_-][A-Za-z0-9_-]{27,}",
    r"(?:hv[sbr]|dp\.(?:pt|st))\.[A-Za-z0-9_.-]{24,}",
    r"(?:GOCSPX|tskey-[a-z]+|PMAK)-[A-Za-z0-9_-]{20,}",
    r"AGE-SECRET-KEY-1[A-Z0-9]{50,}",
    r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
    // The start of a token that was truncated.
    r"(?:AKIA|gh[pousr]_|github_pat_|glpat-|sk-(?:ant|proj)-|[sr]k_live_|xox[abeprs]-|AIza|whsec_)[A-Za-z0-9_-]{6,}$",
];

/// A token may follow a letter only as the end of an escape, as in `\nsk-…` or `%3Dsk-…`.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    compile(&format!(
        r"(?:^|[^A-Za-z0-9]|\\[nrt]|%[0-9A-Fa-f]{{2}})({})",
        TOKEN_SHAPES.join("|")
    ))
});

/// Secrets in a path or another name, where nothing but a token counts as one.
pub fn in_name(text: &str) -> Vec<Range<usize>> {
    // Nearly all text has no token, and asking that is far cheaper than asking where.
    if !TOKEN.is_match(text) {
        return Vec::new();
    }
    let tokens = TOKEN.captures_iter(text).filter_map(|groups| groups.get(1));
    tokens.map(|token| token.range()).collect()
}

/// Each run of base64 that decodes to text with a secret in it.
pub fn in_base64(text: &str, has_secret: impl Fn(&str) -> bool) -> Vec<Range<usize>> {
    const LEN_MIN: usize = 20;
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_allow_trailing_bits(true)
            .with_decode_padding_mode(RequireNone),
    );
    let hides_secret = |run: &str| {
        // A truncated run can have one character too many to decode.
        let whole = run[..run.len() - usize::from(run.len() % 4 == 1)]
            .replace('-', "+")
            .replace('_', "/");
        let bytes = LENIENT.decode(whole).unwrap_or_default();
        bytes.utf8_chunks().next().is_some_and(|it| {
            it.invalid().len() + it.valid().len() == bytes.len() && has_secret(it.valid())
        })
    };
    let runs = text.split(|c: char| !c.is_ascii_alphanumeric() && !"+/_-".contains(c));
    let offset = |run: &str| run.as_ptr() as usize - text.as_ptr() as usize;
    runs.filter(|it| it.len() >= LEN_MIN && hides_secret(it))
        .map(|it| offset(it)..offset(it) + it.len())
        .collect()
}

/// The parts of each token that begins in one item of an argv and ends in the next.
pub fn split_in_two(argv: &[&str]) -> Vec<(usize, Range<usize>)> {
    let mut found = Vec::new();
    for (position, pair) in argv.windows(2).enumerate() {
        if let Some((start, end)) = split_token(pair[0], pair[1]) {
            found.extend([(position, start..pair[0].len()), (position + 1, 0..end)]);
        }
    }
    found
}

/// Where such a token starts in the first item, and where it ends in the second.
fn split_token(first: &str, second: &str) -> Option<(usize, usize)> {
    const LOOK_BACK: usize = 256;
    // A flag, a word or a file name after a token is no part of it.
    if second.starts_with("--")
        || second.len() < 6
        || !second.contains(|c: char| c.is_ascii_digit())
        || !second
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    {
        return None;
    }
    let from = first.ceil_char_boundary(first.len().saturating_sub(LOOK_BACK));
    let boundary = first.len() - from;
    let joined = format!("{}{second} ", &first[from..]);
    let token = in_name(&joined)
        .into_iter()
        .find(|token| token.start < boundary && token.end > boundary)?;
    Some((from + token.start, token.end - boundary))
}
