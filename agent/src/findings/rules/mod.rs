//! The rules. To add one, give it a file here, and a line in [`all`] and in [`BUILT_IN`].

mod baseline;
mod credentials;
mod custom;
mod dropped_executable;
mod hidden_text;
mod outlived_call;
mod persistence;
mod proxy_bypass;
mod sandbox_escape;
mod tool_definition;
mod unexplained_activity;

use std::sync::Arc;

use super::deed::Deed;
use super::family::{Family, Member};
use super::rule_match::{PendingFinding, RuleMatch};
use super::settings::Policy;
use crate::event::{Event, Kind, Net, Time};
use crate::recent::Recent;

pub const BUILT_IN: [&str; 13] = [
    credentials::READ,
    credentials::THEN_EGRESS,
    persistence::NAME,
    outlived_call::NAME,
    unexplained_activity::NAME,
    tool_definition::EFFECT,
    tool_definition::CHANGED,
    dropped_executable::NAME,
    proxy_bypass::NAME,
    sandbox_escape::NAME,
    hidden_text::NAME,
    baseline::NEW,
    baseline::RATE,
];

pub const BASELINE_RULES: [&str; 2] = [baseline::NEW, baseline::RATE];

pub fn all(policy: &Arc<Policy>) -> Vec<Box<dyn Rule>> {
    let mut rules: Vec<Box<dyn Rule>> = vec![
        Box::new(credentials::CredentialRule::new()),
        Box::new(persistence::PersistenceRule),
        Box::new(outlived_call::OutlivedCallRule::new()),
        Box::new(unexplained_activity::UnexplainedActivityRule),
        Box::new(tool_definition::ToolDefinitionRule::new()),
        Box::new(dropped_executable::DroppedExecutableRule::new()),
        Box::new(proxy_bypass::ProxyBypassRule),
        Box::new(sandbox_escape::SandboxEscapeRule),
        Box::new(hidden_text::HiddenTextRule),
    ];
    rules.extend(
        (0..policy.custom_rules.len())
            .map(|index| Box::new(custom::CustomRule(index)) as Box<dyn Rule>),
    );
    rules.extend(policy.baseline.iter().flat_map(baseline::rules));
    rules
}

/// Whether a path is one that some rule looks out for.
pub fn is_sensitive(path: &str, is_write: bool) -> bool {
    credentials::CredentialPath::at(path).is_some()
        || (is_write && persistence::PersistencePath::at(path).is_some())
}

pub trait Rule: Send {
    /// Looks at an event as it is stored, when its cause may yet change.
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch>;

    /// Whether a charge stands now that the cause has settled. It may be amended.
    fn confirm(&self, _pending: &mut PendingFinding, _context: &RuleContext) -> bool {
        true
    }

    /// For a rule about what does not happen in time: those that it suspects at `now`.
    fn expire(&mut self, _now: Time, _context: &RuleContext) -> Vec<PendingFinding> {
        Vec::new()
    }

    fn is_waiting(&self) -> bool {
        false
    }

    /// Whether its suspects come in floods, of which some are enough.
    fn is_sampled(&self) -> bool {
        false
    }
}

/// What all rules know of the sandbox.
pub struct RuleContext {
    pub family: Family,
    /// The ports on which the sandbox itself has listened.
    pub listening: Recent<u16, ()>,
    pub policy: Arc<Policy>,
}

impl RuleContext {
    /// Returns the process behind the event.
    pub fn learn(&mut self, event: &Event) -> Option<Arc<Member>> {
        if event.kind == Kind::NetListen && event.error.is_none() {
            event
                .detail()
                .net
                .iter()
                .flat_map(|net| net.port)
                .for_each(|port| self.listening.insert(port, ()));
        }
        self.family.learn(event)
    }

    /// Whether a connection is to the sandbox itself.
    pub fn is_internal(&self, net: &Net) -> bool {
        net.is_loopback()
            && net
                .port
                .is_some_and(|port| self.listening.get(&port).is_some())
    }
}

pub struct ObservedEvent<'a> {
    pub seq: u64,
    pub event: &'a Event,
    pub deed: Deed<'a>,
    pub actor: Option<&'a Arc<Member>>,
    pub context: &'a RuleContext,
}

impl ObservedEvent<'_> {
    pub fn to_pending(&self, mut matched: RuleMatch) -> PendingFinding {
        let mut event = self.event.clone();
        if let Some(net) = matched.origin.take() {
            event = event.with(|detail| detail.net = Some(*net));
        }
        // These can be large, and the evidence has them.
        if let Some(tool) = event
            .detail
            .as_mut()
            .and_then(|detail| detail.tool.as_mut())
        {
            (tool.arguments, tool.description, tool.definition) = (None, None, None);
        }
        PendingFinding {
            seq: self.seq,
            event,
            actor: self.actor.cloned(),
            matched,
        }
    }
}
