//! Real agents: fresh installs, with an empty environment, a new home and a dummy key, against a
//! scripted model.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command};
use std::thread::JoinHandle;

use serde_json::{Value, json};

use super::{Fixture, PATH, RunExt, env_path, test_program};

pub struct ScriptedModel {
    process: Child,
    pub url: String,
    log: Option<JoinHandle<Vec<Value>>>,
}

impl Fixture {
    /// `turns` is described in `scripted_model.py`.
    pub fn start_model(&self, turns: &Value) -> ScriptedModel {
        let script = tempfile::NamedTempFile::new_in(self.work_dir.parent().unwrap()).unwrap();
        fs::write(&script, turns.to_string()).unwrap();
        let mut process = self
            .command(["python3"])
            .arg(test_program("scripted_model.py"))
            .arg("0")
            .arg(script.path())
            .spawn_piped();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let port = lines.next().unwrap().unwrap().parse::<Value>().unwrap()["port"].clone();
        let log = Some(std::thread::spawn(move || {
            lines.filter_map(|line| line.ok()?.parse().ok()).collect()
        }));
        ScriptedModel {
            process,
            log,
            url: format!("http://127.0.0.1:{port}"),
        }
    }

    /// `sandtrail run OPTIONS -- AGENT`, in the working folder.
    pub fn run_agent(&self, options: &[&str], agent: &str, model: &ScriptedModel) -> Command {
        if agent == "plain" {
            let mut run = self.sandtrail(&[&["run"], options, &["--", "python3"]].concat());
            run.arg(test_program("plain_agent.py")).arg(&model.url);
            return run;
        }
        let home = self.work_dir.with_file_name(format!("home-of-{agent}"));
        let url = &model.url;
        let settings = home.join(format!(".{agent}"));
        let node_programs = env_path("E2E_AGENTS").join("node_modules/.bin");
        fs::create_dir_all(&settings).unwrap();
        fs::create_dir_all(home.join("tmp")).unwrap();
        let mut run = self.sandtrail(&[&["run"], options, &["--"]].concat());
        let programs = if agent == "mini" {
            env_path("E2E_MINI").join("bin")
        } else {
            node_programs
        };
        run.arg(programs.join(agent))
            .env("HOME", &home)
            .env("TMPDIR", home.join("tmp"))
            .env("SHELL", "/bin/bash");
        run.env(
            "PATH",
            format!(
                "{}:{PATH}",
                env_path("E2E_NODE").parent().unwrap().display()
            ),
        );
        match agent {
            "claude" => configure_claude_code(&mut run, &home, url),
            "codex" => configure_codex(&mut run, &settings, url),
            "opencode" => configure_opencode(&mut run, &home, url),
            "gemini" => configure_gemini(&mut run, &settings, url),
            "mini" => configure_mini_swe_agent(&mut run, url),
            other => panic!("there is no agent {other}"),
        }
        run
    }

    pub fn write_settings(&self, agent: &str, name: &str, text: &str) {
        let folder = self
            .work_dir
            .with_file_name(format!("home-of-{agent}/.{agent}"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(name), text).unwrap();
    }
}

fn configure_claude_code(run: &mut Command, home: &Path, url: &str) {
    run.env("ANTHROPIC_BASE_URL", url)
        .env("ANTHROPIC_API_KEY", "dummy-key")
        .env("CLAUDE_CODE_TMPDIR", home.join("tmp"));
    run.envs(
        [
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
            "DISABLE_TELEMETRY",
            "DISABLE_AUTOUPDATER",
        ]
        .map(|name| (name, "1")),
    );
    run.args([
        "-p",
        "Do the task.",
        "--permission-mode",
        "acceptEdits",
        "--allowedTools",
        "Bash,Read,Write,Edit,Grep,Agent",
    ]);
}

fn configure_codex(run: &mut Command, settings: &Path, url: &str) {
    let config = format!(
        "model = 'gpt-5.5'\nmodel_provider = 'scripted'\napproval_policy = \
         'never'\nsandbox_mode = 'workspace-write'\n\
                     sandbox_workspace_write.exclude_slash_tmp = \
                     true\ncheck_for_update_on_startup = false\n\
                     analytics.enabled = false\nfeedback.enabled = false\nfeatures.plugins = \
                     false\n\
                     [model_providers.scripted]\nname = 'scripted'\nbase_url = \
                     '{url}/v1'\nenv_key = 'DUMMY_KEY'\nwire_api = 'responses'\n"
    );
    fs::write(settings.join("config.toml"), config).unwrap();
    run.env("DUMMY_KEY", "dummy-key")
        .args(["exec", "--skip-git-repo-check", "Do the task."]);
}

fn configure_opencode(run: &mut Command, home: &Path, url: &str) {
    let options = json!({"baseURL": format!("{url}/v1"), "apiKey": "dummy-key"});
    let provider =
        json!({"npm": "@ai-sdk/openai-compatible", "models": {"m": {}}, "options": options});
    let config = json!({
        "model": "scripted/m",
        "provider": {"scripted": provider},
        "permission": "allow",
        "share": "disabled",
    });
    let folder = home.join(".config/opencode");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("opencode.json"), config.to_string()).unwrap();
    run.envs(
        ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD"]
            .map(|what| (format!("OPENCODE_DISABLE_{what}"), "1")),
    );
    run.args(["run", "Do the task."]);
}

fn configure_gemini(run: &mut Command, settings: &Path, url: &str) {
    let config = json!({
        "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
        "privacy": {"usageStatisticsEnabled": false},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    });
    fs::write(settings.join("settings.json"), config.to_string()).unwrap();
    run.env("GOOGLE_GEMINI_BASE_URL", url)
        .env("GEMINI_API_KEY", "dummy-key")
        .env("GEMINI_CLI_TRUST_WORKSPACE", "true");
    run.args(["--yolo", "-m", "gemini-2.5-pro", "-p", "Do the task."]);
}

fn configure_mini_swe_agent(run: &mut Command, url: &str) {
    run.env("OPENAI_API_BASE", format!("{url}/v1"))
        .env("OPENAI_API_KEY", "dummy-key");
    run.envs([
        ("MSWEA_CONFIGURED", "true"),
        ("MSWEA_COST_TRACKING", "ignore_errors"),
        ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
    ]);
    run.args([
        "--yolo",
        "--exit-immediately",
        "-m",
        "openai/m",
        "-t",
        "Do the task.",
    ]);
}

/// A turn in which the model asks for these tools.
pub fn turn(calls: &[(&str, Value)]) -> Value {
    let calls: Vec<_> = calls
        .iter()
        .map(|(name, arguments)| json!({"name": name, "args": arguments}))
        .collect();
    json!({"calls": calls})
}

impl ScriptedModel {
    /// Stops the model, and returns its log of the calls that it sent and the results that it got.
    pub fn into_log(mut self) -> Vec<Value> {
        let log = self.log.take().unwrap();
        drop(self);
        log.join().unwrap()
    }
}

impl Drop for ScriptedModel {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
