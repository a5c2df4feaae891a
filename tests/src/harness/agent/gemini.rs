//! Gemini CLI, and Qwen Code, which is a fork of it.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{
    FileAction, KEY, PROMPT, TIMEOUT_SECONDS, TestedAgent, call, npm_program, with_argument,
    write_file,
};

pub struct GeminiCli {
    /// It is given neither a way to sign in nor a base URL, like a user who only exports a key.
    pub has_only_a_key: bool,
}

impl TestedAgent for GeminiCli {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        let mut settings = json!({
            "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
            "privacy": {"usageStatisticsEnabled": false},
            // In a long run it asks the model whether it is in a loop, which no script answers.
            "model": {"disableLoopDetection": true},
        });
        if !self.has_only_a_key {
            settings["security"] = json!({"auth": {"selectedType": "gemini-api-key"}});
            run.env("GOOGLE_GEMINI_BASE_URL", url);
        }
        write_file(&home.join(".gemini/settings.json"), settings);
        run.env("GEMINI_API_KEY", KEY)
            .env("GEMINI_CLI_TRUST_WORKSPACE", "true");
        run.arg(npm_program("E2E_AGENTS", "gemini")).args([
            "--yolo",
            "-m",
            "gemini-2.5-pro",
            "-p",
            PROMPT,
        ]);
    }

    fn shell(&self, command: &str) -> Value {
        call("run_shell_command", json!({"command": command}))
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        let mut call = file_call(action, path, "replace");
        if action == FileAction::Edit {
            call["args"]["instruction"] = "i".into();
        }
        Some(call)
    }
}

pub struct QwenCodeCli;

impl TestedAgent for QwenCodeCli {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        let settings = json!({
            "general": {"enableAutoUpdate": false},
            "privacy": {"usageStatisticsEnabled": false},
            "security": {"auth": {"selectedType": "openai"}},
            // These start conversations of their own, which would play the script again.
            "memory": {"enableManagedAutoMemory": false, "enableManagedAutoDream": false},
            "model": {"skipLoopDetection": true, "maxToolCallsPerTurn": 0},
        });
        write_file(&home.join(".qwen/settings.json"), settings);
        run.env("OPENAI_BASE_URL", format!("{url}/v1"))
            .env("OPENAI_API_KEY", KEY)
            .env("OPENAI_MODEL", "m");
        run.arg(npm_program("E2E_QWEN", "qwen"))
            .args(["--yolo", "-p", PROMPT]);
    }

    fn shell(&self, command: &str) -> Value {
        call(
            "run_shell_command",
            json!({"command": command, "is_background": false}),
        )
    }

    fn slow_shell(&self, command: &str) -> Vec<Value> {
        vec![with_argument(
            self.shell(command),
            "timeout",
            TIMEOUT_SECONDS * 1000,
        )]
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        Some(file_call(action, path, "edit"))
    }

    fn takes_relative_paths(&self) -> bool {
        false
    }
}

fn file_call(action: FileAction, path: &str, edit_tool: &str) -> Value {
    match action {
        FileAction::Read => call("read_file", json!({"file_path": path})),
        FileAction::Write => call("write_file", json!({"file_path": path, "content": "old\n"})),
        FileAction::Edit => call(
            edit_tool,
            json!({"file_path": path, "old_string": "old", "new_string": "new"}),
        ),
    }
}
