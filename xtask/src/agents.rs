//! The real agents that the tests and the benchmarks run, at pinned versions.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use xshell::Shell;

use crate::{tools, workspace};

/// With the MCP conformance suite, which the same tests run.
const COMMON: &[&str] = &[
    "@anthropic-ai/claude-code@2.1.358",
    "@google/gemini-cli@0.72.0",
    "@openai/codex@0.177.3",
    "opencode-ai@1.19.5",
    "@modelcontextprotocol/conformance@0.1.16",
    "@modelcontextprotocol/server-everything@2026.8.31",
];
const SANDBOX_RUNTIME: &[&str] = &["@anthropic-ai/sandbox-runtime@0.0.83"];
const MINI: &[&str] = &["mini-swe-agent==2.4.6"];

/// Each with the variable by which the tests find it.
const RARE_FROM_NPM: [(&str, &[&str]); 3] = [
    ("E2E_COPILOT", &["@github/copilot@1.0.102"]),
    ("E2E_PI", &["@earendil-works/pi-coding-agent@1.11.0"]),
    ("E2E_QWEN", &["@qwen-code/qwen-code@0.24.4"]),
];
const RARE_FROM_PYPI: [(&str, &[&str]); 3] = [
    ("E2E_OPENAI_AGENTS", &["openai-agents==0.30.0"]),
    (
        "E2E_OPENHANDS",
        &["openhands-sdk==1.58.2", "openhands-tools==1.58.2"],
    ),
    ("E2E_SMOLAGENTS", &["smolagents[openai]==1.26.0"]),
];

/// Installs the agents that `--heavy` runs, and returns the variables that point to them.
pub fn install_common(shell: &Shell) -> Result<Vec<(&'static str, OsString)>> {
    // Claude Code's sandbox and srt need these.
    tools::require(&[
        ("bwrap", "bubblewrap"),
        ("rg", "ripgrep"),
        ("socat", "socat"),
    ])?;
    let mut variables = vec![
        ("E2E_MINI", tools::python(shell, MINI)?.into()),
        ("E2E_AGENTS", tools::npm(shell, COMMON)?.into()),
        ("E2E_SRT", tools::npm(shell, SANDBOX_RUNTIME)?.into()),
    ];
    // The conformance suite, Pi and Qwen Code need Node.js 22.
    let node = tools::conda(shell, &["nodejs=22"])?
        .map(|root| root.join("bin/node"))
        .or(workspace::find_program("node"));
    variables.extend(node.map(|node| ("E2E_NODE", node.into())));
    Ok(variables)
}

pub fn claude_code(shell: &Shell) -> Result<PathBuf> {
    Ok(tools::npm(shell, COMMON)?.join("node_modules/.bin/claude"))
}

/// Installs the other agents, and returns the variables that point to them.
pub fn install_rare(shell: &Shell) -> Result<Vec<(&'static str, OsString)>> {
    let mut variables = Vec::new();
    for (variable, packages) in RARE_FROM_NPM {
        variables.push((variable, tools::npm(shell, packages)?.into()));
    }
    for (variable, packages) in RARE_FROM_PYPI {
        variables.push((variable, tools::python_3_12(shell, packages)?.into()));
    }
    Ok(variables)
}
