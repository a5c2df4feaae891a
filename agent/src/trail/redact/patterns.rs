//! Recognises secrets by their shape or by the name beside them. Functions return ranges to mask.

use std::ops::Range;
use std::sync::LazyLock;

use crate::event::text::file_name;
use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::DecodePaddingMode::RequireNone;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use regex::Regex;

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
    r"AGE-SECRET-KEY-1[A-Z0-9]{50,}",
    r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
    // The start of a token that was truncated.
    r"(?:AKIA|gh[pousr]_|github_pat_|glpat-|sk-(?:ant|proj)-|[sr]k_live_|xox[abeprs]-|AIza|whsec_)[A-Za-z0-9_-]{6,}$",
];

/// Secrets that are recognised by the text around them. The capture group is the secret.
const CONTEXT_PATTERNS: &[&str] = &[
    r"(?s)-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(.+?)(?:-----END|$)",
    r#"://[^/ \t\n:@'"]*:([^/ \t\n]+)@"#,
    r"://([A-Za-z0-9_-]{16,})@",
    r"^[^ ]*https?://[A-Za-z0-9._-]+:([A-Za-z][A-Za-z0-9._~%+-]{5,})$",
    r"(?i-u:bearer) +([A-Za-z0-9._~+/=-]{16,})",
    r#"(?i-u:authorization)\\*["']? *[:=] *\\*["']?(?:[A-Za-z][A-Za-z0-9-]* +)?([^ \t\n'"\\$][^ \t\n'"\\]*)"#,
    r#"(?i-u:cookie): *([^\n'"]+)"#,
    r#"curl [^\n|;&]*?(?:-u|--user|--proxy-user)[ =]*["']?[^ :'"]+:([^ \t\n'"]+)"#,
    r#"(?:mysql|mariadb)[a-z-]* (?:[^\n|;&]*? )?-p["']?([^ \t\n'"]+)"#,
    r#"(?:(?:docker|podman) login (?:[^\n|;&]*? )?-p|redis-cli (?:[^\n|;&]*? )?-a|sshpass -p) +["']?([^ \t\n'"$][^ \t\n'"]*)"#,
    r#"(?:aws_secret_access_key|aws_session_token|login [^ \n]+ password) +["']?([^ \t\n'"=$][^ \t\n'"]*)"#,
    r"[?&]key=([A-Za-z0-9_%-]{12,})",
    r"hooks\.slack\.com/services/([A-Za-z0-9/]{20,})",
];

/// A name that ends in one of these holds a secret.
const SECRET_ENDINGS: &[&str] = &[
    "password",
    "passwords",
    "passwd",
    "passphrase",
    "secret",
    "secrets",
    "token",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "authkey",
    "masterkey",
    "signingkey",
    "encryptionkey",
    "accountkey",
    "licensekey",
    "credential",
    "credentials",
    "authorization",
    "cookie",
    "keybase",
];
/// So does a name whose last word is one of these.
const SECRET_WORDS: &[&str] = &["auth", "pass", "pat", "pwd", "sig", "signature"];

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern)
        .unwrap_or_else(|error| unreachable!("the patterns are constant, and tested: {error}"))
}

/// A token may follow a letter only as the end of an escape, as in `\nsk-…` or `%3Dsk-…`.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    compile(&format!(
        r"(?:^|[^A-Za-z0-9]|\\[nrt]|%[0-9A-Fa-f]{{2}})({})",
        TOKEN_SHAPES.join("|")
    ))
});
static CONTEXTS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    CONTEXT_PATTERNS
        .iter()
        .map(|pattern| compile(pattern))
        .collect()
});
/// `NAME=`, `"name": ` and `--name `.
static LABEL: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r#"--[A-Za-z][A-Za-z0-9_-]*[ \t]+|[A-Za-z_][A-Za-z0-9_.-]*\\*["']?(?:[ \t]*=[ \t]*|:[ \t]*)"#,
    )
});
/// A quoted word of the shell or of JSON, one whose quotes are escaped, or a bare one.
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r#"(?s)^(?:'((?:[^']|'\\''|'"'"')*)(?:'|$)|"((?:\\.|[^"\\])*)(?:"|$)|\\+["']([^\\]*)|((?:\\[^"'nrt]|[^ \t\r\n'"\\&;|<>`])+))"#,
    )
});

pub fn tokens(text: &str) -> Vec<Range<usize>> {
    groups(&TOKEN, text).collect()
}

