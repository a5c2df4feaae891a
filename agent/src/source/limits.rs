//! The size limits on a claim's fields.

use std::sync::Arc;

use super::{Claim, arguments};
use crate::event::text::head;
use crate::event::{Inference, Policy, Tool, TraceParent};
use crate::hash::fingerprint;

/// The longest allowed length of an id, a tool, a server, a model or a rule.
pub(super) const NAME_MAX: usize = 128;
/// The longest allowed length of a message, a reason, a path or a URL.
const TEXT_MAX: usize = 4096;
/// How much of a prompt or a preamble is searched for secrets. Less of it is stored.
pub(super) const TURN_TEXT_MAX: usize = 64 * 1024;
const CALLS_MAX: usize = 256;
const DESCRIPTION_MAX: usize = 64 * 1024;
const DEFINITION_MAX: usize = 128 * 1024;

impl Claim {
    /// Truncates every field to its limit, and flags the object that lost something.
    pub fn truncate(&mut self) {
        let Some(detail) = &mut self.event.detail else {
            return;
        };
        let mut is_cut = false;
        if let Some(inference) = &mut detail.inference {
            is_cut |= truncate_inference(inference);
        }
        if let Some(policy) = &mut detail.policy {
            is_cut |= truncate_policy(policy);
        }
        if let Some(net) = &mut detail.net {
            is_cut |= truncate_optional(&mut net.host, 2 * NAME_MAX);
        }
        if let Some(health) = &mut detail.health {
            is_cut |= truncate_optional(&mut health.reason, TEXT_MAX);
            is_cut |= truncate(&mut health.part, TEXT_MAX);
        }
        if let Some(log) = &mut detail.log {
            is_cut |= truncate_optional(&mut log.class, NAME_MAX);
            is_cut |= truncate(&mut log.id, NAME_MAX);
            is_cut |= truncate_optional(&mut log.message, TEXT_MAX);
            log.truncated |= is_cut;
        }
        if let Some(turn) = &mut detail.turn {
            turn.truncated |= truncate_optional(&mut turn.prompt, TURN_TEXT_MAX);
        }
        if let Some(tool) = &mut detail.tool {
            // It is flagged when it is cut again to be stored.
            truncate_optional(&mut tool.preamble, TURN_TEXT_MAX);
            tool.truncated |= truncate_tool(tool);
        }
    }
}

// Each function below returns whether it removed any text.

fn truncate_inference(inference: &mut Inference) -> bool {
    let mut is_cut = truncate(&mut inference.id, NAME_MAX);
    for name in [
        &mut inference.model,
        &mut inference.provider,
        &mut inference.response_id,
        &mut inference.host,
        &mut inference.error,
    ] {
        is_cut |= truncate_optional(name, NAME_MAX);
    }
    inference
        .traceparent
        .take_if(|header| TraceParent::parse(header).is_none());
    is_cut |= inference.calls.len() > CALLS_MAX;
    inference.calls.truncate(CALLS_MAX);
    for call in &mut inference.calls {
        shorten(call);
    }
    inference.truncated |= is_cut;
    is_cut
}

fn truncate_policy(policy: &mut Policy) -> bool {
    let mut is_cut = false;
    for name in [&mut policy.rule, &mut policy.engine, &mut policy.method] {
        is_cut |= truncate_optional(name, NAME_MAX);
    }
    for text in [&mut policy.reason, &mut policy.program, &mut policy.url] {
        is_cut |= truncate_optional(text, TEXT_MAX);
    }
    is_cut
}

fn truncate_tool(tool: &mut Tool) -> bool {
    let mut is_cut = shorten(&mut tool.call);
    is_cut |= shorten(&mut tool.name);
    for id in tool.parent.iter_mut().chain(&mut tool.alias) {
        is_cut |= shorten(id);
    }
    for name in [&mut tool.server, &mut tool.inference, &mut tool.digest] {
        is_cut |= truncate_optional(name, NAME_MAX);
    }
    is_cut |= truncate_optional(&mut tool.description, DESCRIPTION_MAX);
    tool.traceparent
        .take_if(|header| TraceParent::parse(header).is_none());
    is_cut |= arguments::truncate(&mut tool.arguments);
    // All of a definition must fit in one message.
    for part in [&mut tool.annotations, &mut tool.definition] {
        is_cut |= arguments::truncate_to(part, DEFINITION_MAX);
    }
    is_cut
}

fn truncate(text: &mut String, limit: usize) -> bool {
    let is_long = text.len() > limit;
    text.truncate(head(text, limit).len());
    is_long
}

fn truncate_optional(text: &mut Option<String>, limit: usize) -> bool {
    text.as_mut().is_some_and(|text| truncate(text, limit))
}

/// Replaces the end of a long name with a hash, so that different names stay different.
fn shorten(name: &mut Arc<str>) -> bool {
    let is_long = name.len() > NAME_MAX;
    if is_long {
        *name = format!(
            "{}~{:016x}",
            head(name, NAME_MAX - 17),
            fingerprint(&[name.as_bytes()])
        )
        .into();
    }
    is_long
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Kind, Source, Time};

    #[test]
    fn a_cut_list_of_calls_is_flagged() {
        for count in [CALLS_MAX, CALLS_MAX + 1] {
            let inference = Inference {
                calls: vec!["call".into(); count],
                ..Inference::default()
            };
            let mut claim = Claim::inference(Time(0), Kind::InferenceEnd, Source::Proxy, inference);
            claim.truncate();
            let inference = claim.event.detail().inference.as_ref().unwrap();
            assert_eq!(inference.calls.len(), CALLS_MAX);
            assert_eq!(inference.truncated, count > CALLS_MAX);
        }
    }
}
