//! How much an event deserves attention, numbered as in OCSF.

use std::str::FromStr;

use crate::event::{Action, Condition, Event};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    #[default]
    Info = 1,
    Low,
    Medium,
}

impl Severity {
    pub fn of(event: &Event) -> Severity {
        let detail = event.detail();
        let is_denied = detail.policy.as_ref().is_some_and(|policy| policy.action == Action::Deny);
        let is_degraded = detail.health.as_ref().is_some_and(|health| health.state == Condition::Degraded);
        if is_denied || is_degraded || detail.gap.is_some() {
            Severity::Medium
        } else if event.error.is_some() && !event.routine {
            Severity::Low
        } else {
            Severity::Info
        }
    }
}

impl FromStr for Severity {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Severity> {
        match name {
            "info" => Ok(Severity::Info),
            "low" => Ok(Severity::Low),
            "medium" => Ok(Severity::Medium),
            _ => anyhow::bail!("the severities are info, low and medium"),
        }
    }
}
