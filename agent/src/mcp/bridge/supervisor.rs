//! Keeping the bridge's server running, and recorded.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use sandtrail_common::ingest::Message;

use super::SharedRouter;
use super::queue::ServerQueue;
use crate::collector::reach::Running;
use crate::collector::{self, control};
use crate::http::{BODY_MAX, TOKEN_VARIABLE};
use crate::mcp::Reporter;
use crate::mcp::relay::relay;
use crate::sandbox::cgroups;
use crate::source::mcp::lines::LineSplitter;
use crate::supervise::{Ending, gate, program_name};

const BACKOFF_FIRST: Duration = Duration::from_millis(250);
const BACKOFF_MAX: Duration = Duration::from_secs(60);
/// A server that has run for this long works; one that has run for as long as the longest backoff starts afresh.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const SANDBOX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long a server waits to be recorded, and at the end, to be asked more firmly.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long a restarted server has to answer the handshake that is repeated for it.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Placement {
    pub sandbox: Option<String>,
    pub data_folder: Option<PathBuf>,
    /// For a trail of its own.
    pub rules: Arc<crate::findings::Policy>,
}

struct ServerSupervisor<'a> {
    router: &'a SharedRouter,
    placement: &'a Placement,
    sandbox: Option<Running>,
    /// A client came before the sandbox did.
    awaits_sandbox: bool,
    last_sandbox_check: Instant,
}

/// Returns when the bridge is to end.
pub fn supervise(
    command: &[OsString],
    name: Option<String>,
    placement: &Placement,
    router: &SharedRouter,
) -> Ending {
    let Some((program, arguments)) = command.split_first() else {
        return Ending::Exited(0);
    };
    let mut supervisor = ServerSupervisor {
        router,
        placement,
        sandbox: None,
        awaits_sandbox: false,
        last_sandbox_check: Instant::now(),
    };
    let own_collector = supervisor.connect_collector(name.unwrap_or_else(|| program_name(program)));
    let (mut backoff, mut ending, mut has_run) = (BACKOFF_FIRST, Ending::Exited(0), false);
    while !supervisor.should_stop() {
        let started = Instant::now();
        let complaint = match supervisor.start(program, arguments) {
            Ok(child) => supervisor
                .monitor(child)
                .map(|status| match status.signal() {
                    Some(signal) => format!("was killed by signal {signal}"),
                    None => format!("exited with {}", status.code().unwrap_or_default()),
                }),
            Err(error) if has_run => Some(format!("cannot be started: {error}")),
            Err(error) => {
                ending = Ending::of_failed_start(program, &error);
                break;
            }
        };
        has_run = true;
        router.lock().server_ended(complaint.clone());
        let Some(complaint) = complaint else { break };
        backoff = if started.elapsed() > BACKOFF_MAX {
            BACKOFF_FIRST
        } else {
            backoff
        };
        log::warn!(
            "the server {complaint}; starting it again in {}",
            crate::view::text::duration(backoff)
        );
        let due = Instant::now() + backoff;
        while Instant::now() < due && !supervisor.should_stop() {
            thread::sleep(POLL_INTERVAL);
        }
        backoff = (backoff * 2).min(BACKOFF_MAX);
    }
    router
        .lock()
        .reporter
        .take()
        .iter_mut()
        .for_each(Reporter::finish);
    if let Some(Ok(Err(error))) = own_collector.map(JoinHandle::join) {
        log::warn!("{error:#}");
    }
    ending
}

