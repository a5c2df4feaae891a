//! The settings of sandbox-runtime, which confines a whole command. Claude Code's build on them.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::patterns::{PathPattern, deepest, has_glob, is_local, subdomain_of};
use crate::event::Net;
use crate::model::paths::{is_within, with_folders};
use crate::policy::check::{PolicyEvaluator, PolicyVerdict};
use crate::policy::draft::PolicyDraft;
use crate::policy::needs::{
    self, Destination, NeededAccess, ObservedAccess, SandboxPlaces, WriteKind,
};
use crate::policy::places::is_among_credentials;

const PROTECTED: &str = "the sandbox protects it, whatever the rules say";
/// These are writable without a rule.
const OWN_FOLDERS: [&str; 3] = ["/tmp/claude", "~/.npm/_logs", "~/.claude/debug"];

#[derive(Deserialize, Serialize)]
struct SrtSettings {
    network: SrtNetwork,
    filesystem: SrtFilesystem,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SrtNetwork {
    pub allowed_domains: Vec<String>,
    pub denied_domains: Vec<String>,
    #[serde(default, skip_serializing)]
    pub allow_all_unix_sockets: bool,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SrtFilesystem {
    pub deny_read: Vec<PathEntry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_read: Vec<PathEntry>,
    pub allow_write: Vec<PathEntry>,
    pub deny_write: Vec<PathEntry>,
    #[serde(default, skip_serializing)]
    pub allow_git_config: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(
    untagged,
    expecting = "expected a path, or an object with \"path\" and \"literal\""
)]
pub enum PathEntry {
    Pattern(String),
    Literal { path: String, literal: bool },
}

impl PathEntry {
    fn of(path: &str) -> PathEntry {
        if has_glob(path) {
            PathEntry::Literal {
                path: path.into(),
                literal: true,
            }
        } else {
            PathEntry::Pattern(path.into())
        }
    }
}

pub fn write(draft: &mut PolicyDraft) -> Result<String> {
    let (network, filesystem) = lists(draft);
    Ok(serde_json::to_string_pretty(&SrtSettings {
        network,
        filesystem,
    })? + "\n")
}

pub fn lists(draft: &mut PolicyDraft) -> (SrtNetwork, SrtFilesystem) {
    super::omit_sockets(
        draft,
        "only allowAllUnixSockets would allow it, with every other Unix socket",
    );
    draft
        .writes
        .by_path
        .retain(|path, _| !needs::is_provided(path));
    // All is readable unless it is denied, so no read needs a rule.
    draft.reads.by_path.clear();
    draft.omissions.retain(|need, it| {
        it.is_harmful || !matches!(need, NeededAccess::Read(path) if !is_among_credentials(path))
    });
    draft.notes.insert("this format leaves every file readable but those in denyRead, and lets any program reach an allowed host".into());
    for (path, reasons) in std::mem::take(&mut draft.protected_writes) {
        draft.cannot_express(NeededAccess::Write(path.into()), &reasons, PROTECTED);
    }

    let mut denied_reads = BTreeSet::from_iter(draft.credentials_to_deny());
    let mut denied_writes = BTreeSet::new();
    for (path, is_write) in draft.harmful_paths() {
        if !is_write {
            denied_reads.insert(path.to_string());
        } else if draft.writes.covering(&path).is_some() {
            denied_writes.insert(path.to_string());
        }
    }
    let closed: Vec<String> = denied_reads
        .iter()
        .map(|it| draft.places.resolve(it))
        .collect();
    draft.credentials.retain(|path, _| {
        closed
            .iter()
            .any(|place| is_within(path, place) && **path != **place)
    });
    let filesystem = SrtFilesystem {
        deny_read: denied_reads.iter().map(|it| PathEntry::of(it)).collect(),
        allow_read: draft
            .credentials
            .keys()
            .map(|it| PathEntry::of(it))
            .collect(),
        allow_write: draft
            .writes
            .by_path
            .keys()
            .map(|it| PathEntry::of(it))
            .collect(),
        deny_write: denied_writes.iter().map(|it| PathEntry::of(it)).collect(),
        allow_git_config: false,
    };
    let network = SrtNetwork {
        allowed_domains: domains(draft),
        ..SrtNetwork::default()
    };
    (network, filesystem)
}

fn domains(draft: &mut PolicyDraft) -> Vec<String> {
    let is_dotless = |it: &Destination, _: &mut _| it.address().is_none() && !it.host.contains('.');
    for (destination, grant) in Vec::from_iter(draft.hosts.extract_if(.., is_dotless)) {
        draft.cannot_express(
            NeededAccess::Connect(destination),
            &grant.reasons,
            "this format takes no name without a dot",
        );
    }
    let mut domains = BTreeSet::new();
    for (destination, grant) in &draft.hosts {
        domains.insert(destination.to_string());
        // A name that leads to a local address is refused, unless the address is allowed too.
        for address in grant.addresses.iter().filter(|it| is_local(it)) {
            domains.insert(
                Destination {
                    host: address.to_string(),
                    port: destination.port,
                }
                .to_string(),
            );
        }
    }
    domains.into_iter().collect()
}

pub struct SrtPolicy {
    network: SrtNetwork,
    deny_read: Vec<PathPattern>,
    allow_read: Vec<PathPattern>,
    allow_write: Vec<PathPattern>,
    deny_write: Vec<PathPattern>,
    allows_git_config: bool,
    /// What is writable without a rule.
    pub own_folders: Vec<PathPattern>,
    pub caveats: Vec<String>,
}

pub fn read(text: &str) -> Result<SrtPolicy> {
    let settings: SrtSettings = serde_json::from_str(text)?;
    for entry in &settings.network.allowed_domains {
        let name = Net::from_endpoint(entry).host.unwrap_or("localhost".into());
        let domain = name.strip_prefix("*.").unwrap_or(&name);
        let line = text
            .lines()
            .position(|line| line.contains(&super::quoted(entry)))
            .unwrap_or(0)
            + 1;
        ensure!(
            name == "localhost" || (domain.contains('.') && !domain.contains('*')),
            "line {line}: srt refuses the domain {entry:?}; give a name such as a.example or *.a.example"
        );
    }
    Ok(SrtPolicy::new(settings.network, settings.filesystem))
}

impl SrtPolicy {
    pub fn new(network: SrtNetwork, filesystem: SrtFilesystem) -> SrtPolicy {
        let patterns = |entries: &[PathEntry]| -> Vec<PathPattern> {
            let pattern = |entry: &PathEntry| match entry {
                PathEntry::Pattern(text) => PathPattern::new(text),
                PathEntry::Literal { path, .. } => PathPattern::literal(path),
            };
            entries.iter().map(pattern).collect()
        };
        let (globs, allow_write): (Vec<_>, _) = patterns(&filesystem.allow_write)
            .into_iter()
            .partition(PathPattern::is_glob);
        let skipped = |glob: &PathPattern| {
            format!(
                "allowWrite {}, since on Linux a glob there allows nothing",
                glob.text
            )
        };
        SrtPolicy {
            network,
            deny_read: patterns(&filesystem.deny_read),
            allow_read: patterns(&filesystem.allow_read),
            allow_write,
            deny_write: patterns(&filesystem.deny_write),
            allows_git_config: filesystem.allow_git_config,
            own_folders: OWN_FOLDERS.map(PathPattern::literal).into(),
            caveats: globs.iter().map(skipped).collect(),
        }
    }

    fn judge_read(&self, path: &str, places: &SandboxPlaces) -> PolicyVerdict {
        let Some((denied_at, denial)) = deepest(&self.deny_read, path, places) else {
            return PolicyVerdict::BY_DEFAULT;
        };
        if let Some((depth, grant)) = deepest(&self.allow_read, path, places)
            && depth >= denied_at
        {
            return PolicyVerdict::Allowed(Some(format!("allowRead {}", grant.text)));
        }
        // What may be written is put back after what may not be read has been hidden.
        match deepest(&self.allow_write, path, places) {
            Some((depth, grant)) if depth > denied_at => {
                PolicyVerdict::Allowed(Some(format!("allowWrite {}", grant.text)))
            }
            _ => PolicyVerdict::Denied(format!("denyRead has {}", denial.text)),
        }
    }

    fn judge_write(
        &self,
        path: &str,
        found: &ObservedAccess,
        places: &SandboxPlaces,
    ) -> PolicyVerdict {
        if let Some((_, denial)) = deepest(&self.deny_write, path, places) {
            return PolicyVerdict::Denied(format!("denyWrite has {}", denial.text));
        }
        if let Some(place) = places.protected_place(path, found.new_folder.as_deref())
            && !(self.allows_git_config && place.ends_with("/.git/config"))
        {
            return PolicyVerdict::Denied(PROTECTED.into());
        }
        // A path that has a rule of its own is a mount point, which cannot be replaced.
        let needed = if found.write == WriteKind::Replace {
            with_folders(path).nth(1).unwrap_or_default()
        } else {
            path
        };
        if let Some((_, grant)) = deepest(&self.allow_write, needed, places) {
            return match self.judge_read(path, places) {
                PolicyVerdict::Denied(why) => PolicyVerdict::Denied(why),
                _ => PolicyVerdict::Allowed(Some(format!("allowWrite {}", grant.text))),
            };
        }
        if needs::is_provided(path) || deepest(&self.own_folders, needed, places).is_some() {
            return PolicyVerdict::BY_DEFAULT;
        }
        if places.scratch_folder_of(path).is_some() {
            return PolicyVerdict::Unknown(
                "it is a temporary file, and the sandbox points TMPDIR to a folder of its own",
            );
        }
        PolicyVerdict::no_rule()
    }

    fn judge_host(&self, destination: &Destination, found: &ObservedAccess) -> PolicyVerdict {
        if destination.is_loopback() {
            return PolicyVerdict::Denied("the sandbox has a loopback of its own".into());
        }
        if !found.is_tcp {
            return PolicyVerdict::Denied("the sandbox passes only TCP".into());
        }
        if let Some(denial) = find_domain(&self.network.denied_domains, destination) {
            return PolicyVerdict::Denied(format!("deniedDomains has {denial}"));
        }
        let Some(grant) = find_domain(&self.network.allowed_domains, destination) else {
            return PolicyVerdict::no_rule();
        };
        if let Some(address) = found.address.filter(is_local) {
            let by_address = Destination {
                host: address.to_string(),
                port: destination.port,
            };
            if find_domain(&self.network.allowed_domains, &by_address).is_none() {
                return PolicyVerdict::Denied(format!(
                    "it leads to {address}, which is not allowed too"
                ));
            }
        }
        if !found.can_use_proxy {
            return PolicyVerdict::Unknown(
                "it is allowed, but only through the proxy, which its program may not use",
            );
        }
        PolicyVerdict::Allowed(Some(format!("allowedDomains {grant}")))
    }
}

fn find_domain<'a>(entries: &'a [String], destination: &Destination) -> Option<&'a String> {
    entries.iter().find(|entry| {
        let pattern = Net::from_endpoint(entry);
        let is_host = match pattern.host.as_deref() {
            None => pattern.address == destination.address(),
            Some("*") => true,
            Some(name) => match name.strip_prefix("*.") {
                Some(domain) => subdomain_of(&destination.host, domain).is_some(),
                None => name == destination.host,
            },
        };
        is_host
            && pattern
                .port
                .is_none_or(|port| Some(port) == destination.port)
    })
}

