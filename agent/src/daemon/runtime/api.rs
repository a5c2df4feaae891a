//! The parts of Docker's API replies that the daemon reads.
//!
//! Docker and Podman both leave out fields, or send `null` for them, so every field is optional.
//! Fields that are not named here, such as a container's environment, are never kept.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use super::ContainerInfo;
use crate::event::{Mount, Time};

/// A runtime reports a start only once the container has run for a moment.
const START_EVENT_DELAY: Duration = Duration::from_secs(2);
/// The attributes of an event that are not labels of its container.
const NOT_LABELS: [&str; 7] = [
    "containerExitCode",
    "execDuration",
    "exitCode",
    "image",
    "name",
    "oldName",
    "podId",
];

/// An entry of `GET /containers/json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ContainerSummary {
    id: Option<String>,
    names: Option<Vec<String>>,
    image: Option<String>,
    #[serde(default, deserialize_with = "string_map")]
    labels: BTreeMap<String, String>,
}

impl ContainerSummary {
    /// The list holds only running containers, and does not say when they started.
    pub fn into_running(self, now: Time) -> ContainerInfo {
        ContainerInfo {
            id: self.id.unwrap_or_default(),
            name: self.names.into_iter().flatten().next().unwrap_or_default(),
            image: self.image.unwrap_or_default(),
            labels: self.labels,
            is_running: true,
            started: Some(now),
            ..ContainerInfo::default()
        }
    }
}

/// The reply to `GET /containers/ID/json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ContainerDetails {
    config: Option<ContainerConfig>,
    host_config: Option<ContainerHostConfig>,
    state: Option<ContainerState>,
    mounts: Option<Vec<ContainerMount>>,
}

/// The reply to Podman's own `GET /libpod/containers/ID/json`.
#[derive(Deserialize)]
pub struct PodmanDetails {
    #[serde(rename = "OCIRuntime")]
    pub runtime: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerMount {
    source: Option<String>,
    destination: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerConfig {
    #[serde(default, deserialize_with = "string_map")]
    labels: BTreeMap<String, String>,
    tty: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerHostConfig {
    runtime: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerState {
    running: Option<bool>,
    pid: Option<u32>,
}

impl ContainerDetails {
    pub fn update(self, container: &mut ContainerInfo) {
        let config = self.config.unwrap_or_default();
        container.labels = config.labels;
        container.has_terminal = config.tty.unwrap_or(false);
        container.runtime = self
            .host_config
            .and_then(|host| host.runtime)
            .unwrap_or_default();
        for mount in self.mounts.into_iter().flatten() {
            if let (Some(source), Some(target)) = (mount.source, mount.destination)
                && source.starts_with('/')
            {
                container.mounts.push(Mount { source, target });
            }
        }
        if let Some(state) = self.state {
            container.is_running = state.running.unwrap_or(container.is_running);
            container.pid = state.pid.filter(|pid| *pid != 0);
        }
    }
}

/// A line of `GET /events`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ContainerEvent {
    action: Option<String>,
    actor: Option<EventActor>,
    #[serde(rename = "timeNano")]
    pub time_nano: Option<i64>,
}

#[derive(Default, Deserialize)]
struct EventActor {
    #[serde(rename = "ID")]
    id: Option<String>,
    #[serde(rename = "Attributes", default, deserialize_with = "string_map")]
    attributes: BTreeMap<String, String>,
}

impl ContainerEvent {
    pub fn is_death(&self) -> bool {
        matches!(self.action.as_deref(), Some("die" | "died"))
    }

    /// The container, if this is its creation, start or death. An event says enough to name a
    /// container that has already been removed.
    pub fn into_container(self) -> Option<ContainerInfo> {
        let started = match self.action.as_deref()? {
            "start" => Some(self.time_nano.map_or_else(Time::now, Time) - START_EVENT_DELAY),
            "create" | "die" | "died" => None,
            _ => return None,
        };
        let EventActor { id, mut attributes } = self.actor.unwrap_or_default();
        let name = attributes.remove("name").unwrap_or_default();
        let image = attributes.remove("image").unwrap_or_default();
        attributes.retain(|key, _| !NOT_LABELS.contains(&key.as_str()));
        Some(ContainerInfo {
            id: id.unwrap_or_default(),
            name,
            image,
            labels: attributes,
            is_running: started.is_some(),
            started,
            ..ContainerInfo::default()
        })
    }
}

/// Reads a map that may be `null`. A value that is not a string is read as empty, so that one odd
/// label does not hide a container.
fn string_map<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    let map = Option::<BTreeMap<String, serde_json::Value>>::deserialize(deserializer)?;
    let entries = map.into_iter().flatten();
    Ok(entries
        .map(|(key, value)| (key, value.as_str().unwrap_or_default().to_owned()))
        .collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn listed(reply: Value) -> ContainerInfo {
        from_value::<ContainerSummary>(reply)
            .unwrap()
            .into_running(Time(1))
    }

    fn reported(reply: Value) -> Option<ContainerInfo> {
        from_value::<ContainerEvent>(reply)
            .unwrap()
            .into_container()
    }

    #[test]
    fn a_listed_container_is_completed_by_its_details() {
        let mut container =
            listed(json!({"Id": "ab", "Names": ["/web"], "Image": "alpine", "Ports": []}));
        assert_eq!(
            [&container.id, &container.name, &container.image],
            ["ab", "/web", "alpine"]
        );
        let details = json!({
            "Config": {"Labels": {"team": "agents", "odd": null}, "Tty": true, "Env": ["A=b"]},
            "HostConfig": {"Runtime": "runsc"},
            "State": {"Running": false},
        });
        from_value::<ContainerDetails>(details)
            .unwrap()
            .update(&mut container);
        assert_eq!(
            json!(container.labels),
            json!({"odd": "", "team": "agents"})
        );
        assert_eq!(container.runtime, "runsc");
        assert!(container.has_terminal && !container.is_running);
    }

    #[test]
    fn fields_may_be_null_or_missing() {
        let nulls = json!({
            "Id": null, "Names": null, "Image": null, "Labels": null,
            "Config": null, "HostConfig": null, "State": null,
            "Action": null, "Actor": null, "timeNano": null,
        });
        let inner_nulls = json!({
            "Names": [], "Config": {"Labels": null, "Tty": null}, "HostConfig": {"Runtime": null},
            "State": {"Running": null}, "Actor": {"ID": null, "Attributes": null},
        });
        for reply in [json!({}), nulls, inner_nulls] {
            let mut container = listed(reply.clone());
            from_value::<ContainerDetails>(reply.clone())
                .unwrap()
                .update(&mut container);
            assert!(
                container.is_running && container.labels.is_empty(),
                "{reply}"
            );
            assert!(reported(reply).is_none());
        }
    }

    #[test]
    fn an_event_names_its_container_and_keeps_only_labels() {
        let event = |action: &str| {
            let attributes = json!({"name": "web", "image": "alpine", "podId": "", "a": "b"});
            let actor = json!({"ID": "ab", "Attributes": attributes});
            json!({"Action": action, "Actor": actor, "timeNano": 5_000_000_000_i64})
        };
        let container = reported(event("start")).unwrap();
        assert_eq!(
            [&container.id, &container.name, &container.image],
            ["ab", "web", "alpine"]
        );
        assert_eq!(json!(container.labels), json!({"a": "b"}));
        assert_eq!(container.started, Some(Time(3_000_000_000)));
        assert!(container.is_running);
        assert!(!reported(event("died")).unwrap().is_running);
        assert!(reported(event("exec_start")).is_none());
    }
}
