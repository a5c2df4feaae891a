//! Trying an existing policy against what a trail's work needed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::needs::{NeededAccess, ObservedAccess, SandboxPlaces};

const DENIALS_MAX: usize = 100_000;

/// A policy that has been read, which says what its sandbox would do.
pub trait PolicyEvaluator {
    fn judge(&self, found: &ObservedAccess, places: &SandboxPlaces) -> PolicyVerdict;
    /// The rules that allow something, as the file has them. A verdict names one by this text.
    fn grants(&self) -> Vec<String>;
    /// The parts of the policy that are not judged, each as a phrase.
    fn caveats(&self) -> Vec<String>;
}

#[derive(Debug, PartialEq)]
pub enum PolicyVerdict {
    /// By this rule, or by default.
    Allowed(Option<String>),
    Denied(String),
    Unknown(&'static str),
}

impl PolicyVerdict {
    pub const BY_DEFAULT: PolicyVerdict = PolicyVerdict::Allowed(None);

    pub fn no_rule() -> PolicyVerdict {
        PolicyVerdict::Denied("no rule allows it".into())
    }
}

/// A need, after the number of its trail and its call.
pub type CheckedUse = (usize, Option<Arc<str>>, NeededAccess);

#[derive(Default)]
pub struct CheckResult {
    /// Each with why.
    pub denied: BTreeMap<CheckedUse, String>,
    pub unknown: BTreeMap<CheckedUse, &'static str>,
    /// There were too many of those to keep.
    pub is_cut: bool,
    used: BTreeSet<String>,
}

impl CheckResult {
    pub fn add(&mut self, trail: usize, found: &ObservedAccess, verdict: PolicyVerdict) {
        // What was denied anyway was not needed.
        if found.was_denied {
            return;
        }
        let call = found
            .cause
            .as_ref()
            .and_then(|cause| cause.calls().next().cloned());
        let key = (trail, call, found.need.clone());
        match verdict {
            PolicyVerdict::Allowed(rule) => self.used.extend(rule),
            PolicyVerdict::Denied(why) if self.denied.len() < DENIALS_MAX => {
                _ = self.denied.insert(key, why)
            }
            PolicyVerdict::Unknown(why) if self.unknown.len() < DENIALS_MAX => {
                _ = self.unknown.insert(key, why)
            }
            _ => self.is_cut = true,
        }
    }

    pub fn unused(&self, policy: &dyn PolicyEvaluator) -> Vec<String> {
        let mut grants = policy.grants();
        grants.retain(|grant| !self.used.contains(grant));
        grants
    }
}
