//! Real agents: fresh installs, with an empty environment, a new home and a dummy key, against a scripted model.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command};

use serde_json::{Value, json};

use super::{PATH, Scene, SpawnExt, given, program};

pub struct Model {
    process: Child,
    pub url: String,
}

impl Scene {
    /// `turns` is described in `scripted_model.py`.
    pub fn model(&self, turns: &Value) -> Model {
        let script = tempfile::NamedTempFile::new_in(self.work.parent().unwrap()).unwrap();
        fs::write(&script, turns.to_string()).unwrap();
        let mut process =
            self.command(["python3"]).arg(program("scripted_model.py")).arg("0").arg(script.path()).start();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let port = lines.next().unwrap().unwrap().parse::<Value>().unwrap()["port"].clone();
        std::thread::spawn(move || lines.count());
        Model { process, url: format!("http://127.0.0.1:{port}") }
    }

    /// `sandtrail run OPTIONS -- AGENT`, in the working folder.
    pub fn run_agent(&self, options: &[&str], agent: &str, model: &Model) -> Command {
        let (home, url) = (self.work.with_file_name(format!("home-of-{agent}")), &model.url);
        let (settings, programs) = (home.join(format!(".{agent}")), given("E2E_AGENTS").join("node_modules/.bin"));
        fs::create_dir_all(&settings).and_then(|()| fs::create_dir_all(home.join("tmp"))).unwrap();
        let mut run = self.sandtrail(&[&["run"], options, &["--"]].concat());
        run.arg(programs.join(agent)).env("HOME", &home).env("TMPDIR", home.join("tmp")).env("SHELL", "/bin/bash");
        run.env("PATH", format!("{}:{PATH}", given("E2E_NODE").parent().unwrap().display()));
        match agent {
            "claude" => {
                run.env("ANTHROPIC_BASE_URL", url)
                    .env("ANTHROPIC_API_KEY", "dummy-key")
                    .env("CLAUDE_CODE_TMPDIR", home.join("tmp"));
                run.envs(
                    ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"]
                        .map(|name| (name, "1")),
                );
                run.args([
                    "-p",
                    "Do the task.",
                    "--permission-mode",
                    "acceptEdits",
                    "--allowedTools",
                    "Bash,Read,Write,Edit,Agent",
                ]);
            }
            "codex" => {
                let config = format!(
                    "model = 'gpt-5.5'\nmodel_provider = 'scripted'\napproval_policy = 'never'\nsandbox_mode = 'workspace-write'\n\
                     sandbox_workspace_write.exclude_slash_tmp = true\ncheck_for_update_on_startup = false\n\
                     analytics.enabled = false\nfeedback.enabled = false\nfeatures.plugins = false\n\
                     [model_providers.scripted]\nname = 'scripted'\nbase_url = '{url}/v1'\nenv_key = 'DUMMY_KEY'\nwire_api = 'responses'\n"
                );
                fs::write(settings.join("config.toml"), config).unwrap();
                run.env("DUMMY_KEY", "dummy-key").args(["exec", "--skip-git-repo-check", "Do the task."]);
            }
            other => panic!("there is no agent {other}"),
        }
        run
    }

    pub fn write_settings(&self, agent: &str, name: &str, text: &str) {
        let folder = self.work.with_file_name(format!("home-of-{agent}/.{agent}"));
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), text)).unwrap();
    }
}

/// A turn in which the model asks for these tools.
pub fn turn(calls: &[(&str, Value)]) -> Value {
    json!({"calls": calls.iter().map(|(name, arguments)| json!({"name": name, "args": arguments})).collect::<Vec<_>>()})
}

impl Drop for Model {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
