//! OpenShell's sandbox policy, which confines the agent. A draft keeps to what v0.0.13, DarkShell's
//! base, and the current release both accept.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, ensure};
use globset::GlobBuilder;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::patterns::{PathPattern, deepest, has_glob, is_local, subdomain_of};
use super::{HEADING, comment, quoted};
use crate::policy::check::{PolicyEvaluator, PolicyVerdict};
use crate::policy::draft::{HostGrant, PolicyDraft};
use crate::policy::grants::is_writable_text;
use crate::policy::needs::{Destination, NeededAccess, ObservedAccess, SandboxPlaces};
use crate::policy::reasons::CallNames;

const PATHS_MAX: usize = 256;
const PATH_LEN_MAX: usize = 4096;
/// OpenShell adds these to a policy that has a network rule.
const BASELINE_READS: [&str; 7] = [
    "/usr",
    "/lib",
    "/etc",
    "/app",
    "/var/log",
    "/proc",
    "/dev/urandom",
];
const BASELINE_WRITES: [&str; 3] = ["/sandbox", "/tmp", "/dev/null"];

pub fn write(draft: &mut PolicyDraft, names: &CallNames) -> String {
    // Landlock does not govern a connection to a socket.
    draft.sockets.clear();
    keep_to_limits(draft);
    for (path, is_write) in draft.harmful_paths() {
        if draft.writes.covering(&path).is_some()
            || (!is_write && draft.reads.covering(&path).is_some())
        {
            draft.notes.insert(format!(
                "{path} stays open, since this format cannot deny a path inside an allowed folder"
            ));
        }
    }
    let mut text = format!("{HEADING}version: 1\nfilesystem_policy:\n  include_workdir: false\n");
    for (key, grants) in [("read_only", &draft.reads), ("read_write", &draft.writes)] {
        text += &format!(
            "  {key}:{}\n",
            if grants.by_path.is_empty() { " []" } else { "" }
        );
        for (path, grant) in &grants.by_path {
            text += &format!(
                "{}    - {}\n",
                comment(grant.reasons.comment(names), "    "),
                quoted(path)
            );
        }
    }
    text += "landlock:\n  # Otherwise one missing path would turn off all the rules for files in v0.0.13, with no warning.\n";
    text += "  compatibility: hard_requirement\n";
    draft.notes.insert(
        "the paths are those of the recording, and each must exist in the sandbox's image".into(),
    );
    text + &network(draft, names)
}

fn keep_to_limits(draft: &mut PolicyDraft) {
    let excess = |draft: &PolicyDraft| {
        (draft.reads.by_path.len() + draft.writes.by_path.len()).saturating_sub(PATHS_MAX)
    };
    while excess(draft) > 0
        && let Some(folder) = draft.reads.fold_fullest(&draft.places)
    {
        draft.notes.insert(format!(
            "all of {folder} may be read, to keep to {PATHS_MAX} paths"
        ));
    }
    let why = format!("this format takes {PATHS_MAX} paths, of {PATH_LEN_MAX} bytes each");
    for is_write in [false, true] {
        let mut excess = excess(draft);
        let grants = if is_write {
            &mut draft.writes
        } else {
            &mut draft.reads
        };
        // The system's folders are needed most.
        let is_dropped = |path: &String, _: &mut _| {
            let is_excess = excess > 0 && path.matches('/').count() > 1;
            excess -= usize::from(is_excess);
            is_excess || path.len() > PATH_LEN_MAX
        };
        for (path, grant) in Vec::from_iter(grants.by_path.extract_if(.., is_dropped)) {
            let need = if is_write {
                NeededAccess::Write(path.into())
            } else {
                NeededAccess::Read(path.into())
            };
            draft.cannot_express(need, &grant.reasons, &why);
        }
    }
}

