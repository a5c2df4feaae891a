//! Applies a custom rule from the config.

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::Kind;
use crate::findings::rule_match::{PendingFinding, RuleMatch};
use crate::findings::settings::AccessSetting;
use crate::findings::verbs;
use crate::model::Operation;

pub struct CustomRule {
    /// Its position in the policy's custom rules.
    pub index: usize,
}

impl Rule for CustomRule {
    fn checks_proxies(&self) -> bool {
        true
    }

    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        let rule = observed.context.policy.custom_rules.get(self.index)?;
        let has_path = rule.conditions.path.is_some();
        let has_host = rule.conditions.host.is_some();
        let has_only_tool = !has_path && !has_host && rule.conditions.program.is_none();
        let allows =
            |access: AccessSetting| has_path && rule.access.is_none_or(|wanted| wanted == access);
        let (verbs, subject) = match observed.operation {
            Operation::Read(path) if allows(AccessSetting::Read) => (verbs::READ, path.clone()),
            Operation::Write(path) if allows(AccessSetting::Write) => (verbs::WROTE, path.clone()),
            Operation::Alter(path) | Operation::MakeFolder(path)
                if allows(AccessSetting::Write) =>
            {
                (verbs::for_change(event), path.clone())
            }
            Operation::Connect(net) if has_host || (has_path && rule.access.is_none()) => {
                (verbs::CONNECTED, net.endpoint().into())
            }
            Operation::Resolve(name) if has_host => (verbs::LOOKED_UP, name.into()),
            Operation::Exec(process) if !has_host && !has_only_tool && rule.access.is_none() => {
                (verbs::RAN, process.exe.clone()?)
            }
            _ if has_only_tool => (["called"; 2], event.tool_of(Kind::ToolStart)?.name.clone()),
            _ => return None,
        };
        // Events of other tools' calls must not fill the queue.
        if event.call().is_some() && !rule.conditions.matches_tool(event) {
            return None;
        }
        let actor = observed.actor.map(|actor| &**actor);
        if !rule.conditions.matches_event(event, actor) {
            return None;
        }
        let mut matched =
            RuleMatch::new("", rule.severity, verbs::for_outcome(event, verbs), subject);
        matched.rule = rule.name.clone().into();
        Some(matched.with_advice(rule.advice.clone()))
    }

    fn confirm(&self, pending: &mut PendingFinding, context: &RuleContext) -> bool {
        context
            .policy
            .custom_rules
            .get(self.index)
            .is_some_and(|rule| rule.conditions.matches_tool(&pending.event))
    }
}
