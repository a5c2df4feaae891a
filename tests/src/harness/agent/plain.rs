//! `plain_agent.py`, which has no profile and needs no install.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{FileAction, TestedAgent, call};
use crate::harness::test_program;

pub struct PlainAgent {
    /// One of the modes that the program describes.
    pub mode: Option<&'static str>,
}

impl TestedAgent for PlainAgent {
    fn launch(&self, run: &mut Command, _: &Path, url: &str) {
        run.arg("python3")
            .arg(test_program("plain_agent.py"))
            .arg(url)
            .args(self.mode);
    }

    fn shell(&self, command: &str) -> Value {
        call("bash", json!({"command": command}))
    }

    fn file_tool(&self, action: FileAction, path: &str) -> Option<Value> {
        let name = match action {
            FileAction::Read => "read",
            FileAction::Write => "write",
            FileAction::Edit => "edit",
        };
        Some(call(name, json!({"path": path})))
    }
}
