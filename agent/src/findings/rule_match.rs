//! A rule's match on an event, and the pending finding that holds it until the cause is final.

use std::borrow::Cow;
use std::sync::Arc;

use super::actors::Actor;
use super::verbs::RAN;
use crate::event::{Cause, Event, File, Kind, Net, ProcessId, Severity};
use crate::hash::fingerprint;

/// What makes two matches of one rule the same incident, which is reported once.
#[derive(Clone, Copy, PartialEq)]
pub enum Grouping {
    /// One subject, anywhere in the sandbox.
    Subject,
    /// One subject, in one call or process tree.
    SubjectInScope,
    /// Anything in one call or process tree.
    Scope,
    /// Anything in one subtree of unexplained processes.
    Branch,
}

/// The finding's summary is "{actor} {verb} {subject}{remark}. {advice}".
#[derive(Clone)]
pub struct RuleMatch {
    pub rule: Cow<'static, str>,
    pub severity: Severity,
    pub verb: &'static str,
    pub subject: Arc<str>,
    pub remark: String,
    pub advice: Cow<'static, str>,
    pub grouping: Grouping,
    /// The `seq` of each earlier event that is part of the evidence.
    pub earlier_events: Vec<u64>,
    /// The connection that the subject was downloaded from.
    pub origin: Option<Box<Net>>,
}

impl RuleMatch {
    pub fn new(
        rule: &'static str,
        severity: Severity,
        verb: &'static str,
        subject: impl Into<Arc<str>>,
    ) -> RuleMatch {
        RuleMatch {
            rule: rule.into(),
            severity,
            verb,
            subject: subject.into(),
            remark: String::new(),
            advice: "".into(),
            grouping: Grouping::SubjectInScope,
            earlier_events: Vec::new(),
            origin: None,
        }
    }

    pub fn with_remark(self, remark: impl Into<String>) -> RuleMatch {
        RuleMatch {
            remark: remark.into(),
            ..self
        }
    }

    pub fn with_advice(self, advice: impl Into<Cow<'static, str>>) -> RuleMatch {
        RuleMatch {
            advice: advice.into(),
            ..self
        }
    }

    pub fn grouped_by(self, grouping: Grouping) -> RuleMatch {
        RuleMatch { grouping, ..self }
    }
}

/// As in " (AWS credentials)". If a link gives the file the name that it is known by, that is said.
pub fn remark_on(file: &File, description: &str) -> String {
    match &file.alias {
        Some(alias) => format!(" (as {alias}, {description})"),
        None => format!(" ({description})"),
    }
}

/// A match, with its event, whose cause may still be revised.
#[derive(Clone)]
pub struct PendingFinding {
    pub seq: u64,
    pub event: Event,
    pub actor: Option<Arc<Actor>>,
    pub matched: RuleMatch,
}

impl PendingFinding {
    pub fn cause(&self) -> Option<&Cause> {
        self.event.cause.as_deref()
    }

    /// The name of the agent, if the event is its housekeeping.
    pub fn owner(&self) -> Option<&str> {
        self.cause()?.owner.as_deref()
    }

    /// Whether the event is an agent's housekeeping on one of its own files.
    pub fn is_agent_on_own_file(&self) -> bool {
        let keeper = self
            .event
            .file
            .as_ref()
            .and_then(|file| file.agent.as_deref());
        keeper.is_some() && keeper == self.owner()
    }

    /// Takes the new cause from a `cause.update` event, and returns whether that applied to it.
    pub fn apply_cause_update(&mut self, update: &Event) -> bool {
        let (Some(target), Some(process)) = (&update.detail().update, &self.event.process) else {
            return false;
        };
        let applies = target.process == Some(process.id) || target.events.contains(&self.seq);
        if applies {
            self.event.cause.clone_from(&update.cause);
        }
        applies
    }

    /// Identifies the call, the process tree or the server that the event belongs to.
    pub fn scope(&self) -> u64 {
        if let Some(call) = self.event.call() {
            return fingerprint(&[call.as_bytes()]);
        }
        match &self.actor {
            Some(actor) if self.matched.grouping == Grouping::Branch => hash_id(actor.branch),
            Some(actor) => hash_id(actor.tree),
            None => {
                let tool = self.event.detail().tool.as_ref();
                let server = tool.and_then(|tool| tool.server.as_deref());
                fingerprint(&[server.unwrap_or_default().as_bytes()])
            }
        }
    }

    /// Equal for matches of one rule and severity, by one process in one call.
    pub fn process_key(&self) -> u64 {
        let process = self.actor.as_ref().map_or(0, |actor| hash_id(actor.id));
        fingerprint(&[
            self.matched.rule.as_bytes(),
            &[self.matched.severity as u8],
            &process.to_le_bytes(),
            self.event.call().map_or(b"", |call| call.as_bytes()),
        ])
    }

    /// As in " through 127.0.0.1:3128", for a host that a proxy was asked for.
    pub fn route(&self) -> String {
        let Some(net) = &self.event.detail().net else {
            return String::new();
        };
        match (self.event.kind, net.proxy) {
            (Kind::NetDestination, Some(proxy)) => format!(" through {proxy}"),
            _ => String::new(),
        }
    }

    /// Who acted, as the summary names them.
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

fn hash_id(id: ProcessId) -> u64 {
    u64::from(id.pid) ^ (id.start_ticks << 22)
}
