//! What is known of particular agents: one TOML file here for each, which `build.rs` finds and
//! validates. An agent that has no profile gets the general rules alone.
//!
//! Only what comes before the trail may use a profile. The [`Labeler`] puts on each event whatever
//! rules, views and exporters need to know.

mod labeler;
mod patterns;
mod profile;
mod set_up;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow, bail, ensure};

pub use self::labeler::Labeler;
use self::patterns::PatternPrefilter;
use self::profile::WrappedCommand;
pub use self::profile::{AgentProtocol, Profile, Transcript, TranscriptLocation};
use crate::event::Tool;
use crate::event::text::file_name;
use crate::model::paths;

/// The text of each `.toml` file in this folder.
const BUILT_IN: &[&str] = include!(concat!(env!("OUT_DIR"), "/profiles.rs"));
/// The variables in which any agent can give a call's id.
pub const GENERAL_CALL_VARIABLES: [&str; 2] = ["SANDTRAIL_CALL", "TRACEPARENT"];
const USER_PROFILES_MAX: usize = 32;
/// How many words of a command line, and of what length, can tell which program it is.
const PROGRAM_WORDS_MAX: usize = 5;
const PROGRAM_WORD_LEN_MAX: usize = 512;
/// How many places in a script are tried as the start of a quoted command. Each costs a pass.
const COMMAND_STARTS_MAX: usize = 8;

/// The profiles that apply to one sandbox. The first that fits is used.
#[derive(Clone, Debug)]
pub struct Profiles {
    list: Arc<[Arc<Profile>]>,
    /// The settings and the markers of them all, so that one search rules out nearly every path.
    watched_files: Arc<PatternPrefilter>,
    moved_home: Option<Arc<MovedHome>>,
}

/// An agent's folder that is not where its profile expects, as when it is a link into dotfiles.
#[derive(Debug)]
struct MovedHome {
    real: String,
    /// Such as `.claude`.
    usual: String,
}

impl Default for Profiles {
    fn default() -> Profiles {
        Profiles::built_in().clone()
    }
}

