//! An agent's hook: one JSON object about one tool call, from a process that the agent waits for.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use sandtrail_common::ingest::{Message, PROTOCOL};

use super::json::Object;
use super::logs::server_of;
use super::{Claim, socket};
use crate::clock;
use crate::event::{Event, GapReason, Kind, Source, Status, Time, Tool};

/// The names under which Claude Code and Codex call a hook before a tool, after it, and after it has failed.
pub const EVENTS: [&str; 3] = ["PreToolUse", "PostToolUse", "PostToolUseFailure"];
const INPUT_MAX: u64 = 64 << 20;
/// The longest that a collector can hold the agent up.
const REPORT_TIMEOUT: Duration = Duration::from_millis(100);

/// `None` for a hook that is about no call.
pub fn read(mut input: impl Read) -> Option<Claim> {
    let mut bytes = Vec::new();
    let _ = input.by_ref().take(INPUT_MAX).read_to_end(&mut bytes);
    // The agent would take a closed pipe for a failure.
    let _ = io::copy(&mut input, &mut io::sink());
    let (text, now) = (String::from_utf8_lossy(&bytes), Time::now());
    let text = text.trim_start_matches('\u{feff}').trim();
    let gap = || Claim::new(Event::gap(now, Source::Hook, GapReason::BadLine, Some(1)));
    let Some(hook) = Object::parse(text) else {
        return (!text.is_empty()).then(gap);
    };
    let moment = EVENTS
        .iter()
        .position(|name| hook.is("hook_event_name", name))?;
    let Some((call, name)) = hook.text("tool_use_id").zip(hook.text("tool_name")) else {
        return Some(gap());
    };
    let tool = Tool {
        call: call.into(),
        server: server_of(&name),
        name: name.into(),
        ..Tool::default()
    };
    let ended = |status: Status| Tool {
        status: Some(status),
        duration_ms: hook.get("duration_ms"),
        ..tool.clone()
    };
    let (kind, tool) = match moment {
        0 => (
            Kind::ToolStart,
            Tool {
                arguments: hook.value("tool_input"),
                ..tool
            },
        ),
        1 => (Kind::ToolEnd, ended(Status::Ok)),
        _ => (
            Kind::ToolEnd,
            ended(if hook.get("is_interrupt") == Some(true) {
                Status::Cancelled
            } else {
                Status::Error
            }),
        ),
    };
    let mut claim = Claim::tool(now, kind, Source::Hook, tool);
    claim.address.session = hook.text("session_id").map(Into::into);
    claim.fit();
    Some(claim)
}

pub fn report(event: &Event, mut collector: UnixStream) -> io::Result<()> {
    let time = clock::since_boot();
    let message = match event.kind {
        Kind::Gap => Message::Dropped { time, count: 1 },
        _ => Message::Event {
            time,
            event: serde_json::to_value(event)?,
        },
    };
    let lines = format!(
        "{}\n{}\n",
        serde_json::to_string(&Message::Hello {
            protocol: PROTOCOL,
            sandbox: None
        })?,
        serde_json::to_string(&message)?
    );
    collector.set_write_timeout(Some(REPORT_TIMEOUT))?;
    collector.write_all(lines.as_bytes())?;
    match socket::hang_up(&collector, Instant::now() + REPORT_TIMEOUT) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        outcome => outcome,
    }
}
