//! Finds the value that follows a name, in the common languages and config formats.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::compile;
use super::look::ValueAppearance;
use super::names::{NameSensitivity, SecretName};
use super::verdict::{ValueForm, judge, scheme_len};
use crate::event::text::head;

/// How far past a name its operator can end.
const OPERATOR_LEN_MAX: usize = 96;
/// A value is judged by this much of it, so that text full of names costs no more than other text.
const JUDGED_LEN_MAX: usize = 256;

/// What stands between a name and its value. The first group assigns, the second is the end of an
/// XML tag, and the third only suggests.
static OPERATOR: LazyLock<Regex> = LazyLock::new(|| {
    let name_end = r#"(?:\\*["'`])?\]?"#;
    let assigning = [
        // With a type: `: string =`, ` string =` and `[] =`.
        r"\??: *[&A-Za-z][A-Za-z0-9_&'<>\[\]:. ]*? = *",
        r" +[Ss]tring *= *",
        r"\[[0-9]*\] *= *",
        // In a list of names and values.
        r#"[ \t\r\n,]+\\*["']?[Vv]alue\\*["']? *[:=] *"#,
        r"[ \t]*(?:===?|!==?|:=|=>|\?=|:-|<-|=|:)[ \t]*",
    ];
    let loose = r"\)?[ \t]*(?:,|\(|\|\||\?\?)[ \t]*|[ \t]+(?:is[ \t]+)?";
    let assigning = assigning.join("|");
    compile(&format!("^{name_end}(?:({assigning})|(>)|({loose}))"))
});
/// What may stand in front of a string: `b`, `@`, `Some(`, `new String(`.
static STRING_PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    compile(r#"^(?:[bru@]|(?:new |\[\])?(?:Some|byte|[A-Za-z]*Str(?:ing)?(?:::from)?)\()["']"#)
});

pub fn find(text: &str, names: &[SecretName]) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    let mut quotes = OpenQuotes::default();
    for name in names
        .iter()
        .filter(|it| it.secrecy > NameSensitivity::Related)
    {
        if found.last().is_none_or(|last| last.end <= name.range.start) {
            found.extend(value_of(text, name, &mut quotes));
        }
    }
    found
}

fn value_of(text: &str, name: &SecretName, quotes: &mut OpenQuotes) -> Option<Range<usize>> {
    let groups = OPERATOR.captures(head(&text[name.range.end..], OPERATOR_LEN_MAX))?;
    let operator = groups.get(0)?.as_str();
    let mut start = name.range.end + operator.len();
    let before = &text[..name.range.start];
    if groups.get(2).is_some() && !before.ends_with(['<', '"', ':']) {
        return None;
    }
    if let Some(prefix) = STRING_PREFIX.find(head(&text[start..], OPERATOR_LEN_MAX)) {
        start += prefix.len() - 1;
    }
    let quote = opening_quote(&text[start..]);
    // In `grep "password=" src`, the quote closes a string and opens none.
    if quote.is_some_and(|quote| quotes.is_open(text, start, quote)) {
        return None;
    }
    start += quote.map_or(0, str::len);
    let is_spaced = operator.ends_with([' ', '\t']);
    if quote.is_none()
        && is_spaced
        && groups.get(1).is_some()
        && name.secrecy >= NameSensitivity::Secret
        && let Some(len) = punctuated_scalar_len(before, head(&text[start..], JUDGED_LEN_MAX))
    {
        return Some(start..start + len);
    }
    let ending = match quote {
        Some(quote) => ValueEnd::Quote(quote),
        None if groups.get(2).is_some() => ValueEnd::Tag,
        None if !is_spaced && operator.ends_with('=') && starts_line(before) => ValueEnd::Line,
        None => ValueEnd::Word,
    };
    let rest = &text[start..];
    let judged = head(rest, JUDGED_LEN_MAX);
    let (value, after) = judged.split_at(ending.find(judged));
    let is_comparison = operator.contains("==") || operator.contains("!=");
    let is_code =
        quote.is_none() && (after.starts_with(['(', '[']) || value.starts_with([':', '=', '-']));
    if is_code {
        return None;
    }
    let is_bare_data = !is_spaced && !operator.ends_with(':') && !is_keyword_argument(value, after);
    let form = if groups.get(3).is_some() || is_comparison {
        ValueForm::Loose
    } else if quote.is_some() || scheme_len(value) > 0 || is_bare_data {
        ValueForm::Literal
    } else if ends_line(after)
        || (!is_spaced && !after.starts_with([',', ')']))
        || ValueAppearance::of(value) == ValueAppearance::Random
    {
        ValueForm::Line
    } else {
        ValueForm::Loose
    };
    let secret = judge(&text[name.range.clone()], name.secrecy, value, form)?;
    let len = if after.is_empty() {
        ending.find(rest)
    } else {
        value.len()
    };
    Some(start + secret.start..start + len)
}

