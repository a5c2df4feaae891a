//! The unprivileged side of `run`. It starts a collector and the command, and reads the trail as it
//! grows.

mod collector_client;
mod inherited;
mod launch;
mod links;
mod outputs;
#[cfg_attr(not(feature = "inference"), path = "no_redirect.rs")]
mod redirect;
mod workspace;

use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::sys::signal::Signal;
use sandtrail_common::ingest::{Capture, SOCKET_VARIABLE};

use self::collector_client::CollectorClient;
use self::inherited::InheritedDescriptors;
pub use self::launch::relaunch_detached;
pub use self::outputs::OutputOptions;
use self::redirect::InferenceRedirect;
pub use self::redirect::serve_for_run;
use self::workspace::WorkspaceWatch;
pub use self::workspace::{START_SIZE_MAX, WorkspaceOptions};
use crate::collector::control::{ControlReply, ControlRequest, RunPlan};
use crate::data_dir::trail_id;
use crate::event::{Coverage, Mode};
use crate::sandbox::process::{self, SurvivingProcess};
use crate::sandbox::{Cgroup, User, capabilities, cgroups};
use crate::supervise::{self, CommandExit, GroupSignalDetector, SignalForwarder, gate};

const UNEXPECTED_REPLY: &str = "the collector sent an unexpected reply";
const SUDO_VARIABLES: [&str; 6] = [
    "SUDO_COMMAND",
    "SUDO_GID",
    "SUDO_HOME",
    "SUDO_TTY",
    "SUDO_UID",
    "SUDO_USER",
];

/// How model requests are to go through the proxy.
pub struct InferenceOptions {
    /// Sends all requests here, instead of where the base URL variables say.
    pub upstream: Option<url::Url>,
    pub listen: Option<std::net::SocketAddr>,
    pub capture: Capture,
}

/// Records `program`, and returns its exit status. An error means that it never started.
pub fn run(
    mut plan: RunPlan,
    program: &OsString,
    arguments: &[OsString],
    wait: bool,
    inference: Option<InferenceOptions>,
    outputs: OutputOptions,
    workspace: WorkspaceOptions,
) -> Result<u8> {
    let inherited = InheritedDescriptors::take();
    let wants_probes = plan.without_probes.is_none();
    let control = launch::connect_collector(&mut plan)?;
    let mut command = Command::new(program);
    drop_privileges(&mut command)?;
    // The command must not be able to write to the places where its record is exported.
    for name in outputs
        .exports
        .iter()
        .flat_map(|target| &target.secret_variable)
    {
        command.env_remove(name);
    }
    let outputs = outputs.open()?;

    let mut arguments = arguments.to_vec();
    let redirect = inference
        .map(|options| InferenceRedirect::prepare(options, &mut command, &mut arguments))
        .transpose()?;
    command.args(arguments);

    // A snapshot can take long, so it is taken while a signal still ends this process.
    let mut workspace = WorkspaceWatch::new(workspace)?;
    plan.workspace = workspace.describe();
    let signals = SignalForwarder::block()?;
    if plan.without_probes.is_none() {
        workspace.start_listing();
    }
    if let Some(redirect) = &redirect {
        plan.proxy_ports = redirect.ports();
        plan.proxy_pid = Some(redirect.pid());
    }
    let mut client = CollectorClient::new(control)?;
    let ControlReply::Prepared { socket } =
        client.request(&ControlRequest::Prepare(Box::new(plan)))?
    else {
        bail!(UNEXPECTED_REPLY)
    };
    workspace.finish_listing();
    command.env(SOCKET_VARIABLE, &socket);
    signals.prepare(&mut command);
    inherited.pass_to(&mut command);

    let detector = GroupSignalDetector::start();
    let (child, trail) = gate::spawn(command, |pid| {
        // The client is `Send` but not `Sync`, so the closure must borrow it mutably.
        let client = &mut client;
        let ControlReply::Recording { trail, coverage } =
            client.request(&ControlRequest::Admit(pid))?
        else {
            bail!(UNEXPECTED_REPLY)
        };
        if wants_probes {
            warn_of_missing_coverage(&coverage);
        }
        // Without a cgroup, only their parent can tell when the last descendant has ended.
        if wait && coverage.mode == Mode::Logs {
            process::adopt_orphans()?;
        }
        workspace.attach(&trail, coverage.mode)?;
        outputs.announce();
        if let Some(redirect) = &redirect {
            redirect.report_to(socket.clone(), trail_id(&trail), pid);
        }
        Ok(trail)
    })?;
    inherited.close();
    let started = Instant::now();
    // Listing the folder took more memory than keeping the listing does.
    crate::allocator::trim();
    let readers = outputs.start(&trail, client.health_reporter());
    if child.is_ok() {
        workspace.follow();
    }
    let exit = match &child {
        Ok(child) => signals.wait_for(child.id(), detector),
        Err(error) => {
            drop(detector);
            client.send(&ControlRequest::Discard);
            CommandExit::from_spawn_error(program, error)
        }
    };

    let proxy_warning = redirect.as_ref().and_then(InferenceRedirect::flush);
    let survivors = finish(&client, &signals, wait, &mut workspace);
    signals.unblock();
    let own_code = readers.finish(
        child.is_ok().then_some((exit, started.elapsed())),
        &survivors,
    );
    if child.is_ok()
        && let Some(warning) = proxy_warning
    {
        log::warn!("{warning}");
    }
    drop(client);
    drop(workspace);
    #[cfg(feature = "inference")]
    drop(redirect);
    exit.repeat_signal();
    Ok(if exit.code() == 0 {
        own_code
    } else {
        exit.code()
    })
}

