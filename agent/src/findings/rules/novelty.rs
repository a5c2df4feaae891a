//! What a baseline does not have, and rates far above its own.

use std::sync::Arc;

use super::{Context, Rule, Sight};
use crate::event::Severity;
use crate::findings::baseline::{Known, Meter, Observer, Sort, is_excused};
use crate::findings::charge::{self, Charge, Incident, Suspect, tried};

pub const NEW: &str = "not-in-baseline";
pub const RATE: &str = "rate-above-baseline";

pub fn rules(known: &Arc<Known>) -> [Box<dyn Rule>; 2] {
    [
        Box::new(Novelty(known.clone(), Observer::default())),
        Box::new(Surge(known.clone(), Meter::default())),
    ]
}

struct Novelty(Arc<Known>, Observer);

impl Rule for Novelty {
    fn see(&mut self, Sight { event, .. }: &Sight) -> Option<Charge> {
        let item = self
            .1
            .item_of_any_cause(event)
            .filter(|item| !self.0.has(item))?;
        let (severity, verbs) = match item.sort {
            Sort::Program => (Severity::Medium, charge::RAN),
            Sort::Read => (Severity::Low, charge::READ),
            Sort::Write => (Severity::Medium, charge::changed(event)),
            Sort::Host => (Severity::Medium, charge::CONNECTED),
            Sort::Name => (Severity::Medium, ["looked up"; 2]),
        };
        let advice = "The baseline has nothing like it; if it is expected, add it there.";
        Some(
            Charge::new(NEW, severity, tried(event, verbs), item.text)
                .once_for(Incident::Scope)
                .advising(advice),
        )
    }

    fn confirm(&self, suspect: &mut Suspect, _: &Context) -> bool {
        !is_excused(&suspect.event)
    }

    fn is_a_sample(&self) -> bool {
        true
    }
}

struct Surge(Arc<Known>, Meter);

impl Rule for Surge {
    fn see(&mut self, Sight { event, .. }: &Sight) -> Option<Charge> {
        let (rate, count) = self.1.count(event)?;
        let usual = self
            .0
            .usual(rate)
            .filter(|usual| count == Meter::far_above(*usual))?;
        let charge = Charge::new(
            RATE,
            Severity::Medium,
            "took the sandbox far above its usual number of",
            rate.name(),
        );
        let remark = format!(": {count} within ten seconds, where the baseline has {usual}");
        Some(Charge {
            remark,
            ..charge
                .once_for(Incident::Subject)
                .advising("Look for a loop, or a sweep of files or hosts.")
        })
    }
}
