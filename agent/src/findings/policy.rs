//! The findings settings and a baseline, validated and compiled.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use globset::GlobSet;

use super::baseline::{Baseline, BaselineMatcher};
use super::conditions::Conditions;
use super::patterns;
use super::rule_match::PendingFinding;
use super::rules::BUILT_IN;
use super::settings::{AccessSetting, FindingsSettings, RuleEntry, SeveritySetting};
use crate::event::Severity;

const NAME_MAX: usize = 64;

#[derive(Default)]
pub struct FindingsPolicy {
    severities: BTreeMap<String, SeveritySetting>,
    silences: Vec<Silence>,
    pub(super) custom_rules: Vec<CustomRuleSpec>,
    pub(super) baseline: Option<Arc<BaselineMatcher>>,
}

/// A compiled `[[findings.silence]]`.
struct Silence {
    /// `None` applies to every rule.
    rules: Option<GlobSet>,
    conditions: Conditions,
}

/// A compiled `[[findings.rule]]`.
pub struct CustomRuleSpec {
    pub name: String,
    pub severity: Severity,
    pub advice: String,
    pub access: Option<AccessSetting>,
    pub conditions: Conditions,
}

impl FindingsPolicy {
    pub fn new(settings: &FindingsSettings, baseline: Option<&Baseline>) -> Result<FindingsPolicy> {
        Ok(FindingsPolicy {
            severities: settings.severity.clone(),
            silences: compile_entries(&settings.silence, "silence", Silence::new)?,
            custom_rules: compile_entries(&settings.rule, "rule", CustomRuleSpec::new)?,
            baseline: baseline
                .map(BaselineMatcher::new)
                .transpose()?
                .map(Arc::new),
        })
    }

    pub(super) fn is_silenced(&self, pending: &PendingFinding) -> bool {
        self.silences.iter().any(|silence| silence.matches(pending))
    }

    pub(super) fn is_off(&self, rule: &str) -> bool {
        self.severities.get(rule) == Some(&SeveritySetting::Off)
    }

    /// Gives a match its configured severity. Returns false if it is off or silenced.
    pub(super) fn apply(&self, pending: &mut PendingFinding) -> bool {
        pending.matched.severity = match self.severities.get(&*pending.matched.rule) {
            Some(SeveritySetting::Off) => return false,
            Some(SeveritySetting::Low) => Severity::Low,
            Some(SeveritySetting::Medium) => Severity::Medium,
            Some(SeveritySetting::High) => Severity::High,
            None => pending.matched.severity,
        };
        !self.is_silenced(pending)
    }
}

/// An error says which entry of which table is wrong.
fn compile_entries<T>(
    entries: &[RuleEntry],
    table: &str,
    compile: fn(&RuleEntry) -> Result<T>,
) -> Result<Vec<T>> {
    let mut compiled = Vec::new();
    for (entry, number) in entries.iter().zip(1..) {
        let position = || format!("[[findings.{table}]] number {number}");
        compiled.push(compile(entry).with_context(position)?);
    }
    Ok(compiled)
}

impl Silence {
    fn new(entry: &RuleEntry) -> Result<Silence> {
        let rules = match &entry.rule {
            Some(rules) => Some(patterns::compile(rules.list(), false)?),
            None => None,
        };
        let conditions = Conditions::new(entry)?;
        ensure!(
            rules.is_some() || !conditions.is_empty(),
            "a silence needs at least one of rule, path, program, host and tool"
        );
        Ok(Silence { rules, conditions })
    }

    fn matches(
        &self,
        PendingFinding {
            event,
            actor,
            matched,
            ..
        }: &PendingFinding,
    ) -> bool {
        self.rules
            .as_ref()
            .is_none_or(|rules| rules.is_match(&*matched.rule))
            && self.conditions.matches_event(event, actor.as_deref())
            && self.conditions.matches_tool(event)
    }
}

impl CustomRuleSpec {
    fn new(entry: &RuleEntry) -> Result<CustomRuleSpec> {
        let name = entry.name.clone().unwrap_or_default();
        let is_valid = (1..=NAME_MAX).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            is_valid,
            "a rule needs a name of up to 64 ASCII characters, with no spaces"
        );
        ensure!(
            !BUILT_IN.contains(&&*name),
            "{name} is a built-in rule; set its severity in \
                [findings.severity], or use another name"
        );
        let conditions = Conditions::new(entry)?;
        if conditions.is_empty() || (conditions.path.is_some() && conditions.host.is_some()) {
            bail!(
                "a rule needs at least one of path, host, program and \
                tool, but not both path and host"
            );
        }
        ensure!(
            entry.access.is_none() || conditions.path.is_some(),
            "access applies only to a rule that has a path"
        );
        Ok(CustomRuleSpec {
            name,
            severity: entry.severity.unwrap_or(Severity::Medium),
            advice: entry.advice.clone().unwrap_or_default(),
            access: entry.access,
            conditions,
        })
    }
}
