//! What a process is to the agent that it descends from, and so which of its deeds are housekeeping.

use std::sync::{Arc, LazyLock};

use super::arguments::Subject;
use super::profiles::{self, Profile};
use crate::event::{Access, Cause, Event, Kind, Protocol, Reason};

static HARNESS: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::none(Reason::Harness)));
static OURS: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::harness_of("sandtrail")));
static PENDING: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::none(Reason::Pending)));
static UNEXPLAINED: LazyLock<Arc<Cause>> =
    LazyLock::new(|| Arc::new(Cause::none(Reason::Unexplained)));

pub fn harness() -> Arc<Cause> {
    HARNESS.clone()
}

pub fn ours() -> Arc<Cause> {
    OURS.clone()
}

pub fn unexplained() -> Arc<Cause> {
    UNEXPLAINED.clone()
}

/// What an event did to its subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deed {
    /// A routine event, an exec or an exit.
    Upkeep,
    Read,
    Change,
    MakeFolder,
    /// Use of a Unix socket.
    Local,
    Network,
    Other,
}

impl Deed {
    pub fn of(event: &Event) -> Deed {
        match (event.kind, &event.file, &event.detail().net) {
            (Kind::FileMkdir, ..) if !event.routine => Deed::MakeFolder,
            (kind, ..)
                if event.routine || matches!(kind, Kind::ProcessExec | Kind::ProcessExit) =>
            {
                Deed::Upkeep
            }
            (_, Some(file), _) if file.access == Some(Access::Read) && !file.created => Deed::Read,
            (_, Some(_), _) => Deed::Change,
            (_, _, Some(net)) if net.protocol == Protocol::Unix => Deed::Local,
            (Kind::DnsQuery, ..) | (_, _, Some(_)) => Deed::Network,
            _ => Deed::Other,
        }
    }
}

/// It is inherited at a fork, and settled by the first exec after that.
#[derive(Clone, Copy, Default)]
pub enum Duty {
    #[default]
    Unknown,
    Agent(&'static Profile),
    Chore(&'static Profile),
    FileHelper(&'static Profile),
    /// It descends from the agent, and is none of those.
    Work(&'static Profile),
    OwnHook,
}

impl Duty {
    pub fn after_exec(self, argv: &[String]) -> Duty {
        match self {
            Duty::Agent(_) | Duty::Unknown if profiles::is_own_hook(argv) => Duty::OwnHook,
            Duty::Agent(agent) if agent.is_file_helper(argv) => Duty::FileHelper(agent),
            Duty::Agent(agent) if agent.is_chore(argv) => Duty::Chore(agent),
            Duty::Agent(agent) => Profile::of(argv).map_or(Duty::Work(agent), Duty::Agent),
            Duty::Unknown => Profile::of(argv).map_or(Duty::Unknown, Duty::Agent),
            settled => settled,
        }
    }

    /// Whether it could be running a call's command.
    pub fn is_open_to_calls(self) -> bool {
        matches!(self, Duty::Unknown | Duty::Agent(_) | Duty::Work(_))
    }

    /// The cause of a deed that no call explains; `None` if no agent is known.
    pub fn account_for(self, deed: Deed, subject: &Subject) -> Option<Arc<Cause>> {
        let (agent, is_housekeeping) = match self {
            Duty::Unknown => return None,
            Duty::OwnHook => return Some(ours()),
            Duty::Work(agent) => (agent, false),
            Duty::Agent(agent) | Duty::Chore(agent) | Duty::FileHelper(agent) => {
                match (deed, subject) {
                    (Deed::Change | Deed::MakeFolder, Subject::Paths(path, to)) => (
                        agent,
                        agent.owns(path) && to.as_ref().is_none_or(|to| agent.owns(to)),
                    ),
                    (Deed::Network, _) => (agent, matches!(self, Duty::Agent(_))),
                    _ => (agent, deed != Deed::Other),
                }
            }
        };
        Some(match (is_housekeeping, agent.has_transcript()) {
            (true, _) => agent.harness.clone(),
            (false, true) => PENDING.clone(),
            (false, false) => unexplained(),
        })
    }
}
