//! The manual, checked against the code.

use std::path::{Path, PathBuf};

use clap::CommandFactory;
use strum::VariantArray;

use crate::event::{GapReason, Kind, name_of};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn read(path: &str) -> String {
    std::fs::read_to_string(root().join(path)).unwrap()
}

fn files(folder: &Path, extension: &str) -> Vec<(PathBuf, String)> {
    let paths = walkdir::WalkDir::new(folder)
        .into_iter()
        .flatten()
        .map(walkdir::DirEntry::into_path);
    let wanted = paths.filter(|path| path.extension().is_some_and(|its| its == extension));
    wanted
        .map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
        .collect()
}

#[test]
fn every_command_and_flag_is_in_the_manual() {
    let (manual, cli) = (
        String::from_iter(
            files(&root().join("docs"), "md")
                .into_iter()
                .map(|(_, text)| text),
        ),
        super::Cli::command(),
    );
    let commands: Vec<_> = cli
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .collect();
    let flags = commands
        .iter()
        .copied()
        .chain([&cli])
        .flat_map(|command| command.get_arguments())
        .filter_map(|it| it.get_long());
    let names = commands
        .iter()
        .map(|command| format!("`{}", command.get_name()));
    let absent: Vec<_> = names
        .chain(flags.map(|flag| format!("--{flag}")))
        .filter(|word| !manual.contains(word))
        .collect();
    assert_eq!(absent, [""; 0]);
}

#[test]
fn every_type_gap_and_rule_is_in_the_manual() {
    let (events, findings) = (read("docs/events.md"), read("docs/findings.md"));
    // A row may read "`file.delete`, `.truncate`".
    let has_row = |kind: &Kind| {
        let mut headings = events
            .lines()
            .filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
        headings.any(|it| {
            it.starts_with(kind.family())
                && it.contains(&format!("{}`", &kind.name()[kind.family().len()..]))
        })
    };
    assert_eq!(Kind::ALL.iter().find(|kind| !has_row(kind)), None);
    assert_eq!(
        GapReason::VARIANTS
            .iter()
            .find(|reason| !events.contains(&format!("| `{}` |", name_of(reason)))),
        None
    );
    assert_eq!(
        crate::findings::BUILT_IN
            .iter()
            .find(|rule| !findings.contains(&format!("`{rule}`"))),
        None
    );
}

#[test]
fn the_stated_limits_are_the_codes() {
    let limits = [
        (
            "limits",
            "an argv | 128 KiB",
            "agent-common/src/kernel/record.rs",
            "ARGV_MAX: usize = 128 * 1024;",
        ),
        (
            "limits",
            "4,096 bytes and 320 folders",
            "agent-common/src/kernel/record.rs",
            "PATH_STEPS_MAX: usize = 320;",
        ),
        (
            "limits",
            "a DNS message | 1,500 bytes",
            "agent-common/src/kernel/record.rs",
            "DNS_MAX: usize = 1500;",
        ),
        (
            "limits",
            "512 KiB and 65,536 values",
            "agent/src/source/arguments.rs",
            "TOTAL_MAX: usize = 512 * 1024;",
        ),
        (
            "limits",
            "32 levels deep",
            "agent/src/source/arguments.rs",
            "DEPTH_MAX: usize = 32;",
        ),
        (
            "limits",
            "a tool's description | 64 KiB",
            "agent/src/source/limits.rs",
            "DESCRIPTION_MAX: usize = 64 * 1024;",
        ),
        (
            "limits",
            "a line of a log | 16 MiB",
            "agent/src/source/logs/reader.rs",
            "LINE_MAX: usize = 16 << 20;",
        ),
        (
            "limits",
            "reason or URL in a log | 4 KiB",
            "agent/src/source/limits.rs",
            "TEXT_MAX: usize = 4096;",
        ),
        (
            "limits",
            "an MCP message | 16 MiB",
            "agent/src/source/mcp/lines.rs",
            "MESSAGE_MAX: usize = 16 << 20;",
        ),
        (
            "limits",
            "a tap's backlog | 4 MiB",
            "agent/src/mcp/reporter.rs",
            "BACKLOG_MAX: usize = 4 << 20;",
        ),
        (
            "limits",
            "open calls on one tap | 256",
            "agent/src/source/ingest/connection.rs",
            "OPEN_CALLS_MAX: usize = 256;",
        ),
        (
            "limits",
            "100,000 items",
            "agent/src/view/effects.rs",
            "ITEMS_MAX: usize = 100_000;",
        ),
        (
            "limits",
            "8 MB a second",
            "agent/src/source/ingest/mod.rs",
            "RATE_MAX: f64 = 8e6;",
        ),
        (
            "limits",
            "16 globs",
            "agent-common/src/kernel/scope.rs",
            "GLOBS_MAX: usize = 16;",
        ),
        (
            "limits",
            "hook's queue | 96 MiB",
            "agent-common/src/inference/queue.rs",
            "QUEUED_MAX: usize = 96 << 20;",
        ),
        (
            "limits",
            "500 findings of one rule",
            "agent/src/findings/engine.rs",
            "FINDINGS_MAX: u32 = 500;",
        ),
        (
            "limits",
            "up to 128 KiB",
            "agent/src/config.rs",
            "BASELINE_MAX: u64 = 128 << 10;",
        ),
    ];
    let differs = |(page, words, file, definition): &&(&str, &str, &str, &str)| {
        !read(&format!("docs/{page}.md")).contains(words) || !read(file).contains(definition)
    };
    assert_eq!(limits.iter().find(differs), None);
}

#[test]
fn the_manual_links_to_files_and_names_tests_that_are_there() {
    let tops = ["README.md", "CONTRIBUTING.md"].map(|name| (root().join(name), read(name)));
    for (page, text) in files(&root().join("docs"), "md").into_iter().chain(tops) {
        let targets = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split([')', '#']).next());
        assert_eq!(
            targets
                .into_iter()
                .find(|target| !target.is_empty() && !page.with_file_name(target).exists()),
            None,
            "{page:?}"
        );
    }
    let tests = String::from_iter(
        ["tests/src", "agent/src"]
            .into_iter()
            .flat_map(|folder| files(&root().join(folder), "rs"))
            .map(|(_, text)| text),
    );
    let threats = read("docs/threats.md");
    let mut named = threats
        .split('`')
        .skip(1)
        .step_by(2)
        .filter(|code| code.matches('_').count() >= 2 && !code.contains(' '));
    assert_eq!(
        named.find(|test| !tests.contains(&format!("fn {test}("))),
        None
    );
}

#[test]
fn every_command_has_examples_that_parse() {
    let cli = super::Cli::command();
    for command in cli.get_subcommands().filter(|it| !it.is_hide_set()) {
        let name = command.get_name();
        let help = command.get_after_help().expect(name);
        for example in help.to_string().lines().skip(1) {
            let line = example.split(['>', '|']).next().unwrap();
            let parsed = cli
                .clone()
                .try_get_matches_from(shlex::split(line).unwrap());
            assert_eq!(parsed.expect(example).subcommand_name(), Some(name));
        }
    }
}
