//! The scripted model that drives an agent.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;
use std::thread::JoinHandle;

use serde_json::{Value, json};

use crate::harness::{Fixture, RunExt, test_program};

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
}

/// A turn in which the model asks for these tools.
pub fn turn(calls: &[(&str, Value)]) -> Value {
    let calls: Vec<_> = calls
        .iter()
        .map(|(name, arguments)| json!({"name": name, "args": arguments}))
        .collect();
    json!({"calls": calls})
}

/// A turn with one call of a [`super::TestedAgent`].
pub fn turn_of(call: Value) -> Value {
    json!({"calls": [call]})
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
