//! What the daemon has been told to record, and how runtimes' cgroups and labels are recognised.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use globset::{GlobBuilder, GlobMatcher};
use sandtrail_common::kernel::{GLOB_DEPTH_MAX, GLOBS_MAX};

use crate::config;
use crate::source::logs::LogFormat;

const WILDCARDS: [char; 5] = ['*', '?', '[', '{', '\\'];
const DEFAULT_SOCKETS: [&str; 2] = ["/var/run/docker.sock", "/run/podman/podman.sock"];

/// Each label's name in current OpenShell releases, then in early ones.
const OPENSHELL_ID: [&str; 2] = ["openshell.ai/sandbox-id", "openshell.sandbox-id"];
const OPENSHELL_NAME: [&str; 2] = ["openshell.ai/sandbox-name", "openshell.sandbox-name"];
const OPENSHELL_ROLE: &str = "openshell.ai/isolation-role";
const LOG_LABEL: &str = "sandtrail.log";
const RECORD_LABEL: &str = "sandtrail.record=true";

#[derive(Default)]
pub struct Selectors {
    globs: Vec<(String, GlobMatcher)>,
    labels: Vec<String>,
    pub sockets: Vec<PathBuf>,
    /// The user named no socket, so it is not an error if one of the default ones is missing.
    pub are_sockets_default: bool,
    pub pods: PodSelectors,
}

/// Where pods are found, and which of them are wanted. An empty list leaves none out.
#[derive(Clone, Default)]
pub struct PodSelectors {
    pub logs: Option<PathBuf>,
    pub cri_socket: Option<PathBuf>,
    namespaces: Vec<String>,
    pub labels: Vec<String>,
}

impl PodSelectors {
    fn new(config: &config::DaemonConfig) -> Result<PodSelectors> {
        let selectors = PodSelectors {
            logs: config.kubernetes_logs.clone(),
            cri_socket: config.cri_socket.clone(),
            namespaces: config.namespaces.clone(),
            labels: config.pod_labels.clone(),
        };
        ensure!(
            selectors.labels.is_empty() || selectors.cri_socket.is_some(),
            "only the container runtime knows a pod's labels; give --cri-socket, or set cri_socket"
        );
        ensure!(
            selectors.namespaces.is_empty() || selectors.wants_pods(),
            "a namespace selects among pods; give --cri-socket or --kubernetes-logs too"
        );
        Ok(selectors)
    }

    pub fn wants_pods(&self) -> bool {
        self.logs.is_some() || self.cri_socket.is_some()
    }

    pub fn matches(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        let is_in_namespace =
            self.namespaces.is_empty() || self.namespaces.iter().any(|it| it == namespace);
        is_in_namespace
            && (self.labels.is_empty() || self.labels.iter().any(|it| has_label(labels, it)))
    }

    fn describe(&self) -> Option<String> {
        let mut text = match (&self.cri_socket, &self.logs) {
            (Some(socket), _) => format!("Kubernetes pods of the runtime at {}", socket.display()),
            (None, Some(logs)) => format!("Kubernetes pods that have logs in {}", logs.display()),
            (None, None) => return None,
        };
        if !self.namespaces.is_empty() {
            text += &format!(", in the namespace {}", self.namespaces.join(" or "));
        }
        if !self.labels.is_empty() {
            text += &format!(", labelled {}", self.labels.join(" or "));
        }
        Some(text)
    }
}

/// `selector` is `KEY` or `KEY=VALUE`.
fn has_label(labels: &BTreeMap<String, String>, selector: &str) -> bool {
    match selector.split_once('=') {
        Some((key, value)) => labels.get(key).is_some_and(|found| found == value),
        None => labels.contains_key(selector),
    }
}

