//! The `[findings]` section of the config: severities, silences and custom rules.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::patterns::GlobList;
use super::rules::BUILT_IN;
use crate::event::Severity;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FindingsSettings {
    pub severity: BTreeMap<String, SeveritySetting>,
    pub silence: Vec<RuleEntry>,
    pub rule: Vec<RuleEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SeveritySetting {
    Off,
    Low,
    Medium,
    High,
}

/// One `[[findings.silence]]` or `[[findings.rule]]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RuleEntry {
    pub(super) rule: Option<GlobList>,
    pub(super) name: Option<String>,
    pub(super) severity: Option<Severity>,
    pub(super) advice: Option<String>,
    pub(super) access: Option<AccessSetting>,
    pub(super) path: Option<GlobList>,
    pub(super) program: Option<GlobList>,
    pub(super) host: Option<GlobList>,
    pub(super) tool: Option<GlobList>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccessSetting {
    Read,
    Write,
}

impl FindingsSettings {
    /// Each rule name in the settings that no rule has, with the most similar real name.
    pub fn unknown_rules(&self) -> Vec<(&str, &str)> {
        let custom = self.rule.iter().filter_map(|entry| entry.name.as_deref());
        let known: Vec<&str> = BUILT_IN.into_iter().chain(custom).collect();
        let silenced = self.silence.iter().filter_map(|entry| entry.rule.as_ref());
        let mut unknown = Vec::new();
        for name in self
            .severity
            .keys()
            .chain(silenced.flat_map(GlobList::list))
        {
            let name = name.as_str();
            if !name.contains('*') && !known.contains(&name) {
                let nearest = known
                    .iter()
                    .min_by_key(|known| strsim::levenshtein(name, known));
                unknown.push((name, nearest.copied().unwrap_or_default()));
            }
        }
        unknown
    }
}
