use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::is_false;

/// A pid and the process's start in clock ticks since boot, as `4121-88213441`. It survives the reuse of pids.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
#[serde(into = "String", try_from = "String")]
pub struct ProcessId {
    pub pid: u32,
    pub start_ticks: u64,
}

impl fmt::Display for ProcessId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.pid, self.start_ticks)
    }
}

impl From<ProcessId> for String {
    fn from(id: ProcessId) -> String {
        id.to_string()
    }
}

impl TryFrom<String> for ProcessId {
    type Error = String;

    fn try_from(text: String) -> Result<ProcessId, String> {
        let parts = text.split_once('-');
        let id = parts.and_then(|(pid, ticks)| {
            Some(ProcessId {
                pid: pid.parse().ok()?,
                start_ticks: ticks.parse().ok()?,
            })
        });
        id.ok_or_else(|| format!("{text:?} is not a process id"))
    }
}

/// The fields from `argv` to `capabilities` appear only on `process.exec`; `argv` and `cwd` also on the
/// `process.join` of one that was running before its sandbox was found. `id`, `pid` and `uid` are absent only where
/// another monitor's log tells of a process.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Process {
    #[serde(default, skip_serializing_if = "is_unknown")]
    pub id: ProcessId,
    #[serde(default, skip_serializing_if = "is_unknown")]
    pub pid: u32,
    /// The pid inside the process's own PID namespace, where that differs.
    pub inner_pid: Option<u32>,
    pub parent: Option<ProcessId>,
    /// The program that runs: for a script, its interpreter. On a refused exec, the one that was asked for.
    pub exe: Option<Arc<str>>,
    /// The program is a memfd, in no file system.
    #[serde(default, skip_serializing_if = "is_false")]
    pub in_memory: bool,
    /// The real user id, as the host numbers it.
    pub uid: Option<u32>,
    pub argv: Option<Vec<String>>,
    pub cwd: Option<String>,
    /// The variables that identify a call: `SANDTRAIL_CALL`, `TRACEPARENT`, and known agents' own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The name of the agent that this program is, if a profile recognises it.
    pub agent: Option<Arc<str>>,
    /// The program is a wrapper: an agent starts it only to lead up to a call's command.
    #[serde(default, skip_serializing_if = "is_false")]
    pub wrapper: bool,
    /// The call's command, where the last word of `argv` is a script that an agent put round it.
    pub command: Option<String>,
    /// What its proxy variables say. No other variable is recorded.
    pub proxy: Option<Arc<Proxy>>,
    /// The `#!` script that `exe` interprets.
    pub script: Option<String>,
    /// The effective user id, where it differs from `uid`.
    pub euid: Option<u32>,
    pub no_new_privs: Option<bool>,
    pub seccomp: Option<Seccomp>,
    /// The effective set, in its own user namespace, in hexadecimal as `CapEff` in `/proc/PID/status`.
    pub capabilities: Option<String>,
    /// A string here was cut at a limit.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
    /// Some bytes were not UTF-8: in the strings here, `\xNN` and `\\` are escapes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub escaped: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Proxy {
    /// From `HTTPS_PROXY`, `HTTP_PROXY` and `ALL_PROXY`: each `HOST` or `HOST:PORT`, without its credentials.
    pub servers: Vec<String>,
    /// From `NO_PROXY`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<String>,
}

fn is_unknown<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Process {
    /// The last component of `exe`.
    pub fn name(&self) -> Option<&str> {
        self.exe.as_deref()?.rsplit('/').next()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Seccomp {
    Disabled,
    Strict,
    Filter,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Exit {
    pub code: Option<i32>,
    /// The name of the signal that ended the process, as `SIGKILL`.
    pub signal: Option<String>,
    /// Since the fork.
    pub duration_ms: f64,
}
