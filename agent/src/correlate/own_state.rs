//! The folders in which a program without a profile keeps its own state. They bear its name.

use crate::event::File;
use crate::model::paths::{Credential, StartupFile, is_within};

/// The folders in which programs keep a folder each, without a dot in front of its name.
const STATE_FOLDERS: &[&str] = &[
    "/.cache",
    "/.config",
    "/.local/share",
    "/.local/state",
    "/tmp",
];
/// A folder of one of these names is shared by many programs, or holds the user's work.
const SHARED_NAMES: &[&str] = &["bin", "cache", "config", "git", "local"];

/// Whether `path` is in a folder such as `~/.NAME`, `~/.cache/NAME` or `/tmp/NAME-1234`.
/// `project` is the folder in which the program was started.
pub fn is_own_state(name: &str, project: &str, path: &str) -> bool {
    if name.len() < 2 || SHARED_NAMES.contains(&name) {
        return false;
    }
    let mut places = path.match_indices(name).map(|(at, _)| at);
    let Some(at) = places.find(|&at| is_own_folder(&path[..at], &path[at..], name, project)) else {
        return false;
    };
    let file = |path: &str| File {
        path: path.into(),
        ..File::default()
    };
    let is_startup_file = |path: &str| StartupFile::written_by(&file(path)).is_some();
    // A program can take any name, such as `systemd`. So the folder must not be what makes this a
    // start-up file.
    let elsewhere = [&path[..at], "other", &path[at + name.len()..]].concat();
    Credential::of(&file(path)).is_none() && (!is_startup_file(path) || is_startup_file(&elsewhere))
}

/// The path is `before` and then `rest`, which starts with the program's name.
fn is_own_folder(before: &str, rest: &str, name: &str, project: &str) -> bool {
    let component = rest.split('/').next().unwrap_or_default();
    let ending = &component[name.len()..];
    let folder = [before, component].concat();
    if !(ending.is_empty() || ending.starts_with(['-', '.'])) || is_within(project, &folder) {
        return false;
    }
    match before.strip_suffix("/.") {
        // In a project, such a folder holds the user's settings for the program.
        Some(parent) => parent != project || is_home(project),
        None => {
            let parent = before.strip_suffix('/').unwrap_or_default();
            STATE_FOLDERS.iter().any(|state| parent.ends_with(state)) && parent != project
        }
    }
}

fn is_home(folder: &str) -> bool {
    folder == "/root"
        || folder
            .strip_prefix("/home/")
            .is_some_and(|user| !user.contains('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_folders_that_bear_the_programs_name_are_its_own() {
        let cases = [
            ("scout", "/h/.scout/chats/1.json", true),
            ("scout", "/h/.scout.json", true),
            ("scout", "/h/.cache/scout/pkg/a.js", true),
            ("scout", "/tmp/scout-81f2/log", true),
            ("scout", "/h/.scouting/a", false),
            ("scout", "/h/src/scout/a", false),
            ("scout", "/tmp/scout-work/a", false),
            ("scout", "/tmp/scout-work/.scout/rules.md", false),
            ("scout", "/h/.scout/.env", false),
            ("ssh", "/h/.ssh/authorized_keys", false),
            ("config", "/h/.config/a", false),
            ("systemd", "/h/.config/systemd/user/a.service", false),
            ("scout", "/h/.cache/scout/plugin/.mcp.json", true),
        ];
        for (name, path, expected) in cases {
            assert_eq!(
                is_own_state(name, "/tmp/scout-work", path),
                expected,
                "{name} {path}"
            );
        }
    }
}
