//! Real agents: fresh installs, with an empty environment, a new home and a dummy key, against a
//! scripted model. Each file says how to start one agent or family, and how to call its tools.

mod claude_code;
mod codex;
mod copilot;
mod gemini;
mod model;
mod opencode;
mod pi;
mod plain;
mod python;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

pub use self::model::{ScriptedModel, turn, turn_of};
use super::{Fixture, PATH, env_path};

const PROMPT: &str = "Do the task.";
const KEY: &str = "dummy-key";
/// How long a slow command may take, where a tool would otherwise give up on it.
const TIMEOUT_SECONDS: u32 = 200;

/// What a file tool is asked to do. A write makes a file that says `old`, and an edit changes that
/// to `new`.
#[derive(Clone, Copy, PartialEq)]
pub enum FileAction {
    Read,
    Write,
    Edit,
}

/// An agent, and its tools as calls for `scripted_model.py`.
pub trait TestedAgent {
    /// Adds the agent's command line and environment to `run`, and writes its settings.
    fn launch(&self, run: &mut Command, home: &Path, url: &str);

    fn shell(&self, command: &str) -> Value;

    /// `None` if the agent has no such tool.
    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value>;

    /// The calls, one to a turn, that run a slow command and wait for its end.
    fn slow_shell(&self, command: &str) -> Vec<Value> {
        vec![self.shell(command)]
    }

    fn search(&self, _pattern: &str, _path: &str) -> Option<Value> {
        None
    }

    fn takes_relative_paths(&self) -> bool {
        true
    }

    /// Whether a write makes the file's folder.
    fn makes_folders(&self) -> bool {
        true
    }

    /// The call that ends the run, for an agent that does not stop at a reply without calls.
    fn last_call(&self) -> Option<Value> {
        None
    }
}

/// `words` is the agent's name, and then any words for how it is run, as in `codex code-mode`.
pub fn find(words: &str) -> Box<dyn TestedAgent> {
    let has = |word: &str| words.split(' ').any(|it| it == word);
    match name(words) {
        "claude" => Box::new(claude_code::ClaudeCodeCli {
            is_sandboxed: has("sandbox"),
        }),
        "codex" => Box::new(codex::CodexCli {
            is_sandboxed: !has("unsandboxed"),
            is_code_mode: has("code-mode"),
        }),
        "copilot" => Box::new(copilot::CopilotCli),
        "gemini" => Box::new(gemini::GeminiCli {
            has_only_a_key: has("key-only"),
        }),
        "mini" => Box::new(python::MiniSweAgent),
        "openai-agents" => Box::new(python::OpenAiAgentsSdk),
        "opencode" => Box::new(opencode::OpencodeCli),
        "openhands" => Box::new(python::OpenHandsSdk {
            uses_tmux: !has("pty"),
        }),
        "pi" => Box::new(pi::PiCli),
        "plain" => Box::new(plain::PlainAgent {
            mode: ["ids", "pipe", "pty"].into_iter().find(|mode| has(mode)),
        }),
        "qwen" => Box::new(gemini::QwenCodeCli),
        "smolagents" => Box::new(python::Smolagents),
        other => panic!("there is no agent {other}"),
    }
}

fn name(words: &str) -> &str {
    words.split(' ').next().unwrap()
}

impl Fixture {
    /// `sandtrail run OPTIONS -- AGENT`, in the working folder. `agent` is as for [`find`].
    pub fn run_agent(&self, options: &[&str], agent: &str, model: &ScriptedModel) -> Command {
        let mut run = self.sandtrail(&[&["run"], options, &["--"]].concat());
        let home = self.agent_home(name(agent));
        if name(agent) != "plain" {
            fs::create_dir_all(home.join("tmp")).unwrap();
            let node = env_path("E2E_NODE");
            let path = format!("{}:{PATH}", node.parent().unwrap().display());
            run.env("HOME", &home)
                .env("TMPDIR", home.join("tmp"))
                .env("SHELL", "/bin/bash")
                .env("PATH", path);
        }
        find(agent).launch(&mut run, &home, &model.url);
        run
    }

    pub fn agent_home(&self, agent: &str) -> PathBuf {
        self.work_dir.with_file_name(format!("home-of-{agent}"))
    }

    pub fn write_settings(&self, agent: &str, name: &str, text: &str) {
        let folder = self.agent_home(agent).join(format!(".{agent}"));
        write_file(&folder.join(name), text);
    }
}

fn write_file(path: &Path, text: impl ToString) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text.to_string()).unwrap();
}

/// A program that npm installed in the folder that `variable` names.
fn npm_program(variable: &str, name: &str) -> PathBuf {
    env_path(variable).join("node_modules/.bin").join(name)
}

fn call(name: &str, arguments: Value) -> Value {
    json!({"name": name, "args": arguments})
}

/// A call with one more argument.
fn with_argument(mut call: Value, name: &str, value: u32) -> Value {
    call["args"][name] = value.into();
    call
}