/// In YAML and INI, an unquoted value fills its line, and may hold signs that would end a word.
fn punctuated_scalar_len(before: &str, rest: &str) -> Option<usize> {
    let line_start = before.trim_end_matches([' ', '\t', '-']);
    let value = rest.split(['\r', '\n']).next()?.trim_end();
    let code = value.trim_end_matches([',', ';']);
    let is_closed = |(open, close): (char, char)| code.ends_with(close) && code.contains(open);
    let is_code = code.starts_with(['$', '{', '<', '%', '(', '[', '&', '*'])
        || code.ends_with(['(', '[', '{'])
        || [('(', ')'), ('[', ']'), ('<', '>'), ('{', '}')]
            .into_iter()
            .any(is_closed)
        || code.contains(|c: char| c.is_whitespace() || "\"'`\\".contains(c));
    let has = |test: fn(&char) -> bool| code.chars().any(|c| test(&c));
    let is_mixed = has(char::is_ascii_digit)
        || (has(char::is_ascii_uppercase) && code.contains(['!', '#', '@', '%', '^']));
    (starts_line(line_start)
        && !is_code
        && is_mixed
        && code.len() >= 8
        && word_len(code) < code.len())
    .then_some(value.len())
}

enum ValueEnd<'a> {
    Quote(&'a str),
    Tag,
    Word,
    /// As in a `.env` file, where a value can hold signs that would end a shell's word.
    Line,
}

impl ValueEnd<'_> {
    /// The length of the value at the start of `rest`.
    fn find(&self, rest: &str) -> usize {
        let until = |is_end: fn(char) -> bool| rest.find(is_end).unwrap_or(rest.len());
        match self {
            ValueEnd::Quote(quote) => quoted_len(rest, quote),
            ValueEnd::Tag => until(|c| c == '<' || c == '\n'),
            ValueEnd::Word => word_len(rest),
            ValueEnd::Line => {
                let word = word_len(rest);
                let whole = until(|c| c.is_whitespace() || "\"'\\".contains(c)).max(word);
                let tail = rest.get(word + 1..whole).map(ValueAppearance::of);
                let is_one_value = matches!(
                    tail,
                    Some(
                        ValueAppearance::Random | ValueAppearance::Mixed | ValueAppearance::Number
                    )
                );
                if is_one_value && word > 0 {
                    whole
                } else {
                    word
                }
            }
        }
    }
}

fn quoted_len(rest: &str, quote: &str) -> usize {
    let mut characters = rest.char_indices();
    while let Some((at, character)) = characters.next() {
        if character == '\n' || rest[at..].starts_with(quote) {
            return at;
        }
        if character == '\\' {
            characters.next();
        }
    }
    rest.len()
}

fn word_len(rest: &str) -> usize {
    let scheme = scheme_len(rest);
    let is_end = |(at, c): &(usize, char)| {
        // A reference keeps its bracket, so that it is seen to be one.
        let opens_reference = matches!(c, '(' | '{') && rest[..*at].ends_with(['$', '%']);
        c.is_whitespace() || ("\"'`\\&;|<>,()[]{}".contains(*c) && !opens_reference)
    };
    let mut characters = rest.char_indices().skip(scheme);
    characters.find(is_end).map_or(rest.len(), |(at, _)| at)
}

fn opening_quote(rest: &str) -> Option<&str> {
    let unescaped = head(rest, 8).trim_start_matches('\\');
    let backslashes = head(rest, 8).len() - unescaped.len();
    unescaped
        .starts_with(['"', '\''])
        .then(|| &rest[..=backslashes])
}

/// As in `connect(password=given, port=1)`, where the value is a variable.
fn is_keyword_argument(value: &str, after: &str) -> bool {
    (after.starts_with(')') || after.starts_with(", ") || after.starts_with(",\n"))
        && matches!(
            ValueAppearance::of(value),
            ValueAppearance::Word | ValueAppearance::Identifier
        )
}

fn starts_line(before: &str) -> bool {
    before.is_empty() || before.ends_with('\n')
}

fn ends_line(after: &str) -> bool {
    let after = after.trim_start_matches([' ', '\t']);
    after.is_empty() || after.starts_with(['\r', '\n', '#', '"', '\'', '\\'])
}

/// Follows which kinds of quote are open on the current line.
#[derive(Default)]
struct OpenQuotes {
    read_up_to: usize,
    /// For `"`, `'` and either of them behind a backslash.
    is_open: [bool; 3],
}

impl OpenQuotes {
    fn is_open(&mut self, text: &str, position: usize, quote: &str) -> bool {
        let bytes = text.as_bytes();
        for at in self.read_up_to..position {
            let previous = at.checked_sub(1).map_or(b' ', |before| bytes[before]);
            // One letter in front of a quote may be a string's prefix.
            let is_apostrophe = || {
                at >= 2
                    && bytes[at - 2..at].iter().all(u8::is_ascii_alphabetic)
                    && bytes.get(at + 1).is_some_and(u8::is_ascii_alphabetic)
            };
            match bytes[at] {
                b'\n' => self.is_open = [false; 3],
                b'"' | b'\'' if previous == b'\\' => self.is_open[2] ^= true,
                b'"' => self.is_open[0] ^= true,
                b'\'' if !is_apostrophe() => self.is_open[1] ^= true,
                _ => {}
            }
        }
        self.read_up_to = self.read_up_to.max(position);
        match quote {
            "\"" => self.is_open[0],
            "'" => self.is_open[1],
            _ => self.is_open[2],
        }
    }
}