/// Each host has a rule of its own, since a rule lets all its programs reach all its hosts.
fn network(draft: &mut PolicyDraft, names: &CallNames) -> String {
    let mut text = String::new();
    let mut keys = BTreeSet::new();
    for (destination, mut grant) in std::mem::take(&mut draft.hosts) {
        grant
            .programs
            .retain(|path| path.starts_with('/') && !has_glob(path) && is_writable_text(path));
        let port = match port_of(&destination, &grant) {
            Ok(port) => port,
            Err(why) => {
                draft.cannot_express(NeededAccess::Connect(destination), &grant.reasons, why);
                continue;
            }
        };
        let mut key = format!(
            "to_{}_{port}",
            destination
                .host
                .replace(|c: char| !c.is_ascii_alphanumeric(), "_")
        );
        while !keys.insert(key.clone()) {
            key.push('_');
        }
        text += &comment(grant.reasons.comment(names), "  ");
        text += &format!(
            "  {key}:\n    name: {key}\n    endpoints:\n      - host: {}\n        port: {port}\n",
            quoted(&destination.host)
        );
        let private = Vec::from_iter(
            grant
                .addresses
                .iter()
                .filter(|it| is_private(it))
                .map(|it| quoted(&it.to_string())),
        );
        if !private.is_empty() {
            text += &format!("        allowed_ips: [{}]\n", private.join(", "));
        }
        text += "    binaries:\n";
        text.extend(
            grant
                .programs
                .iter()
                .map(|path| format!("      - path: {}\n", quoted(path))),
        );
        draft.hosts.insert(destination, grant);
    }
    if text.is_empty() {
        return "network_policies: {}\n".into();
    }
    draft
        .notes
        .insert("a rule for a program also covers all that the program starts".into());
    format!("network_policies:\n{text}")
}

fn port_of(destination: &Destination, grant: &HostGrant) -> Result<u16, &'static str> {
    if grant.addresses.iter().any(is_local) {
        return Err("OpenShell allows no loopback or link-local address");
    }
    if grant.programs.is_empty() {
        return Err("a rule must name a program, and none can be named");
    }
    destination
        .port
        .ok_or("a rule must name a port, and none is known")
}

