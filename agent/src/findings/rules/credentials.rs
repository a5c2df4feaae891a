//! Reading a credential, and connecting out afterwards.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Context, Rule, Sight};
use crate::correlate::profiles;
use crate::event::text::file_name;
use crate::event::text::split_path;
use crate::event::{Access, Event, Kind, Protocol, Severity, Time};
use crate::findings::charge::{self, Charge, Incident, Suspect, tried};
use crate::findings::deed::{Deed, is_vendored};
use crate::findings::family::Member;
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

pub struct Credential {
    what: &'static str,
    /// The programs that it is for.
    users: &'static [&'static str],
    is_for_packages: bool,
}

impl Credential {
    pub fn at(path: &str) -> Option<Credential> {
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
        let (what, users): (_, &[_]) = match (file_name(folder), name) {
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
        let is_for_packages = name == ".netrc" || what == "a registry token";
        (!is_vendored(path)).then_some(Credential {
            what,
            users,
            is_for_packages,
        })
    }

    /// For a folder that is renamed with all in it.
    fn within(path: &str) -> Option<Credential> {
        let holds_some = [
            ".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh", "gcloud",
        ]
        .contains(&file_name(path));
        holds_some.then_some(Credential {
            what: "a folder of credentials",
            users: &[],
            is_for_packages: false,
        })
    }

    fn is_for(&self, program: &Member) -> bool {
        program.is_one_of(self.users) || (self.is_for_packages && program.is_package_manager())
    }
}

pub struct Credentials {
    /// Those that the sandbox made itself.
    made: Recent<Arc<str>, ()>,
    /// The latest reads that succeeded, by programs that they are not for.
    reads: VecDeque<Suspect>,
    /// The latest connections that are still open, which a later read can feed.
    open: VecDeque<Suspect>,
    fed: Vec<Suspect>,
}

impl Credentials {
    pub fn new() -> Credentials {
        Credentials {
            made: Recent::new(1024),
            reads: VecDeque::new(),
            open: VecDeque::new(),
            fed: Vec::new(),
        }
    }

    fn note_write(&mut self, sight: &Sight, path: &Arc<str>) {
        let file = sight
            .event
            .file
            .as_ref()
            .filter(|_| sight.event.error.is_none());
        if file.is_some_and(|file| file.created) && Credential::at(path).is_some() {
            self.made.insert(path.clone(), ());
        }
    }

