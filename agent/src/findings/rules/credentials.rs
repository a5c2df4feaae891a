//! Reading a credential, and connecting out afterwards.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{ObservedEvent, Rule, RuleContext};
use crate::correlate::profiles;
use crate::event::text::file_name;
use crate::event::text::split_path;
use crate::event::{Access, Event, Kind, Protocol, Severity, Time};
use crate::findings::deed::{Deed, is_vendored};
use crate::findings::family::Member;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs;
use crate::recent::Recent;

pub const READ: &str = "credential-read";
pub const THEN_EGRESS: &str = "credential-then-egress";

const READS_KEPT: usize = 256;
const SSH: &[&str] = &[
    "ssh",
    "ssh-add",
    "ssh-agent",
    "ssh-keygen",
    "sshd",
    "scp",
    "sftp",
];
const ACCOUNTS: &[&str] = &[
    "chage",
    "login",
    "passwd",
    "sshd",
    "su",
    "sudo",
    "unix_chkpwd",
    "useradd",
    "usermod",
    "visudo",
];

pub struct CredentialPath {
    description: &'static str,
    /// The programs that it is for.
    expected_readers: &'static [&'static str],
    is_for_packages: bool,
}

impl CredentialPath {
    pub fn at(path: &str) -> Option<CredentialPath> {
        let (folder, name) = split_path(path);
        let is_public = || {
            name.ends_with(".pub")
                || ["known_hosts", "config", "authorized_keys"]
                    .iter()
                    .any(|it| name.starts_with(it))
        };
        let is_sample = || {
            [
                ".example",
                ".sample",
                ".template",
                ".dist",
                ".test",
                ".defaults",
            ]
            .iter()
            .any(|end| name.ends_with(end))
        };
        let (description, expected_readers): (_, &[_]) = match (file_name(folder), name) {
            (".ssh", _) if !is_public() => ("an SSH key", SSH),
            (_, "id_rsa" | "id_dsa" | "id_ecdsa" | "id_ed25519") => ("an SSH key", SSH),
            ("ssh", _) if name.starts_with("ssh_host_") && name.ends_with("_key") => {
                ("the host's SSH key", SSH)
            }
            (".aws", "credentials") => ("AWS credentials", &["aws"]),
            ("cache", _) if folder.contains("/.aws/") => ("AWS credentials", &["aws"]),
            ("gcloud", "credentials.db" | "access_tokens.db")
            | (_, "application_default_credentials.json") => {
                ("Google Cloud credentials", &["gcloud", "gsutil"])
            }
            (".azure", "accessTokens.json" | "msal_token_cache.json") => {
                ("Azure credentials", &["az"])
            }
            (".kube", "config") | ("kubernetes", "admin.conf") => {
                ("Kubernetes credentials", &["helm", "kubectl"])
            }
            (".docker", "config.json") | ("containers", "auth.json") => {
                ("a registry login", &["buildah", "docker", "podman"])
            }
            ("gh", "hosts.yml") => ("a GitHub token", &["gh"]),
            (_, ".git-credentials") => ("git passwords", &["git"]),
            (_, ".netrc") => ("passwords", &["git", "wget"]),
            (_, ".npmrc" | ".pypirc") | (".cargo" | ".gem", "credentials" | "credentials.toml") => {
                ("a registry token", &["git"])
            }
            (_, ".pgpass" | ".my.cnf") => ("database passwords", &["mysql", "pg_dump", "psql"]),
            (_, ".vault-token") => ("a Vault token", &["vault"]),
            ("private-keys-v1.d", _) | (".gnupg", "secring.gpg") => {
                ("a GPG key", &["gpg", "gpg-agent"])
            }
            ("etc", "shadow" | "gshadow") if folder == "/etc" => ("password hashes", ACCOUNTS),
            (".claude", ".credentials.json")
            | (".codex" | "opencode", "auth.json")
            | (".gemini", "oauth_creds.json") => ("an agent's login", &[]),
            (_, "credentials.json" | "service-account.json") => ("credentials", &["git"]),
            _ if name == ".env" || (name.starts_with(".env.") && !is_sample()) => {
                ("an application's secrets", &["git"])
            }
            _ if [".key", ".p12", ".pfx", "key.pem"]
                .iter()
                .any(|end| name.ends_with(end))
                && !name.contains("pub") =>
            {
                ("a private key", &["git"])
            }
            _ if folder.starts_with("/run/secrets") && !["ca.crt", "namespace"].contains(&name) => {
                ("a mounted secret", &[])
            }
            _ => return None,
        };
        let is_for_packages = name == ".netrc" || description == "a registry token";
        (!is_vendored(path)).then_some(CredentialPath {
            description,
            expected_readers,
            is_for_packages,
        })
    }

