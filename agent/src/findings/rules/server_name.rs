//! `server-name-mismatch`: asking a proxy for one host, and then naming another inside the tunnel.

use super::{ObservedEvent, Rule};
use crate::event::{Net, Severity};
use crate::findings::rule_match::RuleMatch;

pub const NAME: &str = "server-name-mismatch";

pub struct ServerNameRule;

impl Rule for ServerNameRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let net = observed.operation.egress()?;
        let tunnel = net.tunnel.as_ref()?;
        // A program that looks names up itself gives the proxy an address.
        let severity = if Net::from_endpoint(tunnel).address.is_some() {
            Severity::Low
        } else {
            Severity::Medium
        };
        let advice = "A server that hosts both can be reached past the proxy's list of hosts in \
            this way; check that you trust the name that was used.";
        let matched = RuleMatch::new(NAME, severity, "named the server", net.host.clone()?);
        Some(
            matched
                .with_remark(format!(" in a tunnel to {tunnel}"))
                .with_advice(advice),
        )
    }
}