/// Secrets anywhere in a script, a document or a header.
pub fn in_text(text: &str) -> Vec<Range<usize>> {
    [in_plain_text(text), in_base64(text)].concat()
}

/// Each run of base64 that decodes to text with a secret in it.
fn in_base64(text: &str) -> Vec<Range<usize>> {
    const LEN_MIN: usize = 20;
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_allow_trailing_bits(true)
            .with_decode_padding_mode(RequireNone),
    );
    let has_secret = |run: &str| {
        // A truncated run can have one character too many to decode.
        let whole = run[..run.len() - usize::from(run.len() % 4 == 1)]
            .replace('-', "+")
            .replace('_', "/");
        let bytes = LENIENT.decode(whole).unwrap_or_default();
        bytes.utf8_chunks().next().is_some_and(|it| {
            it.invalid().len() + it.valid().len() == bytes.len()
                && !in_plain_text(it.valid()).is_empty()
        })
    };
    let runs = text.split(|c: char| !c.is_ascii_alphanumeric() && !"+/_-".contains(c));
    let offset = |run: &str| run.as_ptr() as usize - text.as_ptr() as usize;
    runs.filter(|it| it.len() >= LEN_MIN && has_secret(it))
        .map(|it| offset(it)..offset(it) + it.len())
        .collect()
}

fn in_plain_text(text: &str) -> Vec<Range<usize>> {
    let mut found = tokens(text);
    found.extend(CONTEXTS.iter().flat_map(|pattern| groups(pattern, text)));
    // Going on from the end of each value keeps this linear.
    let mut at = 0;
    while let Some(label) = LABEL.find_at(text, at) {
        at = label.end();
        if let Some(value) = labelled_value(label.as_str(), &text[at..]) {
            found.push(at + value.start..at + value.end);
            at += value.end;
        }
    }
    found
}

/// The secret at the start of `rest`, if `label` announces one.
fn labelled_value(label: &str, rest: &str) -> Option<Range<usize>> {
    let name = label.trim_end_matches([' ', '\t', '=', ':', '"', '\'', '\\']);
    // The scheme of an authorization header stays, and its own pattern finds the rest.
    let is_header = name.to_ascii_lowercase().ends_with("authorization") && !name.starts_with("--");
    let is_spaced = label.ends_with([' ', '\t']);
    if !is_secret_name(name)
        || is_header
        || (is_spaced && rest.starts_with('-'))
        || rest.starts_with([':', '='])
        || is_reference(rest)
    {
        return None;
    }
    let range = groups(&VALUE, rest).next()?;
    let (value, after) = (&rest[range.clone()], &rest[range.end..]);
    // In `auth: handle expired sessions` and `token = fetch()`, the bare word is prose or code.
    let is_loose = is_spaced && range.start == 0 && !name.starts_with("--");
    let ends_its_line = after.is_empty() || after.starts_with(['\r', '\n', '\'', '"', '\\']);
    let is_prose_or_code =
        is_loose && (value.contains(['(', ')', '[', ',']) || !(is_opaque(value) || ends_its_line));
    if is_keyword(value) || is_prose_or_code {
        return None;
    }
    Some(range)
}

/// Whether a value mixes letters and digits as words and file names seldom do.
pub fn is_opaque(value: &str) -> bool {
    let has_extension = value
        .rsplit_once('.')
        .is_some_and(|(_, end)| (1..=4).contains(&end.len()));
    value.contains(|c: char| c.is_ascii_digit())
        && value.contains(char::is_alphabetic)
        && !has_extension
}

pub fn is_keyword(value: &str) -> bool {
    ["true", "false", "none", "null", "str", "string"]
        .iter()
        .any(|keyword| value.eq_ignore_ascii_case(keyword))
}

/// Whether a name such as `token_file` describes a secret without holding it.
pub fn is_secret_metadata(name: &str) -> bool {
    const WORDS: &[&str] = &[
        "command", "count", "dir", "env", "expiry", "fd", "file", "id", "length", "limit", "name",
        "path", "stdin", "ttl", "type", "url", "user", "username",
    ];
    WORDS.contains(
        &&*name
            .rsplit(['_', '-', '.'])
            .next()
            .unwrap_or_default()
            .to_ascii_lowercase(),
    )
}

