//! What a value looks like, whatever it is called.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueAppearance {
    /// It stands for a value or says where one is: `$TOKEN`, `<key>`, `true`, a path, a URL, a
    /// version.
    Reference,
    Number,
    /// `postgres`
    Word,
    /// Several words, as in `SessionToken` or `same-origin`.
    Identifier,
    /// Text with spaces.
    Phrase,
    /// Letters with digits or signs, as people choose passwords: `hunter2`, `p@ss`.
    Mixed,
    /// Hexadecimal, or a UUID. Hashes and ids look like this, but so do many keys.
    Hexadecimal,
    Random,
}

#[rustfmt::skip]
const KEYWORDS: &[&str] = &[
    "any", "bool", "boolean", "bytes", "false", "inherit", "nil", "no", "none", "null", "off", "on",
    "optional", "read", "required", "str", "string", "text", "true", "undefined", "write", "yes",
];
const REFERENCE_PREFIXES: &[&str] = &[
    "${",
    "$(",
    "#{",
    "{",
    "%(",
    "%s",
    "`",
    "env:",
    "file:",
    "arn:",
    "var.",
    "!ref",
    "...",
    "[redacted]",
];
const HEXADECIMAL_LEN_MIN: usize = 16;
const RANDOM_LEN_MIN: usize = 8;

/// For each letter, those that often follow it within an English word.
#[rustfmt::skip]
const COMMON_AFTER: [&str; 26] = [
    "bcdfgiklmnprstuvwxy", "aeilorsuy", "acehiklortuy", "abdeilorsuy", "abcdefgilmnpqrstvwxy",
    "aefilortuy", "aeghilnorsu", "aeiortuy", "abcdefglmnoprstvxz", "aeosu", "aeis", "adefilostuy",
    "abeilmopsuy", "acdefgiknostuvy", "abcdfgiklmnoprstuvwxy", "aehiloprstuy", "lu",
    "acdegiklmnorstuvy", "acehiklopqstuwy", "acehiloprstuy", "abcdegilmnprst", "aeio", "aehinors",
    "aceipt", "elmnopst", "aeio",
];

impl ValueAppearance {
    pub fn of(value: &str) -> ValueAppearance {
        if is_placeholder(value) || is_path(value) || is_version(value) || value.contains("://") {
            return ValueAppearance::Reference;
        }
        if value.bytes().all(|byte| byte.is_ascii_digit()) {
            return ValueAppearance::Number;
        }
        if value.contains(char::is_whitespace) {
            return ValueAppearance::Phrase;
        }
        let is_hexadecimal = |byte: u8| byte.is_ascii_hexdigit() || byte == b'-';
        if value.len() >= HEXADECIMAL_LEN_MIN && value.bytes().all(is_hexadecimal) {
            return ValueAppearance::Hexadecimal;
        }
        if runs_of(value).any(is_random) {
            return ValueAppearance::Random;
        }
        let is_in_identifiers = |c: char| c.is_alphanumeric() || "_-./".contains(c);
        if !value.chars().all(is_in_identifiers) {
            return ValueAppearance::Mixed;
        }
        if super::names::words_of(value).len() > 1 && !has_digit_for_a_letter(value) {
            ValueAppearance::Identifier
        } else if value.chars().all(char::is_alphabetic) {
            ValueAppearance::Word
        } else {
            ValueAppearance::Mixed
        }
    }
}

/// Whether a value is so unlike a word that it can be masked even in a path or a host's name.
pub fn is_opaque(value: &str) -> bool {
    match ValueAppearance::of(value) {
        ValueAppearance::Random | ValueAppearance::Hexadecimal => true,
        ValueAppearance::Mixed => value.len() >= RANDOM_LEN_MIN,
        _ => false,
    }
}

