//! What the transcripts of Gemini CLI, Qwen Code, Pi and Copilot CLI are read with.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ParseOutput, ParsedLine};
use crate::event::text::head;
use crate::event::{Inference, Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::Claim;
use crate::source::json::LazyObject;

const NAME_MAX: usize = 256;
const RECENT_MAX: usize = 1024;
/// The digits of a Unix time in milliseconds.
const TIME_DIGITS: usize = 13;

pub const INCOMPLETE_CALL: ParsedLine = ParsedLine::Broken("a call in it has no id or no name");
pub const NO_MESSAGE: ParsedLine = ParsedLine::Broken("its message is missing");

/// Fingerprints of the latest things that a parser has met. To forget one loses nothing: a claim
/// is then made twice, or with a later time.
#[derive(Default, Serialize, Deserialize)]
pub struct RecentKeys(VecDeque<u64>);

impl RecentKeys {
    /// Returns whether it is new.
    pub fn insert(&mut self, parts: &[&str]) -> bool {
        let key = key_of(parts);
        if self.0.contains(&key) {
            return false;
        }
        if self.0.len() >= RECENT_MAX {
            self.0.pop_front();
        }
        self.0.push_back(key);
        true
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, parts: &[&str]) -> bool {
        let (key, before) = (key_of(parts), self.0.len());
        self.0.retain(|known| *known != key);
        self.0.len() < before
    }
}

pub fn key_of(parts: &[&str]) -> u64 {
    let parts: Vec<&[u8]> = parts.iter().map(|part| part.as_bytes()).collect();
    fingerprint(&parts)
}

/// A reply's usage, which may be written before its calls are.
#[derive(Serialize, Deserialize)]
pub struct LoggedReply {
    pub time: Time,
    pub inference: Inference,
}

impl LoggedReply {
    pub fn into_claim(self, source: Source) -> Claim {
        Claim::inference(self.time, Kind::InferenceEnd, source, self.inference)
    }

    /// Links this reply and a call that it asked for to each other.
    pub fn add_call(&mut self, call: &mut Tool) {
        call.inference = Some(self.inference.id.clone());
        self.inference.calls.push(call.call.clone());
    }
}

/// An id or a name that is short enough to keep in a parser's state.
pub fn name_in(object: &LazyObject, key: &str) -> Option<String> {
    let name = object.text(key).filter(|name| !name.is_empty())?;
    Some(head(&name, NAME_MAX).to_owned())
}

/// The sum of those of these counts that are given.
pub fn sum_of(usage: &LazyObject, keys: &[&str]) -> Option<u64> {
    let counts = keys.iter().filter_map(|key| usage.count(key));
    counts.reduce(u64::saturating_add)
}

/// The objects in an array, with a gap if there are too many.
pub fn items<'a>(object: &LazyObject<'a>, key: &str, out: &mut ParseOutput) -> Vec<LazyObject<'a>> {
    let (items, skipped) = object.objects_and_skipped(key);
    if skipped > 0 {
        let problem = "a message has too many blocks, so its first ones were not read";
        out.report_overflow(skipped, problem, object.raw(key).unwrap_or_default());
    }
    items
}

/// The texts of a member that is either a string or a list of parts, without the model's thoughts.
pub fn texts(object: &LazyObject, key: &str) -> Vec<String> {
    if let Some(text) = object.value(key).as_ref().and_then(|it| it.as_str()) {
        return vec![text.to_owned()];
    }
    let parts = object.objects(key);
    let visible = parts
        .iter()
        .filter(|part| part.get("thought") != Some(true));
    // `value` mends half of a surrogate pair, which JavaScript writes when it cuts a string.
    let text_of = |part: &LazyObject| Some(part.value("text")?.as_str()?.to_owned());
    visible.filter_map(text_of).collect()
}

/// The same as one text, unless that is blank.
pub fn visible_text(object: &LazyObject, key: &str) -> Option<String> {
    Some(texts(object, key).join("\n")).filter(|text| !text.trim().is_empty())
}

/// A call, from an object with these keys for its id and its arguments.
pub fn call_in(object: &LazyObject, id_key: &str, arguments_key: &str) -> Option<Tool> {
    let text = |key: &str| object.text(key).filter(|text| !text.is_empty());
    Some(Tool {
        call: text(id_key)?.into(),
        name: text("name").or(text("toolName"))?.into(),
        arguments: object.value(arguments_key),
        ..Tool::default()
    })
}

pub fn start_claim(time: Time, source: Source, call: Tool) -> Claim {
    // A proxy cannot know an id that the agent made up, so the two are compared by arguments. That
    // would keep the call apart from a tap's report, which matters more for a server's tool.
    let is_private = has_made_up_id(&call) && call.server.is_none();
    Claim {
        id_scheme: is_private.then_some(0),
        ..Claim::tool(time, Kind::ToolStart, source, call)
    }
}

pub fn end_claim(time: Time, source: Source, call: Arc<str>, status: Status) -> Claim {
    let tool = Tool {
        call,
        status: Some(status),
        ..Tool::default()
    };
    Claim::tool(time, Kind::ToolEnd, source, tool)
}

/// Gemini's API may give a call no id. Agents then make one from the time, as in `ls_TIME_0`.
fn has_made_up_id(call: &Tool) -> bool {
    let mut words = call.call.rsplit('_');
    let is_number = |word: &str| word.parse::<u64>().is_ok();
    words.next().is_some_and(is_number)
        && words
            .next()
            .is_some_and(|time| time.len() == TIME_DIGITS && is_number(time))
}

/// The fingerprint of the task that a call gives to a subagent.
pub fn task_of(call: &Tool) -> Option<u64> {
    Some(key_of(&[call
        .arguments
        .as_ref()?
        .get("prompt")?
        .as_str()?]))
}

pub fn set_session(claims: &mut [Claim], session: Option<&str>) {
    for claim in claims {
        claim.address.session = session.map(Into::into);
    }
}

#[cfg(test)]
pub mod tests;
