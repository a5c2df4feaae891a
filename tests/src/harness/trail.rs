//! Asking about a trail's events. Whole lists are compared, so that a duplicate fails as a missing event does.

use std::path::Path;

use serde_json::Value;

pub struct Trail {
    pub events: Vec<Value>,
    work: String,
}

/// A field such as `file.path` as text; empty if it is absent.
pub fn text(event: &Value, field: &str) -> String {
    match field.split('.').fold(event, |value, name| &value[name]) {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

impl Trail {
    pub fn new(events: Vec<Value>, work: &Path) -> Trail {
        assert!(
            events
                .iter()
                .map(|event| event["seq"].as_u64().unwrap())
                .eq(1..=events.len() as u64),
            "seq has holes"
        );
        let mut of_kernel = events.iter().filter(|event| event["source"] == "kernel");
        assert_eq!(
            of_kernel.find(|event| event["cause"]["certainty"].is_null()),
            None
        );
        Trail {
            events,
            work: format!("{}/", work.display()),
        }
    }

    /// Events of a type, or of the types that start so.
    pub fn of(&self, kind: &str) -> Vec<&Value> {
        self.events
            .iter()
            .filter(|event| text(event, "type").starts_with(kind))
            .collect()
    }

    /// These fields of an event, with paths relative to the working folder. A flag that is set shows as its name.
    pub fn brief(&self, event: &Value, fields: &[&str]) -> String {
        let word = |field: &&str| match text(event, field) {
            flag if flag == "true" => field.rsplit('.').next().unwrap().to_owned(),
            flag if flag == "false" => String::new(),
            value => value.replace(&self.work, ""),
        };
        fields
            .iter()
            .map(word)
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub fn list(&self, kind: &str, fields: &[&str]) -> Vec<String> {
        self.of(kind)
            .into_iter()
            .map(|event| self.brief(event, fields))
            .collect()
    }

    /// The file events in the working folder.
    pub fn in_work(&self) -> Vec<&Value> {
        let is_inside = |event: &&Value| {
            ["file.path", "file.to"]
                .iter()
                .any(|field| text(event, field).starts_with(&self.work))
        };
        self.of("file.").into_iter().filter(is_inside).collect()
    }

    /// Everything that happened to files in the working folder since the act made the folder `go`, if it did.
    #[track_caller]
    pub fn files(&self) -> Vec<String> {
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
        assert_eq!(self.list("gap", &["gap.reason"]), [""; 0]);
        let lines: Vec<_> = self
            .in_work()
            .into_iter()
            .map(|event| self.brief(event, FIELDS).replace("file.", ""))
            .collect();
        lines
            .rsplit(|line| line.starts_with("mkdir go "))
            .next()
            .unwrap()
            .to_vec()
    }

    /// Every network event that is not routine, but for closes, whose order the kernel chooses.
    #[track_caller]
    pub fn network(&self) -> Vec<String> {
        assert_eq!(self.list("gap", &["gap.reason"]), [""; 0]);
        let brief = |event: &Value| {
            let port = if event["type"] == "net.accept" {
                "net.local_port"
            } else {
                "net.port"
            };
            self.brief(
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
        let mut events = self.of("net.");
        events.retain(|event| event["type"] != "net.close" && event["routine"].is_null());
        events.sort_by_key(|event| text(event, "time"));
        events.into_iter().map(brief).collect()
    }
}
