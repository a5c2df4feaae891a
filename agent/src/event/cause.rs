use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{ProcessId, is_false};

/// Which tool call caused an event, and how sure that is. On `cause.update`, the new cause.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    /// Equals a `tool.call`.
    pub call: Option<Arc<str>>,
    pub tool: Option<Arc<str>>,
    pub certainty: Certainty,
    pub evidence: Option<Evidence>,
    /// The call had already ended.
    #[serde(default, skip_serializing_if = "is_false")]
    pub after_return: bool,
    /// With `ambiguous`: every call that fits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Arc<str>>,
    /// With `none`: why no call is named.
    pub reason: Option<Reason>,
    /// With `harness`, where it is known: whose housekeeping it is. An agent's name, `runtime` or `sandtrail`.
    pub owner: Option<Arc<str>>,
    /// With `harness`: it was started from outside its container, by `docker exec` or a health check.
    #[serde(default, skip_serializing_if = "is_false")]
    pub outside: bool,
}

impl Cause {
    /// The owner of what a container's runtime does to set the container up.
    pub const RUNTIME: &str = "runtime";

    pub fn none(reason: Reason) -> Cause {
        Cause {
            reason: Some(reason),
            ..Cause::default()
        }
    }

    pub fn harness_of(owner: &str) -> Cause {
        Cause {
            owner: Some(owner.into()),
            ..Cause::none(Reason::Harness)
        }
    }

    /// The call, or the candidates.
    pub fn calls(&self) -> impl Iterator<Item = &Arc<str>> {
        self.call.iter().chain(&self.candidates)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Certainty {
    Exact,
    Inferred,
    Ambiguous,
    #[default]
    None,
}

// Of two kinds of evidence for one call, a cause gives the earlier.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    /// The process, or an ancestor, was started with the call's id or trace context in its environment.
    Id,
    /// The call's result names the process, or an ancestor, which ran its command.
    Pid,
    /// The process, or an ancestor, ran the call's whole command.
    Argv,
    /// The process is a search program that was given the call's pattern.
    Pattern,
    /// The process is a command of the script that the call ran.
    Script,
    /// The call was the last to type into the process's terminal.
    Terminal,
    /// A shell that the agent keeps ran a part of the call's command.
    Part,
    /// The call's arguments name the path.
    Path,
    /// The call's arguments name the host.
    Host,
    /// An MCP server, or a shell that the agent keeps, acted while this call alone was open on it.
    SoleCall,
    /// It is a connection to an MCP bridge, made as the bridge took up the call.
    Bridge,
}

impl Evidence {
    /// How sure a cause is that rests on this alone.
    pub fn certainty(self) -> Certainty {
        match self {
            Evidence::Id | Evidence::Pid | Evidence::Argv => Certainty::Exact,
            _ => Certainty::Inferred,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The agent's, a server's or sandtrail's own housekeeping.
    Harness,
    /// A transcript may yet explain it. If no update comes within 15 s, it is unexplained.
    Pending,
    Unexplained,
}

impl Reason {
    /// How long a cause can be `pending`.
    pub const PENDING_MAX: Duration = Duration::from_secs(15);
}

/// Which earlier events get the new `cause`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Update {
    /// Every event so far of this process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<ProcessId>,
    /// These events, by `seq`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<u64>,
}
