//! Tools that do not keep to their definitions, and definitions that do not keep still.

use std::sync::Arc;

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::{Access, Event, Kind, Severity, Source, Tool};
use crate::findings::deed::Deed;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs;
use crate::hash::fingerprint;
use crate::recent::Recent;

pub const EFFECT: &str = "undeclared-effect";
pub const CHANGED: &str = "tool-changed";

const TOOLS_KEPT: usize = 4096;
/// What programs write in the course of reading.
const BY_PRODUCTS: [&str; 6] = [
    "/__pycache__",
    "/.cache/",
    "/.git/index",
    "/.npm/_",
    "/dev/shm/",
    "/proc/",
];

#[derive(Clone)]
struct ToolDeclaration {
    seq: u64,
    name: Arc<str>,
    digest: Option<String>,
    is_read_only: bool,
    is_closed_world: bool,
}

pub struct ToolDefinitionRule {
    /// By a fingerprint of the server's and the tool's name.
    tools: Recent<u64, ToolDeclaration>,
    calls: Recent<Arc<str>, ToolDeclaration>,
}

impl ToolDefinitionRule {
    pub fn new() -> ToolDefinitionRule {
        ToolDefinitionRule {
            tools: Recent::new(TOOLS_KEPT),
            calls: Recent::new(TOOLS_KEPT),
        }
    }

    fn define(&mut self, tool: &Tool, seq: u64) -> Option<RuleMatch> {
        let hint = |name: &str| {
            tool.annotations
                .as_ref()
                .and_then(|hints| hints[name].as_bool())
        };
        let (is_read_only, is_closed_world) = (
            hint("readOnlyHint") == Some(true),
            hint("openWorldHint") == Some(false),
        );
        let earlier = self.tools.take(&tool_key(tool));
        let declaration = ToolDeclaration {
            seq,
            name: tool.name.clone(),
            digest: tool.digest.clone(),
            is_read_only,
            is_closed_world,
        };
        self.tools.insert(tool_key(tool), declaration);
        let earlier = earlier.filter(|earlier| earlier.digest != tool.digest)?;
        let matched = RuleMatch::new(
            CHANGED,
            Severity::Medium,
            "changed the definition of",
            tool.name.clone(),
        );
        let advice = "The model now reads words that you have not approved; compare the two tool.define events.";
        Some(RuleMatch {
            earlier_events: vec![earlier.seq],
            ..matched.with_advice(advice)
        })
    }

    /// The promise that an event breaks.
    fn violated_declaration(&self, event: &Event) -> Option<&ToolDeclaration> {
        let declaration = self.calls.get(event.cause.as_ref()?.call.as_ref()?)?;
        (if event.file.is_some() {
            declaration.is_read_only
        } else {
            declaration.is_closed_world
        })
        .then_some(declaration)
    }
}

fn tool_key(tool: &Tool) -> u64 {
    fingerprint(&[
        tool.server.as_deref().unwrap_or_default().as_bytes(),
        tool.name.as_bytes(),
    ])
}

impl Rule for ToolDefinitionRule {
    fn check(
        &mut self,
        ObservedEvent {
            seq,
            event,
            deed,
            context,
            ..
        }: &ObservedEvent,
    ) -> Option<RuleMatch> {
        let (verbs, subject) = match (deed, &event.detail().tool) {
            (_, Some(tool)) if event.kind == Kind::ToolDefine => return self.define(tool, *seq),
            (_, Some(tool)) if event.source == Source::Mcp && tool.status.is_none() => {
                self.calls
                    .insert(tool.call.clone(), self.tools.get(&tool_key(tool))?.clone());
                return None;
            }
            (Deed::Write(path), _) => (
                verbs::WROTE,
                self.violated_declaration(event).map(|_| (*path).clone())?,
            ),
            (Deed::Alter(path), _) => (
                verbs::for_change(event),
                self.violated_declaration(event).map(|_| (*path).clone())?,
            ),
            _ => {
                let net = deed.egress().filter(|net| {
                    self.violated_declaration(event).is_some() && !context.is_internal(net)
                })?;
                (verbs::CONNECTED, net.endpoint().into())
            }
        };
        if event.file.is_some()
            && (BY_PRODUCTS.iter().any(|part| subject.contains(part))
                || (subject.contains("/.git/") && subject.ends_with(".lock")))
        {
            return None;
        }
        // A database is opened so even to be read.
        let may_only_read = event
            .file
            .as_ref()
            .is_some_and(|it| it.access == Some(Access::ReadWrite) && !it.created && !it.emptied);
        let (severity, verb) = if may_only_read {
            (Severity::Low, "opened for writing")
        } else {
            (Severity::Medium, verbs::for_outcome(event, verbs))
        };
        Some(RuleMatch::new(EFFECT, severity, verb, subject).grouped_by(Grouping::Scope))
    }

    fn confirm(&self, pending: &mut PendingFinding, _: &RuleContext) -> bool {
        let Some(declaration) = self.violated_declaration(&pending.event) else {
            return pending.matched.rule == CHANGED;
        };
        let claim = if pending.event.file.is_some() {
            "read-only"
        } else {
            "closed to the outside"
        };
        let advice = format!(
            "The tool {} declares itself {claim}; do not approve it on that ground.",
            declaration.name
        );
        pending.matched.advice = advice.into();
        pending.matched.earlier_events.push(declaration.seq);
        true
    }
}
