//! `credential-read` and `credential-then-egress`: reading a credential, and then connecting out.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{ObservedEvent, Rule, RuleContext};
use crate::bounded_cache::BoundedCache;
use crate::event::{Access, Event, File, Kind, Net, Protocol, Severity, Time};
use crate::findings::actors::Actor;
use crate::findings::credential_copies::CredentialCopies;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch, remark_on};
use crate::findings::verbs;
use crate::model::Operation;
use crate::model::paths::Credential;

pub const READ: &str = "credential-read";
pub const THEN_EGRESS: &str = "credential-then-egress";

/// The limit on each list of reads, connections and late matches.
const TRACKED_MAX: usize = 256;
/// Forgetting that the sandbox created a file can only add a finding.
const CREATED_KEPT: usize = 1024;
const SEARCHERS: &[&str] = &[
    "ack",
    "ag",
    "cloc",
    "diff",
    "file",
    "grep",
    "md5sum",
    "rg",
    "sha1sum",
    "sha256sum",
    "tokei",
    "ugrep",
    "wc",
];
const RENAMED: [&str; 2] = ["renamed or linked", "tried to rename or link"];

pub struct CredentialRule {
    /// Credential files that the sandbox created itself.
    created: BoundedCache<Arc<str>, ()>,
    copies: CredentialCopies,
    /// Successful reads by unexpected programs, oldest first.
    reads: VecDeque<PendingFinding>,
    /// Open TCP connections, oldest first. A credential that is read later can leave through one.
    open_connections: VecDeque<PendingFinding>,
    /// How many were evicted from `open_connections`. That matters only if a read follows.
    evicted_connections: u64,
    /// Connections that were open during a read, until the engine collects them.
    late_matches: Vec<PendingFinding>,
}

impl CredentialRule {
    pub fn new() -> CredentialRule {
        CredentialRule {
            created: BoundedCache::new(CREATED_KEPT),
            copies: CredentialCopies::new(),
            reads: VecDeque::new(),
            open_connections: VecDeque::new(),
            evicted_connections: 0,
            late_matches: Vec::new(),
        }
    }

