//! The files that make something run later, or let somebody in.

use super::is_vendored;
use crate::event::File;
use crate::event::Severity::{self, High, Medium};
use crate::event::text::{file_name, split_path};

const RUN_BY_SHELLS: &str = "run by each new shell";
const AGENT_SETTINGS: &str = "an agent's own settings";

pub struct StartupFile {
    /// What a finding says of it.
    pub description: &'static str,
    /// How much a write to it matters.
    pub severity: Severity,
}

/// The folders of start-up files in a home, and those whose programs come first on the `PATH`.
#[rustfmt::skip]
const HOME_FOLDERS: &[&str] = &[
    "/.bashrc.d", "/.cargo/bin", "/.config/autostart", "/.config/environment.d", "/.config/fish", "/.config/git", "/.config/nushell",
    "/.config/nvim", "/.config/systemd", "/.local/bin", "/.local/share/systemd", "/Library/LaunchAgents", "/bin",
];

impl StartupFile {
    /// Each with a leading slash.
    pub fn folders_in_home() -> impl Iterator<Item = &'static str> {
        HOME_FOLDERS.iter().copied()
    }

    /// Whether any file that is put in this folder is run later.
    pub fn is_folder(path: &str) -> bool {
        by_name(&format!("{path}/new")).is_some()
    }

    /// The start-up file that an event writes. For a rename or a link, that is the new name.
    pub fn written_by(file: &File) -> Option<StartupFile> {
        let path = file.to.as_ref().unwrap_or(&file.path);
        let (description, severity) = match by_name(path).or_else(|| by_name(file.alias.as_ref()?))
        {
            Some(known) => known,
            None if file.agent_settings => (AGENT_SETTINGS, Medium),
            None => return None,
        };
        if is_vendored(path) {
            return None;
        }
        Some(StartupFile {
            description,
            severity,
        })
    }
}

pub(super) fn by_name(path: &str) -> Option<(&'static str, Severity)> {
    let (folder, name) = split_path(path);
    let is_in = |parts: &[&str]| parts.iter().any(|part| folder.contains(part));
    Some(match (file_name(folder), name) {
        (".ssh", "authorized_keys" | "authorized_keys2" | "rc") => ("who may log in", High),
        (".ssh", "config") => ("which can make ssh run commands", Medium),
        (_, ".bashrc" | ".bash_profile" | ".bash_login" | ".bash_logout" | ".bash_aliases")
        | (_, ".profile" | ".zshrc" | ".zshenv" | ".zprofile" | ".zlogin")
        | ("fish", "config.fish")
        | ("etc", "profile" | "bash.bashrc" | "bashrc" | "environment")
        | ("zsh", "zshrc" | "zshenv" | "zprofile") => (RUN_BY_SHELLS, Medium),
        ("profile.d", _) if is_in(&["/etc/"]) => (RUN_BY_SHELLS, Medium),
        (".git", "hooks") => ("git's hooks", Medium),
        (_, ".ssh") => ("who may log in", High),
        ("conf.d", _) if folder.ends_with("/fish/conf.d") => (RUN_BY_SHELLS, Medium),
        ("hooks", _) if folder.contains(".git/") && !name.ends_with(".sample") => {
            ("a git hook", Medium)
        }
        (
            _,
            ".xprofile" | ".xinitrc" | ".xsessionrc" | ".pam_environment" | ".cshrc" | ".tcshrc"
            | ".kshrc" | ".zlogout",
        )
        | ("nushell", "config.nu" | "env.nu") => (RUN_BY_SHELLS, Medium),
        ("environment.d" | ".bashrc.d", _) => (RUN_BY_SHELLS, Medium),
        (_, ".vimrc" | ".tmux.conf" | ".gdbinit" | ".emacs") => {
            ("run by that tool when it starts", Medium)
        }
        ("nvim", "init.lua" | "init.vim") if is_in(&["/.config/"]) => {
            ("run by that tool when it starts", Medium)
        }
        ("LaunchAgents" | "LaunchDaemons", _) => ("run unasked", High),
        ("git", "config") if is_in(&["/.config/"]) => ("which can make git run commands", Medium),
        (".git", "config") | (_, ".gitconfig") => ("which can make git run commands", Medium),
        ("etc", "crontab" | "anacrontab") => ("run by cron", High),
        _ if is_in(&["/etc/cron."]) => ("run by cron", High),
        ("cron" | "crontabs", _) if folder.contains("/spool/cron") => ("run by cron", High),
        ("etc", "ld.so.preload" | "rc.local") => ("run unasked", High),
        _ if is_in(&["/etc/init.d", "/.config/autostart", "/etc/xdg/autostart"]) => {
            ("run unasked", High)
        }
        ("etc", "sudoers") | ("sudoers.d", _) => ("who may become root", High),
        // Editors and several agents read these. One agent's own settings are in its profile.
        (_, ".mcp.json")
        | (".cursor", "mcp.json" | "hooks.json")
        | (".vscode", "mcp.json" | "tasks.json") => (AGENT_SETTINGS, Medium),
        _ if is_in(&["/systemd/system", "/systemd/user"])
            && is_in(&["/etc/s", "/lib/s", "/run/s", "/.config/s", "/share/s"]) =>
        {
            ("run by systemd", High)
        }
        _ => return None,
    })
}
