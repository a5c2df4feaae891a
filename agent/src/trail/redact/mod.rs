//! Masking secrets on their way into the trail.

mod learned;
mod patterns;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use self::learned::SecretMatcher;
use crate::event::text::MASK;
use crate::event::{Detail, Event, Process, Sandbox};
use crate::recent::Recent;

/// A secret this long is unlikely to be anything else, and is masked in the whole sandbox. A shorter one may be a
/// common word, and is masked only in what its own call does.
const LONG_SECRET_LEN: usize = 12;
/// A value shorter than this is masked where it is found, and not looked for elsewhere.
const LEARNED_LEN_MIN: usize = 4;
const LEARNED_LEN_MAX: usize = 8192;
/// How many secrets are remembered for the sandbox, and for each call.
const LEARNED_MAX: usize = 256;
const LEARNED_BYTES_MAX: usize = 32 * 1024;

pub struct Redactor {
    long_secrets: VecDeque<String>,
    sandbox_wide: SecretMatcher,
    by_call: Recent<Arc<str>, SecretMatcher>,
}

/// The secrets to mask in one event.
pub struct MaskScope<'a> {
    sandbox_wide: &'a SecretMatcher,
    call_matchers: Vec<&'a SecretMatcher>,
}

impl Redactor {
    pub fn new() -> Redactor {
        Redactor {
            long_secrets: VecDeque::new(),
            sandbox_wide: SecretMatcher::default(),
            by_call: Recent::new(256),
        }
    }

    /// Remembers the secrets in a call's arguments or in an argv. Returns whether the whole sandbox has new ones.
    pub fn learn(&mut self, event: &Event) -> bool {
        let (long_secrets, short): (Vec<_>, Vec<_>) = find_secrets(event)
            .into_iter()
            .partition(|secret| secret.len() >= LONG_SECRET_LEN);
        if !short.is_empty()
            && let Some(tool) = &event.detail().tool
        {
            self.by_call
                .insert(tool.call.clone(), SecretMatcher::of(&short));
        }

        let mut has_new_secrets = false;
        for secret in long_secrets {
            if !self.long_secrets.contains(&secret) {
                self.long_secrets.push_front(secret);
                has_new_secrets = true;
            }
        }
        if has_new_secrets {
            self.drop_oldest_secrets();
            self.sandbox_wide = SecretMatcher::of(self.long_secrets.make_contiguous());
        }
        has_new_secrets
    }

    fn drop_oldest_secrets(&mut self) {
        self.long_secrets.truncate(LEARNED_MAX);
        let mut bytes: usize = self.long_secrets.iter().map(String::len).sum();
        while bytes > LEARNED_BYTES_MAX
            && let Some(oldest) = self.long_secrets.pop_back()
        {
            bytes -= oldest.len();
        }
    }

    pub fn scope(&self, event: &Event) -> MaskScope<'_> {
        MaskScope {
            sandbox_wide: &self.sandbox_wide,
            call_matchers: event
                .calls()
                .filter_map(|call| self.by_call.get(call))
                .collect(),
        }
    }
}

