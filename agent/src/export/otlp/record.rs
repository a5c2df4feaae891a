//! An event as a log record. A field has its semantic-convention name where there is one, else `sandtrail.` and its own.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, any_value};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;
use serde_json::Value;

use crate::event::text::head;
use crate::event::{Entry, Kind};
use crate::view;

const CONVENTIONAL: &[(&str, &str)] = &[
    ("cause.call", "gen_ai.tool.call.id"),
    ("cause.tool", "gen_ai.tool.name"),
    ("dns.answers", "dns.answers"),
    ("dns.name", "dns.question.name"),
    ("error", "error.type"),
    ("exit.code", "process.exit.code"),
    ("file.mode", "file.mode"),
    ("file.path", "file.path"),
    ("inference.cache_read_tokens", "gen_ai.usage.cache_read.input_tokens"),
    ("inference.cache_write_tokens", "gen_ai.usage.cache_creation.input_tokens"),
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

/// Loki refuses a record whose attributes pass 64 KB, so a long argv or long arguments are cut to this.
const ATTRIBUTE_MAX: usize = 16 * 1024;
const BODY_MAX: usize = 1024;

/// What is the same for the whole host. A sandbox is not part of it, or each would open a stream of its own in Loki.
pub fn resource(entry: &Entry, configured: &[(String, String)]) -> Resource {
    let host = &*entry.host;
    let version = env!("CARGO_PKG_VERSION");
    let defaults = [
        ("service.name", "sandtrail"),
        ("service.version", version),
        ("service.instance.id", host),
        ("host.name", host),
    ];
    let pairs: BTreeMap<&str, &str> =
        defaults.into_iter().chain(configured.iter().map(|(key, value)| (&**key, &**value))).collect();
    Resource {
        attributes: pairs.into_iter().map(|(key, value)| attribute(key, text(value))).collect(),
        ..Default::default()
    }
}

pub fn log_record(entry: &Entry) -> LogRecord {
    let event = &entry.event;
    let mut fields = Fields { kind: event.kind, attributes: Vec::new(), is_cut: false };
    fields.add("", &serde_json::to_value(entry).unwrap_or_default());
    let Fields { mut attributes, is_cut, .. } = fields;
    attributes.push(attribute("log.record.uid", text(&format!("{}-{}", entry.sandbox.id, entry.seq))));
    if let Some(process) = &event.process {
        attributes.extend(process.name().map(|name| attribute("process.executable.name", text(name))));
        attributes.extend(
            process.parent.map(|parent| attribute("process.parent_pid", any_value::Value::IntValue(parent.pid.into()))),
        );
    }
    attributes.extend(is_cut.then(|| attribute("sandtrail.truncated", any_value::Value::BoolValue(true))));

    let is_trouble = event.kind == Kind::Gap || (event.error.is_some() && !event.routine);
    let (severity, severity_text) =
        if is_trouble { (SeverityNumber::Warn, "WARN") } else { (SeverityNumber::Info, "INFO") };
    LogRecord {
        time_unix_nano: event.time.0 as u64,
        observed_time_unix_nano: event.time.0 as u64,
        severity_number: severity.into(),
        severity_text: severity_text.into(),
        event_name: format!("sandtrail.{}", event.kind.name()),
        body: Some(AnyValue { value: Some(text(head(&view::sentence(event), BODY_MAX))) }),
        attributes,
        ..Default::default()
    }
}

struct Fields {
    kind: Kind,
    attributes: Vec<KeyValue>,
    is_cut: bool,
}

impl Fields {
    fn add(&mut self, field: &str, value: &Value) {
        let value = match value {
            _ if matches!(field, "time" | "host") => return,
            Value::Object(members) if field != "tool.arguments" => {
                let dot = if field.is_empty() { "" } else { "." };
                return members.iter().for_each(|(name, member)| self.add(&format!("{field}{dot}{name}"), member));
            }
            _ if field == "tool.arguments" => self.convert(&value.to_string().into(), &mut { ATTRIBUTE_MAX }),
            _ => self.convert(value, &mut { ATTRIBUTE_MAX }),
        };
        let name = match CONVENTIONAL.iter().find(|(ours, _)| *ours == field) {
            Some((_, name)) if self.kind == Kind::NetListen => name.replace("peer", "local"),
            Some((_, name)) => (*name).to_owned(),
            None => format!("sandtrail.{field}"),
        };
        self.attributes.push(attribute(&name, value));
    }

    /// `room` is how many more bytes of text the attribute may hold.
    fn convert(&mut self, value: &Value, room: &mut usize) -> any_value::Value {
        match value {
            Value::Bool(flag) => any_value::Value::BoolValue(*flag),
            Value::Number(number) => number.as_i64().map_or_else(
                || any_value::Value::DoubleValue(number.as_f64().unwrap_or_default()),
                any_value::Value::IntValue,
            ),
            Value::Array(items) => {
                let mut values = Vec::new();
                for item in items {
                    *room = room.saturating_sub(8);
                    if *room == 0 {
                        self.is_cut = true;
                        break;
                    }
                    values.push(AnyValue { value: Some(self.convert(item, room)) });
                }
                any_value::Value::ArrayValue(ArrayValue { values })
            }
            Value::String(whole) => {
                let kept = head(whole, *room);
                self.is_cut |= kept.len() < whole.len();
                *room -= kept.len();
                text(kept)
            }
            other => self.convert(&other.to_string().into(), room),
        }
    }
}

fn text(value: &str) -> any_value::Value {
    any_value::Value::StringValue(value.to_owned())
}

fn attribute(key: &str, value: any_value::Value) -> KeyValue {
    KeyValue { key: key.to_owned(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}
