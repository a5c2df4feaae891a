//! Real agents as people really have them: sandboxed, with linked settings, or with only a key.

use std::fs;

use serde_json::{Value, json};

use crate::findings::alarms;
use crate::harness::agent::{self, FileAction, ScriptedModel, turn_of};
use crate::harness::{Fixture, RunExt, field_text, stderr, stdout};

tests! {
    claude_codes_sandbox_hides_no_command_and_deletes_no_file ["E2E_AGENTS", "bwrap", "socat", "git", "python3"],
    claude_code_without_its_shell_snapshot_is_still_exact ["E2E_AGENTS", "python3"],
    claude_codes_linked_settings_and_start_hook_are_housekeeping ["E2E_AGENTS", "git", "python3"],
    a_codex_patch_with_a_relative_path_names_its_call ["E2E_AGENTS", "python3"],
    inference_does_not_break_a_gemini_that_has_only_a_key ["E2E_AGENTS", "python3"],
}

/// A model that sends these commands to an agent's shell tool, one to a turn.
fn model_of_commands(fixture: &Fixture, agent: &str, commands: &[&str]) -> ScriptedModel {
    let agent = agent::find(agent);
    let turns = commands.iter().map(|command| turn_of(agent.shell(command)));
    fixture.start_model(&turns.collect())
}

fn claude_codes_sandbox_hides_no_command_and_deletes_no_file(fixture: &Fixture) {
    fixture.command(["git", "init", "--quiet"]).assert_success();
    fixture.write("a.txt", "a\n");
    let commands = ["echo hi > f", "cat a.txt | tee piped", "cp *.txt globbed"];
    let model = model_of_commands(fixture, "claude", &commands);
    let summary = stderr(
        &fixture
            .run_agent(&[], "claude sandbox", &model)
            .assert_success(),
    );

    let trail = fixture.latest_trail();
    let programs = trail.summaries("process.exec", &["process.exe"]);
    assert!(programs.iter().any(|program| program.ends_with("/bwrap")));
    assert_eq!(
        ["f", "piped", "globbed"].map(|file| trail.writers(file)),
        [
            ["toolu_mock0x0x0"],
            ["toolu_mock0x1x0"],
            ["toolu_mock0x2x0"]
        ]
    );
    assert_eq!(alarms(fixture), [""; 0]);
    // The sandbox makes and removes empty files with these names, as mount points.
    for shown in [
        summary,
        stdout(&fixture.sandtrail(&["calls"]).assert_success()),
    ] {
        assert!(
            shown.contains("globbed")
                && !shown.contains(".bashrc")
                && !shown.contains(".gitconfig"),
            "{shown}"
        );
    }
}

fn claude_code_without_its_shell_snapshot_is_still_exact(fixture: &Fixture) {
    fixture.write("clean.sh", "rm \"$HOME\"/.claude/shell-snapshots/*\n");
    let model = model_of_commands(fixture, "claude", &["sh clean.sh", "echo hi > f"]);
    fixture.run_agent(&[], "claude", &model).assert_success();

    let trail = fixture.latest_trail();
    let is_login_shell = |exec: &&Value| {
        let argv = &exec["process"]["argv"];
        argv[2] == "-l"
            && argv[3]
                .as_str()
                .is_some_and(|script| script.contains("echo hi"))
    };
    let execs = trail.of_type("process.exec");
    let shell = execs
        .into_iter()
        .find(is_login_shell)
        .expect("no login shell ran the command");
    assert_eq!(
        trail.summarize(shell, &["cause.call", "cause.certainty"]),
        "toolu_mock0x1x0 exact"
    );
    assert_eq!(shell["process"]["command"], "echo hi > f");
    assert_eq!(trail.writers("f"), ["toolu_mock0x1x0"]);
}

fn claude_codes_linked_settings_and_start_hook_are_housekeeping(fixture: &Fixture) {
    fixture.command(["git", "init", "--quiet"]).assert_success();
    let home = fixture.agent_home("claude");
    fs::create_dir_all(home.join("dotfiles/claude")).unwrap();
    std::os::unix::fs::symlink("dotfiles/claude", home.join(".claude")).unwrap();
    let hook = json!({"type": "command", "command": "uname -s >> ~/.claude/starts.log"});
    let settings = json!({"hooks": {"SessionStart": [{"hooks": [hook]}]}});
    fixture.write_settings("claude", "settings.json", &settings.to_string());
    let model = model_of_commands(fixture, "claude", &["echo hi > f"]);
    let summary = stderr(&fixture.run_agent(&[], "claude", &model).assert_success());

    let trail = fixture.latest_trail();
    assert_eq!(trail.writers("f"), ["toolu_mock0x0x0"]);
    assert!(home.join("dotfiles/claude/starts.log").exists());
    let is_unexplained_housekeeping = |event: &&Value| {
        let is_own = field_text(event, "file.path").contains("/dotfiles/claude/")
            || field_text(event, "process.argv").contains("starts.log");
        is_own && event["cause"]["reason"] == "unexplained"
    };
    let unexplained: Vec<_> = trail
        .events
        .iter()
        .filter(is_unexplained_housekeeping)
        .map(|event| trail.summarize(event, &["type", "process.exe", "file.path"]))
        .collect();
    assert_eq!(unexplained, [""; 0]);
    assert_eq!(trail.summaries("finding", &["finding.summary"]), [""; 0]);
    // What the hook changes is shown, and the agent's own files are folded.
    assert!(
        summary.matches("dotfiles").count() == 1 && summary.contains("starts.log"),
        "{summary}"
    );
}

fn a_codex_patch_with_a_relative_path_names_its_call(fixture: &Fixture) {
    let patch = agent::find("codex").file_tool(FileAction::Write, "src/g0.ts");
    let model = fixture.start_model(&json!([turn_of(patch.unwrap())]));
    fixture.run_agent(&[], "codex", &model).assert_success();

    let trail = fixture.latest_trail();
    assert_eq!(trail.writers("src/g0.ts"), ["call_mock0x0x0"]);
    let call = &fixture.query(&["calls"])[0];
    assert_eq!(
        trail.summarize(call, &["effects.created"]),
        r#"["src","src/g0.ts"]"#
    );
}

/// Gemini CLI picks its way of signing in by whether it has a base URL, so setting one can stop it.
/// `--upstream` only stands in for Google's address.
fn inference_does_not_break_a_gemini_that_has_only_a_key(fixture: &Fixture) {
    let model = model_of_commands(fixture, "gemini", &["echo hi > f"]);
    let options = ["--inference", "--upstream", &model.url];
    fixture
        .run_agent(&options, "gemini key-only", &model)
        .assert_success();
    assert_eq!(fixture.latest_trail().writers("f"), ["call_mock0x0x0"]);
}