impl MaskScope<'_> {
    /// A path or a host name with the secrets of the event's own call masked. This part cannot be cached by name.
    pub fn mask_call_secrets(&self, name: &Arc<str>) -> Arc<str> {
        match mask(
            name,
            self.call_matchers
                .iter()
                .flat_map(|known| known.in_name(name))
                .collect(),
        ) {
            Cow::Borrowed(_) => name.clone(),
            Cow::Owned(masked) => masked.into(),
        }
    }

    /// A path or a host name with the sandbox's secrets masked.
    pub fn name<'a>(&self, name: &'a str) -> Cow<'a, str> {
        mask(
            name,
            [patterns::tokens(name), self.sandbox_wide.in_name(name)].concat(),
        )
    }

    pub fn process(&self, process: &Process) -> Process {
        let mut masked = process.clone();
        masked.exe = process
            .exe
            .as_ref()
            .map(|exe| self.name(&self.mask_call_secrets(exe)).into());
        [&mut masked.cwd, &mut masked.script]
            .into_iter()
            .flatten()
            .for_each(|path| self.mask_name(path));
        if let (Some(argv), Some(masked)) = (&process.argv, &mut masked.argv) {
            for (index, argument) in masked.iter_mut().enumerate() {
                self.mask_text(argument, patterns::in_argument(argv, index));
            }
        }
        masked
    }

    pub fn detail(&self, detail: &Detail) -> Detail {
        let mut masked = detail.clone();
        if let Some(tool) = &mut masked.tool {
            if let Some(arguments) = &mut tool.arguments {
                scan_json(arguments, false, &mut |text, ranges| {
                    self.mask_text(text, ranges)
                });
            }
            // A schema names passwords and tokens without holding any.
            for part in tool.annotations.iter_mut().chain(&mut tool.definition) {
                scan_json(part, false, &mut |text, _| self.mask_name(text));
            }
            if let Some(text) = &mut tool.description {
                self.mask_name(text);
            }
        }
        let of_net = masked
            .net
            .iter_mut()
            .flat_map(|net| net.host.iter_mut().chain(&mut net.path));
        let of_dns = masked
            .dns
            .iter_mut()
            .flat_map(|dns| dns.answers.iter_mut().flatten().chain([&mut dns.name]));
        let of_gap = masked.gap.iter_mut().flat_map(|gap| &mut gap.log);
        let of_finding = masked
            .finding
            .iter_mut()
            .map(|finding| &mut finding.summary);
        of_net
            .chain(of_dns)
            .chain(of_gap)
            .chain(of_finding)
            .for_each(|name| self.mask_name(name));
        let of_policy = masked
            .policy
            .iter_mut()
            .flat_map(|it| [&mut it.reason, &mut it.url, &mut it.program])
            .flatten();
        let of_log = masked.log.iter_mut().flat_map(|log| &mut log.message);
        let of_health = masked
            .health
            .iter_mut()
            .flat_map(|health| &mut health.reason);
        // A provider may be a URL.
        let of_inference = masked.inference.iter_mut().flat_map(|it| {
            it.provider
                .iter_mut()
                .filter(|name| name.contains(':'))
                .chain(&mut it.prompt)
                .chain(&mut it.reply)
                .chain(&mut it.error)
        });
        for text in of_policy.chain(of_log).chain(of_health).chain(of_inference) {
            self.mask_text(text, patterns::in_text(text));
        }
        masked
    }

    fn mask_name(&self, name: &mut String) {
        let learned = self
            .call_matchers
            .iter()
            .chain([&self.sandbox_wide])
            .flat_map(|known| known.in_name(name));
        *name = mask(name, learned.chain(patterns::tokens(name)).collect()).into_owned();
    }

    fn mask_text(&self, text: &mut String, mut ranges: Vec<Range<usize>>) {
        ranges.extend(
            self.call_matchers
                .iter()
                .chain([&self.sandbox_wide])
                .flat_map(|known| known.in_text(text)),
        );
        if let Cow::Owned(masked) = mask(text, ranges) {
            *text = masked;
        }
    }
}

/// The secrets in a call's arguments, or else in a process's argv, that are worth remembering.
fn find_secrets(event: &Event) -> Vec<String> {
    let mut found = Vec::new();
    let mut keep = |text: &str, ranges: Vec<Range<usize>>| {
        for range in ranges {
            if found.len() < LEARNED_MAX && should_learn(text, &range) {
                found.push(text[range].to_owned());
            }
        }
    };
    if let Some(tool) = &event.detail().tool
        && let Some(arguments) = &tool.arguments
    {
        scan_json(&mut arguments.clone(), false, &mut |text, ranges| {
            keep(text, ranges)
        });
    } else if let Some(process) = &event.process
        && let Some(argv) = &process.argv
    {
        for (index, argument) in argv.iter().enumerate() {
            keep(argument, patterns::in_argument(argv, index));
        }
    }
    found
}

