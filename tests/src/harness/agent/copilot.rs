//! GitHub Copilot CLI, offline and with a provider of its own.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{
    FileAction, KEY, PROMPT, TIMEOUT_SECONDS, TestedAgent, call, npm_program, with_argument,
};

pub struct CopilotCli;

impl TestedAgent for CopilotCli {
    fn launch(&self, run: &mut Command, _: &Path, url: &str) {
        run.env("COPILOT_PROVIDER_BASE_URL", format!("{url}/v1"))
            .env("COPILOT_PROVIDER_API_KEY", KEY)
            .env("COPILOT_MODEL", "m")
            .env("COPILOT_OFFLINE", "true");
        run.arg(npm_program("E2E_COPILOT", "copilot"))
            .args(["--allow-all", "--no-ask-user", "--no-auto-update"])
            .args(["--disable-builtin-mcps", "-p", PROMPT]);
    }

    fn shell(&self, command: &str) -> Value {
        call("bash", json!({"command": command, "description": "d"}))
    }

    fn slow_shell(&self, command: &str) -> Vec<Value> {
        vec![with_argument(
            self.shell(command),
            "initial_wait",
            TIMEOUT_SECONDS,
        )]
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        Some(match action {
            FileAction::Read => call("view", json!({"path": path})),
            FileAction::Write => call("create", json!({"path": path, "file_text": "old\n"})),
            FileAction::Edit => call(
                "edit",
                json!({"path": path, "old_str": "old", "new_str": "new"}),
            ),
        })
    }

    fn makes_folders(&self) -> bool {
        false
    }
}
