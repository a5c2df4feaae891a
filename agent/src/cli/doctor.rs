//! `sandtrail doctor`: checks what this host lets sandtrail observe.

use anyhow::Result;
use serde::Serialize;

use super::GlobalArgs;
use crate::collector::control::{self, ControlReply, ControlRequest};
use crate::collector::kernel::KernelSource;
use crate::data_dir::DataDir;
use crate::event::MissingCoverage;
use crate::sandbox::host;
use crate::source::socket::DaemonPaths;

const WRITABLE_FOLDER: &str = "the data folder can be written";

#[derive(Serialize)]
struct DoctorCheck {
    check: &'static str,
    ok: bool,
    #[serde(flatten)]
    missing: Option<MissingCoverage>,
}

pub fn execute(global: &GlobalArgs) -> Result<()> {
    let needs = host::requirements(std::process::id());
    let is_possible = needs
        .iter()
        .all(|need| need.is_met_by_root || need.missing.is_none());
    let mut results: Vec<_> = needs
        .into_iter()
        .map(|need| (need.name, need.missing))
        .collect();
    let mut has_kernel = results.iter().all(|(_, missing)| missing.is_none());
    let has_daemon = !has_kernel && will_daemon_record(global);
    let will_ask_sudo = !has_kernel
        && !has_daemon
        && is_possible
        && !nix::unistd::geteuid().is_root()
        && host::has_sudo();
    if has_kernel {
        let missing_parts = KernelSource::dry_run().unwrap_or_else(|error| {
            has_kernel = false;
            vec![host::missing_kernel_events(
                format!("{error:#}"),
                Some("boot Linux 5.8 or later, with BPF allowed".into()),
            )]
        });
        if missing_parts.is_empty() {
            results.push(("every probe loads", None));
        }
        results.extend(
            missing_parts
                .into_iter()
                .map(|missing| ("every probe loads", Some(missing))),
        );
    }
    // The daemon, or a collector under sudo, writes the trail itself.
    let unwritable = data_folder_problem(global)
        .filter(|_| !has_daemon && (!will_ask_sudo || global.data_dir.is_some()));
    if has_daemon {
        results = vec![("the daemon records this user's runs", None)];
    }
    let can_store = unwritable.is_none();
    results.push((WRITABLE_FOLDER, unwritable));
    let checks: Vec<_> = results
        .into_iter()
        .map(|(check, missing)| DoctorCheck {
            check,
            ok: missing.is_none(),
            missing,
        })
        .collect();

    let mut printer = global.printer();
    if global.json {
        return Ok(checks.iter().try_for_each(|check| printer.object(check))?);
    }
    for DoctorCheck { check, missing, .. } in &checks {
        match missing {
            None => printer.lines([format!("ok      {check}")])?,
            Some(_) if will_ask_sudo && *check != WRITABLE_FOLDER => {
                printer.lines([format!("by sudo {check}")])?
            }
            Some(MissingCoverage { what, reason, fix }) => {
                printer.lines([
                    format!("MISSING {check}"),
                    format!("        not seen: {what}"),
                    format!("        because:  {reason}"),
                ])?;
                printer.lines(fix.iter().map(|fix| format!("        fix:      {fix}")))?;
            }
        }
    }
    let verdict = match (has_kernel, checks.iter().all(|check| check.ok)) {
        _ if !can_store => "`sandtrail run` will fail, because it cannot store a trail.",
        _ if has_daemon => {
            "`sandtrail run` will record through the daemon, so no sudo is needed. `sandtrail status` says what that sees."
        }
        (true, true) => "`sandtrail run` will record processes, files, connections and tool calls.",
        (true, false) => {
            "`sandtrail run` will record from the kernel, except for what is missing above."
        }
        _ if will_ask_sudo => &format!(
            "`sandtrail run` will ask sudo for its collector; \
             if refused, it records logs and tool calls only.\n{} tries the probes too.",
            host::with_sudo("doctor")
        ),
        _ => {
            "`sandtrail run` will record logs and tool calls only.\n\
              With --snapshot, it can still show and undo the changes in its working folder."
        }
    };
    let never = "Never seen: the contents of files and connections, \
                 and whatever runs on a kernel of its own (gVisor, a VM).";
    Ok(printer.lines(["", verdict, never].map(str::to_owned))?)
}

fn will_daemon_record(global: &GlobalArgs) -> bool {
    let socket = DaemonPaths::for_client(global.data_dir.as_deref()).control;
    let offer = ControlRequest::Offer {
        protocol: control::PROTOCOL,
    };
    matches!(
        control::call_daemon(&socket, &offer),
        Ok((_, ControlReply::Answer(true)))
    )
}

fn data_folder_problem(global: &GlobalArgs) -> Option<MissingCoverage> {
    let checked =
        DataDir::chosen_or_default(global.data_dir.clone()).and_then(|it| it.check_writable());
    Some(MissingCoverage {
        what: "anything".into(),
        reason: format!("{:#}", checked.err()?),
        fix: Some(
            "make room or grant access there, or choose another folder with --data-dir".into(),
        ),
    })
}