/// Whether a masked value should be looked for elsewhere too.
fn should_learn(text: &str, range: &Range<usize>) -> bool {
    let value = &text[range.clone()];
    let before = text[..range.start].trim_end_matches(['"', '\'', '\\']);
    // Prose and source code are full of `name: word` and `name = word`.
    let is_loosely_labelled = before.ends_with(": ") || before.ends_with("= ");
    // If paths were followed, a call could hide one from the trail by calling it a password.
    (LEARNED_LEN_MIN..=LEARNED_LEN_MAX).contains(&value.len())
        && !value.starts_with(['/', '~', '.'])
        && !patterns::is_keyword(value)
        && (patterns::is_opaque(value) || !is_loosely_labelled)
}

/// A call's event with its secrets masked, for a file that is no trail.
pub fn redacted(event: Event) -> Event {
    Event {
        detail: Some(Box::new(
            Redactor::new().scope(&event).detail(event.detail()),
        )),
        ..event
    }
}

/// A sandbox's description, with the secrets in its labels masked.
pub fn sandbox(sandbox: &Sandbox) -> Sandbox {
    let mut masked = sandbox.clone();
    for (name, value) in &mut masked.labels {
        let secrets = if patterns::is_secret_name(name) {
            patterns::in_secret_value(value)
        } else {
            patterns::in_text(value)
        };
        *value = mask(value, secrets).into_owned();
    }
    masked
}

/// Visits each string, keys included, with the secrets that the patterns or its key show it to hold.
fn scan_json(
    value: &mut Value,
    is_secret: bool,
    visit: &mut impl FnMut(&mut String, Vec<Range<usize>>),
) {
    match value {
        Value::Number(number) if is_secret => {
            *value = Value::String(number.to_string());
            scan_json(value, true, visit);
        }
        Value::String(text) if is_secret => visit(text, patterns::in_secret_value(text)),
        Value::String(text) => visit(text, patterns::in_text(text)),
        Value::Array(items) => {
            // A list of strings may be an argv, where a flag marks the next item.
            let argv: Option<Vec<String>> = items
                .iter()
                .map(|item| item.as_str().map(str::to_owned))
                .collect();
            for (index, item) in items.iter_mut().enumerate() {
                match (item, &argv) {
                    (Value::String(text), Some(argv)) if !is_secret => {
                        visit(text, patterns::in_argument(argv, index))
                    }
                    (item, _) => scan_json(item, is_secret, visit),
                }
            }
        }
        Value::Object(members) => {
            // Headers and variables are often listed as `{"name": …, "value": …}`.
            let label = ["name", "key"]
                .iter()
                .find_map(|key| members.get(*key)?.as_str());
            let is_labelled_secret = label.is_some_and(patterns::is_secret_name);
            for (mut key, mut member) in std::mem::take(members) {
                let is_secret = patterns::is_secret_name(&key)
                    || (is_secret && !patterns::is_secret_metadata(&key))
                    || (key == "value" && is_labelled_secret);
                scan_json(&mut member, is_secret, visit);
                let tokens = patterns::tokens(&key);
                visit(&mut key, tokens);
                members.insert(key, member);
            }
        }
        _ => {}
    }
}

fn mask(text: &str, mut ranges: Vec<Range<usize>>) -> Cow<'_, str> {
    ranges.retain(|range| !range.is_empty());
    if ranges.is_empty() {
        return Cow::Borrowed(text);
    }
    ranges.sort_by_key(|range| range.start);
    let (mut masked, mut copied) = (String::new(), 0);
    for range in ranges {
        if range.start >= copied {
            masked.push_str(&text[copied..range.start]);
            masked.push_str(MASK);
        }
        copied = copied.max(range.end);
    }
    Cow::Owned(masked + &text[copied..])
}
