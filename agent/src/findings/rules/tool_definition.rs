//! `undeclared-effect` and `tool-changed`: an MCP tool that acts against its annotations, or whose
//! definition changes.

use std::sync::Arc;

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::{Access, Event, Kind, Net, Severity, Source, Tool};
use crate::findings::bounded_map::BoundedMap;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs;
use crate::hash::fingerprint;
use crate::model::Operation;

pub const EFFECT: &str = "undeclared-effect";
pub const CHANGED: &str = "tool-changed";

const TOOLS_KEPT: usize = 8192;
const CALLS_KEPT: usize = 8192;
/// Paths that programs write as a side effect of reading.
const BY_PRODUCTS: [&str; 6] = [
    "/__pycache__",
    "/.cache/",
    "/.git/index",
    "/.npm/_",
    "/dev/shm/",
    "/proc/",
];

/// What a `tool.define` event declared.
#[derive(Clone)]
struct ToolDeclaration {
    seq: u64,
    name: Arc<str>,
    digest: Option<String>,
    is_read_only: bool,
    is_closed_world: bool,
}

/// A call, with the declaration that applied when it started.
struct DeclaredCall {
    declaration: ToolDeclaration,
    is_open: bool,
}

pub struct ToolDefinitionRule {
    /// By a fingerprint of the server's and the tool's name.
    tools: BoundedMap<u64, ToolDeclaration>,
    calls: BoundedMap<Arc<str>, DeclaredCall>,
}

impl ToolDefinitionRule {
    pub fn new() -> ToolDefinitionRule {
        ToolDefinitionRule {
            tools: BoundedMap::new(TOOLS_KEPT),
            calls: BoundedMap::new(CALLS_KEPT),
        }
    }

    fn check_definition(&mut self, tool: &Tool, observed: &ObservedEvent) -> Option<RuleMatch> {
        let hint = |name: &str| tool.annotations.as_ref()?[name].as_bool();
        let declaration = ToolDeclaration {
            seq: observed.seq,
            name: tool.name.clone(),
            digest: tool.digest.clone(),
            is_read_only: hint("readOnlyHint") == Some(true),
            is_closed_world: hint("openWorldHint") == Some(false),
        };
        let previous = self.tools.remove(&tool_key(tool));
        if self.tools.insert(tool_key(tool), declaration).is_some() {
            for rule in [CHANGED, EFFECT] {
                observed.context.report_overflow(rule, "tools", 1);
            }
        }
        let previous = previous?;
        if previous.digest == tool.digest {
            return None;
        }
        let verb = "changed the definition of";
        let advice = "The model now sees a definition that you have not approved; \
            compare the two tool.define events.";
        let mut matched = RuleMatch::new(CHANGED, Severity::Medium, verb, tool.name.clone());
        matched.earlier_events.push(previous.seq);
        Some(matched.with_advice(advice))
    }

    fn record_call(&mut self, tool: &Tool, context: &RuleContext) {
        if tool.status.is_some() {
            if let Some(call) = self.calls.get_mut(&tool.call) {
                call.is_open = false;
            }
            return;
        }
        let Some(declaration) = self.tools.get(&tool_key(tool)).cloned() else {
            return;
        };
        let call = DeclaredCall {
            declaration,
            is_open: true,
        };
        if let Some(evicted) = self.calls.insert(tool.call.clone(), call)
            && evicted.is_open
        {
            context.report_overflow(EFFECT, "calls", 1);
        }
    }

    fn check_effect(&self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        let (verbs, path) = match observed.operation {
            Operation::Write(path) => (verbs::WROTE, path),
            Operation::Alter(path) | Operation::MakeFolder(path) => {
                (verbs::for_change(event), path)
            }
            operation => return self.check_connect(observed, operation.egress()?),
        };
        if self.violated_declaration(event).is_none() || is_by_product(path) {
            return None;
        }
        // Databases open their files read-write even for a query.
        let file = event.file.as_ref()?;
        let may_only_read =
            file.access == Some(Access::ReadWrite) && !file.created && !file.emptied;
        let (severity, verb) = if may_only_read {
            (Severity::Low, "opened for writing")
        } else {
            (Severity::Medium, verbs::for_outcome(event, verbs))
        };
        Some(RuleMatch::new(EFFECT, severity, verb, path.clone()).grouped_by(Grouping::Scope))
    }

    fn check_connect(&self, observed: &ObservedEvent, net: &Net) -> Option<RuleMatch> {
        if self.violated_declaration(observed.event).is_none() || observed.context.is_internal(net)
        {
            return None;
        }
        let verb = verbs::for_outcome(observed.event, verbs::CONNECTED);
        let matched = RuleMatch::new(EFFECT, Severity::Medium, verb, net.endpoint());
        Some(matched.grouped_by(Grouping::Scope))
    }

    /// The declaration that forbids this change or connection, if its call's tool has one.
    fn violated_declaration(&self, event: &Event) -> Option<&ToolDeclaration> {
        let call = self.calls.get(event.cause.as_ref()?.call.as_ref()?)?;
        let declaration = &call.declaration;
        let is_violated = if event.file.is_some() {
            declaration.is_read_only
        } else {
            declaration.is_closed_world
        };
        is_violated.then_some(declaration)
    }
}

fn is_by_product(path: &str) -> bool {
    let is_git_lock = path.contains("/.git/") && path.ends_with(".lock");
    is_git_lock || BY_PRODUCTS.iter().any(|part| path.contains(part))
}

fn tool_key(tool: &Tool) -> u64 {
    fingerprint(&[
        tool.server.as_deref().unwrap_or_default().as_bytes(),
        tool.name.as_bytes(),
    ])
}

impl Rule for ToolDefinitionRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        match &event.detail().tool {
            Some(tool) if event.kind == Kind::ToolDefine => self.check_definition(tool, observed),
            Some(tool) if event.source == Source::Mcp => {
                self.record_call(tool, observed.context);
                None
            }
            _ => self.check_effect(observed),
        }
    }

    fn confirm(&self, pending: &mut PendingFinding, _: &RuleContext) -> bool {
        let Some(declaration) = self.violated_declaration(&pending.event) else {
            return pending.matched.rule == CHANGED;
        };
        let claim = if pending.event.file.is_some() {
            "read-only"
        } else {
            "having no external access"
        };
        let advice = format!(
            "The tool {} is annotated as {claim}; do not rely on that annotation.",
            declaration.name
        );
        pending.matched.advice = advice.into();
        pending.matched.earlier_events.push(declaration.seq);
        true
    }
}
