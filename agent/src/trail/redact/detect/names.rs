//! What a name says about the value that it is given.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::compile;

/// How strongly a name suggests that its value is a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameSensitivity {
    /// It holds none, but one may be near: `login`, `--password-stdin`.
    Related,
    /// It often holds something else: `key`, `auth`, `credentials`.
    Possible,
    /// Such a value is usually generated: `GITHUB_TOKEN`, `clientSecret`.
    Secret,
    /// A person may have chosen the value, so it can look like anything.
    Password,
}

/// A name in a text.
pub struct SecretName {
    pub range: Range<usize>,
    pub secrecy: NameSensitivity,
}

const NAME_LEN_MAX: usize = 128;

/// Every name that has a [`NameSensitivity`] contains one of these.
static STEM: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        "(?i-u)pass|pw|psk|secret|token|key|auth|cred|cookie|sig|sess|log[io]n|bearer|dsn|salt|jwt\
         |licen[cs]e|connect|user|crypt|hmac|(?:pat|pin|otp)\\b|mnemonic|admin|basic",
    )
});

const PASSWORD_ENDINGS: &[&str] = &["passcode", "passphrase", "passwd", "password"];
const PASSWORD_WORDS: &[&str] = &["passin", "passout", "psk", "pwd"];
#[rustfmt::skip]
const SECRET_ENDINGS: &[&str] = &[
    "accesskey", "apikey", "authkey", "authorization", "cookie", "passwords", "privatekey", "secret",
    "secretkey", "token",
];
#[rustfmt::skip]
const POSSIBLE_WORDS: &[&str] = &[
    "auth", "bearer", "credential", "credentials", "creds", "dsn", "jwt", "mnemonic", "otp", "pass",
    "pat", "pin", "pw", "salt", "secrets", "sig", "signature",
];
#[rustfmt::skip]
const RELATED_STEMS: &[&str] = &[
    "adduser", "authentic", "connect", "createuser", "credential", "crypt", "hmac", "licence",
    "license", "login", "logon", "oauth", "passw", "pgpass", "secret", "signin", "token", "useradd",
];
const RELATED_WORDS: &[&str] = &[
    "admin", "auth", "basic", "key", "keys", "keystore", "sign", "user", "username",
];
/// In front of `key`, these make it a secret.
#[rustfmt::skip]
const SECRET_KEYS: &[&str] = &[
    "access", "account", "admin", "api", "app", "application", "auth", "client", "consumer",
    "encryption", "license", "master", "private", "secret", "shared", "signing", "subscription",
];
/// In front of `key`, `token` or `pass`, these make it none.
#[rustfmt::skip]
const PLAIN_KINDS: &[&str] = &[
    "bos", "cache", "cancellation", "cls", "continuation", "current", "design", "eos", "first",
    "foreign", "idempotency", "last", "mask", "max", "next", "object", "pad", "page", "partition",
    "prev", "primary", "pub", "public", "publishable", "render", "routing", "second", "sep", "site",
    "sort", "sync", "unk",
];
/// At the end of a name, these do not change what it holds.
#[rustfmt::skip]
const QUALIFIERS: &[&str] = &[
    "b", "base", "confirm", "confirmation", "data", "default", "dev", "hex", "local", "new", "old",
    "plain", "prod", "production", "raw", "staging", "str", "string", "test", "text", "value",
];
/// At the end of a name, these make it describe a secret without holding it.
#[rustfmt::skip]
const METADATA: &[&str] = &[
    "alias", "arn", "checksum", "command", "commit", "count", "digest", "dir", "endpoint", "env",
    "etag", "expiry", "fd", "file", "fingerprint", "hash", "id", "ids", "integrity", "kid", "length",
    "limit", "name", "nonce", "path", "ref", "rev", "sha", "sid", "stdin", "ttl", "type", "uri", "url",
    "user", "username", "uuid", "version",
];
/// At the start of a name, these make it a switch or an action.
#[rustfmt::skip]
const VERBS: &[&str] = &[
    "allow", "ask", "change", "enable", "forgot", "generate", "get", "has", "invalid", "is", "no",
    "reset", "show", "skip", "use", "with",
];
const WORDS_IN_PASS: &[&str] = &[
    "bypass",
    "compass",
    "encompass",
    "overpass",
    "subpass",
    "surpass",
];

