//! `unexplained-activity`: activity with no known cause, in a sandbox whose calls are recorded.

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::{Reason, Severity};
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs;
use crate::model::Operation;

pub const NAME: &str = "unexplained-activity";

pub struct UnexplainedActivityRule;

impl Rule for UnexplainedActivityRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        let may_have_calls = match event.cause.as_ref()?.reason? {
            Reason::Harness => false,
            Reason::Pending => true,
            Reason::Unexplained => observed.context.actors.first_call.is_some(),
        };
        if !may_have_calls || event.error.is_some() {
            return None;
        }
        let (verb, subject) = match observed.operation {
            Operation::Exec(process) => (verbs::RAN[0], process.exe.clone()?),
            Operation::Write(path) => (verbs::WROTE[0], (*path).clone()),
            Operation::Alter(path) | Operation::MakeFolder(path) => {
                (verbs::for_change(event)[0], (*path).clone())
            }
            operation => (verbs::CONNECTED[0], operation.egress()?.endpoint().into()),
        };
        let advice = "No tool call or known housekeeping explains it; find out what started it.";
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
