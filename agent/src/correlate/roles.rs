//! Where a process stands in the tree, which decides whose calls it can be running.

use crate::source::ServerId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// The sandbox's first process: the agent, or its launcher.
    Root,
    /// A `sandtrail mcp`, which stands in front of a server.
    Tap(ServerId),
    /// An MCP server, or the launcher that starts it.
    Server(ServerId),
    UnderServer(ServerId),
    #[default]
    Other,
}

impl Role {
    /// The server whose calls it runs. With none, it runs the agent's.
    pub fn server(self) -> Option<ServerId> {
        match self {
            Role::Tap(server) | Role::Server(server) | Role::UnderServer(server) => Some(server),
            Role::Root | Role::Other => None,
        }
    }

    /// The rest serve many calls, so no call can own them for life.
    pub fn can_be_bound_for_life(self) -> bool {
        matches!(self, Role::UnderServer(_) | Role::Other)
    }
}