fn is_private(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private(),
        IpAddr::V6(address) => address.is_unique_local(),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyFile {
    version: u32,
    #[serde(default, rename = "landlock")]
    _landlock: IgnoredAny,
    #[serde(default, rename = "process")]
    _process: IgnoredAny,
    #[serde(default, rename = "network_middlewares")]
    _middlewares: IgnoredAny,
    filesystem_policy: Option<FilesystemPolicy>,
    #[serde(default)]
    network_policies: Option<BTreeMap<String, NetworkRule>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FilesystemPolicy {
    include_workdir: bool,
    read_only: Vec<String>,
    read_write: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NetworkRule {
    endpoints: Vec<AllowedEndpoint>,
    binaries: Vec<AllowedProgram>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllowedEndpoint {
    host: String,
    port: Option<u16>,
    ports: Vec<u16>,
    protocol: Option<String>,
}

#[derive(Deserialize)]
struct AllowedProgram {
    path: String,
}

pub struct OpenShellPolicy {
    read_only: Vec<PathPattern>,
    read_write: Vec<PathPattern>,
    implied_reads: Vec<PathPattern>,
    implied_writes: Vec<PathPattern>,
    rules: BTreeMap<String, NetworkRule>,
}

pub fn read(text: &str) -> Result<OpenShellPolicy> {
    let file: PolicyFile = yaml_serde::from_str(text)?;
    ensure!(
        file.version == 1,
        "its version is {}, and only 1 is known",
        file.version
    );
    let rules = file.network_policies.unwrap_or_default();
    let has_baseline = !rules.is_empty() || file.filesystem_policy.is_none();
    let files = file.filesystem_policy.unwrap_or(FilesystemPolicy {
        include_workdir: true,
        ..FilesystemPolicy::default()
    });
    for path in files.read_only.iter().chain(&files.read_write) {
        ensure!(
            path.starts_with('/') && !path.contains("/../"),
            "OpenShell refuses the path {path:?}; make it absolute, without .."
        );
    }
    ensure!(
        !files.read_write.iter().any(|path| path == "/"),
        "OpenShell refuses / in read_write; name the folders"
    );
    let patterns = |paths: &[String]| {
        paths
            .iter()
            .map(|path| PathPattern::literal(path))
            .collect()
    };
    let implied = |paths: &[&str]| {
        paths
            .iter()
            .filter(|_| has_baseline)
            .map(|path| PathPattern::literal(path))
            .collect::<Vec<_>>()
    };
    let mut implied_writes = implied(&BASELINE_WRITES);
    implied_writes.extend(files.include_workdir.then(|| PathPattern::literal(".")));
    Ok(OpenShellPolicy {
        read_only: patterns(&files.read_only),
        read_write: patterns(&files.read_write),
        implied_reads: implied(&BASELINE_READS),
        implied_writes,
        rules,
    })
}

impl AllowedEndpoint {
    fn matches(&self, destination: &Destination) -> bool {
        let host = &destination.host;
        let is_host = match (self.host.strip_prefix("**."), self.host.strip_prefix("*.")) {
            (Some(domain), _) => subdomain_of(host, domain).is_some(),
            (_, Some(domain)) => {
                subdomain_of(host, domain).is_some_and(|labels| !labels.contains('.'))
            }
            _ => self.host.eq_ignore_ascii_case(host),
        };
        is_host
            && self
                .port
                .iter()
                .chain(&self.ports)
                .any(|port| Some(*port) == destination.port)
    }
}

impl OpenShellPolicy {
    fn judge_path(&self, path: &str, is_write: bool, places: &SandboxPlaces) -> PolicyVerdict {
        if let Some((_, grant)) = deepest(&self.read_write, path, places) {
            return PolicyVerdict::Allowed(Some(format!("read_write {}", grant.text)));
        }
        if !is_write && let Some((_, grant)) = deepest(&self.read_only, path, places) {
            return PolicyVerdict::Allowed(Some(format!("read_only {}", grant.text)));
        }
        let is_implied = deepest(&self.implied_writes, path, places).is_some()
            || (!is_write && deepest(&self.implied_reads, path, places).is_some());
        if is_implied {
            PolicyVerdict::BY_DEFAULT
        } else {
            PolicyVerdict::no_rule()
        }
    }

    fn judge_host(&self, destination: &Destination, found: &ObservedAccess) -> PolicyVerdict {
        if destination.is_loopback()
            || !found.is_tcp
            || found.address.as_ref().is_some_and(is_local)
        {
            return PolicyVerdict::Denied(
                "OpenShell passes only TCP, and never to loopback or link-local addresses".into(),
            );
        }
        let programs: Vec<&str> = found
            .program
            .iter()
            .chain(&found.ancestors)
            .map(|it| &**it)
            .collect();
        let is_listed = |binary: &AllowedProgram| {
            let glob = GlobBuilder::new(&binary.path)
                .literal_separator(true)
                .build();
            glob.is_ok_and(|glob| {
                programs
                    .iter()
                    .any(|it| glob.compile_matcher().is_match(it))
            })
        };
        let mut verdict = PolicyVerdict::no_rule();
        for (key, rule) in &self.rules {
            if !rule
                .endpoints
                .iter()
                .any(|endpoint| endpoint.matches(destination))
            {
                continue;
            }
            if rule.binaries.iter().any(is_listed) {
                return PolicyVerdict::Allowed(Some(format!("network_policies {key}")));
            }
            verdict = PolicyVerdict::Denied(format!(
                "the rule {key} does not list {}",
                programs.first().unwrap_or(&"its program")
            ));
        }
        verdict
    }
}

impl PolicyEvaluator for OpenShellPolicy {
    fn judge(&self, found: &ObservedAccess, places: &SandboxPlaces) -> PolicyVerdict {
        match &found.need {
            NeededAccess::Read(path) => self.judge_path(path, false, places),
            NeededAccess::Write(path) => self.judge_path(path, true, places),
            NeededAccess::Connect(destination) => self.judge_host(destination, found),
            NeededAccess::UnixSocket(_) => PolicyVerdict::BY_DEFAULT,
        }
    }

    fn grants(&self) -> Vec<String> {
        let mut grants = Vec::from_iter(
            self.read_only
                .iter()
                .map(|it| format!("read_only {}", it.text)),
        );
        grants.extend(
            self.read_write
                .iter()
                .map(|it| format!("read_write {}", it.text)),
        );
        grants.extend(
            self.rules
                .keys()
                .map(|key| format!("network_policies {key}")),
        );
        grants
    }

    fn caveats(&self) -> Vec<String> {
        let inspected = self
            .rules
            .iter()
            .filter(|(_, rule)| rule.endpoints.iter().any(|it| it.protocol.is_some()));
        inspected
            .map(|(key, _)| {
                format!("the methods and paths of the rule {key}, which a trail does not hold")
            })
            .collect()
    }
}
