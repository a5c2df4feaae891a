//! Without probes, telling a run's own transcript from those of other conversations: by folder and start time.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::spec::escape;
use super::{Format, tailer};

/// How much of a transcript's start is searched for its folder.
const START_MAX: u64 = 1 << 20;
/// Claude Code cuts the name of a project's folder here, and adds a hash.
const SLUG_MAX: usize = 200;
const ID_LEN: usize = 36;
const LAUNCHERS: &[&str] = &[
    "bash", "bunx", "command", "dlx", "env", "exec", "nice", "node", "nohup", "npx", "setpriv",
    "setsid", "sh", "sudo", "time", "timeout", "zsh",
];
const RESUMING: [&str; 5] = ["--continue", "--resume", "-c", "-r", "resume"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guess {
    pub format: String,
    glob: String,
    folder: PathBuf,
    /// The command may go on with an earlier conversation.
    may_resume: bool,
    /// The conversation's id, if the command gives it.
    id: Option<String>,
    #[serde(skip)]
    state: SearchState,
}

#[derive(Clone, Debug, Default)]
struct SearchState {
    /// The size of each transcript when the run began.
    before: Option<BTreeMap<PathBuf, u64>>,
    /// Whether each is the run's.
    decided: BTreeMap<PathBuf, bool>,
    chosen: Option<PathBuf>,
    has_warned: bool,
    warning: Option<String>,
}

impl Guess {
    /// If the command is an agent's, however it is launched. `home` is the user's, unless the command sets another.
    pub fn for_command(argv: &[OsString], home: Option<PathBuf>) -> Option<Guess> {
        let words: Vec<String> = argv
            .iter()
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        let is_script =
            |index: usize| index > 0 && words[index - 1].ends_with('c') && words[0].ends_with("sh");
        let split = |(index, word): (usize, &String)| {
            is_script(index)
                .then(|| shlex::split(word))
                .flatten()
                .unwrap_or(vec![word.clone()])
        };
        let words: Vec<String> = words.iter().enumerate().flat_map(split).collect();
        let name = |word: &str| {
            word.rsplit('/')
                .next()
                .and_then(|name| name.split('@').next())
                .unwrap_or_default()
                .to_owned()
        };
        let is_a_command = |at: &usize| {
            let is_filler = |word: &&String| {
                word.starts_with(|c: char| c == '-' || c.is_ascii_digit()) || word.contains('=')
            };
            let before = words[..*at].iter().rfind(|word| !is_filler(word));
            before.is_none_or(|word| {
                word.ends_with([';', '&', '|']) || LAUNCHERS.contains(&&*name(word))
            })
        };
        let is_an_agent = |at: &usize| {
            !words[*at].contains('=')
                && matches!(&*name(&words[*at]), "claude" | "claude-code" | "codex")
        };
        let at = (0..words.len()).filter(is_an_agent).find(is_a_command)?;
        let (launch, arguments) = words.split_at(at);

        let assigned = |name: &str| {
            launch
                .iter()
                .rev()
                .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
                .map(PathBuf::from)
        };
        let root = |variable: &str, default: &str| {
            let inherited =
                std::env::var_os(variable).filter(|_| !launch.iter().any(|word| word == "-i"));
            let root = assigned(variable)
                .or(inherited.map(PathBuf::from))
                .or_else(|| Some(assigned("HOME").or(home)?.join(default)));
            Some(escape(&std::path::absolute(root?).ok()?))
        };
        let (is_codex, mut folder) = (
            name(&arguments[0]) == "codex",
            std::env::current_dir().ok()?,
        );
        let (format, glob) = if is_codex {
            let moved = arguments
                .windows(2)
                .find(|pair| matches!(&*pair[0], "-C" | "--cd"));
            folder = moved
                .and_then(|pair| folder.join(&pair[1]).canonicalize().ok())
                .unwrap_or(folder);
            (
                "codex",
                format!(
                    "{}/sessions/**/rollout-*.jsonl",
                    root("CODEX_HOME", ".codex")?
                ),
            )
        } else {
            let plain = |unit: u16| {
                char::from_u32(unit.into())
                    .filter(char::is_ascii_alphanumeric)
                    .unwrap_or('-')
            };
            let slug: String = folder
                .to_string_lossy()
                .encode_utf16()
                .map(plain)
                .take(SLUG_MAX)
                .collect();
            let more = if slug.len() == SLUG_MAX { "*" } else { "" };
            (
                "claude-code",
                format!(
                    "{}/projects/{slug}{more}/**/*.jsonl",
                    root("CLAUDE_CONFIG_DIR", ".claude")?
                ),
            )
        };
        // To Codex, `-c` sets an option.
        let resumes = |word: &String| {
            RESUMING.contains(&word.split('=').next().unwrap_or_default())
                && is_codex == (word == "resume")
        };
        let pieces: Vec<&str> = arguments
            .iter()
            .flat_map(|word| word.splitn(2, '='))
            .collect();
        let named = pieces
            .windows(2)
            .filter(|pair| pair[1].len() == ID_LEN && !pair[1].contains(' '));
        let is_forked = pieces.contains(&"--fork-session");
        let mut own = named.filter(|pair| {
            pair[0] == "--session-id" || (RESUMING.contains(&pair[0]) && !is_forked)
        });
        let (may_resume, id) = (
            arguments.iter().any(resumes),
            own.next().map(|pair| pair[1].to_owned()),
        );
        Some(Guess {
            format: format.into(),
            glob,
            folder,
            may_resume,
            id,
            state: SearchState::default(),
        })
    }

    /// The transcripts that are the run's. The first look only learns what was there before.
    pub fn paths(&mut self) -> Vec<(PathBuf, Format)> {
        let files = glob::glob(&self.glob).into_iter().flatten().flatten();
        let sizes: BTreeMap<_, _> = files
            .filter_map(|path| Some((path.clone(), path.metadata().ok()?.len())))
            .collect();
        let before = self.state.before.get_or_insert_with(|| sizes.clone());
        let is_fresh = |(path, size): &(PathBuf, u64)| {
            before
                .get(path)
                .is_none_or(|was| self.may_resume && was != size)
        };
        let fresh: Vec<_> = sizes
            .into_iter()
            .filter(is_fresh)
            .filter(|(path, _)| !self.state.decided.contains_key(path))
            .collect();

        let (mut fitting, mut subagents) = (Vec::new(), Vec::new());
        for (path, _) in fresh {
            let start = read_head(&path);
            let is_subagent = path
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with("agent-"));
            match folder_in(&start) {
                None => {}
                Some(_) if is_subagent || start.contains("\"parent_thread_id\":\"") => {
                    subagents.push((path, start))
                }
                Some(folder) if folder == self.folder => fitting.push(path),
                Some(_) => drop(self.state.decided.insert(path, false)),
            }
        }
        self.choose(fitting);
        if let Some(chosen) = &self.state.chosen {
            self.state.decided.extend(
                subagents
                    .into_iter()
                    .map(|(path, start)| (path, start.contains(&id_of(chosen)))),
            );
        }
        let own = self.state.decided.iter().filter(|(_, is_own)| **is_own);
        own.filter_map(|(path, _)| Some((path.clone(), Format::named(&self.format).ok()?)))
            .collect()
    }

    fn choose(&mut self, fitting: Vec<PathBuf>) {
        let state = &mut self.state;
        let own = match &self.id {
            Some(id) => fitting.iter().find(|path| id_of(path) == *id),
            None => fitting
                .first()
                .filter(|_| fitting.len() == 1 && !state.has_warned),
        };
        state.chosen = state.chosen.take().or(own.cloned());
        let others: Vec<_> = fitting
            .iter()
            .filter(|path| Some(*path) != state.chosen.as_ref())
            .collect();
        if !others.is_empty() && self.id.is_none() {
            let names: Vec<_> = state
                .chosen
                .iter()
                .chain(others)
                .map(|path| path.display().to_string())
                .collect();
            let taken = if state.chosen.is_some() {
                "only the first is read, and it may be the wrong one"
            } else {
                "none is read"
            };
            state.has_warned = true;
            state.warning = Some(format!(
                "two conversations fit this run's folder and time, so {taken}: {}. `sandtrail import` reads the right one",
                names.join(", ")
            ));
        }
        state.decided.extend(
            fitting
                .into_iter()
                .map(|path| (path.clone(), Some(path) == state.chosen)),
        );
    }

    pub fn take_warning(&mut self) -> Option<String> {
        self.state.warning.take()
    }

    /// What to say at the end, if nothing was found.
    pub fn not_found_warning(&self) -> Option<String> {
        (self.state.chosen.is_none() && !self.state.has_warned).then(|| {
            format!(
                "no transcript of this run appeared at {}; if it is elsewhere, name it with --log",
                self.glob
            )
        })
    }
}

fn read_head(path: &Path) -> String {
    let mut start = Vec::new();
    let _ = tailer::open(path).and_then(|file| file.take(START_MAX).read_to_end(&mut start));
    String::from_utf8_lossy(&start).into_owned()
}

fn folder_in(start: &str) -> Option<PathBuf> {
    serde_json::Deserializer::from_str(start.split_once("\"cwd\":")?.1)
        .into_iter()
        .next()?
        .ok()
}

/// Both agents end a transcript's name with its conversation's id.
fn id_of(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem[stem.ceil_char_boundary(stem.len().saturating_sub(ID_LEN))..].to_owned()
}
