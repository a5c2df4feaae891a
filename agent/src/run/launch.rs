//! Starts the collector, with the privileges for the probes if they are available.

use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::unistd::{geteuid, setsid};

use crate::collector::control::{self, ControlReply, ControlRequest, RunPlan};
use crate::data_dir::DataDir;
use crate::sandbox::host;
use crate::source::socket;

/// Returns a control connection. It prefers the daemon, then a collector started with sudo if
/// only privileges are missing, and then a collector with this process's own privileges.
pub fn connect_collector(plan: &mut RunPlan) -> Result<UnixStream> {
    if plan.without_probes.is_none()
        && let Some(control) = connect_daemon(plan)
    {
        return Ok(control);
    }
    let unmet: Vec<_> = host::requirements(std::process::id())
        .into_iter()
        .filter(|need| need.missing.is_some())
        .collect();
    let would_sudo_help =
        !geteuid().is_root() && !unmet.is_empty() && unmet.iter().all(|need| need.is_met_by_root);
    if plan.without_probes.is_none() && would_sudo_help {
        match start_with_sudo() {
            Ok(control) => return Ok(control),
            Err(error) => {
                plan.without_probes = unmet.into_iter().find_map(|need| need.missing);
                if let Some(missing) = &mut plan.without_probes {
                    missing.reason += &format!(", and {error:#}");
                }
            }
        }
    }
    plan.data_folder = Some(DataDir::chosen_or_default(plan.data_folder.take())?.0);
    let (control, theirs) = UnixStream::pair()?;
    spawn_detached(&["collect"], theirs).context("cannot start the collector")?;
    Ok(control)
}

fn connect_daemon(plan: &RunPlan) -> Option<UnixStream> {
    let daemon = socket::DaemonPaths::for_client(plan.data_folder.as_deref()).control;
    let offer = ControlRequest::Offer {
        protocol: control::PROTOCOL,
    };
    match control::call_daemon(&daemon, &offer) {
        Ok((control, ControlReply::Answer(true))) => return Some(control),
        Ok((_, ControlReply::Failed(reason))) => log::warn!("not using the daemon: {reason}"),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            log::warn!("not using the daemon: it does not answer")
        }
        _ => {}
    }
    None
}

/// sudo passes no descriptors, so the collector connects back to this process. sudo itself must
/// exit before the command starts, or the two would compete for the terminal.
fn start_with_sudo() -> Result<UnixStream> {
    let name = format!("sandtrail-control-{}", ulid::Ulid::generate());
    let listener = UnixListener::bind_addr(&socket::abstract_address(name.as_bytes())?)?;
    listener.set_nonblocking(true)?;

    let mut sudo = Command::new("sudo");
    if io::stdin().is_terminal() && io::stderr().is_terminal() {
        sudo.args(["-p", "[sudo] password for %p, to load sandtrail's probes: "]);
    } else {
        sudo.arg("-n");
    }
    sudo.arg(std::env::current_exe()?)
        .args(["collect", "--call-back", &name]);
    let Ok(outcome) = sudo.stdin(Stdio::null()).output() else {
        bail!("there is no sudo")
    };

    let mut callers = listener.incoming().map_while(Result::ok);
    let control = callers.find(|caller| socket::peer(caller).is_ok_and(|peer| peer.uid == 0));
    let stderr = String::from_utf8_lossy(&outcome.stderr);
    control.with_context(|| {
        format!(
            "sudo refused ({})",
            stderr
                .lines()
                .last()
                .unwrap_or("no reason")
                .trim_start_matches("sudo: ")
        )
    })
}

/// Runs under sudo: connects back to `run`, starts a collector on that connection, and returns.
pub fn relaunch_detached(name: &str) -> Result<()> {
    let control = UnixStream::connect_addr(&socket::abstract_address(name.as_bytes())?)
        .context("cannot reach `sandtrail run`")?;
    spawn_detached(&["collect"], control)?;
    Ok(())
}

/// Starts this program again as a helper, and returns its pid. A helper gets its own session, so
/// that it receives none of the terminal's signals. It holds none of the caller's pipes.
pub(super) fn spawn_detached(arguments: &[&str], control: UnixStream) -> io::Result<u32> {
    let mut program = std::env::current_exe()?;
    // After `sudo sandtrail run` has become the user again, the folder may be closed to it.
    if cfg!(target_os = "linux") && !program.exists() {
        program = "/proc/self/exe".into();
    }
    let mut helper = Command::new(program);
    helper.args(arguments);
    helper
        .stdin(OwnedFd::from(control))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    #[expect(unsafe_code)]
    // SAFETY: `setsid` is async-signal-safe.
    unsafe {
        helper.pre_exec(|| Ok(setsid().map(drop)?));
    }
    Ok(helper.spawn()?.id())
}
