//! Deciding which pods are sandboxes, from all the sources of their names.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

use super::decide::CgroupDecision;
use crate::daemon::inbox::Inbox;
use crate::daemon::kubernetes::cri::CriLister;
use crate::daemon::kubernetes::{PodContainer, darkshell, logs};
use crate::daemon::registry::FoundSandbox;
use crate::daemon::runtime::ContainerInfo;
use crate::daemon::selectors::PodSelectors;
use crate::event::{Container, Health, MissingCoverage, Sandbox};

#[derive(Default)]
pub struct PodDirectory {
    selectors: PodSelectors,
    cri: Option<CriLister>,
    /// `None` until the runtime has answered, or has failed to.
    from_cri: Option<Result<Vec<PodContainer>, String>>,
    from_logs: Option<Result<Vec<PodContainer>, String>>,
    /// The log folder of each of DarkShell's clusters, by its container's id.
    clusters: BTreeMap<String, PathBuf>,
    from_clusters: Vec<PodContainer>,
}

impl PodDirectory {
    pub fn configure(&mut self, selectors: PodSelectors, inbox: &Inbox) -> Result<()> {
        if selectors.cri_socket != self.selectors.cri_socket {
            let socket = selectors.cri_socket.as_deref();
            self.cri = socket
                .map(|socket| CriLister::start(socket, inbox.sender()))
                .transpose()?;
            self.from_cri = None;
        }
        self.selectors = selectors;
        Ok(())
    }

    /// Returns whether the container is a cluster that has just been found.
    pub fn update_cluster(&mut self, container: &ContainerInfo) -> bool {
        let Some(folder) = darkshell::log_folder(container) else {
            self.clusters.remove(&container.id);
            return false;
        };
        self.clusters.insert(container.id.clone(), folder.clone()) != Some(folder)
    }

    pub fn has_sources(&self) -> bool {
        self.selectors.wants_pods() || !self.clusters.is_empty()
    }

    pub fn awaits_first_listing(&self) -> bool {
        self.cri.is_some() && self.from_cri.is_none()
    }

    /// Reads the folders again, and asks the runtime for a new listing.
    pub fn refresh(&mut self) {
        let folder = self.selectors.logs.as_deref();
        self.from_logs = folder.map(|folder| logs::list(folder).map_err(|error| error.to_string()));
        // A cluster that is still starting has no such folder.
        let listings = self
            .clusters
            .values()
            .filter_map(|folder| logs::list(folder).ok());
        self.from_clusters = listings.flatten().collect();
        if let Some(cri) = &self.cri {
            cri.request_listing();
        }
    }

    /// Returns whether it differs from the last one.
    pub fn set_listing(&mut self, listing: Result<Vec<PodContainer>, String>) -> bool {
        let ids = |listing: &Result<Vec<PodContainer>, String>| {
            let mut ids: Vec<_> = listing
                .as_ref()
                .ok()?
                .iter()
                .map(|it| it.container.id.clone())
                .collect();
            ids.sort();
            Some(ids)
        };
        let has_changed = self
            .from_cri
            .as_ref()
            .is_none_or(|old| ids(old) != ids(&listing));
        if has_changed && let Err(error) = &listing {
            log::warn!("cannot list the pods through the CRI socket: {error}");
        }
        self.from_cri = Some(listing);
        has_changed
    }

    /// All the containers of a pod are one sandbox.
    pub fn decide(&self, container_id: &str, uid: String, is_recording: bool) -> CgroupDecision {
        let keep = |found: &PodContainer| CgroupDecision::Keep(Box::new(sandbox_of(found, &uid)));
        if is_recording {
            // The pause container lasts as long as the pod, so it keeps the trail open while the
            // others restart. It has no log, but the runtime lists it.
            let unknown = PodContainer {
                is_pause: !matches!(self.from_cri, Some(Ok(_))),
                ..PodContainer::default()
            };
            return keep(self.find(container_id).unwrap_or(&unknown));
        }
        if let Some(found) = self.in_clusters(container_id) {
            if darkshell::is_sandbox(found) {
                return keep(found);
            }
            if !self.selectors.wants_pods() {
                return CgroupDecision::Discard;
            }
        }
        match self.on_node(container_id) {
            Some(found) if !self.selectors.matches(&found.namespace, &found.labels) => {
                CgroupDecision::Discard
            }
            // The first real container gives the sandbox its image.
            Some(found) if !found.is_pause => keep(found),
            _ => CgroupDecision::Wait,
        }
    }

    /// `None` if it is not known yet, or is a pause container.
    pub fn description(&self, container_id: &str) -> Option<Container> {
        let found = self.find(container_id).filter(|found| !found.is_pause)?;
        Some(Container {
            id: container_id.to_owned(),
            ..found.container.clone()
        })
    }

    /// The sources without which no pod can be found.
    pub fn health(&self) -> Vec<Health> {
        let mut parts = Vec::new();
        if let Some(folder) = &self.selectors.logs {
            let error = self
                .from_logs
                .as_ref()
                .and_then(|it| it.as_ref().err().cloned());
            parts.push(Health::new(format!("pods {}", folder.display()), error));
        }
        if !self.can_use_logs() {
            parts.extend(self.cri_health());
        }
        parts
    }

    /// The CRI socket, if the logs can stand in for it.
    pub fn optional_health(&self) -> Option<Health> {
        self.cri_health().filter(|_| self.can_use_logs())
    }

    fn cri_health(&self) -> Option<Health> {
        let socket = self.selectors.cri_socket.as_ref()?;
        let error = match &self.from_cri {
            Some(listing) => listing.as_ref().err().cloned(),
            None => Some("connecting".into()),
        };
        Some(Health::new(format!("pods {}", socket.display()), error))
    }

    /// The logs do not give labels.
    fn can_use_logs(&self) -> bool {
        self.selectors.logs.is_some() && self.selectors.labels.is_empty()
    }

    fn find(&self, id: &str) -> Option<&PodContainer> {
        self.in_clusters(id).or_else(|| self.on_node(id))
    }

    fn in_clusters(&self, id: &str) -> Option<&PodContainer> {
        self.from_clusters.iter().find(|found| found.has_id(id))
    }

    fn on_node(&self, id: &str) -> Option<&PodContainer> {
        let listing = match &self.from_cri {
            Some(Ok(listing)) => listing,
            _ if self.awaits_first_listing() || !self.can_use_logs() => return None,
            _ => self.from_logs.as_ref()?.as_ref().ok()?,
        };
        listing.iter().find(|found| found.has_id(id))
    }
}

pub fn identity_of(uid: &str) -> String {
    format!("pod:{uid}")
}

fn sandbox_of(found: &PodContainer, uid: &str) -> FoundSandbox {
    let mut labels = found.labels.clone();
    labels.extend([
        (Sandbox::NAMESPACE.into(), found.namespace.clone()),
        ("k8s.pod.name".into(), found.pod.clone()),
        ("k8s.pod.uid".into(), uid.into()),
        ("k8s.container.name".into(), found.container.name.clone()),
    ]);
    FoundSandbox {
        image: found.container.image.clone(),
        labels,
        missing: MissingCoverage::for_runtime(&found.runtime),
        is_pause: found.is_pause,
        ..FoundSandbox::new(identity_of(uid), found.pod.clone())
    }
}
