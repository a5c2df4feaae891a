//! `data-in-dns`: a name that looks like encoded data, which a name server's owner can read.

use super::{ObservedEvent, Rule, RuleContext};
use crate::bounded_cache::BoundedCache;
use crate::event::Severity;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs::LOOKED_UP;
use crate::hash::fingerprint;
use crate::model::Operation;

pub const NAME: &str = "data-in-dns";

/// A shorter run of letters and digits is not taken for data.
const RUN_MIN: usize = 8;
/// Clouds put ids of up to 32 characters in real names. So a name needs more encoded characters
/// than this if it has an address, and fewer if it has none.
const ANSWERED_MIN: usize = 48;
const UNANSWERED_MIN: usize = 20;
/// Data can be spread over many short names beneath one domain.
const NAMES_MIN: u32 = 10;
const KEPT: usize = 1024;

pub struct DataInDnsRule {
    seen: BoundedCache<u64, ()>,
    /// How many different encoded names each domain has been asked for.
    counts: BoundedCache<u64, u32>,
}

impl DataInDnsRule {
    pub fn new() -> DataInDnsRule {
        DataInDnsRule {
            seen: BoundedCache::new(KEPT),
            counts: BoundedCache::new(KEPT),
        }
    }

    fn count_name(&mut self, name: &str, domain: &str) -> u32 {
        let (name, domain) = (
            fingerprint(&[name.as_bytes()]),
            fingerprint(&[domain.as_bytes()]),
        );
        let count = self.counts.get(&domain).copied().unwrap_or(0)
            + u32::from(self.seen.get(&name).is_none());
        self.seen.insert(name, ());
        self.counts.insert(domain, count);
        count
    }
}

impl Rule for DataInDnsRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let Operation::Resolve(name) = observed.operation else {
            return None;
        };
        // The last two labels are the domain. A reverse look-up spells an address.
        let (at, _) = name
            .rmatch_indices('.')
            .nth(1)
            .filter(|_| !name.ends_with(".arpa"))?;
        let (labels, domain) = name.split_at(at);
        let runs: Vec<_> = labels
            .split(['.', '-', '_'])
            .filter(|run| looks_encoded(run))
            .collect();
        if runs.is_empty() {
            return None;
        }
        let dns = observed.event.detail().dns.as_ref()?;
        let exists = dns.rcode.as_deref() == Some("NOERROR");
        let encoded: usize = runs.iter().map(|run| run.len()).sum();
        let is_data = self.count_name(name, domain) >= NAMES_MIN
            || encoded >= if exists { ANSWERED_MIN } else { UNANSWERED_MIN }
            || runs.iter().any(|run| is_hex_of_text(run));
        let advice = "The owner of that domain can read it; find out what it encodes, and rotate any secret.";
        let matched =
            RuleMatch::new(NAME, Severity::Medium, LOOKED_UP[0], name).grouped_by(Grouping::Scope);
        is_data.then(|| {
            matched
                .with_remark(", which looks like encoded data")
                .with_advice(advice)
        })
    }

    fn confirm(&self, pending: &mut PendingFinding, _: &RuleContext) -> bool {
        pending.owner().is_none()
    }
}

/// Words have vowels, and digits only at their ends.
fn looks_encoded(run: &str) -> bool {
    let word = run.trim_end_matches(|c: char| c.is_ascii_digit());
    let vowels = word.bytes().filter(|byte| b"aeiouy".contains(byte)).count();
    run.len() >= RUN_MIN
        && (word.is_empty()
            || word.contains(|c: char| !c.is_ascii_alphabetic())
            || vowels * 4 < word.len())
}

fn is_hex_of_text(run: &str) -> bool {
    let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let is_text = |byte: u8| byte == b'\n' || (b' '..=b'~').contains(&byte);
    run.len() >= 2 * RUN_MIN
        && run
            .as_bytes()
            .chunks_exact(2)
            .all(|pair| byte(pair).is_some_and(is_text))
}
