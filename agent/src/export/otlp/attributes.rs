//! Turns the fields of events into attributes. Each gets its semantic-convention name if it has
//! one, and otherwise `sandtrail.` and its own name.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, any_value};
use serde::Serialize;
use serde_json::Value;

use crate::event::Process;
use crate::event::text::head;

/// In order, for a binary search.
const SEMANTIC_CONVENTIONS: &[(&str, &str)] = &[
    ("cause.call", "gen_ai.tool.call.id"),
    ("cause.tool", "gen_ai.tool.name"),
    ("dns.answers", "dns.answers"),
    ("dns.name", "dns.question.name"),
    ("error", "error.type"),
    ("exit.code", "process.exit.code"),
    ("file.mode", "file.mode"),
    ("file.path", "file.path"),
    (
        "inference.cache_read_tokens",
        "gen_ai.usage.cache_read.input_tokens",
    ),
    (
        "inference.cache_write_tokens",
        "gen_ai.usage.cache_creation.input_tokens",
    ),
    ("inference.id", "gen_ai.response.id"),
    ("inference.input_tokens", "gen_ai.usage.input_tokens"),
    ("inference.model", "gen_ai.response.model"),
    ("inference.output_tokens", "gen_ai.usage.output_tokens"),
    ("inference.provider", "gen_ai.provider.name"),
    ("net.address", "network.peer.address"),
    ("net.host", "server.address"),
    ("net.local_port", "network.local.port"),
    ("net.path", "network.peer.address"),
    ("net.port", "network.peer.port"),
    ("net.protocol", "network.transport"),
    ("process.argv", "process.command_args"),
    ("process.cwd", "process.working_directory"),
    ("process.exe", "process.executable.path"),
    ("process.inner_pid", "process.vpid"),
    ("process.pid", "process.pid"),
    ("process.uid", "process.real_user.id"),
    ("tool.arguments", "gen_ai.tool.call.arguments"),
    ("tool.call", "gen_ai.tool.call.id"),
    ("tool.name", "gen_ai.tool.name"),
];

/// The resource attributes of the host. The sandbox is not among them, or each sandbox would open
/// its own stream in Loki.
pub fn resource(
    host: &str,
    instance: &str,
    configured: &[(String, String)],
) -> BTreeMap<String, String> {
    let defaults = [
        ("service.name", "sandtrail"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", instance),
        ("host.name", host),
    ];
    defaults
        .into_iter()
        .map(|(key, value)| (key.into(), value.into()))
        .chain(configured.iter().cloned())
        .collect()
}

/// A provider's name in the GenAI conventions.
pub fn provider_name(provider: &str) -> &str {
    match provider {
        "gemini" | "google" => "gcp.gemini",
        "google-vertex" | "vertex" => "gcp.vertex_ai",
        "amazon-bedrock" | "bedrock" => "aws.bedrock",
        "azure" => "azure.ai.openai",
        "mistral" => "mistral_ai",
        "xai" => "x_ai",
        other => other,
    }
}

pub struct AttributeList {
    pub list: Vec<KeyValue>,
    pub is_truncated: bool,
    /// How many bytes of text one may hold.
    max: usize,
}

impl AttributeList {
    pub fn new(max: usize) -> AttributeList {
        AttributeList {
            list: Vec::new(),
            is_truncated: false,
            max,
        }
    }

    /// Adds one under a name that is given in full.
    pub fn put(&mut self, name: &str, value: impl Into<Value>) {
        self.push(name.to_owned(), value.into());
    }

    /// Adds a field of an event, or all the fields of one of its objects.
    pub fn add(&mut self, field: &str, value: &impl Serialize) {
        self.flatten(
            &mut field.to_owned(),
            serde_json::to_value(value).unwrap_or_default(),
        );
    }

    pub fn add_process(&mut self, process: &Process) {
        self.add("process", process);
        self.put("process.executable.name", process.name());
        self.put(
            "process.parent_pid",
            process.parent.map(|parent| parent.pid),
        );
    }

    fn flatten(&mut self, field: &mut String, value: Value) {
        let value = match value {
            arguments if field == "tool.arguments" => arguments.to_string().into(),
            Value::String(provider) if field == "inference.provider" => {
                provider_name(&provider).into()
            }
            Value::Object(members) => {
                let len = field.len();
                for (name, member) in members {
                    field.extend([if len == 0 { "" } else { "." }, &name]);
                    self.flatten(field, member);
                    field.truncate(len);
                }
                return;
            }
            value => value,
        };
        let conventional =
            SEMANTIC_CONVENTIONS.binary_search_by_key(&field.as_str(), |(ours, _)| ours);
        self.push(
            conventional.map_or_else(
                |_| ["sandtrail.", field].concat(),
                |at| SEMANTIC_CONVENTIONS[at].1.into(),
            ),
            value,
        );
    }

    /// The first value of a name wins: a finding has its tool both as its subject and its cause.
    fn push(&mut self, key: String, value: Value) {
        if !value.is_null() && !self.list.iter().any(|known| known.key == key) {
            let value = Some(self.convert(value, &mut { self.max }));
            self.list.push(KeyValue {
                key,
                value,
                ..Default::default()
            });
        }
    }

    /// `room` is how many more bytes of text the attribute may hold.
    fn convert(&mut self, value: Value, room: &mut usize) -> AnyValue {
        let value = match value {
            Value::Bool(flag) => any_value::Value::BoolValue(flag),
            Value::Number(number) => number.as_i64().map_or_else(
                || any_value::Value::DoubleValue(number.as_f64().unwrap_or_default()),
                any_value::Value::IntValue,
            ),
            Value::Array(items) => {
                let mut values = Vec::new();
                for item in items {
                    *room = room.saturating_sub(8);
                    if *room == 0 {
                        self.is_truncated = true;
                        break;
                    }
                    values.push(self.convert(item, room));
                }
                any_value::Value::ArrayValue(ArrayValue { values })
            }
            Value::String(mut text) => {
                let kept = head(&text, *room).len();
                self.is_truncated |= kept < text.len();
                *room -= kept;
                text.truncate(kept);
                any_value::Value::StringValue(text)
            }
            other => return self.convert(other.to_string().into(), room),
        };
        AnyValue { value: Some(value) }
    }
}

pub fn text(value: &str) -> AnyValue {
    AnyValue {
        value: Some(any_value::Value::StringValue(value.to_owned())),
    }
}

pub fn attribute(key: &str, value: &str) -> KeyValue {
    KeyValue {
        key: key.to_owned(),
        value: Some(text(value)),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_conventional_names_are_in_order() {
        assert!(super::SEMANTIC_CONVENTIONS.is_sorted());
    }
}
