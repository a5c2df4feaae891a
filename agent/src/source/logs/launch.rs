//! Finding the agent in a command line such as `env HOME=/h npx codex exec`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::locations::project_glob;
use super::spec::escape;
use crate::agents::{Profiles, TranscriptLocation};
use crate::model::programs;

/// An agent's folder whose real path does not end as its profile expects.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MovedAgentHome {
    pub real: String,
    /// Such as `.claude`.
    pub usual: String,
}

impl MovedAgentHome {
    /// `None` unless a link or a variable has moved the folder of the agent that a command starts.
    pub fn for_command(
        argv: &[OsString],
        user_home: Option<PathBuf>,
        profiles: &Profiles,
    ) -> Option<MovedAgentHome> {
        let launch = AgentLaunch::parse(argv, profiles)?;
        let real = real_path(&launch.agent_home(user_home.clone())?)?;
        // Otherwise all of the project, or of the user's files, would pass for the agent's own.
        let mut others = [launch.working_folder(), launch.assigned("HOME"), user_home]
            .into_iter()
            .flatten();
        let holds_other_files =
            others.any(|folder| real_path(&folder).is_some_and(|it| it.starts_with(&real)));
        if holds_other_files || real.ends_with(&launch.agent.home) {
            return None;
        }
        Some(MovedAgentHome {
            real: real.to_str()?.to_owned(),
            usual: launch.agent.home.clone(),
        })
    }
}

/// Resolves the links in a path whose last parts may not exist yet.
fn real_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    path.ancestors().find_map(|existing| {
        let mut real = existing.canonicalize().ok()?;
        real.extend(path.strip_prefix(existing).ok()?);
        Some(real)
    })
}

pub struct AgentLaunch<'a> {
    /// The format of its transcript.
    pub format: &'a str,
    pub agent: &'a TranscriptLocation,
    /// The words before the agent's program.
    prefix: Vec<String>,
    /// The agent's program and its arguments.
    pub arguments: Vec<String>,
}

impl<'a> AgentLaunch<'a> {
    pub fn parse(argv: &[OsString], profiles: &'a Profiles) -> Option<AgentLaunch<'a>> {
        let mut words = split_shell_scripts(argv);
        for index in 0..words.len() {
            if let Some((format, agent)) = agent_named(&words[index], profiles)
                && expects_command(&words[..index])
            {
                let arguments = words.split_off(index);
                return Some(AgentLaunch {
                    format,
                    agent,
                    prefix: words,
                    arguments,
                });
            }
        }
        None
    }

    pub fn working_folder(&self) -> Option<PathBuf> {
        let current = std::env::current_dir().ok()?;
        let option = self
            .arguments
            .windows(2)
            .find(|pair| self.agent.folder_flags.contains(&pair[0]));
        let chosen = option.and_then(|pair| current.join(&pair[1]).canonicalize().ok());
        Some(chosen.unwrap_or(current))
    }

    pub fn may_resume(&self) -> bool {
        self.arguments.iter().any(|word| {
            let option = word.split('=').next().unwrap_or_default();
            self.agent.resume_flags.iter().any(|flag| flag == option)
        })
    }

    pub fn transcript_glob(&self, folder: &Path, home: Option<PathBuf>) -> Option<String> {
        let root = std::path::absolute(self.agent_home(home)?).ok()?;
        let glob = self.agent.glob.replace("{folder}", &project_glob(folder));
        Some(format!("{}/{glob}", escape(&root)))
    }

    fn agent_home(&self, user_home: Option<PathBuf>) -> Option<PathBuf> {
        if let Some(variable) = &self.agent.home_variable {
            if let Some(folder) = self.assigned(variable) {
                return Some(folder);
            }
            let clears_environment = self.prefix.iter().any(|word| word == "-i");
            if !clears_environment && let Some(folder) = std::env::var_os(variable) {
                return Some(folder.into());
            }
        }
        Some(self.assigned("HOME").or(user_home)?.join(&self.agent.home))
    }

    /// The value that the command line gives to a variable.
    fn assigned(&self, variable: &str) -> Option<PathBuf> {
        self.prefix
            .iter()
            .rev()
            .find_map(|word| word.strip_prefix(variable)?.strip_prefix('='))
            .map(PathBuf::from)
    }
}

/// The words of a command, with the script of `sh -c` split into its own words.
fn split_shell_scripts(argv: &[OsString]) -> Vec<String> {
    let argv: Vec<_> = argv.iter().map(|word| word.to_string_lossy()).collect();
    let mut words = Vec::new();
    for (index, word) in argv.iter().enumerate() {
        let is_script = index > 0 && argv[index - 1].ends_with('c') && programs::is_shell(&argv[0]);
        if is_script && let Some(script) = shlex::split(word) {
            words.extend(script);
        } else {
            words.push(word.to_string());
        }
    }
    words
}

/// The format and the location of the transcript of the agent that a word starts.
fn agent_named<'a>(
    word: &str,
    profiles: &'a Profiles,
) -> Option<(&'a str, &'a TranscriptLocation)> {
    if word.contains('=') {
        return None;
    }
    profiles.transcripts().find_map(|transcript| {
        let location = transcript.search.as_ref()?;
        let is_its = location
            .commands
            .iter()
            .any(|name| name == program_name(word));
        is_its.then_some((transcript.format.as_str(), location))
    })
}

/// Whether the word after these would be run as a command.
fn expects_command(words: &[String]) -> bool {
    let is_option_or_assignment = |word: &str| {
        word.starts_with(|c: char| c == '-' || c.is_ascii_digit()) || word.contains('=')
    };
    match words.iter().rfind(|word| !is_option_or_assignment(word)) {
        Some(word) => {
            word.ends_with([';', '&', '|']) || programs::is_command_prefix(program_name(word))
        }
        None => true,
    }
}

/// `@openai/codex@1` and `/opt/codex` both give `codex`.
fn program_name(word: &str) -> &str {
    let name = word.rsplit('/').next().unwrap_or_default();
    name.split('@').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_or_a_variable_moves_an_agents_folder() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        let moved = |line: &str| {
            let argv: Vec<_> = line.split(' ').map(OsString::from).collect();
            let moved =
                MovedAgentHome::for_command(&argv, Some(home.clone()), Profiles::built_in());
            moved.map(|moved| PathBuf::from(moved.real))
        };
        assert_eq!(moved("env -i claude"), None);
        std::fs::create_dir(home.join("dotfiles")).unwrap();
        std::os::unix::fs::symlink("dotfiles", home.join(".claude")).unwrap();
        assert_eq!(moved("env -i claude"), Some(home.join("dotfiles")));
        let line = format!("env CODEX_HOME={}/.claude/new codex", home.display());
        assert_eq!(moved(&line), Some(home.join("dotfiles/new")));
        assert_eq!(moved("env CODEX_HOME=/ codex"), None);
    }
}
