//! `changes`, `run --snapshot` and `undo`, against listings of the real folder.

pub mod agents;
mod exactness;
mod faults;
mod snapshot;
mod tree;
mod undo;
mod views;

use std::process::{Command, Output};

use crate::harness::{Fixture, RunExt, stdout};

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [
        exactness::tests(),
        faults::tests(),
        snapshot::tests(),
        undo::tests(),
        views::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// A few files, without a repository.
const FILES: &str = "mkdir -p src/util docs; for n in a b c; do echo \"$n = 1\" > src/$n.py; done
    echo util > src/util/u.py; echo guide > docs/guide.md; echo readme > README.md";
const COMMIT: &str = "git init -q; git add -A; git commit -qm first";
/// Work that git cannot give back.
const UNCOMMITTED: &str = "echo 'a = 2' >> src/a.py; echo staged >> docs/guide.md; git add docs
    echo ideas > notes.txt; echo local.cfg >> .git/info/exclude; echo mine > local.cfg";

impl Fixture {
    /// Gives a command a home beside the working folder, with git's settings in it.
    pub fn with_home(&self, mut command: Command) -> Command {
        let home = self.work_dir.with_file_name("home");
        if std::fs::create_dir(&home).is_ok() {
            let settings = "[user]\nname = Test\nemail = test@example.test\n[init]\ndefaultBranch = main\n\
                [gc]\nauto = 0\n[maintenance]\nauto = false\n";
            std::fs::write(home.join(".gitconfig"), settings).unwrap();
        }
        command.env("HOME", home);
        command
    }

    /// Runs scripts in the working folder, without recording them.
    #[track_caller]
    pub fn shell(&self, scripts: &[&str]) -> String {
        stdout(
            &self
                .with_home(self.command(["sh", "-ec", &scripts.join("\n")]))
                .assert_success(),
        )
    }

    /// Records one call for each command.
    #[track_caller]
    pub fn record_calls(&self, options: &[&str], calls: &[&str]) -> Output {
        self.with_home(self.mcp_session(options, &serde_json::json!(calls)))
            .assert_success()
    }

    /// What a command prints for people, with each run of spaces as one.
    #[track_caller]
    pub fn lines_of(&self, arguments: &[&str]) -> Vec<String> {
        let text = stdout(&self.sandtrail(arguments).assert_success());
        text.lines()
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
            .collect()
    }
}
