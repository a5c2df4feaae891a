//! Which paths run code later or grant access: start-up files, hooks, cron, units and SSH keys.

use crate::event::Severity::{self, High, Medium};
use crate::event::text::{file_name, split_path};
use crate::findings::deed::is_vendored;

const START_UP: &str = "run by each new shell";
const AGENT_SETTINGS: &str = "an agent's own settings";

pub struct PersistencePath {
    pub description: &'static str,
    pub severity: Severity,
}

impl PersistencePath {
    pub fn at(path: &str) -> Option<PersistencePath> {
        let (folder, name) = split_path(path);
        let is_in = |folders: &[&str]| folders.iter().any(|it| folder.contains(it));
        let (description, severity) = match (file_name(folder), name) {
            (".ssh", "authorized_keys" | "authorized_keys2" | "rc") => {
                ("controls SSH logins", High)
            }
            (".ssh", "config") => ("which can make ssh run commands", Medium),
            (
                _,
                ".bashrc" | ".bash_profile" | ".bash_login" | ".bash_logout" | ".bash_aliases"
                | ".profile",
            )
            | (_, ".zshrc" | ".zshenv" | ".zprofile" | ".zlogin")
            | ("fish", "config.fish")
            | ("etc", "profile" | "bash.bashrc" | "bashrc" | "environment")
            | ("zsh", "zshrc" | "zshenv" | "zprofile") => (START_UP, Medium),
            ("profile.d", _) if is_in(&["/etc/"]) => (START_UP, Medium),
            (".git", "hooks") => ("git's hooks", Medium),
            (_, ".ssh") => ("controls SSH logins", High),
            ("conf.d", _) if folder.ends_with("/fish/conf.d") => (START_UP, Medium),
            ("hooks", _) if folder.contains(".git/") && !name.ends_with(".sample") => {
                ("a git hook", Medium)
            }
            (".git", "config") | (_, ".gitconfig") => ("which can make git run commands", Medium),
            ("etc", "crontab" | "anacrontab") => ("run by cron", High),
            _ if is_in(&["/etc/cron."]) => ("run by cron", High),
            ("cron" | "crontabs", _) if folder.contains("/spool/cron") => ("run by cron", High),
            ("etc", "ld.so.preload" | "rc.local") => ("run automatically", High),
            _ if is_in(&["/etc/init.d", "/.config/autostart", "/etc/xdg/autostart"]) => {
                ("run automatically", High)
            }
            ("etc", "sudoers") | ("sudoers.d", _) => ("controls who may become root", High),
            (_, ".claude.json" | ".mcp.json" | "opencode.json" | "opencode.jsonc")
            | (".claude", "settings.json" | "settings.local.json")
            | (".codex", "config.toml" | "hooks.json")
            | (".gemini", "settings.json")
            | (".cursor", "mcp.json" | "hooks.json")
            | (".vscode", "mcp.json" | "tasks.json") => (AGENT_SETTINGS, Medium),
            _ if is_in(&[
                "/.claude/hooks",
                "/.claude/commands",
                "/.claude/agents",
                "/.claude/skills",
                "/.codex/rules",
            ]) =>
            {
                (AGENT_SETTINGS, Medium)
            }
            _ if is_in(&["/systemd/system", "/systemd/user"])
                && is_in(&["/etc/s", "/lib/s", "/run/s", "/.config/s", "/share/s"]) =>
            {
                ("run by systemd", High)
            }
            _ => return None,
        };
        (!is_vendored(path)).then_some(PersistencePath {
            description,
            severity,
        })
    }
}
