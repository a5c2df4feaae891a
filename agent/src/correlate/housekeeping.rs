//! The cause of an event that no call explains: somebody's housekeeping, or else unexplained.

use std::sync::{Arc, LazyLock};

use regex::Regex;

use super::agent_role::{AgentRole, RunningAgent};
use super::facts::{EventFacts, Subject};
use super::origin::ProcessOrigin;
use super::own_state::is_own_state;
use super::roles::Role;
use super::tree::ProcessState;
use crate::agents::Profiles;
use crate::event::{Cause, Reason};
use crate::model::OperationKind;

/// What any agent writes for itself: terminals, its entries in procfs, nameless files, and the
/// folders above its own.
static ANY_AGENTS_FILES: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"^/dev/(null|tty|ptmx|pts/[0-9]+)$",
        r"^/proc/[0-9]+/",
        r"/#[0-9]+$",
        r"/\.(cache|config|local|local/share|local/state)$",
        r"/__pycache__(/|$)|/node-compile-cache(/|$)",
    ];
    Regex::new(&patterns.join("|")).expect("a constant pattern is valid")
});

static HARNESS: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::none(Reason::Harness)));
static SANDTRAIL: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::harness_of("sandtrail")));
static PENDING: LazyLock<Arc<Cause>> = LazyLock::new(|| Arc::new(Cause::none(Reason::Pending)));
static UNEXPLAINED: LazyLock<Arc<Cause>> =
    LazyLock::new(|| Arc::new(Cause::none(Reason::Unexplained)));

static RUNTIME: LazyLock<Arc<Cause>> =
    LazyLock::new(|| Arc::new(Cause::harness_of(Cause::RUNTIME)));
/// It has no owner, so it is shown, and the rules judge it.
static OUTSIDE: LazyLock<Arc<Cause>> = LazyLock::new(|| {
    Arc::new(Cause {
        outside: true,
        ..Cause::none(Reason::Harness)
    })
});

pub fn of_runtime() -> Arc<Cause> {
    RUNTIME.clone()
}

pub fn unexplained() -> Arc<Cause> {
    UNEXPLAINED.clone()
}

pub fn cause_without_call(
    process: &ProcessState,
    event: &EventFacts,
    profiles: &Profiles,
) -> Arc<Cause> {
    let (role, agent_role) = (process.role, &process.agent_role);
    match role {
        Role::Tap(_) if event.is_incidental() || !event.subject.is_file_or_host() => {
            return SANDTRAIL.clone();
        }
        Role::Tap(_) => return unexplained(),
        Role::Server(_) | Role::UnderServer(_) => return HARNESS.clone(),
        Role::Root | Role::Other => {}
    }
    // A known agent is judged as ever, however it was started.
    let is_known_agent = agent_role.agent().is_some_and(|it| it.profile.is_some());
    if process.origin == ProcessOrigin::Outside
        && !is_known_agent
        && !matches!(agent_role, AgentRole::OwnHook)
    {
        return OUTSIDE.clone();
    }
    if let Some(agent) = agent_role.agent()
        && is_housekeeping(agent_role, agent, event, profiles)
    {
        return agent.housekeeping.clone();
    }
    let has_transcript = |agent: &RunningAgent| {
        agent
            .profile
            .as_ref()
            .is_some_and(|it| it.transcript.is_some())
    };
    match agent_role {
        AgentRole::OwnHook => SANDTRAIL.clone(),
        // These have no owner, so the rules judge them and the summary shows what a hook changes.
        AgentRole::Hook(_) => HARNESS.clone(),
        _ if event.is_set_up => HARNESS.clone(),
        AgentRole::Launcher | AgentRole::Unprofiled(_)
            if role == Role::Root && event.is_incidental() =>
        {
            HARNESS.clone()
        }
        // A transcript can come seconds after what it explains.
        _ if agent_role.agent().is_some_and(has_transcript) => PENDING.clone(),
        _ => unexplained(),
    }
}

/// An agent may read anything for itself, but change only its own files.
fn is_housekeeping(
    role: &AgentRole,
    agent: &RunningAgent,
    event: &EventFacts,
    profiles: &Profiles,
) -> bool {
    let is_on_own_files = || match &event.subject {
        Subject::File(path, to) => std::iter::once(path)
            .chain(to)
            .all(|it| owns(agent, it, profiles)),
        _ => false,
    };
    match role {
        AgentRole::Unprofiled(_) => !event.is_routine && is_on_own_files(),
        AgentRole::Agent(_) | AgentRole::Helper(_) | AgentRole::FileHelper(_) => {
            if event.changes_a_file() {
                event.is_set_up || is_on_own_files()
            } else if matches!(event.subject, Subject::Host(_)) && !event.is_routine {
                // A connection by one of its helpers is worth showing.
                matches!(role, AgentRole::Agent(_))
            } else {
                event.is_routine || event.operation != OperationKind::Other
            }
        }
        _ => false,
    }
}

fn owns(agent: &RunningAgent, path: &str, profiles: &Profiles) -> bool {
    match &agent.profile {
        Some(profile) => {
            profile.files.own.is_match(&profiles.usual_path(path))
                || ANY_AGENTS_FILES.is_match(path)
        }
        None => is_own_state(
            &agent.name,
            agent.project.as_deref().unwrap_or_default(),
            path,
        ),
    }
}