impl Profiles {
    pub fn built_in() -> &'static Profiles {
        static PARSED: LazyLock<Profiles> = LazyLock::new(|| {
            let parse = |text: &&str| Profile::parse(text).expect("build.rs has validated it");
            Profiles::of(BUILT_IN.iter().map(parse).map(Arc::new).collect())
        });
        &PARSED
    }

    pub fn none() -> Profiles {
        Profiles::of(Arc::default())
    }

    fn of(list: Arc<[Arc<Profile>]>) -> Profiles {
        let files = list.iter().map(|profile| &profile.files);
        let watched = files.flat_map(|files| [&files.settings, &files.markers]);
        Profiles {
            watched_files: Arc::new(PatternPrefilter::new(watched)),
            list,
            moved_home: None,
        }
    }

    /// The agent's folder, which its profile knows as `usual`, is really at the path `real`.
    pub fn with_moved_home(&self, real: &str, usual: &str) -> Profiles {
        let home = MovedHome {
            real: real.trim_end_matches('/').to_owned(),
            usual: usual.to_owned(),
        };
        Profiles {
            moved_home: Some(Arc::new(home)),
            ..self.clone()
        }
    }

    /// A path as the profiles' patterns expect it.
    pub fn usual_path<'a>(&self, path: &'a str) -> Cow<'a, str> {
        match &self.moved_home {
            Some(home) if paths::is_within(path, &home.real) => {
                format!("/{}{}", home.usual, &path[home.real.len()..]).into()
            }
            _ => path.into(),
        }
    }

    /// Puts a user's profiles before these. One with the name of an earlier profile replaces it.
    pub fn extended(&self, profiles: &[Profile], formats: &[&str]) -> Result<Profiles> {
        ensure!(
            profiles.len() <= USER_PROFILES_MAX,
            "there are more than {USER_PROFILES_MAX} agent profiles; remove some"
        );
        let mut added: Vec<Arc<Profile>> = Vec::new();
        for profile in profiles {
            validate_user_profile(profile, formats)?;
            if added.iter().any(|other| other.name == profile.name) {
                bail!(
                    "two agent profiles have the name {}; rename one",
                    profile.name
                );
            }
            added.push(Arc::new(profile.clone()));
        }
        let is_replaced = |known: &Profile| added.iter().any(|new| new.name == known.name);
        let kept = self.iter().filter(|known| !is_replaced(known));
        Ok(Profiles {
            moved_home: self.moved_home.clone(),
            ..Profiles::of(added.iter().chain(kept).cloned().collect())
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Profile>> {
        self.list.iter()
    }

    /// The profiles that may have a path among their settings or their markers.
    pub fn watching(&self, path: &str) -> &[Arc<Profile>] {
        if self.watched_files.may_match(path) {
            &self.list
        } else {
            &[]
        }
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Profile>> {
        self.iter().find(|profile| profile.name == name)
    }

    /// The profile of the agent that this command line starts.
    pub fn recognise(&self, argv: &[String]) -> Option<&Arc<Profile>> {
        let first_words = argv.iter().take(PROGRAM_WORDS_MAX);
        let count = first_words
            .take_while(|word| word.len() <= PROGRAM_WORD_LEN_MAX)
            .count();
        let line = command_line(&argv[..count]);
        self.iter().find(|profile| profile.program.is_match(&line))
    }

    pub fn transcripts(&self) -> impl Iterator<Item = &Transcript> {
        self.iter()
            .filter_map(|profile| profile.transcript.as_ref())
    }

    /// Whether any agent, or one that has a profile here, puts a call's id in this variable.
    pub fn has_call_variable(&self, name: &str) -> bool {
        let mut protocols = self.iter().filter_map(|profile| profile.protocol.as_ref());
        GENERAL_CALL_VARIABLES.contains(&name)
            || protocols.any(|protocol| protocol.call_id_variable.as_deref() == Some(name))
    }

    /// Whether a call runs a script that calls other tools.
    pub fn is_script(&self, call: &Tool) -> bool {
        let Some(arguments) = &call.arguments else {
            return false;
        };
        let mut tools = self
            .iter()
            .filter_map(|profile| profile.tools.script.as_ref());
        tools.any(|tool| tool.name == *call.name && arguments.get(&tool.argument).is_some())
    }

    /// The terminal that a call types into. One that types nothing only waits for output.
    pub fn terminal_typed_into(&self, call: &Tool) -> Option<u32> {
        let arguments = call.arguments.as_ref()?;
        let mut tools = self
            .iter()
            .filter_map(|profile| profile.tools.terminal.as_ref());
        tools.find_map(|tool| {
            if arguments.get(&tool.input_argument)?.as_str()?.is_empty() {
                return None;
            }
            arguments.get(&tool.id_argument)?.as_u64()?.try_into().ok()
        })
    }
}

/// Where the built-in agents put ids in what they send.
pub fn protocols() -> impl Iterator<Item = &'static AgentProtocol> {
    Profiles::built_in()
        .iter()
        .filter_map(|profile| profile.protocol.as_ref())
}

pub fn validate_user_profile(profile: &Profile, formats: &[&str]) -> Result<()> {
    ensure!(
        profile.protocol.is_none(),
        "protocol: only a built-in profile can have it; remove it"
    );
    profile.validate(formats).map_err(|reason| anyhow!(reason))
}

impl WrappedCommand {
    fn find_in(&self, script: &str) -> Option<String> {
        let rest = script.get(..self.suffix.find(script)?.start)?;
        let mut candidates = rest
            .match_indices(&self.prefix)
            .take(COMMAND_STARTS_MAX)
            .map(|(at, lead)| &rest[at + lead.len()..]);
        if !self.quoted {
            return candidates.next().map(str::to_owned);
        }
        candidates.find_map(|quoted| {
            let [word] = <[String; 1]>::try_from(shlex::split(quoted)?).ok()?;
            Some(word)
        })
    }
}

/// An argv as the patterns for programs see it.
pub fn command_line(argv: &[String]) -> String {
    let Some((program, arguments)) = argv.split_first() else {
        return String::new();
    };
    let mut line = file_name(program).to_owned();
    for argument in arguments {
        line.push(' ');
        line.push_str(argument);
    }
    line
}
