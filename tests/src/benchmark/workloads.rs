//! Two workloads that do little but make events, and a real agent's whole session.

use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use super::compare_over;
use super::wall_time::compare_with_peers;
use crate::harness::agent::{self, FileAction, turn_of};
use crate::harness::{Fixture, RunExt, linux};

const ROUNDS: usize = 48;

fn time(script: &str) {
    let started = Instant::now();
    Command::new("sh").args(["-ec", script]).assert_success();
    println!("{}", started.elapsed().as_secs_f64());
}

fn make_sources(fixture: &Fixture, folder: &str, files: usize) {
    for number in 0..files {
        let module = format!("{folder}/module-{}", number / 100);
        std::fs::create_dir_all(fixture.path(&module)).unwrap();
        fixture.write(
            &format!("{module}/file-{number}.c"),
            &format!("int x{number};\n").repeat(40),
        );
    }
}

pub fn run(fixture: &Fixture) {
    std::fs::create_dir(fixture.path("memory")).unwrap();
    linux::mount("tmpfs", &fixture.path("memory"), "");
    make_sources(fixture, "memory/src", 12_000);
    fixture.shell(&["cd memory; tar -cf src.tar src; rm -r src"]);
    compare_with_peers(
        fixture,
        "unpack, search and delete 12,000 files on tmpfs",
        ROUNDS,
        || time("cd memory; tar -xf src.tar; grep -r absent src || true; rm -r src"),
    );
    fixture.shell(&["umount memory"]);
    compare_with_peers(fixture, "start 600 short programs", ROUNDS, || {
        time("for n in $(seq 600); do /bin/true; done")
    });
}

/// The model answers at once, so this is the worst case: a real one would take most of the time.
pub fn session(fixture: &Fixture) {
    make_sources(fixture, "src", 2000);
    fixture.shell(&["git init -q; git add -A; git commit -qm first"]);
    let claude = agent::find("claude");
    let mut calls = Vec::new();
    for number in 0..10 {
        let file = format!("src/module-0/file-{number}.c");
        calls.extend(claude.file_tool(FileAction::Read, &fixture.path(&file)));
        calls.push(claude.shell(&format!("grep -rl x{number} src | head -3")));
        calls.push(claude.shell(&format!("echo 'int y;' >> {file}; cc -c -o out.o {file}")));
        calls.push(claude.shell("git status --short; git diff --stat"));
    }
    let model = fixture.start_model(&Value::from_iter(calls.into_iter().map(turn_of)));
    let time = |options: Option<&[&str]>| {
        fixture.shell(&["git checkout -q ."]);
        let mut command = fixture.run_agent(options.unwrap_or_default(), "claude", &model);
        if options.is_none() {
            let recorded = command;
            command = fixture.command(recorded.get_args().skip_while(|it| *it != "--").skip(1));
            command.envs(
                recorded
                    .get_envs()
                    .filter_map(|(name, value)| Some((name, value?))),
            );
        }
        let started = Instant::now();
        command.assert_success();
        started.elapsed().as_nanos() as f64
    };
    compare_over(
        7,
        "Claude Code makes 40 calls in a repository of 2,000 files, from start to exit",
        &[
            ("bare", &|| time(None)),
            ("bare again", &|| time(None)),
            ("run", &|| time(Some(&[]))),
            ("run --snapshot", &|| time(Some(&["--snapshot"]))),
        ],
    );
}