impl Selectors {
    pub fn new(config: &config::DaemonConfig) -> Result<Selectors> {
        ensure!(
            config.cgroups.len() <= GLOBS_MAX,
            "at most {GLOBS_MAX} cgroup globs can be given; join some with {{a,b}}"
        );
        ensure!(
            config
                .labels
                .iter()
                .chain(&config.pod_labels)
                .all(|label| !label.is_empty() && !label.starts_with('=')),
            "a label is KEY or KEY=VALUE"
        );
        let pods = PodSelectors::new(config)?;
        // DarkShell's logs are about sandboxes that are found by default.
        let has_own_logs = config.logs.iter().any(|log| log.format.name != "darkshell");
        let wants_containers = !config.labels.is_empty()
            || (config.cgroups.is_empty() && !pods.wants_pods() && !has_own_logs);
        let are_sockets_default = config.runtime_sockets.is_empty() && wants_containers;
        let docker_host = std::env::var("DOCKER_HOST")
            .ok()
            .and_then(|host| Some(PathBuf::from(host.strip_prefix("unix://")?)));
        let mut sockets = if are_sockets_default {
            DEFAULT_SOCKETS
                .iter()
                .map(PathBuf::from)
                .chain(docker_host)
                .collect()
        } else {
            config.runtime_sockets.clone()
        };
        sockets.sort();
        sockets.dedup();
        let globs = config
            .cgroups
            .iter()
            .map(|glob| compile(glob))
            .collect::<Result<_>>()?;
        Ok(Selectors {
            globs,
            labels: config.labels.clone(),
            sockets,
            are_sockets_default,
            pods,
        })
    }

    pub fn globs(&self) -> impl Iterator<Item = &str> {
        self.globs.iter().map(|(text, _)| text.as_str())
    }

    /// For each glob, the part of each component that comes before any wildcard.
    pub fn literal_prefixes(&self) -> Vec<Vec<&str>> {
        self.globs()
            .map(|glob| {
                glob.split('/')
                    .map(|part| part.split(WILDCARDS).next().unwrap_or_default())
                    .collect()
            })
            .collect()
    }

    /// The parents of the globs' matches, where no wildcard is in them.
    pub fn fixed_parents(&self) -> impl Iterator<Item = &str> {
        self.globs()
            .filter_map(|glob| Some(glob.rsplit_once('/')?.0))
            .filter(|parent| !parent.contains(WILDCARDS))
    }

    /// `path` is from the cgroup root.
    pub fn matches_cgroup(&self, path: &Path) -> bool {
        self.globs.iter().any(|(_, glob)| glob.is_match(path))
    }

    pub fn wants_containers(&self) -> bool {
        !self.sockets.is_empty() || self.pods.wants_pods()
    }

    /// Whether the sandboxes that are recorded with no set-up are wanted.
    pub fn wants_defaults(&self) -> bool {
        self.labels.is_empty()
    }

    pub fn matches_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        if self.wants_defaults() {
            has_label(labels, RECORD_LABEL) || openshell(labels).is_some()
        } else {
            self.labels.iter().any(|label| has_label(labels, label))
        }
    }

    /// What will be recorded, in words.
    pub fn describe(&self) -> Vec<String> {
        let mut lines: Vec<_> = self
            .globs()
            .map(|glob| format!("cgroups that match {glob}"))
            .collect();
        lines.extend(self.pods.describe());
        if !self.sockets.is_empty() {
            lines.push(if self.labels.is_empty() {
                format!(
                    "the sandboxes of OpenShell and DarkShell, and containers labelled {RECORD_LABEL}, \
                     since no label was given"
                )
            } else {
                format!("containers labelled {}", self.labels.join(" or "))
            });
        }
        lines
    }
}

/// Checks and normalises a cgroup glob.
fn compile(glob: &str) -> Result<(String, GlobMatcher)> {
    let parts: Vec<&str> = glob
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect();
    // A component that matches both of systemd's top slices narrows nothing down.
    let matches_whole_host = |part: &str| {
        let takes = |name: &str| {
            globset::Glob::new(part).is_ok_and(|glob| glob.compile_matcher().is_match(name))
        };
        takes("system.slice") && takes("user.slice")
    };
    let names_something = !parts.iter().all(|part| matches_whole_host(part));
    ensure!(
        names_something,
        "the cgroup glob {glob:?} would record the whole host; name a part of it, as in 'agents/*'"
    );
    ensure!(
        !glob.contains("**") && !parts.contains(&".."),
        "a cgroup glob cannot have ** or ..; give one for each depth"
    );
    ensure!(
        !glob.starts_with("/sys/fs/cgroup"),
        "a cgroup glob starts from the cgroup root: leave out where that is mounted"
    );
    ensure!(
        parts.len() <= GLOB_DEPTH_MAX,
        "a cgroup glob can be at most {GLOB_DEPTH_MAX} levels deep"
    );
    for part in &parts {
        globset::Glob::new(part)?;
    }
    let text = parts.join("/");
    let matcher = GlobBuilder::new(&text)
        .literal_separator(true)
        .build()?
        .compile_matcher();
    Ok((text, matcher))
}

