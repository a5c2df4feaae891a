//! Whether a cgroup is a sandbox, and what it is called.

use std::path::Path;

use super::Discovery;
use crate::daemon::registry::{Found, Registry};
use crate::daemon::runtime::{self, Container};
use crate::daemon::selectors::{self};
use crate::event::{Lack, Time};
use crate::sandbox::cgroups;
use crate::source::logs::container::Stream;

pub enum Decision {
    Keep(Box<Found>),
    Discard,
    Wait,
}

impl Discovery {
    pub(super) fn decide(&self, folder: &Path, token: u32, registry: &Registry) -> Decision {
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
        let unnamed = Found::new(
            registry.identify(token),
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
            found_as(container, unnamed.identity, true)
        } else if let Some((id, uid)) = id.zip(pod) {
            let identity = format!("pod:{uid}");
            let Some(log) = self.logs.iter().flatten().find(|log| log.is_of(id)) else {
                // The pause container has no log. It lasts as long as the pod, and so holds the trail open between the others.
                return if registry.has(&identity) {
                    Decision::Keep(Box::new(Found {
                        identity,
                        ..unnamed
                    }))
                } else {
                    Decision::Wait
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
            Found {
                labels,
                ..Found::new(identity, log.pod.clone())
            }
        } else {
            return if id.is_some() && container.is_none() && !self.runtimes.is_empty() {
                Decision::Wait
            } else {
                Decision::Discard
            };
        };
        Decision::Keep(Box::new(found))
    }
}

/// `identity` is for a container that is a sandbox by itself.
pub fn found_as(container: &Container, identity: String, has_probes: bool) -> Found {
    let openshell = selectors::openshell(&container.labels);
    let stream = |format| Stream {
        socket: container.socket.clone(),
        id: container.id.clone(),
        format,
        has_terminal: container.has_terminal,
        since: Time::default(),
    };
    Found {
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
