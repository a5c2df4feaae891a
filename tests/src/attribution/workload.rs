//! Seeded tool calls. Each names its files after itself, as `t3x0` for the first call of turn 3.
//!
//! The model logs three keys of a call for the ground truth, and does not send them: the `tag` in
//! its files' names, its shell `command`, and whether it `only_reads`.

use serde_json::{Value, json};

use crate::harness::Fixture;
use crate::harness::agent::{FileAction, TestedAgent};

const COMMANDS: [&str; 6] = [
    r#"echo 'it'"'"'s' > TAG.txt"#,
    "cat base.txt | tr a b > TAG.txt",
    "cat > TAG.txt <<'END'\n  $one 'two'\nEND",
    "cd WORK && sort -o TAG.txt base.txt",
    "cp base.txt TAG.a && mv TAG.a TAG.txt",
    "echo > TAG.txt; (sleep 0.05; cp base.txt TAG.late) > /dev/null 2>&1 &",
];
const JOB: &str = "(sh server.sh &); sleep 100";
/// It writes every two seconds, and stops well before the job's call ends.
const SERVER: &str = "for i in $(seq 40); do echo $i > TAG.$i; sleep 2; done\n";
/// The first and the last file that the server writes.
pub const JOB_STARTED: &str = "t9999x0.1";
pub const JOB_FINISHED: &str = "t9999x0.40";
/// How the names of the files that identical calls make begin.
pub const TWIN_TAG: &str = "same";
const JOB_TAG: &str = "t9999x0";

#[derive(Clone, Copy)]
pub struct AgentWorkload {
    /// Turns of assorted calls, and the most calls in one of them.
    pub turns: usize,
    pub at_once_max: usize,
    /// Edits in a row. A third come one to a turn, and the rest ten to a turn.
    pub quick_edits: usize,
    pub has_job: bool,
}

impl AgentWorkload {
    pub const SHORT: AgentWorkload = AgentWorkload {
        turns: 6,
        at_once_max: 5,
        quick_edits: 12,
        has_job: false,
    };
    pub const FULL: AgentWorkload = AgentWorkload {
        turns: 16,
        at_once_max: 8,
        quick_edits: 300,
        has_job: true,
    };

    /// The model's script. The files that it reads are made here.
    pub fn script(&self, fixture: &Fixture, agent: &dyn TestedAgent) -> Value {
        fixture.write("base.txt", "old\n");
        let mut script = ScriptBuilder {
            fixture,
            agent,
            turns: Vec::new(),
            dice: 7,
            file_calls: 0,
        };
        script.add_assorted_turns(self.turns, self.at_once_max);
        let single = self.quick_edits / 3;
        script.add_quick_edits(single, 1);
        script.add_quick_edits(self.quick_edits - single, 10);
        if self.has_job {
            script.add_job();
        }
        if let Some(mut last) = agent.last_call() {
            last["command"] = last["args"]["command"].clone();
            script.turns.push(vec![last]);
        }
        let turns = script.turns.into_iter();
        turns.map(|calls| json!({"calls": calls})).collect()
    }
}

struct ScriptBuilder<'a> {
    fixture: &'a Fixture,
    agent: &'a dyn TestedAgent,
    turns: Vec<Vec<Value>>,
    dice: usize,
    file_calls: usize,
}

