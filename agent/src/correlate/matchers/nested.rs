//! A call's whole command stands somewhere inside a command line, whatever wrapper is round it.
//!
//! It may be one word that a shell gets, at any depth of quoting, as in `bash -c "cd /a && eval 'make test'"`. Or it
//! may stand among builtins, as in `bash -c "trap f EXIT; make test; exit $?"`. Any string in the
//! call's arguments can be the command.

use std::cmp::Reverse;
use std::sync::Arc;

use super::command_keys::{call_command_keys, script_key, script_key_in, words_key};
use super::{ExecContext, ExecRule, Matcher, has_several_words};
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::calls::CallWindow;
use crate::correlate::keys::Digest;
use crate::event::Evidence;
use crate::model::programs;
use crate::model::shell::{Script, ShellCommand};

/// How many levels of quoting are undone.
const DEPTH_MAX: usize = 8;
/// How many builtins can stand on each side of the command.
const BUILTINS_MAX: usize = 6;
/// How many keys one exec gets. Those of the longest texts are kept.
const KEYS_MAX: usize = 128;
/// How many times its own length may be parsed for one command line, over all its levels.
const PARSED_FACTOR_MAX: usize = 4;

struct NestedMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    NestedMatcher
}

impl Matcher for NestedMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Argv
    }

    fn exec_rule(&self) -> ExecRule {
        ExecRule::FirstKey
    }

    fn call_keys(&mut self, _: &Arc<CallWindow>, report: &CallReport) -> Vec<Digest> {
        let mut keys = Vec::new();
        for command in &report.commands {
            keys.extend(call_command_keys(command));
            let script = command
                .script
                .as_ref()
                .filter(|script| !script.commands.is_empty());
            keys.extend(script.map(|script| Digest::of(script.commands.as_slice())));
        }
        keys
    }

    fn exec_keys(&self, exec: &ExecContext) -> Vec<Digest> {
        if !exec.can_run_commands || exec.process.truncated {
            return Vec::new();
        }

        let mut search = NestedSearch {
            cwd: exec.process.cwd.as_deref(),
            bytes_left: if exec.can_parse {
                PARSED_FACTOR_MAX * exec.script_bytes()
            } else {
                0
            },
            found: Vec::new(),
        };
        search
            .found
            .extend(words_key(exec.argv).map(|key| (usize::MAX, key)));

        // The command usually comes last, so it is looked for there while there is budget.
        let inline = programs::inline_script(exec.argv);
        let has_shell = exec.argv.iter().any(|word| programs::takes_scripts(word));
        for script in exec.scripts() {
            if has_shell || Some(script) == inline {
                search.add_script(script, DEPTH_MAX);
            } else if let Some(script) = search.parse(script) {
                // It may be only a message, as for `git commit -m`, unless it has a shell in it.
                search.add_nested_scripts(&script, DEPTH_MAX);
            }
        }
        // One call's command can be a part of another's, so the longest match must win.
        search.found.sort_by_key(|(length, _)| Reverse(*length));
        let mut keys: Vec<_> = search.found.into_iter().map(|(_, key)| key).collect();
        keys.dedup();
        keys.truncate(KEYS_MAX);
        keys
    }
}

struct NestedSearch<'a> {
    cwd: Option<&'a str>,
    bytes_left: usize,
    /// Each key, after the length of what it stands for.
    found: Vec<(usize, Digest)>,
}

impl NestedSearch<'_> {
    fn parse(&mut self, text: &str) -> Option<Script> {
        self.bytes_left = self.bytes_left.checked_sub(text.len())?;
        Script::parse(text)
    }

    /// Adds a text that is about to be run.
    fn add_script(&mut self, text: &str, depth: usize) {
        self.found.push((text.len(), script_key(text)));
        self.found
            .extend(self.cwd.map(|cwd| (text.len(), script_key_in(cwd, text))));
        if depth == 0 {
            return;
        }
        let Some(script) = self.parse(text) else {
            return;
        };
        self.add_without_builtins(&script.commands);
        for group in script.groups.iter().rev().take(KEYS_MAX) {
            self.add_without_builtins(&script.commands[group.clone()]);
        }
        self.add_nested_scripts(&script, depth);
    }

    /// Adds what a script hands to another shell, or to `eval`. A word that it only prints or passes
    /// to a program is not run.
    fn add_nested_scripts(&mut self, script: &Script, depth: usize) {
        let has_eval = script
            .commands
            .iter()
            .any(|it| it.program() == Some("eval"));
        for command in script.commands.iter().rev() {
            if let Some(words) = command.words_for_a_shell() {
                let literals = words.iter().filter(|word| word.is_literal);
                for text in literals.map(|word| &word.text).chain(&command.inputs) {
                    self.add_script(text, depth - 1);
                }
            }
            // As in `command='make test'; eval "$command"`.
            for value in &command.assignments {
                if has_eval && value.is_literal && has_several_words(&value.text) {
                    self.add_script(&value.text, depth - 1);
                }
            }
        }
    }

    /// Adds the list, and each part of it that leaves out only builtins at its ends.
    fn add_without_builtins(&mut self, commands: &[ShellCommand]) {
        let is_builtin = |command: &&ShellCommand| command.is_builtin();
        let leading = commands
            .iter()
            .take(BUILTINS_MAX)
            .take_while(is_builtin)
            .count();
        let trailing = commands
            .iter()
            .rev()
            .take(BUILTINS_MAX)
            .take_while(is_builtin)
            .count();
        for start in 0..=leading {
            for end in commands.len() - trailing..=commands.len() {
                if start < end {
                    let part = &commands[start..end];
                    self.found
                        .push((part.iter().map(length_of).sum(), Digest::of(part)));
                }
            }
        }
    }
}

/// About as long as it is written, and never shorter than a word in it.
fn length_of(command: &ShellCommand) -> usize {
    let words = command
        .words
        .iter()
        .chain(&command.files)
        .chain(&command.assignments);
    let texts = words.map(|word| &word.text).chain(&command.inputs);
    texts.map(|text| text.len() + 1).sum()
}
