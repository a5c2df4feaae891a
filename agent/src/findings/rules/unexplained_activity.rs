//! What no call and no housekeeping accounts for, in a sandbox whose calls are seen.

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::{Reason, Severity};
use crate::findings::deed::Deed;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs;

pub const NAME: &str = "unexplained-activity";

pub struct UnexplainedActivityRule;

impl Rule for UnexplainedActivityRule {
    fn check(
        &mut self,
        ObservedEvent {
            event,
            deed,
            context,
            ..
        }: &ObservedEvent,
    ) -> Option<RuleMatch> {
        let may_have_calls = match event.cause.as_ref()?.reason? {
            Reason::Harness => false,
            Reason::Pending => true,
            Reason::Unexplained => context.family.first_call.is_some(),
        };
        let (verb, subject) = match deed {
            _ if !may_have_calls || event.error.is_some() => return None,
            Deed::Run(process) => (verbs::RAN[0], process.exe.clone()?),
            Deed::Write(path) => (verbs::WROTE[0], (*path).clone()),
            Deed::Alter(path) => (verbs::for_change(event)[0], (*path).clone()),
            _ => (verbs::CONNECTED[0], deed.egress()?.endpoint().into()),
        };
        let advice =
            "No tool call and no known housekeeping accounts for it; find out what started it.";
        Some(
            RuleMatch::new(NAME, Severity::Low, verb, subject)
                .grouped_by(Grouping::Branch)
                .with_advice(advice),
        )
    }

    fn confirm(&self, pending: &mut PendingFinding, _: &RuleContext) -> bool {
        pending
            .cause()
            .is_some_and(|cause| cause.reason == Some(Reason::Unexplained))
    }

    fn is_sampled(&self) -> bool {
        true
    }
}
