//! Codex's permissions, which confine its tool calls: a profile, or the older `sandbox_mode`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::patterns::{PathPattern, has_glob, subdomain_of};
use super::{HEADING, comment, quoted};
use crate::model::paths::{is_within, with_folders};
use crate::policy::check::{PolicyEvaluator, PolicyVerdict};
use crate::policy::draft::PolicyDraft;
use crate::policy::needs::{self, Destination, NeededAccess, ObservedAccess, SandboxPlaces};
use crate::policy::reasons::{CallNames, GrantReasons};

/// What `:minimal` makes readable.
const MINIMAL: [&str; 9] = [
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/nix/store",
    "/proc",
    "/sbin",
    "/usr",
];
const WORKSPACE: &str = ":workspace_roots";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum PathAccess {
    Read,
    Write,
    #[serde(alias = "none")]
    Deny,
}

pub fn write(draft: &mut PolicyDraft, names: &CallNames) -> String {
    super::omit_globs(draft);
    super::omit_sockets(draft, "this format has no rule for it on Linux");
    draft
        .writes
        .by_path
        .retain(|path, _| !needs::is_provided(path));
    draft
        .reads
        .by_path
        .retain(|path, _| !MINIMAL.iter().any(|folder| is_within(path, folder)));

    let mut entries = BTreeMap::<String, (&str, Vec<String>)>::new();
    for (grants, access) in [(&draft.reads, "read"), (&draft.writes, "write")] {
        for (path, grant) in &grants.by_path {
            entries.insert(path.clone(), (access, grant.reasons.comment(names)));
        }
    }
    // Codex keeps a repository's `.git` read-only unless it has an entry of its own.
    for (path, reasons) in &draft.git_writes {
        if path.ends_with("/.git") && draft.writes.covering(path).is_some() && !has_glob(path) {
            entries.insert(path.clone(), ("write", reasons.comment(names)));
            for runs_later in ["config", "hooks"].map(|name| format!("{path}/{name}")) {
                if !draft.git_writes.contains_key(&runs_later) {
                    entries.insert(runs_later, ("read", vec!["git runs what this says".into()]));
                }
            }
        }
    }
    for (path, is_write) in draft.harmful_paths() {
        let is_open = draft.writes.covering(&path).is_some()
            || (!is_write
                && (draft.reads.covering(&path).is_some()
                    || MINIMAL.iter().any(|it| is_within(&path, it))));
        if is_open && !has_glob(&path) {
            let access = if is_write { "read" } else { "deny" };
            entries
                .entry(path.to_string())
                .insert_entry((access, vec!["it raised a finding".into()]));
        }
    }

    let mut text = format!("{HEADING}default_permissions = \"draft\"\n");
    text +=
        "# Without this, the domains would restrict nothing.\nfeatures.network_proxy = true\n\n";
    text += "[permissions.draft.filesystem]\n# The system's programs, libraries and settings.\n\":minimal\" = \"read\"\n";
    for (path, (access, reasons)) in entries {
        text += &format!("{}{} = \"{access}\"\n", comment(reasons, ""), quoted(&path));
    }
    text + &network(draft, names)
}

