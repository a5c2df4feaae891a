//! What a rule holds against an event, until that event's cause has settled.

use std::borrow::Cow;
use std::sync::Arc;

use super::family::Member;
use super::verbs::RAN;
use crate::event::{Cause, Event, Kind, Net, Severity};

/// What makes two charges of one rule the same incident.
#[derive(Clone, Copy, PartialEq)]
pub enum Grouping {
    /// One subject, anywhere in the sandbox.
    Subject,
    /// One subject, in one call or process tree.
    SubjectInScope,
    /// Anything in one call or process tree.
    Scope,
    /// Anything beneath one process.
    Branch,
}

/// It reads: "{actor} {verb} {subject}{remark}. {advice}".
#[derive(Clone)]
pub struct RuleMatch {
    pub rule: Cow<'static, str>,
    pub severity: Severity,
    pub verb: &'static str,
    pub subject: Arc<str>,
    pub remark: String,
    pub advice: Cow<'static, str>,
    pub grouping: Grouping,
    /// Earlier events that are part of the evidence.
    pub earlier_events: Vec<u64>,
    /// Where its subject came from.
    pub origin: Option<Box<Net>>,
}

impl RuleMatch {
    pub fn new(
        rule: &'static str,
        severity: Severity,
        verb: &'static str,
        subject: impl Into<Arc<str>>,
    ) -> RuleMatch {
        let (remark, advice, earlier_events, origin) = Default::default();
        let (rule, subject) = (rule.into(), subject.into());
        RuleMatch {
            rule,
            severity,
            verb,
            subject,
            remark,
            advice,
            grouping: Grouping::SubjectInScope,
            earlier_events,
            origin,
        }
    }

    pub fn with_advice(self, advice: &'static str) -> RuleMatch {
        RuleMatch {
            advice: advice.into(),
            ..self
        }
    }

    pub fn grouped_by(self, grouping: Grouping) -> RuleMatch {
        RuleMatch { grouping, ..self }
    }
}

#[derive(Clone)]
pub struct PendingFinding {
    pub seq: u64,
    pub event: Event,
    pub actor: Option<Arc<Member>>,
    pub matched: RuleMatch,
}

impl PendingFinding {
    pub fn cause(&self) -> Option<&Cause> {
        self.event.cause.as_deref()
    }

    /// The agent whose housekeeping it is.
    pub fn owner(&self) -> Option<&str> {
        self.cause()?.owner.as_deref()
    }

    /// Gives it the cause that an update has for it, if any.
    pub fn revise(&mut self, update: &Event) {
        let (Some(which), Some(process)) = (&update.detail().update, &self.event.process) else {
            return;
        };
        if which.process == Some(process.id) || which.events.contains(&self.seq) {
            self.event.cause.clone_from(&update.cause);
        }
    }

    /// The subject of its sentence.
    pub fn actor_name(&self) -> String {
        match (&self.actor, &self.event.detail().tool) {
            (Some(actor), _)
                if RAN.contains(&self.matched.verb) && self.event.kind == Kind::ProcessExec =>
            {
                actor.launcher.to_string()
            }
            (Some(actor), _) => actor.name.to_string(),
            (_, Some(tool)) if self.event.kind == Kind::ToolDefine => {
                format!("The server {}", tool.server.as_deref().unwrap_or_default())
            }
            (_, Some(_)) => "The agent".into(),
            _ => "The sandbox".into(),
        }
    }
}
