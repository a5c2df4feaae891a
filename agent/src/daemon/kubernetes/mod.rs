//! What the node itself knows of its pods, so that no rights in the cluster are needed.

pub mod cri;
pub mod darkshell;
pub mod logs;

use std::collections::BTreeMap;

use crate::event::Container;

/// One container of a pod. A source leaves out what it does not know.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodContainer {
    pub pod: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    /// The handler of the pod's runtime class, such as `runsc` or `kata`.
    pub runtime: String,
    /// Its id may be only the start of the real one.
    pub container: Container,
    /// It only holds the pod's namespaces open.
    pub is_pause: bool,
}

impl PodContainer {
    pub fn has_id(&self, id: &str) -> bool {
        id.starts_with(&self.container.id)
    }
}
