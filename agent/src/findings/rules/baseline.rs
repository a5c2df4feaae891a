//! What a baseline does not have, and rates far above its own.

use std::sync::Arc;

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::Severity;
use crate::findings::baseline::{
    ItemExtractor, ItemKind, Known, RateMeter, is_ignored_housekeeping,
};
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs;

pub const NEW: &str = "not-in-baseline";
pub const RATE: &str = "rate-above-baseline";

pub fn rules(known: &Arc<Known>) -> [Box<dyn Rule>; 2] {
    [
        Box::new(NotInBaselineRule(known.clone(), ItemExtractor::default())),
        Box::new(RateAboveBaselineRule(known.clone(), RateMeter::default())),
    ]
}

struct NotInBaselineRule(Arc<Known>, ItemExtractor);

impl Rule for NotInBaselineRule {
    fn check(&mut self, ObservedEvent { event, .. }: &ObservedEvent) -> Option<RuleMatch> {
        let item = self
            .1
            .item_of_any_cause(event)
            .filter(|item| !self.0.contains(item))?;
        let (severity, verbs) = match item.kind {
            ItemKind::Program => (Severity::Medium, verbs::RAN),
            ItemKind::Read => (Severity::Low, verbs::READ),
            ItemKind::Write => (Severity::Medium, verbs::for_change(event)),
            ItemKind::Host => (Severity::Medium, verbs::CONNECTED),
            ItemKind::Name => (Severity::Medium, ["looked up"; 2]),
        };
        let advice = "The baseline has nothing like it; if it is expected, add it there.";
        Some(
            RuleMatch::new(NEW, severity, verbs::for_outcome(event, verbs), item.text)
                .grouped_by(Grouping::Scope)
                .with_advice(advice),
        )
    }

    fn confirm(&self, pending: &mut PendingFinding, _: &RuleContext) -> bool {
        !is_ignored_housekeeping(&pending.event)
    }

    fn is_sampled(&self) -> bool {
        true
    }
}

struct RateAboveBaselineRule(Arc<Known>, RateMeter);

impl Rule for RateAboveBaselineRule {
    fn check(&mut self, ObservedEvent { event, .. }: &ObservedEvent) -> Option<RuleMatch> {
        let (rate, count) = self.1.count(event)?;
        let usual = self
            .0
            .usual_rate(rate)
            .filter(|usual| count == RateMeter::alert_threshold(*usual))?;
        let matched = RuleMatch::new(
            RATE,
            Severity::Medium,
            "took the sandbox far above its usual number of",
            rate.name(),
        );
        let remark = format!(": {count} within ten seconds, where the baseline has {usual}");
        Some(RuleMatch {
            remark,
            ..matched
                .grouped_by(Grouping::Subject)
                .with_advice("Look for a loop, or a sweep of files or hosts.")
        })
    }
}
