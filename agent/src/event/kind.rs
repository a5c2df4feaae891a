use anyhow::{Result, anyhow};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! kinds {
    ($($variant:ident = $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
        pub enum Kind { $(#[serde(rename = $name)] $variant),+ }

        impl Kind {
            pub const ALL: &[Kind] = &[$(Kind::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Kind::$variant => $name),+ }
            }
        }
    };
}

kinds! {
    ProcessFork = "process.fork",
    ProcessExec = "process.exec",
    ProcessExit = "process.exit",
    ProcessJoin = "process.join",
    ProcessLeave = "process.leave",
    FileOpen = "file.open",
    FileDelete = "file.delete",
    FileRename = "file.rename",
    FileLink = "file.link",
    FileMkdir = "file.mkdir",
    FileMknod = "file.mknod",
    FileTruncate = "file.truncate",
    FileChmod = "file.chmod",
    FileChown = "file.chown",
    NetConnect = "net.connect",
    NetDestination = "net.destination",
    NetListen = "net.listen",
    NetAccept = "net.accept",
    NetClose = "net.close",
    DnsQuery = "dns.query",
    TurnStart = "turn.start",
    ToolStart = "tool.start",
    ToolEnd = "tool.end",
    ToolSeen = "tool.seen",
    ToolDefine = "tool.define",
    InferenceStart = "inference.start",
    InferenceEnd = "inference.end",
    PolicyDecision = "policy.decision",
    LogEntry = "log.entry",
    SandboxStart = "sandbox.start",
    SandboxStop = "sandbox.stop",
    ContainerStart = "container.start",
    WorkspaceState =  "workspace.state",
    Finding = "finding",
    Gap = "gap",
    Health = "health",
    CauseUpdate = "cause.update",
}

impl Kind {
    /// Whether it is among some types and families, as every type is if none is given.
    pub fn is_one_of(self, wanted: &[&str]) -> bool {
        wanted.is_empty()
            || wanted
                .iter()
                .any(|wanted| [self.name(), self.family()].contains(wanted))
    }

    /// The part of the name before the dot.
    pub fn family(self) -> &'static str {
        self.name().split('.').next().unwrap_or_default()
    }
}

/// A type or a family, as a user names it.
pub fn parse_type(wanted: &str) -> Result<&'static str> {
    let mut names: Vec<_> = Kind::ALL
        .iter()
        .flat_map(|kind| [kind.family(), kind.name()])
        .collect();
    names.sort_unstable();
    names.dedup();
    let wanted = wanted.trim();
    names
        .iter()
        .copied()
        .find(|name| *name == wanted)
        .ok_or_else(|| {
            let last = wanted.rsplit('.').next().unwrap_or_default();
            match names
                .iter()
                .find(|name| name.rsplit('.').next() == Some(last))
            {
                _ if ["read", "write", "create"].contains(&last) => {
                    anyhow!("reads and writes are of the type file.open")
                }
                Some(name) => anyhow!("did you mean {name}?"),
                None => anyhow!("the types are {}", names.join(", ")),
            }
        })
}
