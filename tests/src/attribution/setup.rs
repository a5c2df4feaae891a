//! The ways in which the agents are run. A set-up's name is an agent, and then words for how it is
//! run and who sees its calls. With neither `proxy` nor `hook`, sandtrail is given no flag.

use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use super::score::OptionalClaims;
use crate::harness::agent::ScriptedModel;
use crate::harness::{Fixture, RunExt, stdout};

/// Every agent as a user would run it.
pub const WITH_PROFILES: &[&str] = &[
    "claude",
    "claude sandbox",
    "claude hook",
    "claude proxy",
    "codex",
    "codex proxy",
    "codex unsandboxed",
    "codex code-mode",
    "codex code-mode proxy",
    "gemini",
    "gemini proxy",
    "opencode",
    "opencode proxy",
    "qwen",
    "pi",
    "copilot",
    "openhands tmux",
    "openhands pty",
    "mini proxy",
    "openai-agents proxy",
    "smolagents proxy",
    "plain proxy",
    "plain proxy ids",
    "plain proxy pipe",
    "plain proxy pty",
];

/// Every agent as if sandtrail had never met it.
pub const WITHOUT_PROFILES: &[&str] = &[
    "claude proxy no-profiles",
    "claude sandbox proxy no-profiles",
    "codex proxy no-profiles",
    "codex code-mode proxy no-profiles",
    "gemini proxy no-profiles",
    "opencode proxy no-profiles",
    "qwen proxy no-profiles",
    "pi proxy no-profiles",
    "copilot proxy no-profiles",
    "openhands tmux proxy no-profiles",
    "openhands pty proxy no-profiles",
    "mini proxy no-profiles",
    "openai-agents proxy no-profiles",
    "smolagents proxy no-profiles",
];

/// Tests share a network namespace, so each proxy needs a port of its own.
static NEXT_PORT: AtomicU16 = AtomicU16::new(9500);

#[derive(Clone, Copy)]
pub struct AgentSetup(pub &'static str);

impl AgentSetup {
    pub fn has(self, word: &str) -> bool {
        self.0.split(' ').any(|it| it == word)
    }

    fn has_any(self, words: &[&str]) -> bool {
        words.iter().any(|word| self.has(word))
    }

    /// Whether a profile describes the agent's housekeeping.
    pub fn has_profile(self) -> bool {
        !self.has_any(&["plain", "openai-agents", "smolagents", "no-profiles"])
    }

    /// The share of effects that must name their call.
    pub fn target(self) -> f64 {
        if self.has("no-profiles") { 0.95 } else { 0.99 }
    }

    pub fn optional_claims(self) -> OptionalClaims {
        let keeps_a_shell = self.has_any(&["tmux", "pty", "pipe"]);
        OptionalClaims {
            // A kept shell is given no command as an argument, and code mode hides its commands.
            exact: keeps_a_shell || (self.has("code-mode") && self.has("no-profiles")),
            // mini-swe-agent has no file tools, so each of its calls is a command that matches
            // exactly.
            inferred: self.has("mini"),
            // These can distinguish identical commands: by an id, by a pid, or by a transcript that
            // says when each one ran.
            ambiguous: keeps_a_shell
                || self.has_any(&["ids", "codex", "gemini", "qwen", "pi", "copilot"]),
        }
    }

    /// Prepares the project and the agent's settings, and returns the command that records it.
    pub fn command(self, fixture: &Fixture, model: &mut ScriptedModel) -> Command {
        if !self.has("plain") {
            fixture.command(["git", "init", "--quiet"]).assert_success();
        }
        if self.has("hook") {
            let settings = fixture
                .sandtrail(&["hook", "--print-settings"])
                .assert_success();
            fixture.write_settings("claude", "settings.json", &stdout(&settings));
        }
        let mut options = Vec::new();
        if self.has("no-profiles") {
            let config = fixture.work_dir.with_file_name("config.toml");
            std::fs::write(&config, "version = 1\n[agents]\nbuilt_in = false\n").unwrap();
            options.push(format!("--config={}", config.display()));
        }
        if self.has_any(&["mini", "openai-agents", "smolagents"]) {
            options.push("--inference".into());
        } else if self.has("proxy") {
            let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
            let upstream = std::mem::replace(&mut model.url, format!("http://127.0.0.1:{port}"));
            options.extend([format!("--listen={port}"), format!("--upstream={upstream}")]);
        }
        let options: Vec<_> = options.iter().map(String::as_str).collect();
        fixture.run_agent(&options, self.0, model)
    }
}