impl ScriptBuilder<'_> {
    fn roll(&mut self, sides: usize) -> usize {
        self.dice = self
            .dice
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.dice >> 33) % sides
    }

    /// The tag of a call in the turn that is being built.
    fn tag(&self, index: usize) -> String {
        format!("t{}x{index}", self.turns.len())
    }

    fn add_assorted_turns(&mut self, turns: usize, at_once_max: usize) {
        let mut read = Vec::new();
        for turn in 0..turns {
            let mut calls = Vec::new();
            let mut editable: Vec<String> = std::mem::take(&mut read);
            for index in 0..1 + self.roll(at_once_max) {
                let tag = self.tag(index);
                let by_file_tool = match (editable.pop(), self.roll(6)) {
                    (Some(earlier), _) => self.file_tool(FileAction::Edit, &earlier, ""),
                    (_, 0) => self.write_in_new_folder(&tag),
                    (_, 1) => {
                        self.fixture.write(&format!("{tag}.txt"), "old\n");
                        read.push(tag.clone());
                        // The next turn edits the file, so a command in its place must keep the text.
                        let by_shell = self.shell("echo old > TAG.txt", &tag);
                        self.file_tool(FileAction::Read, &tag, "")
                            .or(Some(by_shell))
                    }
                    (_, 2) => self.search(&tag, &format!("o{turn}?{index}?ld")),
                    _ => None,
                };
                let command = COMMANDS[self.roll(COMMANDS.len())];
                calls.push(by_file_tool.unwrap_or_else(|| self.shell(command, &tag)));
            }
            if turn % 4 == 1 {
                let command = format!("sleep 0.02{turn}; mktemp sameXXXXXX | sed 's/^/made /'");
                let twin = self.shell(&command, TWIN_TAG);
                calls.extend([twin.clone(), twin]);
            }
            self.turns.push(calls);
        }
    }

    /// One turn writes new files, and the next one changes them.
    fn add_quick_edits(&mut self, count: usize, at_once: usize) {
        let mut files_left = count / 2;
        while files_left > 0 {
            let files = files_left.min(at_once);
            files_left -= files;
            let tags: Vec<_> = (0..files).map(|index| self.tag(index)).collect();
            for (action, command) in [
                (FileAction::Write, "echo old > TAG.txt"),
                (FileAction::Edit, "echo new >> TAG.txt"),
            ] {
                let mut calls = Vec::new();
                for tag in &tags {
                    let by_file_tool = self.file_tool(action, tag, "");
                    calls.push(by_file_tool.unwrap_or_else(|| self.shell(command, tag)));
                }
                self.turns.push(calls);
            }
        }
    }

    fn add_job(&mut self) {
        self.fixture
            .write("server.sh", &SERVER.replace("TAG", JOB_TAG));
        let mut calls = self.agent.slow_shell(JOB);
        calls[0]["tag"] = JOB_TAG.into();
        calls[0]["command"] = JOB.into();
        self.turns.extend(calls.into_iter().map(|call| vec![call]));
        // What comes after a long call must not be taken for it.
        self.turns.push(vec![self.shell(COMMANDS[1], &self.tag(0))]);
    }

    fn shell(&self, template: &str, tag: &str) -> Value {
        let work = self.fixture.work_dir.display().to_string();
        let command = template.replace("TAG", tag).replace("WORK", &work);
        let mut call = self.agent.shell(&command);
        call["tag"] = tag.into();
        call["command"] = command.into();
        call
    }

    fn write_in_new_folder(&mut self, tag: &str) -> Option<Value> {
        if !self.agent.makes_folders() {
            std::fs::create_dir(self.fixture.path(tag)).unwrap();
        }
        self.file_tool(FileAction::Write, tag, &format!("{tag}/"))
    }

    /// Two paths in three are relative, where the agent takes them.
    fn file_tool(&mut self, action: FileAction, tag: &str, folder: &str) -> Option<Value> {
        self.file_calls += 1;
        let relative = format!("{folder}{tag}.txt");
        let path = match self.file_calls % 3 {
            1 if self.agent.takes_relative_paths() => relative,
            2 if self.agent.takes_relative_paths() => format!("./{relative}"),
            _ => self.fixture.path(&relative),
        };
        let mut call = self.agent.file_tool(action, &path)?;
        call["tag"] = tag.into();
        call["only_reads"] = (action == FileAction::Read).into();
        Some(call)
    }

    fn search(&self, tag: &str, pattern: &str) -> Option<Value> {
        let file = format!("{tag}.txt");
        let mut call = self.agent.search(pattern, &self.fixture.path(&file))?;
        self.fixture.write(&file, "old\n");
        call["tag"] = tag.into();
        call["only_reads"] = true.into();
        Some(call)
    }
}
