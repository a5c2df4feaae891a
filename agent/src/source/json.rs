//! JSON as other programs write it.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

const MEMBERS_MAX: usize = 8192;
const VALUES_MAX: usize = 64 * 1024;

/// An object whose members are parsed only when asked for, since most of their bytes are of no interest, and a member
/// of a new shape must not spoil the rest. Of two with one name, the last counts, as it does for nearly every reader.
#[derive(Default)]
pub struct Object<'a>(Vec<(MemberName<'a>, &'a RawValue)>);

#[derive(serde::Deserialize)]
struct MemberName<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Object<'a> {
    pub fn parse(json: &'a str) -> Option<Object<'a>> {
        serde_json::from_str(json).ok()
    }

    pub fn raw(&self, key: &str) -> Option<&'a str> {
        self.0
            .iter()
            .rfind(|(name, _)| name.0 == key)
            .map(|(_, member)| member.get())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &*name.0)
    }

    /// As JSON, with the member at the end of a path replaced by other JSON. All the rest stays as it was written.
    pub fn with(&self, path: &[&str], json: &str) -> String {
        let member = |(name, value): &(MemberName, &RawValue)| {
            let value = match path {
                [last] if name.0 == *last => json.to_owned(),
                [first, rest @ ..] if name.0 == *first => Object::parse(value.get())
                    .unwrap_or_default()
                    .with(rest, json),
                _ => value.get().to_owned(),
            };
            format!("{}:{value}", serde_json::Value::from(&*name.0))
        };
        format!(
            "{{{}}}",
            self.0.iter().map(member).collect::<Vec<_>>().join(",")
        )
    }

    pub fn get<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?).ok()
    }

    pub fn text(&self, key: &str) -> Option<String> {
        self.get(key)
    }

    /// Whether a member is this plain string.
    pub fn is(&self, key: &str, value: &str) -> bool {
        self.get::<&str>(key) == Some(value)
    }

    /// Empty if it is absent, or no object.
    pub fn object(&self, key: &str) -> Object<'a> {
        self.get(key).unwrap_or_default()
    }

    /// The objects in a list; of a very long one, the last.
    pub fn objects(&self, key: &str) -> Vec<Object<'a>> {
        let one_by_one = || {
            let items: Vec<&RawValue> = self.get(key)?;
            Some(
                items[items.len().saturating_sub(MEMBERS_MAX)..]
                    .iter()
                    .filter_map(|it| Object::parse(it.get()))
                    .collect(),
            )
        };
        let is_short = self.raw(key).is_some_and(|json| json.len() <= VALUES_MAX);
        is_short
            .then(|| self.get(key))
            .flatten()
            .or_else(one_by_one)
            .unwrap_or_default()
    }

    /// What is too deep or too crowded to parse is kept as its text.
    pub fn value(&self, key: &str) -> Option<serde_json::Value> {
        self.raw(key).map(value_or_text)
    }
}

/// Whether a text has so many values that, parsed, it would take a hundred times its size.
pub fn is_crowded(json: &str) -> bool {
    let (mut is_in_string, mut is_escaped) = (false, false);
    let starts_a_value = |byte: &u8| {
        is_in_string ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        !is_in_string && matches!(byte, b',' | b'[' | b'{')
    };
    json.len() > VALUES_MAX
        && json
            .bytes()
            .filter(starts_a_value)
            .nth(VALUES_MAX)
            .is_some()
}

pub fn value_or_text(json: &str) -> serde_json::Value {
    if is_crowded(json) {
        return json.into();
    }
    serde_json::from_str(json)
        .or_else(|_| serde_json::from_str(&strict(json.into())))
        .unwrap_or_else(|_| json.into())
}

impl<'de: 'a, 'a> Deserialize<'de> for Object<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Object<'a>, D::Error> {
        struct ObjectVisitor;
        impl<'de> Visitor<'de> for ObjectVisitor {
            type Value = Object<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
                let mut members = Vec::new();
                while let Some(member) = map.next_entry()? {
                    if members.len() >= MEMBERS_MAX {
                        return Err(serde::de::Error::custom("too many members"));
                    }
                    members.push(member);
                }
                Ok(Object(members))
            }
        }
        deserializer.deserialize_map(ObjectVisitor)
    }
}

/// Replaces what Python and JavaScript write, and strict JSON forbids: `NaN`, `Infinity` and half a surrogate pair.
pub fn strict(line: Cow<str>) -> Cow<str> {
    const PAIR: &str = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}";
    static NON_STANDARD: LazyLock<Option<regex::Regex>> = LazyLock::new(|| {
        regex::Regex::new(&format!(
            r#"{PAIR}|\\u[dD][89a-fA-F][0-9a-fA-F]{{2}}|\\.|"|NaN|-?Infinity"#
        ))
        .ok()
    });
    let is_suspect = ["NaN", "Infinity", r"\ud", r"\uD"]
        .iter()
        .any(|sign| line.contains(sign));
    let Some(pattern) = is_suspect.then(|| NON_STANDARD.as_ref()).flatten() else {
        return line;
    };
    let mut is_in_string = false;
    let replace = |found: &regex::Captures| match &found[0] {
        "\"" => {
            is_in_string = !is_in_string;
            "\"".to_owned()
        }
        half if half.starts_with(r"\u") && half.len() == 6 => r"\ufffd".to_owned(),
        _ if !is_in_string => "null".to_owned(),
        other => other.to_owned(),
    };
    Cow::Owned(pattern.replace_all(&line, replace).into_owned())
}
