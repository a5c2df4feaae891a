//! The commands, paths and hosts that a call's arguments name.

use std::collections::BTreeSet;

use serde_json::Value;
use url::Url;

/// How many paths, and how many hosts, are taken from one call.
const TARGETS_MAX: usize = 256;
/// Anything longer is no path.
const TARGET_LEN_MAX: usize = 4096;
const COMMAND_KEYS: &[&str] = &["command", "cmd", "script", "code", "argv"];
const PATH_KEY_PARTS: &[&str] = &["path", "file", "dir", "folder", "cwd"];
const HOST_KEY_PARTS: &[&str] = &["host", "domain", "address"];
/// How the lines that name a file begin, in the patch format that OpenAI's models write.
const PATCH_LINE_STARTS: &[&str] = &[
    "*** Add File: ",
    "*** Update File: ",
    "*** Delete File: ",
    "*** Move to: ",
];

#[derive(Clone, Debug, Default)]
pub struct Targets {
    /// As the call gave them, so some are relative.
    pub paths: BTreeSet<String>,
    pub hosts: BTreeSet<String>,
    /// There were more than can be kept.
    pub is_truncated: bool,
    has_command: bool,
    has_patch: bool,
}

/// The arguments that may be a command, each a string or a list of words.
pub fn commands(arguments: &Value) -> impl Iterator<Item = &Value> {
    let given = COMMAND_KEYS.iter().filter_map(|key| arguments.get(key));
    given.filter(|command| match command {
        Value::String(script) => !script.trim().is_empty(),
        Value::Array(words) => !words.is_empty() && words.iter().all(Value::is_string),
        _ => false,
    })
}

impl Targets {
    /// Adds what one report of the call names.
    pub fn add(&mut self, arguments: &Value) {
        self.has_command |= commands(arguments).next().is_some();
        self.add_value("", arguments);
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.hosts.is_empty()
    }

    /// Whether the agent may do the call's work in its own process. An agent can apply a patch
    /// itself, though the call has the form of a command.
    pub fn may_run_in_agent(&self) -> bool {
        !self.has_command || self.has_patch
    }

    /// `key` is the one that the value, or its list, is under.
    fn add_value(&mut self, key: &str, value: &Value) {
        match value {
            Value::String(text) => {
                self.add_patch(text);
                self.add_text(&key.to_ascii_lowercase(), text);
            }
            Value::Array(items) => {
                for item in items {
                    self.add_value(key, item);
                }
            }
            Value::Object(members) => {
                for (key, member) in members {
                    self.add_value(key, member);
                }
            }
            _ => {}
        }
    }

    fn add_patch(&mut self, text: &str) {
        let Some((_, patch)) = text.split_once("*** Begin Patch") else {
            return;
        };
        // In a script, the patch is a string whose line breaks are escaped.
        for line in patch.lines().flat_map(|line| line.split("\\n")) {
            if let Some(path) = PATCH_LINE_STARTS
                .iter()
                .find_map(|start| line.strip_prefix(start))
            {
                self.has_patch = true;
                self.add_path(path.trim());
            }
        }
    }

    fn add_text(&mut self, key: &str, text: &str) {
        if text.len() > TARGET_LEN_MAX || text.contains('\n') {
            return;
        }
        let key_has = |parts: &[&str]| parts.iter().any(|part| key.contains(part));
        if text.contains("://")
            && let Ok(url) = Url::parse(text)
        {
            self.add_url(&url);
        } else if text.starts_with('/') || key_has(PATH_KEY_PARTS) {
            self.add_path(text);
        } else if key_has(HOST_KEY_PARTS) {
            self.add_host(&text.to_ascii_lowercase());
        }
    }

    fn add_url(&mut self, url: &Url) {
        if url.scheme() != "file" {
            self.add_host(
                url.host_str()
                    .unwrap_or_default()
                    .trim_matches(['[', ']', '.']),
            );
        } else if let Ok(path) = url.to_file_path() {
            self.add_path(&path.to_string_lossy());
        }
    }

    fn add_path(&mut self, path: &str) {
        self.is_truncated |= !insert_bounded(&mut self.paths, path);
    }

    fn add_host(&mut self, host: &str) {
        self.is_truncated |= !insert_bounded(&mut self.hosts, host);
    }
}

/// Returns `false` if there was no room for it.
fn insert_bounded(targets: &mut BTreeSet<String>, target: &str) -> bool {
    if target.is_empty() || target.len() > TARGET_LEN_MAX || targets.contains(target) {
        return true;
    }
    targets.len() < TARGETS_MAX && targets.insert(target.to_owned())
}
