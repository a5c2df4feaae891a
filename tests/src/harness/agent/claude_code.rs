//! Claude Code, with or without its own sandbox.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{
    FileAction, KEY, PROMPT, TIMEOUT_SECONDS, TestedAgent, call, npm_program, with_argument,
    write_file,
};

pub struct ClaudeCodeCli {
    pub is_sandboxed: bool,
}

impl TestedAgent for ClaudeCodeCli {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        std::fs::create_dir_all(home.join(".claude")).unwrap();
        if self.is_sandboxed {
            // Without the second key, a machine that lacks bubblewrap would test nothing.
            let settings = json!({"sandbox": {"enabled": true, "failIfUnavailable": true}});
            write_file(&home.join(".claude/settings.json"), settings);
        }
        run.env("ANTHROPIC_BASE_URL", url)
            .env("ANTHROPIC_API_KEY", KEY)
            .env("CLAUDE_CODE_TMPDIR", home.join("tmp"))
            .env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
            .env("DISABLE_TELEMETRY", "1")
            .env("DISABLE_AUTOUPDATER", "1");
        run.arg(npm_program("E2E_AGENTS", "claude"))
            .args(["-p", PROMPT, "--permission-mode", "acceptEdits"])
            .args(["--allowedTools", "Bash,Read,Write,Edit,Grep,Agent"]);
    }

    fn shell(&self, command: &str) -> Value {
        call("Bash", json!({"command": command}))
    }

    fn slow_shell(&self, command: &str) -> Vec<Value> {
        vec![with_argument(
            self.shell(command),
            "timeout",
            TIMEOUT_SECONDS * 1000,
        )]
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        Some(match action {
            FileAction::Read => call("Read", json!({"file_path": path})),
            FileAction::Write => call("Write", json!({"file_path": path, "content": "old\n"})),
            FileAction::Edit => call(
                "Edit",
                json!({"file_path": path, "old_string": "old", "new_string": "new"}),
            ),
        })
    }

    fn search(&self, pattern: &str, path: &str) -> Option<Value> {
        Some(call("Grep", json!({"pattern": pattern, "path": path})))
    }
}
