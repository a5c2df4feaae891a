//! Deciding whether a cgroup is a sandbox, and what it is called.

use std::path::Path;

use super::{Discovery, pods};
use crate::daemon::registry::{FoundSandbox, SandboxRegistry};
use crate::daemon::runtime::{self, ContainerInfo};
use crate::daemon::selectors;
use crate::event::{MissingCoverage, Time};
use crate::sandbox::cgroups;
use crate::source::logs::container::ContainerLogStream;

pub enum CgroupDecision {
    Keep(Box<FoundSandbox>),
    Discard,
    /// It may be a container whose name and labels are not known yet.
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
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let identity = registry.cgroup_identity(token);
        if self.selectors.matches_cgroup(path) {
            return CgroupDecision::Keep(Box::new(FoundSandbox::new(identity, name)));
        }

        let Some(id) = selectors::container_id(path) else {
            return CgroupDecision::Discard;
        };
        // Anyone who has a cgroup of their own can name a child after someone else's container.
        let creator = cgroups::creator_uid(folder);
        if creator != 0
            && !self
                .runtimes
                .keys()
                .any(|socket| runtime::owner(socket) == creator)
        {
            return CgroupDecision::Discard;
        }
        let container = self.containers.get(id);
        if let Some(container) = container
            && (creator == 0 || creator == container.owner)
            && self.selectors.matches_labels(&container.labels)
        {
            return CgroupDecision::Keep(Box::new(sandbox_of_container(container, identity, true)));
        }
        if creator == 0
            && self.pods.has_sources()
            && let Some(uid) = selectors::pod_uid(path)
        {
            let is_recording = registry.is_recording(&pods::identity_of(&uid));
            return self.pods.decide(id, uid, is_recording);
        }
        if container.is_none() && !self.runtimes.is_empty() {
            CgroupDecision::Wait
        } else {
            CgroupDecision::Discard
        }
    }
}

/// `identity` is used unless the container is one of several that make up an OpenShell sandbox.
pub fn sandbox_of_container(
    container: &ContainerInfo,
    identity: String,
    has_probes: bool,
) -> FoundSandbox {
    let openshell = selectors::openshell(&container.labels);
    let stream = |format| ContainerLogStream {
        socket: container.socket.clone(),
        id: container.id.clone(),
        format,
        has_terminal: container.has_terminal,
        since: Time::default(),
    };
    FoundSandbox {
        settings: None,
        is_pause: false,
        name: openshell
            .and_then(|(_, name)| name)
            .unwrap_or(&container.name)
            .to_owned(),
        identity: openshell.map_or(identity, |(id, _)| {
            format!("openshell:{}:{id}", container.owner)
        }),
        image: Some(container.image.clone()),
        labels: container.labels.clone(),
        missing: MissingCoverage::for_runtime(&container.runtime),
        user: None,
        output: selectors::output_format(&container.labels, has_probes).map(stream),
    }
}
