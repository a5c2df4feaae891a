//! The public model of events. The JSON Schema, descriptions included, is generated from these types.

mod agent;
mod cause;
mod container;
mod detail;
mod file;
mod finding;
mod kind;
mod net;
mod process;
mod recording;
#[cfg(test)]
mod tests;
pub mod text;
mod time;
mod trace_parent;
mod workspace;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use agent::*;
pub use cause::*;
pub use container::*;
pub use detail::*;
pub use file::*;
pub use finding::*;
pub use kind::*;
pub use net::*;
pub use process::*;
pub use recording::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
pub use time::*;
pub use trace_parent::*;
pub use workspace::*;

/// The version of the events' JSON.
pub const VERSION: u32 = 1;

/// One thing that happened in a sandbox. Absent fields are left out.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(title = "sandtrail event")]
pub struct Entry {
    /// The version of this format.
    pub v: u32,
    /// Counts from 1 in each sandbox, without holes. With `sandbox.id`, it identifies the event.
    pub seq: u64,
    pub host: Arc<str>,
    pub sandbox: Arc<Sandbox>,
    #[serde(flatten)]
    pub event: Event,
}

impl Entry {
    /// The same at every sending.
    pub fn id(&self) -> String {
        format!("{}-{}", self.sandbox.id, self.seq)
    }
}