/// Under sudo, switches back to the user who ran it. The command inherits no capabilities.
fn drop_privileges(command: &mut Command) -> Result<()> {
    if let Some(user) = User::sudo_caller() {
        user.become_permanently()?;
        command.envs(user.login_variables());
        for name in SUDO_VARIABLES {
            command.env_remove(name);
        }
    }
    capabilities::clear_ambient();
    Ok(())
}

fn warn_of_missing_coverage(coverage: &Coverage) {
    let Some(first) = coverage.missing.first() else {
        return;
    };
    let what: Vec<&str> = coverage
        .missing
        .iter()
        .map(|missing| &*missing.what)
        .collect();
    let lead = if coverage.mode == Mode::Logs {
        "recording logs and tool calls only, not"
    } else {
        "not recording"
    };
    let fix = first
        .fix
        .as_ref()
        .map(|fix| format!(". To get them: {fix}"))
        .unwrap_or_default();
    log::warn!("{lead} {}: {}{fix}", what.join("; "), first.reason);
}

/// Waits for the collector to store the last event. A signal ends any wait for descendants.
fn finish(
    client: &CollectorClient,
    signals: &SignalForwarder,
    wait: bool,
    workspace: &mut WorkspaceWatch,
) -> Vec<SurvivingProcess> {
    /// After this long, a second signal gives up on the collector.
    const GIVE_UP_AFTER: Duration = Duration::from_secs(1);
    let mut interrupted = None;
    client.send(&ControlRequest::Finish { wait });
    loop {
        match client.poll() {
            Ok(Some(ControlReply::Stopped { survivors })) => return survivors,
            Ok(Some(ControlReply::Ending)) => {
                for part in workspace.conclude() {
                    client.send(&ControlRequest::Workspace(Box::new(part)));
                }
                client.send(&ControlRequest::Concluded);
                continue;
            }
            Ok(_) => {}
            Err(error) => {
                log::error!("{error:#}");
                if let Ok(own) = cgroups::folder_of(std::process::id()) {
                    Cgroup::remove_abandoned(&own);
                }
                return Vec::new();
            }
        }
        match signals.next() {
            Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT => {
                let since = *interrupted.get_or_insert_with(Instant::now);
                if since.elapsed() > GIVE_UP_AFTER {
                    log::error!(
                        "the collector does not answer; it will finish the trail if it recovers"
                    );
                    return Vec::new();
                }
                client.send(&ControlRequest::Finish { wait: false });
            }
            _ => while supervise::reap().is_some() {},
        }
    }
}
