//! Masks secrets on their way into the trail.
//!
//! A secret is found by [`detect`], or because it was learned from an earlier call or argv. Every
//! string of an event is masked unless [`fields`] exempts it.

mod bodies;
mod clean_json;
mod detect;
mod fields;
mod learned;
#[cfg(test)]
mod schema_tests;
mod scope;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

pub use self::bodies::{FileBodies, omit_file_bodies};
use self::learned::SecretMatcher;
pub use self::scope::MaskScope;
use crate::bounded_cache::BoundedCache;
use crate::event::text::MASK;
use crate::event::{Event, Sandbox};

/// A secret this long is unlikely to be anything else, so it is masked in the whole sandbox. A
/// shorter one may be a common word, so it is masked only in the events of its own call.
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
    by_call: BoundedCache<Arc<str>, SecretMatcher>,
    /// The short secrets that the user has typed, which any later call may use.
    prompt_secrets: VecDeque<String>,
    from_prompts: SecretMatcher,
}

impl Redactor {
    pub fn new() -> Redactor {
        Redactor {
            long_secrets: VecDeque::new(),
            sandbox_wide: SecretMatcher::default(),
            by_call: BoundedCache::new(256),
            prompt_secrets: VecDeque::new(),
            from_prompts: SecretMatcher::default(),
        }
    }

    /// Learns the secrets in a prompt, a call's arguments or an argv. Returns whether any of them is
    /// new and applies to the whole sandbox.
    pub fn learn(&mut self, event: &Event) -> bool {
        let secrets = find_secrets(event);
        if secrets.is_empty() {
            return false;
        }
        let (long_secrets, short): (Vec<_>, Vec<_>) = secrets
            .into_iter()
            .partition(|secret| secret.len() >= LONG_SECRET_LEN);
        if !short.is_empty()
            && let Some(tool) = &event.detail().tool
        {
            self.by_call
                .insert(tool.call.clone(), SecretMatcher::of(&short));
        } else if !short.is_empty() && event.detail().turn.is_some() {
            for secret in short {
                self.prompt_secrets.push_front(secret);
            }
            self.prompt_secrets.truncate(LEARNED_MAX);
            self.from_prompts = SecretMatcher::of(self.prompt_secrets.make_contiguous());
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
        let follows_prompt = !self.prompt_secrets.is_empty()
            && (event.calls().next().is_some() || event.detail().turn.is_some());
        MaskScope {
            sandbox_wide: &self.sandbox_wide,
            call_matchers: event
                .calls()
                .filter_map(|call| self.by_call.get(call))
                .chain(follows_prompt.then_some(&self.from_prompts))
                .collect(),
        }
    }
}

/// The secrets in a prompt, a call's arguments or a process's argv that are worth remembering.
fn find_secrets(event: &Event) -> Vec<String> {
    let mut found = Vec::new();
    let mut keep = |text: &str, ranges: Vec<Range<usize>>| {
        for range in ranges {
            if found.len() < LEARNED_MAX && should_learn(text, &range) {
                found.push(text[range].to_owned());
            }
        }
    };
    if let Some(prompt) = event
        .detail()
        .turn
        .as_ref()
        .and_then(|turn| turn.prompt.as_ref())
    {
        keep(prompt, detect::in_text(prompt));
    } else if let Some(tool) = &event.detail().tool
        && let Some(arguments) = &tool.arguments
    {
        detect::scan_json(&mut arguments.clone(), &mut |text, ranges| {
            keep(text, ranges)
        });
    } else if let Some(process) = &event.process
        && let Some(argv) = &process.argv
    {
        for (argument, ranges) in argv.iter().zip(detect::in_argv(argv)) {
            keep(argument, ranges);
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
        && !detect::is_placeholder(value)
        && (detect::is_opaque(value) || !is_loosely_labelled)
}

/// An event with its secrets masked, for storing outside a trail.
pub fn redacted(event: Event) -> Event {
    let masked = Redactor::new().scope(&event).to_text("", &event);
    // If masking leaves it unparsable, its contents are dropped, never kept unmasked.
    masked
        .and_then(|text| serde_json::from_str(&text))
        .unwrap_or_else(|_| Event::new(event.time, event.kind, event.source))
}

/// Masks the secrets in the lines of a file. One secret may span several lines.
pub fn mask_lines(lines: &[&str]) -> Vec<String> {
    let mut ranges = detect::in_text(&lines.join("\n"));
    ranges.sort_by_key(|range| range.start);
    let mut ranges = ranges.into_iter().peekable();
    let mut open = Vec::new();
    let mut start = 0;
    let mut masked = Vec::new();
    for line in lines {
        let end = start + line.len();
        open.retain(|range: &Range<usize>| range.end > start);
        open.extend(std::iter::from_fn(|| {
            ranges.next_if(|range| range.start <= end)
        }));
        let within = open
            .iter()
            .map(|range| range.start.max(start) - start..range.end.clamp(start, end) - start);
        masked.push(mask(line, within.collect()).into_owned());
        start = end + 1;
    }
    masked
}

/// A sandbox's description with its secrets masked.
pub fn sandbox(sandbox: &Sandbox) -> serde_json::Result<Sandbox> {
    let scope = MaskScope {
        sandbox_wide: &SecretMatcher::default(),
        call_matchers: Vec::new(),
    };
    serde_json::from_value(scope.to_json("sandbox", sandbox)?)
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
