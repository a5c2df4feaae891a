//! `sandtrail status`: asks the daemon how it is doing.

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::json;

use super::GlobalArgs;
use crate::collector::control::{self, ControlReply, ControlRequest, DaemonStatus};
use crate::sandbox::host;
use crate::source::socket::DaemonPaths;
use crate::view::table::table;
use crate::view::text::{bytes, count, duration, escape, number};

/// Exits with 1 unless the daemon is ready, which is more than being alive.
pub fn execute(global: &GlobalArgs) -> Result<u8> {
    let socket = DaemonPaths::for_client(global.data_dir.as_deref()).control;
    let mut printer = global.printer();
    let status = match control::call_daemon(&socket, &ControlRequest::Status) {
        Ok((_, ControlReply::Status(status))) => status,
        other => {
            let reason = match other {
                Ok((_, ControlReply::Failed(reason))) => reason,
                Err(error) if error.kind() != std::io::ErrorKind::TimedOut => {
                    let command = match &global.data_dir {
                        Some(folder) => format!("daemon --data-dir {}", folder.display()),
                        None => "daemon".into(),
                    };
                    format!(
                        "no daemon is listening at {}; start one with {}",
                        socket.display(),
                        host::with_sudo(&command)
                    )
                }
                _ => format!("the daemon at {} does not answer", socket.display()),
            };
            if global.json {
                printer.object(&json!({"ready": false, "reason": reason}))?;
            }
            bail!(reason)
        }
    };
    if global.json {
        printer.object(&status)?
    } else {
        printer.lines(describe(&status))?
    }
    Ok((!status.ready).into())
}

fn describe(status: &DaemonStatus) -> Vec<String> {
    let DaemonStatus {
        version, pid, disk, ..
    } = status;
    let lead = if status.ready { "ready" } else { "NOT READY" };
    let mut lines = vec![
        format!(
            "{lead}: sandtrail {version}, pid {pid}, up {}",
            duration(Duration::from_secs(status.uptime_s))
        ),
        format!("  sandboxes  {}", number(status.sandboxes)),
        format!(
            "  events     {} stored, {} lost",
            number(status.events),
            number(status.lost)
        ),
        format!(
            "  disk       {} of {} used, {} free",
            bytes(disk.used_bytes),
            bytes(disk.limit_bytes),
            bytes(disk.free_bytes.unwrap_or(0))
        ),
    ];
    lines.extend(
        status
            .exporter_lag
            .map(|lag| format!("  export     {} behind", count(lag, "event"))),
    );
    if status.missing.is_empty() {
        lines.push("  coverage   every probe is loaded".into());
    }
    lines.extend(status.missing.iter().map(|missing| {
        escape(&format!(
            "  coverage   not {}: {}",
            missing.what, missing.reason
        ))
    }));
    lines.push(String::new());
    let row = |part: &crate::event::Health| {
        [
            part.part.clone(),
            part.reason.clone().unwrap_or_else(|| "ok".into()),
        ]
    };
    lines.extend(table(["PART", "STATE"], status.parts.iter().map(row)));
    lines
}
