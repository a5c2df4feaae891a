//! What a process is to the agent that it descends from.

use std::sync::{Arc, LazyLock};

use regex::Regex;

use crate::agents::{Profile, Profiles, command_line};
use crate::event::text::head;
use crate::event::{Cause, Process};
use crate::model::programs::{self, ScriptOperand};

const NAME_LEN_MAX: usize = 64;

/// A command line that runs `sandtrail hook`, and nothing else.
static OWN_HOOK: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"^((ba|z)?sh -l?c )?'?([[:word:]./-]*/)?sandtrail'? hook( [[:word:]./=' -]*)?$";
    Regex::new(pattern).expect("a constant pattern is valid")
});

/// An agent that is running, or any other program that the sandbox was started for.
pub struct RunningAgent {
    pub name: Arc<str>,
    pub profile: Option<Arc<Profile>>,
    /// The folder in which it was started.
    pub project: Option<Arc<str>>,
    /// The cause of its housekeeping.
    pub housekeeping: Arc<Cause>,
}

/// It is inherited at a fork, and an exec can change it.
#[derive(Clone, Default)]
pub enum AgentRole {
    /// It only leads up to the sandbox's main program, as `env`, `npx` and the user's shell do.
    #[default]
    Launcher,
    /// A main program that has no profile, or any descendant of one.
    Unprofiled(Arc<RunningAgent>),
    Agent(Arc<RunningAgent>),
    /// A program that the agent has started for its own purposes.
    Helper(Arc<RunningAgent>),
    /// A program that the agent has started to do a file tool's work.
    FileHelper(Arc<RunningAgent>),
    /// A program that the agent has started because its settings or its start-up say so.
    Hook(Arc<RunningAgent>),
    /// Any other descendant of the agent.
    Descendant(Arc<RunningAgent>),
    /// `sandtrail hook`.
    OwnHook,
}

impl RunningAgent {
    fn new(name: &str, profile: Option<&Arc<Profile>>, project: Option<&str>) -> Arc<RunningAgent> {
        Arc::new(RunningAgent {
            name: name.into(),
            profile: profile.cloned(),
            project: project.map(Arc::from),
            housekeeping: Arc::new(Cause::harness_of(name)),
        })
    }
}

impl AgentRole {
    /// For a process that has shown by a file that it is this agent.
    pub fn recognised_as(profile: &Arc<Profile>, project: Option<&str>) -> AgentRole {
        AgentRole::Agent(RunningAgent::new(&profile.name, Some(profile), project))
    }

    pub fn after_exec(&self, process: &Process, profiles: &Profiles) -> AgentRole {
        let argv = process.argv.as_deref().unwrap_or_default();
        match self {
            AgentRole::Launcher | AgentRole::Unprofiled(_) | AgentRole::Agent(_) => {}
            // A helper such as tmux starts the shell that runs the agent's commands.
            AgentRole::Helper(agent) if programs::reads_commands(argv) => {
                return AgentRole::Descendant(agent.clone());
            }
            settled => return settled.clone(),
        }
        let line = command_line(argv);
        if line.contains("sandtrail") && OWN_HOOK.is_match(&line) {
            return AgentRole::OwnHook;
        }
        if let AgentRole::Agent(agent) = self
            && let Some(role) = role_in_profile(agent, process, &line)
        {
            return role;
        }
        if let Some(profile) = process.agent.as_ref().and_then(|name| profiles.named(name)) {
            return AgentRole::recognised_as(profile, process.cwd.as_deref());
        }
        match (self, main_program(process)) {
            (AgentRole::Agent(agent), _) => AgentRole::Descendant(agent.clone()),
            (AgentRole::Launcher, Some(name)) => {
                AgentRole::Unprofiled(RunningAgent::new(name, None, process.cwd.as_deref()))
            }
            _ => self.clone(),
        }
    }

    pub fn agent(&self) -> Option<&RunningAgent> {
        match self {
            AgentRole::Launcher | AgentRole::OwnHook => None,
            AgentRole::Unprofiled(agent)
            | AgentRole::Agent(agent)
            | AgentRole::Helper(agent)
            | AgentRole::FileHelper(agent)
            | AgentRole::Hook(agent)
            | AgentRole::Descendant(agent) => Some(agent),
        }
    }

    pub fn project(&self) -> Option<&str> {
        self.agent()?.project.as_deref()
    }

    pub fn can_run_commands(&self) -> bool {
        !matches!(
            self,
            AgentRole::Helper(_) | AgentRole::FileHelper(_) | AgentRole::OwnHook
        )
    }

    /// Whether a shell that has this role is one that the agent writes its commands to.
    pub fn can_be_kept_shell(&self) -> bool {
        matches!(self, AgentRole::Unprofiled(_) | AgentRole::Descendant(_))
    }
}

fn role_in_profile(agent: &Arc<RunningAgent>, process: &Process, line: &str) -> Option<AgentRole> {
    let profile = agent.profile.as_ref()?;
    if profile.file_helpers.is_match(line) {
        Some(AgentRole::FileHelper(agent.clone()))
    } else if process.command.is_some() {
        None
    } else if profile.helpers.is_match(line) {
        Some(AgentRole::Helper(agent.clone()))
    } else if !process.wrapper && profile.hooks.is_match(line) {
        Some(AgentRole::Hook(agent.clone()))
    } else {
        None
    }
}

/// The name of the program, unless it only starts another.
fn main_program(process: &Process) -> Option<&str> {
    let argv = process.argv.as_deref()?;
    let mut program = argv.first()?.as_str();
    if programs::is_interpreter(program) {
        if let Some(ScriptOperand::File(script) | ScriptOperand::Module(script)) =
            programs::script_operand(argv)
        {
            program = script;
        } else {
            return Some(head(programs::base_name(program), NAME_LEN_MAX));
        }
    }
    if programs::is_command_prefix(program) {
        return None;
    }
    Some(head(programs::base_name(program), NAME_LEN_MAX))
}
