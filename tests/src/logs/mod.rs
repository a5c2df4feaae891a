//! Logs as a source.

mod daemon;
mod hook;
mod import;
mod run;
mod samples;
mod stores;

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

pub const SESSION: &str = "01234567-89ab-cdef-0123-456789abcdef";

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [
        import::tests(),
        samples::tests(),
        run::tests(),
        hook::tests(),
        daemon::tests(),
        stores::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub fn stamp(time: SystemTime) -> String {
    format!("{:.3}", jiff::Timestamp::try_from(time).unwrap())
}

pub fn now() -> String {
    stamp(SystemTime::now())
}

/// A call to `Bash` and its result, as Claude Code writes them.
pub fn transcript(id: &str, command: &str, time: &str) -> String {
    let cwd = std::env::current_dir().unwrap();
    let record = |kind: &str, message: Value| {
        json!({
            "type": kind,
            "sessionId": SESSION,
            "cwd": cwd,
            "timestamp": time,
            "message": message,
        })
    };
    let call = json!({"type": "tool_use", "id": id, "name": "Bash", "input": {"command": command}});
    let reply = json!({
        "id": format!("reply-{id}"),
        "model": "m",
        "stop_reason": "tool_use",
        "content": [call],
        "usage": {"input_tokens": 3, "output_tokens": 2},
    });
    let result =
        json!({"content": [{"type": "tool_result", "tool_use_id": id, "content": "done"}]});
    format!(
        "{}\n{}\n",
        record("assistant", reply),
        record("user", result)
    )
}

/// The record that a bridge writes for a call that has just ended.
pub fn bridge_record(id: &str, sandbox: &str, arguments: Value, took: Duration) -> String {
    let ended = jiff::Timestamp::now().to_string();
    let record = json!({
        "request_id": id, "server_name": "notes", "tool_name": "find", "arguments": arguments.to_string(),
        "response_summary": "{}", "duration_ms": took.as_millis() as u64, "timestamp": ended, "success": true, "sandbox": sandbox,
    });
    format!("{record}\n")
}
