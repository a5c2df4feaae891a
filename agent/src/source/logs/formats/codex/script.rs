//! Codex's code mode, in which one call runs a script that starts several commands.

use std::sync::Arc;

use serde_json::json;

use super::{CodexParser, ParseOutput, SCRIPTS_MAX};
use crate::event::text::head;
use crate::event::{Kind, Source, Status, Time, Tool};
use crate::hash::fingerprint;
use crate::source::Claim;
use crate::source::json::LazyObject;

impl CodexParser {
    /// Emits the start and the end of a script's command, which is logged only when it has ended,
    /// under an id that the model never sees.
    pub(super) fn script_command(
        &self,
        completion: &LazyObject,
        time: Time,
        out: &mut ParseOutput,
    ) {
        let item = completion.object("item");
        let call = item.text("id").unwrap_or_default();
        if !item.has_string("type", "CommandExecution") || !call.starts_with("exec-") {
            return;
        }
        let tool = Tool {
            call: call.into(),
            name: "exec_command".into(),
            ..Tool::default()
        };
        let mut argv: Vec<String> = item.get("command").unwrap_or_default();
        let command = argv.pop().unwrap_or_default();
        let started = completion
            .get::<i64>("started_at_ms")
            .and_then(|milliseconds| milliseconds.checked_mul(1_000_000))
            .map_or(time, Time)
            .min(time);
        let start = Tool {
            parent: self.script_of(&command),
            arguments: Some(json!({"cmd": command})),
            ..tool.clone()
        };
        let status = if item.has_string("status", "declined") {
            Status::Denied
        } else if item.get("exit_code") == Some(0) {
            Status::Ok
        } else {
            Status::Error
        };
        let end = Tool {
            status: Some(status),
            ..tool
        };
        out.claims
            .push(Claim::tool(started, Kind::ToolStart, Source::Codex, start));
        out.claims
            .push(Claim::tool(time, Kind::ToolEnd, Source::Codex, end));
    }

    /// The call whose script ran a command: the only open one, or the only one that contains it.
    fn script_of(&self, command: &str) -> Option<Arc<str>> {
        if let [(only, _)] = &self.scripts[..] {
            return Some(only.clone());
        }
        let command = fingerprint(&[command.as_bytes()]);
        let mut matching = self
            .scripts
            .iter()
            .filter(|(_, commands)| commands.contains(&command));
        match (matching.next(), matching.next()) {
            (Some((call, _)), None) => Some(call.clone()),
            _ => None,
        }
    }
}

/// Fingerprints of the string literal after each `cmd:`. A computed command is not found.
pub fn command_fingerprints(script: &str) -> Vec<u64> {
    let literal = |(at, key): (usize, &str)| {
        let rest = head(
            script[at + key.len()..]
                .trim_start_matches('"')
                .strip_prefix(':')?
                .trim_start(),
            64 * 1024,
        );
        let text = match rest.chars().next()? {
            quote @ ('\'' | '`') => rest[1..].split(quote).next()?.to_owned(),
            _ => serde_json::Deserializer::from_str(rest)
                .into_iter::<String>()
                .next()?
                .ok()?,
        };
        Some(fingerprint(&[text.as_bytes()]))
    };
    script
        .match_indices("cmd")
        .take(SCRIPTS_MAX)
        .filter_map(literal)
        .collect()
}
