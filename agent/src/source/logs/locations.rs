//! Where particular programs keep their logs, and which of an agent's arguments affect that.

use std::path::Path;
use std::sync::LazyLock;

use regex::RegexSet;

use super::LogFormat;

/// Formats, and patterns for the ends of their logs' paths, since a home can be anywhere.
/// OpenShell's JSON log is left out: it repeats the shorthand log, and may be turned off.
const KNOWN_LOG_PATHS: [(&str, &str); 3] = [
    (
        "claude-code",
        r"/projects/[^/]+/(?:[0-9a-f-]{36}|(?:[0-9a-f-]{36}/subagents/(?:.+/)?)?agent-[^/]+)\.jsonl$",
    ),
    ("codex", r"/sessions/(?:.+/)?rollout-[^/]+\.jsonl$"),
    ("openshell", r"/var/log/openshell\.[0-9-]+\.log$"),
];

const KNOWN_LOG_ENDINGS: [&str; 2] = [".jsonl", ".log"];

/// How to find an agent's transcript from its command line.
pub struct TranscriptLocation {
    /// The names that its program goes by.
    pub programs: &'static [&'static str],
    pub format: &'static str,
    /// The variable that names its folder.
    pub home_variable: &'static str,
    /// Its folder within the user's home, if that variable is not set.
    pub default_home: &'static str,
    /// Relative to its folder. `{project}` stands for [`project_glob`].
    pub glob: &'static str,
    /// Options that change its working folder.
    pub folder_options: &'static [&'static str],
    /// Arguments that continue an earlier conversation.
    pub resume_arguments: &'static [&'static str],
}

pub const TRANSCRIPT_LOCATIONS: &[TranscriptLocation] = &[
    TranscriptLocation {
        programs: &["claude", "claude-code"],
        format: "claude-code",
        home_variable: "CLAUDE_CONFIG_DIR",
        default_home: ".claude",
        glob: "projects/{project}/**/*.jsonl",
        folder_options: &[],
        resume_arguments: &["--continue", "--resume", "-c", "-r"],
    },
    TranscriptLocation {
        programs: &["codex"],
        format: "codex",
        home_variable: "CODEX_HOME",
        default_home: ".codex",
        glob: "sessions/**/rollout-*.jsonl",
        folder_options: &["-C", "--cd"],
        resume_arguments: &["resume"],
    },
];

/// The length of a conversation's id, which is a UUID.
const ID_LEN: usize = 36;

/// A glob for the name that Claude Code gives to the project in a working folder.
pub fn project_glob(folder: &Path) -> String {
    /// Claude Code cuts the name here, and adds a hash.
    const SLUG_MAX: usize = 200;
    let plain = |unit: u16| {
        char::from_u32(unit.into())
            .filter(char::is_ascii_alphanumeric)
            .unwrap_or('-')
    };
    let mut slug: String = folder
        .to_string_lossy()
        .encode_utf16()
        .map(plain)
        .take(SLUG_MAX)
        .collect();
    if slug.len() == SLUG_MAX {
        slug.push('*');
    }
    slug
}

/// The conversation's id, if an agent's arguments give it.
pub fn session_id_in_arguments(arguments: &[String]) -> Option<String> {
    let words: Vec<&str> = arguments
        .iter()
        .flat_map(|word| word.splitn(2, '='))
        .collect();
    // A fork gets a new id.
    let is_forked = words.contains(&"--fork-session");
    for pair in words.windows(2) {
        let (option, value) = (pair[0], pair[1]);
        let resumes = TRANSCRIPT_LOCATIONS
            .iter()
            .any(|agent| agent.resume_arguments.contains(&option));
        let names_session = option == "--session-id" || (resumes && !is_forked);
        if names_session && value.len() == ID_LEN && !value.contains(' ') {
            return Some(value.to_owned());
        }
    }
    None
}

/// Both agents end a transcript's name with its conversation's id.
pub fn session_id_in_path(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem[stem.ceil_char_boundary(stem.len().saturating_sub(ID_LEN))..].to_owned()
}

/// Claude Code marks a subagent's transcript in its name, and Codex in its first record.
pub fn is_subagent_transcript(path: &Path, head: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("agent-") || head.contains("\"parent_thread_id\":\"")
}

/// The working folder that the start of a transcript records.
pub fn working_folder_in(head: &str) -> Option<std::path::PathBuf> {
    let (_, value) = head.split_once("\"cwd\":")?;
    serde_json::Deserializer::from_str(value)
        .into_iter()
        .next()?
        .ok()
}

/// The format of the log at a path, if the path is that of a known log.
pub fn format_of(path: &str) -> Option<LogFormat> {
    static PATTERNS: LazyLock<Option<RegexSet>> =
        LazyLock::new(|| RegexSet::new(KNOWN_LOG_PATHS.map(|(_, pattern)| pattern)).ok());
    // This runs for every file that a sandbox writes, so most paths must skip the patterns.
    if !KNOWN_LOG_ENDINGS
        .iter()
        .any(|ending| path.ends_with(ending))
    {
        return None;
    }
    let index = PATTERNS.as_ref()?.matches(path).iter().next()?;
    LogFormat::named(KNOWN_LOG_PATHS[index].0).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logs_are_known_wherever_their_home_is() {
        let cases = [
            ("/h/.claude/projects/-w/ID.jsonl", "claude-code"),
            (
                "/cfg/projects/-w/ID/subagents/workflows/w1/agent-a1.jsonl",
                "claude-code",
            ),
            ("/h/.claude/projects/-w/agent-a1.jsonl", "claude-code"),
            (
                "/x/sessions/2026/01/02/rollout-2026-01-02T03-04-05-ID.jsonl",
                "codex",
            ),
            ("/var/log/openshell.2026-01-02.log", "openshell"),
            ("/h/.claude/history.jsonl", ""),
            ("/h/projects/app/data.jsonl", ""),
            ("/var/log/openshell-ocsf.2026-01-02.log", ""),
        ];
        for (path, format) in cases {
            let path = path.replace("ID", "01234567-89ab-cdef-0123-456789abcdef");
            assert_eq!(
                format_of(&path).map_or("", |format| format.name),
                format,
                "{path}"
            );
        }
    }
}
