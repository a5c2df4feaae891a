//! The rules that the config adds.

use super::{Context, Rule, Sight};
use crate::event::Kind;
use crate::findings::charge::{self, Charge, Suspect, tried};
use crate::findings::deed::Deed;
use crate::findings::settings::Use;

/// Which of them.
pub struct Own(pub usize);

impl Rule for Own {
    fn see(
        &mut self,
        Sight {
            event,
            deed,
            actor,
            context,
            ..
        }: &Sight,
    ) -> Option<Charge> {
        let rule = context.policy.own_rules.get(self.0)?;
        let (has_path, has_host) = (
            rule.conditions.path.is_some(),
            rule.conditions.host.is_some(),
        );
        let is_of_tool_alone = !has_path && !has_host && rule.conditions.program.is_none();
        let allows = |access: Use| has_path && rule.access.is_none_or(|wanted| wanted == access);
        let (verbs, subject) = match *deed {
            Deed::Read(path) if allows(Use::Read) => (charge::READ, path.clone()),
            Deed::Write(path) if allows(Use::Write) => (charge::WROTE, path.clone()),
            Deed::Alter(path) if allows(Use::Write) => (charge::changed(event), path.clone()),
            Deed::Connect(net) if has_host || (has_path && rule.access.is_none()) => {
                (charge::CONNECTED, net.endpoint().into())
            }
            Deed::Resolve(name) if has_host => (["looked up"; 2], name.into()),
            Deed::Run(process) if !has_host && !is_of_tool_alone && rule.access.is_none() => {
                (charge::RAN, process.exe.clone()?)
            }
            _ if is_of_tool_alone => (["called"; 2], event.tool_of(Kind::ToolStart)?.name.clone()),
            _ => return None,
        };
        // Another call's deeds must not crowd out this one's.
        let may_be_its_tool = event.call().is_none() || rule.conditions.fit_tool(event);
        (may_be_its_tool && rule.conditions.fit_deed(event, actor.map(|actor| &**actor))).then(
            || Charge {
                rule: rule.name.clone().into(),
                advice: rule.advice.clone().into(),
                ..Charge::new("", rule.severity, tried(event, verbs), subject)
            },
        )
    }

    fn confirm(&self, suspect: &mut Suspect, context: &Context) -> bool {
        context
            .policy
            .own_rules
            .get(self.0)
            .is_some_and(|rule| rule.conditions.fit_tool(&suspect.event))
    }
}