pub fn is_placeholder(value: &str) -> bool {
    let starts_with = |prefix: &&str| {
        let start = value.get(..prefix.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    let is_between = |first: char, last: char| value.starts_with(first) && value.ends_with(last);
    let is_variable = value.strip_prefix('$').is_some_and(|name| {
        name.chars()
            .all(|c| c.is_ascii_alphanumeric() || "_:.".contains(c))
            && !runs_of(name).any(is_random)
    });
    (value != "x" && value.chars().all(|c| "xX*.-_?".contains(c)))
        || KEYWORDS.iter().any(|word| value.eq_ignore_ascii_case(word))
        || REFERENCE_PREFIXES.iter().any(starts_with)
        || ["your_", "your-", "replace_", "replace-"]
            .iter()
            .any(starts_with)
        || is_variable
        || is_between('<', '>')
        || is_between('%', '%')
}

pub fn is_path(value: &str) -> bool {
    let value = value.trim_start_matches('@');
    let is_in_paths = |c: char| c.is_alphanumeric() || "/._-~$*{}".contains(c);
    if !value.chars().all(is_in_paths) {
        return false;
    }
    let has_extension = value.rsplit_once('.').is_some_and(|(_, extension)| {
        (2..=4).contains(&extension.len())
            && extension.starts_with(|c: char| c.is_ascii_lowercase())
            && !extension.contains(|c: char| c.is_ascii_uppercase())
    });
    // Base64 has slashes too, but seldom a plain word in front of the first.
    let folder = value.trim_start_matches('/').split_once('/');
    let starts_with_folder = folder.is_some_and(|(folder, _)| {
        let is_plain = !folder.contains(|c: char| c.is_ascii_uppercase() || c.is_ascii_digit());
        folder.starts_with(['.', '~', '$']) || (folder.len() >= 3 && is_plain)
    });
    has_extension || starts_with_folder || (value.contains('/') && !runs_of(value).any(is_random))
}

/// Also an address, a pair of ports or a length of time.
fn is_version(value: &str) -> bool {
    let number = value.trim_start_matches(['^', '~', '>', '<', '=', 'v']);
    let release = number.split(['-', '+']).next().unwrap_or(number);
    let is_dotted = release.contains(['.', ':'])
        && release
            .chars()
            .all(|c| c.is_ascii_digit() || ".:x*".contains(c));
    let unit = value.trim_start_matches(|c: char| c.is_ascii_digit());
    let is_duration = unit.len() < value.len() && ["ms", "s", "m", "h", "d"].contains(&unit);
    is_dotted || is_duration
}

fn runs_of(value: &str) -> impl Iterator<Item = &str> {
    value.split(|c: char| !c.is_ascii_alphanumeric())
}

/// As in `Passw0rd`. In an identifier, a digit ends a word.
fn has_digit_for_a_letter(value: &str) -> bool {
    let is_such = |it: &[u8]| it[0].is_ascii_digit() && it[1].is_ascii_lowercase();
    value.as_bytes().windows(2).any(is_such) && !value.contains(['-', '_', '.'])
}

/// In random letters and digits, about six in ten pairs of neighbours could not stand inside a
/// word. In an identifier, it is seldom three in ten.
fn is_random(run: &str) -> bool {
    if run.len() < RANDOM_LEN_MIN {
        return false;
    }
    let has_lower_case = run.bytes().any(|byte| byte.is_ascii_lowercase());
    let is_odd = |pair: &&[u8]| {
        let (first, second) = (pair[0], pair[1]);
        if first.is_ascii_digit() || second.is_ascii_digit() {
            return first.is_ascii_digit() != second.is_ascii_digit();
        }
        if second.is_ascii_uppercase() && has_lower_case {
            // Two capitals may be an acronym.
            return first.is_ascii_lowercase();
        }
        let common = COMMON_AFTER[usize::from(first.to_ascii_lowercase() - b'a')];
        !common.as_bytes().contains(&second.to_ascii_lowercase())
    };
    let odd = run.as_bytes().windows(2).filter(is_odd).count();
    odd >= 4 && odd * 3 >= run.len() - 1
}
