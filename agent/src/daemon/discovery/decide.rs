//! Whether a cgroup is a sandbox, and what it is called.

use std::path::Path;

use super::Discovery;
use crate::daemon::registry::{FoundSandbox, SandboxRegistry};
use crate::daemon::runtime::{self, ContainerInfo};
use crate::daemon::selectors::{self};
use crate::event::{Lack, Time};
use crate::sandbox::cgroups;
use crate::source::logs::container::Stream;

pub enum CgroupDecision {
    Keep(Box<FoundSandbox>),
    Discard,
    Wait,
}

impl Discovery {
    pub(super) fn decide(
        &self,
        folder: &Path,
        token: u32,
        registry: &SandboxRegistry,
    ) -> CgroupDecision {
        let path = folder.strip_prefix(&registry.root).unwrap_or(folder);
        // Anyone who has a cgroup of their own can name a child after someone else's container.
        let maker = std::cell::LazyCell::new(|| cgroups::maker(folder));
        let is_a_runtimes = || {
            *maker == 0
                || self
                    .runtimes
                    .keys()
                    .any(|socket| runtime::owner(socket) == *maker)
        };
        let id = selectors::container_id(path).filter(|_| is_a_runtimes());
        let unnamed = FoundSandbox::new(
            registry.cgroup_identity(token),
            path.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
        );
        let container = id.and_then(|id| self.containers.get(id));
        let pod = selectors::pod_uid(path)
            .filter(|_| self.selectors.kubernetes_logs.is_some() && *maker == 0);

        let found = if self.selectors.matches_cgroup(path) {
            unnamed
        } else if let Some(container) = container.filter(|container| {
            [0, container.owner].contains(&maker)
                && self.selectors.matches_labels(&container.labels)
        }) {
            sandbox_of_container(container, unnamed.identity, true)
        } else if let Some((id, uid)) = id.zip(pod) {
            let identity = format!("pod:{uid}");
            let Some(log) = self.pod_logs.iter().flatten().find(|log| log.is_of(id)) else {
                // The pause container has no log. It lasts as long as the pod, and so holds the
                // trail open between the others.
                return if registry.is_recording(&identity) {
                    CgroupDecision::Keep(Box::new(FoundSandbox {
                        identity,
                        ..unnamed
                    }))
                } else {
                    CgroupDecision::Wait
                };
            };
            let labels = [
                ("k8s.namespace.name", &log.namespace),
                ("k8s.pod.name", &log.pod),
                ("k8s.pod.uid", &uid),
            ];
            let labels = labels
                .into_iter()
                .map(|(key, value)| (key.to_owned(), value.clone()))
                .collect();
            FoundSandbox {
                labels,
                ..FoundSandbox::new(identity, log.pod.clone())
            }
        } else {
            return if id.is_some() && container.is_none() && !self.runtimes.is_empty() {
                CgroupDecision::Wait
            } else {
                CgroupDecision::Discard
            };
        };
        CgroupDecision::Keep(Box::new(found))
    }
}

/// `identity` is for a container that is a sandbox by itself.
pub fn sandbox_of_container(
    container: &ContainerInfo,
    identity: String,
    has_probes: bool,
) -> FoundSandbox {
    let openshell = selectors::openshell(&container.labels);
    let stream = |format| Stream {
        socket: container.socket.clone(),
        id: container.id.clone(),
        format,
        has_terminal: container.has_terminal,
        since: Time::default(),
    };
    FoundSandbox {
        policy: None,
        name: openshell
            .and_then(|(_, name)| name)
            .unwrap_or(&container.name)
            .to_owned(),
        identity: openshell.map_or(identity, |(id, _)| {
            format!("openshell:{}:{id}", container.owner)
        }),
        image: Some(container.image.clone()),
        labels: container.labels.clone(),
        lack: Lack::under(&container.runtime),
        user: None,
        output: selectors::output_format(&container.labels, has_probes).map(stream),
    }
}
