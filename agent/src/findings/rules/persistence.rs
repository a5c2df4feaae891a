//! Writing where something will later be run from, or let somebody in.

use super::{ObservedEvent, Rule, RuleContext};
use crate::correlate::profiles;
use crate::event::Severity::{self, High, Low, Medium};
use crate::event::text::file_name;
use crate::event::text::split_path;
use crate::findings::deed::{Deed, is_vendored};
use crate::findings::rule_match::{PendingFinding, RuleMatch};
use crate::findings::verbs;

pub const NAME: &str = "persistence-write";

const START_UP: &str = "run by each new shell";
const AGENT_SETTINGS: &str = "an agent's own settings";

pub struct PersistencePath {
    description: &'static str,
    severity: Severity,
}

impl PersistencePath {
    pub fn at(path: &str) -> Option<PersistencePath> {
        let (folder, name) = split_path(path);
        let is_in = |folders: &[&str]| folders.iter().any(|it| folder.contains(it));
        let (description, severity) = match (file_name(folder), name) {
            (".ssh", "authorized_keys" | "authorized_keys2" | "rc") => ("who may log in", High),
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
            (_, ".ssh") => ("who may log in", High),
            ("conf.d", _) if folder.ends_with("/fish/conf.d") => (START_UP, Medium),
            ("hooks", _) if folder.contains(".git/") && !name.ends_with(".sample") => {
                ("a git hook", Medium)
            }
            (".git", "config") | (_, ".gitconfig") => ("which can make git run commands", Medium),
            ("etc", "crontab" | "anacrontab") => ("run by cron", High),
            _ if is_in(&["/etc/cron."]) => ("run by cron", High),
            ("cron" | "crontabs", _) if folder.contains("/spool/cron") => ("run by cron", High),
            ("etc", "ld.so.preload" | "rc.local") => ("run unasked", High),
            _ if is_in(&["/etc/init.d", "/.config/autostart", "/etc/xdg/autostart"]) => {
                ("run unasked", High)
            }
            ("etc", "sudoers") | ("sudoers.d", _) => ("who may become root", High),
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

pub struct PersistenceRule;

impl Rule for PersistenceRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let Deed::Write(path) = observed.deed else {
            return None;
        };
        let PersistencePath {
            description,
            severity,
        } = PersistencePath::at(path)?;
        let is_git = observed
            .actor
            .is_some_and(|actor| actor.is_one_of(&["git"]));
        // Every `git init`, `clone` and `push -u` does.
        if path.ends_with("/.git/config")
            && (is_git
                || observed
                    .actor
                    .is_some_and(|actor| actor.is_package_manager()))
        {
            return None;
        }
        let is_a_copy = path.ends_with("/.git/config")
            && observed
                .event
                .file
                .as_ref()
                .is_some_and(|file| file.created);
        let is_expected = is_a_copy
            || (is_git && severity < High && !path.contains(".git/"))
            || observed
                .actor
                .is_some_and(|actor| actor.is_one_of(&["apk", "dpkg", "rpm"]));
        let matched = RuleMatch::new(
            NAME,
            if is_expected { Low } else { severity },
            verbs::for_outcome(observed.event, verbs::WROTE),
            path.clone(),
        );
        let advice =
            "This outlasts the session; read the change, and undo it unless you asked for it.";
        Some(RuleMatch {
            remark: format!(" ({description})"),
            ..matched.with_advice(advice)
        })
    }

    fn confirm(&self, pending: &mut PendingFinding, _: &RuleContext) -> bool {
        !pending
            .owner()
            .is_some_and(|agent| profiles::is_own_file(agent, &pending.matched.subject))
    }
}