impl PolicyEvaluator for SrtPolicy {
    fn judge(&self, found: &ObservedAccess, places: &SandboxPlaces) -> PolicyVerdict {
        match &found.need {
            NeededAccess::Read(path) => self.judge_read(path, places),
            NeededAccess::Write(path) => self.judge_write(path, found, places),
            NeededAccess::Connect(destination) => self.judge_host(destination, found),
            NeededAccess::UnixSocket(_) if self.network.allow_all_unix_sockets => {
                PolicyVerdict::Allowed(Some("allowAllUnixSockets".into()))
            }
            NeededAccess::UnixSocket(_) => {
                PolicyVerdict::Denied("allowAllUnixSockets is not set".into())
            }
        }
    }

    fn grants(&self) -> Vec<String> {
        let mut grants = Vec::from_iter(
            self.allow_read
                .iter()
                .map(|it| format!("allowRead {}", it.text)),
        );
        grants.extend(
            self.allow_write
                .iter()
                .map(|it| format!("allowWrite {}", it.text)),
        );
        // Such an address is there for the sake of a name.
        let is_for_a_name = |entry: &&String| {
            Net::from_endpoint(entry)
                .address
                .as_ref()
                .is_some_and(is_local)
        };
        let domains = self
            .network
            .allowed_domains
            .iter()
            .filter(|it| !is_for_a_name(it));
        grants.extend(domains.map(|it| format!("allowedDomains {it}")));
        grants.extend(
            self.network
                .allow_all_unix_sockets
                .then(|| "allowAllUnixSockets".into()),
        );
        grants
    }

    fn caveats(&self) -> Vec<String> {
        self.caveats.clone()
    }
}
