//! opencode.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{
    FileAction, KEY, PROMPT, TIMEOUT_SECONDS, TestedAgent, call, npm_program, with_argument,
    write_file,
};

pub struct OpencodeCli;

impl TestedAgent for OpencodeCli {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        let provider = json!({
            "npm": "@ai-sdk/openai-compatible",
            "models": {"m": {}},
            "options": {"baseURL": format!("{url}/v1"), "apiKey": KEY},
        });
        let config = json!({
            "model": "scripted/m",
            "provider": {"scripted": provider},
            "permission": "allow",
            "share": "disabled",
        });
        write_file(&home.join(".config/opencode/opencode.json"), config);
        for feature in ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD"] {
            run.env(format!("OPENCODE_DISABLE_{feature}"), "1");
        }
        run.arg(npm_program("E2E_AGENTS", "opencode"))
            .args(["run", PROMPT]);
    }

    fn shell(&self, command: &str) -> Value {
        call("bash", json!({"command": command}))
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
            FileAction::Read => call("read", json!({"filePath": path})),
            FileAction::Write => call("write", json!({"filePath": path, "content": "old\n"})),
            FileAction::Edit => call(
                "edit",
                json!({"filePath": path, "oldString": "old", "newString": "new"}),
            ),
        })
    }
}
