//! Matches events against the `path`, `program`, `host` and `tool` of a silence or a custom rule.

use anyhow::{Result, ensure};
use globset::GlobSet;

use super::actors::Actor;
use super::patterns::{self, GlobList};
use super::settings::RuleEntry;
use crate::event::{Event, Kind};

/// Every condition that is set must match.
pub struct Conditions {
    pub path: Option<GlobSet>,
    pub program: Option<GlobSet>,
    pub host: Option<GlobSet>,
    pub tool: Option<GlobSet>,
}

impl Conditions {
    pub fn new(entry: &RuleEntry) -> Result<Conditions> {
        for host in entry.host.iter().flat_map(GlobList::list) {
            ensure!(
                !host.contains('/'),
                "a host must be a name or an address, with no scheme; write a \
                    range as a glob, such as 10.9.*"
            );
        }
        Ok(Conditions {
            path: compile(entry.path.as_ref(), normalize_path)?,
            program: compile(entry.program.as_ref(), str::to_owned)?,
            host: compile(entry.host.as_ref(), str::to_ascii_lowercase)?,
            tool: compile(entry.tool.as_ref(), str::to_owned)?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.path.is_none() && self.program.is_none() && self.host.is_none() && self.tool.is_none()
    }

    /// Checks every condition except the tool, which can change until the cause is final.
    pub fn matches_event(&self, event: &Event, actor: Option<&Actor>) -> bool {
        self.matches_path(event, actor)
            && self.matches_host(event)
            && self.matches_program(event, actor)
    }

    fn matches_path(&self, event: &Event, actor: Option<&Actor>) -> bool {
        let Some(globs) = &self.path else { return true };
        if event.kind == Kind::ProcessExec
            && let Some(script) = actor.and_then(|actor| actor.script.as_deref())
            && globs.is_match(script)
        {
            return true;
        }
        event.paths().any(|path| globs.is_match(path))
    }

    fn matches_program(&self, event: &Event, actor: Option<&Actor>) -> bool {
        let Some(globs) = &self.program else {
            return true;
        };
        let process = event.process.as_ref();
        let names = [
            actor.map(|actor| &*actor.name),
            actor.and_then(|actor| actor.script.as_deref()),
            process.and_then(|process| process.name()),
            process.and_then(|process| process.exe.as_deref()),
        ];
        names.into_iter().flatten().any(|name| globs.is_match(name))
    }

    /// A glob may match the name or the address, with or without the port.
    fn matches_host(&self, event: &Event) -> bool {
        let Some(globs) = &self.host else { return true };
        let detail = event.detail();
        if let Some(net) = &detail.net {
            let port = net.port.unwrap_or(0);
            let address = net.address.map(|address| address.to_string());
            for host in net.host.iter().chain(&address) {
                if globs.is_match(host) || globs.is_match(format!("{host}:{port}")) {
                    return true;
                }
            }
        }
        detail
            .dns
            .as_ref()
            .is_some_and(|dns| globs.is_match(&dns.name))
    }

    /// Agents prefix an MCP tool's name with `mcp__SERVER__`. A glob may match it with or without.
    pub fn matches_tool(&self, event: &Event) -> bool {
        let Some(globs) = &self.tool else { return true };
        let Some(name) = event.tool_name() else {
            return false;
        };
        let unprefixed = name.rsplit("__").next().unwrap_or(name);
        globs.is_match(&**name) || globs.is_match(unprefixed)
    }
}

fn compile(globs: Option<&GlobList>, normalize: fn(&str) -> String) -> Result<Option<GlobSet>> {
    let Some(globs) = globs else { return Ok(None) };
    patterns::compile(globs.list().iter().map(|glob| normalize(glob)), false).map(Some)
}

/// The sandbox's home and working folder may differ from ours, so a relative glob matches at any
/// depth. A trailing slash matches everything in the folder.
fn normalize_path(glob: &str) -> String {
    let path = glob.trim_start_matches("~/").trim_start_matches("./");
    let prefix = if path.starts_with(['/', '*']) {
        ""
    } else {
        "**/"
    };
    let suffix = if glob.ends_with('/') { "**" } else { "" };
    format!("{prefix}{path}{suffix}")
}