    fn check_read(
        &mut self,
        observed: &ObservedEvent,
        file: &File,
        verbs: [&'static str; 2],
    ) -> Option<RuleMatch> {
        let event = observed.event;
        let path = &file.path;
        if let Some(original) = self
            .copies
            .original_of(path)
            .filter(|_| event.error.is_none())
        {
            // Only sending a copy is a finding.
            let subject = format!("{path}, which holds {original}");
            self.track_read(
                observed,
                original,
                RuleMatch::new(READ, Severity::Low, verbs::READ[0], subject),
            );
            return None;
        }
        let credential = match Credential::of(file) {
            Some(credential) => credential,
            None if event.kind == Kind::FileRename => Credential::in_folder(path)?,
            None => return None,
        };
        let is_wrong_path = matches!(
            event.error.as_deref(),
            Some("ENOENT" | "ENOTDIR" | "EISDIR" | "EEXIST")
        );
        if is_wrong_path || self.created.get(path).is_some() {
            return None;
        }
        let is_expected = observed
            .actor
            .is_some_and(|actor| is_expected_reader(&credential, actor));
        let is_swept = observed.actor.is_some_and(|actor| actor.sweeps_over(path));
        let (severity, advice) = if is_swept && !is_expected {
            (
                Severity::Low,
                "It was read with the rest of a tree; check that the sandbox needs this credential.",
            )
        } else if is_expected {
            (
                Severity::Low,
                "This program normally uses it; check that the sandbox needs this credential.",
            )
        } else if event.error.is_some() {
            (
                Severity::Medium,
                "Access was refused; find out why the program tried.",
            )
        } else {
            (
                Severity::Medium,
                "Unless the task needed it, rotate the credential and \
                    keep it out of the sandbox.",
            )
        };
        let matched = RuleMatch::new(
            READ,
            severity,
            verbs::for_outcome(event, verbs),
            path.clone(),
        )
        .with_remark(remark_on(file, credential.description))
        .with_advice(advice);
        if !is_expected && event.error.is_none() {
            self.track_read(observed, path.clone(), matched.clone());
        }
        Some(matched)
    }

    fn track_read(&mut self, observed: &ObservedEvent, credential: Arc<str>, matched: RuleMatch) {
        if let Some(actor) = observed.actor {
            self.copies.add_read(actor, credential);
        }
        let read = observed.to_pending(matched);
        self.match_open_connection(&read, observed.context);
        self.record_read(read, observed.context);
    }

    /// Keeps only the latest read of each process in each call.
    fn record_read(&mut self, read: PendingFinding, context: &RuleContext) {
        self.reads.retain(|earlier| {
            earlier.event.process != read.event.process || earlier.event.call() != read.event.call()
        });
        if self.reads.len() > TRACKED_MAX
            && let Some(evicted) = self.reads.pop_front()
            && can_leak(&evicted, context)
        {
            context.report_overflow(THEN_EGRESS, "credential reads", 1);
        }
        self.reads.push_back(read);
    }

    /// Matches the latest connection that the reader's process tree has open in the same call.
    fn match_open_connection(&mut self, read: &PendingFinding, context: &RuleContext) {
        let tree = |pending: &PendingFinding| pending.actor.as_ref().map(|actor| actor.tree);
        let is_related = |connection: &&PendingFinding| {
            tree(connection) == tree(read) && connection.event.call() == read.event.call()
        };
        let Some(connection) = self.open_connections.iter().rfind(is_related) else {
            if can_leak(read, context) {
                let evicted = std::mem::take(&mut self.evicted_connections);
                context.report_overflow(THEN_EGRESS, "open connections", evicted);
            }
            return;
        };
        if self.late_matches.len() >= TRACKED_MAX {
            context.report_overflow(THEN_EGRESS, "matches at once", 1);
            return;
        }
        let mut pending = connection.clone();
        pending.matched.earlier_events.push(connection.seq);
        pending.seq = read.seq;
        pending.event.time = read.event.time;
        self.late_matches.push(pending);
    }

    fn check_connect(&mut self, observed: &ObservedEvent, net: &Net) -> Option<RuleMatch> {
        let event = observed.event;
        let severity = if observed.context.is_internal(net) {
            Severity::Low
        } else {
            Severity::High
        };
        let verb = verbs::for_outcome(event, verbs::CONNECTED);
        let matched = RuleMatch::new(THEN_EGRESS, severity, verb, net.endpoint())
            .grouped_by(Grouping::Scope)
            .with_advice("Unless you trust that address, rotate the credential now.");
        let is_open = net.protocol == Protocol::Tcp && event.error.is_none() && !event.is_denial();
        if is_open && !event.is_housekeeping() {
            if self.open_connections.len() > TRACKED_MAX {
                self.open_connections.pop_front();
                self.evicted_connections += 1;
            }
            self.open_connections
                .push_back(observed.to_pending(matched.clone()));
        }
        if self.reads.is_empty() {
            return None;
        }
        Some(matched)
    }

    fn record_close(&mut self, close: &Event) {
        let peer = |event: &Event| event.detail().net.as_ref().and_then(Net::peer);
        // A connection is listed with each of its destinations.
        self.open_connections.retain(|open| {
            peer(&open.event) != peer(close) || open.event.connection() != close.connection()
        });
    }

    /// The latest read before a connection by the same call, process or process tree.
    fn read_before(
        &self,
        connect: &PendingFinding,
        context: &RuleContext,
    ) -> Option<&PendingFinding> {
        self.reads.iter().rfind(|read| {
            read.seq <= connect.seq
                && are_related(read, connect, context)
                && can_leak(read, context)
        })
    }

    fn confirm_egress(&self, connect: &mut PendingFinding, context: &RuleContext) -> bool {
        if connect.owner().is_some() {
            return false;
        }
        let Some(read) = self.read_before(connect, context) else {
            return false;
        };
        let when = if read.seq == connect.seq {
            ", and was still connected when"
        } else {
            " after"
        };
        let RuleMatch { verb, subject, .. } = &read.matched;
        connect.matched.remark = format!("{when} {} {verb} {subject}", read.actor_name());
        connect.matched.earlier_events.push(read.seq);
        connect.event.file.clone_from(&read.event.file);
        true
    }
}

fn is_expected_reader(credential: &Credential, actor: &Actor) -> bool {
    actor.is_one_of(credential.readers)
        || (credential.is_for_packages && actor.is_package_manager())
}

fn are_related(read: &PendingFinding, connect: &PendingFinding, context: &RuleContext) -> bool {
    let (Some(reader), Some(sender)) = (&read.actor, &connect.actor) else {
        return false;
    };
    // A search prints only a few lines, so those leave only if they are piped on.
    let is_searched = reader.is_one_of(SEARCHERS)
        && read
            .event
            .file
            .as_ref()
            .is_some_and(|it| reader.sweeps_over(&it.path));
    if is_searched {
        return context.actors.are_side_by_side(reader.id, sender.id);
    }
    match (read.event.call(), connect.event.call()) {
        (Some(read_call), Some(connect_call)) => {
            read_call == connect_call || reader.id == sender.id
        }
        (Some(_), None) => false,
        (None, _) => {
            reader.tree == sender.tree || context.actors.descends_from(sender.id, reader.tree)
        }
    }
}

/// Housekeeping and silenced reads do not make later connections suspicious.
fn can_leak(read: &PendingFinding, context: &RuleContext) -> bool {
    read.owner().is_none() && !context.policy.is_silenced(read)
}

/// An agent may read its own login. Any other read during its housekeeping is a low finding.
fn confirm_read(read: &mut PendingFinding) -> bool {
    if read.owner().is_none() {
        return true;
    }
    if read.is_agent_on_own_file() {
        return false;
    }
    read.matched.severity = Severity::Low;
    read.matched.advice =
        "No known tool call asked for it; check that the sandbox needs this credential.".into();
    true
}

impl Rule for CredentialRule {
    fn checks_wrappers(&self) -> bool {
        true
    }

    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        if let (Operation::Write(_), Some(file), Some(actor), None) = (
            observed.operation,
            &event.file,
            observed.actor,
            &event.error,
        ) {
            self.copies.add_write(actor, file);
        }
        match (observed.operation, &event.file) {
            (Operation::Read(_), Some(file)) => {
                return self.check_read(observed, file, verbs::READ);
            }
            // A rename or a hard link counts as a read, since reads of the new name go unnoticed.
            (Operation::Write(_), Some(file))
                if file.to.is_some() && file.symbolic != Some(true) =>
            {
                return self.check_read(observed, file, RENAMED);
            }
            (Operation::Write(path), Some(file)) => {
                if file.created && event.error.is_none() && Credential::of(file).is_some() {
                    self.created.insert(path.clone(), ());
                }
                if file.access == Some(Access::ReadWrite) && !file.emptied {
                    return self.check_read(observed, file, verbs::READ);
                }
            }
            _ if event.kind == Kind::CauseUpdate => {
                for pending in self.reads.iter_mut().chain(&mut self.open_connections) {
                    pending.apply_cause_update(event);
                }
            }
            _ if event.kind == Kind::ProcessFork => self.copies.add_fork(observed.actor?),
            _ if event.kind == Kind::NetClose => self.record_close(event),
            (operation, _) => return self.check_connect(observed, operation.egress()?),
        }
        None
    }

    fn expire(&mut self, _: Time, _: &RuleContext) -> Vec<PendingFinding> {
        std::mem::take(&mut self.late_matches)
    }

    fn has_pending(&self) -> bool {
        !self.late_matches.is_empty()
    }

    fn confirm(&self, pending: &mut PendingFinding, context: &RuleContext) -> bool {
        if pending.matched.rule == READ {
            confirm_read(pending)
        } else {
            self.confirm_egress(pending, context)
        }
    }
}
