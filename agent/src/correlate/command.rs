//! Whole commands, as calls ask for them and as processes run them. Only digests are kept, since an argv can be large.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use serde_json::Value;

use super::profiles;
use crate::event::text::file_name;

const COMMAND_KEYS: &[&str] = &["command", "cmd", "script", "code", "argv"];
const SEARCH_WORDS_MAX: usize = 128;
const ARGUMENT_KEYS: &[&str] = &["args", "arguments"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(u64);

/// Keyed afresh by each collector, so that a sandbox cannot make two commands collide.
static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);

impl Digest {
    pub fn of_word(word: &str) -> Digest {
        Digest(KEYS.hash_one(word))
    }

    fn of_script_in(folder: &str, script: &str) -> Digest {
        Digest(KEYS.hash_one((folder.trim_end_matches('/'), script.trim())))
    }

    fn of_script(script: &str) -> Digest {
        Digest(KEYS.hash_one(script.trim()))
    }

    /// The program counts by its name, since launchers differ on whether `argv[0]` is its path.
    fn of_words(words: &[String]) -> Option<Digest> {
        let (program, arguments) = words.split_first()?;
        Some(Digest(
            KEYS.hash_one((program.rsplit('/').next(), arguments)),
        ))
    }
}

/// The ways in which a call's command could appear in an argv.
pub fn asked_for(arguments: &Value) -> Vec<Digest> {
    let more = ARGUMENT_KEYS
        .iter()
        .find_map(|key| strings(arguments.get(key)?))
        .unwrap_or_default();
    let mut digests = Vec::new();
    for command in COMMAND_KEYS.iter().filter_map(|key| arguments.get(key)) {
        let words = match command.as_str() {
            Some(script) if more.is_empty() => {
                digests.extend((!script.trim().is_empty()).then(|| Digest::of_script(script)));
                digests.extend(after_cd(script));
                shlex::split(script)
            }
            Some(program) => Some(vec![program.to_owned()]),
            None => strings(command),
        };
        digests.extend(words.and_then(|words| Digest::of_words(&[words, more.clone()].concat())));
    }
    digests
}

/// An agent may drop a leading `cd` to the folder that it is in.
fn after_cd(script: &str) -> Option<Digest> {
    let (folder, rest) = script.trim_start().strip_prefix("cd ")?.split_once("&&")?;
    let [folder] = <[String; 1]>::try_from(shlex::split(folder)?).ok()?;
    Some(Digest::of_script_in(&folder, rest))
}

/// What a search tool is asked to look for.
pub fn pattern(arguments: &Value) -> Option<Digest> {
    arguments.get("pattern")?.as_str().map(Digest::of_word)
}

/// What a search program may have been given to look for.
pub fn searched_by(argv: &[String]) -> Vec<Digest> {
    let name = argv
        .first()
        .and_then(|program| program.rsplit('/').next())
        .unwrap_or_default();
    let is_search = matches!(name, "rg" | "grep" | "ugrep")
        || (name == "git" && argv.iter().any(|word| word == "grep"));
    let words = argv
        .iter()
        .skip(1)
        .take(if is_search { SEARCH_WORDS_MAX } else { 0 });
    words
        .map(|word| Digest::of_word(word.strip_prefix("--glob=").unwrap_or(word)))
        .collect()
}

/// The commands that an argv runs whole: itself, and a script given to an interpreter.
pub fn run_by(argv: &[String], cwd: Option<&str>) -> Vec<Digest> {
    let mut digests = Vec::from_iter(Digest::of_words(argv));
    let mut after_flag = argv
        .iter()
        .skip(1)
        .skip_while(|argument| !is_script_flag(argument))
        .skip(1);
    if let Some(script) = after_flag.find(|argument| *argument != "--")
        && argv.first().is_some_and(|program| is_interpreter(program))
    {
        let command = profiles::unwrap(script);
        for script in command.iter().chain([script]) {
            digests.push(Digest::of_script(script));
            digests.extend(cwd.map(|cwd| Digest::of_script_in(cwd, script)));
        }
    }
    digests
}

/// Whether a program is of the sort that starts a server, and is not one.
pub fn is_launcher(argv: &[String]) -> bool {
    let is_known = |word: &String| {
        matches!(
            word.rsplit('/').next(),
            Some(
                "sh" | "bash"
                    | "dash"
                    | "zsh"
                    | "npx"
                    | "npm"
                    | "bunx"
                    | "pnpm"
                    | "uv"
                    | "uvx"
                    | "pipx"
            )
        )
    };
    // A script's interpreter comes first.
    argv.iter().take(2).any(is_known)
}

/// `-c`, alone or last in a cluster such as `-lc`.
fn is_script_flag(argument: &str) -> bool {
    argument.strip_prefix('-').is_some_and(|letters| {
        letters.ends_with('c') && letters.chars().all(|c| c.is_ascii_alphabetic())
    })
}

fn is_interpreter(program: &str) -> bool {
    let name = file_name(program);
    matches!(
        name,
        "sh" | "ash" | "bash" | "dash" | "fish" | "ksh" | "zsh" | "busybox"
    ) || name.starts_with("python")
}

fn strings(list: &Value) -> Option<Vec<String>> {
    list.as_array()?
        .iter()
        .map(|item| item.as_str().map(str::to_owned))
        .collect()
}