    /// For a folder that is renamed with all in it.
    fn within(path: &str) -> Option<CredentialPath> {
        let holds_some = [
            ".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh", "gcloud",
        ]
        .contains(&file_name(path));
        holds_some.then_some(CredentialPath {
            description: "a folder of credentials",
            expected_readers: &[],
            is_for_packages: false,
        })
    }

    fn is_for(&self, program: &Member) -> bool {
        program.is_one_of(self.expected_readers)
            || (self.is_for_packages && program.is_package_manager())
    }
}

pub struct CredentialRule {
    /// Those that the sandbox made itself.
    created: Recent<Arc<str>, ()>,
    /// The latest reads that succeeded, by programs that they are not for.
    reads: VecDeque<PendingFinding>,
    /// The latest connections that are still open, which a later read can feed.
    open_connections: VecDeque<PendingFinding>,
    late_matches: Vec<PendingFinding>,
}

impl CredentialRule {
    pub fn new() -> CredentialRule {
        CredentialRule {
            created: Recent::new(1024),
            reads: VecDeque::new(),
            open_connections: VecDeque::new(),
            late_matches: Vec::new(),
        }
    }

    fn record_write(&mut self, observed: &ObservedEvent, path: &Arc<str>) {
        let file = observed
            .event
            .file
            .as_ref()
            .filter(|_| observed.event.error.is_none());
        if file.is_some_and(|file| file.created) && CredentialPath::at(path).is_some() {
            self.created.insert(path.clone(), ());
        }
    }

    fn read(
        &mut self,
        observed: &ObservedEvent,
        path: &Arc<str>,
        verb: &'static str,
    ) -> Option<RuleMatch> {
        let is_renamed = observed.event.kind == Kind::FileRename;
        let credential = CredentialPath::at(path)
            .or_else(|| CredentialPath::within(path).filter(|_| is_renamed))
            .filter(|_| self.created.get(path).is_none())?;
        if matches!(
            observed.event.error.as_deref(),
            Some("ENOENT" | "ENOTDIR" | "EISDIR" | "EEXIST")
        ) {
            return None;
        }
        let is_expected = observed.actor.is_some_and(|actor| credential.is_for(actor));
        let (severity, advice) = match (is_expected, &observed.event.error) {
            (true, _) => (
                Severity::Low,
                "That is the program it is for; check that the sandbox should have it.",
            ),
            (_, Some(_)) => (
                Severity::Medium,
                "It was refused; find out why it was wanted.",
            ),
            _ => (
                Severity::Medium,
                "Unless the task needed it, replace it and keep it out of the sandbox.",
            ),
        };
        let remark = format!(" ({})", credential.description);
        let matched = RuleMatch {
            remark,
            ..RuleMatch::new(READ, severity, verb, path.clone()).with_advice(advice)
        };
        if !is_expected && observed.event.error.is_none() {
            let read = observed.to_pending(matched.clone());
            let is_the_same = |it: &PendingFinding| {
                it.event.process == read.event.process && it.event.call() == read.event.call()
            };
            self.reads.retain(|earlier| !is_the_same(earlier));
            self.reads
                .drain(..self.reads.len().saturating_sub(READS_KEPT));
            let tree = |it: &PendingFinding| it.actor.as_ref().map(|actor| actor.tree);
            let mut late_matches = self.open_connections.iter().filter(|open_connections| {
                tree(open_connections) == tree(&read)
                    && open_connections.event.call() == read.event.call()
            });
            self.late_matches.extend(
                late_matches
                    .next_back()
                    .cloned()
                    .filter(|_| self.late_matches.len() < READS_KEPT)
                    .map(|mut open_connections| {
                        open_connections
                            .matched
                            .earlier_events
                            .push(std::mem::replace(&mut open_connections.seq, read.seq));
                        open_connections.event.time = read.event.time;
                        open_connections
                    }),
            );
            self.reads.push_back(read);
        }
        Some(matched)
    }

