//! The variables that a command would have if `run` changed none.

use std::collections::BTreeMap;
use std::process::Command;

/// Names with their new values.
pub type VariableChanges = Vec<(String, String)>;

#[derive(Clone, Default)]
pub struct CommandEnvironment(pub BTreeMap<String, String>);

impl CommandEnvironment {
    pub fn of(command: &Command) -> CommandEnvironment {
        let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();
        for (name, value) in command.get_envs() {
            variables.insert(name.to_owned(), value.unwrap_or_default().to_owned());
        }
        let as_text = variables.iter().filter_map(|(name, value)| {
            Some((name.to_str()?.to_owned(), value.to_str()?.to_owned()))
        });
        CommandEnvironment(as_text.collect())
    }

    /// A variable's value, unless it is blank.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.trim().is_empty())
    }
}
