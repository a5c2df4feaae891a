//! What a rule holds against an event, until that event's cause has settled.

use std::borrow::Cow;
use std::sync::Arc;

use super::family::Member;
use crate::event::{Cause, Event, Kind, Net, Severity};

/// What makes two charges of one rule the same incident.
#[derive(Clone, Copy, PartialEq)]
pub enum Incident {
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
pub struct Charge {
    pub rule: Cow<'static, str>,
    pub severity: Severity,
    pub verb: &'static str,
    pub subject: Arc<str>,
    pub remark: String,
    pub advice: Cow<'static, str>,
    pub incident: Incident,
    /// Earlier events that are part of the evidence.
    pub earlier: Vec<u64>,
    /// Where its subject came from.
    pub origin: Option<Box<Net>>,
}

impl Charge {
    pub fn new(
        rule: &'static str,
        severity: Severity,
        verb: &'static str,
        subject: impl Into<Arc<str>>,
    ) -> Charge {
        let (remark, advice, earlier, origin) = Default::default();
        let (rule, subject) = (rule.into(), subject.into());
        Charge {
            rule,
            severity,
            verb,
            subject,
            remark,
            advice,
            incident: Incident::SubjectInScope,
            earlier,
            origin,
        }
    }

    pub fn advising(self, advice: &'static str) -> Charge {
        Charge {
            advice: advice.into(),
            ..self
        }
    }

    pub fn once_for(self, incident: Incident) -> Charge {
        Charge { incident, ..self }
    }
}

#[derive(Clone)]
pub struct Suspect {
    pub seq: u64,
    pub event: Event,
    pub actor: Option<Arc<Member>>,
    pub charge: Charge,
}

impl Suspect {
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
    pub fn who(&self) -> String {
        match (&self.actor, &self.event.detail().tool) {
            (Some(actor), _)
                if RAN.contains(&self.charge.verb) && self.event.kind == Kind::ProcessExec =>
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

/// The first verb for what was done, and the second for what was refused.
pub fn tried(event: &Event, [done, attempted]: [&'static str; 2]) -> &'static str {
    if event.error.is_none() {
        done
    } else {
        attempted
    }
}

/// For any change to a file.
pub fn changed(event: &Event) -> [&'static str; 2] {
    match event.kind {
        Kind::FileDelete => ["deleted", "tried to delete"],
        Kind::FileMkdir => ["made", "tried to make"],
        Kind::FileOpen => WROTE,
        _ => ["changed", "tried to change"],
    }
}

pub const READ: [&str; 2] = ["read", "tried to read"];
pub const WROTE: [&str; 2] = ["wrote", "tried to write"];
pub const RAN: [&str; 2] = ["ran", "tried to run"];
pub const CONNECTED: [&str; 2] = ["connected to", "tried to connect to"];
