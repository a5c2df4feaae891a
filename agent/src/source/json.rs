//! Tolerant, bounded parsing of the JSON that other programs write.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

const MEMBERS_MAX: usize = 8192;
const VALUES_MAX: usize = 64 * 1024;

/// A JSON object whose members are parsed on demand. Most members are never needed, and one with an
/// unexpected shape must not make the rest unreadable. If a name occurs twice the last one counts,
/// as in most JSON parsers.
#[derive(Default)]
pub struct LazyObject<'a>(Vec<(MemberName<'a>, &'a RawValue)>);

#[derive(serde::Deserialize)]
struct MemberName<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> LazyObject<'a> {
    pub fn parse(json: &'a str) -> Option<LazyObject<'a>> {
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

    /// Serialises the object with the member at `path` replaced by `json`. Other values are
    /// unchanged.
    pub fn to_json_replacing(&self, path: &[&str], json: &str) -> String {
        let member = |(name, value): &(MemberName, &RawValue)| {
            let value = match path {
                [last] if name.0 == *last => json.to_owned(),
                [first, rest @ ..] if name.0 == *first => LazyObject::parse(value.get())
                    .unwrap_or_default()
                    .to_json_replacing(rest, json),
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

    /// A count of tokens. Some servers write `9.0` or `"9"`.
    pub fn count(&self, key: &str) -> Option<u64> {
        let number = self.raw(key)?.trim_matches('"');
        number.strip_suffix(".0").unwrap_or(number).parse().ok()
    }

    /// The sum of those counts that are present, if any is.
    pub fn sum_of_counts(&self, keys: &[&str]) -> Option<u64> {
        keys.iter()
            .filter_map(|key| self.count(key))
            .reduce(u64::saturating_add)
    }

    /// Whether a member is this plain string.
    pub fn has_string(&self, key: &str, value: &str) -> bool {
        self.get::<&str>(key) == Some(value)
    }

    /// A member that is an object. Empty if it is absent or of another type.
    pub fn object(&self, key: &str) -> LazyObject<'a> {
        self.get(key).unwrap_or_default()
    }

    /// The objects in an array. Of a very long array, only the last are returned.
    pub fn objects(&self, key: &str) -> Vec<LazyObject<'a>> {
        self.objects_and_skipped(key).0
    }

    /// [`LazyObject::objects`], and how many items it skipped because the array is too long.
    pub fn objects_and_skipped(&self, key: &str) -> (Vec<LazyObject<'a>>, usize) {
        let Some(json) = self.raw(key) else {
            return (Vec::new(), 0);
        };
        if let Ok(BoundedObjectArray(objects)) = serde_json::from_str(json) {
            return (objects, 0);
        }
        // The array is long, or some of its items are not objects. This takes a second pass.
        let items: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
        let skipped = items.len().saturating_sub(MEMBERS_MAX);
        let objects = items[skipped..]
            .iter()
            .filter_map(|item| LazyObject::parse(item.get()));
        (objects.collect(), skipped)
    }

    /// A member as a value. One that is too deep or has too many values is kept as a string.
    pub fn value(&self, key: &str) -> Option<serde_json::Value> {
        self.raw(key).map(value_or_text)
    }
}

/// Whether a text has so many values that parsing could take a hundred times its size in memory.
pub fn has_too_many_values(json: &str) -> bool {
    if json.len() <= VALUES_MAX {
        return false;
    }
    let mut is_in_string = false;
    let mut is_escaped = false;
    let mut values = 0;
    for byte in json.bytes() {
        if byte == b'"' && !is_escaped {
            is_in_string = !is_in_string;
        }
        is_escaped = byte == b'\\' && !is_escaped;
        if !is_in_string && matches!(byte, b',' | b'[' | b'{') {
            values += 1;
            if values > VALUES_MAX {
                return true;
            }
        }
    }
    false
}

pub fn value_or_text(json: &str) -> serde_json::Value {
    if has_too_many_values(json) {
        return json.into();
    }
    serde_json::from_str(json)
        .or_else(|_| serde_json::from_str(&to_standard_json(json.into())))
        .unwrap_or_else(|_| json.into())
}

impl<'de: 'a, 'a> Deserialize<'de> for LazyObject<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<LazyObject<'a>, D::Error> {
        struct ObjectVisitor;
        impl<'de> Visitor<'de> for ObjectVisitor {
            type Value = LazyObject<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<LazyObject<'de>, A::Error> {
                let mut members = Vec::new();
                while let Some(member) = map.next_entry()? {
                    if members.len() >= MEMBERS_MAX {
                        return Err(serde::de::Error::custom("too many members"));
                    }
                    members.push(member);
                }
                Ok(LazyObject(members))
            }
        }
        deserializer.deserialize_map(ObjectVisitor)
    }
}

/// A JSON array of at most [`MEMBERS_MAX`] items, all of which are objects.
struct BoundedObjectArray<'a>(Vec<LazyObject<'a>>);

impl<'de: 'a, 'a> Deserialize<'de> for BoundedObjectArray<'a> {
    fn deserialize<D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<BoundedObjectArray<'a>, D::Error> {
        struct ObjectArrayVisitor;
        impl<'de> Visitor<'de> for ObjectArrayVisitor {
            type Value = BoundedObjectArray<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("an array of objects")
            }

            fn visit_seq<A: SeqAccess<'de>>(
                self,
                mut items: A,
            ) -> Result<BoundedObjectArray<'de>, A::Error> {
                let mut objects = Vec::new();
                while let Some(object) = items.next_element()? {
                    if objects.len() >= MEMBERS_MAX {
                        return Err(serde::de::Error::custom("too many items"));
                    }
                    objects.push(object);
                }
                Ok(BoundedObjectArray(objects))
            }
        }
        deserializer.deserialize_seq(ObjectArrayVisitor)
    }
}

/// Replaces what Python and JavaScript write but JSON forbids: `NaN`, `Infinity` and unpaired
/// surrogates.
pub fn to_standard_json(line: Cow<str>) -> Cow<str> {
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
    if !is_suspect {
        return line;
    }
    let Some(pattern) = NON_STANDARD.as_ref() else {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_gives_its_last_objects_whatever_else_it_holds() {
        let cases = [
            (3, "", 3, 0),
            (3, "7,", 3, 0),
            (MEMBERS_MAX, "", MEMBERS_MAX, 0),
            (MEMBERS_MAX + 2, "", MEMBERS_MAX, 2),
        ];
        for (count, other, expected, expected_skipped) in cases {
            let items = Vec::from_iter((1..=count).map(|n| format!(r#"{{"n":{n}}}"#)));
            let json = format!(r#"{{"list":[{other}{}]}}"#, items.join(","));
            let (objects, skipped) = LazyObject::parse(&json)
                .unwrap()
                .objects_and_skipped("list");
            assert_eq!((objects.len(), skipped), (expected, expected_skipped));
            assert_eq!(objects.last().unwrap().get("n"), Some(count));
        }
    }
}
