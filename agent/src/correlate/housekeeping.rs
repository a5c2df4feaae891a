//! The cause of an event that no call explains: somebody's housekeeping, or else unexplained.

use std::sync::{Arc, LazyLock};

use regex::Regex;

use super::facts::{EventFacts, Subject};
use super::roles::Role;
use crate::agents::{Profile, Profiles, command_line};
use crate::event::{Cause, Process, Reason};
use crate::model::OperationKind;

/// What any agent writes for itself: terminals, its entries in procfs, nameless files, and the
/// folders above its own.
static ANY_AGENTS_FILES: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"^/dev/(null|tty|ptmx|pts/[0-9]+)$",
        r"^/proc/[0-9]+/",
        r"/#[0-9]+$",
        r"/\.(cache|config|local|local/share|local/state)$",
    ];
    Regex::new(&patterns.join("|")).expect("a constant pattern is valid")
});
/// A command line that runs `sandtrail hook`, and nothing else.
static OWN_HOOK: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"^((ba|z)?sh -l?c )?'?([[:word:]./-]*/)?sandtrail'? hook( [[:word:]./=' -]*)?$";
    Regex::new(pattern).expect("a constant pattern is valid")
});

static HARNESS: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::none(Reason::Harness)));
static SANDTRAIL: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::harness_of("sandtrail")));
static PENDING: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::none(Reason::Pending)));
static UNEXPLAINED: LazyLock<Arc<Cause>> =
    LazyLock::new(|| Arc::new(Cause::none(Reason::Unexplained)));

pub fn unexplained() -> Arc<Cause> {
    UNEXPLAINED.clone()
}

pub struct KnownAgent {
    profile: Arc<Profile>,
    housekeeping: Arc<Cause>,
}

/// What a process is to the agent that it descends from. It is inherited at a fork. While it is
/// `Unknown` or `Agent`, an exec can change it.
#[derive(Clone, Default)]
pub enum AgentRole {
    #[default]
    Unknown,
    Agent(Arc<KnownAgent>),
    /// A program that the agent has started for its own purposes.
    Helper(Arc<KnownAgent>),
    /// A program that the agent has started to do a file tool's work.
    FileHelper(Arc<KnownAgent>),
    /// Any other descendant of the agent.
    Descendant(Arc<KnownAgent>),
    /// `sandtrail hook`.
    OwnHook,
}

impl AgentRole {
    pub fn after_exec(&self, process: &Process, profiles: &Profiles) -> AgentRole {
        let current = match self {
            AgentRole::Unknown => None,
            AgentRole::Agent(agent) => Some(agent),
            settled => return settled.clone(),
        };
        let line = command_line(process.argv.as_deref().unwrap_or_default());
        if line.contains("sandtrail") && OWN_HOOK.is_match(&line) {
            return AgentRole::OwnHook;
        }
        if let Some(agent) = current {
            if agent.profile.file_helpers.is_match(&line) {
                return AgentRole::FileHelper(agent.clone());
            }
            if process.command.is_none() && agent.profile.helpers.is_match(&line) {
                return AgentRole::Helper(agent.clone());
            }
        }
        if let Some(profile) = process.agent.as_ref().and_then(|name| profiles.named(name)) {
            let housekeeping = Arc::new(Cause::harness_of(&profile.name));
            return AgentRole::Agent(Arc::new(KnownAgent {
                profile: profile.clone(),
                housekeeping,
            }));
        }
        current
            .cloned()
            .map_or(AgentRole::Unknown, AgentRole::Descendant)
    }

    pub fn can_run_commands(&self) -> bool {
        matches!(
            self,
            AgentRole::Unknown | AgentRole::Agent(_) | AgentRole::Descendant(_)
        )
    }
}

pub fn cause_without_call(role: Role, agent_role: &AgentRole, event: &EventFacts) -> Arc<Cause> {
    match (role, agent_role) {
        (Role::Tap(_), _) if event.is_incidental() || !event.subject.is_file_or_host() => {
            SANDTRAIL.clone()
        }
        (Role::Tap(_), _) => unexplained(),
        (Role::Server(_) | Role::UnderServer(_), _) => HARNESS.clone(),
        (_, AgentRole::OwnHook) => SANDTRAIL.clone(),
        (Role::Root, AgentRole::Unknown) if event.is_incidental() => HARNESS.clone(),
        (_, AgentRole::Unknown) => unexplained(),
        (_, AgentRole::Descendant(agent)) => agent.unexplained(),
        // A connection by one of its helpers is worth showing.
        (_, AgentRole::Helper(agent) | AgentRole::FileHelper(agent))
            if !event.is_routine && matches!(event.subject, Subject::Host(_)) =>
        {
            agent.unexplained()
        }
        (_, AgentRole::Agent(agent) | AgentRole::Helper(agent) | AgentRole::FileHelper(agent)) => {
            if agent.is_housekeeping(event) {
                agent.housekeeping.clone()
            } else {
                agent.unexplained()
            }
        }
    }
}

impl KnownAgent {
    /// An agent may read anything for itself, but change only its own files.
    fn is_housekeeping(&self, event: &EventFacts) -> bool {
        match &event.subject {
            Subject::File(path, to) if event.changes_a_file() => {
                self.owns(path) && to.as_ref().is_none_or(|to| self.owns(to))
            }
            _ => event.is_routine || event.operation != OperationKind::Other,
        }
    }

    fn owns(&self, path: &str) -> bool {
        self.profile.files.own.is_match(path) || ANY_AGENTS_FILES.is_match(path)
    }

    /// A transcript can come seconds after what it explains.
    fn unexplained(&self) -> Arc<Cause> {
        if self.profile.transcript.is_some() {
            PENDING.clone()
        } else {
            unexplained()
        }
    }
}
