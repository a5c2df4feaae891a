//! Claude Code's sandbox settings. They confine only its shell commands, with sandbox-runtime.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::patterns::PathPattern;
use super::srt::{self, PathEntry, SrtPolicy};
use crate::policy::draft::PolicyDraft;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct ClaudeSettings {
    sandbox: ClaudeSandbox,
    #[serde(skip_serializing)]
    permissions: Option<serde_json::Value>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaudeSandbox {
    enabled: bool,
    fail_if_unavailable: bool,
    allow_unsandboxed_commands: Option<bool>,
    #[serde(skip_serializing)]
    excluded_commands: Vec<String>,
    network: ClaudeNetwork,
    filesystem: ClaudeFilesystem,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaudeNetwork {
    allowed_domains: Vec<String>,
    #[serde(skip_serializing)]
    denied_domains: Vec<String>,
    strict_allowlist: bool,
    #[serde(skip_serializing)]
    allow_all_unix_sockets: bool,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaudeFilesystem {
    deny_read: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    allow_read: Vec<String>,
    allow_write: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deny_write: Vec<String>,
}

pub fn write(draft: &mut PolicyDraft) -> Result<String> {
    super::omit_globs(draft);
    let (network, filesystem) = srt::lists(draft);
    draft.notes.insert("pass the draft with `claude --settings FILE`, since a project's settings cannot set strictAllowlist".into());
    draft.notes.insert("Claude Code always lets commands write to the working folder, and does not confine its own file tools".into());
    let mut strings = |entries: Vec<PathEntry>| {
        let mut paths = Vec::new();
        for entry in entries {
            match entry {
                PathEntry::Pattern(path) => paths.push(path),
                PathEntry::Literal { path, .. } => {
                    draft.notes.insert(format!(
                        "{path} has no rule, since this format would read its name as a glob"
                    ));
                }
            }
        }
        paths
    };
    let sandbox = ClaudeSandbox {
        enabled: true,
        fail_if_unavailable: true,
        allow_unsandboxed_commands: Some(false),
        excluded_commands: Vec::new(),
        network: ClaudeNetwork {
            allowed_domains: network.allowed_domains,
            strict_allowlist: true,
            ..ClaudeNetwork::default()
        },
        filesystem: ClaudeFilesystem {
            deny_read: strings(filesystem.deny_read),
            allow_read: strings(filesystem.allow_read),
            allow_write: strings(filesystem.allow_write),
            deny_write: strings(filesystem.deny_write),
        },
    };
    Ok(serde_json::to_string_pretty(&ClaudeSettings {
        sandbox,
        permissions: None,
    })? + "\n")
}

pub fn read(text: &str) -> Result<SrtPolicy> {
    let ClaudeSettings {
        sandbox,
        permissions,
    } = serde_json::from_str(text)?;
    ensure!(
        sandbox.enabled,
        "it does not set sandbox.enabled, so it denies nothing"
    );
    let ClaudeSandbox {
        network,
        filesystem,
        ..
    } = sandbox;
    let entries = |paths: Vec<String>| paths.into_iter().map(PathEntry::Pattern).collect();
    let mut policy = SrtPolicy::new(
        srt::SrtNetwork {
            allowed_domains: network.allowed_domains,
            denied_domains: network.denied_domains,
            allow_all_unix_sockets: network.allow_all_unix_sockets,
        },
        srt::SrtFilesystem {
            deny_read: entries(filesystem.deny_read),
            allow_read: entries(filesystem.allow_read),
            allow_write: entries(filesystem.allow_write),
            deny_write: entries(filesystem.deny_write),
            allow_git_config: false,
        },
    );
    policy.own_folders.push(PathPattern::literal("."));
    let caveats = [
        (
            true,
            "other settings files, and the credentials that Claude Code hides by itself",
        ),
        (
            permissions.is_some(),
            "the rules under `permissions`, which add to the sandbox's",
        ),
        (
            !sandbox.excluded_commands.is_empty(),
            "excludedCommands, which run unconfined",
        ),
        (
            !network.strict_allowlist,
            "the user's answers; without strictAllowlist, Claude Code asks about an unlisted host",
        ),
    ];
    policy.caveats.extend(
        caveats
            .iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, text)| text.to_string()),
    );
    Ok(policy)
}
