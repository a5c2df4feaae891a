//! The format of an agent's profile, and its validation. `build.rs` compiles this file too, to
//! validate the built-in profiles, so it uses nothing else of this crate. `docs/agents.md` has an
//! example of each key.

use serde::{Deserialize, Serialize};

use super::patterns::PatternSet;

const NAME_LEN_MAX: usize = 64;

/// All that is known of one agent.
///
/// A pattern for programs sees the command line: the program's name without its folder, and then
/// its arguments, with a space between each two.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// Its housekeeping has this as `cause.owner`.
    pub name: String,
    /// The agent's own processes.
    pub program: PatternSet,
    /// The programs that it starts for its own purposes.
    #[serde(default)]
    pub helpers: PatternSet,
    /// The programs that it starts to do a file tool's work.
    #[serde(default)]
    pub file_helpers: PatternSet,
    /// The programs that it starts because its settings or its start-up say so.
    #[serde(default)]
    pub hooks: PatternSet,
    #[serde(default)]
    pub files: AgentFiles,
    #[serde(default)]
    pub wrapper: Wrapper,
    #[serde(default)]
    pub tools: SpecialTools,
    pub transcript: Option<Transcript>,
    /// Only for built-in profiles, since the probes, the taps and the proxy load no others.
    pub protocol: Option<AgentProtocol>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentFiles {
    /// What it writes for its own purposes.
    pub own: PatternSet,
    /// How the paths of its credentials end. These are plain text, because every open is checked.
    pub logins: Vec<String>,
    /// A process that writes one of these is the agent, whatever its command line. This is how a
    /// library is recognised.
    pub markers: PatternSet,
    /// What can make it run something in a later session.
    pub settings: PatternSet,
}

/// What the agent puts round a call's command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Wrapper {
    /// The programs that only lead up to the command.
    pub programs: PatternSet,
    /// The files that those touch. A pattern sees the program's name, a space and the path.
    pub files: PatternSet,
    pub command: Option<WrappedCommand>,
}

/// Where the command stands in the script that the agent gives to its shell.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrappedCommand {
    /// The text just before the command.
    #[serde(alias = "after")]
    pub prefix: String,
    /// A pattern for all that follows the command.
    #[serde(alias = "before")]
    pub suffix: PatternSet,
    /// The command is quoted as one word.
    #[serde(default)]
    pub quoted: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SpecialTools {
    pub script: Option<ScriptTool>,
    pub terminal: Option<TerminalTool>,
}

/// A tool that runs a script, which calls other tools.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScriptTool {
    pub name: String,
    pub argument: String,
}

/// The arguments of a tool that types into a terminal which an earlier call left open.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TerminalTool {
    pub id_argument: String,
    pub input_argument: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transcript {
    /// The name of a log format.
    pub format: String,
    /// How its path ends, since a home can be anywhere.
    pub path: PatternSet,
    pub search: Option<TranscriptLocation>,
}

/// How `run` finds the transcript when there are no probes to see it being opened.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TranscriptLocation {
    /// The words that start the agent on a command line.
    pub commands: Vec<String>,
    /// The agent's folder, beneath the user's home.
    pub home: String,
    /// The variable that moves that folder.
    pub home_variable: Option<String>,
    /// Beneath that folder. `{folder}` is the working folder, with a dash for each mark in it.
    pub glob: String,
    /// The options that set the working folder.
    #[serde(default)]
    pub folder_flags: Vec<String>,
    /// The options that go on with an earlier conversation, whose id may follow.
    #[serde(default)]
    pub resume_flags: Vec<String>,
    /// The options that give a new conversation its id.
    #[serde(default)]
    pub id_flags: Vec<String>,
    /// The options that make a resumed conversation take a new id.
    #[serde(default)]
    pub fork_flags: Vec<String>,
}

/// Where the agent puts ids in what it sends.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentProtocol {
    /// The variable that holds the call's id in a command's environment.
    pub call_id_variable: Option<String>,
    /// The key of an MCP request's `_meta` that holds the call's id.
    pub mcp_call_id: Option<String>,
    /// The text before the command's pid, which a result states after the command's output.
    pub result_pid: Option<String>,
    pub result_terminal: Option<ResultTerminal>,
}

/// Where a result states the number of the terminal that its call has left open.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResultTerminal {
    /// The text just before the number.
    pub after: String,
    /// The text that begins the command's own output, which is not believed.
    pub output: String,
}

impl Profile {
    /// The error names the line. [`Profile::validate`] must follow.
    pub fn parse(text: &str) -> Result<Profile, String> {
        let text = text.trim_start_matches('\u{feff}');
        toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start));
            let line = before.unwrap_or_default().matches('\n').count() + 1;
            let message = error.message().trim();
            if message.starts_with("unknown field") {
                return format!(
                    "line {line}: {message} (a key belongs to the nearest [table] above it)"
                );
            }
            format!("line {line}: {message}")
        })
    }

    /// `formats` are the names of the log formats. The error names the key.
    pub fn validate(&self, formats: &[&str]) -> Result<(), String> {
        self.validate_name()?;
        for (key, patterns) in self.pattern_sets() {
            patterns
                .validate()
                .map_err(|reason| format!("{key}: {reason}"))?;
        }
        if self.program.is_empty() {
            return Err("program: give a pattern for the agent's command line".into());
        }
        if self
            .files
            .logins
            .iter()
            .any(|end| end.is_empty() || end.starts_with('/'))
        {
            return Err("files.logins: give how each path ends, as in \".agent/auth.json\"".into());
        }
        if self
            .wrapper
            .command
            .as_ref()
            .is_some_and(|command| command.prefix.is_empty())
        {
            return Err("wrapper.command.prefix: give the text just before the command".into());
        }
        if let Some(Transcript { format, .. }) = &self.transcript
            && !formats.contains(&format.as_str())
        {
            let formats = formats.join(", ");
            return Err(format!(
                "transcript.format: \"{format}\" is unknown; use one of {formats}"
            ));
        }
        Ok(())
    }

    fn validate_name(&self) -> Result<(), String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..=NAME_LEN_MAX).contains(&self.name.len()) || !self.name.chars().all(is_plain) {
            return Err(format!(
                "name: give 1 to {NAME_LEN_MAX} letters, digits, dots or dashes"
            ));
        }
        if self.name == "sandtrail" {
            return Err("name: \"sandtrail\" marks the recorder's own work; choose another".into());
        }
        Ok(())
    }

    fn pattern_sets(&self) -> Vec<(&'static str, &PatternSet)> {
        let mut sets = vec![
            ("program", &self.program),
            ("helpers", &self.helpers),
            ("hooks", &self.hooks),
            ("file_helpers", &self.file_helpers),
            ("files.own", &self.files.own),
            ("files.markers", &self.files.markers),
            ("files.settings", &self.files.settings),
            ("wrapper.programs", &self.wrapper.programs),
            ("wrapper.files", &self.wrapper.files),
        ];
        if let Some(command) = &self.wrapper.command {
            sets.push(("wrapper.command.suffix", &command.suffix));
        }
        if let Some(transcript) = &self.transcript {
            sets.push(("transcript.path", &transcript.path));
        }
        sets
    }
}
