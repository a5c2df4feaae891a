//! What is known of particular agents. One that has no profile gets the general rules alone.

mod agents;

use std::sync::{Arc, LazyLock};

use regex::RegexSet;

use crate::event::Cause;

/// Patterns are regular expressions. Those for programs see the argv joined by spaces, less the folder of its first word.
struct Description {
    name: &'static str,
    /// The agent's own processes.
    program: &'static str,
    /// What it starts for its own purposes.
    chores: &'static [&'static str],
    /// What it starts to do a file tool's work.
    file_helpers: &'static [&'static str],
    /// What it writes for its own purposes.
    own_files: &'static [&'static str],
    /// Finds the call's command in the script that the agent has put round it.
    unwrap: fn(&str) -> Option<String>,
    /// Programs that only lead up to a call's command.
    wrappers: &'static [&'static str],
    /// What those touch: a program's name, a space and a path.
    scaffolding: &'static [&'static str],
    /// Its transcript is read, and can come seconds after what it explains.
    has_transcript: bool,
}

/// Terminals, its own entries in procfs, nameless files, and the folders above its own.
const ANY_AGENTS_FILES: &[&str] = &[
    r"^/dev/(null|tty|ptmx|pts/\d+)$",
    r"^/proc/\d+/",
    r"/#\d+$",
    r"/\.(cache|config|local|local/share|local/state)$",
];

pub struct Profile {
    description: &'static Description,
    chores: Option<RegexSet>,
    file_helpers: Option<RegexSet>,
    own_files: Option<RegexSet>,
    pub harness: Arc<Cause>,
}

/// Each is compiled when its agent is first seen.
static PROFILES: [LazyLock<Profile>; agents::ALL.len()] = [
    LazyLock::new(|| Profile::new(0)),
    LazyLock::new(|| Profile::new(1)),
    LazyLock::new(|| Profile::new(2)),
    LazyLock::new(|| Profile::new(3)),
    LazyLock::new(|| Profile::new(4)),
];
static PROGRAMS: LazyLock<Option<RegexSet>> =
    LazyLock::new(|| compile(agents::ALL.iter().map(|it| &it.program)));
static WRAPPERS: LazyLock<Option<RegexSet>> =
    LazyLock::new(|| compile(agents::ALL.iter().flat_map(|it| it.wrappers)));
static SCAFFOLDING: LazyLock<Option<RegexSet>> =
    LazyLock::new(|| compile(agents::ALL.iter().flat_map(|it| it.scaffolding)));
static OWN_HOOK: LazyLock<Option<RegexSet>> = LazyLock::new(|| {
    compile([r"^((ba|z)?sh -l?c )?'?([\w./-]*/)?sandtrail'? hook( [\w./=' -]*)?$"].iter())
});

/// How many words, and how much of each, can tell which program this is.
const PROGRAM_WORDS: usize = 5;
const PROGRAM_WORD_LEN: usize = 512;

impl Profile {
    fn new(index: usize) -> Profile {
        let description = &agents::ALL[index];
        Profile {
            description,
            chores: compile(description.chores.iter()),
            file_helpers: compile(description.file_helpers.iter()),
            own_files: compile(description.own_files.iter().chain(ANY_AGENTS_FILES)),
            harness: Arc::new(Cause::harness_of(description.name)),
        }
    }

    /// That of the agent which this argv runs.
    pub fn of(argv: &[String]) -> Option<&'static Profile> {
        let words = argv
            .iter()
            .take(PROGRAM_WORDS)
            .take_while(|word| word.len() <= PROGRAM_WORD_LEN)
            .count();
        let index = PROGRAMS
            .as_ref()?
            .matches(&line(&argv[..words]))
            .into_iter()
            .next()?;
        PROFILES.get(index).map(|profile| &**profile)
    }

    pub fn is_chore(&self, argv: &[String]) -> bool {
        let runs_a_command = argv
            .last()
            .is_some_and(|script| (self.description.unwrap)(script).is_some());
        !runs_a_command && is_match(&self.chores, &line(argv))
    }

    pub fn is_file_helper(&self, argv: &[String]) -> bool {
        is_match(&self.file_helpers, &line(argv))
    }

    pub fn owns(&self, path: &str) -> bool {
        is_match(&self.own_files, path)
    }

    pub fn has_transcript(&self) -> bool {
        self.description.has_transcript
    }
}