impl ServerSupervisor<'_> {
    /// Finds the collector to report to. Returns that which it has had to start, if any.
    fn connect_collector(&mut self, name: String) -> Option<JoinHandle<Result<()>>> {
        let (placement, folder) = (self.placement, self.placement.data_folder.clone());
        if let Some(stream) = control::find_collector(folder.as_deref()) {
            let find = move || control::find_collector(folder.as_deref());
            self.router.lock().reporter =
                Some(Reporter::new(Some(stream), Some(Box::new(find)), None));
            return None;
        }
        // The bridge is often started first, since the sandbox must be told its port.
        while let Some(wanted) = placement
            .sandbox
            .as_ref()
            .filter(|_| !self.router.lock().is_closing)
        {
            let is_last_look = self.router.lock().has_waiting_client;
            if self.join_sandbox().is_some() {
                return None;
            }
            if is_last_look {
                log::warn!(
                    "a client has come, but no sandbox called {wanted:?} is being recorded; until it is, calls go to a trail of their own"
                );
                self.awaits_sandbox = true;
                break;
            }
            thread::sleep(5 * POLL_INTERVAL);
        }
        let started = (!self.router.lock().is_closing).then(|| {
            collector::standalone(
                placement.sandbox.clone().unwrap_or(name),
                folder,
                placement.rules.clone(),
            )
        })?;
        let (stream, collector) = started
            .inspect_err(|error| log::warn!("calls will not be recorded: {error:#}"))
            .ok()?;
        self.router.lock().reporter = Some(Reporter::new(Some(stream), None, None));
        Some(collector)
    }

    fn join_sandbox(&mut self) -> Option<()> {
        let sandbox = Running::find(
            self.placement.sandbox.as_ref()?,
            self.placement.data_folder.as_deref(),
        )?;
        let (stream, again, id) = (
            sandbox.connect()?,
            sandbox.clone(),
            Some(sandbox.id.clone()),
        );
        let reporter = Reporter::new(Some(stream), Some(Box::new(move || again.connect())), id);
        let earlier = self.router.lock().reporter.replace(reporter);
        if let Some(mut earlier) = earlier {
            earlier.finish();
        }
        self.sandbox = Some(sandbox);
        Some(())
    }

    fn should_stop(&mut self) -> bool {
        if self.last_sandbox_check.elapsed() > SANDBOX_POLL_INTERVAL {
            self.last_sandbox_check = Instant::now();
            self.awaits_sandbox = self.awaits_sandbox && self.join_sandbox().is_none();
            if self
                .sandbox
                .take_if(|sandbox| sandbox.has_ended())
                .is_some()
            {
                log::info!("the sandbox has ended, and with it the bridge");
                self.router.lock().is_closing = true;
            }
        }
        self.router.lock().is_closing
    }

    fn start(&self, program: &OsString, arguments: &[OsString]) -> io::Result<Child> {
        let mut server = Command::new(program);
        // In a group of its own, so that Ctrl-C is not taken for a crash, and so that all of it can be ended.
        server
            .args(arguments)
            .env_remove(TOKEN_VARIABLE)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0);
        #[expect(unsafe_code)]
        // SAFETY: both calls are async-signal-safe.
        unsafe {
            server.pre_exec(|| {
                Ok(SigSet::empty()
                    .thread_set_mask()
                    .and_then(|()| crate::sandbox::process::end_with_parent())?)
            });
        }
        let wait_until_recorded = |pid: u32| {
            if self.sandbox.as_ref().is_some_and(Running::is_observed) {
                let (before, started) = (cgroups::folder_of(pid).ok(), Instant::now());
                self.router
                    .lock()
                    .reporter
                    .iter_mut()
                    .for_each(|reporter| reporter.send(vec![Message::Server { pid }]));
                // The collector never answers, but moves it.
                while cgroups::folder_of(pid).ok() == before && started.elapsed() < GRACE_PERIOD {
                    thread::sleep(Duration::from_millis(1));
                }
            }
            Ok(())
        };
        gate::spawn(server, wait_until_recorded)
            .map_err(io::Error::other)?
            .0
    }

    /// Returns how the server ended, unless it was stopped.
    fn monitor(&mut self, mut child: Child) -> Option<ExitStatus> {
        let (to_server, from_server) = (
            child.stdin.take()?,
            File::from(OwnedFd::from(child.stdout.take()?)),
        );
        let (has_ended, announce_end) = io::pipe().ok()?;
        let router = self.router.clone();
        let reader = thread::spawn(move || {
            relay(
                from_server,
                LineSplitter::with_limit(BODY_MAX),
                None,
                Some(has_ended.as_fd()),
                |line| {
                    router.lock().handle_server_line(line);
                    Ok(())
                },
            )
        });
        self.router
            .lock()
            .server_started(ServerQueue::new(to_server));

        let (started, group) = (Instant::now(), Pid::from_raw(child.id() as i32));
        let status = loop {
            // Its answers are all that it is good for.
            let is_stuck = started.elapsed() > REPLAY_TIMEOUT && !self.router.lock().is_up();
            let is_unresponsive =
                is_stuck || (reader.is_finished() && started.elapsed() > HEALTHY_AFTER);
            match child.try_wait() {
                Ok(Some(status)) => break Some(status),
                _ if self.should_stop() => {
                    self.router.lock().server_ended(None);
                    stop(
                        &mut child,
                        &[None, Some(Signal::SIGTERM), Some(Signal::SIGKILL)],
                    );
                    break None;
                }
                _ if is_unresponsive => {
                    break stop(&mut child, &[Some(Signal::SIGTERM), Some(Signal::SIGKILL)]);
                }
                _ if started.elapsed() > HEALTHY_AFTER => self.router.lock().mark_healthy(),
                _ => {}
            }
            thread::sleep(POLL_INTERVAL);
        };
        // What it has left running in its group would otherwise pile up with each restart.
        let _ = killpg(group, Signal::SIGKILL);
        drop(announce_end);
        let _ = reader.join();
        status
    }
}

/// Sends each signal in turn, until the server has ended. With none, it has only had its input closed.
fn stop(child: &mut Child, signals: &[Option<Signal>]) -> Option<ExitStatus> {
    signals.iter().find_map(|signal| {
        let (_, started) = (
            killpg(Pid::from_raw(child.id() as i32), *signal),
            Instant::now(),
        );
        while matches!(child.try_wait(), Ok(None)) && started.elapsed() < GRACE_PERIOD {
            thread::sleep(POLL_INTERVAL);
        }
        child.try_wait().ok().flatten()
    })
}
