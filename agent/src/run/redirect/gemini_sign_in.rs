//! Keeps Gemini CLI signing in as it would have. Unless its settings choose a way, it takes a base
//! URL to mean a gateway, and then refuses to start.

use std::ffi::OsString;
use std::path::PathBuf;

use super::environment::{CommandEnvironment, VariableChanges};

const BASE_URL: &str = "GOOGLE_GEMINI_BASE_URL";
/// Each of these chooses a way to sign in, whatever the base URL is.
const SWITCHES: [&str; 2] = ["GOOGLE_GENAI_USE_GCA", "GOOGLE_GENAI_USE_VERTEXAI"];
const OVERRIDE: &str = "GEMINI_CLI_AUTH_OVERRIDE";

pub fn is_named_in(argv: &[OsString]) -> bool {
    argv.iter()
        .any(|word| word.to_string_lossy().contains("gemini"))
}

pub fn preserve(
    environment: &CommandEnvironment,
    may_be_gemini: bool,
    changes: &mut VariableChanges,
) {
    let is_chosen = environment
        .get(BASE_URL)
        .or(environment.get(OVERRIDE))
        .is_some()
        || SWITCHES
            .iter()
            .any(|name| environment.get(name) == Some("true"))
        || has_choice_in_settings(environment);
    if is_chosen {
        return;
    }
    if environment.get("GEMINI_API_KEY").is_some() {
        changes.push((OVERRIDE.into(), "gemini-api-key".into()));
    } else if may_be_gemini && environment.get("GOOGLE_API_KEY").is_none() {
        // It may find a key in a file, so its way is unknown. Its transcript still has its calls.
        changes.retain(|(name, _)| name != BASE_URL);
    }
}

fn has_choice_in_settings(environment: &CommandEnvironment) -> bool {
    let home = environment
        .get("GEMINI_CLI_HOME")
        .or(environment.get("HOME"))
        .map(PathBuf::from);
    let system = environment
        .get("GEMINI_CLI_SYSTEM_SETTINGS_PATH")
        .unwrap_or("/etc/gemini-cli/settings.json");
    let files = [
        home.or_else(std::env::home_dir)
            .unwrap_or_default()
            .join(".gemini/settings.json"),
        ".gemini/settings.json".into(),
        PathBuf::from(system).with_file_name("system-defaults.json"),
        system.into(),
    ];
    // The files may have comments, so they are searched and not parsed.
    let mut texts = files
        .iter()
        .filter(|file| file.is_file())
        .filter_map(|file| std::fs::read_to_string(file).ok());
    texts.any(|text| text.contains("\"selectedType\"") || text.contains("\"selectedAuthType\""))
}