/// All but `id` and `name` appear only on `sandbox.start`, `sandbox.stop` and `finding`.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sandbox {
    pub id: String,
    pub name: String,
    /// Whose sandbox it is.
    pub user: Option<String>,
    pub image: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl Sandbox {
    /// The label that holds a pod's namespace.
    pub const NAMESPACE: &str = "k8s.namespace.name";

    pub fn namespace(&self) -> Option<&str> {
        self.labels.get(Sandbox::NAMESPACE).map(String::as_str)
    }

    /// A pod also answers to `NAMESPACE/NAME`.
    pub fn is_called(&self, wanted: &str) -> bool {
        let qualified = self.namespace().map(|namespace| (namespace, &*self.name));
        self.name == wanted || (qualified.is_some() && qualified == wanted.split_once('/'))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub time: Time,
    #[serde(rename = "type")]
    pub kind: Kind,
    pub source: Source,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Arc<Process>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<File>,
    /// Boxed, because the bulk of events have none of it.
    #[serde(flatten)]
    pub detail: Option<Box<Detail>>,
    /// The errno's name, if the operation failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Arc<str>>,
    /// A fork, a read of a system or toolchain file, or a look-up of an unremarkable path that does not exist.
    #[serde(default, skip_serializing_if = "is_false")]
    pub routine: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Arc<Cause>>,
}

impl Event {
    pub fn new(time: Time, kind: Kind, source: Source) -> Event {
        Event {
            time,
            kind,
            source,
            process: None,
            file: None,
            detail: None,
            error: None,
            routine: false,
            cause: None,
        }
    }

    pub fn gap(time: Time, source: Source, reason: GapReason, count: Option<u64>) -> Event {
        let gap = Gap {
            reason,
            count,
            since: None,
            log: None,
            offset: None,
            problem: None,
        };
        Event::new(time, Kind::Gap, source).with(|detail| detail.gap = Some(gap))
    }

    /// A gap, with what is wrong.
    pub fn with_problem(mut self, problem: String) -> Event {
        if let Some(gap) = self.detail.as_mut().and_then(|detail| detail.gap.as_mut()) {
            gap.problem = Some(problem);
        }
        self
    }

    /// The start or the stop of a sandbox.
    pub fn lifecycle(time: Time, kind: Kind, coverage: &Coverage) -> Event {
        Event::new(time, kind, Source::Sandtrail)
            .with(|detail| detail.coverage = Some(coverage.clone()))
    }

    pub fn health(time: Time, part: &str, complaint: Option<String>) -> Event {
        let health = Health::new(part.to_owned(), complaint);
        Event::new(time, Kind::Health, Source::Sandtrail)
            .with(|detail| detail.health = Some(health))
    }

    pub fn with(mut self, fill: impl FnOnce(&mut Detail)) -> Event {
        fill(self.detail.get_or_insert_default());
        self
    }

    pub fn detail(&self) -> &Detail {
        static NONE: Detail = Detail::NONE;
        self.detail.as_deref().unwrap_or(&NONE)
    }

    /// The call, if this is an event of the given type.
    pub fn tool_of(&self, kind: Kind) -> Option<&Tool> {
        self.detail().tool.as_ref().filter(|_| self.kind == kind)
    }

    /// The call, if this event tells of its start, its end or a verdict on it.
    pub fn reported_call(&self) -> Option<&Tool> {
        self.detail()
            .tool
            .as_ref()
            .filter(|_| !matches!(self.kind, Kind::ToolDefine | Kind::Finding))
    }

    /// The tool that it is about, or that caused it.
    pub fn tool_name(&self) -> Option<&Arc<str>> {
        self.detail()
            .tool
            .as_ref()
            .map(|tool| &tool.name)
            .or_else(|| self.cause.as_ref()?.tool.as_ref())
    }

    /// Whether it is a known agent's housekeeping, as far as is known for now.
    pub fn is_housekeeping(&self) -> bool {
        self.cause
            .as_ref()
            .is_some_and(|cause| cause.owner.is_some())
    }

    /// Whether a container's runtime did it, so that it says nothing about the workload.
    pub fn is_by_runtime(&self) -> bool {
        let owner = self.cause.as_ref().and_then(|cause| cause.owner.as_deref());
        owner == Some(Cause::RUNTIME)
    }

    /// The folder that a program of the workload was started in. The first is the working folder.
    pub fn start_folder(&self) -> Option<&String> {
        let cwd = self.process.as_ref()?.cwd.as_ref()?;
        (!self.is_by_runtime()).then_some(cwd)
    }

    /// Whether it is a refusal by a policy or by a proxy.
    pub fn is_denial(&self) -> bool {
        let Detail { policy, net, .. } = self.detail();
        match (self.kind, policy, net) {
            (Kind::NetDestination, _, Some(net)) => net.denied == Some(true),
            (_, Some(policy), _) => policy.action == Action::Deny,
            _ => false,
        }
    }

    /// What identifies the TCP connection that it is about: the process, and this end's port.
    pub fn connection(&self) -> Option<(ProcessId, u16)> {
        let port = self.detail().net.as_ref()?.local_port?;
        Some((self.process.as_ref()?.id, port))
    }

    /// Its files, the program and the script that it starts, and its socket.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        let files = self
            .file
            .iter()
            .flat_map(|file| [Some(&*file.path), file.to.as_deref()]);
        let executed = self
            .process
            .iter()
            .filter(|_| self.kind == Kind::ProcessExec);
        let programs =
            executed.flat_map(|process| [process.exe.as_deref(), process.script.as_deref()]);
        files
            .chain(programs)
            .chain(self.detail().net.iter().map(|net| net.path.as_deref()))
            .flatten()
    }

    /// The call that this event surely is, or is a part of.
    pub fn call(&self) -> Option<&Arc<str>> {
        let own = self
            .detail()
            .tool
            .as_ref()
            .map(|tool| &tool.call)
            .filter(|call| !call.is_empty());
        own.or_else(|| self.cause.as_ref()?.call.as_ref())
    }

    /// The calls that this event is, or may be, a part of.
    pub fn calls(&self) -> impl Iterator<Item = &Arc<str>> {
        let own = self
            .detail()
            .tool
            .iter()
            .map(|tool| &tool.call)
            .filter(|call| !call.is_empty());
        own.chain(self.cause.iter().flat_map(|cause| cause.calls()))
    }
}

/// Who saw the event. Only the kernel observes; the others report what they were told, or what they decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Kernel,
    Mcp,
    /// The inference hook, in `sandtrail proxy` or in another.
    Proxy,
    /// An agent's hook.
    Hook,
    ClaudeCode,
    Codex,
    Gemini,
    Opencode,
    Qwen,
    Pi,
    Copilot,
    Openhands,
    Openshell,
    Darkshell,
    /// A followed log of sandtrail's own lines, which named a source that it cannot vouch for.
    Log,
    /// sandtrail itself, about the recording.
    Sandtrail,
}

impl Source {
    /// How much earlier than the true time its events can be dated. Logs count whole milliseconds.
    pub fn clock_resolution(self) -> Duration {
        match self {
            Source::Kernel | Source::Mcp | Source::Proxy | Source::Hook | Source::Sandtrail => {
                Duration::ZERO
            }
            _ => Duration::from_millis(1),
        }
    }
}

pub fn schema() -> serde_json::Value {
    schemars::generate::SchemaSettings::default()
        .into_generator()
        .into_root_schema_for::<Entry>()
        .to_value()
}

fn is_false(flag: &bool) -> bool {
    !flag
}

/// The name that a unit variant has in JSON.
pub fn name_of(variant: &impl Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}
