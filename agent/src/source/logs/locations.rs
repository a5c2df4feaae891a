//! Recognising a log by its path, and the conversation that a transcript belongs to.

use std::path::Path;

use super::LogFormat;
use crate::agents::{Profiles, TranscriptLocation};
use crate::event::text::split_path;

/// The length of a conversation's id, which is a UUID.
const ID_LEN: usize = 36;

/// A glob for the name under which an agent keeps the transcripts of a working folder.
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
pub fn session_id_in_arguments(agent: &TranscriptLocation, arguments: &[String]) -> Option<String> {
    let words: Vec<&str> = arguments
        .iter()
        .flat_map(|word| word.splitn(2, '='))
        .collect();
    // A fork gets a new id.
    let is_forked = agent
        .fork_flags
        .iter()
        .any(|flag| words.contains(&flag.as_str()));
    for pair in words.windows(2) {
        let (option, value) = (pair[0], pair[1]);
        let is_among = |flags: &[String]| flags.iter().any(|flag| flag == option);
        let names_session =
            is_among(&agent.id_flags) || (is_among(&agent.resume_flags) && !is_forked);
        if names_session && value.len() == ID_LEN && !value.contains(' ') {
            return Some(value.to_owned());
        }
    }
    None
}

/// A conversation's id ends the name of its transcript. Copilot CLI names the folder after it.
pub fn session_id_in_path(path: &Path) -> String {
    let mut name = path.file_stem().unwrap_or_default();
    if let Some(folder) = path.parent().and_then(Path::file_name)
        && name == "events"
    {
        name = folder;
    }
    let name = name.to_string_lossy();
    name[name.ceil_char_boundary(name.len().saturating_sub(ID_LEN))..].to_owned()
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
pub fn format_of(path: &str, profiles: &Profiles) -> Option<LogFormat> {
    if is_openshell_log(path) {
        return LogFormat::named("openshell").ok();
    }
    let transcript = profiles
        .transcripts()
        .find(|known| known.path.is_match(path))?;
    LogFormat::named(&transcript.format).ok()
}

/// As in `/var/log/openshell.2026-01-02.log`. OpenShell's JSON log is left out: it repeats this
/// one, and may be turned off.
fn is_openshell_log(path: &str) -> bool {
    let Some((folder, name)) = path.strip_suffix(".log").map(split_path) else {
        return false;
    };
    let date = name.strip_prefix("openshell.").unwrap_or_default();
    let is_date = !date.is_empty() && date.chars().all(|c| c.is_ascii_digit() || c == '-');
    is_date && folder.ends_with("/var/log")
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
                format_of(&path, Profiles::built_in()).map_or("", |format| format.name),
                format,
                "{path}"
            );
        }
    }
}