fn network(draft: &mut PolicyDraft, names: &CallNames) -> String {
    let mut domains = BTreeMap::<&str, GrantReasons>::new();
    for (destination, grant) in &draft.hosts {
        domains
            .entry(&destination.host)
            .or_default()
            .merge(grant.reasons.clone());
    }
    let mut text = format!(
        "\n[permissions.draft.network]\nenabled = {}\n",
        !domains.is_empty()
    );
    if domains.is_empty() {
        return text;
    }
    text += "\n[permissions.draft.network.domains]\n";
    for (host, reasons) in domains {
        text += &format!(
            "{}{} = \"allow\"\n",
            comment(reasons.comment(names), ""),
            quoted(host)
        );
    }
    draft
        .notes
        .insert("this format lets any program reach any port of an allowed host".into());
    text
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CodexConfig {
    sandbox_mode: Option<SandboxMode>,
    sandbox_workspace_write: WorkspaceWrite,
    default_permissions: Option<String>,
    features: BTreeMap<String, toml::Value>,
    permissions: BTreeMap<String, PermissionProfile>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum SandboxMode {
    ReadOnly,
    WorkspaceWrite,
    DangerFullAccess,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WorkspaceWrite {
    writable_roots: Vec<String>,
    network_access: bool,
    exclude_slash_tmp: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PermissionProfile {
    extends: Option<String>,
    filesystem: BTreeMap<String, FilesystemEntry>,
    network: CodexNetwork,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected \"read\", \"write\", \"deny\", or a table of those"
)]
enum FilesystemEntry {
    Access(PathAccess),
    Beneath(BTreeMap<String, PathAccess>),
    /// Such as how deep globs are searched.
    Setting(#[expect(dead_code, reason = "it only has to parse")] u64),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CodexNetwork {
    enabled: bool,
    domains: BTreeMap<String, DomainAccess>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DomainAccess {
    Allow,
    Deny,
}

struct PathRule {
    /// As the file has it. Empty for one that the file only implies.
    name: String,
    pattern: PathPattern,
    access: PathAccess,
}

#[derive(Default)]
pub struct CodexPolicy {
    paths: Vec<PathRule>,
    network: CodexNetwork,
    has_proxy: bool,
    is_unconfined: bool,
    /// The profile that this one extends, unless that is built in.
    unknown_base: Option<String>,
}

pub fn read(text: &str) -> Result<CodexPolicy> {
    let mut config: CodexConfig = crate::config::parse_toml(text)?;
    let mut policy = CodexPolicy::default();
    if let Some(mode) = config.sandbox_mode {
        policy.add_mode(mode, &config.sandbox_workspace_write);
        return Ok(policy);
    }
    let Some(name) = config.default_permissions else {
        bail!("it has neither sandbox_mode nor default_permissions");
    };
    if let Some(mode) = built_in_profile(&name) {
        policy.add_mode(mode, &WorkspaceWrite::default());
        return Ok(policy);
    }
    let profile = config
        .permissions
        .remove(&name)
        .with_context(|| format!("it has no table permissions.{name}"))?;
    match profile
        .extends
        .as_deref()
        .map(|base| (base, built_in_profile(base)))
    {
        Some((_, Some(mode))) => policy.add_mode(mode, &WorkspaceWrite::default()),
        Some((base, None)) => policy.unknown_base = Some(base.to_owned()),
        None => {}
    }
    for (place, entry) in profile.filesystem {
        match entry {
            FilesystemEntry::Access(access) => policy.add_path(&place, "", access),
            FilesystemEntry::Beneath(entries) => {
                entries
                    .iter()
                    .for_each(|(rest, access)| policy.add_path(&place, rest, *access));
            }
            FilesystemEntry::Setting(_) => {}
        }
    }
    policy.network = profile.network;
    let proxy = config.features.get("network_proxy");
    policy.has_proxy = proxy.and_then(|it| it.get("enabled").unwrap_or(it).as_bool()) == Some(true);
    Ok(policy)
}

fn built_in_profile(name: &str) -> Option<SandboxMode> {
    match name {
        ":read-only" => Some(SandboxMode::ReadOnly),
        ":workspace" => Some(SandboxMode::WorkspaceWrite),
        ":danger-full-access" => Some(SandboxMode::DangerFullAccess),
        _ => None,
    }
}

impl CodexPolicy {
    fn add_mode(&mut self, mode: SandboxMode, settings: &WorkspaceWrite) {
        self.is_unconfined = mode == SandboxMode::DangerFullAccess;
        self.add_path(":root", "", PathAccess::Read);
        if mode == SandboxMode::WorkspaceWrite {
            self.add_path(WORKSPACE, "", PathAccess::Write);
            if !settings.exclude_slash_tmp {
                self.add_path(":slash_tmp", "", PathAccess::Write);
            }
        }
        self.paths.iter_mut().for_each(|rule| rule.name.clear());
        if mode == SandboxMode::WorkspaceWrite {
            settings
                .writable_roots
                .iter()
                .for_each(|root| self.add_path(root, "", PathAccess::Write));
            self.network.enabled = settings.network_access;
        }
    }

    fn add_path(&mut self, place: &str, rest: &str, access: PathAccess) {
        let folders: &[&str] = match place {
            ":root" => &["/"],
            ":minimal" => &MINIMAL,
            WORKSPACE | ":project_roots" => &["."],
            ":tmpdir" | ":slash_tmp" => &["/tmp"],
            _ => &[place],
        };
        for folder in folders {
            let path = format!("{folder}/{rest}");
            let pattern = if access == PathAccess::Deny {
                PathPattern::new(&path)
            } else {
                PathPattern::literal(&path)
            };
            let name = format!("{} {place} {rest}", crate::event::name_of(&access))
                .trim_end()
                .to_owned();
            self.paths.push(PathRule {
                name,
                pattern,
                access,
            });
        }
    }

    fn judge_path(&self, path: &str, is_write: bool, places: &SandboxPlaces) -> PolicyVerdict {
        let covering = self
            .paths
            .iter()
            .filter_map(|rule| Some((rule.pattern.depth_over(path, places)?, rule)));
        let Some((depth, rule)) = covering.max_by_key(|(depth, rule)| (*depth, rule.access)) else {
            return if needs::is_provided(path) {
                PolicyVerdict::BY_DEFAULT
            } else {
                PolicyVerdict::no_rule()
            };
        };
        let is_in_git = with_folders(path).any(|it| {
            it.strip_suffix("/.git")
                .is_some_and(|root| root.len() == depth)
        });
        match rule.access {
            PathAccess::Deny => PolicyVerdict::Denied(format!("the rule is {}", rule.name)),
            PathAccess::Read if is_write && needs::is_provided(path) => PolicyVerdict::BY_DEFAULT,
            PathAccess::Read if is_write => PolicyVerdict::Denied("it may only be read".into()),
            PathAccess::Write if is_write && is_in_git => {
                PolicyVerdict::Denied("Codex keeps .git read-only, unless it has a rule".into())
            }
            _ => PolicyVerdict::Allowed(Some(rule.name.clone())),
        }
    }

    fn judge_host(&self, destination: &Destination) -> PolicyVerdict {
        if !self.network.enabled {
            return PolicyVerdict::Denied("the network is off".into());
        }
        if !self.has_proxy {
            return PolicyVerdict::BY_DEFAULT;
        }
        let host = &destination.host;
        let matches =
            |pattern: &str| match (pattern.strip_prefix("**."), pattern.strip_prefix("*.")) {
                (Some(domain), _) => host == domain || subdomain_of(host, domain).is_some(),
                (_, Some(domain)) => subdomain_of(host, domain).is_some(),
                _ => pattern == "*" || pattern.eq_ignore_ascii_case(host),
            };
        let matching = self
            .network
            .domains
            .iter()
            .filter(|(pattern, _)| matches(pattern));
        match matching.max_by_key(|(_, access)| **access == DomainAccess::Deny) {
            Some((pattern, DomainAccess::Allow)) => {
                PolicyVerdict::Allowed(Some(format!("allow {pattern}")))
            }
            Some((pattern, DomainAccess::Deny)) => {
                PolicyVerdict::Denied(format!("the rule is deny {pattern}"))
            }
            None => PolicyVerdict::no_rule(),
        }
    }
}

impl PolicyEvaluator for CodexPolicy {
    fn judge(&self, found: &ObservedAccess, places: &SandboxPlaces) -> PolicyVerdict {
        let verdict = match &found.need {
            _ if self.is_unconfined => PolicyVerdict::BY_DEFAULT,
            NeededAccess::Read(path) => self.judge_path(path, false, places),
            NeededAccess::Write(path) => self.judge_path(path, true, places),
            NeededAccess::Connect(destination) => self.judge_host(destination),
            NeededAccess::UnixSocket(_) => PolicyVerdict::Unknown("it is a Unix socket"),
        };
        if self.unknown_base.is_some() && verdict == PolicyVerdict::no_rule() {
            return PolicyVerdict::Unknown("the profile that this one extends may allow it");
        }
        verdict
    }

    fn grants(&self) -> Vec<String> {
        let paths = self
            .paths
            .iter()
            .filter(|rule| rule.access != PathAccess::Deny && !rule.name.is_empty());
        // A read-only place inside a writable one is there to deny something.
        let is_denial =
            |rule: &&PathRule| rule.access == PathAccess::Read && rule.name.contains("/.git/");
        let mut grants: BTreeSet<_> = paths
            .filter(|rule| !is_denial(rule))
            .map(|rule| rule.name.clone())
            .collect();
        let domains = self
            .network
            .domains
            .iter()
            .filter(|(_, access)| **access == DomainAccess::Allow);
        grants.extend(domains.map(|(pattern, _)| format!("allow {pattern}")));
        grants.into_iter().collect()
    }

    fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::from_iter(
            self.unknown_base
                .iter()
                .map(|base| format!("the profile {base}, which this one extends")),
        );
        if !self.has_proxy && !self.network.domains.is_empty() {
            caveats
                .push("the domains, which restrict nothing without features.network_proxy".into());
        }
        caveats
    }
}
