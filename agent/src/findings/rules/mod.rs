//! The rules. To add one, give it a file here, and a line in [`all`] and in [`BUILT_IN`].

mod credentials;
mod declared;
mod dropped;
mod escape;
mod hidden;
mod novelty;
mod outlived;
mod own;
mod persistence;
mod proxy;
mod unexplained;

use std::sync::Arc;

use super::charge::{Charge, Suspect};
use super::deed::Deed;
use super::family::{Family, Member};
use super::settings::Policy;
use crate::event::{Event, Kind, Net, Time};
use crate::recent::Recent;

pub const BUILT_IN: [&str; 13] = [
    credentials::READ,
    credentials::THEN_EGRESS,
    persistence::NAME,
    outlived::NAME,
    unexplained::NAME,
    declared::EFFECT,
    declared::CHANGED,
    dropped::NAME,
    proxy::NAME,
    escape::NAME,
    hidden::NAME,
    novelty::NEW,
    novelty::RATE,
];

pub const OF_BASELINES: [&str; 2] = [novelty::NEW, novelty::RATE];

pub fn all(policy: &Arc<Policy>) -> Vec<Box<dyn Rule>> {
    let mut rules: Vec<Box<dyn Rule>> = vec![
        Box::new(credentials::Credentials::new()),
        Box::new(persistence::Persistence),
        Box::new(outlived::Outlived::new()),
        Box::new(unexplained::Unexplained),
        Box::new(declared::Declared::new()),
        Box::new(dropped::Dropped::new()),
        Box::new(proxy::Bypass),
        Box::new(escape::Escape),
        Box::new(hidden::Hidden),
    ];
    rules.extend(
        (0..policy.own_rules.len()).map(|index| Box::new(own::Own(index)) as Box<dyn Rule>),
    );
    rules.extend(policy.baseline.iter().flat_map(novelty::rules));
    rules
}

/// Whether a path is one that some rule looks out for.
pub fn is_sensitive(path: &str, is_write: bool) -> bool {
    credentials::Credential::at(path).is_some()
        || (is_write && persistence::Foothold::at(path).is_some())
}

pub trait Rule: Send {
    /// Looks at an event as it is stored, when its cause may yet change.
    fn see(&mut self, sight: &Sight) -> Option<Charge>;

    /// Whether a charge stands now that the cause has settled. It may be amended.
    fn confirm(&self, _suspect: &mut Suspect, _context: &Context) -> bool {
        true
    }

    /// For a rule about what does not happen in time: those that it suspects at `now`.
    fn expire(&mut self, _now: Time, _context: &Context) -> Vec<Suspect> {
        Vec::new()
    }

    fn is_waiting(&self) -> bool {
        false
    }

    /// Whether its suspects come in floods, of which some are enough.
    fn is_a_sample(&self) -> bool {
        false
    }
}

/// What all rules know of the sandbox.
pub struct Context {
    pub family: Family,
    /// The ports on which the sandbox itself has listened.
    pub listening: Recent<u16, ()>,
    pub policy: Arc<Policy>,
}

impl Context {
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
    pub fn is_inward(&self, net: &Net) -> bool {
        net.is_loopback()
            && net
                .port
                .is_some_and(|port| self.listening.get(&port).is_some())
    }
}

pub struct Sight<'a> {
    pub seq: u64,
    pub event: &'a Event,
    pub deed: Deed<'a>,
    pub actor: Option<&'a Arc<Member>>,
    pub context: &'a Context,
}

impl Sight<'_> {
    pub fn suspect(&self, mut charge: Charge) -> Suspect {
        let mut event = self.event.clone();
        if let Some(net) = charge.origin.take() {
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
        Suspect {
            seq: self.seq,
            event,
            actor: self.actor.cloned(),
            charge,
        }
    }
}
