//! What the config says of findings: severities, silences and rules of the user's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use globset::GlobSet;
use serde::{Deserialize, Serialize};

use super::baseline::{Baseline, Known};
use super::family::Member;
use super::patterns::{self, GlobList};
use super::rule_match::PendingFinding;
use super::rules::BUILT_IN;
use crate::event::{Event, Kind, Severity};

const NAME_MAX: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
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

/// A silence, or a rule.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RuleEntry {
    rule: Option<GlobList>,
    name: Option<String>,
    severity: Option<Severity>,
    advice: Option<String>,
    access: Option<AccessSetting>,
    path: Option<GlobList>,
    program: Option<GlobList>,
    host: Option<GlobList>,
    tool: Option<GlobList>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccessSetting {
    Read,
    Write,
}

/// Settings and a baseline, ready to be applied.
#[derive(Default)]
pub struct Policy {
    severities: BTreeMap<String, SeveritySetting>,
    silences: Vec<(Option<GlobSet>, Conditions)>,
    pub(super) custom_rules: Vec<CustomRuleSpec>,
    pub(super) baseline: Option<Arc<Known>>,
}

pub struct CustomRuleSpec {
    pub name: String,
    pub severity: Severity,
    pub advice: String,
    pub access: Option<AccessSetting>,
    pub conditions: Conditions,
}

/// Each that is given must hold.
pub struct Conditions {
    pub path: Option<GlobSet>,
    pub program: Option<GlobSet>,
    pub host: Option<GlobSet>,
    pub tool: Option<GlobSet>,
}

impl Settings {
    /// The names in it that no rule has.
    pub fn unknown_rules(&self) -> Vec<(&str, &str)> {
        let known: Vec<&str> = BUILT_IN
            .into_iter()
            .chain(self.rule.iter().filter_map(|it| it.name.as_deref()))
            .collect();
        let silenced = self
            .silence
            .iter()
            .filter_map(|it| it.rule.as_ref())
            .flat_map(GlobList::list);
        let named = self.severity.keys().chain(silenced).map(String::as_str);
        let nearest = |name: &str| {
            known
                .iter()
                .copied()
                .min_by_key(|it| strsim::levenshtein(name, it))
                .unwrap_or_default()
        };
        named
            .filter(|name| !name.contains('*') && !known.contains(name))
            .map(|name| (name, nearest(name)))
            .collect()
    }
}

impl Policy {
    pub fn new(settings: &Settings, baseline: Option<&Baseline>) -> Result<Policy> {
        let silence = |entry: &RuleEntry| {
            let rules = entry
                .rule
                .as_ref()
                .map(|rules| patterns::compile(rules.list(), false))
                .transpose()?;
            let conditions = Conditions::new(entry)?;
            ensure!(
                rules.is_some() || !conditions.is_empty(),
                "give it a rule, a path, a program, a host or a tool"
            );
            Ok((rules, conditions))
        };
        Ok(Policy {
            severities: settings.severity.clone(),
            silences: numbered(&settings.silence, "silence", silence)?,
            custom_rules: numbered(&settings.rule, "rule", CustomRuleSpec::new)?,
            baseline: baseline
                .map(|baseline| Known::new(baseline).map(Arc::new))
                .transpose()?,
        })
    }

    pub(super) fn is_silenced(
        &self,
        PendingFinding {
            event,
            actor,
            matched,
            ..
        }: &PendingFinding,
    ) -> bool {
        self.silences.iter().any(|(rules, conditions)| {
            rules
                .as_ref()
                .is_none_or(|rules| rules.is_match(&*matched.rule))
                && conditions.matches_event(event, actor.as_deref())
                && conditions.matches_tool(event)
        })
    }

    /// Whether a suspect is to be a finding, whose severity is then the config's.
    pub(super) fn upholds(&self, pending: &mut PendingFinding) -> bool {
        let severity = match self.severities.get(&*pending.matched.rule) {
            Some(SeveritySetting::Off) => return false,
            Some(SeveritySetting::Low) => Severity::Low,
            Some(SeveritySetting::Medium) => Severity::Medium,
            Some(SeveritySetting::High) => Severity::High,
            None => pending.matched.severity,
        };
        pending.matched.severity = severity;
        !self.is_silenced(pending)
    }
}

fn numbered<T>(
    entries: &[RuleEntry],
    sort: &str,
    build: impl Fn(&RuleEntry) -> Result<T>,
) -> Result<Vec<T>> {
    let build = |(entry, number): (&RuleEntry, u32)| {
        build(entry).with_context(|| format!("[[findings.{sort}]] number {number}"))
    };
    entries.iter().zip(1..).map(build).collect()
}

