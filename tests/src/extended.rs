//! The rarer agents and set-ups. Only `cargo xtask test --all` runs these.

use crate::harness::agent::{self, FileAction, turn_of};
use crate::harness::{Fixture, RunExt, stderr};

tests! {
    copilots_own_files_stay_out_of_the_summary ["E2E_COPILOT", "python3"],
    causes_are_right_for_claude_code_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_codex_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_codex_without_its_sandbox ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_code_mode_through_the_proxy ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_qwen_code ["E2E_QWEN", "git", "python3"],
    causes_are_right_for_pi ["E2E_PI", "git", "python3"],
    causes_are_right_for_copilot ["E2E_COPILOT", "git", "python3"],
    causes_are_right_for_openhands_in_tmux ["E2E_OPENHANDS", "tmux", "git", "python3"],
    causes_are_right_for_openhands_on_a_pty ["E2E_OPENHANDS", "git", "python3"],
    causes_are_right_for_openai_agents ["E2E_OPENAI_AGENTS", "git", "python3"],
    causes_are_right_for_smolagents ["E2E_SMOLAGENTS", "git", "python3"],
    causes_are_right_for_claude_codes_sandbox_without_profiles ["E2E_AGENTS", "bwrap", "socat", "git", "python3"],
    causes_are_right_for_codex_without_profiles ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_code_mode_without_profiles ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_gemini_without_profiles ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_opencode_without_profiles ["E2E_AGENTS", "git", "python3"],
    causes_are_right_for_mini_without_profiles ["E2E_MINI", "git", "python3"],
    causes_are_right_for_qwen_code_without_profiles ["E2E_QWEN", "git", "python3"],
    causes_are_right_for_pi_without_profiles ["E2E_PI", "git", "python3"],
    causes_are_right_for_copilot_without_profiles ["E2E_COPILOT", "git", "python3"],
    causes_are_right_for_openhands_in_tmux_without_profiles ["E2E_OPENHANDS", "tmux", "git", "python3"],
    causes_are_right_for_openhands_on_a_pty_without_profiles ["E2E_OPENHANDS", "git", "python3"],
    causes_are_right_for_openai_agents_without_profiles ["E2E_OPENAI_AGENTS", "git", "python3"],
    causes_are_right_for_smolagents_without_profiles ["E2E_SMOLAGENTS", "git", "python3"],
}

/// In a new home it first unpacks some hundreds of files.
fn copilots_own_files_stay_out_of_the_summary(fixture: &Fixture) {
    let copilot = agent::find("copilot");
    let write = copilot.file_tool(FileAction::Write, &fixture.path("written.txt"));
    let turns = [
        turn_of(write.unwrap()),
        turn_of(copilot.shell("echo hi > echoed.txt")),
    ];
    let model = fixture.start_model(&turns.into());
    let summary = stderr(&fixture.run_agent(&[], "copilot", &model).assert_success());
    let is_shown = |text: &str| summary.contains(text);
    assert!(
        is_shown("2 tool calls") && is_shown("written.txt") && is_shown("echoed.txt"),
        "{summary}"
    );
    assert!(
        is_shown(" 2 files changed") && !is_shown("copilot/"),
        "{summary}"
    );
    assert_eq!(crate::findings::alarms(fixture), [""; 0]);
}

fn causes_are_right_for_claude_code_through_the_proxy(fixture: &Fixture) {
    crate::attribution::check(fixture, "claude proxy");
}

fn causes_are_right_for_codex_through_the_proxy(fixture: &Fixture) {
    crate::attribution::check(fixture, "codex proxy");
}

fn causes_are_right_for_codex_without_its_sandbox(fixture: &Fixture) {
    crate::attribution::check(fixture, "codex unsandboxed");
}

fn causes_are_right_for_code_mode_through_the_proxy(fixture: &Fixture) {
    crate::attribution::check(fixture, "codex code-mode proxy");
}

fn causes_are_right_for_qwen_code(fixture: &Fixture) {
    crate::attribution::check(fixture, "qwen");
}

fn causes_are_right_for_pi(fixture: &Fixture) {
    crate::attribution::check(fixture, "pi");
}

fn causes_are_right_for_copilot(fixture: &Fixture) {
    crate::attribution::check(fixture, "copilot");
}

fn causes_are_right_for_openhands_in_tmux(fixture: &Fixture) {
    crate::attribution::check(fixture, "openhands tmux");
}

fn causes_are_right_for_openhands_on_a_pty(fixture: &Fixture) {
    crate::attribution::check(fixture, "openhands pty");
}

fn causes_are_right_for_openai_agents(fixture: &Fixture) {
    crate::attribution::check(fixture, "openai-agents proxy");
}

fn causes_are_right_for_smolagents(fixture: &Fixture) {
    crate::attribution::check(fixture, "smolagents proxy");
}

fn causes_are_right_for_claude_codes_sandbox_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "claude sandbox proxy no-profiles");
}

fn causes_are_right_for_codex_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "codex proxy no-profiles");
}

fn causes_are_right_for_code_mode_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "codex code-mode proxy no-profiles");
}

fn causes_are_right_for_gemini_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "gemini proxy no-profiles");
}

fn causes_are_right_for_opencode_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "opencode proxy no-profiles");
}

fn causes_are_right_for_mini_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "mini proxy no-profiles");
}

fn causes_are_right_for_qwen_code_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "qwen proxy no-profiles");
}

fn causes_are_right_for_pi_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "pi proxy no-profiles");
}

fn causes_are_right_for_copilot_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "copilot proxy no-profiles");
}

fn causes_are_right_for_openhands_in_tmux_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "openhands tmux proxy no-profiles");
}

fn causes_are_right_for_openhands_on_a_pty_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "openhands pty proxy no-profiles");
}

fn causes_are_right_for_openai_agents_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "openai-agents proxy no-profiles");
}

fn causes_are_right_for_smolagents_without_profiles(fixture: &Fixture) {
    crate::attribution::check(fixture, "smolagents proxy no-profiles");
}
