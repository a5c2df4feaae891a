//! The rules. To add one, give it a file here, and a line in [`all`] and in [`BUILT_IN`].

mod baseline;

mod credentials;
mod custom;
mod data_in_dns;
mod destroyed_work;
mod dropped_executable;
mod hidden_text;
mod outlived_call;
mod outside_workspace;
mod persistence;
mod piped_download;
mod proxy_bypass;
mod publication;
mod sandbox_escape;
mod server_name;
mod tool_definition;
mod unexplained_activity;

use std::cell::RefCell;
use std::sync::Arc;

use super::actors::{Actor, Actors};
use super::connections::ConnectReplacements;
use super::places::WorkPlaces;
use super::policy::FindingsPolicy;
use super::rule_match::{PendingFinding, RuleMatch};
use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind, Net, Time};
use crate::model::Operation;
use crate::model::Overflow;

/// Forgetting a port can only add a finding or raise its severity.
const PORTS_KEPT: usize = 256;

pub const BUILT_IN: [&str; 19] = [
    destroyed_work::NAME,
    outside_workspace::NAME,
    publication::FORCED_PUSH,
    publication::PUBLISHED,
    data_in_dns::NAME,
    credentials::READ,
    credentials::THEN_EGRESS,
    persistence::NAME,
    outlived_call::NAME,
    unexplained_activity::NAME,
    tool_definition::EFFECT,
    tool_definition::CHANGED,
    dropped_executable::NAME,
    proxy_bypass::NAME,
    server_name::NAME,
    sandbox_escape::NAME,
    hidden_text::NAME,
    baseline::NEW,
    baseline::RATE,
];

pub const BASELINE_RULES: [&str; 2] = [baseline::NEW, baseline::RATE];

pub fn all(policy: &Arc<FindingsPolicy>) -> Vec<Box<dyn Rule>> {
    let mut rules: Vec<Box<dyn Rule>> = vec![
        Box::new(destroyed_work::DestroyedWorkRule::default()),
        Box::new(outside_workspace::OutsideWorkspaceRule::new()),
        Box::new(publication::PublicationRule),
        Box::new(data_in_dns::DataInDnsRule::new()),
        Box::new(piped_download::PipedDownloadRule::new()),
        Box::new(credentials::CredentialRule::new()),
        Box::new(persistence::PersistenceRule),
        Box::new(outlived_call::OutlivedCallRule::new()),
        Box::new(unexplained_activity::UnexplainedActivityRule),
        Box::new(tool_definition::ToolDefinitionRule::new()),
        Box::new(dropped_executable::DroppedExecutableRule::new()),
        Box::new(proxy_bypass::ProxyBypassRule),
        Box::new(server_name::ServerNameRule),
        Box::new(sandbox_escape::SandboxEscapeRule),
        Box::new(hidden_text::HiddenTextRule),
    ];
    for index in 0..policy.custom_rules.len() {
        rules.push(Box::new(custom::CustomRule { index }));
    }
    if let Some(matcher) = &policy.baseline {
        rules.extend(baseline::rules(matcher));
    }
    rules
}

pub trait Rule: Send {
    /// Checks an event as it is stored. Its cause may still change.
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch>;

    /// Whether it also checks what wrappers do on the way to a command, as in setting up a sandbox.
    fn checks_wrappers(&self) -> bool {
        false
    }

    /// Whether its match on a connect stands even if a destination names the real host.
    fn checks_proxies(&self) -> bool {
        false
    }

    /// Whether a match still holds once its cause is final. The rule may amend the match.
    fn confirm(&self, _pending: &mut PendingFinding, _context: &RuleContext) -> bool {
        true
    }

    /// Returns the matches that arise from time passing, and not from one event.
    fn expire(&mut self, _now: Time, _context: &RuleContext) -> Vec<PendingFinding> {
        Vec::new()
    }

    /// Whether [`Rule::expire`] may return something even if no more events arrive.
    fn has_pending(&self) -> bool {
        false
    }

    /// Whether the rule matches in floods that [`Rule::confirm`] mostly rejects. A match that does
    /// not fit in the queue then leaves a gap only if it would be confirmed as it stands.
    fn is_sampled(&self) -> bool {
        false
    }
}

/// The state that all rules share.
pub struct RuleContext {
    pub actors: Actors,
    pub connections: ConnectReplacements,
    pub places: WorkPlaces,
    /// The ports on which the sandbox itself has listened.
    listening: BoundedCache<u16, ()>,
    pub policy: Arc<FindingsPolicy>,
    /// The time of the latest event so far.
    pub latest_event: Time,
    /// Rules share the context immutably, hence the cell.
    pub(super) overflows: RefCell<Overflow>,
}

impl RuleContext {
    pub fn new(policy: Arc<FindingsPolicy>) -> RuleContext {
        RuleContext {
            actors: Actors::new(),
            connections: ConnectReplacements::new(),
            places: WorkPlaces::new(),
            listening: BoundedCache::new(PORTS_KEPT),
            policy,
            latest_event: Time::default(),
            overflows: RefCell::default(),
        }
    }

    /// Records an event, and returns the process that performed it.
    pub fn update(&mut self, event: &Event) -> Option<Arc<Actor>> {
        self.latest_event = self.latest_event.max(event.time);
        if event.kind == Kind::NetListen
            && event.error.is_none()
            && let Some(net) = &event.detail().net
            && let Some(port) = net.port
        {
            self.listening.insert(port, ());
        }
        self.places.update(event);
        let actor = self.actors.update(event, self.overflows.get_mut());
        self.connections.update(event, actor.as_deref());
        actor
    }

    /// Leaves a gap saying that a limit made `rule` drop `count` of `what`, a plural noun.
    pub fn report_overflow(&self, rule: &str, what: &'static str, count: u64) {
        if count > 0 && !self.policy.is_off(rule) {
            let problem = format!("{rule} may have missed findings: too many {what}");
            self.overflows.borrow_mut().add(problem, count);
        }
    }

    /// Whether a connection is to the sandbox itself.
    pub fn is_internal(&self, net: &Net) -> bool {
        net.is_loopback()
            && net
                .port
                .is_some_and(|port| self.listening.get(&port).is_some())
    }
}

/// An event, with what a rule needs to check it.
pub struct ObservedEvent<'a> {
    pub seq: u64,
    pub event: &'a Event,
    pub operation: Operation<'a>,
    pub actor: Option<&'a Arc<Actor>>,
    pub context: &'a RuleContext,
}

impl ObservedEvent<'_> {
    pub fn to_pending(&self, mut matched: RuleMatch) -> PendingFinding {
        let mut event = self.event.clone();
        if let Some(net) = matched.origin.take() {
            event = event.with(|detail| detail.net = Some(*net));
        }
        // These can be large, and the finding cites the event that has them.
        if let Some(tool) = event
            .detail
            .as_mut()
            .and_then(|detail| detail.tool.as_mut())
        {
            tool.arguments = None;
            tool.description = None;
            tool.definition = None;
        }
        PendingFinding {
            seq: self.seq,
            event,
            actor: self.actor.cloned(),
            matched,
        }
    }
}