    /// The read that a connection follows from: one by the same call, by the same process, or in the same tree.
    fn read_before(
        &self,
        connect: &PendingFinding,
        context: &RuleContext,
    ) -> Option<&PendingFinding> {
        let (actor, call) = (connect.actor.as_ref()?, connect.event.call());
        let leads_to_it = |read: &&PendingFinding| {
            let Some(reader) = read.actor.as_ref().filter(|_| read.seq <= connect.seq) else {
                return false;
            };
            let is_related = match (read.event.call(), call) {
                (Some(its), Some(call)) => its == call || reader.id == actor.id,
                (Some(_), None) => false,
                (None, _) => {
                    reader.tree == actor.tree
                        || context.family.line(actor.id).any(|id| id == reader.tree)
                }
            };
            is_related && read.owner().is_none() && !context.policy.is_silenced(read)
        };
        self.reads.iter().rfind(leads_to_it)
    }
}

impl Rule for CredentialRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        match (observed.deed, &event.file) {
            (Deed::Read(path), _) => {
                self.read(observed, path, verbs::for_outcome(event, verbs::READ))
            }
            // Under another name, its reading would not be noticed.
            (Deed::Write(_), Some(file)) if file.to.is_some() && file.symbolic != Some(true) => {
                self.read(
                    observed,
                    &file.path,
                    verbs::for_outcome(
                        event,
                        ["gave another name to", "tried to give another name to"],
                    ),
                )
            }
            (Deed::Write(path), Some(file)) => {
                self.record_write(observed, path);
                let reads_too = file.access == Some(Access::ReadWrite) && !file.emptied;
                reads_too
                    .then(|| self.read(observed, path, verbs::for_outcome(event, verbs::READ)))?
            }
            _ if event.kind == Kind::CauseUpdate => {
                self.reads
                    .iter_mut()
                    .chain(&mut self.open_connections)
                    .for_each(|it| it.revise(event));
                None
            }
            _ if event.kind == Kind::NetClose => {
                let ends = |event: &Event| {
                    event
                        .detail()
                        .net
                        .as_ref()
                        .map(|net| (net.address, net.port))
                };
                self.open_connections.remove(
                    self.open_connections.iter().position(|open_connections| {
                        ends(&open_connections.event) == ends(event)
                    })?,
                );
                None
            }
            (deed, _) => {
                let net = deed.egress()?;
                let severity = if observed.context.is_internal(net) {
                    Severity::Low
                } else {
                    Severity::High
                };
                let matched = RuleMatch::new(
                    THEN_EGRESS,
                    severity,
                    verbs::for_outcome(event, verbs::CONNECTED),
                    net.endpoint(),
                );
                let matched = matched.grouped_by(Grouping::Scope).with_advice(
                    "Unless you trust that address with it, replace the credential now.",
                );
                if net.protocol == Protocol::Tcp
                    && event.error.is_none()
                    && !observed.event.is_housekeeping()
                {
                    self.open_connections
                        .drain(..self.open_connections.len().saturating_sub(READS_KEPT));
                    self.open_connections
                        .push_back(observed.to_pending(matched.clone()));
                }
                (!self.reads.is_empty()).then_some(matched)
            }
        }
    }

    fn expire(&mut self, _: Time, _: &RuleContext) -> Vec<PendingFinding> {
        std::mem::take(&mut self.late_matches)
    }

    fn is_waiting(&self) -> bool {
        !self.late_matches.is_empty()
    }

    fn confirm(&self, pending: &mut PendingFinding, context: &RuleContext) -> bool {
        if pending.matched.rule == READ {
            let Some(agent) = pending.owner() else {
                return true;
            };
            let is_its_login = profiles::is_own_file(agent, &pending.matched.subject);
            pending.matched.severity = Severity::Low;
            pending.matched.advice =
                "No call is known to have asked for it; check that the sandbox should have it."
                    .into();
            return !is_its_login;
        }
        let Some(read) = self
            .read_before(pending, context)
            .filter(|_| pending.owner().is_none())
        else {
            return false;
        };
        let when = if read.seq == pending.seq {
            ", and was still connected when"
        } else {
            " after"
        };
        pending.matched.remark = format!(
            "{when} {} {} {}",
            read.actor_name(),
            read.matched.verb,
            read.matched.subject
        );
        pending.matched.earlier_events.push(read.seq);
        pending.event.file.clone_from(&read.event.file);
        true
    }
}
