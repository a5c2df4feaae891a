//! The agents that are Python packages. All but mini-swe-agent are libraries, which a short program
//! in `programs/` puts to work.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{
    FileAction, KEY, PROMPT, TIMEOUT_SECONDS, TestedAgent, call, with_argument, write_file,
};
use crate::harness::{env_path, test_program};

/// Runs a program with the Python of the environment that `variable` names. The copy has a neutral
/// name, as a user's own program would.
fn launch_program(run: &mut Command, home: &Path, url: &str, variable: &str, program: &str) {
    let copy = home.join("main.py");
    write_file(
        &copy,
        std::fs::read_to_string(test_program(program)).unwrap(),
    );
    run.env("OPENAI_BASE_URL", format!("{url}/v1"))
        .env("OPENAI_API_KEY", KEY);
    run.arg(env_path(variable).join("bin/python"))
        .arg(copy)
        .arg(PROMPT);
}

pub struct MiniSweAgent;

impl TestedAgent for MiniSweAgent {
    fn launch(&self, run: &mut Command, _: &Path, url: &str) {
        run.env("OPENAI_API_BASE", format!("{url}/v1"))
            .env("OPENAI_API_KEY", KEY)
            .env("MSWEA_CONFIGURED", "true")
            .env("MSWEA_COST_TRACKING", "ignore_errors")
            .env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
        run.arg(env_path("E2E_MINI").join("bin/mini"))
            .args(["--yolo", "--exit-immediately", "-m", "openai/m"])
            .args(["-c", "mini.yaml", "-c"])
            .arg(format!("environment.timeout={TIMEOUT_SECONDS}"))
            .args(["-t", PROMPT]);
    }

    fn shell(&self, command: &str) -> Value {
        call("bash", json!({"command": command}))
    }

    fn file_tool(&self, _: FileAction, _: &str) -> Option<Value> {
        None
    }

    fn last_call(&self) -> Option<Value> {
        Some(self.shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"))
    }
}

pub struct OpenHandsSdk {
    /// Otherwise its shell is on a pty of its own.
    pub uses_tmux: bool,
}

impl TestedAgent for OpenHandsSdk {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        launch_program(run, home, url, "E2E_OPENHANDS", "with_openhands.py");
        run.arg(if self.uses_tmux { "tmux" } else { "subprocess" })
            .env("TMUX_TMPDIR", home.join("tmp"))
            .env("LANG", "C.UTF-8")
            .env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
    }

    fn shell(&self, command: &str) -> Value {
        call("terminal", json!({"command": command}))
    }

    fn slow_shell(&self, command: &str) -> Vec<Value> {
        vec![with_argument(
            self.shell(command),
            "timeout",
            TIMEOUT_SECONDS,
        )]
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        let arguments = match action {
            FileAction::Read => json!({"command": "view", "path": path}),
            FileAction::Write => json!({"command": "create", "path": path, "file_text": "old\n"}),
            FileAction::Edit => {
                json!({"command": "str_replace", "path": path, "old_str": "old", "new_str": "new"})
            }
        };
        Some(call("file_editor", arguments))
    }

    fn takes_relative_paths(&self) -> bool {
        false
    }

    fn makes_folders(&self) -> bool {
        false
    }
}

pub struct OpenAiAgentsSdk;

impl TestedAgent for OpenAiAgentsSdk {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        launch_program(run, home, url, "E2E_OPENAI_AGENTS", "with_openai_agents.py");
    }

    fn shell(&self, command: &str) -> Value {
        call("run_shell", json!({"command": command}))
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        Some(match action {
            FileAction::Read => call("read_file", json!({"path": path})),
            FileAction::Write => call("write_file", json!({"path": path, "content": "old\n"})),
            FileAction::Edit => call("write_file", json!({"path": path, "content": "new\n"})),
        })
    }
}

/// Its one tool runs Python inside the agent.
pub struct Smolagents;

impl TestedAgent for Smolagents {
    fn launch(&self, run: &mut Command, home: &Path, url: &str) {
        launch_program(run, home, url, "E2E_SMOLAGENTS", "with_smolagents.py");
        run.arg(TIMEOUT_SECONDS.to_string());
    }

    fn shell(&self, command: &str) -> Value {
        let code = format!(
            "import subprocess\nprint(subprocess.run({}, shell=True, stdout=subprocess.PIPE, text=True).stdout)",
            json!(command)
        );
        call("python_interpreter", json!({"code": code}))
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        let statements = match action {
            FileAction::Read => "print(file.read_text())",
            FileAction::Write => "file.parent.mkdir(exist_ok=True)\nfile.write_text('old\\n')",
            FileAction::Edit => "file.write_text(file.read_text().replace('old', 'new'))",
        };
        let code = format!("import pathlib\nfile = pathlib.Path('{path}')\n{statements}");
        Some(call("python_interpreter", json!({"code": code})))
    }

    fn last_call(&self) -> Option<Value> {
        Some(call("final_answer", json!({"answer": "done"})))
    }
}
