//! A program's command line is a call's whole command, or gives it to a shell as a script.

use std::sync::Arc;

use serde_json::Value;

use super::{ExecContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::calls::CallWindow;
use crate::correlate::keys::Digest;
use crate::correlate::targets;
use crate::event::text::file_name;
use crate::event::{Evidence, Tool};
use crate::model::programs;

/// The keys under which a call can give the arguments of its command apart from the program.
const ARGUMENT_KEYS: &[&str] = &["args", "arguments"];

struct ArgvMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    ArgvMatcher
}

impl Matcher for ArgvMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Argv
    }

    fn call_keys(&mut self, _: &Arc<CallWindow>, report: &Tool) -> Vec<Digest> {
        let Some(arguments) = &report.arguments else {
            return Vec::new();
        };
        let more = ARGUMENT_KEYS
            .iter()
            .find_map(|key| strings(arguments.get(key)?));
        let more = more.unwrap_or_default();
        let mut keys = Vec::new();
        for command in targets::commands(arguments) {
            let words = match command.as_str() {
                Some(script) if more.is_empty() => {
                    keys.push(script_key(script));
                    keys.extend(key_without_cd(script));
                    shlex::split(script)
                }
                Some(program) => Some(vec![program.to_owned()]),
                None => strings(command),
            };
            if let Some(words) = words {
                keys.extend(words_key(&[words, more.clone()].concat()));
            }
        }
        keys
    }

    fn exec_keys(&self, exec: &ExecContext) -> Vec<Digest> {
        if !exec.can_run_commands || exec.process.truncated {
            return Vec::new();
        }
        let mut keys = Vec::from_iter(words_key(exec.argv));
        let unwrapped = exec.process.command.as_deref();
        for script in [unwrapped, programs::inline_script(exec.argv)]
            .into_iter()
            .flatten()
        {
            keys.push(script_key(script));
            if let Some(cwd) = &exec.process.cwd {
                keys.push(script_key_in(cwd, script));
            }
        }
        keys
    }
}

fn script_key(script: &str) -> Digest {
    Digest::of(script.trim())
}

fn script_key_in(folder: &str, script: &str) -> Digest {
    Digest::of((folder.trim_end_matches('/'), script.trim()))
}

/// An agent may drop a leading `cd` to the folder that it is in.
fn key_without_cd(script: &str) -> Option<Digest> {
    let (folder, rest) = script.trim_start().strip_prefix("cd ")?.split_once("&&")?;
    let [folder] = <[String; 1]>::try_from(shlex::split(folder)?).ok()?;
    Some(script_key_in(&folder, rest))
}

/// The program counts by its name, since launchers differ on whether `argv[0]` is its path.
fn words_key(words: &[String]) -> Option<Digest> {
    let (program, arguments) = words.split_first()?;
    Some(Digest::of((file_name(program), arguments)))
}

fn strings(list: &Value) -> Option<Vec<String>> {
    list.as_array()?
        .iter()
        .map(|item| item.as_str().map(str::to_owned))
        .collect()
}
