//! Seeded tool calls. Each names its files after itself, as `t3x0` for the first call of turn 3.

use serde_json::{Value, json};

use crate::harness::Fixture;

const COMMANDS: [&str; 6] = [
    r#"echo 'it'"'"'s' > TAG.txt"#,
    "cat base.txt | tr a b > TAG.txt",
    "cat > TAG.txt <<'END'\n  $one 'two'\nEND",
    "cd WORK && sort -o TAG.txt base.txt",
    "cp base.txt TAG.a && mv TAG.a TAG.txt",
    "echo > TAG.txt; (sleep 0.05; cp base.txt TAG.late) > /dev/null 2>&1 &",
];

#[derive(Clone, Copy)]
pub struct AgentWorkload {
    pub agent: &'static str,
    pub is_code_mode: bool,
    pub turns: usize,
    pub at_once_max: usize,
}

impl AgentWorkload {
    /// The model's script. The files that it reads are made here.
    pub fn script(&self, fixture: &Fixture) -> Value {
        let mut state = 7_usize;
        let mut roll = move |sides: usize| {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            (state >> 33) % sides
        };
        fixture.write("base.txt", "old\n");
        let mut turns = Vec::new();
        let mut read = Vec::new();
        for turn in 0..self.turns {
            let mut calls = Vec::new();
            let mut editable = std::mem::take(&mut read);
            for index in 0..1 + roll(self.at_once_max) {
                let tag = format!("t{turn}x{index}");
                let file = fixture.path(&format!("{tag}.txt"));
                let by_file_tool = match (editable.pop(), roll(6)) {
                    (Some(earlier), _) => self.file_tool("edit", earlier),
                    (_, 0) => self.file_tool("write", fixture.path(&format!("{tag}/{tag}.txt"))),
                    (_, 1) => {
                        fixture.write(&format!("{tag}.txt"), "old\n");
                        read.push(file.clone());
                        self.file_tool("read", file)
                    }
                    (_, 2) if self.agent == "claude" => {
                        fixture.write(&format!("{tag}.txt"), "old\n");
                        Some(json!({
                            "name": "Grep",
                            "args": {"pattern": format!("o{turn}?{index}?ld"), "path": file},
                        }))
                    }
                    _ => None,
                };
                let command = COMMANDS[roll(COMMANDS.len())].replace("TAG", &tag);
                calls.push(by_file_tool.unwrap_or_else(|| {
                    self.shell(&command.replace("WORK", &fixture.work_dir.display().to_string()))
                }));
            }
            if turn % 4 == 1 {
                let twin = self.shell(&format!(
                    "sleep 0.02{turn}; mktemp sameXXXXXX | sed 's/^/made /'"
                ));
                calls.extend([twin.clone(), twin]);
            }
            turns.push(json!({"calls": calls}));
        }
        if self.agent == "mini" {
            let last = format!(
                "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo > t{}x0.txt",
                self.turns
            );
            turns.push(json!({"calls": [self.shell(&last)]}));
        }
        turns.into()
    }

    fn shell(&self, command: &str) -> Value {
        let name = match self.agent {
            "codex" if self.is_code_mode => {
                return script(format!(
                    "text(await tools.exec_command({{cmd: {}}}))",
                    json!(command)
                ));
            }
            "codex" => return json!({"name": "exec_command", "args": {"cmd": command}}),
            "claude" => "Bash",
            "gemini" => "run_shell_command",
            _ => "bash",
        };
        json!({"name": name, "args": {"command": command}})
    }

    /// `None` if the agent has no such tool.
    fn file_tool(&self, action: &str, path: String) -> Option<Value> {
        let (name, args) = match (self.agent, action) {
            ("mini", _) | ("codex", "read") => return None,
            ("codex", _) => {
                let body = if action == "edit" {
                    format!("Update File: {path}\n@@\n-old\n+new")
                } else {
                    format!("Add File: {path}\n+new")
                };
                let patch = format!("*** Begin Patch\n*** {body}\n*** End Patch");
                if self.is_code_mode {
                    return Some(script(format!("await tools.apply_patch({})", json!(patch))));
                }
                return Some(json!({"name": "apply_patch", "input": patch}));
            }
            ("claude", "read") => ("Read", json!({"file_path": path})),
            ("claude", "write") => ("Write", json!({"file_path": path, "content": "new"})),
            ("claude", _) => (
                "Edit",
                json!({"file_path": path, "old_string": "old", "new_string": "new"}),
            ),
            ("gemini", "read") => ("read_file", json!({"file_path": path})),
            ("gemini", "write") => ("write_file", json!({"file_path": path, "content": "new"})),
            ("gemini", _) => (
                "replace",
                json!({
                    "file_path": path,
                    "old_string": "old",
                    "new_string": "new",
                    "instruction": "i",
                }),
            ),
            ("opencode", "read") => ("read", json!({"filePath": path})),
            ("opencode", "write") => ("write", json!({"filePath": path, "content": "new"})),
            ("opencode", _) => (
                "edit",
                json!({"filePath": path, "oldString": "old", "newString": "new"}),
            ),
            _ => (action, json!({"path": path})),
        };
        Some(json!({"name": name, "args": args}))
    }
}

fn script(input: String) -> Value {
    json!({"name": "exec", "namespace": "functions", "input": input})
}
