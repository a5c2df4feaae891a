//! Starts the bridge's server, has it recorded, and restarts it when it fails.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use sandtrail_common::ingest::IngestMessage;

use super::SharedRouter;
use super::queue::ServerQueue;
use crate::collector::running_sandbox::RunningSandbox;
use crate::collector::{self, control};
use crate::http::{BODY_MAX, TOKEN_VARIABLE};
use crate::mcp::TapReporter;
use crate::mcp::relay::relay;
use crate::mcp::reporter::SenderIdentity;
use crate::sandbox::cgroups;

use crate::supervise::{CommandExit, gate, program_name};

const BACKOFF_FIRST: Duration = Duration::from_millis(250);
/// The longest wait before a restart. A server that ran for longer than this resets the
/// backoff.
const BACKOFF_MAX: Duration = Duration::from_secs(60);
/// A server that has run for this long is considered healthy.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const SANDBOX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long to wait for a server to be recorded, and for it to exit after each signal.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long a restarted server has to answer the handshake that is repeated for it.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(60);

/// Where the bridge's calls are recorded.
pub struct RecordingTarget {
    /// The port on which the bridge listens.
    pub port: u16,
    pub sandbox: Option<String>,
    pub data_folder: Option<PathBuf>,
    /// For a trail that the bridge keeps itself.
    pub settings: collector::RecordingSettings,
}

struct ServerSupervisor<'a> {
    router: &'a SharedRouter,
    target: &'a RecordingTarget,
    sandbox: Option<RunningSandbox>,
    /// A client connected before the sandbox started, so the bridge keeps looking for it.
    awaits_sandbox: bool,
    last_sandbox_check: Instant,
}

/// Keeps the server running until the bridge shuts down.
pub fn supervise(
    command: &[OsString],
    name: Option<String>,
    target: &RecordingTarget,
    router: &SharedRouter,
) -> CommandExit {
    let Some((program, arguments)) = command.split_first() else {
        return CommandExit::Exited(0);
    };
    let mut supervisor = ServerSupervisor {
        router,
        target,
        sandbox: None,
        awaits_sandbox: false,
        last_sandbox_check: Instant::now(),
    };
    let own_collector = supervisor.connect_collector(name.unwrap_or_else(|| program_name(program)));
    let mut backoff = BACKOFF_FIRST;
    let mut exit = CommandExit::Exited(0);
    let mut has_run = false;
    while !supervisor.should_stop() {
        let started = Instant::now();
        let complaint = match supervisor.start(program, arguments) {
            Ok(child) => supervisor.monitor(child).map(describe_exit),
            Err(error) if has_run => Some(format!("cannot be started: {error}")),
            Err(error) => {
                exit = CommandExit::from_spawn_error(program, &error);
                break;
            }
        };
        has_run = true;
        router.lock().server_ended(complaint.clone());
        let Some(complaint) = complaint else { break };
        if started.elapsed() > BACKOFF_MAX {
            backoff = BACKOFF_FIRST;
        }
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
    if let Some(mut reporter) = router.lock().reporter.take() {
        reporter.finish();
    }
    if let Some(Ok(Err(error))) = own_collector.map(JoinHandle::join) {
        log::warn!("{error:#}");
    }
    exit
}

fn describe_exit(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was killed by signal {signal}"),
        None => format!("exited with {}", status.code().unwrap_or_default()),
    }
}