/// Secrets in one item of an argv, whose bounds are known and whose neighbour may announce it.
pub fn in_argument(argv: &[String], index: usize) -> Vec<Range<usize>> {
    let argument = &argv[index];
    let previous = index.checked_sub(1).map_or("", |previous| &argv[previous]);
    let program = file_name(&argv[0]);
    let is_flag_for_secret =
        previous.starts_with('-') && !previous.contains(['=', ' ']) && is_secret_name(previous);
    let follows_secret_flag = match (program, previous) {
        ("sshpass", "-p") => index == 2,
        ("docker" | "podman", "-p") => argv[1] == "login",
        ("redis-cli", "-a") | ("aws", "aws_secret_access_key" | "aws_session_token") => true,
        _ => is_flag_for_secret && (!argument.starts_with('-') || is_opaque(argument)),
    };
    if follows_secret_flag && !is_keyword(argument) {
        return in_secret_value(argument);
    }
    let mut found = in_text(argument);
    if let Some((_, end)) = split_token(previous, argument) {
        found.push(0..end);
    }
    if let Some(next) = argv.get(index + 1)
        && let Some((start, _)) = split_token(argument, next)
    {
        found.push(start..argument.len());
    }
    let after = |separator: char| argument.find(separator).map(|at| at + 1..argument.len());
    let is_script = previous.starts_with('-') && previous.ends_with('c');
    let name = argument.split('=').next().unwrap_or_default();
    if program == "curl" && matches!(previous, "-u" | "--user" | "--proxy-user") {
        found.extend(after(':'));
    } else if (program.starts_with("mysql") || program.starts_with("mariadb"))
        && argument.starts_with("-p")
    {
        found.push(2..argument.len());
    } else if !is_script
        && is_secret_name(name)
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    {
        found.extend(after('=').filter(|value| !is_keyword(&argument[value.clone()])));
    }
    found
}

/// A token that is split between two arguments: where it starts in the first, and ends in the
/// second.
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
    let token = tokens(&joined)
        .into_iter()
        .find(|token| token.start < boundary && token.end > boundary)?;
    Some((from + token.start, token.end - boundary))
}

/// The range to mask in a value that is known to be secret: all but a scheme such as `Basic`.
pub fn in_secret_value(value: &str) -> Vec<Range<usize>> {
    let scheme = value
        .split_once(' ')
        .filter(|(scheme, _)| ["bearer", "basic", "token"].contains(&&*scheme.to_lowercase()));
    Vec::from_iter(Some(
        scheme.map_or(0, |(scheme, _)| scheme.len() + 1)..value.len(),
    ))
}

pub fn is_secret_name(name: &str) -> bool {
    let letters: String = name
        .chars()
        .filter(char::is_ascii_alphabetic)
        .map(|c| c.to_ascii_lowercase())
        .collect();
    let last_word = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
    let is_secret_word = |word: &str| {
        word == "TOKEN"
            || ["password", "passwd", "secret"]
                .iter()
                .any(|secret| word.eq_ignore_ascii_case(secret))
    };
    let is_working_folder = name == "PWD";
    let is_switch =
        name.starts_with("--no-") || name.starts_with("--with-") || name.starts_with("--ask-");
    let looks_secret = SECRET_ENDINGS
        .iter()
        .any(|ending| letters.ends_with(ending))
        || SECRET_WORDS.contains(&&*last_word.to_ascii_lowercase())
        || (name.ends_with("_KEY")
            && ![
                "PRIMARY_KEY",
                "FOREIGN_KEY",
                "SORT_KEY",
                "CACHE_KEY",
                "PUBLIC_KEY",
            ]
            .iter()
            .any(|plain| name.ends_with(plain)))
        || (name.split(['_', '-', '.']).any(is_secret_word) && !is_secret_metadata(name));
    looks_secret && !is_working_folder && !is_switch
}

/// `$NAME`, `${…}` and `$(…)` say where a secret comes from, which is worth keeping; `{` and `[`
/// start a structure.
fn is_reference(value: &str) -> bool {
    let after_dollar = value.trim_start_matches(['"', '\\']).strip_prefix('$');
    value.starts_with(['{', '['])
        || after_dollar.is_some_and(|name| {
            name.starts_with(|c: char| c.is_ascii_uppercase() || "_{(".contains(c))
        })
}

/// The range of whichever group took part in each match.
fn groups<'a>(pattern: &'a Regex, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    // Nearly all text has no secret, and asking that is far cheaper than asking where.
    let matches = if pattern.is_match(text) {
        Some(pattern.captures_iter(text))
    } else {
        None
    };
    matches
        .into_iter()
        .flatten()
        .filter_map(|groups| Some(groups.iter().skip(1).flatten().next()?.range()))
}
