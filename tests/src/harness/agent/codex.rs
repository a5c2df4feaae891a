//! Codex: with or without its sandbox, and calling tools directly or from scripts.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{FileAction, KEY, PROMPT, TIMEOUT_SECONDS, TestedAgent, call, npm_program, write_file};

const CONFIG: &str = "model = 'gpt-5.5'
model_provider = 'scripted'
approval_policy = 'never'
sandbox_mode = 'workspace-write'
sandbox_workspace_write.exclude_slash_tmp = true
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.scripted]
name = 'scripted'
base_url = 'URL/v1'
env_key = 'DUMMY_KEY'
wire_api = 'responses'
";

pub struct CodexCli {
    pub is_sandboxed: bool,
    pub is_code_mode: bool,
}

impl TestedAgent for CodexCli {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        write_file(&home.join(".codex/config.toml"), CONFIG.replace("URL", url));
        run.env("DUMMY_KEY", KEY)
            .arg(npm_program("E2E_AGENTS", "codex"))
            .args(["exec", "--skip-git-repo-check", PROMPT]);
        if !self.is_sandboxed {
            run.args(["-s", "danger-full-access"]);
        }
        if self.is_code_mode {
            run.args(["-m", "gpt-6.2-sol"]);
        }
    }

    fn shell(&self, command: &str) -> Value {
        if self.is_code_mode {
            return script(format!(
                "text(await tools.exec_command({{cmd: {}}}))",
                json!(command)
            ));
        }
        call("exec_command", json!({"cmd": command}))
    }

    /// A command yields after some seconds. Empty input to its session waits for the rest.
    fn slow_shell(&self, command: &str) -> Vec<Value> {
        let wait = TIMEOUT_SECONDS * 1000;
        if self.is_code_mode {
            return vec![script(format!(
                "// @exec: {{\"yield_time_ms\": {wait}}}\n\
                 const job = await tools.exec_command({{cmd: {}}});\n\
                 await tools.write_stdin({{session_id: job.session_id, chars: '', yield_time_ms: {wait}}})",
                json!(command)
            ))];
        }
        let poll = json!({"session_id": "SESSION", "chars": "", "yield_time_ms": wait});
        vec![self.shell(command), call("write_stdin", poll)]
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        let body = match action {
            FileAction::Read => return None,
            FileAction::Write => format!("Add File: {path}\n+old"),
            FileAction::Edit => format!("Update File: {path}\n@@\n-old\n+new"),
        };
        let patch = format!("*** Begin Patch\n*** {body}\n*** End Patch");
        if self.is_code_mode {
            return Some(script(format!("await tools.apply_patch({})", json!(patch))));
        }
        Some(json!({"name": "apply_patch", "input": patch}))
    }
}

fn script(input: String) -> Value {
    json!({"name": "exec", "namespace": "functions", "input": input})
}
