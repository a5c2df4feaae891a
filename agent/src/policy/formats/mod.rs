//! The formats of policies. Each has a file here, which writes a draft and reads a policy.

mod claude;
mod codex;
mod openshell;
mod patterns;
mod srt;

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use super::check::PolicyEvaluator;
use super::draft::PolicyDraft;
use super::needs::{NeededAccess, PolicyScope};
use super::reasons::CallNames;
use crate::view::text::escape;

const HEADING: &str = "# Drafted by `sandtrail policy` from what the recorded work needed. Review it before you rely on it.\n";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum PolicyFormat {
    /// The settings of Anthropic's sandbox-runtime
    Srt,
    /// The sandbox settings of Claude Code
    Claude,
    /// A sandbox policy of OpenShell or DarkShell
    Openshell,
    /// A permissions profile of Codex
    Codex,
}

impl PolicyFormat {
    /// By the file's extension, or else by how its text starts.
    pub fn of_file(path: &Path, text: &str) -> PolicyFormat {
        let is_json = text.trim_start().starts_with('{');
        match path.extension().and_then(|it| it.to_str()) {
            Some("toml") => PolicyFormat::Codex,
            Some("yaml" | "yml") => PolicyFormat::Openshell,
            _ if is_json && text.contains("\"sandbox\"") => PolicyFormat::Claude,
            Some("json") => PolicyFormat::Srt,
            _ if is_json => PolicyFormat::Srt,
            _ if text.lines().any(|line| line.starts_with("version:")) => PolicyFormat::Openshell,
            _ => PolicyFormat::Codex,
        }
    }

    pub fn scope(self) -> PolicyScope {
        match self {
            PolicyFormat::Srt | PolicyFormat::Openshell => PolicyScope::Agent,
            PolicyFormat::Claude => PolicyScope::Commands,
            PolicyFormat::Codex => PolicyScope::Calls,
        }
    }

    /// Also takes out of the draft, and notes there, what the format cannot express.
    pub fn write(self, draft: &mut PolicyDraft, names: &CallNames) -> Result<String> {
        let text = match self {
            PolicyFormat::Srt => srt::write(draft)?,
            PolicyFormat::Claude => claude::write(draft)?,
            PolicyFormat::Openshell => openshell::write(draft, names),
            PolicyFormat::Codex => codex::write(draft, names),
        };
        for (path, _) in draft
            .writes
            .by_path
            .iter()
            .filter(|(_, grant)| grant.must_be_made)
        {
            draft.notes.insert(format!(
                "{path} must exist before the sandbox starts, since its folder stays closed"
            ));
        }
        for (destination, _) in draft
            .hosts
            .iter()
            .filter(|(_, grant)| grant.may_ignore_proxy)
        {
            draft.notes.insert(format!("{destination} is reached only by a program that uses the sandbox's proxy, and this one may not"));
        }
        Ok(text)
    }

    pub fn read(self, text: &str) -> Result<Box<dyn PolicyEvaluator>> {
        Ok(match self {
            PolicyFormat::Srt => Box::new(srt::read(text)?),
            PolicyFormat::Claude => Box::new(claude::read(text)?),
            PolicyFormat::Openshell => Box::new(openshell::read(text)?),
            PolicyFormat::Codex => Box::new(codex::read(text)?),
        })
    }
}

/// A string as JSON writes it, which YAML and TOML read alike.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn comment(lines: Vec<String>, indent: &str) -> String {
    lines
        .iter()
        .map(|line| format!("{indent}# {}\n", escape(line)))
        .collect()
}

/// Takes out the paths that a format would read as globs.
fn omit_globs(draft: &mut PolicyDraft) {
    const WHY: &str = "this format would read its name as a glob";
    let is_glob = |path: &String, _: &mut _| patterns::has_glob(path);
    for (path, grant) in Vec::from_iter(draft.writes.by_path.extract_if(.., is_glob)) {
        draft.cannot_express(NeededAccess::Write(path.into()), &grant.reasons, WHY);
    }
    for (path, grant) in Vec::from_iter(draft.reads.by_path.extract_if(.., is_glob)) {
        draft.cannot_express(NeededAccess::Read(path.into()), &grant.reasons, WHY);
    }
}

fn omit_sockets(draft: &mut PolicyDraft, why: &str) {
    for (path, reasons) in std::mem::take(&mut draft.sockets) {
        draft.cannot_express(NeededAccess::UnixSocket(path), &reasons, why);
    }
}
