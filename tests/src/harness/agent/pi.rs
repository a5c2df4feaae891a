//! Pi.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{FileAction, KEY, PROMPT, TestedAgent, call, npm_program, write_file};

pub struct PiCli;

impl TestedAgent for PiCli {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        let provider = json!({
            "api": "openai-completions",
            "apiKey": KEY,
            "baseUrl": format!("{url}/v1"),
            "models": [{"id": "m"}],
        });
        let models = json!({"providers": {"scripted": provider}});
        write_file(&home.join(".pi/agent/models.json"), models);
        run.arg(npm_program("E2E_PI", "pi"))
            .args(["--offline", "--provider", "scripted", "--model", "m"])
            .args(["-p", PROMPT]);
    }

    fn shell(&self, command: &str) -> Value {
        call("bash", json!({"command": command}))
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        Some(match action {
            FileAction::Read => call("read", json!({"path": path})),
            FileAction::Write => call("write", json!({"path": path, "content": "old\n"})),
            FileAction::Edit => call(
                "edit",
                json!({"path": path, "edits": [{"oldText": "old", "newText": "new"}]}),
            ),
        })
    }
}
