//! Queries on a trail's events. Tests compare whole lists, so a duplicate fails like a missing
//! event.

use std::path::Path;

use serde_json::Value;

pub struct Trail {
    pub events: Vec<Value>,
    work_dir: String,
}

/// A field such as `file.path` as text; empty if it is absent.
pub fn field_text(event: &Value, field: &str) -> String {
    match field.split('.').fold(event, |value, name| &value[name]) {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

impl Trail {
    pub fn new(events: Vec<Value>, work_dir: &Path) -> Trail {
        assert!(
            events
                .iter()
                .map(|event| event["seq"].as_u64().unwrap())
                .eq(1..=events.len() as u64),
            "seq has holes"
        );
        let mut kernel_events = events.iter().filter(|event| event["source"] == "kernel");
        assert_eq!(
            kernel_events.find(|event| event["cause"]["certainty"].is_null()),
            None
        );
        Trail {
            events,
            work_dir: format!("{}/", work_dir.display()),
        }
    }

    /// Events of a type, or of all types with this prefix.
    pub fn of_type(&self, kind: &str) -> Vec<&Value> {
        self.events
            .iter()
            .filter(|event| field_text(event, "type").starts_with(kind))
            .collect()
    }

    /// These fields of an event, with paths relative to the working folder. A flag that is set
    /// shows as its name.
    pub fn summarize(&self, event: &Value, fields: &[&str]) -> String {
        let format_field = |field: &&str| match field_text(event, field) {
            flag if flag == "true" => field.rsplit('.').next().unwrap().to_owned(),
            flag if flag == "false" => String::new(),
            value => value.replace(&self.work_dir, ""),
        };
        fields
            .iter()
            .map(format_field)
            .filter(|format_field| !format_field.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// One summary for each event whose type starts with `kind`.
    pub fn summaries(&self, kind: &str, fields: &[&str]) -> Vec<String> {
        self.of_type(kind)
            .into_iter()
            .map(|event| self.summarize(event, fields))
            .collect()
    }

    /// The file events in the working folder.
    pub fn work_dir_events(&self) -> Vec<&Value> {
        let is_inside = |event: &&Value| {
            ["file.path", "file.to"]
                .iter()
                .any(|field| field_text(event, field).starts_with(&self.work_dir))
        };
        self.of_type("file.")
            .into_iter()
            .filter(is_inside)
            .collect()
    }

    /// The calls that the changes to a file in the working folder name, each once. A change that
    /// names no one call shows as its whole cause.
    pub fn writers(&self, name: &str) -> Vec<String> {
        let path = format!("{}{name}", self.work_dir);
        let mut writers = Vec::new();
        for event in self.of_type("file.") {
            let file = &event["file"];
            if (file["path"] == path || file["to"] == path) && file["access"] != "read" {
                let call = event["cause"]["call"].as_str();
                writers.push(call.map_or_else(|| event["cause"].to_string(), str::to_owned));
            }
        }
        writers.dedup();
        writers
    }

    /// Everything that happened to files in the working folder since the action made the folder
    /// `go`, if it did.
    #[track_caller]
    pub fn file_summaries(&self) -> Vec<String> {
        const FIELDS: &[&str] = &[
            "type",
            "file.path",
            "file.to",
            "file.access",
            "file.created",
            "file.symbolic",
            "file.exchanged",
            "file.mode",
            "file.owner.uid",
            "file.owner.gid",
            "error",
        ];
        assert_eq!(self.summaries("gap", &["gap.reason"]), [""; 0]);
        let lines: Vec<_> = self
            .work_dir_events()
            .into_iter()
            .map(|event| self.summarize(event, FIELDS).replace("file.", ""))
            .collect();
        lines
            .rsplit(|line| line.starts_with("mkdir go "))
            .next()
            .unwrap()
            .to_vec()
    }

    /// Every network event that is not routine, but for closes, whose order the kernel chooses.
    #[track_caller]
    pub fn network_summaries(&self) -> Vec<String> {
        assert_eq!(self.summaries("gap", &["gap.reason"]), [""; 0]);
        let brief = |event: &Value| {
            let port = if event["type"] == "net.accept" {
                "net.local_port"
            } else {
                "net.port"
            };
            self.summarize(
                event,
                &[
                    "type",
                    "net.protocol",
                    "net.address",
                    port,
                    "net.path",
                    "net.host",
                    "error",
                ],
            )
            .replace("net.", "")
        };
        let mut events = self.of_type("net.");
        events.retain(|event| event["type"] != "net.close" && event["routine"].is_null());
        events.sort_by_key(|event| field_text(event, "time"));
        events.into_iter().map(brief).collect()
    }
}