impl CustomRuleSpec {
    fn new(entry: &RuleEntry) -> Result<CustomRuleSpec> {
        let is_plain = |name: &String| {
            (1..=NAME_MAX).contains(&name.len()) && name.bytes().all(|it| it.is_ascii_graphic())
        };
        let name = entry
            .name
            .clone()
            .filter(is_plain)
            .context("give it a name of up to 64 letters, with no spaces")?;
        ensure!(
            !BUILT_IN.contains(&&*name),
            "{name} is built in; tune that under [findings.severity], or use another name"
        );
        let conditions = Conditions::new(entry)?;
        if conditions.is_empty() || (conditions.path.is_some() && conditions.host.is_some()) {
            bail!("give it a path or a host, a program, or a tool");
        }
        ensure!(
            entry.access.is_none() || conditions.path.is_some(),
            "access needs a path"
        );
        let (severity, advice) = (
            entry.severity.unwrap_or(Severity::Medium),
            entry.advice.clone().unwrap_or_default(),
        );
        Ok(CustomRuleSpec {
            name,
            severity,
            advice,
            access: entry.access,
            conditions,
        })
    }
}

impl Conditions {
    fn new(entry: &RuleEntry) -> Result<Conditions> {
        let compile = |given: &Option<GlobList>, spell: fn(&String) -> String| {
            given
                .as_ref()
                .map(|given| patterns::compile(given.list().iter().map(spell), false))
                .transpose()
        };
        // The sandbox's home and working folder need not be ours, so these fit at any depth.
        let anchored = |glob: &String| match glob.trim_start_matches("~/").trim_start_matches("./") {
            absolute if absolute.starts_with(['/', '*']) => absolute.to_owned(),
            relative => format!("**/{relative}"),
        } + if glob.ends_with('/') { "**" } else { "" };
        let range = entry
            .host
            .iter()
            .flat_map(GlobList::list)
            .find(|host| host.contains('/'));
        ensure!(
            range.is_none(),
            "a host is a name or an address, with no scheme; write a range as a glob, such as 10.9.*"
        );
        Ok(Conditions {
            path: compile(&entry.path, anchored)?,
            program: compile(&entry.program, String::clone)?,
            host: compile(&entry.host, |host| host.to_ascii_lowercase())?,
            tool: compile(&entry.tool, String::clone)?,
        })
    }

    fn is_empty(&self) -> bool {
        [&self.path, &self.program, &self.host, &self.tool]
            .iter()
            .all(|condition| condition.is_none())
    }

    /// All but the tool, which is not known for sure until the cause has settled.
    pub fn matches_event(&self, event: &Event, actor: Option<&Member>) -> bool {
        let (detail, exe) = (
            event.detail(),
            event
                .process
                .as_ref()
                .and_then(|process| process.exe.as_deref()),
        );
        let script = actor.and_then(|actor| actor.script.as_deref());
        let is_path = |globs: &GlobSet| {
            event
                .paths()
                .chain(script.filter(|_| event.kind == Kind::ProcessExec))
                .any(|path| globs.is_match(path))
        };
        let is_program = |globs: &GlobSet| {
            let names = [
                actor.map(|actor| &*actor.name),
                event.process.as_ref().and_then(|process| process.name()),
            ];
            names
                .into_iter()
                .chain([exe, script])
                .flatten()
                .any(|program| globs.is_match(program))
        };
        let is_host = |globs: &GlobSet| {
            let of_net = detail.net.iter().flat_map(|net| {
                let hosts = net
                    .host
                    .clone()
                    .into_iter()
                    .chain(net.address.map(|address| address.to_string()));
                hosts.flat_map(|host| [format!("{host}:{}", net.port.unwrap_or(0)), host])
            });
            of_net
                .chain(detail.dns.iter().map(|dns| dns.name.clone()))
                .any(|host| globs.is_match(host))
        };
        self.path.as_ref().is_none_or(is_path)
            && self.host.as_ref().is_none_or(is_host)
            && self.program.as_ref().is_none_or(is_program)
    }

    /// An agent puts `mcp__SERVER__` before the name that a server gives its tool, and either will do.
    pub fn matches_tool(&self, event: &Event) -> bool {
        let name = event.tool_name();
        let mut names = name
            .into_iter()
            .flat_map(|name| [Some(&**name), name.rsplit("__").next()])
            .flatten();
        self.tool
            .as_ref()
            .is_none_or(|globs| names.any(|name| globs.is_match(name)))
    }
}
