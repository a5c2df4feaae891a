//! The text lines that DarkShell's bridge writes through the `tracing` crate.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::{COMPLETED, DENIED, FAILED};
use crate::source::json::value_or_text;

const LEVELS: [&str; 5] = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR"];
const FIELDS_MAX: usize = 64;

static COLOUR: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new("\x1b\\[[0-9;]*m").ok());
/// A value is quoted, perhaps inside `Some(…)`, or runs up to the next name.
static FIELD: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#" ([a-z_]+)=(?:(?:Some\()?"((?:[^"\\]|\\.)*)"\)?)?"#).ok());

/// The time, the message and the fields of a line. `None` if it is not a tracing line.
pub fn parse_line(line: &str) -> Option<Map<String, Value>> {
    let line = COLOUR.as_ref()?.replace_all(line, "");
    let mut words = line.split_whitespace();
    let time = words.clone().next()?;
    words.by_ref().take(3).find(|word| LEVELS.contains(word))?;
    let mut fields = Map::from_iter([("timestamp".to_owned(), time.into())]);
    // The earliest match is the line's message. Later ones could be inside a value.
    let found = [COMPLETED, FAILED, DENIED]
        .into_iter()
        .filter_map(|message| Some((line.find(message)?, message)));
    let Some((at, message)) = found.min() else {
        return Some(fields);
    };
    let rest = &line[at + message.len()..];
    let mut found = FIELD
        .as_ref()?
        .captures_iter(rest)
        .take(FIELDS_MAX)
        .peekable();
    while let Some(field) = found.next() {
        let end = found
            .peek()
            .map_or(rest.len(), |next| next.get_match().start());
        let value = match (field.get(2), rest[field.get_match().end()..end].trim()) {
            (Some(quoted), _) => quoted.as_str().replace("\\\"", "\"").into(),
            (None, bare) if matches!(&field[1], "duration_ms" | "success") => value_or_text(bare),
            (None, bare) => bare.into(),
        };
        fields.entry(&field[1]).or_insert(value);
    }
    fields.insert("message".into(), message.into());
    Some(fields)
}