impl ServerSupervisor<'_> {
    /// Finds a collector to report to. If it has to start its own, it returns that one's thread.
    fn connect_collector(&mut self, name: String) -> Option<JoinHandle<Result<()>>> {
        let folder = self.target.data_folder.clone();
        if let Some(stream) = control::find_collector(folder.as_deref()) {
            let find = move || control::find_collector(folder.as_deref());
            self.router.lock().reporter = Some(TapReporter::new(
                Some(stream),
                Some(Box::new(find)),
                self.identity(None),
            ));
            return None;
        }
        if self.wait_for_sandbox() || self.router.lock().is_closing {
            return None;
        }
        let name = self.target.sandbox.clone().unwrap_or(name);
        match collector::standalone(name, folder, self.target.settings.clone()) {
            Ok((stream, collector)) => {
                self.router.lock().reporter =
                    Some(TapReporter::new(Some(stream), None, self.identity(None)));
                Some(collector)
            }
            Err(error) => {
                log::warn!("calls will not be recorded: {error:#}");
                None
            }
        }
    }

    fn identity(&self, sandbox: Option<String>) -> SenderIdentity {
        SenderIdentity {
            sandbox,
            bridge_port: Some(self.target.port),
        }
    }

    /// Waits for the named sandbox until a client connects, and returns whether it joined it. The
    /// bridge is often started first, since the sandbox must be given its port.
    fn wait_for_sandbox(&mut self) -> bool {
        let Some(name) = &self.target.sandbox else {
            return false;
        };
        while !self.router.lock().is_closing {
            let is_last_attempt = self.router.lock().has_waiting_client;
            if self.join_sandbox() {
                return true;
            }
            if is_last_attempt {
                log::warn!(
                    "a client has connected, but no sandbox called {name:?} is being recorded; \
                     until it is, calls go to a trail of their own"
                );
                self.awaits_sandbox = true;
                break;
            }
            thread::sleep(5 * POLL_INTERVAL);
        }
        false
    }

    /// Starts reporting to the named sandbox's collector. Returns whether that is running.
    fn join_sandbox(&mut self) -> bool {
        let Some(name) = &self.target.sandbox else {
            return false;
        };
        let Some(sandbox) = RunningSandbox::find(name, self.target.data_folder.as_deref()) else {
            return false;
        };
        let Some(stream) = sandbox.connect() else {
            return false;
        };
        let id = sandbox.id.clone();
        self.sandbox = Some(sandbox.clone());
        let reconnect = Box::new(move || sandbox.connect());
        let reporter = TapReporter::new(Some(stream), Some(reconnect), self.identity(Some(id)));
        let previous = self.router.lock().reporter.replace(reporter);
        if let Some(mut previous) = previous {
            previous.finish();
        }
        true
    }

    fn should_stop(&mut self) -> bool {
        if self.last_sandbox_check.elapsed() > SANDBOX_POLL_INTERVAL {
            self.last_sandbox_check = Instant::now();
            if self.awaits_sandbox && self.join_sandbox() {
                self.awaits_sandbox = false;
            }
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
        // In its own process group, Ctrl-C does not look like a crash, and the server can be killed
        // together with its children.
        server
            .args(arguments)
            .env_remove(TOKEN_VARIABLE)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0);
        #[expect(unsafe_code)]
        // SAFETY: these calls are async-signal-safe.
        unsafe {
            server.pre_exec(|| {
                crate::allocator::restore_huge_pages();
                Ok(SigSet::empty()
                    .thread_set_mask()
                    .and_then(|()| crate::sandbox::process::end_with_parent())?)
            });
        }
        let wait_until_recorded = |pid: u32| {
            if self
                .sandbox
                .as_ref()
                .is_some_and(RunningSandbox::has_probes)
            {
                let original_cgroup = cgroups::folder_of(pid).ok();
                let started = Instant::now();
                if let Some(reporter) = &mut self.router.lock().reporter {
                    reporter.send(vec![IngestMessage::Server { pid }]);
                }
                // The collector never replies, but it moves the process to another cgroup.
                while cgroups::folder_of(pid).ok() == original_cgroup
                    && started.elapsed() < GRACE_PERIOD
                {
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
        let to_server = child.stdin.take()?;
        let from_server = File::from(OwnedFd::from(child.stdout.take()?));
        let (server_exited, exit_notifier) = io::pipe().ok()?;
        let router = self.router.clone();
        let reader = thread::spawn(move || {
            relay(
                from_server,
                BODY_MAX,
                None,
                Some(server_exited.as_fd()),
                |line| {
                    router.lock().handle_server_line(line);
                    Ok(())
                },
            )
        });
        self.router
            .lock()
            .server_started(ServerQueue::new(to_server));

        let started = Instant::now();
        let group = Pid::from_raw(child.id() as i32);
        let status = loop {
            // A server that runs but cannot respond is restarted too.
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
        drop(exit_notifier);
        let _ = reader.join();
        status
    }
}

/// Sends each signal in turn until the server exits. `None` only waits, which gives the server
/// time to notice that its input has closed.
fn stop(child: &mut Child, signals: &[Option<Signal>]) -> Option<ExitStatus> {
    for signal in signals {
        let _ = killpg(Pid::from_raw(child.id() as i32), *signal);
        let sent = Instant::now();
        while matches!(child.try_wait(), Ok(None)) && sent.elapsed() < GRACE_PERIOD {
            thread::sleep(POLL_INTERVAL);
        }
        if let Ok(Some(status)) = child.try_wait() {
            return Some(status);
        }
    }
    None
}