/// The id that an OpenShell workload shares with its supervisor, and the sandbox's name.
pub fn openshell(labels: &BTreeMap<String, String>) -> Option<(&str, Option<&str>)> {
    let first = |keys: [&str; 2]| {
        keys.iter()
            .find_map(|key| labels.get(*key))
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    };
    Some((first(OPENSHELL_ID)?, first(OPENSHELL_NAME)))
}

/// The log format of a container's output, if it is a log, as an OpenShell supervisor's is. If the
/// supervisor shares its container with the agent, the probes find its log files, which are the
/// better source.
pub fn output_format(labels: &BTreeMap<String, String>, has_probes: bool) -> Option<LogFormat> {
    if let Some(name) = labels.get(LOG_LABEL) {
        return LogFormat::named(name)
            .inspect_err(|error| log::warn!("the label {LOG_LABEL} is ignored: {error}"))
            .ok();
    }
    let is_supervisor = labels
        .get(OPENSHELL_ROLE)
        .map_or(!has_probes, |role| role == "supervisor");
    if !is_supervisor || openshell(labels).is_none() {
        return None;
    }
    LogFormat::named("openshell").ok()
}

/// The id of the container whose cgroup this is, under any runtime's naming. The cgroups of conmon
/// and of Podman's pods contain an id too, but are not containers.
pub fn container_id(cgroup: &Path) -> Option<&str> {
    let name = cgroup
        .file_name()?
        .to_str()
        .filter(|name| !name.contains("conmon") && !name.contains("libpod_pod_"))?;
    name.rsplit(|c: char| !matches!(c, '0'..='9' | 'a'..='f'))
        .find(|word| word.len() == 64)
}

/// The uid of the pod that a container's cgroup is in.
pub fn pod_uid(cgroup: &Path) -> Option<String> {
    let path = cgroup.to_str().filter(|path| path.contains("kubepods"))?;
    let uid = |rest: &str| {
        rest.split(|c: char| !c.is_ascii_hexdigit() && c != '-' && c != '_')
            .next()
            .map(|uid| uid.replace('_', "-"))
    };
    path.split("pod")
        .filter_map(uid)
        .filter(|uid| uid.len() >= 32)
        .last()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_runtimes_cgroups_are_recognised() {
        let id = "0123456789abcdef".repeat(4);
        let pod = "1b2c3d4e-0000-4000-8000-a1b2c3d4e5f6";
        let cases = [
            ("system.slice/docker-ID.scope", true, false),
            ("docker/ID", true, false),
            ("machine.slice/libpod-ID.scope", true, false),
            ("libpod_parent/libpod-ID", true, false),
            ("user.slice/x.service/libpod-payload-ID", true, false),
            ("machine.slice/libpod-conmon-ID.scope", false, false),
            ("machine.slice/machine-libpod_pod_ID.slice", false, false),
            ("machine.slice/libpod-ID.scope/container", false, false),
            ("kubepods/burstable/podUID/ID", true, true),
            (
                "kubepods.slice/kubepods-besteffort.slice/\
                 kubepods-besteffort-podU_D.slice/cri-containerd-ID.scope",
                true,
                true,
            ),
            (
                "kubepods.slice/kubepods-podU_D.slice/crio-ID.scope",
                true,
                true,
            ),
            (
                "system.slice/containerd.service/kubepods-burstable-podU_D.slice:cri-containerd:ID",
                true,
                true,
            ),
        ];
        for (shape, is_container, is_in_pod) in cases {
            let path = PathBuf::from(
                shape
                    .replace("UID", pod)
                    .replace("U_D", &pod.replace('-', "_"))
                    .replace("ID", &id),
            );
            assert_eq!(container_id(&path), is_container.then_some(&*id), "{shape}");
            assert_eq!(
                pod_uid(&path).as_deref(),
                is_in_pod.then_some(pod),
                "{shape}"
            );
        }
    }

    #[test]
    fn no_glob_takes_the_whole_host() {
        for glob in [
            "",
            "/",
            ".",
            "*",
            "*/*",
            "?*",
            "*.*",
            "*.slice",
            "[a-z]*",
            "{*}",
            "a/**",
            "a/../*",
            "/sys/fs/cgroup/a",
        ] {
            assert!(compile(glob).is_err(), "{glob}");
        }
        let (_, glob) = compile("/agents//box-*/").unwrap();
        assert!(glob.is_match("agents/box-1") && !glob.is_match("agents/box-1/inner"));
    }
}
