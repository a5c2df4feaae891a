//! Masks the parts of one event, by the rules in [`fields`].

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value};

use super::fields::{self, MaskRule};
use super::learned::SecretMatcher;
use super::{clean_json, detect, mask};
use crate::event::{Process, Proxy};

/// The learned secrets that apply to one event: the sandbox's, and those of the event's calls.
pub struct MaskScope<'a> {
    pub(super) sandbox_wide: &'a SecretMatcher,
    pub(super) call_matchers: Vec<&'a SecretMatcher>,
}

impl MaskScope<'_> {
    /// The masked JSON of the part of an event at `path`, which is empty for the top level.
    /// Going through JSON reaches every string, including those of fields that are added later.
    pub fn to_json(&self, path: &str, part: &impl Serialize) -> serde_json::Result<Value> {
        let mut json = serde_json::to_value(part)?;
        let mut buffer = String::with_capacity(64);
        buffer.push_str(path);
        self.mask_field(&mut buffer, &mut json);
        Ok(json)
    }

    /// The same as text. This is much faster where there is nothing to mask.
    pub fn to_text(&self, path: &str, part: &impl Serialize) -> serde_json::Result<String> {
        match clean_json::write(self, path, part) {
            Some(text) => Ok(text),
            None => serde_json::to_string(&self.to_json(path, part)?),
        }
    }

    /// Masks a path with the secrets of the event's own calls. Unlike that of [`MaskScope::name`],
    /// the result differs between events, and so cannot be cached by path.
    pub fn mask_call_secrets<'a>(&self, name: &'a str) -> Cow<'a, str> {
        if self.call_matchers.is_empty() {
            return name.into();
        }
        let ranges = self
            .call_matchers
            .iter()
            .flat_map(|matcher| matcher.in_name(name));
        mask(name, ranges.collect())
    }

    /// Masks a path with the token patterns and the sandbox's secrets.
    pub fn name<'a>(&self, name: &'a str) -> Cow<'a, str> {
        mask(
            name,
            [detect::in_name(name), self.sandbox_wide.in_name(name)].concat(),
        )
    }

    /// Processes are too frequent to go through JSON. Every field is named here instead, so that a
    /// new one does not compile until it is masked or exempted.
    pub fn process(&self, process: &Process) -> Process {
        let mut masked = process.clone();
        let Process {
            exe,
            argv,
            cwd,
            script,
            proxy,
            agent,
            command,
            // Exempt: see `fields::EXEMPT`.
            id: _,
            parent: _,
            env: _,
            seccomp: _,
            capabilities: _,
            // Not strings.
            pid: _,
            inner_pid: _,
            in_memory: _,
            wrapper: _,
            uid: _,
            euid: _,
            no_new_privs: _,
            truncated: _,
            escaped: _,
        } = &mut masked;
        for name in [exe, agent].into_iter().flatten() {
            if let Some(masked) = self.masked_name(name) {
                *name = masked.into();
            }
        }
        for path in [cwd, script].into_iter().flatten() {
            self.mask_name(path);
        }
        if let (Some(original), Some(argv)) = (&process.argv, argv) {
            for (argument, ranges) in argv.iter_mut().zip(detect::in_argv(original)) {
                self.mask_text(argument, ranges);
            }
        }
        if let Some(command) = command {
            let ranges = detect::in_text(command);
            self.mask_text(command, ranges);
        }
        if let Some(proxy) = proxy {
            self.mask_proxy(proxy);
        }
        masked
    }

    /// Copies the shared value only if it holds a secret.
    fn mask_proxy(&self, proxy: &mut Arc<Proxy>) {
        let Proxy { servers, except } = &**proxy;
        if servers
            .iter()
            .chain(except)
            .any(|name| self.masked_name(name).is_some())
        {
            let Proxy { servers, except } = Arc::make_mut(proxy);
            for name in servers.iter_mut().chain(except) {
                self.mask_name(name);
            }
        }
    }

    fn mask_field(&self, path: &mut String, value: &mut Value) {
        if matches!(value, Value::Null | Value::Bool(_) | Value::Number(_)) {
            return;
        }
        match fields::rule_for(path) {
            Some(MaskRule::Exempt) => {}
            Some(MaskRule::Name) => self.mask_names(value),
            Some(MaskRule::Arguments) => {
                detect::scan_json(value, &mut |text, ranges| self.mask_text(text, ranges))
            }
            None => self.mask_unlisted(path, value),
        }
    }

    fn mask_unlisted(&self, path: &mut String, value: &mut Value) {
        match value {
            Value::String(text) => {
                if let Cow::Owned(masked) = mask(text, self.secrets_in_field(path, text)) {
                    *text = masked;
                }
            }
            Value::Array(items) => {
                for item in items {
                    self.mask_field(path, item);
                }
            }
            Value::Object(members) => {
                let parent_len = path.len();
                for (key, member) in members.iter_mut() {
                    if parent_len > 0 {
                        path.push('.');
                    }
                    path.push_str(key);
                    self.mask_field(path, member);
                    path.truncate(parent_len);
                }
                self.mask_keys(members);
            }
            _ => {}
        }
    }

    fn mask_names(&self, value: &mut Value) {
        match value {
            Value::String(name) => self.mask_name(name),
            Value::Array(items) => {
                for item in items {
                    self.mask_names(item);
                }
            }
            Value::Object(members) => {
                for member in members.values_mut() {
                    self.mask_names(member);
                }
                self.mask_keys(members);
            }
            _ => {}
        }
    }

    /// The keys of a map, such as a sandbox's labels, are data too.
    fn mask_keys(&self, members: &mut Map<String, Value>) {
        if !members.keys().any(|key| self.key_has_secret(key)) {
            return;
        }
        for (mut key, member) in std::mem::take(members) {
            self.mask_name(&mut key);
            members.insert(key, member);
        }
    }

    pub(super) fn key_has_secret(&self, key: &str) -> bool {
        // Most keys are field names. Those are too short for a token, and have no digit.
        let is_field_name =
            key.len() <= 12 && key.bytes().all(|it| it.is_ascii_lowercase() || it == b'_');
        !is_field_name && self.masked_name(key).is_some()
    }

    /// The secrets in a field that has no rule.
    pub(super) fn secrets_in_field(&self, path: &str, text: &str) -> Vec<Range<usize>> {
        let mut ranges = detect::in_field(key_of(path), text);
        ranges.extend(self.matchers().flat_map(|matcher| matcher.in_text(text)));
        ranges
    }

    fn matchers(&self) -> impl Iterator<Item = &SecretMatcher> {
        self.call_matchers
            .iter()
            .copied()
            .chain([self.sandbox_wide])
    }

    /// `None` if the name holds no secret.
    pub(super) fn masked_name(&self, name: &str) -> Option<String> {
        let mut ranges = detect::in_name(name);
        ranges.extend(self.matchers().flat_map(|matcher| matcher.in_name(name)));
        match mask(name, ranges) {
            Cow::Borrowed(_) => None,
            Cow::Owned(masked) => Some(masked),
        }
    }

    fn mask_name(&self, name: &mut String) {
        if let Some(masked) = self.masked_name(name) {
            *name = masked;
        }
    }

    /// Masks `ranges`, and every learned secret.
    fn mask_text(&self, text: &mut String, mut ranges: Vec<Range<usize>>) {
        ranges.extend(self.matchers().flat_map(|matcher| matcher.in_text(text)));
        if let Cow::Owned(masked) = mask(text, ranges) {
            *text = masked;
        }
    }
}

/// A field's own name. The key of a map can hold dots, so only an object and a field are removed.
fn key_of(path: &str) -> &str {
    path.splitn(3, '.').last().unwrap_or(path)
}
