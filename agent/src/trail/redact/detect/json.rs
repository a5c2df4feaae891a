//! Secrets in JSON, where a key or a neighbouring member can name a value.

use std::ops::Range;

use serde_json::{Map, Value};

use super::names::{self, NameSensitivity, secrecy_of};
use super::verdict::{ValueForm, judge, scheme_len};
use super::{in_argv, in_text, in_text_about, tokens};

/// A string up to this long can be a label for its neighbours.
const LABEL_LEN_MAX: usize = 128;
/// The members that hold what a label describes, as in `{"element": "Password", "text": …}`.
const VALUE_KEYS: [&str; 4] = ["value", "Value", "text", "input"];

/// What the surroundings of a value say of it.
#[derive(Clone, Copy)]
struct JsonLabel<'a> {
    name: &'a str,
    secrecy: Option<NameSensitivity>,
}

/// The secrets in the string of a field called `name`.
pub fn in_field(name: &str, text: &str) -> Vec<Range<usize>> {
    let mut found = in_text(text);
    found.extend(secrecy_of(name).and_then(|it| judge(name, it, text, ValueForm::Literal)));
    found
}

/// Visits each string, keys included, with the secrets that it holds.
pub fn scan_json(value: &mut Value, visit: &mut impl FnMut(&mut String, Vec<Range<usize>>)) {
    let none = JsonLabel {
        name: "",
        secrecy: None,
    };
    scan(value, none, visit);
}

fn scan(
    value: &mut Value,
    label: JsonLabel,
    visit: &mut impl FnMut(&mut String, Vec<Range<usize>>),
) {
    let as_labelled = |text: &str| judge(label.name, label.secrecy?, text, ValueForm::Literal);
    match value {
        Value::Number(number) if as_labelled(&number.to_string()).is_some() => {
            *value = Value::String(number.to_string());
            scan(value, label, visit);
        }
        Value::String(text) => {
            let mut found = in_text_about(text, label.secrecy.is_some());
            found.extend(as_labelled(text));
            visit(text, found);
        }
        Value::Array(items) => {
            // A list of strings may be an argv, where a flag marks the next item.
            let argv: Option<Vec<&str>> = items.iter().map(Value::as_str).collect();
            let Some(found) = argv.map(|argv| in_argv(&argv)) else {
                return items.iter_mut().for_each(|item| scan(item, label, visit));
            };
            for (item, mut found) in items.iter_mut().zip(found) {
                if let Value::String(text) = item {
                    found.extend(as_labelled(text));
                    visit(text, found);
                }
            }
        }
        Value::Object(members) => scan_members(members, label, visit),
        _ => {}
    }
}

fn scan_members(
    members: &mut Map<String, Value>,
    outer: JsonLabel,
    visit: &mut impl FnMut(&mut String, Vec<Range<usize>>),
) {
    let from_neighbours = strongest_label(members);
    for (mut key, mut member) in std::mem::take(members) {
        let is_one_word = member
            .as_str()
            .is_some_and(|text| !text[scheme_len(text)..].contains(char::is_whitespace));
        let inherited = if names::is_public(&key) {
            None
        } else if VALUE_KEYS.contains(&&*key) && is_one_word {
            from_neighbours.max(outer.secrecy)
        } else if matches!(outer.name, "secrets" | "passwords") {
            Some(NameSensitivity::Secret)
        } else {
            from_neighbours
                .max(outer.secrecy)
                .and(Some(NameSensitivity::Related))
        };
        let label = JsonLabel {
            name: &key,
            secrecy: secrecy_of(&key).max(inherited),
        };
        scan(&mut member, label, visit);
        let found = tokens::in_name(&key);
        visit(&mut key, found);
        members.insert(key, member);
    }
}

fn strongest_label(members: &Map<String, Value>) -> Option<NameSensitivity> {
    let labels = members
        .iter()
        .filter(|(key, _)| !VALUE_KEYS.contains(&key.as_str()))
        .filter_map(|(_, member)| member.as_str())
        .filter(|text| text.len() <= LABEL_LEN_MAX);
    let last_parts = labels.map(crate::event::text::file_name);
    last_parts.flat_map(names::find).map(|it| it.secrecy).max()
}
