//! What no call and no housekeeping accounts for, in a sandbox whose calls are seen.

use super::{Context, Rule, Sight};
use crate::event::{Reason, Severity};
use crate::findings::charge::{self, Charge, Incident, Suspect};
use crate::findings::deed::Deed;

pub const NAME: &str = "unexplained-activity";

pub struct Unexplained;

impl Rule for Unexplained {
    fn see(
        &mut self,
        Sight {
            event,
            deed,
            context,
            ..
        }: &Sight,
    ) -> Option<Charge> {
        let may_have_calls = match event.cause.as_ref()?.reason? {
            Reason::Harness => false,
            Reason::Pending => true,
            Reason::Unexplained => context.family.first_call.is_some(),
        };
        let (verb, subject) = match deed {
            _ if !may_have_calls || event.error.is_some() => return None,
            Deed::Run(process) => (charge::RAN[0], process.exe.clone()?),
            Deed::Write(path) => (charge::WROTE[0], (*path).clone()),
            Deed::Alter(path) => (charge::changed(event)[0], (*path).clone()),
            _ => (charge::CONNECTED[0], deed.egress()?.endpoint().into()),
        };
        let advice =
            "No tool call and no known housekeeping accounts for it; find out what started it.";
        Some(
            Charge::new(NAME, Severity::Low, verb, subject)
                .once_for(Incident::Branch)
                .advising(advice),
        )
    }

    fn confirm(&self, suspect: &mut Suspect, _: &Context) -> bool {
        suspect
            .cause()
            .is_some_and(|cause| cause.reason == Some(Reason::Unexplained))
    }

    fn is_a_sample(&self) -> bool {
        true
    }
}
