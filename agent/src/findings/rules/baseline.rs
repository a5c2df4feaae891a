//! `not-in-baseline` and `rate-above-baseline`: activity that a baseline does not cover.

use std::sync::Arc;

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::Severity;
use crate::findings::baseline::{
    BaselineMatcher, ItemExtractor, ItemKind, RateMeter, is_ignored_housekeeping,
};
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs;

pub const NEW: &str = "not-in-baseline";
pub const RATE: &str = "rate-above-baseline";

pub fn rules(baseline: &Arc<BaselineMatcher>) -> [Box<dyn Rule>; 2] {
    [
        Box::new(NotInBaselineRule {
            baseline: baseline.clone(),
            extractor: baseline.extractor(),
        }),
        Box::new(RateAboveBaselineRule {
            baseline: baseline.clone(),
            meter: RateMeter::default(),
        }),
    ]
}

struct NotInBaselineRule {
    baseline: Arc<BaselineMatcher>,
    extractor: ItemExtractor,
}

impl Rule for NotInBaselineRule {
    fn checks_proxies(&self) -> bool {
        true
    }

    fn check(&mut self, ObservedEvent { event, .. }: &ObservedEvent) -> Option<RuleMatch> {
        let item = self.extractor.item_of_any_cause(event)?;
        if self.baseline.contains(&item) {
            return None;
        }
        let (severity, verbs) = match item.kind {
            ItemKind::Program => (Severity::Medium, verbs::RAN),
            ItemKind::Read => (Severity::Low, verbs::READ),
            ItemKind::Write => (Severity::Medium, verbs::for_change(event)),
            ItemKind::Host | ItemKind::Denied => (Severity::Medium, verbs::CONNECTED),
            ItemKind::Name => (Severity::Medium, verbs::LOOKED_UP),
        };
        let advice = "The baseline does not cover this; if it is expected, add it to the baseline.";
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

struct RateAboveBaselineRule {
    baseline: Arc<BaselineMatcher>,
    meter: RateMeter,
}

impl Rule for RateAboveBaselineRule {
    fn checks_proxies(&self) -> bool {
        true
    }

    fn check(&mut self, ObservedEvent { event, .. }: &ObservedEvent) -> Option<RuleMatch> {
        let (rate, count) = self.meter.count(event)?;
        let usual = self.baseline.usual_rate(rate)?;
        // Only the event that reaches the threshold matches, not each one after it.
        if count != RateMeter::alert_threshold(usual) {
            return None;
        }
        let matched = RuleMatch::new(
            RATE,
            Severity::Medium,
            "took the sandbox far above its usual number of",
            rate.name(),
        );
        let remark = format!(": {count} within ten seconds, where the baseline has {usual}");
        Some(
            matched
                .grouped_by(Grouping::Subject)
                .with_remark(remark)
                .with_advice("Look for a loop, or a scan of files or hosts."),
        )
    }
}