/// The names in a text that have a [`NameSensitivity`], in order.
pub fn find(text: &str) -> Vec<SecretName> {
    let mut names = Vec::new();
    let mut at = 0;
    while let Some(stem) = STEM.find_at(text, at) {
        let start = at
            + text[at..stem.start()]
                .trim_end_matches(is_name_character)
                .len();
        at = text.len()
            - text[stem.end()..]
                .trim_start_matches(is_name_character)
                .len();
        let name = text[start..at].trim_end_matches(['.', '-']);
        if let Some(secrecy) = secrecy_of(name) {
            let range = start..start + name.len();
            names.push(SecretName { range, secrecy });
        }
    }
    names
}

pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')
}

pub fn secrecy_of(name: &str) -> Option<NameSensitivity> {
    if name.len() > NAME_LEN_MAX || matches!(name, "PWD" | "OLDPWD") || !STEM.is_match(name) {
        return None;
    }
    let all = words_of(name);
    let mut words: Vec<&str> = all.iter().map(String::as_str).collect();
    while words.len() > 1 && words.pop_if(|last| QUALIFIERS.contains(last)).is_some() {}
    let (last, before) = words.split_last()?;
    let previous = before.last().copied().unwrap_or_default();
    let is_plain_kind = PLAIN_KINDS.contains(&previous) || before.contains(&"public");
    if is_plain_kind && ["key", "token", "pass"].contains(last) {
        return None;
    }
    if let Some(secrecy) = secrecy_of_ending(previous, last) {
        let is_switch = before.first().is_some_and(|first| VERBS.contains(first));
        return Some(if is_switch {
            NameSensitivity::Possible
        } else {
            secrecy
        });
    }
    let has_secret_word = before
        .iter()
        .any(|word| secrecy_of_ending("", word).is_some());
    if has_secret_word && !METADATA.contains(last) {
        return Some(NameSensitivity::Possible);
    }
    let is_related = |word: &&str| {
        RELATED_WORDS.contains(word) || RELATED_STEMS.iter().any(|stem| word.contains(stem))
    };
    words
        .iter()
        .any(is_related)
        .then_some(NameSensitivity::Related)
}

fn secrecy_of_ending(previous: &str, last: &str) -> Option<NameSensitivity> {
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| last.ends_with(ending));
    if ends_in(PASSWORD_ENDINGS) || PASSWORD_WORDS.contains(&last) {
        return Some(NameSensitivity::Password);
    }
    let is_short_password = match last {
        "pass" | "pw" => !previous.is_empty(),
        _ => ends_in(&["pass", "pwd"]) && !WORDS_IN_PASS.contains(&last),
    };
    let is_secret_key = last == "key" && SECRET_KEYS.contains(&previous);
    if is_short_password || is_secret_key || ends_in(SECRET_ENDINGS) {
        return Some(NameSensitivity::Secret);
    }
    let is_possible =
        POSSIBLE_WORDS.contains(&last) || ends_in(&["key", "session", "sessionid", "sessid"]);
    is_possible.then_some(NameSensitivity::Possible)
}

/// Whether a name such as `client_id` or `public_key` says that its value is no secret.
pub fn is_public(name: &str) -> bool {
    let words = words_of(name);
    let is_plain_kind = |word: &String| PLAIN_KINDS.contains(&word.as_str());
    let is_metadata = |word: &String| METADATA.contains(&word.as_str());
    words.last().is_some_and(is_metadata)
        || (words.iter().any(is_plain_kind) && secrecy_of(name).is_none())
}

/// The words of a name in any style, in lower case and without digits.
pub fn words_of(name: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    let bytes = name.as_bytes();
    for (index, byte) in bytes.iter().enumerate() {
        if !byte.is_ascii_alphabetic() {
            continue;
        }
        let previous = index.checked_sub(1).map_or(b' ', |before| bytes[before]);
        let ends_acronym = bytes.get(index + 1).is_some_and(u8::is_ascii_lowercase);
        let starts_word = !previous.is_ascii_alphabetic()
            || (byte.is_ascii_uppercase() && (previous.is_ascii_lowercase() || ends_acronym));
        let letter = char::from(byte.to_ascii_lowercase());
        match words.last_mut() {
            Some(word) if !starts_word => word.push(letter),
            _ => words.push(letter.into()),
        }
    }
    words
}
