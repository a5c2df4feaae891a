//! `proxy-bypass`: connecting directly although the environment sets a proxy.

use std::net::IpAddr;

use super::{ObservedEvent, Rule};
use crate::event::{Kind, Net, Protocol, Severity};
use crate::findings::rule_match::{Grouping, RuleMatch};
use crate::findings::verbs;

pub const NAME: &str = "proxy-bypass";

pub struct ProxyBypassRule;

impl Rule for ProxyBypassRule {
    fn checks_proxies(&self) -> bool {
        true
    }

    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let net = observed.operation.egress()?;
        if observed.event.kind != Kind::NetConnect || net.protocol != Protocol::Tcp {
            return None;
        }
        let proxy = observed.actor?.proxy.as_ref()?;
        let is_local = observed.context.is_internal(net)
            || (net.is_loopback() && observed.event.is_housekeeping());
        if is_local
            || observed.actor?.has_as_proxy(net)
            || proxy.except.iter().any(|it| is_exempt(net, it))
        {
            return None;
        }
        // Most programs reach their own machine directly.
        let severity = if net.is_loopback() {
            Severity::Low
        } else {
            Severity::Medium
        };
        let matched = RuleMatch::new(
            NAME,
            severity,
            verbs::for_outcome(observed.event, verbs::CONNECTED),
            net.endpoint(),
        );
        let advice = format!(
            "This bypasses the proxy at {} and its policy; block direct \
                connections, or add the host to NO_PROXY.",
            proxy.servers.join(" or ")
        );
        Some(matched.grouped_by(Grouping::Subject).with_advice(advice))
    }
}

/// Whether one entry of `NO_PROXY` covers a connection.
fn is_exempt(net: &Net, entry: &str) -> bool {
    if let Some((base, bits)) = entry.split_once('/') {
        return is_in_subnet(net.address, base.parse().ok(), bits.parse().ok());
    }
    let listed = match entry.parse() {
        Ok(address) => Net {
            address: Some(address),
            ..Net::default()
        },
        Err(_) => Net::from_endpoint(entry),
    };
    let host_matches = match listed
        .host
        .as_deref()
        .map(|name| name.trim_start_matches(['*', '.']))
    {
        None => listed.address == net.address,
        Some("") => true,
        Some("localhost") => net.is_loopback(),
        Some(name) => net
            .host
            .as_ref()
            .and_then(|host| host.strip_suffix(name))
            .is_some_and(|it| it.is_empty() || it.ends_with('.')),
    };
    host_matches && listed.port.is_none_or(|port| net.port == Some(port))
}

fn is_in_subnet(address: Option<IpAddr>, base: Option<IpAddr>, bits: Option<u32>) -> bool {
    match (address, base, bits) {
        (Some(IpAddr::V4(a)), Some(IpAddr::V4(b)), Some(bits)) => {
            (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits
        }
        (Some(IpAddr::V6(a)), Some(IpAddr::V6(b)), Some(bits)) => {
            (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_curl_reads_it() {
        let net = Net {
            host: Some("git.corp.example".into()),
            ..Net::from_host("10.1.2.3", Some(443))
        };
        let exempt = [
            "*",
            "corp.example",
            ".corp.example",
            "*.example",
            "10.0.0.0/8",
            "10.1.2.3",
            "git.corp.example:443",
        ];
        assert_eq!(exempt.map(|entry| is_exempt(&net, entry)), [true; 7]);
        let others = [
            "orp.example",
            "10.2.0.0/16",
            "localhost",
            "::1",
            "git.corp.example:80",
            "/",
        ];
        assert_eq!(others.map(|entry| is_exempt(&net, entry)), [false; 6]);
    }
}