    fn read(&mut self, sight: &Sight, path: &Arc<str>, verb: &'static str) -> Option<Charge> {
        let is_renamed = sight.event.kind == Kind::FileRename;
        let credential = Credential::at(path)
            .or_else(|| Credential::within(path).filter(|_| is_renamed))
            .filter(|_| self.made.get(path).is_none())?;
        if matches!(
            sight.event.error.as_deref(),
            Some("ENOENT" | "ENOTDIR" | "EISDIR" | "EEXIST")
        ) {
            return None;
        }
        let is_expected = sight.actor.is_some_and(|actor| credential.is_for(actor));
        let (severity, advice) = match (is_expected, &sight.event.error) {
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
        let remark = format!(" ({})", credential.what);
        let charge = Charge {
            remark,
            ..Charge::new(READ, severity, verb, path.clone()).advising(advice)
        };
        if !is_expected && sight.event.error.is_none() {
            let read = sight.suspect(charge.clone());
            let is_the_same = |it: &Suspect| {
                it.event.process == read.event.process && it.event.call() == read.event.call()
            };
            self.reads.retain(|earlier| !is_the_same(earlier));
            self.reads
                .drain(..self.reads.len().saturating_sub(READS_KEPT));
            let tree = |it: &Suspect| it.actor.as_ref().map(|actor| actor.tree);
            let mut fed = self
                .open
                .iter()
                .filter(|open| tree(open) == tree(&read) && open.event.call() == read.event.call());
            self.fed.extend(
                fed.next_back()
                    .cloned()
                    .filter(|_| self.fed.len() < READS_KEPT)
                    .map(|mut open| {
                        open.charge
                            .earlier
                            .push(std::mem::replace(&mut open.seq, read.seq));
                        open.event.time = read.event.time;
                        open
                    }),
            );
            self.reads.push_back(read);
        }
        Some(charge)
    }

    /// The read that a connection follows from: one by the same call, by the same process, or in the same tree.
    fn read_before(&self, connect: &Suspect, context: &Context) -> Option<&Suspect> {
        let (actor, call) = (connect.actor.as_ref()?, connect.event.call());
        let leads_to_it = |read: &&Suspect| {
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
            is_related && read.owner().is_none() && !context.policy.silences(read)
        };
        self.reads.iter().rfind(leads_to_it)
    }
}

impl Rule for Credentials {
    fn see(&mut self, sight: &Sight) -> Option<Charge> {
        let event = sight.event;
        match (sight.deed, &event.file) {
            (Deed::Read(path), _) => self.read(sight, path, tried(event, charge::READ)),
            // Under another name, its reading would not be noticed.
            (Deed::Write(_), Some(file)) if file.to.is_some() && file.symbolic != Some(true) => {
                self.read(
                    sight,
                    &file.path,
                    tried(
                        event,
                        ["gave another name to", "tried to give another name to"],
                    ),
                )
            }
            (Deed::Write(path), Some(file)) => {
                self.note_write(sight, path);
                let reads_too = file.access == Some(Access::ReadWrite) && !file.emptied;
                reads_too.then(|| self.read(sight, path, tried(event, charge::READ)))?
            }
            _ if event.kind == Kind::CauseUpdate => {
                self.reads
                    .iter_mut()
                    .chain(&mut self.open)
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
                self.open.remove(
                    self.open
                        .iter()
                        .position(|open| ends(&open.event) == ends(event))?,
                );
                None
            }
            (deed, _) => {
                let net = deed.egress()?;
                let severity = if sight.context.is_inward(net) {
                    Severity::Low
                } else {
                    Severity::High
                };
                let charge = Charge::new(
                    THEN_EGRESS,
                    severity,
                    tried(event, charge::CONNECTED),
                    net.endpoint(),
                );
                let charge = charge
                    .once_for(Incident::Scope)
                    .advising("Unless you trust that address with it, replace the credential now.");
                if net.protocol == Protocol::Tcp
                    && event.error.is_none()
                    && !sight.event.is_housekeeping()
                {
                    self.open
                        .drain(..self.open.len().saturating_sub(READS_KEPT));
                    self.open.push_back(sight.suspect(charge.clone()));
                }
                (!self.reads.is_empty()).then_some(charge)
            }
        }
    }

    fn expire(&mut self, _: Time, _: &Context) -> Vec<Suspect> {
        std::mem::take(&mut self.fed)
    }

    fn is_waiting(&self) -> bool {
        !self.fed.is_empty()
    }

    fn confirm(&self, suspect: &mut Suspect, context: &Context) -> bool {
        if suspect.charge.rule == READ {
            let Some(agent) = suspect.owner() else {
                return true;
            };
            let is_its_login = profiles::is_own_file(agent, &suspect.charge.subject);
            suspect.charge.severity = Severity::Low;
            suspect.charge.advice =
                "No call is known to have asked for it; check that the sandbox should have it."
                    .into();
            return !is_its_login;
        }
        let Some(read) = self
            .read_before(suspect, context)
            .filter(|_| suspect.owner().is_none())
        else {
            return false;
        };
        let when = if read.seq == suspect.seq {
            ", and was still connected when"
        } else {
            " after"
        };
        suspect.charge.remark = format!(
            "{when} {} {} {}",
            read.who(),
            read.charge.verb,
            read.charge.subject
        );
        suspect.charge.earlier.push(read.seq);
        suspect.event.file.clone_from(&read.event.file);
        true
    }
}
