//! The rules that the config adds.

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::Kind;
use crate::findings::deed::Deed;
use crate::findings::rule_match::{PendingFinding, RuleMatch};
use crate::findings::settings::AccessSetting;
use crate::findings::verbs;

/// Which of them.
pub struct CustomRule(pub usize);

impl Rule for CustomRule {
    fn check(
        &mut self,
        ObservedEvent {
            event,
            deed,
            actor,
            context,
            ..
        }: &ObservedEvent,
    ) -> Option<RuleMatch> {
        let rule = context.policy.custom_rules.get(self.0)?;
        let (has_path, has_host) = (
            rule.conditions.path.is_some(),
            rule.conditions.host.is_some(),
        );
        let is_of_tool_alone = !has_path && !has_host && rule.conditions.program.is_none();
        let allows =
            |access: AccessSetting| has_path && rule.access.is_none_or(|wanted| wanted == access);
        let (verbs, subject) = match *deed {
            Deed::Read(path) if allows(AccessSetting::Read) => (verbs::READ, path.clone()),
            Deed::Write(path) if allows(AccessSetting::Write) => (verbs::WROTE, path.clone()),
            Deed::Alter(path) if allows(AccessSetting::Write) => {
                (verbs::for_change(event), path.clone())
            }
            Deed::Connect(net) if has_host || (has_path && rule.access.is_none()) => {
                (verbs::CONNECTED, net.endpoint().into())
            }
            Deed::Resolve(name) if has_host => (["looked up"; 2], name.into()),
            Deed::Run(process) if !has_host && !is_of_tool_alone && rule.access.is_none() => {
                (verbs::RAN, process.exe.clone()?)
            }
            _ if is_of_tool_alone => (["called"; 2], event.tool_of(Kind::ToolStart)?.name.clone()),
            _ => return None,
        };
        // Another call's deeds must not crowd out this one's.
        let may_be_its_tool = event.call().is_none() || rule.conditions.matches_tool(event);
        (may_be_its_tool
            && rule
                .conditions
                .matches_event(event, actor.map(|actor| &**actor)))
        .then(|| RuleMatch {
            rule: rule.name.clone().into(),
            advice: rule.advice.clone().into(),
            ..RuleMatch::new("", rule.severity, verbs::for_outcome(event, verbs), subject)
        })
    }

    fn confirm(&self, pending: &mut PendingFinding, context: &RuleContext) -> bool {
        context
            .policy
            .custom_rules
            .get(self.0)
            .is_some_and(|rule| rule.conditions.matches_tool(&pending.event))
    }
}