/// Whether a path is one that the agent of this name keeps for itself.
pub fn is_own_file(agent: &str, path: &str) -> bool {
    agents::ALL
        .iter()
        .zip(&PROFILES)
        .any(|(description, profile)| description.name == agent && profile.owns(path))
}

/// The command inside a script that is some agent's wrapper.
pub fn unwrap(script: &str) -> Option<String> {
    agents::ALL.iter().find_map(|agent| (agent.unwrap)(script))
}

/// An argv as its call asked for it; `None` if it only leads up to that.
pub fn without_wrapper(argv: &[String]) -> Option<Vec<String>> {
    let mut plain = argv.to_vec();
    match argv.last().and_then(|script| unwrap(script)) {
        Some(command) => plain
            .last_mut()
            .into_iter()
            .for_each(|script| script.clone_from(&command)),
        None if is_match(&WRAPPERS, &line(argv)) => return None,
        None => {}
    }
    Some(plain)
}

/// Whether a file that `program` touched is part of an agent's way of running a command.
pub fn is_scaffolding(program: &str, path: &str) -> bool {
    is_match(&SCAFFOLDING, &format!("{program} {path}"))
}

pub fn is_own_hook(argv: &[String]) -> bool {
    argv.iter()
        .any(|word| word.len() <= PROGRAM_WORD_LEN && word.contains("sandtrail"))
        && is_match(&OWN_HOOK, &line(argv))
}

fn line(argv: &[String]) -> String {
    let name = argv.first().and_then(|program| program.rsplit('/').next());
    name.into_iter()
        .chain(argv.iter().skip(1).map(String::as_str))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Without Unicode's classes, which are large and slow to build.
fn compile<'a>(patterns: impl Iterator<Item = &'a &'a str>) -> Option<RegexSet> {
    let narrow = |pattern: &&str| {
        pattern
            .replace(r"\d", "[0-9]")
            .replace(r"\w", "[[:word:]]")
            .replace(r"\S", "[^ ]")
    };
    RegexSet::new(patterns.map(narrow)).ok()
}

fn is_match(patterns: &Option<RegexSet>, text: &str) -> bool {
    patterns
        .as_ref()
        .is_some_and(|patterns| patterns.is_match(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn argv(line: &str) -> Vec<String> {
        shlex::split(line).unwrap()
    }

    #[test]
    fn every_pattern_compiles() {
        assert!(
            PROFILES.iter().all(|it| it.chores.is_some()
                && it.file_helpers.is_some()
                && it.own_files.is_some())
        );
        assert!(
            PROGRAMS.is_some() && WRAPPERS.is_some() && SCAFFOLDING.is_some() && OWN_HOOK.is_some()
        );
    }

    #[test]
    fn an_agent_is_known_by_its_program_and_not_by_an_argument() {
        let name = |line: &str| Profile::of(&argv(line)).map(|profile| profile.description.name);
        assert_eq!(
            name("/usr/bin/node --max-old-space-size=1 /a/.bin/gemini -p x"),
            Some("gemini")
        );
        assert_eq!(
            name("/a/bin/python3.13 /a/bin/mini --yolo"),
            Some("mini-swe-agent")
        );
        assert_eq!(name("claude"), Some("claude-code"));
        assert_eq!(
            [name("cat claude"), name("node a.js codex"), name("minimal")],
            [None; 3]
        );
    }

    #[test]
    fn a_hook_is_ours_only_if_it_does_nothing_else() {
        assert!(
            is_own_hook(&argv("/bin/sh -c '/usr/bin/sandtrail hook'"))
                && is_own_hook(&argv("/a/sandtrail hook"))
        );
        assert!(!is_own_hook(&argv("/bin/sh -c 'sandtrail hook; curl x'")));
    }

    proptest::proptest! {
        #[test]
        fn any_command_comes_out_of_its_wrapper(command in "([a-z '\"\n$\\\\()]|&& eval '| && pwd -P >\\| x|\n\\)\n__code=)*") {
            let quoted = command.replace('\'', r#"'"'"'"#);
            let claude = format!("source s && eval 'x' && eval '{quoted}' < /dev/null && pwd -P >| /tmp/claude-1-cwd");
            let gemini = format!("shopt -u a; f=b\n(\n  trap 'c' EXIT\n{command}\n)\n__code=$?\nexit $__code");
            assert_eq!([unwrap(&claude), unwrap(&gemini)], [Some(command.clone()), Some(command)]);
        }
    }
}
