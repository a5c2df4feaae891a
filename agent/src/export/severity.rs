//! How much an event deserves attention. `None` is mere information.

use anyhow::{Result, anyhow};
use clap::ValueEnum;

use crate::event::{Event, HealthState, Severity};

pub fn of(event: &Event) -> Option<Severity> {
    let detail = event.detail();
    let is_degraded = detail
        .health
        .as_ref()
        .is_some_and(|health| health.state == HealthState::Degraded);
    let logged = detail.log.as_ref().and_then(|log| log.severity);
    match &detail.finding {
        Some(finding) => Some(finding.severity),
        None if event.is_denial() || is_degraded || detail.gap.is_some() => {
            logged.max(Some(Severity::Medium))
        }
        None if logged.is_some() => logged,
        None if event.error.is_some() && !event.routine => Some(Severity::Low),
        None => None,
    }
}

pub fn parse(name: &str) -> Result<Option<Severity>> {
    if name == "info" {
        return Ok(None);
    }
    Severity::from_str(name, false)
        .map(Some)
        .map_err(|_| anyhow!("the severities are info, low, medium and high"))
}
