//! An agent's hook: a short process that gets one JSON object about one tool call or prompt, while the agent
//! waits.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use sandtrail_common::ingest::{IngestMessage, PROTOCOL};

use super::json::LazyObject;
use super::logs::mcp_server_of;
use super::typed_text::typed_text;
use super::{Claim, socket};
use crate::clock;
use crate::event::{Event, GapReason, Kind, Source, Status, Time, Tool};

/// The hook events of Claude Code and Codex: before a tool, after it, after it has failed, and
/// when the user has typed a prompt.
pub const HOOK_EVENTS: [&str; 4] = [BEFORE_TOOL, AFTER_TOOL, AFTER_FAILURE, PROMPT];
const PROMPT: &str = "UserPromptSubmit";
const BEFORE_TOOL: &str = "PreToolUse";
const AFTER_TOOL: &str = "PostToolUse";
const AFTER_FAILURE: &str = "PostToolUseFailure";
const INPUT_MAX: u64 = 64 << 20;
/// The longest that a collector can hold the agent up.
const REPORT_TIMEOUT: Duration = Duration::from_millis(100);

/// Reads a hook's input. Returns `None` if it is not about a tool call or a turn, and a gap if it is
/// malformed.
pub fn read(mut input: impl Read) -> Option<Claim> {
    let mut bytes = Vec::new();
    let _ = input.by_ref().take(INPUT_MAX).read_to_end(&mut bytes);
    // Drain the rest: the agent would treat a closed pipe as a failure.
    let _ = io::copy(&mut input, &mut io::sink());
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return None;
    }
    parse(text, Time::now())
}

fn parse(text: &str, now: Time) -> Option<Claim> {
    let gap = || Claim::new(Event::gap(now, Source::Hook, GapReason::BadLine, Some(1)));
    let Some(hook) = LazyObject::parse(text) else {
        return Some(gap());
    };
    let end_status = match hook.get::<&str>("hook_event_name")? {
        PROMPT => {
            let prompt = typed_text(&[hook.text("prompt")?])?;
            return Some(addressed(Claim::turn(now, Source::Hook, prompt), &hook));
        }
        BEFORE_TOOL => None,
        AFTER_TOOL => Some(Status::Ok),
        AFTER_FAILURE if hook.get("is_interrupt") == Some(true) => Some(Status::Cancelled),
        AFTER_FAILURE => Some(Status::Error),
        _ => return None,
    };
    let (Some(call), Some(name)) = (hook.text("tool_use_id"), hook.text("tool_name")) else {
        return Some(gap());
    };
    let mut tool = Tool {
        call: call.into(),
        server: mcp_server_of(&name),
        name: name.into(),
        status: end_status,
        ..Tool::default()
    };
    let kind = if end_status.is_some() {
        tool.duration_ms = hook.get("duration_ms");
        Kind::ToolEnd
    } else {
        tool.arguments = hook.value("tool_input");
        Kind::ToolStart
    };
    Some(addressed(Claim::tool(now, kind, Source::Hook, tool), &hook))
}

fn addressed(mut claim: Claim, hook: &LazyObject) -> Claim {
    claim.address.session = hook.text("session_id").map(Into::into);
    claim.truncate();
    claim
}

/// Sends a hook's event to the collector, and waits briefly for it to be read.
pub fn report(event: &Event, mut collector: UnixStream) -> io::Result<()> {
    let time = clock::since_boot();
    let message = match event.kind {
        Kind::Gap => IngestMessage::Dropped { time, count: 1 },
        _ => IngestMessage::Event {
            time,
            event: serde_json::to_value(event)?,
        },
    };
    let lines = format!(
        "{}\n{}\n",
        serde_json::to_string(&IngestMessage::Hello {
            bridge_port: None,
            protocol: PROTOCOL,
            sandbox: None
        })?,
        serde_json::to_string(&message)?
    );
    collector.set_write_timeout(Some(REPORT_TIMEOUT))?;
    collector.write_all(lines.as_bytes())?;
    match socket::close_and_wait(&collector, Instant::now() + REPORT_TIMEOUT) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        outcome => outcome,
    }
}
