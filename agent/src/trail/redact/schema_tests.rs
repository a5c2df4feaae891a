//! Checks against the JSON Schema that no string of an event escapes masking.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::fields::EXEMPT;
use super::{Redactor, redacted};
use crate::event::{self, Event, Kind, Time};
use crate::trail::{TrailHeader, TrailReader, TrailWriter};

fn secret() -> String {
    ["gh", "p_", &"a1B2".repeat(9)].concat()
}

/// Builds an event that has every field of the schema, with the secret wherever it can go.
struct SchemaFiller {
    definitions: Value,
    /// The fields that take any string.
    free: BTreeSet<String>,
    /// The strings that must parse as something: enums, times, addresses and process ids.
    typed: BTreeSet<String>,
}

impl SchemaFiller {
    fn fill(&mut self, path: &str, schema: &Value) -> Value {
        if let Some(reference) = schema["$ref"].as_str() {
            return match reference.rsplit('/').next().unwrap() {
                "ProcessId" => self.typed(path, json!("1-1")),
                name => self.fill(path, &self.definitions[name].clone()),
            };
        }
        if let Some(first) = schema["anyOf"].get(0).or(schema["oneOf"].get(0)) {
            return self.fill(path, first);
        }
        let example = schema["examples"].get(0);
        if let Some(variant) = schema.get("const").or(schema["enum"].get(0)).or(example) {
            return self.typed(path, variant.clone());
        }
        if let Some(properties) = schema["properties"].as_object() {
            let mut object = json!({});
            for (name, property) in properties {
                let path = format!("{path}.{name}");
                object[name] = self.fill(path.trim_start_matches('.'), property);
            }
            return object;
        }
        let kind = schema["type"].get(0).unwrap_or(&schema["type"]);
        match (kind.as_str(), schema["format"].as_str()) {
            (Some("integer" | "number"), _) => json!(1),
            (Some("boolean"), _) => json!(true),
            (Some("array"), _) => json!([self.fill(path, &schema["items"])]),
            (Some("object"), _) => {
                json!({secret(): self.fill(path, &schema["additionalProperties"])})
            }
            (_, Some("date-time")) => self.typed(path, json!(Time(0))),
            (_, Some("ip")) => self.typed(path, json!("127.0.0.1")),
            (kind, _) => {
                self.free.insert(path.to_owned());
                // A field without a type takes any JSON.
                if kind.is_some() {
                    json!(secret())
                } else {
                    json!({secret(): [secret()]})
                }
            }
        }
    }

    fn typed(&mut self, path: &str, value: Value) -> Value {
        self.typed.insert(path.to_owned());
        value
    }

    /// Asserts that the exempt fields are unchanged, and that no other still holds the secret.
    fn assert_masked(&self, original: &Value, masked: &Value) {
        for path in self.free.iter().chain(&self.typed) {
            let pointer = format!("/{}", path.replace('.', "/"));
            let Some(before) = original.pointer(&pointer) else {
                continue;
            };
            let after = masked
                .pointer(&pointer)
                .unwrap_or_else(|| panic!("{path} is missing"));
            if EXEMPT.contains(&path.as_str()) {
                assert_eq!(after, before, "{path} was changed");
            } else {
                assert!(
                    !after.to_string().contains(&secret()),
                    "{path} is not masked"
                );
            }
        }
    }
}

fn full_entry() -> (SchemaFiller, Value) {
    let schema = event::schema();
    let mut filler = SchemaFiller {
        definitions: schema["$defs"].clone(),
        free: BTreeSet::new(),
        typed: BTreeSet::new(),
    };
    let entry = filler.fill("", &schema);
    (filler, entry)
}

#[test]
fn only_exempt_fields_keep_a_secret_in_the_trail() {
    let (filler, mut original) = full_entry();
    let folder = tempfile::tempdir().unwrap();
    let header = TrailHeader {
        sandbox: serde_json::from_value(original["sandbox"].clone()).unwrap(),
        host: secret().into(),
        ..TrailHeader::new(String::new(), None, Time(0))
    };
    let mut writer = TrailWriter::create(folder.path(), &header, None).unwrap();
    let mut reader = TrailReader::open(writer.path()).unwrap();
    for (&kind, seq) in Kind::ALL.iter().zip(1..) {
        original["type"] = json!(kind);
        let event: Event = serde_json::from_value(original.clone()).unwrap();
        writer.learn_secrets(&event);
        writer.append(std::slice::from_ref(&event)).unwrap();
        let mut stored = json!(reader.entry_at(seq).unwrap().unwrap());
        // Most types of event show only a part of the sandbox.
        stored["sandbox"] = json!(reader.header.sandbox);
        filler.assert_masked(&original, &stored);
        filler.assert_masked(&json!(event), &json!(redacted(event)));
    }
}

#[test]
fn exemptions_exist_and_cover_every_string_that_must_parse() {
    let (filler, _) = full_entry();
    for path in &filler.typed {
        assert!(EXEMPT.contains(&path.as_str()), "add {path} to EXEMPT");
    }
    for path in EXEMPT {
        assert!(
            filler.free.contains(*path) || filler.typed.contains(*path),
            "{path} is not a field"
        );
    }
}

#[test]
fn a_new_field_is_masked_as_text() {
    let event = Event::new(Time(0), Kind::ToolStart, event::Source::Mcp);
    let detail = |value: &str| json!({"tool": {"new": format!("PASSWORD={value}")}, "other": {"api_key": [value]}});
    let masked = Redactor::new()
        .scope(&event)
        .to_json("", &detail("hunter2"))
        .unwrap();
    assert_eq!(masked, detail(event::text::MASK));
}

/// The value with every string but the one at `kept`, counted in order, made harmless.
fn with_one_secret(value: &Value, kept: usize, count: &mut usize) -> Value {
    let mut text = |text: &str| {
        *count += 1;
        let word = if *count == kept {
            secret()
        } else {
            "word".into()
        };
        text.replace(&secret(), &word)
    };
    match value {
        Value::String(string) => json!(text(string)),
        Value::Array(items) => items
            .iter()
            .map(|it| with_one_secret(it, kept, count))
            .collect(),
        Value::Object(members) => {
            let keys: Vec<String> = members.keys().map(|key| text(key)).collect();
            let values = members.values().map(|it| with_one_secret(it, kept, count));
            keys.into_iter().zip(values).collect()
        }
        other => other.clone(),
    }
}

#[test]
fn text_is_masked_as_json_is_wherever_the_only_secret_stands() {
    let (_, mut full) = full_entry();
    // These always go through JSON, and would take the whole entry with them.
    full["tool"].as_object_mut().unwrap().remove("arguments");
    full["process"].as_object_mut().unwrap().remove("argv");
    let redactor = Redactor::new();
    let scope = redactor.scope(&Event::new(Time(0), Kind::Gap, event::Source::Mcp));
    let mut strings = 0;
    let harmless = with_one_secret(&full, 0, &mut strings);
    assert_eq!(
        super::clean_json::write(&scope, "", &harmless),
        Some(harmless.to_string())
    );
    for kept in 1..=strings {
        let entry = with_one_secret(&full, kept, &mut 0);
        let expected = scope.to_json("", &entry).unwrap().to_string();
        assert_eq!(scope.to_text("", &entry).unwrap(), expected);
    }
}
