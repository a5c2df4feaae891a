//! DarkShell's sandboxes, which are pods of a cluster that runs inside one Docker container.
//!
//! That container shares the host's cgroups, so the probes see its pods as they would a node's.
//! Their names are in its own file system. OpenShell was laid out like this until v0.0.36.

use std::path::PathBuf;

use super::PodContainer;
use crate::daemon::runtime::ContainerInfo;

const CLUSTER_PREFIX: &str = "openshell-cluster-";
const NAMESPACE: &str = "openshell";
const CONTAINER: &str = "agent";

/// The folder of the kubelet's logs, if this is a running cluster.
pub fn log_folder(container: &ContainerInfo) -> Option<PathBuf> {
    // Only root's runtime can give a container the host's cgroups.
    if !container.name.starts_with(CLUSTER_PREFIX) || container.owner != 0 || !container.is_running
    {
        return None;
    }
    Some(format!("/proc/{}/root/var/log/containers", container.pid?).into())
}

/// The gateway is in the same namespace, under another container's name.
pub fn is_sandbox(found: &PodContainer) -> bool {
    found.namespace == NAMESPACE && found.container.name == CONTAINER
}
